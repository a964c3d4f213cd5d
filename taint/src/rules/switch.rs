//! The rule for a switch of vCPUs, which stores all registers in RAM and loads others.

use std::mem::offset_of;

use relog_cpu::{Cpu, Registers, SaveArea, Seat};

use super::Rules;
use crate::effect::{Effect, Link};
use crate::{Cell, CellSpan};

impl Rules {
    /// Adds what the switch did, from `vcpu` with the registers `before` to the state of `cpu`.
    pub(crate) fn switch(vcpu: u8, before: &Registers, cpu: &Cpu, effect: &mut Effect) {
        let (stored, loaded) = (save_area(vcpu), save_area(cpu.system().seat().number));
        effect.write(stored).write(CellSpan::new(Cell::memory(Seat::RUNNING), size_of::<u64>()));
        for (register, slot, link) in slots(stored, before) {
            effect.read(register, link).write(slot);
        }
        for (register, slot, link) in slots(loaded, cpu.registers()) {
            effect.read(slot, link).write(register);
        }
    }

    /// All that a switch to `vcpu` reads.
    pub(crate) fn read_by_switch(vcpu: u8) -> [CellSpan; 2] {
        [CellSpan::registers(0, crate::cell::layout::END), save_area(vcpu)]
    }
}

fn save_area(vcpu: u8) -> CellSpan {
    CellSpan::new(Cell::memory(SaveArea::address(vcpu)), size_of::<SaveArea>())
}

/// Each register that can hold taint, where it lies in `area`, and how one depends on the other.
fn slots(
    area: CellSpan,
    registers: &Registers,
) -> impl Iterator<Item = (CellSpan, CellSpan, Link)> {
    let status = registers.x87.status;
    let general = (0..16).map(|i| (CellSpan::gpr(i), offset_of!(SaveArea, gpr) + 8 * i));
    let vectors = (0..16).map(|i| (CellSpan::ymm(i), offset_of!(SaveArea, ymm) + 32 * i));
    let x87 =
        (0..8).map(move |i| (CellSpan::st(i, status), offset_of!(SaveArea, x87_stack) + 10 * i));
    let copies = general.chain(vectors).chain(x87);
    let mixed = [
        (CellSpan::X87_STATUS, offset_of!(SaveArea, x87_status)),
        (CellSpan::FLAGS, offset_of!(SaveArea, rflags)),
    ];
    copies
        .map(move |(register, at)| (register, area.part(at, register.length()), Link::Copy))
        .chain(mixed.map(|(register, at)| (register, area.part(at, 2), Link::Mix)))
}
