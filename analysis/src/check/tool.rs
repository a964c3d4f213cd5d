//! What a checker is told, and what it can look at.

use std::collections::BTreeSet;

use iced_x86::Instruction;
use relog_cpu::{Access, RegisterSet, Verdict, VirtAddr};
use relog_introspect::abi::Sysno;
use relog_introspect::symbols::NativeCode;
use relog_introspect::{ProcessId, RunningThread, Signal, SpaceId};
use relog_replay::Replay;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Selection;
use super::code::{Code, Libraries};
use super::faults::{Diagnosis, FRAMES_COMPARED, Faults, Here};
use super::functions::{Call, Role};

/// How far a stack is searched for the program's own frames.
const DEEPEST_SEARCH: usize = 64;

/// A checker of one address space. Each method is about the thread that runs.
pub trait Tool: Sized {
    /// `is_whole` says that the space is followed from its first instruction.
    fn new(shared: &Shared, space: SpaceId, is_whole: bool) -> Self;
    /// The tool for the copy of this space that a fork makes, if it inherits anything.
    fn forked(&self) -> Option<Self>;
    /// Whether it wants such functions as whole calls.
    fn follows(role: Role) -> bool;
    /// Judges an access to data, which is made inside `call` if there is one.
    fn access(&mut self, access: &Access, call: Option<&Call>) -> Verdict;
    /// The registers whose use must be stepped.
    fn guards(&self) -> RegisterSet {
        RegisterSet::EMPTY
    }
    /// The thread is back in user mode.
    fn resume(&mut self, context: &mut Context);
    /// An instruction is about to be stepped. That may fail, and be tried again.
    fn before_step(&mut self, context: &mut Context, instruction: &Instruction);
    /// It has run, and made these accesses to pages that are not cached.
    fn after_step(&mut self, context: &mut Context, here: Here, accesses: &[Access]);
    fn enter(&mut self, context: &mut Context, call: &Call);
    fn leave(&mut self, context: &mut Context, call: &Call, result: u64);
    fn enter_kernel(&mut self, context: &mut Context, call: &SystemCall);
    /// The result is unknown if a signal's handler runs first.
    fn leave_kernel(&mut self, context: &mut Context, call: &SystemCall, result: Option<u64>);
    /// A thread takes a signal. Its last exception was `here`, and another thread may have run since.
    fn signal(&mut self, _context: &mut Context, _signal: &Signal, _here: Option<Here>) {}
}

/// A system call, as it was made.
#[derive(Clone, Copy)]
pub struct SystemCall {
    pub number: Sysno,
    pub arguments: [u64; 6],
    pub here: Here,
}

/// What the passes have in common.
pub struct Shared<'a> {
    pub native: &'a mut NativeCode,
    pub libraries: Libraries,
    pub selection: Option<&'a Selection>,
    /// The pages that one thread has written and another has used, which the first pass finds.
    pub pages: FxHashMap<SpaceId, FxHashSet<VirtAddr>>,
    pub faults: Faults,
    pub warnings: BTreeSet<String>,
    pub has_checked: bool,
}

impl<'a> Shared<'a> {
    pub fn new(native: &'a mut NativeCode, selection: Option<&'a Selection>) -> Self {
        let (libraries, pages, faults, warnings) = Default::default();
        Self { native, libraries, selection, pages, faults, warnings, has_checked: false }
    }

    pub fn reports(&self, process: ProcessId) -> bool {
        self.selection.is_none_or(|selection| selection.reported.contains(&process))
    }
}

/// What a tool can look at, and where it reports.
pub struct Context<'a, 'b> {
    pub replay: &'a mut Replay,
    pub shared: &'a mut Shared<'b>,
    pub code: &'a Code,
    pub who: RunningThread,
    /// The known function that the thread is in.
    pub call: Option<&'a Call>,
}

impl Context<'_, '_> {
    /// Fills `bytes`, and returns how many leading ones the recording has.
    pub fn read(&self, at: u64, bytes: &mut [u8]) -> usize {
        self.replay.read(self.replay.cpu().system().page_tables(), VirtAddr(at), bytes)
    }

    pub fn word(&self, at: u64) -> Option<u64> {
        word(self.replay, at)
    }

    /// Has the next access to a page shown to the tool.
    pub fn evict(&mut self, page: VirtAddr) {
        if let Some(at) = self.replay.cpu().physical(page) {
            self.replay.cpu_mut().memory_mut().evict(at.frame());
        }
    }

    /// Whether the process is one of those that were asked about.
    pub fn is_reported(&self) -> bool {
        self.shared.reports(self.who.process)
    }

    pub fn report(&mut self, here: Here, diagnosis: Diagnosis) {
        if !self.is_reported() {
            return;
        }
        let (replay, code, native) = (&*self.replay, self.code, &mut *self.shared.native);
        let stack = std::iter::successors(Some(here.frame), |&frame| {
            native.caller(code.module_at(frame.pc)?, frame, &|at| word(replay, at))
        });
        let stack: Vec<_> = stack.take(DEEPEST_SEARCH).map(|frame| frame.pc).collect();
        let own = stack.iter().copied().filter(|&pc| !code.is_runtime(pc));
        let callers: Vec<_> = own.take(FRAMES_COMPARED).collect();
        // As a thread ends, glibc walks its cache of freed blocks and frees them again.
        let is_cleaning_up = callers.is_empty() && (2..DEEPEST_SEARCH).contains(&stack.len());
        if !is_cleaning_up {
            self.shared.faults.fold(callers, here.site, diagnosis);
        }
    }

    /// Says what could not be checked in this process.
    pub fn warn(&mut self, limit: &str) {
        if let Some(process) = self.replay.processes().get(self.who.process)
            && self.is_reported()
        {
            self.shared.warnings.insert(format!("{}: {limit}", process.program.path));
        }
    }
}

/// A word of the address space that the processor is in.
pub fn word(replay: &Replay, at: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    let length = replay.read(replay.cpu().system().page_tables(), VirtAddr(at), &mut bytes);
    (length == bytes.len()).then(|| u64::from_le_bytes(bytes))
}
