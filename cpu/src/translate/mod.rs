//! Translates x86-64 into x86-64.
//!
//! A block is a run of instructions within one page, which goes on past conditional branches. It
//! knows its offset in the page but not the page's address. `decode` finds its instructions, and
//! `block` writes them out with the help of `operand` (TLB checks), `rename` (instructions that run
//! as themselves), `expand` (the stack) and `branch`. The guest's flags are always in the host's.

mod asm;
mod block;
mod branch;
mod decode;
mod expand;
mod operand;
mod rename;

pub(crate) use decode::{MAX_BLOCK, MAX_LENGTH, decode_at, reads_flags_only};

use crate::mapping::Mapping;
use crate::memory::{Blocks, Need};
use crate::native::{Reason, Slots};
use crate::{Error, Profile, Ram, RegisterSet, Sought, VirtAddr};
use asm::{Assembler, Mem, SCRATCH};
use bytemuck::{Pod, Zeroable};
use iced_x86::{Encoder, Instruction, InstructionInfoFactory};
use rustc_hash::FxHashMap;
use std::mem::offset_of;

const HOT_SIZE: usize = 56 << 20;
const COLD_SIZE: usize = 16 << 20;
/// More than any block needs in either part.
const BLOCK_ROOM: u32 = 32 << 10;
/// An empty entry in a table of blocks leads here.
const NO_BLOCK: u32 = 0;
const MISS: u32 = 16;
const FIRST_BLOCK: u32 = 64;
/// No two TLB checks end within this many bytes.
const CHECK_SPACING: usize = 32;

/// What the dispatcher needs to know about a TLB check that missed.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Check {
    pub(crate) place: Place,
    /// The size of the instruction's access.
    pub(crate) size: u8,
    /// The distance from the checked address to that access.
    pub(crate) distance: u8,
    /// If the check covers later accesses too, the distance to the last byte; otherwise zero.
    pub(crate) span: u8,
    need: u8,
}

impl Check {
    const NEEDS: [Need; 3] = [Need::LOAD, Need::STORE, Need::MODIFY];

    pub(crate) fn need(&self) -> Need {
        Self::NEEDS[usize::from(self.need)]
    }
}

/// A guest instruction within a block.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Place {
    pub(crate) offset: u16,
    /// The instructions before it that have run and are not yet in the budget register.
    pub(crate) uncounted: u16,
}

/// A block to translate.
pub(crate) struct Request<'a> {
    /// The page's bytes from `offset` on, with more after them only if the first instruction needs them.
    pub(crate) bytes: &'a [u8],
    pub(crate) offset: usize,
    pub(crate) user: bool,
    /// The page's other blocks; `None` for a single instruction that always leaves.
    pub(crate) blocks: Option<&'a Blocks>,
    pub(crate) probes: &'a [VirtAddr],
    pub(crate) breakpoints: &'a [VirtAddr],
    pub(crate) sought: Option<&'a Sought>,
    pub(crate) merge_checks: bool,
    pub(crate) ram: &'a Ram,
}

/// The translator and the code that it has written.
pub(crate) struct Translator {
    profile: Profile,
    buffer: Mapping<u8>,
    /// The usual paths, and the ways out of them.
    hot: Assembler,
    cold: Assembler,
    checks: Mapping<Check>,
    /// The guest instructions that run as themselves, by where they start.
    places: Vec<(u32, Place)>,
    interpreted: Vec<Instruction>,
    singles: FxHashMap<[u8; MAX_LENGTH + 1], u32>,
    /// Whether blocks test for guarded registers.
    pub(crate) guards: bool,
    /// Whether `loop` is as fast as `jrcxz`, as it is on AMD's processors.
    fast_loop: bool,
    encoder: Encoder,
    info: InstructionInfoFactory,
}

impl Translator {
    pub(crate) fn new(profile: Profile) -> Result<Self, Error> {
        let mut translator = Self {
            profile,
            buffer: Mapping::executable(HOT_SIZE + COLD_SIZE)?,
            hot: Assembler::default(),
            cold: Assembler::default(),
            checks: Mapping::new(HOT_SIZE / CHECK_SPACING)?,
            places: Vec::new(),
            interpreted: Vec::new(),
            singles: FxHashMap::default(),
            guards: false,
            fast_loop: crate::host_vendor() == "AuthenticAMD",
            encoder: Encoder::new(64),
            info: InstructionInfoFactory::new(),
        };
        translator.buffer.prefer_huge_pages();
        translator.reset();
        Ok(translator)
    }

    /// Throws all code away. The tables of blocks must be emptied with it.
    pub(crate) fn reset(&mut self) {
        self.places.clear();
        self.interpreted.clear();
        self.singles.clear();
        (self.hot.origin, self.cold.origin) = (NO_BLOCK, HOT_SIZE as u32);
        leave(&mut self.hot, Reason::Jump.with(0, 0));
        self.hot.bytes.resize(MISS as usize, 0);
        const POP_SCRATCH: u8 = 0x59;
        self.hot.raw(&[POP_SCRATCH]);
        self.hot.store(Mem::slot(offset_of!(Slots, code)), SCRATCH);
        leave(&mut self.hot, Reason::Miss.with(0, 0));
        self.hot.bytes.resize(FIRST_BLOCK as usize, 0);
        self.commit();
    }

    /// Uses the form of the TLB check that other vendors' processors get, or this vendor's again.
    pub(crate) fn swap_check_form(&mut self) {
        self.fast_loop = !self.fast_loop;
    }

    /// Whether it must be reset before the next translation.
    pub(crate) fn is_full(&self) -> bool {
        self.hot.origin + BLOCK_ROOM > HOT_SIZE as u32
            || self.cold.origin + BLOCK_ROOM > (HOT_SIZE + COLD_SIZE) as u32
    }

    /// Translates a block, and returns where it starts and how many of the guest's bytes it covers.
    pub(crate) fn translate(&mut self, request: &Request) -> (u32, usize) {
        let instructions = self.decode(request);
        let start = block::Block::new(self, request, &instructions).write();
        self.commit();
        (start, instructions.iter().map(|decoded| decoded.instruction.len()).sum())
    }

    /// The translation of the one instruction that `bytes` holds, for any address and mode.
    pub(crate) fn single(&mut self, bytes: &[u8], ram: &Ram) -> u32 {
        let mut key = [0; MAX_LENGTH + 1];
        key[..bytes.len()].copy_from_slice(bytes);
        if let Some(&start) = self.singles.get(&key) {
            return start;
        }
        let request = Request {
            bytes,
            offset: 0,
            user: false,
            blocks: None,
            probes: &[],
            breakpoints: &[],
            sought: None,
            merge_checks: false,
            ram,
        };
        let (start, _) = self.translate(&request);
        self.singles.insert(key, start);
        start
    }

    fn commit(&mut self) {
        for part in [&mut self.hot, &mut self.cold] {
            self.buffer[part.origin as usize..][..part.bytes.len()].copy_from_slice(&part.bytes);
            part.origin = part.here();
            part.bytes.clear();
        }
    }

    /// Points the jump that ends at `end` to `target`.
    pub(crate) fn link(&mut self, end: u32, target: u32) {
        self.buffer[end as usize - 4..][..4]
            .copy_from_slice(&target.wrapping_sub(end).to_le_bytes());
    }

    /// The host addresses of the code buffer.
    pub(crate) fn bounds(&self) -> std::ops::Range<usize> {
        let start = self.buffer.pointer() as usize;
        start..start + self.buffer.len()
    }

    /// The TLB check that ends at a host address.
    pub(crate) fn check_before(&self, code: u64) -> Check {
        self.checks[(code as usize - self.bounds().start) / CHECK_SPACING]
    }

    /// The guest instruction that faulted at a host address.
    pub(crate) fn place_at(&self, code: u64) -> Place {
        let code = (code as usize - self.bounds().start) as u32;
        self.places[self.places.partition_point(|&(start, _)| start <= code) - 1].1
    }

    /// An instruction that a block left to the interpreter, decoded at its offset in the page.
    pub(crate) fn interpreted(&self, number: u64) -> Instruction {
        self.interpreted[number as usize]
    }

    pub(crate) fn registers_of(&mut self, instruction: &Instruction) -> RegisterSet {
        RegisterSet::used_by(instruction, self.info.info(instruction))
    }
}

fn leave(code: &mut Assembler, reason: u32) {
    code.constant(SCRATCH, reason.into());
    code.jump_through(Mem::slot(offset_of!(Slots, leave)));
}
