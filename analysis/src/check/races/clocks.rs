//! Happens-before, as vector clocks.

use std::collections::BTreeMap;
use std::ops::Range;

/// A stretch of one thread between two releases.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Epoch {
    /// Threads are numbered as they appear, and no number is reused.
    pub thread: u32,
    /// From 1.
    pub time: u32,
}

/// For each thread, the last of its epochs that comes before some event.
#[derive(Clone, Default)]
pub struct Clock(Vec<u32>);

impl Clock {
    fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own = (*own).max(*other));
    }

    pub fn follows(&self, epoch: Epoch) -> bool {
        self.0.get(epoch.thread as usize).is_some_and(|&time| time >= epoch.time)
    }
}

/// The clocks of the threads, and of the things that they synchronise through.
#[derive(Default)]
pub struct Clocks {
    threads: Vec<Clock>,
    objects: BTreeMap<u64, Clock>,
    /// The thread that the other methods are about.
    pub running: u32,
}

impl Clocks {
    /// Adds a thread that comes after `start`, and returns its number.
    pub fn add_thread(&mut self, mut start: Clock) -> u32 {
        let number = self.threads.len();
        start.0.resize(number, 0);
        start.0.push(1);
        self.threads.push(start);
        number as u32
    }

    pub fn own(&self) -> &Clock {
        &self.threads[self.running as usize]
    }

    pub fn epoch(&self) -> Epoch {
        Epoch { thread: self.running, time: self.own().0[self.running as usize] }
    }

    /// Begins the thread's next epoch, and returns its clock from before.
    pub fn split(&mut self) -> Clock {
        let before = self.own().clone();
        self.tick();
        before
    }

    pub fn acquire(&mut self, object: u64) {
        if let Some(released) = self.objects.get(&object) {
            self.threads[self.running as usize].join(released);
        }
    }

    pub fn release(&mut self, object: u64) {
        self.objects.entry(object).or_default().join(&self.threads[self.running as usize]);
        self.tick();
    }

    pub fn forget(&mut self, objects: Range<u64>) {
        self.objects.extract_if(objects, |_, _| true).for_each(drop);
    }

    fn tick(&mut self) {
        let time = &mut self.threads[self.running as usize].0[self.running as usize];
        *time = time.saturating_add(1);
    }
}
