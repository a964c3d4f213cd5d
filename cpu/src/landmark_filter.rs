//! A cheap test for a state, which translated code makes inline.

use crate::{PhysAddr, Ram, Registers, VirtAddr};

/// Describes a user-mode state for [`Cpu::seek`](crate::Cpu::seek).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LandmarkFilter {
    /// The address of the next instruction.
    pub rip: VirtAddr,
    /// The 64-bit lanes of the vector registers that go into the digest, numbered from 0 to 63.
    pub lanes: Vec<u8>,
    /// The aligned words of RAM that go into the digest.
    pub words: Vec<PhysAddr>,
    /// What [`Self::digest_of`] gives in the state.
    pub digest: u64,
}

impl LandmarkFilter {
    /// The most lanes, and the most words, that count.
    pub const MAX_HINTS: usize = 4;

    /// Sums the general registers, lanes and words, doubling as it goes, as `lea` can.
    pub fn digest_of(&self, registers: &Registers, ram: &Ram) -> u64 {
        let lanes =
            self.lanes().map(|(ymm, lane)| bytemuck::cast::<_, [u64; 4]>(registers.ymm[ymm])[lane]);
        let words = self.words(ram).filter_map(|at| ram.word(at));
        registers
            .gpr
            .into_iter()
            .chain(lanes)
            .chain(words)
            .fold(0, |sum, value| value.wrapping_add(sum << 1))
    }

    /// Each lane's register and place in it.
    pub(crate) fn lanes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.lanes
            .iter()
            .take(Self::MAX_HINTS)
            .map(|&lane| (usize::from(lane / 4 % 16), usize::from(lane % 4)))
    }

    /// The words that really are in RAM.
    pub(crate) fn words(&self, ram: &Ram) -> impl Iterator<Item = PhysAddr> {
        self.words.iter().copied().take(Self::MAX_HINTS).filter(|&at| ram.word(at).is_some())
    }
}
