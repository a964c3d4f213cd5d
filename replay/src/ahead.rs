//! What a client must know before it runs user code by other means than the translator.

use relog_machine::event::{Action, Event, Progress};

/// What lies between the present instant and the next event of the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ahead {
    /// The rest of a burst of user code that no event interrupts. A client may run it uncounted.
    FreeBurst,
    /// RAM may be compared with the recording before the next stop, so every write must be known.
    Comparison,
    /// Code that must be counted.
    Counted,
}

impl Ahead {
    /// Of an original. `burst_ticks` are the ticks so far, if user code is about to run.
    pub(crate) fn of(next: Option<&Event>, burst_ticks: Option<u64>) -> Self {
        let Some(Event { point, action }) = next else { return Self::Comparison };
        match (&point.progress, action) {
            (Progress::Landmark(_), _) | (_, Action::Check(_)) => Self::Comparison,
            (Progress::Read, _) if burst_ticks == Some(point.ticks) => Self::FreeBurst,
            _ if burst_ticks.is_some_and(|ticks| ticks < point.ticks) => Self::FreeBurst,
            _ => Self::Counted,
        }
    }
}
