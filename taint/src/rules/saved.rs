//! Rules for the instructions that save and restore the x87 and vector registers.

use iced_x86::Mnemonic;
use relog_cpu::bits::xstate;
use relog_cpu::gpr;

use super::operands::Step;
use crate::CellSpan;
use crate::effect::Link;

/// Offsets in an `xsave` area in the standard format.
const STATUS: usize = 2;
const STACK: usize = 32;
const XMM: usize = 160;
const PRESENT: u64 = 512;
const UPPER: usize = 576;
const SIZE: usize = 832;

/// Adds the instruction's effect, or returns `None` and adds nothing.
pub(super) fn rule(step: &mut Step) -> Option<()> {
    use Mnemonic::*;
    let legacy = xstate::X87 | xstate::SSE;
    let requested = step.before.gpr[gpr::RAX] & step.cpu.system().xcr0;
    match step.instruction.mnemonic() {
        Fxsave | Fxsave64 => save(step, legacy),
        Xsave | Xsave64 | Xsaveopt | Xsaveopt64 => save(step, requested),
        Fxrstor | Fxrstor64 => restore(step, legacy, legacy),
        Xrstor | Xrstor64 => {
            let mut present = [u8::MAX];
            step.cpu.read_virtual(step.address(0, 0) + PRESENT, &mut present);
            restore(step, requested, present[0].into());
        }
        _ => return None,
    }
    Some(())
}

/// Each register's component, its bytes, and where they lie in the area.
fn slots(area: CellSpan, status: u16) -> impl Iterator<Item = (u64, CellSpan, CellSpan)> {
    let stack = (0..8).map(move |i| (xstate::X87, CellSpan::st(i, status), STACK + 16 * i));
    let low = (0..16).map(|i| (xstate::SSE, CellSpan::ymm(i).part(0, 16), XMM + 16 * i));
    let high = (0..16).map(|i| (xstate::AVX, CellSpan::ymm(i).rest(16), UPPER + 16 * i));
    let slots = stack.chain(low).chain(high);
    slots.map(move |(component, register, at)| {
        (component, register, area.part(at, register.length()))
    })
}

fn save(step: &mut Step, components: u64) {
    let area = step.memory(step.address(0, 0), SIZE);
    if components & xstate::X87 != 0 {
        step.effect.read(CellSpan::X87_STATUS, Link::Shuffle).write(area.part(STATUS, 2));
    }
    for (component, register, slot) in slots(area, step.before.x87.status) {
        if components & component != 0 {
            step.effect.copy(slot, register);
        }
    }
}

fn restore(step: &mut Step, components: u64, present: u64) {
    let area = step.memory(step.address(0, 0), SIZE);
    let status = (xstate::X87, CellSpan::X87_STATUS, area.part(STATUS + 1, 1));
    for (component, register, slot) in slots(area, step.cpu.registers().x87.status).chain([status])
    {
        if components & component & present != 0 {
            step.effect.read(slot, Link::Copy);
        }
        if components & component != 0 {
            step.effect.write(register);
        }
    }
}
