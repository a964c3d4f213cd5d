//! Memory errors and leaks.
//!
//! The `heap` marks forbidden and undefined bytes in a `shadow`. Pages are cached but for their
//! marks. An instruction that reaches a mark is stepped, unless all it does is define bytes.
//! So is one that uses a register with undefined bits, and `flow` says where those go.

mod flow;
mod heap;
mod kernel;
mod leaks;
mod registers;
mod shadow;

use std::ops::Range;

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic};
use relog_cpu::{Access, AccessKind, PAGE_SIZE, RegisterSet, Verdict, gpr};
use relog_introspect::abi::{RED_ZONE, Sysno};
use relog_introspect::{Signal, SpaceId, Tid};
use relog_replay::Position;
use rustc_hash::FxHashMap;

use super::faults::{Diagnosis, Here, Site, bytes};
use super::functions::{Call, Request, Role, span};
use super::races::Sharing;
use super::tool::{Context, Shared, SystemCall, Tool};
use super::{Kind, Relation};
use flow::{Effect, Operands};
use heap::{Block, Heap};
use kernel::Buffers;
pub use kernel::mapped_by;
use registers::{CALLEE_SAVED, Slot, UndefinedRegisters};
use shadow::{CLEAN, FORBIDDEN, Run, UNDEFINED};

/// The most that an unmodelled system call is taken to write outside a block, and a signal's frame.
const LARGEST_STRUCTURE: u64 = PAGE_SIZE as u64;
const ARGUMENTS: [usize; 3] = [gpr::RDI, gpr::RSI, gpr::RDX];

/// A block that `realloc` is moving. Another thread may get its address before the call returns.
struct Moving {
    block: Block,
    undefined: Vec<Run>,
}

#[derive(Default)]
struct Thread {
    undefined: UndefinedRegisters,
    /// As of its last system call.
    stack_pointer: u64,
    moving: Option<Moving>,
    is_entering_handler: bool,
}

/// The checker of one address space.
pub struct MemoryChecker {
    heap: Heap,
    sharing: Sharing,
    /// The thread that runs, or ran last, and all others that there have been.
    current: (Tid, Box<Thread>),
    others: FxHashMap<Tid, Box<Thread>>,
    /// Blocks from before this are not this process's to leak.
    since: Option<Position>,
    /// The general registers of the thread that called `exit`, as it did so.
    exiting: Option<(Tid, [u64; 16])>,
    /// Whether the kernel writes to buffers outside of system calls.
    has_async_io: bool,
    /// The instruction that is being stepped.
    effect: Effect,
    is_copying_string: bool,
    info: InstructionInfoFactory,
}

impl MemoryChecker {
    fn with_heap(heap: Heap) -> Self {
        Self {
            heap,
            sharing: Sharing::default(),
            current: (Tid(0), Box::default()),
            others: FxHashMap::default(),
            since: None,
            exiting: None,
            has_async_io: false,
            effect: Effect::default(),
            is_copying_string: false,
            info: InstructionInfoFactory::new(),
        }
    }

    fn thread(&mut self) -> &mut Thread {
        &mut self.current.1
    }

    fn switch_to(&mut self, id: Tid) {
        if self.current.0 != id {
            let next = (id, self.others.remove(&id).unwrap_or_default());
            let (last, thread) = std::mem::replace(&mut self.current, next);
            self.others.insert(last, thread);
        }
    }

    fn evict_marked(&mut self, context: &mut Context) {
        self.heap.shadow.newly_marked.drain(..).for_each(|page| context.evict(page));
    }

    fn are_clean(&self, ranges: &[Range<u64>]) -> bool {
        ranges.iter().all(|range| self.heap.shadow.find(range, FORBIDDEN | UNDEFINED).is_none())
    }

    /// Reports a use of forbidden bytes, and returns whether there is none.
    fn check_use(&self, context: &mut Context, here: Here, verb: &str, range: &Range<u64>) -> bool {
        let Some(address) = self.heap.shadow.find(range, FORBIDDEN) else { return true };
        let action = format!("{verb} of {} at {:#x}", bytes(range.end - range.start), range.start);
        context.report(here, self.heap.diagnose(&action, address));
        false
    }

    /// Reports bytes that `user` depends on, if they are forbidden or undefined.
    fn check_input(&self, context: &mut Context, here: Here, user: &str, range: &Range<u64>) {
        if self.heap.shadow.find(range, FORBIDDEN | UNDEFINED).is_some()
            && self.check_use(context, here, "read", range)
            && let Some(address) = self.heap.shadow.find(range, UNDEFINED)
        {
            let what = format!("byte {} of what {user} reads", address - range.start);
            report_undefined(context, here, &what, self.heap.origin(address));
        }
    }

    /// Reports undefined bits in the first arguments. Each has at least those of an `int`.
    fn check_arguments(&self, context: &mut Context, here: Here, user: &str, count: usize) {
        if self.guards() == RegisterSet::EMPTY {
            return;
        }
        for (index, &register) in ARGUMENTS[..count].iter().enumerate() {
            let bits = self.current.1.undefined.slot(Slot::gpr(register)).part(0, 4);
            if bits.any() {
                report_undefined(
                    context,
                    here,
                    &format!("argument {} of {user}", index + 1),
                    bits.origin,
                );
            }
        }
    }

    fn release(&mut self, context: &mut Context, call: &Call) -> Option<Block> {
        let address = Some(call.arguments[0]).filter(|&address| address != 0)?;
        self.heap.release(address, call.entry.site).unwrap_or_else(|diagnosis| {
            context.report(call.entry, diagnosis);
            None
        })
    }

    /// Copies that functions have left below the stack pointer would keep its page from being cached.
    fn clear_dead_stack(&mut self, stack_pointer: u64) {
        let page = stack_pointer - stack_pointer % PAGE_SIZE as u64;
        self.heap.shadow.write(&(page..stack_pointer), CLEAN);
    }

    fn find_leaks(&self, context: &mut Context) {
        let Some(process) = context.replay.processes().get(context.who.process) else { return };
        let mut roots = leaks::Roots::default();
        let ended = self.others.iter().filter(|(id, _)| !process.threads.contains(id));
        roots.stack_pointers.extend(ended.map(|(_, thread)| thread.stack_pointer));
        for &id in &process.threads {
            if let Some((_, registers)) = self.exiting.filter(|(exiting, _)| *exiting == id) {
                // What `exit` has put on the stack has holes, where older frames show through.
                roots.registers.extend(CALLEE_SAVED.map(|index| registers[index]));
                roots.stack_pointers.push(registers[gpr::RSP]);
            } else if let Some(registers) = context.replay.registers(id) {
                roots.registers.extend(registers.gpr);
                roots.stack_pointers.push(registers.gpr[gpr::RSP].saturating_sub(RED_ZONE));
            }
        }
        for fault in leaks::find(context, &self.heap, &roots, self.since.unwrap_or(Position::START))
        {
            context.shared.faults.add(fault);
        }
    }
}

fn report_undefined(context: &mut Context, here: Here, what: &str, origin: Option<Site>) {
    let related = origin.map(|site| (Relation::Allocation, site)).into_iter().collect();
    let description = format!("{what} depends on heap memory that was never written");
    context.report(here, Diagnosis { kind: Kind::Uninitialized, description, related });
}

impl Tool for MemoryChecker {
    fn new(_: &Shared, _: SpaceId, is_whole: bool) -> Self {
        let mut checker = Self::with_heap(Heap::default());
        checker.heap.is_whole = is_whole;
        checker
    }

    fn forked(&self) -> Option<Self> {
        Some(Self { has_async_io: self.has_async_io, ..Self::with_heap(self.heap.clone()) })
    }

    fn follows(role: Role) -> bool {
        !matches!(role, Role::Lock(_))
    }

    #[inline]
    fn access(&mut self, access: &Access, call: Option<&Call>) -> Verdict {
        self.sharing.note(access);
        let Some(marks) = self.heap.shadow.of_access(access.virt, access.length) else {
            return Verdict::Cache;
        };
        let is_checked = || match call.map(|call| call.function.role) {
            None => true,
            Some(Role::String(_)) => access.kind == AccessKind::Write,
            Some(_) => false,
        };
        if marks == CLEAN {
            return Verdict::CacheExcept(self.heap.shadow.marked_bytes(access.virt.page()).into());
        } else if !is_checked() {
            return Verdict::Once;
        } else if access.reads || marks & FORBIDDEN != 0 {
            return Verdict::Stop;
        }
        // It stores a defined value, or else a guard would have stopped it.
        self.heap.shadow.write(&span(access.virt.0, access.length as u64), CLEAN);
        Verdict::Once
    }

    fn guards(&self) -> RegisterSet {
        self.current.1.undefined.set
    }

    fn resume(&mut self, context: &mut Context) {
        self.switch_to(context.who.thread);
        self.since.get_or_insert(context.replay.position());
        self.sharing.resume(context);
        if std::mem::take(&mut self.thread().is_entering_handler) {
            let frame = context.replay.cpu().registers().gpr[gpr::RSP];
            self.heap.shadow.write(&span(frame, LARGEST_STRUCTURE), CLEAN);
        }
    }

    fn before_step(&mut self, context: &mut Context, instruction: &Instruction) {
        use Mnemonic::{Movsb, Movsd, Movsq, Movsw};
        let is_followed = context.call.is_none() && !context.code.is_loader(instruction.ip());
        let (registers, undefined) = (context.replay.cpu().registers(), &self.current.1.undefined);
        let operands = Operands { instruction, context, registers, undefined, heap: &self.heap };
        self.effect.prepare(&operands, self.info.info(instruction), is_followed);
        self.is_copying_string = is_followed
            && instruction.is_string_instruction()
            && matches!(instruction.mnemonic(), Movsb | Movsw | Movsd | Movsq);
    }

    fn after_step(&mut self, context: &mut Context, here: Here, accesses: &[Access]) {
        let range = |access: &Access| span(access.virt.0, access.length as u64);
        let source =
            accesses.iter().find(|it| self.is_copying_string && it.kind == AccessKind::Read);
        let copied =
            source.map(|source| (self.heap.undefined_in(&range(source)), source.length as u64));
        for access in accesses {
            self.sharing.note(access);
            if access.kind == AccessKind::Write {
                self.check_use(context, here, "write", &range(access));
                self.heap.shadow.write(&range(access), CLEAN);
            } else if self.heap.shadow.find(&range(access), FORBIDDEN).is_some() {
                // Compilers widen loads to an aligned word, which cannot fault.
                let is_widened = access.length >= 8
                    && access.virt.0.is_multiple_of(access.length as u64)
                    && self.heap.shadow.at(access.virt.0) != FORBIDDEN;
                if !is_widened && !context.code.is_loader(here.frame.pc) {
                    self.check_use(context, here, "read", &range(access));
                }
            }
        }
        if let Some(((runs, origin), length)) = copied {
            let registers = context.replay.cpu().registers();
            let to = span(registers.gpr[gpr::RDI].wrapping_sub(length), length);
            if registers.rflags & relog_cpu::bits::flags::DF == 0 {
                self.heap.shadow.write_runs(&to, &runs);
                self.heap.set_origin(to, origin);
            }
        }
        if let Some((what, bits)) = self.effect.misuse {
            report_undefined(context, here, what, bits.origin);
        }
        self.effect.apply(&mut self.current.1.undefined, &mut self.heap);
        self.evict_marked(context);
    }

    fn enter(&mut self, context: &mut Context, call: &Call) {
        let (here, name, [first, second, third]) = (call.entry, call.function.name, call.arguments);
        let needed = match call.function.role {
            Role::Copy => 3,
            Role::Housekeeping => 0,
            _ => 1,
        };
        self.check_arguments(context, here, name, needed);
        self.thread().undefined.keep(&CALLEE_SAVED);
        self.clear_dead_stack(here.frame.rsp);
        match call.function.role {
            Role::Free => _ = self.release(context, call),
            Role::Reallocate => {
                let undefined = self
                    .heap
                    .live
                    .get(&first)
                    .map(|it| self.heap.shadow.undefined_runs(&it.range()));
                let moving = self.release(context, call).zip(undefined);
                self.thread().moving = moving.map(|(block, undefined)| Moving { block, undefined });
            }
            Role::Copy if self.are_clean(&[span(first, third), span(second, third)]) => {}
            Role::Copy => {
                let (to, from) = (span(first, third), span(second, third));
                self.check_use(context, here, "read", &from);
                self.check_use(context, here, "write", &to);
                self.heap.copy(&from, to);
            }
            // Most calls lie in bytes without a mark, and then it does not matter how far they go.
            Role::String(scan)
                if scan.bounds(call.arguments).is_some_and(|all| self.are_clean(&all)) => {}
            Role::String(scan) => {
                for range in scan.needs(call.arguments, &|at, bytes| context.read(at, bytes)) {
                    self.check_input(context, here, name, &range);
                }
            }
            Role::Exit => {
                self.exiting = Some((self.current.0, context.replay.cpu().registers().gpr))
            }
            Role::Allocate(_) | Role::UsableSize | Role::Housekeeping | Role::Lock(_) => {}
        }
        self.evict_marked(context);
    }

    fn leave(&mut self, context: &mut Context, call: &Call, result: u64) {
        let (role, allocator) = (call.function.role, context.code.allocator.unwrap_or_default());
        if !role.is_allocator() {
            return;
        } else if role == Role::UsableSize {
            return self.heap.widen(call.arguments[0], result);
        }
        let moving = self.thread().moving.take();
        let new = call.block(result, |at| context.word(at)).map(|range| Block {
            address: range.start,
            size: range.end - range.start,
            allocated: call.entry.site,
            caller: call.return_address,
        });
        // A `realloc` that fails leaves its block as it was.
        let kept = moving.as_ref().map(|it| it.block).filter(|_| call.requested_size() != Some(0));
        let Some(block) = new.or(kept) else { return };
        let has_unknown_past =
            role == Role::Reallocate && call.arguments[0] != 0 && moving.is_none();
        let is_defined =
            role == Role::Allocate(Request::Zeroed) || has_unknown_past || self.has_async_io;
        self.heap.allocate(block, allocator, is_defined);
        if let Some(Moving { block: old, undefined }) = moving {
            self.heap.shadow.write_runs(&span(block.address, block.size.min(old.size)), &undefined);
        }
        if role == Role::Allocate(Request::Stored) {
            self.heap.shadow.write(&span(call.arguments[0], 8), CLEAN);
        }
        self.evict_marked(context);
    }

    fn enter_kernel(&mut self, context: &mut Context, call: &SystemCall) {
        let (buffers, name) = (Buffers::of(call, context), call.number.name());
        if context.call.is_none() {
            self.check_arguments(context, call.here, name, buffers.arguments);
            buffers
                .inputs
                .iter()
                .for_each(|range| self.check_input(context, call.here, name, range));
            for range in &buffers.outputs {
                self.check_use(context, call.here, "write", range);
            }
        }
        self.thread().undefined.keep(if call.number == Sysno::rt_sigreturn {
            &[]
        } else {
            &CALLEE_SAVED
        });
        self.thread().stack_pointer = call.here.frame.rsp;
        self.sharing.enter_kernel(context, call);
        let process = context.replay.processes().get(context.who.process);
        let is_last = process.is_some_and(|process| process.threads.len() == 1);
        match call.number {
            Sysno::exit if !is_last => {}
            Sysno::exit | Sysno::exit_group if context.code.allocator.is_none() => {
                context.warn("not checked, as it has no C library whose symbols were found");
            }
            Sysno::exit | Sysno::exit_group if context.is_reported() => self.find_leaks(context),
            Sysno::io_setup | Sysno::io_uring_setup => {
                context
                    .warn("uninitialized memory is not looked for once asynchronous I/O is set up");
                self.has_async_io = true;
                self.heap.live.values().for_each(|it| self.heap.shadow.write(&it.range(), CLEAN));
            }
            _ => {}
        }
    }

    fn leave_kernel(&mut self, context: &mut Context, call: &SystemCall, result: Option<u64>) {
        if let Some(range) = result.and_then(|result| mapped_by(call, result)) {
            return self.heap.remap(&range);
        }
        let Buffers { outputs, others, pointers, .. } = Buffers::of(call, context);
        let mut left = result.map_or(u64::MAX, |result| (result as i64).max(0) as u64);
        for range in outputs {
            let length = left.min(range.end - range.start);
            self.heap.shadow.write(&span(range.start, length), CLEAN);
            left -= length;
        }
        others.iter().for_each(|range| self.heap.shadow.write(range, CLEAN));
        for pointer in pointers {
            let block = self.heap.block_at(pointer);
            let rest = block.map_or(LARGEST_STRUCTURE, |block| block.range().end - pointer);
            self.heap.shadow.write(&span(pointer, rest), CLEAN);
        }
    }

    fn signal(&mut self, context: &mut Context, signal: &Signal, here: Option<Here>) {
        self.switch_to(signal.thread);
        self.thread().undefined.keep(&[]);
        self.thread().is_entering_handler = true;
        // A large block goes back to the kernel when it is freed, so its use faults unobserved.
        if let Some(address) = signal.address.filter(|&it| self.heap.shadow.at(it) == FORBIDDEN)
            && let Some(here) = here
        {
            context.report(here, self.heap.diagnose(&format!("access at {address:#x}"), address));
        }
    }
}
