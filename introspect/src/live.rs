//! Looks at a guest that is being recorded, whose processes nobody follows.

use std::fmt;

use relog_cpu::{Ram, Registers, VirtAddr, gpr};

use crate::kernel::Kernel;
use crate::{ExitStatus, ProcessId, Profile, ProfileError, Symbols, Text, signal_name};

/// The name of the process that is on the CPU.
pub fn running_process_name(profile: &Profile, ram: &Ram) -> Option<Text> {
    let kernel = Kernel::new(profile, ram);
    let name = kernel.comm(kernel.leader(kernel.current()?)?)?;
    Some(Text::until_nul(&name))
}

/// Something that can go wrong in a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IncidentKind {
    /// A fault or `abort` ends a process.
    Crash,
    /// The kernel kills a process for lack of memory.
    OutOfMemory,
    /// The kernel panics.
    Panic,
}

/// Something that has gone wrong. It prints as a clause, with the guest's text escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Incident {
    kind: IncidentKind,
    /// The process that was running, and its name.
    process: Option<(Text, ProcessId)>,
    /// The signal of a crash.
    signal: Option<u8>,
}

impl fmt::Display for Incident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let process = match &self.process {
            Some((name, id)) => format!("{name} (pid {})", id.pid),
            None => "an unknown process".into(),
        };
        match (self.kind, self.signal) {
            (IncidentKind::Crash, Some(signal)) => {
                write!(f, "{process} crashed with {}", signal_name(signal.into()))
            }
            (IncidentKind::Crash, None) => write!(f, "{process} crashed"),
            (IncidentKind::OutOfMemory, _) => write!(f, "{process} was killed for lack of memory"),
            (IncidentKind::Panic, _) => write!(f, "the kernel panicked in {process}"),
        }
    }
}

/// Recognises incidents at breakpoints in the kernel, which cost nothing until one happens.
pub struct IncidentWatch {
    profile: Profile,
    hooks: Vec<(VirtAddr, IncidentKind)>,
}

impl IncidentWatch {
    /// A watch for some kinds of incident.
    pub fn new(
        profile: Profile,
        symbols: &Symbols,
        kinds: &[IncidentKind],
    ) -> Result<Self, ProfileError> {
        let find = |name: &str| symbols.iter().find(|it| it.name == name).map(|it| it.address);
        let hook = |&kind: &IncidentKind| {
            let (address, name) = match kind {
                IncidentKind::Crash => (profile.hooks.core_dump, "do_coredump"),
                // The victim calls this itself. The functions that choose it may be inlined.
                IncidentKind::OutOfMemory => (find("exit_oom_victim"), "exit_oom_victim"),
                // Where there is a `vpanic`, `panic` is only one of its callers.
                IncidentKind::Panic => (find("vpanic").or_else(|| find("panic")), "panic"),
            };
            Ok((VirtAddr(address.ok_or(ProfileError::NoSymbol(name.into()))?), kind))
        };
        let hooks = kinds.iter().map(hook).collect::<Result<_, _>>()?;
        Ok(Self { profile, hooks })
    }

    /// The kernel addresses at which the guest must stop.
    pub fn breakpoints(&self) -> Vec<VirtAddr> {
        self.hooks.iter().map(|&(address, _)| address).collect()
    }

    /// What a stop at one of them means, if anything.
    pub fn incident(&self, ram: &Ram, registers: &Registers) -> Option<Incident> {
        let &(_, kind) = self.hooks.iter().find(|(address, _)| address.0 == registers.rip)?;
        let kernel = Kernel::new(&self.profile, ram);
        let task = kernel.current();
        let signal = task
            .filter(|_| kind == IncidentKind::Crash)
            .and_then(|task| kernel.fatal_signal(kernel.tid(task)?, registers.gpr[gpr::RDI]))
            .map(|signal| signal.number);
        // SIGQUIT and the signals for limits dump core too.
        if signal.is_some_and(|signal| !ExitStatus::Killed(signal).is_crash()) {
            return None;
        }
        let id = task.and_then(|task| kernel.process_id(task));
        Some(Incident { kind, process: running_process_name(&self.profile, ram).zip(id), signal })
    }
}
