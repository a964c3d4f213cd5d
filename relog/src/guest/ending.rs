//! From how a guest ended to an exit status or a message.

use relog_devices::Ending;
use relog_vmm::host::Report;

use crate::error::{Error, Result};

/// What init prints among the kernel's messages when it cannot reach the control port.
const INIT_ERROR: &str = "relog-init: error 125 ";
const SEE_MORE: &str = "--console shows the kernel's messages";

pub fn status(report: Report, has_command: bool) -> Result<u8> {
    let early = |what| format!("the guest {what} before its command ended; {SEE_MORE}");
    let message = match report.ending {
        Some(Ending::Exited(status)) => return Ok(status),
        Some(Ending::Failed { status, message }) => return Err(Error::new(status, message)),
        Some(Ending::PoweredOff | Ending::Reset) if !has_command => return Ok(0),
        Some(Ending::PoweredOff) => early("powered off"),
        Some(Ending::Reset) => early("reset itself"),
        Some(Ending::Panicked(reason)) => explain_panic(&reason, &report.kernel_tail),
        None => format!("the guest stopped and cannot go on; {SEE_MORE}"),
    };
    Err(Error::failure(message))
}

fn explain_panic(reason: &str, messages: &str) -> String {
    if let Some((_, error)) = messages.lines().find_map(|line| line.split_once(INIT_ERROR)) {
        return error.into();
    }
    let advice = if reason.contains("memory") { "raise --memory" } else { SEE_MORE };
    format!("the guest's kernel panicked: {reason}; {advice}")
}
