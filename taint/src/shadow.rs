//! The label of every byte of the machine.

use std::cell::RefCell;
use std::ops::Range;

use relog_cpu::{Direction, DiskTransfer, Frame, Medium, PAGE_SIZE, PhysAddr, RegisterSet};
use relog_replay::ByteSet;
use rustc_hash::FxHashMap;

use super::cell::{Storage, layout};
use super::origin::{OriginSets, Sweep};
use super::{Cell, CellSpan, Grade, Label, Origin};

/// The labels of all registers, in the order of [`layout`].
pub type RegisterLabels = [Label; layout::END];

const SECTOR: usize = 512;
/// How many pages that have lost their taint are kept for the next frames that gain some.
const SPARE_PAGES: usize = 64;

struct ShadowPage {
    labels: [Label; PAGE_SIZE],
    tainted: ByteSet,
    /// How many bytes are tainted.
    count: usize,
    /// Whether it has gained taint since [`Shadow::visit_grown`] was last called.
    grown: bool,
    /// Whether the TLB may hold the frame on the strength of where its taint lies.
    is_cached: bool,
}

/// The label of every byte of RAM, of the registers and of the disks. Only frames and sectors with
/// taint take up space: eight times their size.
pub struct Shadow {
    pages: FxHashMap<Frame, Box<ShadowPage>>,
    /// Pages with nothing but clean labels.
    spare: Vec<Box<ShadowPage>>,
    registers: RegisterLabels,
    /// By disk or shared file, and sector.
    sectors: FxHashMap<(Medium, u64), Box<[Label; SECTOR]>>,
    /// Frames that have gained taint which the TLB may hide.
    fresh: Vec<Frame>,
    sets: RefCell<OriginSets>,
}

impl Default for Shadow {
    fn default() -> Self {
        let (pages, spare, sectors, fresh, sets) = Default::default();
        Self { pages, spare, registers: [Label::CLEAN; layout::END], sectors, fresh, sets }
    }
}

/// Unlike `any`, this compiles to a few vector instructions.
#[inline]
fn has_taint(labels: &[Label]) -> bool {
    labels.iter().fold(false, |found, label| found | label.is_tainted())
}

#[inline]
fn strongest_of([first, second]: [&[Label]; 2]) -> Label {
    let strongest = |labels: &[Label]| labels.iter().copied().fold(Label::CLEAN, Label::stronger);
    strongest(first).stronger(strongest(second))
}

impl ShadowPage {
    fn clean() -> Box<Self> {
        let (labels, tainted) = ([Label::CLEAN; PAGE_SIZE], ByteSet::EMPTY);
        Box::new(Self { labels, tainted, count: 0, grown: false, is_cached: false })
    }

    /// Brings the record of tainted bytes up to date. Returns whether there are new ones.
    fn recount(&mut self, offsets: Range<usize>) -> bool {
        let mut has_new = false;
        for at in offsets {
            match (self.tainted.contains(at), self.labels[at].is_tainted()) {
                (false, true) => {
                    self.tainted.insert(at..at + 1);
                    self.count += 1;
                    has_new = true;
                }
                (true, false) => {
                    self.tainted.remove(at..at + 1);
                    self.count -= 1;
                }
                _ => {}
            }
        }
        has_new
    }
}

impl Shadow {
    /// The label of one byte.
    pub fn label(&self, cell: Cell) -> Label {
        self.labels(cell.storage(), 1).map_or(Label::CLEAN, |labels| labels[0])
    }

    /// The numbers of a label's origins, in order.
    pub fn origins(&self, label: Label) -> Vec<Range<u64>> {
        match label {
            Label::CLEAN => Vec::new(),
            _ => self.sets.borrow().ranges(label.set()).collect(),
        }
    }

    /// The labels of a frame, if it holds any taint.
    #[inline]
    pub fn frame(&self, frame: Frame) -> Option<&[Label; PAGE_SIZE]> {
        self.pages.get(&frame).map(|page| &page.labels)
    }

    /// The tainted bytes of a frame, if it has any.
    #[inline]
    pub fn tainted_bytes(&self, frame: Frame) -> Option<&ByteSet> {
        self.pages.get(&frame).map(|page| &page.tainted)
    }

    /// The frames that hold taint, in no order.
    pub fn frames(&self) -> impl Iterator<Item = (Frame, &[Label; PAGE_SIZE])> {
        self.pages.iter().map(|(frame, page)| (*frame, &page.labels))
    }

    /// Whether any of the bytes is tainted.
    #[inline]
    pub fn any(&self, span: CellSpan) -> bool {
        let [first, second] = self.halves(span);
        has_taint(first) || has_taint(second)
    }

    /// The label of a byte that depends on both.
    #[inline]
    pub fn join(&self, one: Label, other: Label) -> Label {
        let stronger = one.stronger(other);
        if one.set() == other.set()
            || !one.counts_beside(stronger)
            || !other.counts_beside(stronger)
        {
            return stronger;
        }
        stronger.with_set(self.sets.borrow_mut().union(one.set(), other.set()))
    }

    /// The label of something that depends on all of the bytes.
    pub fn join_all(&self, span: CellSpan) -> Label {
        let halves = self.halves(span);
        let strongest = strongest_of(halves);
        let is_other = |it: &&Label| it.set() != strongest.set() && it.counts_beside(strongest);
        if !strongest.is_tainted() || !halves.iter().any(|half| half.iter().any(|it| is_other(&it)))
        {
            return strongest;
        }
        let others = halves.into_iter().flatten().filter(is_other).map(|label| label.set());
        strongest.with_set(self.sets.borrow_mut().union_of(others.chain([strongest.set()])))
    }

    /// Like [`Self::join_all`], but with only some of the origins.
    #[inline]
    pub(crate) fn strongest(&self, span: CellSpan) -> Label {
        strongest_of(self.halves(span))
    }

    /// Gives all of the bytes one label.
    pub fn fill(&mut self, span: CellSpan, label: Label) {
        self.update(span, label.is_tainted(), |labels, _| labels.fill(label));
    }

    /// Makes each byte a copy of an origin of its own, counting up from `first`.
    pub fn number(&mut self, span: CellSpan, first: Origin) {
        self.update(span, span.length() > 0, |labels, places| {
            for (label, place) in labels.iter_mut().zip(places) {
                *label = Label::new(Origin(first.0 + place as u64), Grade::Copy);
            }
        });
    }

    /// Adds a label to what a byte has.
    pub fn add(&mut self, cell: Cell, label: Label) {
        self.fill(CellSpan::new(cell, 1), self.join(self.label(cell), label));
    }

    /// Removes the taint of `length` bytes in one frame.
    pub fn clear(&mut self, at: PhysAddr, length: usize) {
        self.fill(CellSpan::new(Cell::memory(at), length), Label::CLEAN);
    }

    /// Gives `length` bytes in one frame the labels of those at `from`.
    pub fn copy(&mut self, from: PhysAddr, to: PhysAddr, length: usize) {
        match self.labels(Storage::Memory(from), length).map(<[Label]>::to_vec) {
            Some(labels) => self.write(CellSpan::new(Cell::memory(to), length), &labels),
            None => self.clear(to, length),
        }
    }

    /// Moves labels as a disk has moved bytes. Call it once the device's writes have been cleared.
    pub fn transfer(&mut self, transfer: &DiskTransfer) {
        let mut done = 0;
        while done < transfer.length {
            let (at, offset) = (transfer.phys + done as u64, transfer.offset + done as u64);
            let (sector, start) =
                ((transfer.medium, offset / SECTOR as u64), offset as usize % SECTOR);
            let length = (transfer.length - done).min(SECTOR - start).min(PAGE_SIZE - at.offset());
            match transfer.direction {
                Direction::ToDisk => self.store_in_sector(at, sector, start..start + length),
                Direction::FromDisk => {
                    if let Some(labels) = self.sectors.get(&sector).map(|labels| **labels) {
                        self.write(CellSpan::new(Cell::memory(at), length), &labels[start..]);
                    }
                }
            }
            done += length;
        }
    }

    fn store_in_sector(&mut self, from: PhysAddr, sector: (Medium, u64), part: Range<usize>) {
        let new = self.pages.get(&from.frame()).map(|page| &page.labels[from.offset()..]);
        if new.is_none() && !self.sectors.contains_key(&sector) {
            return;
        }
        let labels = self.sectors.entry(sector).or_insert_with(|| Box::new([Label::CLEAN; SECTOR]));
        labels[part.clone()].copy_from_slice(&new.unwrap_or(&[Label::CLEAN; SECTOR])[..part.len()]);
        if !has_taint(&labels[..]) {
            self.sectors.remove(&sector);
        }
    }

    /// Replaces every label that is not clean.
    pub(crate) fn relabel(&mut self, mut change: impl FnMut(Label) -> Label) {
        let mut change_all = |labels: &mut [Label]| {
            labels.iter_mut().filter(|it| it.is_tainted()).for_each(|it| *it = change(*it));
        };
        change_all(&mut self.registers);
        self.sectors.values_mut().for_each(|labels| change_all(&mut labels[..]));
        self.pages.retain(|_, page| {
            for run in { page.tainted }.runs() {
                change_all(&mut page.labels[run.clone()]);
                page.recount(run);
            }
            page.count > 0
        });
    }

    /// A measure of the memory that sets of origins take.
    pub(crate) fn size_of_sets(&self) -> usize {
        self.sets.borrow().size()
    }

    /// Forgets the sets of origins that neither a byte nor one of the `others` has.
    pub(crate) fn sweep<'a>(&mut self, others: impl Iterator<Item = &'a mut Label>) {
        let mut sweep = Sweep::new(self.sets.take());
        let mut keep = |label: Label| label.with_set(sweep.keep(label.set()));
        others.for_each(|label| *label = keep(*label));
        self.relabel(keep);
        self.sets = sweep.new.into();
    }

    /// Gives the bytes the first of the `new` labels.
    pub(crate) fn write(&mut self, span: CellSpan, new: &[Label]) {
        self.update(span, has_taint(&new[..span.length()]), |labels, range| {
            labels.copy_from_slice(&new[range]);
        });
    }

    /// The labels of a span before its [split](CellSpan::split) and from there on. A half that cannot
    /// hold taint is empty.
    #[inline(always)]
    pub(crate) fn halves(&self, span: CellSpan) -> [&[Label]; 2] {
        let [first, second] = span.storages();
        let (split, rest) = (span.split(), span.length() - span.split());
        let half = |storage, length| self.labels(storage, length).unwrap_or_default();
        [half(first, split), if rest == 0 { &[] } else { half(second, rest) }]
    }

    #[inline(always)]
    fn labels(&self, storage: Storage, length: usize) -> Option<&[Label]> {
        match storage {
            Storage::Memory(at) => Some(&self.frame(at.frame())?[at.offset()..][..length]),
            Storage::Register(at) => Some(&self.registers[at..][..length]),
            Storage::Nowhere => None,
        }
    }

    fn update(
        &mut self,
        span: CellSpan,
        taints: bool,
        change: impl Fn(&mut [Label], Range<usize>),
    ) {
        for (storage, range) in span.pieces() {
            match storage {
                Storage::Register(at) => change(&mut self.registers[at..][..range.len()], range),
                Storage::Memory(at) if taints || self.pages.contains_key(&at.frame()) => {
                    let page = self.pages.entry(at.frame()).or_insert_with(|| {
                        let mut page = self.spare.pop().unwrap_or_else(ShadowPage::clean);
                        page.is_cached = true;
                        page
                    });
                    let offsets = at.offset()..at.offset() + range.len();
                    change(&mut page.labels[offsets.clone()], range);
                    page.grown |= taints;
                    if page.recount(offsets) && page.is_cached {
                        page.is_cached = false;
                        self.fresh.push(at.frame());
                    }
                    if page.count == 0 {
                        self.spare.extend(self.pages.remove(&at.frame()));
                        self.spare.truncate(SPARE_PAGES);
                    }
                }
                Storage::Memory(_) | Storage::Nowhere => {}
            }
        }
    }

    /// Notes that the TLB is to hold a frame until more of its bytes are tainted.
    pub(crate) fn note_cached(&mut self, frame: Frame) {
        self.pages.entry(frame).and_modify(|page| page.is_cached = true);
    }

    /// The frames that have gained taint which the TLB may hide, such as their first, since the
    /// tracker last ran or stepped.
    pub fn fresh(&self) -> impl Iterator<Item = Frame> {
        self.fresh.iter().copied()
    }

    /// Takes the [`fresh`](Self::fresh) frames. Evict them, or the processor goes on using them
    /// unobserved.
    pub(crate) fn take_fresh(&mut self) -> impl Iterator<Item = Frame> {
        self.fresh.drain(..)
    }

    /// Visits the frames that have gained any taint since the last call.
    pub fn visit_grown(&mut self, mut visit: impl FnMut(Frame, &[Label; PAGE_SIZE])) {
        for (frame, page) in &mut self.pages {
            if page.grown {
                page.grown = false;
                visit(*frame, &page.labels);
            }
        }
    }

    /// The labels of the registers.
    pub fn registers(&self) -> &RegisterLabels {
        &self.registers
    }

    /// The labels of the registers, to put back those of a thread that resumes.
    pub fn registers_mut(&mut self) -> &mut RegisterLabels {
        &mut self.registers
    }

    /// The registers that hold any taint.
    pub fn tainted_registers(&self) -> RegisterSet {
        let bit = |cells: Range<usize>, bit| u64::from(has_taint(&self.registers[cells])) * bit;
        let data = (0..16).map(|i| {
            let (gpr, ymm) = (layout::GPR + 8 * i, layout::YMM + 32 * i);
            bit(gpr..gpr + 8, RegisterSet::gpr(i).0) | bit(ymm..ymm + 32, RegisterSet::ymm(i).0)
        });
        let rest = bit(layout::X87..layout::CARRY, RegisterSet::X87.0)
            | bit(layout::CARRY..layout::END, RegisterSet::FLAGS.0);
        RegisterSet(data.fold(rest, |all, bits| all | bits))
    }
}
