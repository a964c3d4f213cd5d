//! A replay that also stops at the kernel's hooks, and where they return.
//!
//! A return is caught by a breakpoint on the address that the call pushed, and told from other
//! threads' by the stack pointer. Hooks have few callers, so these breakpoints are never removed.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;

use relog_cpu::{Observer, PhysAddr, VirtAddr, gpr};
use relog_introspect::io::{Hook, IoProfile, IoView, KernelCall, KnownMemory};
use relog_replay::Stop;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Driver, IoError, Unseen};

/// What a [`Watch`] has stopped for.
#[derive(Debug)]
pub(crate) enum Seen {
    /// One of the replay's own stops.
    Stop(Stop),
    /// The kernel is about to do this.
    Call(KernelCall),
    /// It has done this, with this result. For a C `int`, only the low half counts.
    Return(KernelCall, i64),
}

pub(crate) struct Watch {
    pub replay: Driver,
    pub profile: Arc<IoProfile>,
    wanted: fn(Hook) -> bool,
    hooks: FxHashMap<VirtAddr, Hook>,
    return_addresses: FxHashSet<VirtAddr>,
    /// The calls in progress, by the address and the stack pointer that they will return with.
    unfinished: FxHashMap<(VirtAddr, u64), KernelCall>,
    /// The count at which the next instruction was last looked at.
    looked_at: Option<u64>,
    queue: VecDeque<Seen>,
    gaps: Vec<std::ops::Range<u64>>,
    lacks_memory: Cell<bool>,
}

impl KnownMemory for Watch {
    fn holds(&self, at: PhysAddr, length: usize) -> bool {
        let holds = self.replay.known().holds(at, length);
        if !holds {
            self.lacks_memory.set(true);
        }
        holds
    }
}

impl Watch {
    /// Watches the hooks that are `wanted`, from the present stop of `replay` on.
    pub fn new(replay: impl Into<Driver>, wanted: fn(Hook) -> bool) -> Result<Self, IoError> {
        let replay = replay.into();
        let header = replay.recording().header();
        let profile = IoProfile::new(header, replay.cpu().ram(), replay.known())?;
        let mut watch = Self {
            hooks: profile.hooks(wanted)?.into_iter().collect(),
            replay,
            profile: Arc::new(profile),
            wanted,
            return_addresses: FxHashSet::default(),
            unfinished: FxHashMap::default(),
            looked_at: None,
            queue: VecDeque::new(),
            gaps: Vec::new(),
            lacks_memory: Cell::new(false),
        };
        watch.set_breakpoints();
        Ok(watch)
    }

    /// The kernel as it is now.
    pub fn view(&self) -> IoView<'_> {
        self.profile.view(self.replay.cpu().ram(), Some(self))
    }

    /// What has been missed so far.
    pub fn unseen(&self) -> Unseen {
        Unseen { gaps: self.gaps.clone(), memory: self.lacks_memory.get() }
    }

    /// Forgets all that it has seen, as if it had been made at the present stop.
    pub fn start_over(&mut self) {
        let is_fixed = |hook: &Hook| !matches!(hook, Hook::Read | Hook::Write | Hook::Clone);
        self.hooks.retain(|_, hook| is_fixed(hook));
        (self.return_addresses, self.unfinished, self.gaps) = Default::default();
        (self.looked_at, self.lacks_memory) = Default::default();
        self.set_breakpoints();
    }

    /// The calls on files that have yet to return, by their return addresses and stack pointers.
    pub fn unfinished_on_files(&self) -> impl Iterator<Item = (VirtAddr, u64)> {
        let on_files = self.unfinished.iter().filter(|(_, call)| **call != KernelCall::Accepts);
        on_files.map(|(&place, _)| place)
    }

    /// Runs to the next hook, return or stop. A hook at the very position of a [`Stop::Time`] comes
    /// before it.
    pub fn next(&mut self, observer: &mut dyn Observer) -> relog_replay::Result<Seen> {
        loop {
            if let Some(seen) = self.queue.pop_front() {
                return Ok(seen);
            }
            let stop = self.replay.next(observer)?;
            match &stop {
                Stop::Breakpoint | Stop::Time => self.look_at_instruction(),
                Stop::Gap(gap) => {
                    self.unfinished.clear();
                    self.gaps.push(gap.clone());
                }
                _ => {}
            }
            self.queue.push_back(Seen::Stop(stop));
        }
    }

    fn look_at_instruction(&mut self) {
        let (cpu, count) = (self.replay.cpu(), Some(self.replay.count()));
        if cpu.system().is_user() || self.looked_at == count {
            return;
        }
        self.looked_at = count;
        let registers = cpu.registers();
        let (rip, stack) = (VirtAddr(registers.rip), registers.gpr[gpr::RSP]);
        if let Some(call) = self.unfinished.remove(&(rip, stack)) {
            self.queue.push_back(Seen::Return(call, registers.gpr[gpr::RAX] as i64));
        }
        if let Some(call) = self.hooks.get(&rip).and_then(|&hook| self.view().call(hook, registers))
        {
            self.add_methods(&call);
            self.await_result(&call);
            self.queue.push_back(Seen::Call(call));
        }
    }

    fn add_methods(&mut self, call: &KernelCall) {
        // The kernel asks for no permission before its own writes, as of a core file.
        let (KernelCall::Uses(file) | KernelCall::Opens(file)) = *call else { return };
        if !(self.wanted)(Hook::Write) {
            return;
        }
        let is_new = |(address, _): &_| !self.hooks.contains_key(address);
        let new: Vec<_> = self.view().methods(file).filter(is_new).collect();
        if !new.is_empty() {
            self.hooks.extend(new);
            self.set_breakpoints();
        }
    }

    fn await_result(&mut self, call: &KernelCall) {
        let registers = self.replay.cpu().registers();
        let address = call.has_result().then(|| self.view().return_address(registers));
        let Some(address) = address.flatten() else { return };
        self.unfinished.insert((address, registers.gpr[gpr::RSP].wrapping_add(8)), call.clone());
        if self.return_addresses.insert(address) {
            self.set_breakpoints();
        }
    }

    fn set_breakpoints(&mut self) {
        self.replay.set_breakpoints(self.hooks.keys().chain(&self.return_addresses).copied());
    }
}
