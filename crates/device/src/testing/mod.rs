//! What `--check` and `--fail` keep for a whole process, which may open and close many devices. For the verbs library.

mod findings;
pub(crate) mod plan;
mod site;

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed};

use veroce_proto::Settings;
pub use veroce_proto::testing::*;

pub(crate) use self::findings::report_under_lock;
pub use self::findings::{RUN_VARIABLE, Run, findings, report, report_leak};
pub use self::plan::{is_dead, is_port_down, note_unused_rules};
pub use self::site::Site;
use crate::{Error, Interface};

/// It starts true, so that the first call finds out whether it should be.
static WATCHES_CALLS: AtomicBool = AtomicBool::new(true);
static CHECKS: AtomicU16 = AtomicU16::new(0);
static IS_QUIET: AtomicBool = AtomicBool::new(false);

thread_local! {
    static CALL: Cell<&'static str> = const { Cell::new("") };
}

/// Takes up `check` and `fail`. Rules that have been taken up before go on as they are.
pub fn start(settings: &Settings) {
    CHECKS.fetch_or(settings.check.0, Relaxed);
    IS_QUIET.store(settings.quiet, Relaxed);
    plan::start(&settings.fail);
}

fn is_quiet() -> bool {
    IS_QUIET.load(Relaxed)
}

/// Refuses a rule for a device that this host does not have.
pub fn check_devices(settings: &Settings) -> Result<(), Error> {
    let wanted: Vec<_> =
        settings.fail.all.iter().filter_map(|rule| Some((rule, rule.device.as_deref()?))).collect();
    let devices = if wanted.is_empty() { Vec::new() } else { Interface::list(settings)? };
    let names = || devices.iter().flat_map(|device| [device.name(), device.netdev()]);
    match wanted.into_iter().find(|(_, wanted)| names().all(|name| name != *wanted)) {
        Some((rule, wanted)) => Err(Error::invalid(format!(
            "--fail {rule}: there is no device `{wanted}`; did you mean `{}`?",
            veroce_proto::nearest(wanted, names()).unwrap_or_default()
        ))),
        None => Ok(()),
    }
}

/// The checks that are on.
#[inline]
pub fn checks() -> Checks {
    Checks(CHECKS.load(Relaxed))
}

/// Whether each verb must call [`enter`].
#[inline]
pub fn watches_calls() -> bool {
    WATCHES_CALLS.load(Relaxed)
}

/// Notes the verb that this thread is in. Gives the error number that a rule has it fail with.
pub fn enter(call: &'static str) -> Option<i32> {
    CALL.set(call);
    plan::on_call(call)
}
