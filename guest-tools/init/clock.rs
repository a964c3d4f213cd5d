//! Sets the guest's clock to the one that relog prints and takes as clock times.

use std::{fs, io, time::Duration};

use crate::sys;

/// The kernel has read whole seconds from the real-time clock, and may be half a second out.
pub fn set() -> io::Result<()> {
    let line = fs::read_to_string("/proc/cmdline")?;
    let started = line.split_whitespace().find_map(|word| word.strip_prefix("relog.started="));
    // Another monitor does not pass it.
    let Some(started) = started.and_then(|nanos| nanos.parse().ok()) else { return Ok(()) };
    sys::set_clock(Duration::from_nanos(started) + sys::time_since_start())
}
