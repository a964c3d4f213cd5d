//! Shows the replay's accesses to the filter and to the writers.

use relog_cpu::{Access, Accessor, Frame, Interest, LateReads, Ram, Verdict};
use relog_replay::{InformedObserver, Known};

use super::memory::InputMemory;
use super::{Filter, Phase, Relogger, Writer};

/// Shows each access to a filter and then to some reloggers.
pub(super) struct Watch<'a> {
    pub reloggers: &'a mut [Relogger],
    pub filter: &'a mut dyn Filter,
    /// Whether a trap is being delivered, which nothing can stop.
    pub delivering: bool,
}

impl InformedObserver for Watch<'_> {
    #[inline]
    fn access(&mut self, ram: &Ram, known: &Known, access: &Access) -> Verdict {
        let mut verdict = self.filter.access(ram, access);
        let stoppable =
            !self.delivering && matches!(access.accessor, Accessor::User | Accessor::Kernel);
        if verdict == Verdict::Stop && stoppable {
            return verdict;
        }
        let input = InputMemory { ram, known, filter: self.filter };
        for relogger in &mut *self.reloggers {
            verdict = verdict.and(relogger.observe(input, access));
        }
        verdict
    }

    /// Only the writer of a machine lets reads wait, so the filter has no use for them.
    fn were_read(&mut self, ram: &Ram, known: &Known, reads: LateReads) {
        let input = InputMemory { ram, known, filter: self.filter };
        for (at, length) in reads {
            for relogger in &mut *self.reloggers {
                if let (Phase::Keeping, Writer::Machine(_)) = (relogger.phase, &relogger.writer) {
                    relogger.output.memory.provide_late(input, at, length);
                }
            }
        }
    }

    #[inline]
    fn next_eviction(&mut self) -> Option<Frame> {
        let mut reloggers = self.reloggers.iter_mut();
        let own = reloggers.find_map(|relogger| relogger.output.memory.evictions.pop());
        own.or_else(|| self.filter.next_eviction())
    }

    fn interest(&self) -> Interest {
        let own = self.reloggers.iter().map(|it| it.output.memory.evictions.interest());
        own.fold(self.filter.interest(), Interest::and)
    }
}

impl Relogger {
    /// Takes note of an access, and says whether others like it may go unseen.
    #[inline]
    fn observe(&mut self, input: InputMemory, access: &Access) -> Verdict {
        let memory = &mut self.output.memory;
        match (self.phase, &mut self.writer) {
            (Phase::Unopened, _) => Verdict::Cache,
            (Phase::Keeping, Writer::Machine(writer)) => writer.observe(memory, input, access),
            (Phase::Keeping, Writer::Process(writer)) => {
                writer.observe(memory, input, &self.cursor, access)
            }
            (Phase::Skipping | Phase::Cutting, Writer::Machine(writer)) => {
                writer.observe_in_gap(memory, input, access);
                Verdict::Cache
            }
            (Phase::Skipping | Phase::Cutting, Writer::Process(writer)) => {
                writer.observe_in_gap(memory, input, access);
                Verdict::Cache
            }
        }
    }
}
