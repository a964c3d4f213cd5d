//! The run loop: finds or makes the translation for `rip`, enters it, and deals with how it left.

mod blocks;
mod miss;

pub(crate) use miss::Bounce;

use crate::bits::{cr0, flags, vector};
use crate::coverage::Coverage;
use crate::gpr::RSP;
use crate::interpret::{Interpreter, Outcome};
use crate::native::{self, Reason, unit};
use crate::table::Treatment;
use crate::translate::{MAX_BLOCK, Place};
use crate::{Cpu, Exception, Exit, Observer, VirtAddr};
use iced_x86::{FlowControl, Instruction};

/// Translated code runs for at most this many instructions before the dispatcher looks again.
const MAX_BUDGET: u64 = 1 << 40;

/// What the run loop does next.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Blocks,
    /// Run the instruction at `rip` by itself.
    Single,
}

/// The facts about an instruction's start that its end depends on.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    user: bool,
    stepping: bool,
    shadow: bool,
}

impl Cpu {
    /// Runs until the count reaches `limit` or something needs the caller.
    pub fn run(&mut self, limit: u64, observer: &mut dyn Observer) -> Exit {
        self.run_with_margin(limit, MAX_BLOCK, observer)
    }

    /// Like [`Self::run`], but quicker in user mode, where it may pass the limit by [`Self::SLACK`].
    pub fn run_about(&mut self, limit: u64, observer: &mut dyn Observer) -> Exit {
        // In the kernel, a block's `sti` leaves no note of its shadow for whoever stops after it.
        self.run_with_margin(
            limit,
            if self.state.system.is_user() { 0 } else { MAX_BLOCK },
            observer,
        )
    }

    /// Runs the last `margin` instructions one at a time.
    fn run_with_margin(&mut self, limit: u64, margin: u64, observer: &mut dyn Observer) -> Exit {
        self.state.registers.sanitise();
        let mut next = Next::Blocks;
        loop {
            if self.count >= limit {
                return Exit::Limit;
            }
            if let Some(exit) = self.due().or_else(|| self.probed()) {
                return exit;
            }
            let careful = next == Next::Single || limit - self.count <= margin || self.needs_care();
            match if careful {
                self.run_single(true, observer)
            } else {
                self.run_blocks(limit - margin, observer)
            } {
                Ok(then) => next = then,
                Err(exit) => return exit,
            }
        }
    }

    /// Runs one instruction, whatever the breakpoints and guards. It gives [`Exit::Limit`] if
    /// nothing else came of it.
    pub fn step(&mut self, observer: &mut dyn Observer) -> Exit {
        self.state.registers.sanitise();
        self.due().or_else(|| self.run_single(false, observer).err()).unwrap_or(Exit::Limit)
    }

    /// What must happen before the next instruction.
    #[inline]
    fn due(&mut self) -> Option<Exit> {
        if self.state.system.step_trap_due {
            return Some(Exception::new(vector::DEBUG, 0).into());
        }
        (self.interrupt_waiting && self.is_interruptible()).then_some(Exit::Interruptible)
    }

    /// Reports a candidate or a breakpoint, once each.
    #[inline]
    fn probed(&mut self) -> Option<Exit> {
        let (rip, now) = (VirtAddr(self.state.registers.rip), Some(self.count));
        let fits = |sought: &crate::LandmarkFilter| {
            sought.rip == rip && sought.digest_of(self.registers(), self.ram()) == sought.digest
        };
        if self.sought.as_ref().is_some_and(fits)
            && std::mem::replace(&mut self.reported[1], now) != now
        {
            return Some(Exit::Candidate);
        }
        (self.breakpoints.binary_search(&rip).is_ok()
            && std::mem::replace(&mut self.reported[0], now) != now)
            .then_some(Exit::Breakpoint)
    }

    /// Whether the state has something that blocks take no notice of.
    #[inline]
    fn needs_care(&self) -> bool {
        self.state.system.interrupt_shadow
            || self.state.registers.rflags & flags::TF != 0
            || self.checks_alignment()
    }

    #[inline]
    fn checks_alignment(&self) -> bool {
        let system = &self.state.system;
        self.state.registers.rflags & flags::AC != 0
            && system.is_user()
            && system.cr0 & cr0::AM != 0
    }

    #[inline]
    pub(crate) fn begin_instruction(&self) -> Start {
        let system = &self.state.system;
        Start {
            user: system.is_user(),
            stepping: self.state.registers.rflags & flags::TF != 0,
            shadow: system.interrupt_shadow,
        }
    }

    /// Counts an instruction that ran by itself.
    #[inline]
    pub(crate) fn retire(&mut self, start: Start) {
        self.add_to_count(1, start.user);
        self.end_instruction(start);
    }

    #[inline]
    fn end_instruction(&mut self, start: Start) {
        self.state.system.interrupt_shadow &= !start.shadow;
        self.state.system.step_trap_due = start.stepping;
    }

    #[inline]
    fn add_to_count(&mut self, instructions: u64, user: bool) {
        self.count = self.count.wrapping_add(instructions);
        self.kernel_count = self.kernel_count.wrapping_add(if user { 0 } else { instructions });
    }

    fn run_single(&mut self, guarded: bool, observer: &mut dyn Observer) -> Result<Next, Exit> {
        let (instruction, bytes) = self.fetch_instruction(observer)?;
        let rip = self.state.registers.rip;
        self.cover(VirtAddr(rip), instruction.len());
        if guarded
            && self.guarded.0 != 0
            && self.guarded.intersects(self.translator.registers_of(&instruction))
        {
            return Err(Exit::Guarded);
        }
        if self.checks_alignment() {
            self.interpreter(observer).check_alignment(&rebased(instruction, rip))?;
        }
        match self.profile.treatment(&instruction) {
            Treatment::Undefined => return Err(Exception::INVALID_OPCODE.into()),
            Treatment::Interpreted => return self.interpret(rebased(instruction, rip), observer),
            _ => {}
        }
        if self.translator.is_full() {
            self.flush_code();
        }
        let code = self.translator.single(&bytes[..instruction.len()], self.memory.ram());
        let (start, before) = (self.begin_instruction(), self.count);
        let mut next = Ok(Next::Single);
        // It may first have to ask for a register unit.
        while next.is_ok() && self.count == before {
            next = self.enter(code, rip, 0, Some(&instruction), observer);
        }
        if self.count != before {
            self.end_instruction(start);
        }
        next.map(|_| Next::Blocks)
    }

    /// Runs the blocks that start before the count reaches `limit`.
    #[inline(always)]
    fn run_blocks(&mut self, limit: u64, observer: &mut dyn Observer) -> Result<Next, Exit> {
        let rip = VirtAddr(self.state.registers.rip);
        match self.find_block(rip, observer)? {
            Some(code) => {
                self.enter(code, rip.page().0, (limit - self.count).min(MAX_BUDGET), None, observer)
            }
            None => Ok(Next::Single),
        }
    }

    /// Runs translated code: blocks that may start while `budget` lasts, or the `single` instruction.
    #[inline(always)]
    fn enter(
        &mut self,
        code: u32,
        page: u64,
        budget: u64,
        single: Option<&Instruction>,
        observer: &mut dyn Observer,
    ) -> Result<Next, Exit> {
        let user = self.state.system.is_user();
        let trail = self.memory.coverage.as_ref().map(Coverage::trail_start);
        let budget = trail.map_or(budget, |_| budget.min(Coverage::BUDGET));
        let (bounds, start) = (self.translator.bounds(), (budget << 6).wrapping_neg() + 12);
        let slots = self.memory.slots(user);
        native::load(
            slots,
            &self.state.registers,
            self.units | if user { unit::VECTOR } else { 0 },
        );
        slots.undisturbed = u64::from(!self.interrupt_waiting);
        (slots.page, slots.budget, slots.guarded) = (page, start, self.guarded.0);
        slots.code = (bounds.start + code as usize) as u64;
        slots.trail = trail.unwrap_or(0);

        let mut abandoned = None;
        let (reason, detail, extra) = loop {
            let slots = self.memory.slots(user);
            // SAFETY: `code` starts a block, and a miss is resumed only with what `resolve` gave.
            unsafe { native::enter(slots, &mut self.state.registers, bounds.clone()) };
            let left = Reason::split(slots.reason);
            if left.0 != Reason::Miss {
                break left;
            }
            let (check, address, page) =
                (self.translator.check_before(slots.code), slots.address, slots.page);
            let running = single.is_none().then_some(VirtAddr(page));
            match self.resolve(check, VirtAddr(address), running, observer) {
                Ok(Some(host)) => self.memory.slots(user).addend = host.wrapping_sub(address),
                other => {
                    abandoned = Some((check.place, other.err()));
                    break left;
                }
            }
        };

        let slots = self.memory.slots(user);
        native::unload(slots, &mut self.state.registers);
        let (page, address, host_code, ran) =
            (slots.page, slots.address, slots.code, slots.budget.wrapping_sub(start) >> 6);
        let trail = slots.trail;
        self.memory.follow_trail(trail);
        self.add_to_count(ran, user);
        self.state.registers.rip = page.wrapping_add(detail);
        if let Some((reach, range)) =
            self.bounce.write_back.take().filter(|_| reason == Reason::Jump)
        {
            self.memory.store(reach, &self.bounce.bytes[range]);
        }
        match reason {
            Reason::At => Ok(Next::Blocks),
            Reason::Step => Ok(Next::Single),
            Reason::Interpret => {
                self.interpret(rebased(self.translator.interpreted(address), page), observer)
            }
            Reason::Link => self.link(address),
            Reason::Jump => self.jump(VirtAddr(address)),
            Reason::Units => {
                self.units |= extra;
                Ok(Next::Blocks)
            }
            Reason::Fault => {
                self.stop_at(page, self.translator.place_at(host_code));
                Err(Exception::new(detail as u8, 0).into())
            }
            Reason::Miss => {
                let Some((place, exit)) = abandoned else { return Ok(Next::Single) };
                self.stop_at(page, place);
                self.abandon(exit, single, observer)
            }
        }
    }

    fn stop_at(&mut self, page: u64, place: Place) {
        self.state.registers.rip = page.wrapping_add(place.offset.into());
        self.add_to_count(place.uncounted.into(), self.state.system.is_user());
    }

    /// Completes the jump at `rip`, or takes it back and faults if the target is not canonical.
    #[inline]
    fn jump(&mut self, target: VirtAddr) -> Result<Next, Exit> {
        let bad = (!target.is_canonical()).then(|| self.next_instruction()).flatten();
        let Some(branch) = bad.filter(|last| last.flow_control() != FlowControl::Next) else {
            self.state.registers.rip = target.0;
            return Ok(Next::Blocks);
        };
        let rsp = &mut self.state.registers.gpr[RSP];
        *rsp = rsp.wrapping_sub(branch.stack_pointer_increment() as u64);
        self.add_to_count(u64::MAX, self.state.system.is_user());
        Err(Exception::PROTECTION.into())
    }

    #[inline]
    fn interpreter<'a>(&'a mut self, observer: &'a mut dyn Observer) -> Interpreter<'a> {
        Interpreter::new(self.profile, &mut self.state, &mut self.memory, observer)
    }

    fn interpret(
        &mut self,
        instruction: Instruction,
        observer: &mut dyn Observer,
    ) -> Result<Next, Exit> {
        let start = self.begin_instruction();
        match self.interpreter(observer).run(&instruction)? {
            Outcome::Done(exit) => {
                self.retire(start);
                exit.map_or(Ok(Next::Blocks), Err)
            }
            Outcome::Needs(source, pending) => {
                self.pending = Some(pending);
                Err(Exit::Read(source))
            }
        }
    }
}

/// Moves an instruction that was decoded at an offset from `base` to its real address.
#[inline]
fn rebased(mut instruction: Instruction, base: u64) -> Instruction {
    instruction.set_next_ip(instruction.next_ip().wrapping_add(base));
    if instruction.is_ip_rel_memory_operand() {
        instruction
            .set_memory_displacement64(instruction.memory_displacement64().wrapping_add(base));
    }
    instruction
}
