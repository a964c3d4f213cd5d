//! The input at a stop, as far as the filter lets the output see it.

use relog_cpu::{RegisterSet, Registers};
use relog_replay::Replay;
use relog_replay::registers::{Delta, scrubbed};
use relog_replay::thread_table::Parked;

use super::Filter;
use super::memory::InputMemory;

#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub replay: &'a Replay,
    pub filter: &'a dyn Filter,
}

impl<'a> Input<'a> {
    pub fn memory(self) -> InputMemory<'a> {
        let Self { replay, filter } = self;
        InputMemory { ram: replay.cpu().ram(), known: replay.known(), filter }
    }

    /// The processor's registers that must not be stored.
    pub fn hidden_registers(self) -> RegisterSet {
        self.replay.hidden_registers() | self.filter.secret_registers()
    }

    /// The processor's registers as the player has them.
    pub fn registers_as_played(self) -> Parked {
        let hidden = self.hidden_registers();
        Parked { registers: scrubbed(self.replay.cpu().registers(), hidden), hidden }
    }

    /// What takes the player to the processor's registers from `old`, or else from a reset.
    pub fn registers_since(self, old: Option<&Parked>) -> Delta {
        let (new, hidden) = (self.replay.cpu().registers(), self.hidden_registers());
        match old {
            Some(old) => Delta::new(&old.registers, old.hidden, new, hidden),
            None => Delta::new(&Registers::default(), RegisterSet::EMPTY, new, hidden),
        }
    }
}
