//! Registers as an excerpt stores them: the words that changed, less those that are secret.

use std::array;

use relog_cpu::bits::{MXCSR_DEFAULT, flags};
use relog_cpu::{RegisterSet, Registers, X87};
use relog_recording::mirror;
use relog_recording::wire::v1;

// The numbers of the words are part of the format. The general registers are the first.
const RIP: usize = 16;
const RFLAGS: usize = 17;
const FS_BASE: usize = 18;
const GS_BASE: usize = 19;
const MXCSR: usize = 20;
const X87_CONTROL: usize = 21;
const X87_STACK: usize = 22;
const YMM: usize = 32;
const WORDS: usize = v1::REGISTER_WORDS;
/// The first vector register's bit in a [`RegisterSet`].
const YMM_BIT: usize = 16;

type Words = [u64; WORDS];

/// The difference between two sets of registers. It holds new values only, never their relation
/// to the old ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delta {
    /// One bit for each word that follows.
    changed: u128,
    words: Vec<u64>,
    /// The registers that were left out, and read as after a reset.
    hidden: u64,
}

mirror! {
    struct Delta = v1::Delta { changed, words, hidden }
}

impl Delta {
    /// What turns `old` into `new`, without the values in `new` that are `hidden`. Nothing is
    /// assumed about the values in `old` that are `unsure`, nor about its flags.
    pub fn new(old: &Registers, unsure: RegisterSet, new: &Registers, hidden: RegisterSet) -> Self {
        let (old, new) = (words(old), words(&scrubbed(new, hidden)));
        let forced = words_of(unsure) | words_of(hidden) | 1 << RFLAGS;
        let changed = (0..WORDS).filter(|&i| old[i] != new[i]).fold(forced, |all, i| all | 1 << i);
        Self { changed, words: members(changed).map(|i| new[i]).collect(), hidden: hidden.0 }
    }

    /// The registers that `old` becomes.
    /// The new registers.
    pub fn apply(&self, old: &Registers) -> Registers {
        let mut all = words(old);
        members(self.changed).zip(&self.words).for_each(|(i, &word)| all[i] = word);
        from_words(&all)
    }

    /// The registers that were left out.
    /// The registers whose new values were left out.
    pub fn hidden(&self) -> RegisterSet {
        RegisterSet(self.hidden)
    }
}

/// `registers` with those in `hidden` as after a reset.
pub fn scrubbed(registers: &Registers, hidden: RegisterSet) -> Registers {
    let mut registers = registers.clone();
    if hidden.0 == 0 {
        return registers;
    }
    for i in 0..16 {
        if hidden.0 >> i & 1 != 0 {
            registers.gpr[i] = 0;
        }
        if hidden.0 >> (YMM_BIT + i) & 1 != 0 {
            registers.ymm[i] = [0; 32];
        }
    }
    if hidden.intersects(RegisterSet::FLAGS) {
        registers.rflags &= !flags::ARITHMETIC;
    }
    if hidden.intersects(RegisterSet::X87) {
        registers.x87 = X87::default();
    }
    if hidden.intersects(RegisterSet::MXCSR) {
        registers.mxcsr = MXCSR_DEFAULT;
    }
    registers
}

/// Those of the `hidden` registers that no instruction has given another value.
pub fn still_hidden(registers: &Registers, hidden: RegisterSet) -> RegisterSet {
    if hidden.0 == 0 {
        return hidden;
    }
    let (now, reset) = (words(registers), words(&scrubbed(registers, hidden)));
    let differing = (0..WORDS).filter(|&i| now[i] != reset[i]).fold(0, |all, i| all | 1 << i);
    let untouched = |&bit: &usize| words_of(RegisterSet(1 << bit)) & differing == 0;
    RegisterSet(members(hidden.0.into()).filter(untouched).fold(0, |all, bit| all | 1 << bit))
}

/// The vector and x87 registers.
pub fn floating_point() -> RegisterSet {
    RegisterSet::VECTORS | RegisterSet::X87 | RegisterSet::MXCSR
}

fn members(mut bits: u128) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = bits.trailing_zeros() as usize;
        bits &= bits.wrapping_sub(1);
        (lowest < WORDS).then_some(lowest)
    })
}

/// One bit for each word that holds a register of `set`.
fn words_of(set: RegisterSet) -> u128 {
    let vectors = members((set.0 >> YMM_BIT & 0xffff).into()).map(|i| 0xf << (YMM + 4 * i));
    let others = [
        (RegisterSet::FLAGS, 1 << RFLAGS),
        (RegisterSet::MXCSR, 1 << MXCSR),
        (RegisterSet::X87, (1 << YMM) - (1 << X87_CONTROL)),
    ];
    let others =
        others.into_iter().filter(|&(member, _)| set.intersects(member)).map(|(_, bits)| bits);
    vectors.chain(others).fold(u128::from(set.0 & 0xffff), |all, bits: u128| all | bits)
}

fn words(registers: &Registers) -> Words {
    let (mut words, x87) = ([0; WORDS], &registers.x87);
    words[..RIP].copy_from_slice(&registers.gpr);
    words[RIP] = registers.rip;
    words[RFLAGS] = registers.rflags;
    words[FS_BASE] = registers.fs_base;
    words[GS_BASE] = registers.gs_base;
    words[MXCSR] = registers.mxcsr.into();
    words[X87_CONTROL] =
        u64::from(x87.control) | u64::from(x87.status) << 16 | u64::from(x87.tags) << 32;
    bytemuck::cast_slice_mut(&mut words[X87_STACK..YMM]).copy_from_slice(x87.stack.as_flattened());
    bytemuck::cast_slice_mut(&mut words[YMM..]).copy_from_slice(registers.ymm.as_flattened());
    words
}

fn from_words(words: &Words) -> Registers {
    let control = words[X87_CONTROL];
    Registers {
        ymm: bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words[YMM..])),
        gpr: array::from_fn(|i| words[i]),
        rip: words[RIP],
        rflags: words[RFLAGS],
        fs_base: words[FS_BASE],
        gs_base: words[GS_BASE],
        mxcsr: words[MXCSR] as u32,
        x87: X87 {
            control: control as u16,
            status: (control >> 16) as u16,
            tags: (control >> 32) as u8,
            stack: bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words[X87_STACK..YMM])),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delta_carries_every_register_but_the_hidden_ones() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut any = || from_words(&array::from_fn(|_| random.u64(1..)));
        let (old, new, none) = (any(), any(), RegisterSet::EMPTY);
        assert_eq!(Delta::new(&old, none, &new, none).apply(&old), new);

        let hidden = RegisterSet(1 << 3 | 1 << (YMM_BIT + 15) | RegisterSet::X87.0);
        let mut applied = Delta::new(&new, none, &new, hidden).apply(&new);
        assert_eq!(applied.differences(&new), ["rbx", "ymm15", "x87"]);
        assert_eq!(still_hidden(&applied, hidden).0, hidden.0);
        applied.ymm[15][31] = 1;
        assert_eq!(still_hidden(&applied, hidden).0, 1 << 3 | RegisterSet::X87.0);
    }
}
