//! Data races, by happens-before.
//!
//! Only readers-writer locks are known by name. A word becomes *atomic* once a locked instruction or a futex call
//! has used it. From then on a write to it releases and a read acquires, and that is how mutexes,
//! condition variables, semaphores, barriers and `std::atomic` all order things. A thread also comes
//! after its creation, its joiner after its end, and the reader of a pipe after the writer.
//!
//! The C library's own locks order nothing here, or every `printf` would hide a race. So its own
//! accesses are not checked either, apart from those of string functions that the program has called.

mod clocks;
mod history;
mod sharing;

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic};
use relog_cpu::{Access, AccessKind, Verdict, VirtAddr, gpr};
use relog_introspect::abi::Sysno;
use relog_introspect::{SpaceId, Tid};
use rustc_hash::{FxHashMap, FxHashSet};

use super::faults::{Diagnosis, Here, bytes};
use super::functions::{Call, Locking, Role};
use super::memory::mapped_by;
use super::tool::{Context, Shared, SystemCall, Tool};
use super::{Kind, Relation};
use clocks::{Clock, Clocks};
use history::{History, Record};
pub use sharing::Sharing;

/// Offsets in a `struct clone_args`.
const CLONE_FLAGS: u64 = 0;
const CLONE_CHILD_TID: u64 = 16;
const CLONE_STACK: u64 = 40;
const CLONE_STACK_SIZE: u64 = 48;
/// Pipes are numbered from here, among the addresses of atomic words.
const FIRST_PIPE: u64 = 1 << 63;

/// A thread that a system call asks for.
struct NewThread {
    /// Its first stack pointer, by which it is known when it runs.
    stack: u64,
    /// The word that the kernel clears when it has ended.
    exit_word: Option<u64>,
}

impl NewThread {
    fn of(call: &SystemCall, context: &Context) -> Option<Self> {
        let field = |offset| context.word(call.arguments[0].wrapping_add(offset));
        let (flags, word, stack) = match call.number {
            Sysno::clone => (call.arguments[0], call.arguments[3], call.arguments[1]),
            Sysno::clone3 => {
                let stack = field(CLONE_STACK)?.wrapping_add(field(CLONE_STACK_SIZE)?);
                (field(CLONE_FLAGS)?, field(CLONE_CHILD_TID)?, stack)
            }
            _ => return None,
        };
        let has = |flag: i32| flags & flag as u64 != 0;
        let exit_word = has(libc::CLONE_CHILD_CLEARTID).then_some(word);
        has(libc::CLONE_THREAD).then_some(Self { stack, exit_word })
    }
}

fn has_threads(context: &Context) -> bool {
    context.replay.processes().get(context.who.process).is_some_and(|it| it.threads.len() > 1)
}

struct Thread {
    number: u32,
    exit_word: Option<u64>,
}

/// The detector of one address space.
#[derive(Default)]
pub struct RaceDetector {
    history: History,
    clocks: Clocks,
    threads: FxHashMap<Tid, Thread>,
    /// The threads that have yet to run, and what they come after.
    unborn: Vec<(NewThread, Clock)>,
    /// The pipe, socket pair or event counter of each descriptor that has one.
    pipes: FxHashMap<u32, u64>,
    pipes_made: u64,
    /// The readers-writer locks that a writer holds.
    locked_to_write: FxHashSet<u64>,
    /// Whether there has been a second thread.
    is_watching: bool,
    /// Whether the instruction that is being stepped is locked.
    is_locked: bool,
}

impl RaceDetector {
    fn check(
        &mut self,
        context: &mut Context,
        here: Here,
        at: VirtAddr,
        length: usize,
        writes: bool,
    ) {
        let new = Record { site: here.site, pc: here.frame.pc, epoch: self.clocks.epoch(), writes };
        let Some(rival) = self.history.add(at, length, new, self.clocks.own()) else { return };
        let verb = |writes| if writes { "write" } else { "read" };
        let description = format!(
            "{} of {} at {:#x}, which nothing orders after another thread's {}",
            verb(writes),
            bytes(length as u64),
            at.0,
            verb(rival.writes),
        );
        let related = vec![(Relation::Access, rival.site)];
        context.report(here, Diagnosis { kind: Kind::Race, description, related });
    }

    fn forget(&mut self, range: Range<u64>) {
        self.history.forget(&range);
        self.clocks.forget(range);
    }

    /// Makes a word atomic, and returns it, unless it is one of the C library's.
    fn atomic(&mut self, context: &Context, word: u64) -> Option<u64> {
        let word = Some(word).filter(|&word| !context.code.is_runtime(word))?;
        self.history.set_atomic(VirtAddr(word));
        Some(word)
    }

    fn add_thread(&mut self, context: &Context) -> Thread {
        let registers = context.replay.cpu().registers();
        let index = self.unborn.iter().rposition(|(it, _)| it.stack == registers.gpr[gpr::RSP]);
        let (exit_word, start) = match index.map(|index| self.unborn.remove(index)) {
            Some((thread, start)) => (thread.exit_word, start),
            None => Default::default(),
        };
        // The C library hands on the stacks of threads that have ended, under a lock of its own.
        let process = context.replay.processes().get(context.who.process);
        if let Some(stack) = process.and_then(|it| it.mapping_at(registers.gpr[gpr::RSP])) {
            self.history.forget(&stack.range);
        }
        Thread { number: self.clocks.add_thread(start), exit_word }
    }

    fn add_pipe(&mut self, descriptors: &[u32]) {
        self.pipes_made += 1;
        self.pipes.extend(descriptors.iter().map(|&it| (it, FIRST_PIPE + self.pipes_made)));
    }
}

/// What the readers of a lock release. Its writers release its address.
fn readers_of(lock: u64) -> u64 {
    lock.wrapping_add(1)
}

/// Whether a call of `futex` waits. All others wake.
fn is_wait(call: &SystemCall) -> bool {
    use libc::{FUTEX_CMD_MASK, FUTEX_LOCK_PI, FUTEX_WAIT, FUTEX_WAIT_BITSET};
    matches!(
        call.arguments[1] as i32 & FUTEX_CMD_MASK,
        FUTEX_WAIT | FUTEX_WAIT_BITSET | FUTEX_LOCK_PI
    )
}

impl Tool for RaceDetector {
    fn new(shared: &Shared, space: SpaceId, _: bool) -> Self {
        Self {
            history: shared.pages.get(&space).map(History::new).unwrap_or_default(),
            ..Self::default()
        }
    }

    fn forked(&self) -> Option<Self> {
        None
    }

    fn follows(role: Role) -> bool {
        role != Role::Exit
    }

    fn access(&mut self, access: &Access, call: Option<&Call>) -> Verdict {
        if !self.is_watching || !self.history.is_shared(access.virt) {
            return Verdict::Cache;
        }
        let writes = access.kind == AccessKind::Write;
        let is_exempt = match call.map(|call| call.function.role) {
            None | Some(Role::Copy) => false,
            Some(Role::String(_)) => !writes,
            Some(_) => true,
        };
        let may_order = writes && access.reads || self.history.is_atomic(access.virt);
        let repeats =
            || self.history.repeats(access.virt, access.length, self.clocks.epoch(), writes);
        if is_exempt || !may_order && repeats() { Verdict::Once } else { Verdict::Stop }
    }

    fn resume(&mut self, context: &mut Context) {
        if !self.threads.contains_key(&context.who.thread) {
            let thread = self.add_thread(context);
            self.threads.insert(context.who.thread, thread);
        }
        self.clocks.running = self.threads[&context.who.thread].number;
        if !self.is_watching && has_threads(context) {
            self.is_watching = true;
            context.replay.cpu_mut().memory_mut().flush_tlb();
        }
    }

    fn before_step(&mut self, _: &mut Context, instruction: &Instruction) {
        self.is_locked = instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg;
    }

    fn after_step(&mut self, context: &mut Context, here: Here, accesses: &[Access]) {
        let author = context.call.map_or(here.frame.pc, |call| call.return_address);
        for &Access { kind, reads, virt, length, .. } in accesses {
            let writes = kind == AccessKind::Write;
            if !self.history.is_shared(virt) || context.code.is_runtime(virt.0) {
                continue;
            } else if self.is_locked || self.history.is_atomic(virt) {
                self.history.set_atomic(virt);
                if reads {
                    self.clocks.acquire(virt.0);
                }
                if writes {
                    self.clocks.release(virt.0);
                }
            } else if !context.code.is_runtime(author) {
                self.check(context, here, virt, length, writes);
            }
        }
    }

    fn enter(&mut self, context: &mut Context, call: &Call) {
        let lock = call.arguments[0];
        if call.function.role == Role::Lock(Locking::Release) {
            let is_writer = self.locked_to_write.remove(&lock);
            self.clocks.release(if is_writer { lock } else { readers_of(lock) });
        } else if let Role::String(scan) = call.function.role
            && self.is_watching
            && !context.code.is_runtime(call.return_address)
        {
            for range in scan.needs(call.arguments, &|at, bytes| context.read(at, bytes)) {
                for (at, length) in self.history.shared_parts(&range) {
                    self.check(context, call.entry, at, length, false);
                }
            }
        }
    }

    fn leave(&mut self, context: &mut Context, call: &Call, result: u64) {
        if let Some(block) = call.block(result, |at| context.word(at)) {
            self.forget(block);
        } else if let (Role::Lock(locking @ (Locking::Read | Locking::Write)), 0) =
            (call.function.role, result as u32)
        {
            let lock = call.arguments[0];
            self.clocks.acquire(lock);
            if locking == Locking::Write {
                self.clocks.acquire(readers_of(lock));
                self.locked_to_write.insert(lock);
            }
        }
    }

    fn enter_kernel(&mut self, context: &mut Context, call: &SystemCall) {
        use Sysno::*;
        let descriptor = call.arguments[0] as u32;
        let released = match call.number {
            futex if context.call.is_some() => None,
            futex => self.atomic(context, call.arguments[0]).filter(|_| !is_wait(call)),
            write | writev | sendto | sendmsg => self.pipes.get(&descriptor).copied(),
            close => self.pipes.remove(&descriptor),
            exit => {
                let word = self.threads.remove(&context.who.thread).and_then(|it| it.exit_word);
                word.and_then(|word| self.atomic(context, word))
            }
            _ => None,
        };
        released.into_iter().for_each(|object| self.clocks.release(object));
        if let Some(thread) = NewThread::of(call, context) {
            self.unborn.push((thread, self.clocks.split()));
        }
    }

    fn leave_kernel(&mut self, context: &mut Context, call: &SystemCall, result: Option<u64>) {
        use Sysno::*;
        let first = call.arguments[0];
        let pair = |at| context.word(at).map(|word| [word as u32, (word >> 32) as u32]);
        match (call.number, result) {
            (futex, _) if is_wait(call) && context.call.is_none() => self.clocks.acquire(first),
            (read | readv | recvfrom | recvmsg, _) => {
                self.pipes.get(&(first as u32)).into_iter().for_each(|&it| self.clocks.acquire(it));
            }
            (pipe | pipe2, Some(0)) => self.add_pipe(&pair(first).unwrap_or_default()),
            (socketpair, Some(0)) => self.add_pipe(&pair(call.arguments[3]).unwrap_or_default()),
            (eventfd | eventfd2, Some(descriptor)) => self.add_pipe(&[descriptor as u32]),
            (_, Some(result)) => mapped_by(call, result).into_iter().for_each(|it| self.forget(it)),
            _ => {}
        }
    }
}
