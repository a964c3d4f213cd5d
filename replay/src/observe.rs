//! Observers of a replay: two as one, and the layers between a client's and the processor.
//!
//! ```text
//! processor --> Informing --> InformedObserver: the relogger's, or Plain or Learning --> Observer
//! ```

use relog_cpu::{
    Access, AccessKind, Accessor, DiskTransfer, Frame, Interest, LateReads, Observer, Ram, Verdict,
};
use rustc_hash::FxHashMap;

use crate::{ByteSet, Injected, Known};

/// Two observers as one. Each sees every access that it asked for, and also those that the other
/// did. Pairs nest.
pub struct Both<'a>(pub &'a mut dyn Observer, pub &'a mut dyn Observer);

impl Observer for Both<'_> {
    fn access(&mut self, ram: &Ram, access: &Access) -> Verdict {
        let first = self.0.access(ram, access);
        let second = self.1.access(ram, access);
        first.and(second)
    }

    fn were_read(&mut self, ram: &Ram, reads: LateReads) {
        let reads: Vec<_> = reads.collect();
        self.0.were_read(ram, &mut reads.iter().copied());
        self.1.were_read(ram, &mut reads.into_iter());
    }

    fn next_eviction(&mut self) -> Option<Frame> {
        self.0.next_eviction().or_else(|| self.1.next_eviction())
    }

    fn interest(&self) -> Interest {
        self.0.interest().and(self.1.interest())
    }
}

/// An [`Observer`] that is also told which memory is known.
pub trait InformedObserver {
    /// Like [`Observer::access`].
    fn access(&mut self, ram: &Ram, known: &Known, access: &Access) -> Verdict;

    /// Like [`Observer::were_read`].
    fn were_read(&mut self, ram: &Ram, known: &Known, reads: LateReads);

    /// Like [`Observer::next_eviction`].
    fn next_eviction(&mut self) -> Option<Frame>;

    /// Like [`Observer::interest`].
    fn interest(&self) -> Interest {
        Interest::of_type::<Self>()
    }
}

/// An observer that has no use for what is known.
pub(crate) struct Plain<'a>(pub &'a mut dyn Observer);

impl InformedObserver for Plain<'_> {
    fn access(&mut self, ram: &Ram, _: &Known, access: &Access) -> Verdict {
        self.0.access(ram, access)
    }

    fn were_read(&mut self, ram: &Ram, _: &Known, reads: LateReads) {
        self.0.were_read(ram, reads);
    }

    fn next_eviction(&mut self) -> Option<Frame> {
        self.0.next_eviction()
    }

    fn interest(&self) -> Interest {
        self.0.interest()
    }
}

/// An observer, and a note of the stores to frames that are only partly known.
pub(crate) struct Learning<'a> {
    pub observer: &'a mut dyn Observer,
    pub stored: FxHashMap<Frame, ByteSet>,
    /// The frame that was last written from outside, which may no longer be wholly known.
    pub edited: Option<Frame>,
}

impl InformedObserver for Learning<'_> {
    fn access(&mut self, ram: &Ram, known: &Known, access: &Access) -> Verdict {
        let verdict = self.observer.access(ram, access);
        let frame = access.phys.frame();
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

    fn were_read(&mut self, ram: &Ram, _: &Known, reads: LateReads) {
        self.observer.were_read(ram, reads);
    }

    fn next_eviction(&mut self) -> Option<Frame> {
        self.edited.take().or_else(|| self.observer.next_eviction())
    }

    fn interest(&self) -> Interest {
        Interest::of_type::<Self>().and(self.observer.interest())
    }
}

/// What the processor is given: it informs the client's observer, and notes what devices write.
pub(crate) struct Informing<'a, O> {
    pub observer: &'a mut O,
    pub known: &'a Known,
    /// Where to note the writes of devices, and what disks move.
    pub devices: Option<(&'a mut Vec<Injected>, &'a mut Vec<DiskTransfer>)>,
}

impl<O: InformedObserver> Observer for Informing<'_, O> {
    fn access(&mut self, ram: &Ram, access: &Access) -> Verdict {
        if let (Accessor::Device, Some((injected, _))) = (access.accessor, &mut self.devices) {
            let &Access { phys, length, .. } = access;
            injected.push(Injected { phys, length, virt: None, changed: true, copied_from: None });
        }
        self.observer.access(ram, self.known, access)
    }

    fn were_read(&mut self, ram: &Ram, reads: LateReads) {
        self.observer.were_read(ram, self.known, reads);
    }

    fn transferred(&mut self, transfer: DiskTransfer) {
        if let Some((_, transfers)) = &mut self.devices {
            transfers.push(transfer);
        }
    }

    fn next_eviction(&mut self) -> Option<Frame> {
        self.observer.next_eviction()
    }
}
