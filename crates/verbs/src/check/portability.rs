//! Calls that Linux refuses and that programs have come to make on veroce. They go on working, unless the device
//! poses as a card, and `--check` reports them.

use std::fmt::Display;

use veroce_device::Settings;
use veroce_device::testing::{Check, Site, checks, report};

use crate::errno::{Errno, Result};
use crate::explain::invalid;

/// Whether [`linux_refuses`] would do anything, for a rule that costs something to test.
pub fn judges_portability(settings: &Settings) -> bool {
    settings.profile.is_card() || checks().has(Check::Portability)
}

/// Linux would fail this call of `verb` with `errno`, because of `what`.
#[cold]
pub fn linux_refuses(
    settings: &Settings,
    verb: &'static str,
    errno: Errno,
    what: impl Display,
    help: &str,
) -> Result<()> {
    report_unportable(verb, format_args!("Linux refuses {what}"), help);
    if !settings.profile.is_card() {
        return Ok(());
    }
    invalid(verb, format_args!("Linux refuses {what}\nhelp: {help}"));
    Err(errno)
}

/// Tells `--check` of a call that would go otherwise on a card.
#[cold]
pub fn report_unportable(verb: &'static str, text: impl Display, help: &str) {
    if checks().has(Check::Portability) {
        let mut site = Site::here();
        site.call = verb;
        report(Check::Portability, text, ("in", &site), help);
    }
}
