//! What the two sources of a replay are given to work with.

use std::sync::Arc;

use relog_cpu::{Access, AccessKind, Accessor, Frame, Observer, Ram, RegisterSet, Verdict};
use rustc_hash::FxHashMap;

use crate::thread_table::ThreadTable;
use crate::{ByteSet, Injected, Known};

/// How far to go.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub limit: u64,
    /// Whether to ignore guards and breakpoints. The limit is then the next count.
    pub step: bool,
}

/// What a replay knows besides its processor and RAM.
#[derive(Clone)]
pub struct ReplayState {
    pub known: Arc<Known>,
    pub threads: ThreadTable,
    /// The registers that the last injection left out.
    pub hidden_registers: RegisterSet,
    /// Whether the last kernel entry was imposed on the processor, which did not try an instruction.
    pub entry_imposed: bool,
    /// Whether a thread is running where the last stitch or the snapshot leaves a machine.
    pub starts_in_thread: bool,
    /// What was written from outside since the last stop.
    pub injected: Vec<Injected>,
    /// The frames that went out of date since the last stop, without being written.
    pub hidden_frames: Vec<Frame>,
}

impl ReplayState {
    pub fn new(known: Known) -> Self {
        Self {
            known: Arc::new(known),
            threads: ThreadTable::default(),
            hidden_registers: RegisterSet::EMPTY,
            entry_imposed: false,
            starts_in_thread: false,
            injected: Vec::new(),
            hidden_frames: Vec::new(),
        }
    }

    pub fn changes(&self) -> usize {
        self.injected.len() + self.hidden_frames.len()
    }

    pub fn clear_changes(&mut self) {
        self.injected.clear();
        self.hidden_frames.clear();
    }
}

/// An [`Observer`] that is also told which memory is known.
pub trait Watcher {
    fn access(&mut self, ram: &Ram, known: &Known, access: &Access) -> Verdict;
    fn next_eviction(&mut self) -> Option<Frame>;
}

/// An observer as a watcher.
pub struct Plain<'a>(pub &'a mut dyn Observer);

impl Watcher for Plain<'_> {
    fn access(&mut self, ram: &Ram, _: &Known, access: &Access) -> Verdict {
        self.0.access(ram, access)
    }

    fn next_eviction(&mut self) -> Option<Frame> {
        self.0.next_eviction()
    }
}

/// An observer as a watcher that also notes stores to frames that are only partly known.
pub struct Learning<'a> {
    pub observer: &'a mut dyn Observer,
    pub stored: FxHashMap<Frame, ByteSet>,
    /// The frame that was last written from outside, which may no longer be wholly known.
    pub edited: Option<Frame>,
}

impl Watcher for Learning<'_> {
    fn access(&mut self, ram: &Ram, known: &Known, access: &Access) -> Verdict {
        let (verdict, frame) = (self.observer.access(ram, access), access.phys.frame());
        if access.accessor == Accessor::Device {
            // The recording has caught up, and has the last word.
            self.stored.clear();
            self.edited = Some(frame);
        } else if access.kind == AccessKind::Write
            && verdict != Verdict::Stop
            && !known.is_whole(frame)
        {
            let start = access.phys.offset();
            self.stored.entry(frame).or_default().insert(start..start + access.length);
            return Verdict::Once;
        }
        verdict
    }

    fn next_eviction(&mut self) -> Option<Frame> {
        self.edited.take().or_else(|| self.observer.next_eviction())
    }
}

/// A watcher as an observer.
pub struct Watching<'a, W> {
    pub watcher: &'a mut W,
    pub known: &'a Known,
    /// Where to note the writes of devices.
    pub injected: Option<&'a mut Vec<Injected>>,
}

impl<W: Watcher> Observer for Watching<'_, W> {
    fn access(&mut self, ram: &Ram, access: &Access) -> Verdict {
        if let (Accessor::Device, Some(injected)) = (access.accessor, &mut self.injected) {
            let &Access { phys, length, .. } = access;
            injected.push(Injected { phys, length, virt: None, changed: true, copied_from: None });
        }
        self.watcher.access(ram, self.known, access)
    }

    fn next_eviction(&mut self) -> Option<Frame> {
        self.watcher.next_eviction()
    }
}
