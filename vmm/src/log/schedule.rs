//! When to take a checkpoint, and how to get there without a long pause.
//!
//! As in live migration, changed frames are copied while the guest runs on, and the guest pauses
//! only for the last few. That ends only if it changes frames more slowly than they are copied. One
//! that does not is *braked* until the checkpoint is taken: it waits a little for each frame that it
//! changes. Code that changes few frames, such as the answer to a request, hardly waits at all.

use std::time::Duration;

use super::nanos;

/// So many pages are copied in a few milliseconds.
const FEW_FRAMES: usize = 2048;
/// A guest may change this many frames, and one for every two that are copied, before it is braked.
const FREE_FRAMES: usize = 8192;
/// On a disk so slow that braking does not help, the guest is paused once the frames have been
/// copied this many times over.
const MOST_SWEEPS: usize = 4;
/// A guest that a checkpoint holds up gets them seldom enough to run this much longer.
const RUN_TO_DELAY: u32 = 10;

pub struct Schedule {
    /// The guest time between checkpoints, if there are any after the snapshot.
    interval: Option<u64>,
    due: u64,
    attempt: Attempt,
}

/// The way to the next checkpoint.
#[derive(Default)]
struct Attempt {
    /// The frames that had changed when copying began.
    at_start: Option<usize>,
    /// The most that have been waiting at once.
    peak: usize,
    copied: usize,
    is_braked: bool,
    delay: Duration,
}

impl Schedule {
    pub fn new(interval: Option<u64>) -> Self {
        Self { interval, due: 0, attempt: Attempt::default() }
    }

    pub fn is_due(&self, now: u64) -> bool {
        self.interval.is_some() && now >= self.due
    }

    /// Starts the wait for the next checkpoint.
    pub fn restart(&mut self, now: u64) {
        let Attempt { is_braked, delay, .. } = std::mem::take(&mut self.attempt);
        let least = if is_braked { nanos(delay * RUN_TO_DELAY) } else { 0 };
        self.due = now.saturating_add(self.interval.unwrap_or(0).max(least));
    }

    /// Notes that `changed` frames are still to be copied.
    pub fn note_changed(&mut self, changed: usize) {
        let attempt = &mut self.attempt;
        let at_start = *attempt.at_start.get_or_insert(changed);
        let since_start = (attempt.copied + changed).saturating_sub(at_start);
        attempt.peak = attempt.peak.max(changed);
        attempt.is_braked |= since_start > FREE_FRAMES + attempt.copied / 2;
    }

    pub fn note_copied(&mut self, frames: usize) {
        self.attempt.copied += frames;
    }

    /// Notes a time for which the guest was held up.
    pub fn note_delay(&mut self, delay: Duration) {
        self.attempt.delay += delay;
    }

    pub fn is_braked(&self) -> bool {
        self.attempt.is_braked
    }

    /// Whether more copying ahead would no longer shorten the pause for `changed` frames by much.
    pub fn is_ready(&self, changed: usize) -> bool {
        changed <= FEW_FRAMES
            || self.attempt.copied > MOST_SWEEPS * self.attempt.peak.max(FREE_FRAMES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FRAMES: usize = 1 << 18;

    /// Copies ahead, while for each 1,000 copies the guest changes `free` frames, or `braked`.
    /// Returns the schedule and the frames that are left for the pause.
    fn copy_ahead(free: usize, braked: usize) -> (Schedule, usize) {
        let (mut schedule, mut changed) = (Schedule::new(Some(1)), FRAMES);
        while !schedule.is_ready(changed) {
            schedule.note_changed(changed);
            schedule.note_copied(1000);
            changed = FRAMES.min(changed - 1000 + if schedule.is_braked() { braked } else { free });
        }
        (schedule, changed)
    }

    #[test]
    fn a_guest_that_copying_keeps_up_with_is_not_braked() {
        let (schedule, left) = copy_ahead(400, 0);
        assert!(!schedule.is_braked() && left <= FEW_FRAMES);
    }

    #[test]
    fn a_guest_that_outruns_the_copying_is_braked_before_much_is_copied_in_vain() {
        let (schedule, left) = copy_ahead(1000, 125);
        assert!(schedule.is_braked() && left <= FEW_FRAMES);
        assert!(schedule.attempt.copied < FRAMES * 5 / 4);
    }

    #[test]
    fn a_guest_that_outruns_even_the_brake_still_gets_its_checkpoint() {
        assert_eq!(copy_ahead(1000, 1000).1, FRAMES);
    }

    #[test]
    fn a_checkpoint_that_held_the_guest_up_puts_off_the_next() {
        let (mut schedule, _) = copy_ahead(1000, 125);
        schedule.note_delay(Duration::from_nanos(100));
        schedule.restart(0);
        assert!(!schedule.is_due(999) && schedule.is_due(1000) && !schedule.is_braked());
    }
}
