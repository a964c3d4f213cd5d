//! Entering and leaving the kernel.

use super::{Interpreter, Outcome, Result};
use crate::bits::{efer, flags, vector};
use crate::debug::Latch;
use crate::gpr::{R11, RCX, RSP};
use crate::memory::Need;
use crate::{Exception, Exit, Shutdown, Trap, VirtAddr};
use iced_x86::Instruction;

/// Offsets in the task state segment.
const KERNEL_STACK: u64 = 4;
const INTERRUPT_STACKS: u64 = 28;
const SYSCALL_LENGTH: u64 = 2;

impl Interpreter<'_> {
    pub(super) fn syscall(&mut self, instruction: &Instruction) -> Result<Outcome> {
        // No compiler puts a prefix on it, and the trap then needs no length.
        let is_plain = instruction.len() as u64 == SYSCALL_LENGTH;
        Err(if is_plain { self.plain_syscall() } else { Exception::INVALID_OPCODE.into() })
    }

    /// What a `syscall` without prefixes leads to.
    #[inline]
    pub(crate) fn plain_syscall(&self) -> Exit {
        let is_allowed = self.state.system.efer & efer::SCE != 0;
        if is_allowed { Exit::Trap(Trap::Syscall) } else { Exception::INVALID_OPCODE.into() }
    }

    /// Runs the kernel's `sysretq`.
    #[inline]
    pub(crate) fn run_sysret(&mut self) -> Result<()> {
        self.sysret()?;
        self.state.registers.rip = self.next;
        Ok(())
    }

    pub(super) fn sysret(&mut self) -> Result<Outcome> {
        let gpr = self.state.registers.gpr;
        if !VirtAddr(gpr[RCX]).is_canonical() {
            return Err(Exception::PROTECTION.into());
        }
        self.set_flags(gpr[R11], !0);
        let system = &mut self.state.system;
        let base = (system.star >> 48) as u16 | 3;
        (self.next, system.cs, system.ss) = (gpr[RCX], base.wrapping_add(16), base.wrapping_add(8));
        Ok(Outcome::Done(Some(Exit::Returned)))
    }

    pub(super) fn iret(&mut self) -> Result<Outcome> {
        let mut frame = [0u64; 5];
        self.read_bytes(
            VirtAddr(self.state.registers.gpr[RSP]),
            bytemuck::cast_slice_mut(&mut frame),
        )?;
        let [rip, cs, rflags, rsp, ss] = frame;
        self.check_code_segment(cs as u16, rip)?;
        self.set_flags(rflags, !0);
        let system = &mut self.state.system;
        (self.next, self.state.registers.gpr[RSP], system.cs, system.ss) =
            (rip, rsp, cs as u16, ss as u16);
        let mut exit = None;
        if self.profile.model.has_debug_unit() {
            // Blocks would not clear the resume flag, and without a breakpoint it has no effect.
            system.set_latch(Latch::Resume, if system.is_debugged() { rflags } else { 0 });
            exit = (system.take_latch(Latch::InNmi) != 0).then_some(Exit::Interruptible);
        }
        Ok(Outcome::Done(if system.is_user() { Some(Exit::Returned) } else { exit }))
    }

    /// Delivers a trap; `instruction` is the one behind a [`Trap::Descriptor`].
    pub(crate) fn deliver(
        &mut self,
        trap: Trap,
        instruction: Option<Instruction>,
    ) -> std::result::Result<(), Shutdown> {
        let rip = self.state.registers.rip;
        let has_latches = self.profile.model.has_debug_unit();
        let keeps_resume_flag = !has_latches || matches!(trap, Trap::Switch(_));
        let resume =
            if keeps_resume_flag { 0 } else { self.state.system.take_latch(Latch::Resume) };
        let first = match trap {
            Trap::Switch(next) => {
                *self.state = self.memory.exchange(self.state, next, self.observer);
                self.memory.configure(&self.state.system);
                Ok(())
            }
            Trap::Syscall => {
                self.enter_by_syscall();
                Ok(())
            }
            Trap::Interrupt(vector) => {
                if vector == vector::NMI && has_latches {
                    self.state.system.set_latch(Latch::InNmi, !0);
                }
                self.enter_by_gate(vector, rip, None, resume, false)
            }
            Trap::Software { vector, length } => self.enter_by_gate(
                vector,
                rip.wrapping_add(length.into()),
                None,
                0,
                vector != vector::DEBUG || length > 1,
            ),
            Trap::Exception(exception) => {
                self.raise(exception).map_err(|_| Exception::new(vector::DOUBLE_FAULT, 0).into())
            }
            Trap::Descriptor => self.run_for_user(instruction),
        };
        match first {
            Err(Exit::Trap(Trap::Exception(second))) => self
                .raise(second)
                .or_else(|_| self.raise(Exception::new(vector::DOUBLE_FAULT, 0)))
                .map_err(|_| Shutdown),
            _ => Ok(()),
        }
    }

    fn run_for_user(&mut self, instruction: Option<Instruction>) -> Result<()> {
        let instruction =
            instruction.filter(crate::table::uses_descriptors).ok_or(Exception::INVALID_OPCODE)?;
        self.next = instruction.next_ip();
        self.segment_instruction(&instruction)?;
        self.state.registers.rip = self.next;
        Ok(())
    }

    fn enter_by_syscall(&mut self) {
        let (registers, system) = (&mut self.state.registers, &mut self.state.system);
        (registers.gpr[RCX], registers.gpr[R11]) =
            (registers.rip.wrapping_add(SYSCALL_LENGTH), registers.rflags);
        (registers.rip, registers.rflags) =
            (system.lstar, registers.rflags & !system.fmask | flags::FIXED);
        system.cs = (system.star >> 32) as u16 & !3;
        system.ss = system.cs.wrapping_add(8);
    }

    fn raise(&mut self, exception: Exception) -> Result<()> {
        match exception.vector {
            vector::PAGE_FAULT => self.state.system.cr2 = exception.address.0,
            vector::DEBUG => self.state.system.report_debug_causes(exception.error),
            _ => {}
        }
        let error = matches!(
            exception.vector,
            vector::DOUBLE_FAULT | 10..=vector::PAGE_FAULT | vector::ALIGNMENT
        )
        .then_some(exception.error);
        let resume = if exception.vector == vector::DEBUG { 0 } else { flags::RF };
        self.enter_by_gate(exception.vector, self.state.registers.rip, error, resume, false)
    }

    /// Goes through the interrupt descriptor table. `checked` is for gates that code asks for.
    fn enter_by_gate(
        &mut self,
        vector: u8,
        back: u64,
        error: Option<u32>,
        extra_flags: u64,
        checked: bool,
    ) -> Result<()> {
        const TRAP_GATE: u64 = 1 << 40;
        const PRESENT_GATE: u64 = 0x8e << 40;
        let (idt, tss, user) =
            (self.state.system.idt, self.state.system.tss.base, self.state.system.is_user());
        let refusal = Exception::new(vector::PROTECTION, u32::from(vector) * 8 + 2);
        if u32::from(vector) * 16 + 15 > idt.limit {
            return Err(refusal.into());
        }
        let [gate, high] = self.read_system(idt.base.wrapping_add(u64::from(vector) * 16))?;
        if gate & PRESENT_GATE != PRESENT_GATE || checked && user && gate >> 45 & 3 != 3 {
            return Err(refusal.into());
        }
        let [stack] = match gate >> 32 & 7 {
            0 if !user => [self.state.registers.gpr[RSP]],
            0 => self.read_system(tss.wrapping_add(KERNEL_STACK))?,
            number => self.read_system(tss.wrapping_add(INTERRUPT_STACKS + 8 * number))?,
        };

        let (registers, system) = (&mut self.state.registers, &mut self.state.system);
        let frame = [
            error.unwrap_or(0).into(),
            back,
            system.cs.into(),
            registers.rflags | extra_flags,
            registers.gpr[RSP],
            system.ss.into(),
        ];
        let frame: &[u8] = bytemuck::cast_slice(&frame[usize::from(error.is_none())..]);
        let top = (stack & !15).wrapping_sub(frame.len() as u64);
        let reach =
            self.memory.reach(VirtAddr(top), frame.len(), Need::STORE, false, self.observer)?;
        self.memory.store(reach, frame);

        registers.gpr[RSP] = top;
        registers.rip = gate & 0xffff | gate >> 48 << 16 | high << 32;
        registers.rflags &=
            !(flags::TF | flags::NT | if gate & TRAP_GATE == 0 { flags::IF } else { 0 });
        system.cs = (gate >> 16) as u16 & !3;
        if user {
            system.ss = 0;
        }
        Ok(())
    }
}
