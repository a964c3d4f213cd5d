//! Ends each batch with a check of the state, whose pause does not grow with RAM.
//!
//! A check covers all of RAM unless too much has been written since the last. Then it covers a
//! range of frames, and the next such check goes on from there. The check before a checkpoint is
//! always whole, and cheap, since each frame was hashed when it was copied. So is the last one.

use std::ops::Range;
use std::time::Duration;

use relog_cpu::{Frame, GuestRam, PageHashBuckets};
use relog_machine::event::Action;
use relog_recording::Activity;

use super::Machine;

/// The most frames that a periodic check hashes.
const MOST_HASHED: usize = 32 << 10;
/// The most frames in a range, whose hashes are summed even if they are known.
const LONGEST_RANGE: u32 = 256 << 10;
/// A batch without input and with less work than this ends in a check that can name only one page,
/// which keeps an idle guest's log small.
const QUIET_WORK: Duration = Duration::from_millis(100);
const QUIET_BUCKETS: usize = 1;

/// Why a batch ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BatchEnd {
    /// It is old or full.
    Periodic,
    Checkpoint,
    EndOfRun,
}

/// Where the next range begins.
#[derive(Default)]
pub(super) struct Rotation(Frame);

impl Rotation {
    /// The range for a periodic check, unless it can cover all of RAM.
    fn next_range(&mut self, memory: &GuestRam) -> Option<Range<Frame>> {
        if memory.unhashed_frames() <= MOST_HASHED {
            return None;
        }
        let start = self.0;
        let end = memory.end_of_unhashed(start, MOST_HASHED).min(Frame(start.0 + LONGEST_RANGE));
        self.0 = Frame(end.0 % memory.ram().frame_limit() as u32);
        Some(start..end)
    }
}

impl Machine {
    pub(super) fn end_batch(&mut self, now: u64, reason: BatchEnd) {
        self.spend_on(Activity::Checks, |this| this.check(reason));
        self.batch_began = now;
        let costs = self.take_costs();
        self.spend_on(Activity::Checkpoints, |this| {
            let Some(writer) = &mut this.writer else { return };
            writer.end_batch(this.vm.time(), costs);
            if reason == BatchEnd::Checkpoint {
                let state = this.vm.state();
                writer.checkpoint(this.vm.cpu.memory_mut(), state);
            }
        });
    }

    fn check(&mut self, reason: BatchEnd) {
        self.find_kvm_writes();
        let quiet = self.account.busy() < QUIET_WORK
            && !self.writer.as_ref().is_some_and(|writer| writer.batch_has_input());
        let buckets = if quiet { QUIET_BUCKETS } else { PageHashBuckets::BUCKETS };
        let frames = match reason {
            BatchEnd::Periodic => self.rotation.next_range(self.vm.cpu.memory()),
            BatchEnd::Checkpoint | BatchEnd::EndOfRun => None,
        };
        let check = self.vm.check(buckets, frames);
        if let Some(audit) = &mut self.audit {
            audit.check_fingerprint(&self.vm.cpu);
        }
        self.act(Action::Check(check));
    }
}

#[cfg(test)]
mod tests {
    use relog_cpu::{Cpu, Profile};

    use super::*;

    #[test]
    fn ranges_are_used_only_when_much_is_unhashed_and_leave_no_frame_out() {
        let mut cpu = Cpu::new(Profile::host(), 2 << 30).unwrap();
        let (memory, mut rotation) = (cpu.memory_mut(), Rotation::default());
        (0..MOST_HASHED as u32).for_each(|frame| memory.mark_dirty(Frame(frame)));
        assert_eq!(rotation.next_range(memory), None);
        (0..100_000).for_each(|frame| memory.mark_dirty(Frame(frame)));
        let mut next = || rotation.next_range(memory).map(|it| it.start.0..it.end.0).unwrap();
        assert_eq!(
            [(); 6].map(|()| next()),
            [0..32768, 32768..65536, 65536..98304, 98304..360448, 360448..524288, 0..32768]
        );
    }
}
