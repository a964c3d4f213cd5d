//! The commonest system instructions, which translated code runs without the interpreter.

use super::asm::{ADDRESS, Mem, SCRATCH};
use super::block::Block;
use super::decode::Decoded;
use super::routines;
use crate::State;
use crate::bits::flags;
use crate::gpr::RCX;
use crate::jit::{JitContext, Reason};
use iced_x86::{Code, Instruction, Register};
use std::mem::offset_of;

const INTERRUPT_FLAG: usize = offset_of!(JitContext, interrupt_flag);

/// Where in the [`State`] the register lies that an instruction copies to a general one, if it is a
/// selector or a control register.
pub(super) fn field_read_by(instruction: &Instruction) -> Option<usize> {
    let first = instruction.op0_register();
    let is_move = matches!(
        instruction.code(),
        Code::Mov_r32m16_Sreg | Code::Mov_r64m16_Sreg | Code::Mov_r64_cr
    );
    if !is_move || !(first.is_gpr32() || first.is_gpr64()) {
        return None;
    }
    Some(match instruction.op1_register() {
        Register::DS => offset_of!(State, system.ds),
        Register::ES => offset_of!(State, system.es),
        Register::FS => offset_of!(State, system.fs),
        Register::GS => offset_of!(State, system.gs),
        Register::CR2 => offset_of!(State, system.cr2),
        Register::CR3 => offset_of!(State, system.cr3),
        _ => return None,
    })
}

impl Block<'_> {
    /// Writes the instruction if it is one of these, and says whether it was.
    pub(super) fn system_instruction(&mut self, decoded: &Decoded) -> bool {
        let instruction = &decoded.instruction;
        match instruction.code() {
            Code::Pushfq => self.push(|block| {
                let hot = &mut block.out.hot;
                hot.load32(SCRATCH, Mem::slot(INTERRUPT_FLAG));
                hot.load(ADDRESS, Mem::slot(offset_of!(JitContext, other_flags)));
                hot.lea(SCRATCH, Mem::indexed(SCRATCH, ADDRESS, 0, 0));
                SCRATCH
            }),
            Code::Swapgs => {
                let bases =
                    [offset_of!(JitContext, gs_base), offset_of!(JitContext, kernel_gs_base)];
                let ([one, other], hot) = (bases.map(Mem::slot), &mut self.out.hot);
                hot.load(SCRATCH, one);
                hot.load(ADDRESS, other);
                hot.store(one, ADDRESS);
                hot.store(other, SCRATCH);
            }
            Code::Cli => self.out.hot.store_constant32(Mem::slot(INTERRUPT_FLAG), 0),
            Code::Sti => {
                let exit = self.side_exit(Reason::Step);
                self.out.hot.load(SCRATCH, Mem::slot(offset_of!(JitContext, undisturbed)));
                self.out.hot.jump_if_zero(exit);
                self.out.hot.store_constant32(Mem::slot(INTERRUPT_FLAG), flags::IF as i32);
            }
            Code::Cld => self.require_forwards(decoded),
            Code::Rdtsc | Code::Rdtscp => self.read_clock(decoded),
            _ => match field_read_by(instruction) {
                Some(field) => self.read_field(instruction, field),
                None => return false,
            },
        }
        true
    }

    /// Leaves the instruction to the interpreter if the direction flag is set.
    pub(super) fn require_forwards(&mut self, decoded: &Decoded) {
        let exit = self.interpreter_exit(decoded);
        self.out.hot.load(SCRATCH, Mem::slot(offset_of!(JitContext, backwards)));
        self.out.hot.jump_unless_zero(exit);
    }

    fn read_clock(&mut self, decoded: &Decoded) {
        self.count();
        let exit = self.interpreter_exit(decoded);
        self.out.hot.call(routines::clock(self.request.user));
        self.out.hot.jump_if_zero(exit);
        self.flow.checked.displace();
        if decoded.instruction.code() == Code::Rdtscp {
            let field = self.state_field(offset_of!(State, system.tsc_aux));
            self.out.hot.load32(self.destination(RCX), field);
        }
    }

    fn read_field(&mut self, instruction: &Instruction, field: usize) {
        let guest = instruction.op0_register().number();
        let (to, field) = (self.destination(guest), self.state_field(field));
        match instruction.code() {
            Code::Mov_r64_cr => self.out.hot.load(to, field),
            _ => self.out.hot.load16(to, field),
        }
        self.set(guest, to);
    }

    /// An operand for part of the [`State`]. It uses `SCRATCH`.
    fn state_field(&mut self, offset: usize) -> Mem {
        self.out.hot.load(SCRATCH, Mem::slot(offset_of!(JitContext, state)));
        Mem::at(SCRATCH, offset as i32)
    }
}
