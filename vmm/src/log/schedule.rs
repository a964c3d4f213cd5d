//! When to take a checkpoint, and which frames it still needs.
//!
//! As in live migration, changed frames are copied in sweeps while the guest runs on. Each sweep
//! leaves the frames that changed again meanwhile, and the guest pauses only for the last few.

use relog_cpu::Frame;

/// So many pages are copied in a few milliseconds.
const FEW_FRAMES: usize = 2048;

const MOST_SWEEPS: u32 = 8;

/// A guest whose checkpoints pause it for long gets them seldom enough to run this much longer.
const RUN_TO_PAUSE: u64 = 10;

pub struct Schedule {
    /// The guest time between checkpoints, if there are any after the snapshot.
    interval: Option<u64>,
    due: u64,
    /// A bit for each frame that changed since it was last copied.
    changed: Vec<u64>,
    count: usize,
    /// The word of `changed` that the sweep has reached.
    cursor: usize,
    /// The changed frames at the start of this sweep, if one has started.
    sweep: Option<usize>,
    sweeps: u32,
    /// Whether the guest changes frames about as fast as they are copied.
    outrun: bool,
}

impl Schedule {
    pub fn new(interval: Option<u64>, frame_limit: usize) -> Self {
        let changed = vec![0; frame_limit.div_ceil(64)];
        Self {
            interval,
            due: 0,
            changed,
            count: 0,
            cursor: 0,
            sweep: None,
            sweeps: 0,
            outrun: false,
        }
    }

    pub fn is_due(&self, now: u64) -> bool {
        self.interval.is_some() && now >= self.due
    }

    /// Starts the wait for the next checkpoint, after one that took `pause` nanoseconds.
    pub fn restart(&mut self, now: u64, pause: u64) {
        let least = if self.outrun { pause.saturating_mul(1 + RUN_TO_PAUSE) } else { 0 };
        self.due = now.saturating_add(self.interval.unwrap_or(0).max(least));
        (self.cursor, self.sweep, self.sweeps, self.outrun) = (0, None, 0, false);
    }

    pub fn mark(&mut self, frame: Frame) {
        let bit = 1 << (frame.0 % 64);
        if let Some(word) = self.changed.get_mut(frame.0 as usize / 64) {
            self.count += usize::from(*word & bit == 0);
            *word |= bit;
        }
    }

    /// The number of frames that are still to be copied.
    pub fn remaining(&self) -> usize {
        self.count
    }

    /// Whether more copying ahead would no longer shorten the pause by much.
    pub fn is_ready(&self) -> bool {
        self.count <= FEW_FRAMES || self.outrun
    }

    /// The next frame to copy, which then counts as unchanged.
    pub fn next_frame(&mut self) -> Option<Frame> {
        if self.count == 0 {
            return None;
        }
        let at_start = *self.sweep.get_or_insert(self.count);
        while self.changed[self.cursor] == 0 {
            self.advance(at_start);
        }
        let word = &mut self.changed[self.cursor];
        let frame = Frame(self.cursor as u32 * 64 + word.trailing_zeros());
        *word &= *word - 1;
        self.count -= 1;
        if *word == 0 {
            self.advance(at_start);
        }
        Some(frame)
    }

    fn advance(&mut self, at_start: usize) {
        self.cursor += 1;
        if self.cursor == self.changed.len() {
            self.sweeps += 1;
            self.outrun |= self.sweeps == MOST_SWEEPS;
            self.outrun |= self.count > FEW_FRAMES.max(at_start / 4 * 3);
            (self.cursor, self.sweep) = (0, Some(self.count));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FRAMES: u32 = 1 << 16;

    /// Copies ahead while the guest keeps changing `hot` frames. Returns the frames left for the pause.
    fn left_for_the_pause(hot: u32) -> usize {
        let mut schedule = Schedule::new(Some(1), FRAMES as usize);
        (0..FRAMES).for_each(|frame| schedule.mark(Frame(frame)));
        for _ in 0..1000 {
            (0..hot).for_each(|frame| schedule.mark(Frame(frame)));
            if schedule.is_ready() {
                return schedule.remaining();
            }
            assert_eq!((0..1024).map_while(|_| schedule.next_frame()).count(), 1024);
        }
        panic!("the checkpoint never became ready");
    }

    #[test]
    fn a_small_working_set_leaves_little_for_the_pause() {
        assert!(left_for_the_pause(2000) <= FEW_FRAMES);
    }

    #[test]
    fn a_guest_that_outruns_the_copying_still_gets_its_checkpoint() {
        assert_eq!(left_for_the_pause(FRAMES), FRAMES as usize);
    }
}
