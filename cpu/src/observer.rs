//! Watching memory accesses.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{ByteSet, PAGE_SIZE, PhysAddr, Ram, VirtAddr};

/// What an access does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessKind {
    /// It reads.
    Read,
    /// It writes, and may read the same bytes first.
    Write,
    /// It fetches instructions. Any of the page's bytes may be run from then on.
    Fetch,
}

/// Who makes an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accessor {
    /// An instruction in user mode.
    User,
    /// An instruction in kernel mode, or the processor for a descriptor table or interrupt frame.
    Kernel,
    /// The page walker, for one entry.
    Walker,
    /// A device.
    Device,
}

/// An access to RAM, within one page.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// What it does.
    pub kind: AccessKind,
    /// False for a write that replaces every byte without looking at it.
    pub reads: bool,
    /// Who makes it.
    pub accessor: Accessor,
    /// The virtual address; for the walker the one being translated, for a device zero.
    pub virt: VirtAddr,
    /// The top page table of the current address space.
    pub page_tables: PhysAddr,
    /// The physical address of the first byte.
    pub phys: PhysAddr,
    /// The number of bytes.
    pub length: usize,
    /// What it writes, if that is simply a general register of 32 or 64 bits. Not every such write says so.
    pub value: Option<u64>,
}

/// Bytes that an instruction is about to reach, by [`Cpu::next_accesses`](crate::Cpu::next_accesses).
#[derive(Clone, Copy, Debug)]
pub struct DataAccess {
    /// Where they start.
    pub address: VirtAddr,
    /// How many there are. For a `rep` it is just the first.
    pub size: usize,
    /// Whether it may write them.
    pub writes: bool,
}

/// An observer's answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Go on, and report no more accesses of this kind, by this accessor through this virtual page,
    /// until it is evicted. Caching a write caches reads too.
    Cache,
    /// Like `Cache`, but go on reporting the accesses that touch these bytes of the page, its *holes*.
    /// The others cost several times as much as under `Cache`, and a tenth of a report.
    CacheExcept(Box<ByteSet>),
    /// Like `Once`, but reads may be made first, and then go to [`Observer::were_read`]. That costs a
    /// fifth of a report.
    Later,
    /// Go on, and report the next access as well.
    Once,
    /// Stop before the instruction, with [`Exit::Stopped`](crate::Exit::Stopped). It counts as
    /// `Once` for the walker and devices, and while a trap is being delivered.
    Stop,
}

impl Verdict {
    /// Caches the page of `virt`, but goes on reporting the accesses that touch `ranges` of addresses.
    pub fn around(virt: VirtAddr, ranges: impl Iterator<Item = Range<u64>>) -> Self {
        let page = virt.page().0;
        let offset = |at: u64| at.saturating_sub(page).min(PAGE_SIZE as u64) as usize;
        Self::except(ranges.map(|range| offset(range.start)..offset(range.end)))
    }

    /// Caches a page, but goes on reporting the accesses that touch these offsets.
    pub fn except(holes: impl IntoIterator<Item = Range<usize>>) -> Self {
        let mut all: Option<Box<ByteSet>> = None;
        for hole in holes.into_iter().filter(|hole| !hole.is_empty()) {
            all.get_or_insert_default().insert(hole);
        }
        all.map_or(Self::Cache, Self::CacheExcept)
    }

    /// A verdict that hides no access that either of two would report.
    #[inline]
    pub fn and(self, other: Self) -> Self {
        use Verdict::*;
        match (self, other) {
            (Stop, _) | (_, Stop) => Stop,
            (Once, _) | (_, Once) => Once,
            (Cache, other) | (other, Cache) => other,
            (Later, Later) => Later,
            (Later, CacheExcept(_)) | (CacheExcept(_), Later) => Once,
            (CacheExcept(mut holes), CacheExcept(others)) => {
                *holes = *holes | *others;
                CacheExcept(holes)
            }
        }
    }
}

/// Stands for the accesses that an observer wants to see. What it let the TLB cache stays hidden
/// from the next observer, so a replay flushes the TLB when this changes from one run to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interest(u64);

impl Interest {
    /// Of an observer that is content with any TLB.
    pub const NOTHING: Self = Self(0);

    /// One that differs from all others.
    pub fn fresh() -> Self {
        // The top bit sets these apart from the addresses that stand for types.
        static NEXT: AtomicU64 = AtomicU64::new(1 << 63);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// One for all values of a type.
    pub fn of_type<T: ?Sized>() -> Self {
        Self(std::any::type_name::<T>().as_ptr().addr() as u64)
    }

    /// That of two observers together, which changes when either does.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::NOTHING, only) | (only, Self::NOTHING) => only,
            _ => Self(twox_hash::XxHash3_64::oneshot(bytemuck::bytes_of(&[self.0, other.0]))),
        }
    }
}

/// See [`Observer::were_read`].
pub type LateReads<'a> = &'a mut dyn Iterator<Item = (PhysAddr, usize)>;

/// Sees each access that misses the TLB, before it happens.
///
/// An access may be reported twice, and a reported one may not happen if another part of its
/// instruction faults. The walker's reads are cached whatever the verdict, until the table's frame
/// is evicted. A fetch that is not cached runs one instruction.
pub trait Observer {
    /// Reports an access; `ram` still holds the old bytes.
    fn access(&mut self, ram: &Ram, access: &Access) -> Verdict;

    /// Reports [late](Verdict::Later) reads by their addresses and lengths, each within a page. They
    /// come before any other report that follows them, and before the run ends.
    fn were_read(&mut self, _: &Ram, _: LateReads) {}

    /// Names a frame to evict, as [`GuestRam::evict`](crate::GuestRam::evict) does. It is called after
    /// each `access` until it returns `None`, and takes effect before that access is cached.
    fn next_eviction(&mut self) -> Option<crate::Frame> {
        None
    }

    /// Reports what a disk has moved. A replay collects these, and passes none on to its observer.
    fn transferred(&mut self, _: crate::DiskTransfer) {}

    /// What it wants to see. By default all values of a type want the same, for ever. One that comes
    /// to want accesses that it let be cached evicts their frames, or keeps an [`Interest::fresh`]
    /// and renews it then.
    fn interest(&self) -> Interest {
        Interest::of_type::<Self>()
    }
}

/// The observer that wants to see nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unobserved;

impl Observer for Unobserved {
    fn access(&mut self, _: &Ram, _: &Access) -> Verdict {
        Verdict::Cache
    }

    fn interest(&self) -> Interest {
        Interest::NOTHING
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merged_verdict_hides_nothing_that_either_side_wants() {
        let except = |hole| Verdict::except([hole]);
        let all = [
            Verdict::Cache,
            except(1..3),
            except(5..6),
            Verdict::Later,
            Verdict::Once,
            Verdict::Stop,
        ];
        let reports = |verdict: &Verdict, offset| match verdict {
            Verdict::Cache => false,
            Verdict::CacheExcept(holes) => holes.contains(offset),
            Verdict::Later | Verdict::Once | Verdict::Stop => true,
        };
        for (a, b) in all.iter().flat_map(|a| all.iter().map(move |b| (a, b))) {
            let merged = a.clone().and(b.clone());
            assert_eq!(merged == Verdict::Stop, *a == Verdict::Stop || *b == Verdict::Stop);
            for offset in 0..8 {
                let is_wanted = reports(a, offset) || reports(b, offset);
                assert_eq!(reports(&merged, offset), is_wanted, "{a:?} and {b:?} at {offset}");
                let can_wait = |it: &Verdict| *it == Verdict::Later || !reports(it, offset);
                assert!(merged != Verdict::Later || can_wait(a) && can_wait(b));
            }
        }
    }
}
