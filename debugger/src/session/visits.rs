//! When each thread of a process slice last left user mode, or each vCPU lost its turn, which is where it steps back to.

use std::collections::BTreeMap;

use relog_cpu::{Trap, gpr};
use relog_introspect::abi::{self, Sysno};
use relog_introspect::{Change, ProcessEvent, ProcessId, Tid};
use relog_recording::Level;
use relog_replay::{Follower, Mark, Replay, Stop};

use super::vcpus::running_vcpu;

/// A thread's way out of user mode.
#[derive(Clone, Copy, Debug)]
pub struct Departure {
    pub at: Mark,
    /// The system call's number. Without one it was a fault, an interrupt or a gap, and no
    /// instruction ran.
    pub call: Option<u64>,
    /// Whether the call asks for a new process.
    pub is_fork: bool,
    /// That process, if it has been created and is in the slice.
    pub child: Option<ProcessId>,
}

/// Whether the system call that is about to be made asks for a new process.
fn is_fork(replay: &Replay, process: ProcessId) -> bool {
    let registers = replay.cpu().registers();
    let [first, ..] = abi::arguments(registers);
    let flags = match abi::system_call(registers) {
        Some(Sysno::fork | Sysno::vfork) => Some(0),
        Some(Sysno::clone) => Some(first),
        Some(Sysno::clone3) => replay.with_memory(process, |memory| memory.u64(first, 0)),
        _ => None,
    };
    flags.is_some_and(|flags| flags & libc::CLONE_THREAD as u64 == 0)
}

/// The latest comings and goings.
#[derive(Clone, Debug, Default)]
pub struct Visits {
    /// The count of the last return to user mode, or at which the present turn begins.
    pub returned: u64,
    /// The last departure of each live thread.
    pub departures: BTreeMap<Tid, Departure>,
    /// Where each process last left user mode or took a signal, and in which thread.
    pub last_seen: BTreeMap<ProcessId, (Mark, Tid)>,
    /// Whether any gap has been entered.
    pub after_gap: bool,
    /// The gap that has been entered, until user mode runs again.
    pub gap: Option<std::ops::Range<u64>>,
}

impl Follower for Visits {
    fn note(&mut self, replay: &Replay, stop: &Stop, at: Mark) {
        self.after_gap |= matches!(stop, Stop::Gap(_));
        if replay.level() == Level::Machine {
            if let Stop::Entering(Trap::Switch(_)) = stop {
                self.departures.insert(
                    running_vcpu(replay),
                    Departure { at, call: None, is_fork: false, child: None },
                );
                self.returned = at.count + 1;
            }
            return;
        }
        match stop {
            Stop::Returned => (self.returned, self.gap) = (at.count, None),
            Stop::Entering(_) | Stop::Gap(_) => {
                if let Stop::Gap(gap) = stop {
                    self.gap = Some(gap.clone());
                }
                if let Some(running) = replay.running() {
                    let number = u64::from(replay.cpu().registers().gpr[gpr::RAX] as u32);
                    let call = matches!(stop, Stop::Entering(Trap::Syscall)).then_some(number);
                    let is_fork = call.is_some() && is_fork(replay, running.process);
                    self.departures
                        .insert(running.thread, Departure { at, call, is_fork, child: None });
                    self.last_seen.insert(running.process, (at, running.thread));
                }
            }
            Stop::Process(ProcessEvent { process, change }) => match change {
                Change::Signal(signal) => {
                    self.last_seen.insert(*process, (at, signal.thread));
                }
                Change::Started { parent: Some(parent), since: None, .. } => {
                    let threads = replay.processes().get(*parent).map(|parent| &parent.threads);
                    let waiting = self.departures.iter_mut().filter(|(thread, it)| {
                        it.is_fork
                            && it.child.is_none()
                            && threads.is_some_and(|all| all.contains(thread))
                    });
                    if let Some((_, fork)) = waiting.max_by_key(|(_, it)| it.at) {
                        fork.child = Some(*process);
                    }
                }
                Change::ThreadExited(thread) => _ = self.departures.remove(thread),
                Change::Exec { caller, .. } => {
                    let departure = self.departures.remove(caller);
                    self.departures.extend(departure.map(|it| (Tid(process.pid), it)));
                }
                _ => {}
            },
            _ => {}
        }
    }
}
