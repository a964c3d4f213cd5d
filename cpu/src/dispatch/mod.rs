//! The run loop: finds or makes the translation for `rip`, enters it, and deals with how it left.

mod aperture;
mod blocks;
mod miss;

pub(crate) use miss::Bounce;

use crate::bits::vector;
use crate::code::{Checks, CodeId};
use crate::coverage::Coverage;
use crate::gpr::RSP;
use crate::interpret::{Interpreter, Outcome};
use crate::jit::{self, Budget, Reason, unit};
use crate::table::Treatment;
use crate::translate::{GuestSite, LinkId, MAX_BLOCK, Single, routines};
use crate::{Cpu, Exception, Exit, Gate, Observer, RegisterSet, Trap, VirtAddr};
use iced_x86::{FlowControl, Instruction};

/// A shared check in a region gets a careful copy once it has failed this often.
const FAILURES_BEFORE_COPY: u8 = 6;

/// What the run loop does next.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Blocks,
    /// The same, at a place that may lie in the middle of a region.
    Resume,
    /// Run the instruction at `rip` by itself.
    Single,
    /// The same, after it faulted in an aperture.
    Faulted,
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
            if self.vcpu.state.system.is_user() { 0 } else { MAX_BLOCK },
            observer,
        )
    }

    /// Like [`Self::run`], but it may pass the limit by [`Self::SLACK`], and most system calls and their
    /// returns are no exits. The `gate` says which calls were made.
    pub fn run_across(&mut self, limit: u64, gate: &mut Gate, observer: &mut dyn Observer) -> Exit {
        self.vcpu.gate = Some(*gate);
        let exit = self.run_with_margin(limit, 0, observer);
        *gate = self.vcpu.gate.take().unwrap_or(*gate);
        match exit {
            // A block's `sti` leaves no note of its shadow, so the last instruction runs by itself.
            Exit::Limit if !self.system().is_user() => self.run(self.vcpu.count + 1, observer),
            exit => exit,
        }
    }

    /// Runs the last `margin` instructions one at a time.
    fn run_with_margin(&mut self, limit: u64, margin: u64, observer: &mut dyn Observer) -> Exit {
        self.vcpu.state.registers.sanitise();
        let mut next = Next::Resume;
        loop {
            if self.vcpu.count >= limit {
                return Exit::Limit;
            }
            if let Some(exit) = self.vcpu.due().or_else(|| self.probed()) {
                return exit;
            }
            let careful = limit - self.vcpu.count <= margin
                || self.vcpu.needs_care()
                || self.takes_single_for_guards();
            let is_in_blocks = matches!(next, Next::Blocks | Next::Resume) && !careful;
            let ran = match next {
                _ if is_in_blocks => self.run_blocks(limit - margin, next, observer),
                Next::Faulted => self.run_faulted(observer),
                _ => self.run_alone(true, observer),
            };
            match ran {
                Ok(then) => next = then,
                // Among claims, only an instruction that runs by itself is stopped for good.
                Err(Exit::Stopped | Exit::Trap(Trap::Descriptor))
                    if is_in_blocks && !self.memory.enforced_claims().is_empty() =>
                {
                    next = Next::Single
                }
                Err(exit) => return exit,
            }
        }
    }

    /// Runs one instruction, whatever the breakpoints and guards. It gives [`Exit::Limit`] if
    /// nothing else came of it.
    pub fn step(&mut self, observer: &mut dyn Observer) -> Exit {
        self.vcpu.state.registers.sanitise();
        self.vcpu.due().or_else(|| self.run_alone(false, observer).err()).unwrap_or(Exit::Limit)
    }

    /// Reports a candidate or a breakpoint, once each.
    #[inline]
    fn probed(&mut self) -> Option<Exit> {
        let (rip, now) = (VirtAddr(self.vcpu.state.registers.rip), Some(self.vcpu.count));
        let fits = |filter: &crate::LandmarkFilter| {
            filter.rip == rip && filter.digest_of(self.registers(), self.ram()) == filter.digest
        };
        if self.vcpu.reported_candidate != now && self.code.probes.filter.as_ref().is_some_and(fits)
        {
            self.vcpu.reported_candidate = now;
            return Some(Exit::Candidate);
        }
        if self.vcpu.reported_breakpoint != now && self.code.probes.has_breakpoint(rip) {
            self.vcpu.reported_breakpoint = now;
            return Some(Exit::Breakpoint);
        }
        None
    }

    /// Runs one instruction, under the guest's debug registers.
    #[inline]
    fn run_alone(&mut self, guarded: bool, observer: &mut dyn Observer) -> Result<Next, Exit> {
        if !self.is_watching() {
            return self.run_single(guarded, observer);
        }
        let watched = self.begin_watched()?;
        let next = self.run_single(guarded, observer);
        self.end_watched(watched);
        next
    }

    #[inline]
    fn run_single(&mut self, guarded: bool, observer: &mut dyn Observer) -> Result<Next, Exit> {
        if self.memory.enforced_claims().is_empty() {
            return self.attempt_single(guarded, observer);
        }
        self.memory.begin_attempt();
        let outcome = self.attempt_single(guarded, observer);
        self.memory.end_attempt(outcome)
    }

    fn attempt_single(&mut self, guarded: bool, observer: &mut dyn Observer) -> Result<Next, Exit> {
        let single = self.fetch_single(observer)?;
        let Single { instruction, treatment, used, code } = single;
        let rip = self.vcpu.state.registers.rip;
        self.cover(VirtAddr(rip), instruction.len());
        if guarded && self.guards.registers.intersects(used) {
            return Err(Exit::Guarded);
        }
        if self.vcpu.checks_alignment() {
            self.interpreter(observer).check_alignment(&rebased(instruction, rip))?;
        }
        match treatment {
            Treatment::Undefined => return Err(Exception::INVALID_OPCODE.into()),
            Treatment::Interpreted => return self.interpret(rebased(instruction, rip), observer),
            _ => {}
        }
        let (start, before) = (self.vcpu.begin_instruction(), self.vcpu.count);
        let mut next = Ok(Next::Single);
        // It may first have to ask for a register unit.
        while next.is_ok() && self.vcpu.count == before {
            next = self.enter(code, rip, 0, Some(&single), observer);
        }
        if self.vcpu.count != before {
            self.vcpu.end_instruction(start);
        }
        next.map(|_| Next::Resume)
    }

    /// Runs the blocks that start before the count reaches `limit`.
    #[inline(always)]
    fn run_blocks(
        &mut self,
        limit: u64,
        next: Next,
        observer: &mut dyn Observer,
    ) -> Result<Next, Exit> {
        let rip = VirtAddr(self.vcpu.state.registers.rip);
        if self.code.sampler.remaining == 0 {
            self.sample(rip);
        }
        let Some(code) = self.find_block(rip, next, observer)? else { return Ok(Next::Single) };
        let budget = (limit - self.vcpu.count).min(self.code.sampler.remaining);
        self.enter(code, rip.page().0, budget, None, observer)
    }

    /// Runs translated code: blocks that may start while `budget` lasts, or the `single` instruction.
    #[inline(always)]
    fn enter(
        &mut self,
        code: u32,
        page: u64,
        budget: u64,
        single: Option<&Single>,
        observer: &mut dyn Observer,
    ) -> Result<Next, Exit> {
        let mut user = self.vcpu.state.system.is_user();
        let may_cross = single.is_none() && self.vcpu.may_cross();
        let write_log = self.memory.coverage.as_ref().map(Coverage::write_log_start);
        let budget = write_log.map_or(budget, |_| budget.min(Coverage::BUDGET));
        let (bounds, start) = (self.code.translator.bounds(), Budget::of(budget));
        let passes_breakpoint = self.vcpu.reported_breakpoint == Some(self.vcpu.count)
            && self.code.probes.has_breakpoint(VirtAddr(self.vcpu.state.registers.rip));
        let context = self.memory.context(user);
        let units = match single {
            Some(single) if !single.used.intersects(RegisterSet::MXCSR | RegisterSet::X87) => 0,
            _ => self.vcpu.units | if user { unit::VECTOR } else { 0 },
        };
        jit::load(context, &self.vcpu.state, units);
        self.vcpu.load_clock(&mut context.clock, start);
        context.undisturbed = u64::from(!self.vcpu.interrupt_waiting);
        (context.page, context.budget, context.guarded) = (page, start, self.guards.registers.0);
        context.enter = bounds.start as u64 + u64::from(routines::ENTER);
        context.leave = bounds.start as u64 + u64::from(routines::LEAVE);
        context.code = (bounds.start + code as usize) as u64;
        context.write_log = write_log.unwrap_or(0);
        context.passes_breakpoint = passes_breakpoint.into();
        context.gate = self.vcpu.gate.as_mut().map_or(0, |gate| std::ptr::from_mut(gate) as u64);

        let mut abandoned = None;
        let (reason, detail, number) = loop {
            self.memory.update_apertures(user);
            let other = may_cross.then(|| self.memory.ready_context(!user)).flatten();
            let other = other.map_or(0, |context| std::ptr::from_mut(context) as u64);
            let context = self.memory.context(user);
            context.other = other;
            // SAFETY: `code` starts a block, a miss is resumed only with what `resolve` gave, the
            // apertures have just lost the rights that they should, and `may_cross` needs a gate.
            unsafe { jit::enter(context, &mut self.vcpu.state, bounds.clone()) };
            self.memory.report_reads(observer);
            user = self.vcpu.state.system.is_user();
            let context = self.memory.context(user);
            let left = Reason::split(context.reason);
            if left.0 != Reason::Miss {
                break left;
            }
            let (check, address, page) =
                (self.code.translator.check_before(context.code), context.address, context.page);
            let running = single.is_none().then(|| VirtAddr(self.page_base(check.site.page, page)));
            match self.resolve(check, VirtAddr(address), running, observer) {
                Ok(Some(host)) => self.memory.context(user).addend = host.wrapping_sub(address),
                other => {
                    abandoned = Some((check, other.err()));
                    break left;
                }
            }
        };

        let context = self.memory.context(user);
        jit::unload(context, &mut self.vcpu.state);
        context.passes_breakpoint = 0;
        let kernel_lead = self.vcpu.take_kernel_lead();
        self.vcpu.unload_clock(&context.clock, kernel_lead);
        let (page, address, host_code, ran) =
            (context.page, context.address, context.code, context.budget.spent_since(start));
        let (write_log, link) = (context.write_log, LinkId(context.addend as u32));
        let page = self.page_base(number, page);
        self.code.sampler.remaining = self.code.sampler.remaining.saturating_sub(ran.max(0) as u64);
        self.memory.take_write_log(write_log);
        self.vcpu.add_to_count(ran as u64, user);
        self.vcpu.kernel_count = self.vcpu.kernel_count.wrapping_add_signed(kernel_lead);
        self.vcpu.state.registers.rip = page.wrapping_add(detail);
        if let Some((reach, range)) =
            self.bounce.write_back.take().filter(|_| reason == Reason::Jump)
        {
            self.memory.store(reach, &self.bounce.bytes[range]);
        }
        match reason {
            Reason::At => Ok(Next::Resume),
            Reason::Step => Ok(Next::Single),
            Reason::Interpret => {
                self.interpret(rebased(self.code.translator.interpreted(address), page), observer)
            }
            Reason::Syscall => Err(self.interpreter(observer).plain_syscall()),
            Reason::Sysret => {
                let start = self.vcpu.begin_instruction();
                self.interpreter(observer).run_sysret()?;
                self.vcpu.retire(start);
                Err(Exit::Returned)
            }
            Reason::Link => self.link(link),
            Reason::Jump => self.jump(VirtAddr(address)),
            Reason::NeedsVectors | Reason::NeedsX87 => {
                self.vcpu.units |=
                    unit::VECTOR | if reason == Reason::NeedsX87 { unit::X87 } else { 0 };
                Ok(Next::Blocks)
            }
            Reason::Fault => {
                let site = self.code.translator.site_at(host_code);
                self.stop_at(page, site);
                let has_apertures = self.code.pages[CodeId(site.page)].checks == Checks::Apertures;
                match detail as u8 {
                    vector::STACK | vector::PROTECTION | vector::PAGE_FAULT if has_apertures => {
                        Ok(Next::Faulted)
                    }
                    vector::PAGE_FAULT => panic!("the host has no memory behind a checked access"),
                    vector => Err(Exception::new(vector, 0).into()),
                }
            }
            Reason::Miss => {
                let Some((check, exit)) = abandoned else { return Ok(Next::Single) };
                self.stop_at(page, check.site);
                let is_shared_in_region = check.span.is_some() && check.site.page != 0;
                if is_shared_in_region
                    && exit.is_none()
                    && self.code.translator.count_failure(host_code) == FAILURES_BEFORE_COPY
                {
                    self.add_careful_copy(host_code);
                }
                self.abandon(exit, single.map(|single| &single.instruction), observer)
            }
        }
    }

    fn stop_at(&mut self, page: u64, site: GuestSite) {
        self.vcpu.state.registers.rip =
            self.page_base(site.page, page).wrapping_add(site.offset.into());
        let rsp = &mut self.vcpu.state.registers.gpr[RSP];
        *rsp = rsp.wrapping_add_signed(site.stack_lag.into());
        self.vcpu.add_to_count(site.uncounted.into(), self.vcpu.state.system.is_user());
    }

    /// Completes the jump at `rip`, or takes it back and faults if the target is not canonical.
    #[inline]
    fn jump(&mut self, target: VirtAddr) -> Result<Next, Exit> {
        let bad = (!target.is_canonical()).then(|| self.next_instruction()).flatten();
        let Some(branch) = bad.filter(|last| last.flow_control() != FlowControl::Next) else {
            self.vcpu.state.registers.rip = target.0;
            return Ok(Next::Blocks);
        };
        let rsp = &mut self.vcpu.state.registers.gpr[RSP];
        *rsp = rsp.wrapping_sub(branch.stack_pointer_increment() as u64);
        self.vcpu.add_to_count(u64::MAX, self.vcpu.state.system.is_user());
        Err(Exception::PROTECTION.into())
    }

    #[inline]
    fn interpreter<'a>(&'a mut self, observer: &'a mut dyn Observer) -> Interpreter<'a> {
        Interpreter::new(self.profile, &mut self.vcpu.state, &mut self.memory, observer)
    }

    fn interpret(
        &mut self,
        instruction: Instruction,
        observer: &mut dyn Observer,
    ) -> Result<Next, Exit> {
        let start = self.vcpu.begin_instruction();
        match self.interpreter(observer).run(&instruction)? {
            Outcome::Done(exit) => {
                self.vcpu.retire(start);
                exit.map_or(Ok(Next::Blocks), Err)
            }
            Outcome::Needs(source, pending) => {
                self.vcpu.pending = Some(pending);
                Err(Exit::Read(source))
            }
        }
    }
}

/// Moves an instruction that was decoded at an offset from `base` to its real address.
#[inline]
pub(crate) fn rebased(mut instruction: Instruction, base: u64) -> Instruction {
    instruction.set_next_ip(instruction.next_ip().wrapping_add(base));
    if instruction.is_ip_rel_memory_operand() {
        instruction
            .set_memory_displacement64(instruction.memory_displacement64().wrapping_add(base));
    }
    instruction
}
