//! Which bits of a thread's registers are undefined.

use iced_x86::{ConditionCode, Register};
use relog_cpu::RegisterSet;
use relog_cpu::gpr::*;

use crate::check::faults::Site;

/// The registers that a function leaves as it found them.
pub const CALLEE_SAVED: [usize; 7] = [RBX, RSP, RBP, R12, R13, R14, R15];

/// The undefined bits of a value, and the allocation that they come from.
#[derive(Clone, Copy, Default)]
pub struct Bits {
    pub bytes: [u8; 32],
    pub origin: Option<Site>,
}

impl Bits {
    pub fn low(&self) -> u64 {
        u64::from_le_bytes(self.bytes.as_chunks().0[0])
    }

    /// The same origin, with other bits.
    pub fn with(self, low: u64) -> Self {
        let mut bytes = [0; 32];
        bytes[..8].copy_from_slice(&low.to_le_bytes());
        Self { bytes, ..self }
    }

    /// Just the `size` bytes from `offset`.
    pub fn part(self, offset: usize, size: usize) -> Self {
        let mut bytes = [0; 32];
        bytes[..size].copy_from_slice(&self.bytes[offset..][..size]);
        Self { bytes, ..self }
    }

    pub fn any(&self) -> bool {
        self.bytes != [0; 32]
    }

    /// Whichever has an undefined bit, for its origin.
    pub fn or_else(self, other: Self) -> Self {
        if self.any() { self } else { other }
    }
}

/// The conditions that a branch can test, each with its opposite. They are tracked rather than the
/// flags, because `x <= 63` can be certain where neither `x < 63` nor `x == 63` is.
pub mod condition {
    pub const BELOW: u64 = 1;
    pub const EQUAL: u64 = 2;
    pub const BELOW_OR_EQUAL: u64 = 4;
    pub const SIGN: u64 = 8;
    pub const LESS: u64 = 16;
    pub const LESS_OR_EQUAL: u64 = 32;
    pub const ALL: u64 = 63;

    pub fn of(code: super::ConditionCode) -> u64 {
        use super::ConditionCode::*;
        match code {
            b | ae => BELOW,
            e | ne => EQUAL,
            be | a => BELOW_OR_EQUAL,
            s | ns => SIGN,
            l | ge => LESS,
            le | g => LESS_OR_EQUAL,
            _ => 0,
        }
    }
}

/// The place of a register here, which is its bit in a [`RegisterSet`].
#[derive(Clone, Copy)]
pub struct Slot(usize);

impl Slot {
    /// Holds the undefined [conditions](condition).
    pub const FLAGS: Self = Self(RegisterSet::FLAGS.0.ilog2() as usize);

    pub fn gpr(number: usize) -> Self {
        Self(number)
    }

    /// The slot of a general or vector register, and its offset there.
    fn of(register: Register) -> Option<(Self, usize)> {
        use Register::{AH, BH, CH, DH};
        let number = register.full_register().number();
        match register {
            AH | CH | DH | BH => Some((Self(number), 1)),
            _ if register.is_gpr() => Some((Self(number), 0)),
            _ if register.is_vector_register() && number < 16 => Some((Self(16 + number), 0)),
            _ => None,
        }
    }
}

/// The undefined bits of all registers.
#[derive(Clone)]
pub struct UndefinedRegisters {
    slots: [Bits; Slot::FLAGS.0 + 1],
    /// The slots that count. The others are defined, whatever they hold.
    pub set: RegisterSet,
}

impl Default for UndefinedRegisters {
    fn default() -> Self {
        Self { slots: [Bits::default(); _], set: RegisterSet::EMPTY }
    }
}

impl UndefinedRegisters {
    pub fn slot(&self, Slot(index): Slot) -> Bits {
        if self.set.0 >> index & 1 == 0 { Bits::default() } else { self.slots[index] }
    }

    pub fn set_slot(&mut self, Slot(index): Slot, bits: Bits) {
        self.slots[index] = bits;
        self.set.0 = self.set.0 & !(1 << index) | u64::from(bits.any()) << index;
    }

    pub fn get(&self, register: Register) -> Bits {
        let part = |(slot, offset)| self.slot(slot).part(offset, register.size().min(32));
        Slot::of(register).map(part).unwrap_or_default()
    }

    /// Only writes of one or two bytes keep the rest of a register.
    pub fn write(&mut self, register: Register, bits: Bits) {
        let (Some((slot, offset)), size) = (Slot::of(register), register.size().min(32)) else {
            return;
        };
        let old = if size < 4 { self.slot(slot) } else { Bits::default() };
        let mut new = Bits { bytes: old.bytes, ..bits.or_else(old) };
        new.bytes[offset..][..size].copy_from_slice(&bits.bytes[..size]);
        self.set_slot(slot, new);
    }

    /// Defines all but these general registers.
    pub fn keep(&mut self, numbers: &[usize]) {
        self.set.0 &= numbers.iter().fold(0, |set, &number| set | RegisterSet::gpr(number).0);
    }
}
