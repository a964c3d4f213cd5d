//! Stepping and continuing forwards.

use std::ops::Range;

use relog_cpu::VirtAddr;
use relog_introspect::{Change, ProcessEvent, Tid};
use relog_replay::{Mark, Stop};

use super::scan::{Hit, Scan};
use super::{Halt, Reason, Session, User, is_long};
use crate::Result;

/// How far to run forwards.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// A thread that is to run one instruction, and then more while they lie in the range.
    pub step: Option<(Tid, Range<u64>)>,
    /// The only threads whose breakpoints, watchpoints and signals count; `None` is all.
    pub only: Option<Vec<Tid>>,
}

/// The instruction that a thread is being stepped over.
struct Step {
    thread: Tid,
    range: Range<u64>,
    count: u64,
    rip: Option<u64>,
}

impl Step {
    fn new(session: &Session, thread: Tid, range: Range<u64>) -> Self {
        Self { thread, range, count: session.replay().count(), rip: session.rip(thread) }
    }

    /// Whether the step has ended with `stop`. Faults and interrupts pass unseen, as when live.
    fn ends(&mut self, session: &Session, stop: &Stop) -> bool {
        if session.running() != Some(self.thread) {
            return false;
        }
        let (visits, count) = (session.visits(), session.replay().count());
        let rip = session.rip(self.thread);
        let retired = match stop {
            Stop::Limit => count > self.count.max(visits.returned),
            Stop::Returned if session.focus.is_some() => {
                rip != self.rip
                    || visits.departures.get(&self.thread).is_some_and(|it| it.call.is_some())
            }
            _ => false,
        };
        if retired {
            (self.count, self.rip) = (count, rip);
        }
        let goes_on =
            |rip| self.range.contains(&rip) && !session.breakpoints.contains(&VirtAddr(rip));
        retired && !rip.is_some_and(goes_on)
    }

    /// The limit for the next run.
    fn limit(&self, session: &Session) -> u64 {
        if session.running() == Some(self.thread) || session.is_next_vcpu(self.thread) {
            self.count.max(session.visits().returned) + 1
        } else {
            u64::MAX
        }
    }
}

impl Session {
    /// Runs forwards until `plan` is done or something else comes first.
    pub fn forward(&mut self, plan: &Plan, user: &mut dyn User) -> Result<Halt> {
        let start = self.timeline.mark();
        let stepping = plan.step.as_ref().map(|(thread, _)| *thread);
        let mut step = plan.step.clone().map(|(thread, range)| Step::new(self, thread, range));
        let mut scan = Scan::new(self, self.system().page_tables());
        let counts = |hit: &Hit| {
            let wanted =
                plan.only.as_ref().zip(hit.thread).is_none_or(|(only, it)| only.contains(&it));
            let left = hit.before.count == start.count && start >= Mark::before(start.count);
            match hit.reason {
                Reason::Breakpoint => wanted && !left && hit.thread != stepping,
                // This is the gap's far side; a run forwards stops on the near one.
                Reason::Gap(_) => false,
                _ => wanted,
            }
        };
        let reason = loop {
            let limit = step.as_ref().map_or(u64::MAX, |step| step.limit(self));
            let (stop, hit) = scan.next(self, limit)?;
            let crossed = matches!(hit, Some(Hit { reason: Reason::Gap(_), .. }));
            let stepped = step.as_mut().is_some_and(|step| step.ends(self, &stop));
            if let Stop::Output(output) = &stop {
                user.show(output);
            }
            if let Some(hit) =
                hit.filter(|hit| counts(hit) && !(stepped && hit.reason == Reason::Loaded))
            {
                return Ok(self.halt(hit.reason, hit.thread.or(stepping)));
            }
            match stop {
                _ if stepped => break Reason::Stepped,
                _ if crossed && self.focus.is_some() => break Reason::Loaded,
                Stop::Limit if user.interrupts() => break Reason::Interrupted,
                Stop::Gap(gap) if is_long(&gap) => break Reason::Gap(gap),
                Stop::End => break Reason::End(None),
                Stop::Process(ProcessEvent { process, change: Change::Exited(status) })
                    if self.focus == Some(process) =>
                {
                    self.stay_in_process()?;
                    break Reason::End(status);
                }
                _ => {}
            }
        };
        Ok(self.halt(reason, stepping))
    }
}
