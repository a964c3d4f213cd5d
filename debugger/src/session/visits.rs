//! When each thread of a process slice last left user mode, or each vCPU lost its turn, which is where it steps back to.

use std::collections::BTreeMap;

use relog_cpu::Trap;
use relog_introspect::{Change, ProcessEvent, ProcessId, Tid};
use relog_recording::Level;
use relog_replay::{Follower, Mark, Replay, Stop};

use super::vcpus::running_vcpu;

/// A thread's way out of user mode.
#[derive(Clone, Copy, Debug)]
pub struct Departure {
    pub at: Mark,
    /// If not, it was a fault, an interrupt or a gap, and no instruction ran.
    pub is_syscall: bool,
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
                self.departures.insert(running_vcpu(replay), Departure { at, is_syscall: false });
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
                    let is_syscall = matches!(stop, Stop::Entering(Trap::Syscall));
                    self.departures.insert(running.thread, Departure { at, is_syscall });
                    self.last_seen.insert(running.process, (at, running.thread));
                }
            }
            Stop::Process(ProcessEvent { process, change }) => match change {
                Change::Signal(signal) => {
                    self.last_seen.insert(*process, (at, signal.thread));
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
