//! The marks that a guest makes with `relog_taint` and `relog_untaint`.

use std::ops::Range;

use iced_x86::Code;
use relog_cpu::{Access, Accessor, Cpu, PhysAddr, VirtAddr, gpr};
use relog_taint_engine::{Cell, CellSpan};
use rustc_hash::FxHashMap;

use crate::redact::Limit;

/// The displacements of the two no-ops in guest-tools/include/relog_taint.h.
const UNTAINT: u32 = 0x474c_5200;
const TAINT: u32 = 0x474c_5201;
const MOST_WAITING: usize = 1 << 20;

/// Bytes of one page that the guest has marked.
pub(crate) struct Mark {
    /// Whether they are secret, rather than harmless.
    pub taints: bool,
    pub span: CellSpan,
}

/// Reads marks. One on a page that is not in memory yet waits for the page's first use.
#[derive(Default)]
pub(super) struct Marks {
    waiting: FxHashMap<(PhysAddr, VirtAddr), Range<usize>>,
    pub due: Vec<Mark>,
    /// Whether a mark was longer than all of RAM.
    has_overflowed: bool,
}

/// Whether the next instruction is a mark, and if so whether it taints.
pub(crate) fn next_mark(cpu: &Cpu) -> Option<bool> {
    let instruction = cpu.next_instruction().filter(|each| each.code() == Code::Nop_rm32)?;
    let kind = instruction.memory_displacement32();
    matches!(kind, TAINT | UNTAINT).then_some(kind == TAINT)
}

impl Marks {
    pub(super) fn check_limit(&self) -> Result<(), Limit> {
        let is_too_much = self.has_overflowed || self.waiting.len() > MOST_WAITING;
        if is_too_much { Err(Limit::Data) } else { Ok(()) }
    }

    /// Takes the mark that the processor is about to run.
    pub(super) fn read(&mut self, cpu: &Cpu, taints: bool) {
        let [start, length] = [gpr::RDI, gpr::RSI].map(|index| cpu.registers().gpr[index]);
        self.has_overflowed |= taints && length > cpu.ram().size();
        for (at, part) in VirtAddr(start).pieces(length.min(cpu.ram().size()) as usize) {
            let page = (cpu.system().page_tables(), at.page());
            if cpu.translate(at).is_some() {
                self.due.push(Mark { taints, span: CellSpan::memory(cpu, at, part.len()) });
            } else if taints {
                let new = at.offset()..at.offset() + part.len();
                let range = self.waiting.entry(page).or_insert(new.clone());
                *range = range.start.min(new.start)..range.end.max(new.end);
            }
        }
    }

    /// Notes an access. Returns whether it has made a mark due.
    pub(super) fn access(&mut self, access: &Access) -> bool {
        if self.waiting.is_empty() || !matches!(access.accessor, Accessor::User | Accessor::Kernel)
        {
            return false;
        }
        let Some(range) = self.waiting.remove(&(access.page_tables, access.virt.page())) else {
            return false;
        };
        let first = Cell::memory(access.phys.page() + range.start as u64);
        self.due.push(Mark { taints: true, span: CellSpan::new(first, range.len()) });
        true
    }
}
