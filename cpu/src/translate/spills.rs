//! The guest registers that live in memory.
//!
//! `SCRATCH` and `ADDRESS` are mostly idle between checks, so they keep *copies* of the last two that were
//! used. A value then need not go through memory from one instruction to the next. Every write still
//! goes to memory too, so no way out has anything to restore.

use super::asm::{ADDRESS, Mem, Reg, SCRATCH};
use super::block::Block;
use super::touch::Touch;
use crate::jit::registers::{HOMES, Home};

/// The host registers that can hold a copy.
pub(super) const SPARES: [Reg; 2] = [SCRATCH, ADDRESS];
/// How many instructions ahead a copy is worth keeping for.
const LOOK_AHEAD: usize = 12;

/// The guest register that each of the [`SPARES`] is a copy of. The assembler keeps this true.
#[derive(Clone, Copy, Default)]
pub(super) struct Copies([Option<u8>; 2]);

impl Copies {
    pub(super) fn holder_of(self, guest: usize) -> Option<Reg> {
        self.0.iter().position(|&held| held == Some(guest as u8)).map(|index| SPARES[index])
    }

    fn held_by(self, host: Reg) -> Option<usize> {
        self.0[SPARES.iter().position(|&spare| spare == host)?].map(usize::from)
    }

    #[inline]
    fn assign(&mut self, host: Reg, guest: Option<u8>) {
        if let Some(index) = SPARES.iter().position(|&spare| spare == host) {
            self.0[index] = guest;
        }
    }

    /// Notes that a host register may have changed.
    #[inline]
    pub(super) fn forget_host(&mut self, host: Reg) {
        self.assign(host, None);
    }

    /// Notes that these guest registers, one bit each, may have.
    pub(super) fn forget_guests(&mut self, guests: u16) {
        self.0 = self.0.map(|held| held.filter(|guest| guests & 1 << guest == 0));
    }

    /// Keeps only what also holds on another path.
    pub(super) fn meet(&mut self, other: Self) {
        self.0 = [0, 1].map(|index| self.0[index].filter(|_| self.0[index] == other.0[index]));
    }
}

impl Block<'_> {
    /// The host register that holds a guest's register, which is `spare` if it has none of its own.
    pub(super) fn read(&mut self, guest: usize, spare: Reg) -> Reg {
        let (slot, hot) = match HOMES[guest] {
            Home::Register(register) => return register,
            Home::Slot(slot) => (slot, &mut self.out.hot),
        };
        match hot.copies.holder_of(guest) {
            _ if hot.copies.held_by(spare) == Some(guest) => {}
            Some(holder) => hot.mov(spare, holder),
            None => hot.load(spare, Mem::spilled(slot)),
        }
        hot.copies.assign(spare, Some(guest as u8));
        spare
    }

    /// The same, with whichever of the [`SPARES`] suits best, other than one that is `taken`.
    pub(super) fn read_anywhere(&mut self, guest: usize, taken: Option<Reg>) -> Reg {
        if let Home::Register(register) = HOMES[guest] {
            return register;
        }
        let spare = self.best_spare(guest, |spare| Some(spare) != taken);
        self.read(guest, spare.expect("there are two"))
    }

    /// Sets a guest's register.
    pub(super) fn set(&mut self, guest: usize, value: Reg) {
        let hot = &mut self.out.hot;
        match HOMES[guest] {
            Home::Register(register) => hot.mov(register, value),
            Home::Slot(slot) => {
                hot.store(Mem::spilled(slot), value);
                hot.copies.forget_guests(1 << guest);
                hot.copies.assign(value, Some(guest as u8));
            }
        }
    }

    /// The host register in which to compute a guest register's new value.
    pub(super) fn destination(&self, guest: usize) -> Reg {
        match HOMES[guest] {
            Home::Register(host) => host,
            Home::Slot(_) => self.best_spare(guest, |_| true).expect("both are free"),
        }
    }

    /// Of the spares that are free, the one that has a copy of `guest`, or else the one whose copy is
    /// needed last.
    pub(super) fn best_spare(&self, guest: usize, is_free: impl Fn(Reg) -> bool) -> Option<Reg> {
        let (copies, current) = (self.out.hot.copies, &self.instructions[self.index]);
        let cost = |&spare: &Reg| match copies.held_by(spare) {
            Some(held) if held == guest => 0,
            Some(held) if current.read & 1 << held != 0 => usize::MAX,
            held => held.and_then(|it| self.next_read(it)).map_or(1, |it| 2 + LOOK_AHEAD - it),
        };
        SPARES.into_iter().filter(|&spare| is_free(spare)).min_by_key(cost)
    }

    /// Whether a guest register has a copy, or will soon need one.
    pub(super) fn is_worth_a_copy(&self, guest: usize) -> bool {
        self.out.hot.copies.holder_of(guest).is_some() || self.next_read(guest).is_some()
    }

    /// How many instructions lie before the next that reads this value of a register, if a copy can
    /// last that long.
    fn next_read(&self, guest: usize) -> Option<usize> {
        let following = self.instructions[self.index + 1..].iter().take(LOOK_AHEAD);
        for (distance, decoded) in following.take_while(|it| !it.is_entry).enumerate() {
            if decoded.read & 1 << guest != 0 {
                return Some(distance);
            }
            let is_checked =
                decoded.aperture_page.is_none() && !matches!(decoded.memory, Touch::Nothing);
            if is_checked || decoded.written & 1 << guest != 0 {
                break;
            }
        }
        None
    }
}
