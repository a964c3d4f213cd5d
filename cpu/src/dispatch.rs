//! The run loop: finds or makes the translation for `rip`, enters it, and deals with how it left.

use crate::bits::{cr0, flags, vector};
use crate::gpr::RSP;
use crate::interpret::{Interpreter, Outcome};
use crate::memory::{CodeId, Need, Reach};
use crate::native::{self, Reason, unit};
use crate::table::Treatment;
use crate::translate::{Check, MAX_BLOCK, MAX_LENGTH, Place, Request, decode_at};
use crate::{Cpu, Exception, Exit, Frame, Observer, PAGE_SIZE, PhysAddr, VirtAddr};
use iced_x86::{FlowControl, Instruction, Register};

/// Translated code runs for at most this many instructions before the dispatcher looks again.
const MAX_BUDGET: u64 = 1 << 40;
/// A page gets separate TLB checks once this many merged ones fail within `MERGE_WINDOW` instructions.
const MERGE_FAILURES: u32 = 128;
const MERGE_WINDOW: u64 = 500_000;

/// Stands in for an operand that is not in one piece of RAM.
#[repr(align(64))]
pub(crate) struct Bounce {
    bytes: [u8; 128],
    /// Where the bytes go once the instruction has run, and which they are.
    write_back: Option<(Reach, std::ops::Range<usize>)>,
}

impl Default for Bounce {
    fn default() -> Self {
        Self { bytes: [0; 128], write_back: None }
    }
}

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
        self.state.registers.sanitise();
        let mut next = Next::Blocks;
        loop {
            if self.count >= limit {
                return Exit::Limit;
            }
            if let Some(exit) = self.due().or_else(|| self.probed()) {
                return exit;
            }
            let careful =
                next == Next::Single || limit - self.count <= MAX_BLOCK || self.needs_care();
            match if careful {
                self.run_single(true, observer)
            } else {
                self.run_blocks(limit, observer)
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
        let fits = |sought: &crate::Sought| {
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

    /// Fetches from one page, which must be RAM.
    #[inline]
    fn fetch(&mut self, at: VirtAddr, observer: &mut dyn Observer) -> Result<&[u8], Exit> {
        let length = MAX_LENGTH.min(PAGE_SIZE - at.offset());
        let phys =
            self.memory.locate(at, length, Need::FETCH, self.state.system.is_user(), observer)?;
        Ok(&self.memory.ram().page(phys.frame()).ok_or(Exception::INVALID_OPCODE)?[at.offset()..]
            [..length])
    }

    /// Fetches the instruction at `rip`, from the next page too if it goes on there.
    fn fetch_instruction(
        &mut self,
        observer: &mut dyn Observer,
    ) -> Result<(Instruction, [u8; MAX_LENGTH]), Exit> {
        let (rip, mut bytes) = (VirtAddr(self.state.registers.rip), [0; MAX_LENGTH]);
        for (at, range) in rip.pieces(MAX_LENGTH) {
            let end = range.end;
            bytes[range.clone()].copy_from_slice(&self.fetch(at, observer)?[..range.len()]);
            if let Some(instruction) = decode_at(&bytes[..end], 0) {
                return Ok((instruction, bytes));
            }
        }
        Err(Exception::PROTECTION.into())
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
        if matches!(
            self.profile.treatment(&instruction),
            Treatment::Interpreted | Treatment::Undefined
        ) {
            return self.interpret(rebased(instruction, rip), observer);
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

    #[inline]
    fn run_blocks(&mut self, limit: u64, observer: &mut dyn Observer) -> Result<Next, Exit> {
        let rip = VirtAddr(self.state.registers.rip);
        match self.find_block(rip, observer)? {
            Some(code) => self.enter(
                code,
                rip.page().0,
                (limit - self.count - MAX_BLOCK).min(MAX_BUDGET),
                None,
                observer,
            ),
            None => Ok(Next::Single),
        }
    }

    /// The block at `rip`, unless its page cannot be cached.
    #[inline]
    fn find_block(
        &mut self,
        rip: VirtAddr,
        observer: &mut dyn Observer,
    ) -> Result<Option<u32>, Exit> {
        let user = self.state.system.is_user();
        let mut cached = self.memory.cached_code(rip, user);
        if cached.is_none() {
            self.fetch(rip, observer)?;
            cached = self.memory.cached_code(rip, user);
        }
        let Some((frame, id)) = cached else { return Ok(None) };
        match self.memory.blocks(id)[rip.offset()] {
            0 => self.translate_block(rip, frame, id, observer),
            code => Ok(Some(code)),
        }
    }

    fn translate_block(
        &mut self,
        rip: VirtAddr,
        frame: Frame,
        id: CodeId,
        observer: &mut dyn Observer,
    ) -> Result<Option<u32>, Exit> {
        if self.translator.is_full() {
            self.flush_code();
            return Ok(None);
        }
        let (user, offset) = (self.state.system.is_user(), rip.offset());
        let mut straddler = None;
        if offset + MAX_LENGTH > PAGE_SIZE {
            let (instruction, bytes) = self.fetch_instruction(observer)?;
            // Fetching the next page may have evicted this one.
            if instruction.is_invalid() || self.memory.cached_code(rip, user) != Some((frame, id)) {
                return Ok(None);
            }
            straddler = (offset + instruction.len() > PAGE_SIZE).then_some(bytes);
        }
        let (ram, page) = (self.memory.ram(), self.memory.code_page(id));
        let (code, length) = self.translator.translate(&Request {
            bytes: straddler
                .as_ref()
                .map_or(&ram.page(frame).ok_or(Exception::INVALID_OPCODE)?[offset..], |bytes| {
                    bytes
                }),
            offset,
            user,
            blocks: Some(self.memory.blocks(id)),
            probes: &page.probes,
            breakpoints: &self.breakpoints,
            sought: self.sought.as_ref(),
            merge_checks: !page.unmerged,
            ram,
        });
        self.memory.add_block(id, offset, code);
        self.cover(rip, length);
        Ok(Some(code))
    }

    /// Runs translated code: blocks that may start while `budget` lasts, or the `single` instruction.
    #[inline]
    fn enter(
        &mut self,
        code: u32,
        page: u64,
        budget: u64,
        single: Option<&Instruction>,
        observer: &mut dyn Observer,
    ) -> Result<Next, Exit> {
        let user = self.state.system.is_user();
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
            Reason::Link => self.link(address as u32),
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

    /// Deals with an instruction whose access translated code could not make.
    fn abandon(
        &mut self,
        exit: Option<Exit>,
        single: Option<&Instruction>,
        observer: &mut dyn Observer,
    ) -> Result<Next, Exit> {
        match (exit, single) {
            (None, None) => Ok(Next::Single),
            // Only a device's register is too much for a single instruction.
            (None, Some(&instruction)) => {
                self.interpret(rebased(instruction, self.state.registers.rip), observer)
            }
            (Some(exit), _)
                if exit == Exception::PROTECTION.into() && self.uses_stack_segment() =>
            {
                Err(Exception::new(vector::STACK, 0).into())
            }
            (Some(exit), _) => Err(exit),
        }
    }

    /// Whether the next instruction's first access goes through SS, which has a fault of its own.
    fn uses_stack_segment(&self) -> bool {
        self.next_instruction().is_some_and(|instruction| {
            match crate::table::has_memory_operand(&instruction) {
                true => instruction.memory_segment() == Register::SS,
                false => instruction.is_stack_instruction(),
            }
        })
    }

    /// Links a jump to the block at `rip` if that can be made without a fetch that could be seen.
    fn link(&mut self, jump_end: u32) -> Result<Next, Exit> {
        let rip = VirtAddr(self.state.registers.rip);
        if let Some((frame, id)) = self.memory.cached_code(rip, self.state.system.is_user()) {
            let code = match self.memory.blocks(id)[rip.offset()] {
                0 if rip.offset() + MAX_LENGTH <= PAGE_SIZE => {
                    self.translate_block(rip, frame, id, &mut crate::Unobserved)?
                }
                code => Some(code).filter(|&code| code != 0),
            };
            if let Some(code) = code {
                self.translator.link(jump_end, code);
            }
        }
        Ok(Next::Blocks)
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

    /// Finds the host's address for a checked one that missed the TLB. `None` means that the
    /// instruction must run by itself, or be interpreted if it already does and no block is `running`.
    #[inline]
    fn resolve(
        &mut self,
        check: Check,
        checked: VirtAddr,
        running: Option<VirtAddr>,
        observer: &mut dyn Observer,
    ) -> Result<Option<u64>, Exit> {
        let (user, need, size) =
            (self.state.system.is_user(), check.need(), usize::from(check.size));
        if checked.offset() + usize::from(check.span) >= PAGE_SIZE {
            return Ok(self.merge_failed(running));
        }
        let address = checked + check.distance.into();
        let reach = self.memory.reach(address, size, need, user, observer)?;
        // The access may be about to change the running block, or its page's mapping.
        if running.is_some_and(|page| self.memory.cached_code(page, user).is_none()) {
            return Ok(None);
        }
        if check.span != 0 && self.memory.cached(address, need.writes(), user).is_none() {
            return Ok(self.merge_failed(running));
        }
        let in_ram = |at: PhysAddr| self.memory.ram().contains(at.frame());
        if reach.second.is_none() && in_ram(reach.first) {
            return Ok(Some(
                self.memory.ram().host_address(reach.first) - u64::from(check.distance),
            ));
        }
        let device = reach.second.is_none();
        Ok(match running {
            Some(_) if device || need.writes() => None,
            None if device
                && self
                    .next_instruction()
                    .is_some_and(|instruction| crate::interpret::reaches_devices(&instruction)) =>
            {
                None
            }
            _ => Some(self.bounce(reach, address, size, need)),
        })
    }

    /// Copies an operand to where it is in one piece and aligned as before.
    fn bounce(&mut self, reach: Reach, address: VirtAddr, size: usize, need: Need) -> u64 {
        let range = address.offset() % 64..address.offset() % 64 + size;
        self.memory.load(reach, &mut self.bounce.bytes[range.clone()]);
        self.bounce.write_back = need.writes().then(|| (reach, range.clone()));
        self.bounce.bytes[range].as_mut_ptr() as u64
    }

    /// Notes that a check of several accesses could not be met, and gives up such checks in the
    /// running page if that is common there.
    #[cold]
    fn merge_failed(&mut self, running: Option<VirtAddr>) -> Option<u64> {
        let (_, id) = self.memory.cached_code(running?, self.state.system.is_user())?;
        let page = self.memory.code_page_mut(id);
        if self.count.wrapping_sub(page.failures_since) > MERGE_WINDOW {
            (page.failures, page.failures_since) = (0, self.count);
        }
        page.failures += 1;
        if page.failures == MERGE_FAILURES {
            page.unmerged = true;
            self.memory.drop_blocks(id);
        }
        None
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
