//! Stepping and continuing backwards, by replaying from earlier checkpoints.

use relog_introspect::Tid;
use relog_replay::{Mark, Stop};

use super::scan::{Hit, Scan};
use super::{Halt, Reason, Session, User, is_long};
use crate::Result;

impl Session {
    /// Runs backwards to the last breakpoint, watchpoint, signal or gap. A watchpoint stops it
    /// before the instruction that touched the memory.
    pub fn continue_back(&mut self, user: &mut dyn User) -> Result<Halt> {
        let present = self.timeline.mark();
        let space = self.system().page_tables();
        let mut end = present;
        while end > self.begin
            && let Some(start) = self.timeline.checkpoint_before(end)
        {
            self.timeline.go_to(start)?;
            let mut scan = Scan::new(self, space);
            let mut last = None;
            while self.timeline.mark() < end {
                let (stop, hit) = scan.next(self, end.limit_from(self.timeline.mark()))?;
                last = hit.filter(|hit| self.lies_behind(hit, present)).or(last);
                match stop {
                    Stop::End => break,
                    Stop::Limit if user.interrupts() => {
                        self.timeline.go_to(end)?;
                        return Ok(self.halt(Reason::Interrupted, None));
                    }
                    _ => {}
                }
            }
            if let Some(hit) = last {
                self.timeline.go_to(hit.before)?;
                return Ok(self.halt(hit.reason, hit.thread));
            }
            end = start;
        }
        self.timeline.go_to(self.begin)?;
        Ok(self.halt(Reason::Begin, None))
    }

    /// Whether a run backwards from `present` would come to `hit`.
    fn lies_behind(&self, hit: &Hit, present: Mark) -> bool {
        let own_state = hit.before.count == present.count
            && matches!(hit.reason, Reason::Breakpoint | Reason::Gap(_));
        hit.before.count >= self.begin.count && hit.before < present && !own_state
    }

    /// Goes to just before the last instruction that `thread` ran.
    pub fn step_back(&mut self, thread: Tid) -> Result<Halt> {
        let present = self.timeline.mark();
        let space = self.system().page_tables();
        let Some(count) = self.last_instruction(thread)?.filter(|&it| it >= self.begin.count)
        else {
            self.timeline.go_to(present)?;
            return Ok(self.halt(Reason::Begin, Some(thread)));
        };
        let target = Mark::before(count);
        self.timeline.go_to(target)?;
        // Run the instruction once more, to see what it did.
        let (mut scan, mut reason) = (Scan::new(self, space), Reason::Stepped);
        while self.timeline.mark() < present {
            let (stop, hit) = scan.next(self, present.limit_from(self.timeline.mark()))?;
            match (stop, hit) {
                (Stop::End, _) => break,
                (Stop::Gap(gap), _) if is_long(&gap) => reason = Reason::Gap(gap),
                (_, Some(hit @ Hit { reason: Reason::Watchpoint(_), .. })) => reason = hit.reason,
                _ => {}
            }
        }
        self.timeline.go_to(target)?;
        Ok(self.halt(reason, Some(thread)))
    }

    /// The count of the last instruction that `thread` ran. Finding it may move the replay back.
    fn last_instruction(&mut self, thread: Tid) -> Result<Option<u64>> {
        loop {
            let (visits, now) = (self.visits(), self.timeline.mark());
            if self.running() == Some(thread) && now.count > visits.returned {
                return Ok(Some(now.count - 1));
            }
            let departure = visits.departures.get(&thread).copied();
            match departure {
                None => return Ok(None),
                // The thread is leaving again as soon as it has come; look at what came before.
                Some(it) if it.at == now => self.timeline.go_to(Mark::before(now.count))?,
                Some(it) if it.call.is_some() => return Ok(Some(it.at.count)),
                Some(it) => self.timeline.go_to(it.at)?,
            }
        }
    }
}
