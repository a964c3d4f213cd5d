//! The label of every byte of the machine.

use std::ops::Range;

use relog_cpu::{Frame, PAGE_SIZE, PhysAddr, RegisterSet};
use rustc_hash::FxHashMap;

use super::cell::{Storage, layout};
use super::{Cell, CellSpan, Label};

/// The labels of all registers, in the order of [`layout`].
pub type RegisterLabels = [Label; layout::END];

struct ShadowPage {
    labels: [Label; PAGE_SIZE],
    tainted: usize,
    /// Whether it has gained taint since [`Shadow::visit_grown`] was last called.
    grown: bool,
}

/// The label of every byte of RAM and of the registers. Only frames with taint take up space.
pub struct Shadow {
    pages: FxHashMap<Frame, Box<ShadowPage>>,
    registers: RegisterLabels,
    /// Frames that have gained their first taint, and that the TLB may still hold.
    fresh: Vec<Frame>,
}

impl Default for Shadow {
    fn default() -> Self {
        let registers = [Label::CLEAN; layout::END];
        Self { pages: FxHashMap::default(), registers, fresh: Vec::new() }
    }
}

/// Unlike `any`, this compiles to a few vector instructions.
fn count_tainted(labels: &[Label]) -> usize {
    labels.iter().filter(|label| label.is_tainted()).count()
}

impl Shadow {
    /// The label of one byte.
    pub fn label(&self, cell: Cell) -> Label {
        self.labels(cell.storage(), 1).map_or(Label::CLEAN, |labels| labels[0])
    }

    /// The labels of a frame, if it holds any taint.
    pub fn frame(&self, frame: Frame) -> Option<&[Label; PAGE_SIZE]> {
        self.pages.get(&frame).map(|page| &page.labels)
    }

    /// The frames that hold taint, in no order.
    pub fn frames(&self) -> impl Iterator<Item = (Frame, &[Label; PAGE_SIZE])> {
        self.pages.iter().map(|(frame, page)| (*frame, &page.labels))
    }

    /// Whether any of the bytes is tainted.
    pub fn any(&self, span: CellSpan) -> bool {
        self.pieces(span).any(|(labels, _)| count_tainted(labels) > 0)
    }

    /// The label of something that depends on all of the bytes.
    pub fn join(&self, span: CellSpan) -> Label {
        self.pieces(span).flat_map(|(labels, _)| labels).copied().fold(Label::CLEAN, Label::join)
    }

    /// Gives all of the bytes one label.
    pub fn fill(&mut self, span: CellSpan, label: Label) {
        self.update(span, label.is_tainted(), |labels, _| labels.fill(label));
    }

    /// Adds a label to what a byte has.
    pub fn add(&mut self, cell: Cell, label: Label) {
        self.fill(CellSpan::new(cell, 1), self.label(cell).join(label));
    }

    /// Removes the taint of `length` bytes in one frame.
    pub fn clear(&mut self, at: PhysAddr, length: usize) {
        self.fill(CellSpan::new(Cell::memory(at), length), Label::CLEAN);
    }

    /// Replaces every label. Clean bytes must stay clean.
    pub(crate) fn relabel(&mut self, change: impl Fn(Label) -> Label) {
        self.registers = self.registers.map(&change);
        self.pages.retain(|_, page| {
            page.labels.iter_mut().for_each(|label| *label = change(*label));
            page.tainted = count_tainted(&page.labels);
            page.tainted > 0
        });
    }

    pub(crate) fn write(&mut self, span: CellSpan, new: &[Label]) {
        self.update(span, count_tainted(new) > 0, |labels, range| {
            labels.copy_from_slice(&new[range]);
        });
    }

    /// The labels of those parts of a span that may hold taint, each with its offset in the span.
    pub(crate) fn pieces(&self, span: CellSpan) -> impl Iterator<Item = (&[Label], usize)> {
        span.pieces()
            .filter_map(|(storage, range)| Some((self.labels(storage, range.len())?, range.start)))
    }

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
                        self.fresh.push(at.frame());
                        Box::new(ShadowPage {
                            labels: [Label::CLEAN; PAGE_SIZE],
                            tainted: 0,
                            grown: true,
                        })
                    });
                    let labels = &mut page.labels[at.offset()..][..range.len()];
                    page.tainted -= count_tainted(labels);
                    change(labels, range);
                    page.tainted += count_tainted(labels);
                    page.grown |= taints;
                    if page.tainted == 0 {
                        self.pages.remove(&at.frame());
                    }
                }
                Storage::Memory(_) | Storage::Nowhere => {}
            }
        }
    }

    /// The frames that have gained their first taint since the tracker last ran or stepped.
    pub fn fresh(&self) -> impl Iterator<Item = Frame> {
        self.fresh.iter().copied()
    }

    /// The frames that have gained their first taint since the last call. Evict them, or the
    /// processor goes on using them unobserved.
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
        let bit = |span, bit: u64| if self.any(span) { bit } else { 0 };
        let data =
            (0..16).map(|i| bit(CellSpan::gpr(i), 1 << i) | bit(CellSpan::ymm(i), 1 << (16 + i)));
        let x87 = CellSpan::registers(layout::X87, layout::CARRY - layout::X87);
        let rest = bit(x87, RegisterSet::X87.0) | bit(CellSpan::FLAGS, RegisterSet::FLAGS.0);
        RegisterSet(data.fold(rest, |all, bits| all | bits))
    }
}
