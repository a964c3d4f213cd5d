//! The label of every byte of the machine.

use std::ops::Range;

use relog_cpu::{Frame, PAGE_SIZE, PhysAddr, RegisterSet};
use rustc_hash::FxHashMap;

use super::cell::{Place, layout};
use super::{Cell, Label, Span};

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
        self.labels(cell.place(), 1).map_or(Label::CLEAN, |labels| labels[0])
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
    pub fn any(&self, span: Span) -> bool {
        self.pieces(span).any(|(labels, _)| count_tainted(labels) > 0)
    }

    /// The label of something that depends on all of the bytes.
    pub fn join(&self, span: Span) -> Label {
        self.pieces(span).flat_map(|(labels, _)| labels).copied().fold(Label::CLEAN, Label::join)
    }

    /// Gives all of the bytes one label.
    pub fn fill(&mut self, span: Span, label: Label) {
        self.update(span, label.is_tainted(), |labels, _| labels.fill(label));
    }

    /// Adds a label to what a byte has.
    pub fn add(&mut self, cell: Cell, label: Label) {
        self.fill(Span::new(cell, 1), self.label(cell).join(label));
    }

    /// Removes the taint of `length` bytes in one frame.
    pub fn clear(&mut self, at: PhysAddr, length: usize) {
        self.fill(Span::new(Cell::memory(at), length), Label::CLEAN);
    }

    pub fn write(&mut self, span: Span, new: &[Label]) {
        self.update(span, count_tainted(new) > 0, |labels, range| {
            labels.copy_from_slice(&new[range]);
        });
    }

    /// The labels of those parts of a span that may hold taint, each with its offset in the span.
    pub fn pieces(&self, span: Span) -> impl Iterator<Item = (&[Label], usize)> {
        span.pieces()
            .filter_map(|(place, range)| Some((self.labels(place, range.len())?, range.start)))
    }

    fn labels(&self, place: Place, length: usize) -> Option<&[Label]> {
        match place {
            Place::Memory(at) => Some(&self.frame(at.frame())?[at.offset()..][..length]),
            Place::Register(at) => Some(&self.registers[at..][..length]),
            Place::Nowhere => None,
        }
    }

    fn update(&mut self, span: Span, taints: bool, change: impl Fn(&mut [Label], Range<usize>)) {
        for (place, range) in span.pieces() {
            match place {
                Place::Register(at) => change(&mut self.registers[at..][..range.len()], range),
                Place::Memory(at) if taints || self.pages.contains_key(&at.frame()) => {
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
                Place::Memory(_) | Place::Nowhere => {}
            }
        }
    }

    pub fn fresh(&self) -> impl Iterator<Item = Frame> {
        self.fresh.iter().copied()
    }

    /// The frames that have gained their first taint since the last call. Evict them, or the
    /// processor goes on using them unobserved.
    pub fn take_fresh(&mut self) -> impl Iterator<Item = Frame> {
        self.fresh.drain(..)
    }

    /// Visits the frames that have gained any taint since the last call.
    pub fn visit_grown(&mut self, mut visit: impl FnMut(Frame, &[Label; PAGE_SIZE])) {
        for (frame, page) in &mut self.pages {
            if std::mem::take(&mut page.grown) {
                visit(*frame, &page.labels);
            }
        }
    }

    pub fn registers(&self) -> &RegisterLabels {
        &self.registers
    }

    pub fn registers_mut(&mut self) -> &mut RegisterLabels {
        &mut self.registers
    }

    /// The registers that hold any taint.
    pub fn tainted_registers(&self) -> RegisterSet {
        let bit = |span, bit: u64| if self.any(span) { bit } else { 0 };
        let data = (0..16).map(|i| bit(Span::gpr(i), 1 << i) | bit(Span::ymm(i), 1 << (16 + i)));
        let x87 = Span::registers(layout::X87, layout::CARRY - layout::X87);
        let rest = bit(x87, RegisterSet::X87.0) | bit(Span::FLAGS, RegisterSet::FLAGS.0);
        RegisterSet(data.fold(rest, |all, bits| all | bits))
    }
}
