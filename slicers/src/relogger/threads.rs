//! The returns to user mode in a process slice: state injections, and what the process printed.

use relog_cpu::{PAGE_SIZE, PhysAddr, RegisterSet, Registers, Trap, VirtAddr, gpr};
use relog_introspect::abi::{
    self, CONTEXT_REGISTERS, IOV_MAX, IOVEC_SIZE, RED_ZONE, SYSCALL_LENGTH, Sysno,
};
use relog_introspect::{Change, ProcessEvent, RunningThread, SpaceId};
use relog_recording::Level;
use relog_replay::excerpt::{Record, user_system};
use relog_replay::registers::Delta;
use relog_replay::{Replay, Stream};

use super::events::as_played;
use super::ledger::{Input, Need};
use super::{Filter, Relogger, hidden_registers, input};

/// The most bytes that one call writes.
const MAX_WRITE: u64 = 0x7fff_f000;
/// How many of a call's arguments are taken for pointers.
const POINTER_ARGUMENTS: usize = 4;
/// The most handlers that are looked through for a call's result.
const NESTED_HANDLERS: usize = 32;
/// How much of a stack is kept for a debugger.
const STACK_BYTES: u64 = 256 << 10;

/// A system call that has not returned yet. No replay needs it, only what a slice prints and shows.
pub(super) struct Call {
    number: Option<Sysno>,
    arguments: [u64; 6],
    next_instruction: u64,
}

/// The memory of the thread that is about to run.
#[derive(Clone, Copy)]
struct View<'a> {
    input: Input<'a>,
    space: SpaceId,
    page_tables: PhysAddr,
}

impl Relogger {
    /// Begins the injection if a kept thread has come back to user mode.
    pub(super) fn switch_thread(&mut self, replay: &mut Replay, filter: &dyn Filter) {
        let Some(running) = replay.running().filter(|_| self.thread.is_none()) else { return };
        let page_tables = replay.cpu().system().page_tables();
        let kept = self.is_selected(running.process);
        let flush = match kept {
            true => self.spaces.enter(running.process, running.space, page_tables),
            false => self.spaces.enter_foreign(page_tables),
        };
        if flush {
            replay.cpu_mut().memory_mut().flush_tlb();
        }
        if kept {
            self.inject(replay, filter, running);
        }
    }

    fn inject(&mut self, replay: &Replay, filter: &dyn Filter, running: RunningThread) {
        let RunningThread { process, thread, space } = running;
        let (cpu, page_tables) = (replay.cpu(), replay.cpu().system().page_tables());
        let view = View { input: input(replay, filter), space, page_tables };
        if self.threads.table().running() != Some(running) {
            self.annotate(ProcessEvent { process, change: Change::Running { thread, space } });
        }
        self.spaces.sync(&mut self.ledger, view.input, space, page_tables);
        self.ran.insert(process);
        if self.ran_lately.insert(process) && self.options.context {
            self.keep_stacks(replay, view, running);
        }
        if let Some(call) = self.calls.remove(&thread) {
            self.finish_call(replay, view, &call);
        }

        let system = user_system(cpu.system(), PhysAddr(0));
        if system != self.system {
            self.push(&Record::System(Box::new(system.clone())));
            self.system = system;
        }
        let hidden = hidden_registers(replay, filter);
        self.resuming = Some(match self.threads.parked(thread) {
            Some(old) => Delta::new(&old.registers, old.hidden, cpu.registers(), hidden),
            None => Delta::new(&Registers::default(), RegisterSet::EMPTY, cpu.registers(), hidden),
        });
        self.threads.resume(PhysAddr(0));
        self.thread = Some(running);
    }

    /// Notes the state in which the kept thread leaves user mode.
    pub(super) fn park_thread(&mut self, replay: &Replay, filter: &dyn Filter) {
        if let Some(running) = self.thread {
            self.threads.park(running.thread, as_played(replay, filter));
            self.system = user_system(replay.cpu().system(), PhysAddr(0));
            self.system.step_trap_due = false;
        }
    }

    pub(super) fn note_call(&mut self, replay: &mut Replay, trap: Trap) {
        if trap == Trap::Descriptor {
            // Its operand may be a page that the thread can write unseen.
            replay.cpu_mut().memory_mut().flush_user_entries();
        }
        let (Trap::Syscall, Some(running)) = (trap, self.thread) else { return };
        let registers = replay.cpu().registers();
        let call = Call {
            number: abi::system_call(registers),
            arguments: abi::arguments(registers),
            next_instruction: registers.rip.wrapping_add(SYSCALL_LENGTH),
        };
        // These replace pages and may leave the list of mappings as it is.
        if let (Some(Sysno::mmap | Sysno::madvise), [start @ (1..), length, ..]) =
            (call.number, call.arguments)
        {
            self.spaces.suspect(running.process, start..start.saturating_add(length));
        }
        self.calls.insert(running.thread, call);
    }

    fn finish_call(&mut self, replay: &Replay, view: View, call: &Call) {
        // The input has no kernel whose reads would show what the call refers to.
        if replay.level() == Level::Process {
            let pointers = &call.arguments[..POINTER_ARGUMENTS];
            pointers.iter().for_each(|&at| _ = self.keep_bytes(view, VirtAddr(at), 0));
        }
        let [descriptor, pointer, count, ..] = call.arguments;
        let stream = match (call.number, descriptor as u32) {
            (Some(Sysno::write | Sysno::writev), 1) => Stream::Stdout,
            (Some(Sysno::write | Sysno::writev), 2) => Stream::Stderr,
            _ => return,
        };
        let result = self.result(view, call, replay.cpu().registers());
        let mut left = result.filter(|&written| written <= MAX_WRITE).unwrap_or(0);
        let mut ranges = Vec::new();
        for index in 0..if call.number == Some(Sysno::write) { 1 } else { count.min(IOV_MAX) } {
            let buffer = match call.number {
                _ if left == 0 => None,
                Some(Sysno::write) => Some([pointer, count]),
                _ => self.words(view, pointer.wrapping_add(IOVEC_SIZE * index), [0, 8]),
            };
            let Some([start, length]) = buffer else { break };
            for (at, part) in VirtAddr(start).pieces(length.min(left) as usize) {
                ranges.extend(self.keep_bytes(view, at, part.len()).zip(Some(part.len() as u16)));
            }
            left -= length.min(left);
        }
        self.print(stream, &ranges);
    }

    /// What a call returned. If signal handlers run first, that is in the outermost one's context.
    fn result(&mut self, view: View, call: &Call, registers: &Registers) -> Option<u64> {
        let mut state = [registers.gpr[gpr::RDX], registers.gpr[gpr::RAX], registers.rip];
        for _ in 0..NESTED_HANDLERS {
            match state {
                [_, result, rip] if rip == call.next_instruction => return Some(result),
                // The call will be made again.
                [.., rip] if rip == call.next_instruction.wrapping_sub(SYSCALL_LENGTH) => break,
                [context, ..] => state = self.words(view, context, CONTEXT_REGISTERS)?,
            }
        }
        None
    }

    /// Reads words at some offsets, and keeps them so that a slice of the output can do the same.
    fn words<const N: usize>(
        &mut self,
        view: View,
        at: u64,
        offsets: [u64; N],
    ) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        for (word, offset) in words.iter_mut().zip(offsets) {
            for (at, part) in (VirtAddr(at) + offset).pieces(word.len()) {
                view.input.ram.read(self.keep_bytes(view, at, part.len())?, &mut word[part])?;
            }
        }
        Some(words.map(u64::from_le_bytes))
    }

    /// Keeps bytes within one page, if the input has the page, and returns where it has them.
    fn keep_bytes(&mut self, view: View, at: VirtAddr, length: usize) -> Option<PhysAddr> {
        let phys = view.input.ram.translate(view.page_tables, at).filter(|to| to.user)?.phys;
        let frame = phys.frame();
        if !view.input.ram.contains(frame) || view.input.known.is_hidden(frame) {
            return None;
        }
        let need = Need::Read(at.offset()..at.offset() + length);
        self.spaces.provide(&mut self.ledger, view.input, (view.space, at.page()), frame, need);
        Some(phys)
    }

    /// Keeps the stacks and thread control blocks of a process that was running before the
    /// interval, or a backtrace would end at the first page that the interval does not touch.
    fn keep_stacks(&mut self, replay: &Replay, view: View, running: RunningThread) {
        let begun = self.intervals.last().map_or(0, |interval| interval.start);
        let process = replay.processes().get(running.process);
        let Some(process) = process.filter(|process| process.start < begun) else { return };
        for registers in process.threads.iter().filter_map(|&thread| replay.registers(thread)) {
            let pointer = registers.gpr[gpr::RSP];
            let top = process.mapping_at(pointer).map_or(0, |stack| stack.range.end);
            let bottom = VirtAddr(pointer.saturating_sub(RED_ZONE)).page().0;
            let stack = (bottom..top.min(bottom.saturating_add(STACK_BYTES))).step_by(PAGE_SIZE);
            for at in stack.chain([registers.fs_base]) {
                self.keep_bytes(view, VirtAddr(at), 0);
            }
        }
    }
}
