//! Keeps what the readers of interpreters need, and no instruction does: names and line tables.
//!
//! The readers run on the input, and whatever they read is kept. They read each thread's stack when
//! its process first runs in an interval, and then each piece of code once, while it is current.

use std::cell::RefCell;
use std::collections::BTreeSet;

use relog_cpu::{Access, AccessKind, PhysAddr, Verdict, VirtAddr};
use relog_introspect::scripts::{self, Interpreter, Memory, Runtimes, Thread};
use relog_introspect::{Process, ProcessTable, RunningThread, SpaceId, Text};
use rustc_hash::FxHashSet;

use super::spaces::Spaces;
use crate::relogger::Input;
use crate::relogger::memory::{InputMemory, Need, OutputMemory};

/// How many of a variable's elements or attributes are kept, each as a debugger shows it.
const PARTS_KEPT: usize = 100;

#[derive(Default)]
pub(crate) struct Scripts {
    runtimes: Runtimes,
    /// The kept thread that ran last, if it has an interpreter.
    current: Option<(RunningThread, Box<dyn Interpreter>)>,
    /// The code that has been read in this interval. Code that is made later is known anyway.
    read: FxHashSet<(SpaceId, u64)>,
    /// The files of that code, in any interval.
    pub files: BTreeSet<Text>,
    /// When the oldest interpreter started that has run something which the output lacks.
    pub earlier_start: Option<u64>,
}

/// Where to keep what is read of the running thread's memory.
pub(super) struct Keeper<'a> {
    pub spaces: &'a mut Spaces,
    pub output: &'a mut OutputMemory,
    pub input: InputMemory<'a>,
    pub space: SpaceId,
    pub page_tables: PhysAddr,
}

impl Keeper<'_> {
    fn locate(&self, at: VirtAddr) -> Option<PhysAddr> {
        let InputMemory { ram, known, .. } = self.input;
        let phys = ram.translate(self.page_tables, at).filter(|to| to.user)?.phys;
        (ram.contains(phys.frame()) && !known.is_hidden(phys.frame())).then_some(phys)
    }

    /// Lends `read` the memory, and keeps what it reads.
    fn keep<T>(&mut self, read: impl FnOnce(Memory) -> T) -> T {
        let pieces = RefCell::new(Vec::new());
        let result = read(Memory(&|at, bytes| {
            for (at, part) in at.pieces(bytes.len()) {
                let Some(phys) = self.locate(at) else { return part.start };
                pieces.borrow_mut().push((at, phys, part.len()));
                self.input.ram.read(phys, &mut bytes[part]);
            }
            bytes.len()
        }));
        for (at, phys, length) in pieces.into_inner() {
            let (page, need) =
                ((self.space, at.page()), Need::Read(at.offset()..at.offset() + length));
            self.spaces.provide(self.output, self.input, page, phys.frame(), need);
        }
        result
    }
}

impl Scripts {
    pub(super) fn begin_interval(&mut self) {
        self.read.clear();
        self.current = None;
    }

    /// Keeps the frames and variables of every thread of a process that was running before.
    pub(super) fn keep_stacks(
        &mut self,
        keeper: &mut Keeper,
        input: Input,
        running: RunningThread,
    ) {
        let table = input.replay.processes();
        let Some(process) = table.get(running.process) else { return };
        let Some(runtime) = self.runtimes.of(process) else { return };
        for registers in process.threads.iter().filter_map(|&it| input.replay.registers(it)) {
            keeper.keep(|memory| {
                let thread = Thread { memory, control_block: registers.fs_base };
                let Ok(Some(interpreter)) = runtime.find(thread) else { return };
                let start = interpreter_start(table, process);
                self.earlier_start = Some(self.earlier_start.map_or(start, |it| it.min(start)));
                interpreter.read_builtins(memory);
                for frame in interpreter.frames(memory, None) {
                    for variable in interpreter.locals(memory, &frame) {
                        let (parts, _) =
                            scripts::parts(&*interpreter, memory, variable.value, PARTS_KEPT);
                        for value in parts.iter().map(|part| part.value).chain([variable.value]) {
                            scripts::show(&*interpreter, memory, value);
                        }
                    }
                    interpreter.globals(memory, &frame);
                    self.files.extend(frame.place.file);
                }
            });
        }
    }

    /// Follows the interpreter of the thread that is about to run, if it has one.
    pub(super) fn resume(&mut self, keeper: &mut Keeper, input: Input, running: RunningThread) {
        if self.current.as_ref().is_none_or(|(last, _)| *last != running) {
            let process = input.replay.processes().get(running.process);
            let control_block = input.replay.cpu().registers().fs_base;
            let found = process.and_then(|process| self.runtimes.of(process)).and_then(|runtime| {
                keeper.keep(|memory| runtime.find(Thread { memory, control_block })).ok()?
            });
            self.current = found.map(|interpreter| (running, interpreter));
            let pulse =
                self.current.as_ref().and_then(|(_, it)| keeper.locate(VirtAddr(it.pulse())));
            pulse.into_iter().for_each(|at| keeper.output.evictions.push(at.frame()));
        }
        self.keep_current_code(keeper);
    }

    /// Whether an access of the kept thread may concern its interpreter.
    #[inline]
    pub(super) fn cares_for(&self, access: &Access) -> bool {
        access.kind == AccessKind::Write && self.current.is_some()
    }

    /// Takes note of such an access, and narrows the verdict that it would otherwise get.
    pub(super) fn observe(
        &mut self,
        keeper: &mut Keeper,
        access: &Access,
        verdict: Verdict,
    ) -> Verdict {
        let Some(pulse) = self.current.as_ref().map(|(_, it)| it.pulse()) else { return verdict };
        if pulse.wrapping_sub(access.virt.0) < access.length as u64 {
            self.keep_current_code(keeper);
        }
        verdict.and(Verdict::around(access.virt, std::iter::once(pulse..pulse + 1)))
    }

    fn keep_current_code(&mut self, keeper: &mut Keeper) {
        let Some((running, interpreter)) = &self.current else { return };
        keeper.keep(|memory| {
            if interpreter
                .current_code(memory)
                .is_some_and(|it| self.read.insert((running.space, it)))
            {
                self.files.extend(interpreter.read_current_code(memory));
            }
        });
    }
}

/// The start of the process, or of the ancestor from which it has its program.
fn interpreter_start(table: &ProcessTable, process: &Process) -> u64 {
    let parent = |child: &&Process| {
        table.get(child.parent?).filter(|it| it.program.path == child.program.path)
    };
    let line = std::iter::successors(Some(process), parent).take(table.processes().len());
    line.map(|it| it.start).min().unwrap_or(process.start)
}
