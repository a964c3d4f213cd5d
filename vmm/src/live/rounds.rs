//! For `relog hunt`: the guest's init runs its command again and again, and announces each round.
//!
//! A round begins with a checkpoint, so a flight recorder with no window keeps just the present one.

use relog_devices::{ConsolePort, Output};

use super::Machine;
use super::checks::BatchEnd;

/// Gives the seed for a round that is about to begin, or else ends the run. It must not wait.
pub type Seeder = Box<dyn FnMut() -> Option<u64> + Send>;

pub(super) struct Rounds {
    /// What init writes to the control port.
    announcement: &'static [u8],
    seeder: Seeder,
}

impl Machine {
    /// Begins a round whenever init has written `announcement`.
    pub fn run_in_rounds(&mut self, announcement: &'static [u8], seeder: Seeder) {
        self.rounds = Some(Rounds { announcement, seeder });
    }

    pub(super) fn announces_round(&self, output: &Output) -> bool {
        let (Some(rounds), Output::Console(console)) = (&self.rounds, output) else { return false };
        console.port == ConsolePort::Control && console.bytes == rounds.announcement
    }

    /// The machine is at a tick, and init has yet to return from its write.
    #[cold]
    pub(super) fn begin_round(&mut self) {
        let Some(seed) = self.rounds.as_mut().and_then(|rounds| (rounds.seeder)()) else {
            self.end = 0;
            return;
        };
        self.end_batch(self.now(), BatchEnd::Checkpoint);
        self.provoke_races(seed);
    }
}
