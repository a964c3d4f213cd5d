//! Copies RAM for a checkpoint in turns, and brakes a guest that changes it faster than that.
//!
//! A braked guest runs in the translator, which sees each first write to a frame, and in short
//! stretches. After each it waits until several frames have been copied for every one that it
//! changed. Input and timers end the wait, so the guest goes on answering and scheduling.

use std::time::Duration;

use relog_cpu::Exit;
use relog_recording::Activity;

use super::Machine;
use super::alarm::Woken;
use crate::log::{Copying, Writer};

/// The time between two turns of copying ahead, in nanoseconds.
const COPY_INTERVAL: u64 = 4_000_000;
const FRAMES_IN_TURN: usize = 1024;
/// The instructions in a braked guest's stretch.
const BRAKED_STRETCH: u64 = 256;
/// The frames that are copied for each one that it changes.
const COPIES_FOR_A_CHANGE: usize = 8;
/// The longest that it waits for those, in nanoseconds, even if the disk has stalled.
const WAIT_FOR_A_CHANGE: u64 = 250_000;
/// How long to leave the log thread to make room.
const NAP: Duration = Duration::from_micros(200);

impl Machine {
    /// The host's time of the next turn of copying.
    pub(super) fn next_copy(&self, writer: &Writer) -> u64 {
        if writer.checkpoint_is_due(self.vm.time()) { self.next_copy } else { u64::MAX }
    }

    /// Copies ahead if it is time to, and says whether the checkpoint can be taken now.
    pub(super) fn take_copy_turn(&mut self, now: u64) -> Copying {
        if self.writer.as_ref().is_none_or(|writer| now < self.next_copy(writer)) {
            return Copying::Unfinished;
        }
        self.next_copy = now + COPY_INTERVAL;
        self.spend_on(Activity::Checkpoints, |this| {
            // KVM's writes are costly to find, so look for them only once all others are copied.
            if this.copy_ahead() == Copying::Unfinished {
                return Copying::Unfinished;
            }
            this.find_kvm_writes();
            this.copy_ahead()
        })
    }

    fn copy_ahead(&mut self) -> Copying {
        let (Some(writer), memory) = (&mut self.writer, self.vm.cpu.memory_mut()) else {
            return Copying::Unfinished;
        };
        if writer.copying(memory) == Copying::Unfinished {
            writer.copy_ahead(memory, FRAMES_IN_TURN);
        }
        writer.copying(memory)
    }

    #[inline]
    pub(super) fn is_braked(&self) -> bool {
        self.writer.as_ref().is_some_and(Writer::is_braking)
    }

    /// Gives the translator a turn, which ends by the count `limit`.
    #[inline]
    pub(super) fn translate_or_brake(&mut self, now: u64, limit: u64) -> Exit {
        if self.is_braked() {
            self.translate_braked(now, limit)
        } else {
            self.translate_across(now).unwrap_or_else(|| self.translate(now, limit))
        }
    }

    #[cold]
    fn translate_braked(&mut self, now: u64, limit: u64) -> Exit {
        let before = self.changed_frames();
        let exit = self.translate(now, limit.min(self.vm.cpu.count() + BRAKED_STRETCH));
        let changed = self.changed_frames() - before;
        if changed > 0 {
            self.spend_on(Activity::Checkpoints, |this| this.pay_for(changed));
        }
        exit
    }

    fn changed_frames(&self) -> usize {
        self.writer.as_ref().map_or(0, |writer| writer.changed_frames(self.vm.cpu.memory()))
    }

    /// Holds the guest while frames are copied for the `changed` ones.
    fn pay_for(&mut self, changed: usize) {
        let began = self.now();
        let until = self.timer_due().min(began + changed as u64 * WAIT_FOR_A_CHANGE);
        let mut owed = self.changed_frames().min(changed * COPIES_FOR_A_CHANGE);
        let Some(writer) = &mut self.writer else { return };
        let now = || self.epoch.elapsed().as_nanos() as u64;
        loop {
            owed -= writer.copy_ahead(self.vm.cpu.memory_mut(), owed);
            if owed == 0 || now() >= until || self.alarm.sleep(NAP) == Woken::Rung {
                break;
            }
        }
        writer.note_delay(Duration::from_nanos(now() - began));
    }
}
