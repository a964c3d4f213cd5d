//! Runs a replay that nothing watches, with long bursts of user code in KVM.

use std::path::Path;

use relog_replay::{Ahead, Replay, Stop};
use relog_vmm::Accelerator;

use crate::{error::Result, input::Course};

/// Runs to the next stop. Counts of user code, and so positions within it, mean nothing afterwards.
pub fn run(
    kvm: &mut Accelerator,
    course: &mut Course,
    replay: &mut Replay,
    file: &Path,
) -> Result<Stop> {
    if replay.ahead() == Ahead::Comparison {
        kvm.find_writes(replay.cpu_mut());
    }
    let in_burst = replay.cpu().system().is_user() && replay.entering().is_none();
    let limit = if in_burst { kvm.wanted_at() } else { u64::MAX };
    let stop = course.run_with(replay, file, |replay| replay.run_unwatched_to(limit))?;
    let (ticks, burst) = replay.position().ticks_and_burst();
    match stop {
        Stop::Returned | Stop::Supplied(..) | Stop::Input => kvm.start_burst(replay.cpu(), ticks),
        Stop::Limit if replay.ahead() == Ahead::FreeBurst => {
            kvm.offer(replay.cpu_mut(), ticks, burst)?;
        }
        Stop::Limit => kvm.withhold(replay.cpu()),
        _ => {}
    }
    Ok(stop)
}
