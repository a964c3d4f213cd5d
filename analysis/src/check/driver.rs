//! Replays a recording, and tells the tool of each address space what its threads do.
//!
//! A tool sees the accesses to the pages that it does not let the TLB cache. It knows no registers
//! then, so it stops an instruction that it must know more about, and the driver steps that one.

use std::sync::LazyLock;

use relog_cpu::{
    Access, AccessKind, Accessor, Interest, Observer, Ram, Trap, Verdict, VirtAddr, gpr,
};
use relog_introspect::abi::{self, SYSCALL_LENGTH, Sysno};
use relog_introspect::{Change, ProcessEvent, ProcessId, RunningThread, SpaceId, Tid};
use relog_recording::Reader;
use relog_replay::{Replay, Result, Stop};
use rustc_hash::{FxHashMap, FxHashSet};

use super::code::Code;
use super::faults::Here;
use super::functions::{Call, Role};
use super::tool::{Context, Shared, SystemCall, Tool, word};

#[derive(Default)]
struct Thread {
    call: Option<Call>,
    system_call: Option<SystemCall>,
    /// Its last exception.
    fault: Option<Here>,
    /// What each signal that is being handled has interrupted.
    interrupted: Vec<Option<Call>>,
}

struct Space<T> {
    tool: T,
    code: Code,
    /// Whether mappings have changed since `code` was read.
    is_stale: bool,
    /// The places that known functions have been called from.
    returns: FxHashSet<u64>,
    threads: FxHashMap<Tid, Thread>,
}

/// What the next address space of a process starts from.
enum Birth<T> {
    Exec,
    Fork(Option<T>, FxHashSet<u64>),
}

/// One pass.
pub struct Driver<'a, 'b, T> {
    replay: Replay,
    shared: &'a mut Shared<'b>,
    spaces: FxHashMap<SpaceId, Space<T>>,
    space_of: FxHashMap<ProcessId, SpaceId>,
    births: FxHashMap<ProcessId, Birth<T>>,
    /// The thread in user mode, if it is followed.
    active: Option<RunningThread>,
    stepped: Stepped,
}

impl<'a, 'b, T: Tool> Driver<'a, 'b, T> {
    pub fn run(
        recording: &Reader,
        shared: &'a mut Shared<'b>,
        progress: &dyn Fn(u64),
    ) -> Result<()> {
        let replay = Replay::open(recording, 0)?;
        replay.require_processes()?;
        let (spaces, space_of, births, active, stepped) = Default::default();
        let mut driver = Self { replay, shared, spaces, space_of, births, active, stepped };
        driver.resume();
        loop {
            let stop = match driver.run_freely()? {
                Stop::Stopped | Stop::Guarded => driver.step()?,
                stop => stop,
            };
            match stop {
                Stop::Breakpoint => driver.breakpoint(),
                Stop::Entering(trap) => driver.enter_kernel(trap),
                Stop::Returned | Stop::Stitched => driver.resume(),
                Stop::Process(event) => driver.follow(&event),
                Stop::Gap(_) => driver.forget(),
                Stop::Input => progress(driver.replay.time()),
                Stop::End => return Ok(()),
                _ => {}
            }
        }
    }

    fn run_freely(&mut self) -> Result<Stop> {
        let active = self.active.and_then(|who| {
            let Space { tool, threads, .. } = self.spaces.get_mut(&who.space)?;
            Some((tool, threads.get(&who.thread)?.call.as_ref()))
        });
        let guards = active.as_ref().filter(|(_, call)| call.is_none()).map(|(it, _)| it.guards());
        self.replay.cpu_mut().guard(guards.unwrap_or_default());
        self.replay.run(u64::MAX, &mut Watching(active))
    }

    fn step(&mut self) -> Result<Stop> {
        let (count, instruction) = (self.replay.count(), self.replay.cpu().next_instruction());
        let here = self.with_tool(|tool, context| {
            tool.before_step(context, &instruction.unwrap_or_default());
            Here::new(context.replay, context.call.map(|call| call.function))
        });
        self.stepped.0.clear();
        let stop = self.replay.step(&mut self.stepped)?;
        if let Some(here) = here.filter(|_| self.replay.count() != count) {
            let accesses = std::mem::take(&mut self.stepped.0);
            self.with_tool(|tool, context| tool.after_step(context, here, &accesses));
            self.stepped.0 = accesses;
        }
        Ok(stop)
    }

    fn with_tool<R>(&mut self, act: impl FnOnce(&mut T, &mut Context) -> R) -> Option<R> {
        let who = self.active?;
        let Space { tool, code, threads, .. } = self.spaces.get_mut(&who.space)?;
        let call = threads.get(&who.thread)?.call.as_ref();
        Some(act(
            tool,
            &mut Context { replay: &mut self.replay, shared: self.shared, code, who, call },
        ))
    }

    fn thread(&mut self) -> Option<&mut Thread> {
        let who = self.active?;
        self.spaces.get_mut(&who.space)?.threads.get_mut(&who.thread)
    }

    fn breakpoint(&mut self) {
        let Some(who) = self.active else { return };
        let Some(space) = self.spaces.get_mut(&who.space) else { return };
        let (thread, registers) =
            (space.threads.entry(who.thread).or_default(), self.replay.cpu().registers());
        let (rip, rsp) = (registers.rip, registers.gpr[gpr::RSP]);
        if let Some(call) = thread.call {
            if rip == call.return_address && rsp > call.entry.frame.rsp {
                thread.call = None;
                let result = registers.gpr[gpr::RAX];
                self.with_tool(|tool, context| tool.leave(context, &call, result));
            }
            return;
        }
        let Some(&function) = space.code.functions.get(&rip).filter(|it| T::follows(it.role))
        else {
            return;
        };
        let Some(return_address) = word(&self.replay, rsp) else { return };
        let arguments = [gpr::RDI, gpr::RSI, gpr::RDX].map(|index| registers.gpr[index]);
        let entry = Here::new(&self.replay, Some(function));
        let call = Call { function, arguments, entry, return_address };
        if function.role != Role::Exit {
            thread.call = Some(call);
            if space.returns.insert(return_address) {
                self.set_breakpoints();
            }
        }
        self.with_tool(|tool, context| tool.enter(context, &call));
    }

    fn set_breakpoints(&mut self) {
        let mut distinct = FxHashSet::default();
        for Space { code, returns, .. } in self.spaces.values() {
            let followed = code.functions.iter().filter(|(_, function)| T::follows(function.role));
            distinct.extend(followed.map(|(at, _)| at).chain(returns).copied().map(VirtAddr));
        }
        self.replay.set_breakpoints(distinct);
    }

    fn enter_kernel(&mut self, trap: Trap) {
        let registers = self.replay.cpu().registers();
        if let (Trap::Syscall, Some(number)) = (trap, abi::system_call(registers)) {
            let (arguments, here) = (abi::arguments(registers), Here::new(&self.replay, None));
            let call = SystemCall { number, arguments, here };
            self.with_tool(|tool, context| tool.enter_kernel(context, &call));
            if let Some(thread) = self.thread() {
                thread.system_call = Some(call);
                if number == Sysno::rt_sigreturn {
                    thread.call = thread.interrupted.pop().flatten();
                }
            }
        } else if let Trap::Exception(_) = trap {
            let here = Here::new(&self.replay, None);
            if let Some(thread) = self.thread() {
                thread.fault = Some(here);
            }
        }
        self.active = None;
    }

    fn resume(&mut self) {
        self.active = self.replay.running().filter(|&who| self.adopt(who));
        let registers = self.replay.cpu().registers();
        let (rip, result) = (registers.rip, registers.gpr[gpr::RAX]);
        self.with_tool(|tool, context| tool.resume(context));
        if let Some(call) = self.thread().and_then(|thread| thread.system_call.take()) {
            let result = (rip == call.here.frame.pc.wrapping_add(SYSCALL_LENGTH)).then_some(result);
            self.with_tool(|tool, context| tool.leave_kernel(context, &call, result));
        }
    }

    /// Makes sure that a thread and its space are known and up to date, unless they are not followed.
    fn adopt(&mut self, who: RunningThread) -> bool {
        let is_followed = self.shared.selection.is_none_or(|it| it.followed.contains(&who.process));
        if !is_followed && !self.spaces.contains_key(&who.space) {
            return false;
        }
        let birth = self.births.remove(&who.process);
        self.space_of.insert(who.process, who.space);
        let space = self.spaces.entry(who.space).or_insert_with(|| {
            let is_whole = matches!(birth, Some(Birth::Exec));
            let (tool, returns) = match birth {
                Some(Birth::Fork(tool, returns)) => (tool, returns),
                _ => Default::default(),
            };
            let tool = tool.unwrap_or_else(|| T::new(self.shared, who.space, is_whole));
            Space {
                tool,
                code: Code::default(),
                is_stale: true,
                returns,
                threads: Default::default(),
            }
        });
        space.threads.entry(who.thread).or_default();
        if std::mem::take(&mut space.is_stale)
            && let Some(process) = self.replay.processes().get(who.process)
            && space.code.update(process, self.shared.native, &mut self.shared.libraries)
        {
            self.shared.has_checked |=
                space.code.allocator.is_some() && self.shared.reports(who.process);
            self.set_breakpoints();
        }
        true
    }

    fn follow(&mut self, &ProcessEvent { process, ref change }: &ProcessEvent) {
        let space = self.space_of.get(&process).copied();
        match (change, space.and_then(|space| self.spaces.get_mut(&space))) {
            (Change::Started { parent: Some(parent), since: None, .. }, None) => {
                if let Some(parent) = self.space_of.get(parent).and_then(|it| self.spaces.get(it)) {
                    let birth = Birth::Fork(parent.tool.forked(), parent.returns.clone());
                    self.births.insert(process, birth);
                }
            }
            (Change::Exec { .. }, _) => {
                self.leave_space(process);
                self.births.insert(process, Birth::Exec);
            }
            (Change::Exited(_), _) => self.leave_space(process),
            (Change::Mappings { .. }, Some(space)) => space.is_stale = true,
            (Change::ThreadExited(thread), Some(space)) => _ = space.threads.remove(thread),
            (Change::Signal(signal), Some(Space { tool, code, threads, .. })) => {
                let thread = threads.entry(signal.thread).or_default();
                let (call, fault) = (thread.call.take(), thread.fault.take());
                thread.interrupted.push(call);
                let space = space.expect("it has a tool");
                let (who, call) =
                    (RunningThread { process, thread: signal.thread, space }, call.as_ref());
                let (replay, shared) = (&mut self.replay, &mut *self.shared);
                tool.signal(&mut Context { replay, shared, code, who, call }, signal, fault);
            }
            _ => {}
        }
    }

    fn leave_space(&mut self, process: ProcessId) {
        self.births.remove(&process);
        if let Some(space) = self.space_of.remove(&process)
            && !self.space_of.values().any(|&other| other == space)
        {
            self.spaces.remove(&space);
        }
    }

    /// Any block may have been allocated or freed in a gap, and any lock taken.
    fn forget(&mut self) {
        let warning = "the recording has gaps, and the check starts afresh after each";
        self.shared.warnings.insert(warning.into());
        self.active = None;
        self.births.clear();
        for (&id, space) in &mut self.spaces {
            space.tool = T::new(self.shared, id, false);
            space.threads.clear();
        }
    }
}

/// Of both observers, since that of a step lets nothing be cached that the other would not.
static INTEREST: LazyLock<Interest> = LazyLock::new(Interest::fresh);

fn is_users_data(access: &Access) -> bool {
    access.accessor == Accessor::User && access.kind != AccessKind::Fetch
}

/// The observer of a free run: the active tool, if there is one, and the call that its thread is in.
struct Watching<'a, T>(Option<(&'a mut T, Option<&'a Call>)>);

impl<T: Tool> Observer for Watching<'_, T> {
    #[inline]
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        match &mut self.0 {
            Some((tool, call)) if is_users_data(access) => tool.access(access, *call),
            _ => Verdict::Cache,
        }
    }

    fn interest(&self) -> Interest {
        *INTEREST
    }
}

/// The observer of a step.
#[derive(Default)]
struct Stepped(Vec<Access>);

impl Observer for Stepped {
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        if !is_users_data(access) {
            return Verdict::Cache;
        }
        self.0.push(*access);
        Verdict::Once
    }

    fn interest(&self) -> Interest {
        *INTEREST
    }
}
