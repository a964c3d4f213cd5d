//! The instructions that have run by themselves, so that a step need not decode or translate.

use super::MAX_LENGTH;
use crate::table::Treatment;
use crate::{RegisterSet, VirtAddr};
use iced_x86::Instruction;
use rustc_hash::FxHashMap;

const RECENT: usize = 1 << 15;

/// The bytes from the start of an instruction on, lowest first.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Bytes(u128);

impl Bytes {
    pub(crate) const SIZE: usize = size_of::<u128>();

    pub(crate) fn new(bytes: &[u8; Self::SIZE]) -> Self {
        Self(u128::from_le_bytes(*bytes))
    }

    pub(super) fn of(bytes: &[u8]) -> Self {
        let mut padded = [0; Self::SIZE];
        padded[..bytes.len()].copy_from_slice(bytes);
        Self::new(&padded)
    }

    fn first(self, length: usize) -> Self {
        debug_assert!(length <= MAX_LENGTH);
        Self(self.0 & !(!0 << (8 * length)))
    }
}

/// An instruction that is ready to run by itself, at any address and in either mode.
#[derive(Clone, Copy)]
pub(crate) struct Single {
    /// It is decoded at address zero.
    pub(crate) instruction: Instruction,
    pub(crate) treatment: Treatment,
    pub(crate) used: RegisterSet,
    /// Its code, unless the treatment needs none.
    pub(crate) code: u32,
}

#[derive(Default)]
pub(super) struct Singles {
    /// By the instruction's own bytes.
    pub(super) code: FxHashMap<Bytes, u32>,
    /// By a hash of the address at which each last ran. It is empty until one has.
    recent: Vec<Option<(Bytes, Single)>>,
}

fn place_of(at: VirtAddr) -> usize {
    (at.0 ^ at.0 >> RECENT.ilog2()) as usize % RECENT
}

impl Singles {
    /// The instruction that some bytes begin with, if it has lately run at their address.
    #[inline]
    pub(super) fn recent(&self, at: VirtAddr, bytes: Bytes) -> Option<&Single> {
        let (own, single) = self.recent.get(place_of(at))?.as_ref()?;
        (bytes.first(single.instruction.len()) == *own).then_some(single)
    }

    pub(super) fn remember(&mut self, at: VirtAddr, own: Bytes, single: Single) {
        self.recent.resize(RECENT, None);
        self.recent[place_of(at)] = Some((own, single));
    }

    pub(super) fn clear(&mut self) {
        self.code.clear();
        self.recent.clear();
    }
}
