//! What is said on a control socket.

use serde::{Deserialize, Serialize};
use veroce_proto::{Key, Settings};

use super::DeviceReport;

/// What a caller asks of a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Request {
    /// Say what you are doing.
    Report,
    /// Change settings.
    Set {
        /// One QP, or else the device with all its present and future QPs.
        qp: Option<u32>,
        /// Names and values.
        changes: Vec<(String, String)>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Response {
    Report(Box<DeviceReport>),
    /// How many QPs took the change.
    Changed(usize),
    Refused(String),
}

impl Request {
    pub(super) const MAX_LEN: u64 = 64 << 10;

    /// Reads a request, and refuses it unless all its changes can be made.
    pub fn parse(line: &[u8]) -> Result<Self, String> {
        let request =
            serde_json::from_slice(line).map_err(|error| format!("the request makes no sense: {error}"))?;
        if let Self::Set { qp, changes } = &request {
            if let Some(qp) = qp.filter(|qp| qp >> 24 != 0) {
                return Err(format!("{qp:#x} is not a QP number, which has 24 bits"));
            }
            check(changes)?;
        }
        Ok(request)
    }
}

/// Whether each change is to a setting that can change while a QP runs, and has a good value.
pub(super) fn check(changes: &[(String, String)]) -> Result<(), String> {
    let mut settings = Settings::default();
    changes.iter().try_for_each(|(name, value)| {
        let key = Key::named(name).map_err(|error| error.to_string())?;
        if !key.live {
            let name = key.name;
            return Err(format!(
                "`{name}` cannot change while a program runs\nhelp: start it again with --{name}"
            ));
        }
        settings.set(name, value).map_err(|error| error.to_string())
    })
}
