//! Translates x86-64 into x86-64. This is the security boundary between a guest and its host.
//!
//! # The idea
//!
//! Most instructions run as themselves, so their results are the hardware's. Only their registers
//! are [renamed](crate::jit::registers) and their memory operand replaced by a checked one.
//!
//! A *block* is a run of instructions within one page, which goes on past conditional branches. It
//! knows its offset in the page but not the page's address, so processes share it.
//!
//! # Invariants
//!
//! 1. **No byte of the guest's is copied.** Each instruction is decoded, looked up in `table`, and
//!    encoded afresh. Whatever the table does not name raises #UD.
//! 2. **Every access is checked.** An operand is the context, or a guest address plus the `ADDEND`
//!    that a check of those very bytes gave. A TLB entry leads only into the guest's RAM.
//! 3. **Control stays in the buffer.** Branches go to blocks, to `routines`, or out through
//!    [`leave`]. Indirect ones take their target from a table of blocks, which the guest cannot reach.
//! 4. **The state is exact before each instruction.** An instruction changes nothing until its
//!    checks have passed, and no generated sequence changes a flag, so the guest's flags are the host's.
//! 5. **It ends.** Each block starts with a test of the budget.
//!
//! `inspect` tests the second and third on generated code, and `memory::invariants` tests the TLB.
//!
//! # The sequences
//!
//! `add [rbx + 8], eax` becomes:
//!
//! ```text
//! lea  rbp, [rbx + 8]                ADDRESS
//! shrx ecx, ebp, r15d                bits 12 to 31 choose the entry
//! mov  r12, [rsp + rcx*8 + addend]   ADDEND: the host's address less the guest's
//! mov  rcx, [rsp + rcx*8 + write]    the tag: the page's address, negated
//! lea  rcx, [rcx + rbp + 3]          the last byte's offset, if it is in that page
//! shrx rcx, rcx, r15                 zero on a hit
//! call miss unless rcx is zero       the dispatcher sets ADDEND and resumes, or abandons the block
//! add  [rbx + r12 + 8], eax
//! ```
//!
//! The entry is chosen by the first byte and tested with the last, so an access that crosses a page
//! always misses. Neighbouring accesses from one register share a check of their whole range.
//!
//! A block starts with `shrx rcx, r15, r15` and leaves if that is zero, as it is once the budget is
//! spent. A branch within the page is a direct jump. Any other looks its target up in the same way
//! as data, in entries that lead to the page's table of blocks.
//!
//! `decode` finds a block's instructions, and `block` writes them out with the help of `operand`
//! (checks), `rename` (instructions that run as themselves), `expand` (the stack) and `branch`.

mod asm;
mod block;
mod branch;
mod decode;
mod expand;
mod inspect;
mod operand;
mod rename;
pub(crate) mod routines;

pub(crate) use decode::{MAX_BLOCK, MAX_LENGTH, decode_at, reads_flags_only};

use crate::code::{Blocks, ByOffset, CodeBuffer};
use crate::jit::JitContext;
use crate::memory::Need;
use crate::{Error, LandmarkFilter, PAGE_SIZE, Profile, Ram, RegisterSet, VirtAddr};
use asm::{Assembler, Mem, SCRATCH};

use iced_x86::{Encoder, Instruction, InstructionInfoFactory};
use rustc_hash::FxHashMap;
use std::mem::offset_of;

const HOT_SIZE: usize = 56 << 20;
const COLD_SIZE: usize = 16 << 20;
/// More than any block needs in either part.
const BLOCK_ROOM: u32 = 32 << 10;

/// What the dispatcher needs to know about a TLB check that missed.
#[derive(Clone, Copy)]
pub(crate) struct Check {
    pub(crate) site: GuestSite,
    /// The size of the instruction's access.
    pub(crate) size: u8,
    /// The distance from the checked address to that access.
    pub(crate) distance: u8,
    /// If the check covers later accesses too, the distance to the last byte; otherwise zero.
    pub(crate) span: u8,
    pub(crate) need: Need,
}

/// A guest instruction within a block.
#[derive(Clone, Copy)]
pub(crate) struct GuestSite {
    pub(crate) offset: u16,
    /// The instructions before it that have run and are not yet in the budget register.
    pub(crate) uncounted: u16,
}

/// A call of the host's that stands for one of the guest's.
#[derive(Clone, Copy)]
pub(crate) struct HostCall {
    /// The guest's offset.
    offset: u16,
    start: u32,
    end: u32,
}

/// A block to translate.
pub(crate) struct Request<'a> {
    /// The page's bytes from `offset` on, with more after them only if the first instruction needs them.
    pub(crate) bytes: &'a [u8],
    pub(crate) offset: usize,
    pub(crate) user: bool,
    /// The page's other blocks; `None` for a single instruction that always leaves.
    pub(crate) blocks: Option<&'a Blocks>,
    /// The host calls in those blocks.
    pub(crate) calls: &'a [HostCall],
    pub(crate) probes: &'a [VirtAddr],
    pub(crate) breakpoints: &'a [VirtAddr],
    pub(crate) filter: Option<&'a LandmarkFilter>,
    /// The [stretches](stretch_of) in which no TLB check may serve several accesses.
    pub(crate) unmerged: u64,
    pub(crate) ram: &'a Ram,
}

impl Request<'_> {
    /// The start of the host call that stands for the guest's, if the code after it lies behind one.
    fn host_call(&self, call: &Instruction) -> Option<u32> {
        let after = *self.blocks?.get(call.next_ip() as usize)?;
        let fits = |known: &&HostCall| (known.offset.into(), known.end) == (call.ip(), after);
        self.calls.iter().find(fits).map(|known| known.start)
    }
}

/// A branch to a block that may not exist yet.
#[derive(Clone, Copy)]
struct Link {
    /// Where the branch ends.
    end: u32,
    /// For another page, where the constant ends that is added to the block that was looked up, and
    /// the sum that the test after it expects.
    guess: Option<(u32, i32)>,
}

/// A block that has been translated.
#[derive(Clone, Copy)]
pub(crate) struct Translated {
    pub(crate) start: u32,
    /// The number of the guest's bytes that it covers.
    pub(crate) length: usize,
    /// Whether it ends in a host call. The host then predicts the return if the block for the
    /// guest's next instruction is translated next.
    pub(crate) is_call: bool,
}

/// The translator and the code that it has written.
pub(crate) struct Translator {
    profile: Profile,
    buffer: CodeBuffer,
    /// The usual paths, and the ways out of them.
    hot: Assembler,
    cold: Assembler,
    /// The TLB checks, by where they end.
    checks: ByOffset<Check>,
    links: Vec<Link>,
    /// The host calls of the last translation.
    pub(crate) calls: Vec<HostCall>,
    /// The guest instructions that run as themselves, by where they start.
    fault_sites: Vec<(u32, GuestSite)>,
    interpreted: Vec<Instruction>,
    singles: FxHashMap<[u8; MAX_LENGTH + 1], u32>,
    /// Whether blocks test for guarded registers.
    pub(crate) guards: bool,
    /// Whether blocks note their writes for [`Coverage`](crate::coverage::Coverage).
    pub(crate) logs_writes: bool,
    /// Where the code starts that [`Self::check_new_code`] has not seen.
    unchecked: u32,
    encoder: Encoder,
    info: InstructionInfoFactory,
}

impl Translator {
    pub(crate) fn new(profile: Profile) -> Result<Self, Error> {
        let mut translator = Self {
            profile,
            buffer: CodeBuffer::new(HOT_SIZE + COLD_SIZE)?,
            hot: Assembler::default(),
            cold: Assembler::default(),
            checks: ByOffset::default(),
            links: Vec::new(),
            calls: Vec::new(),
            fault_sites: Vec::new(),
            interpreted: Vec::new(),
            singles: FxHashMap::default(),
            guards: false,
            logs_writes: false,
            unchecked: 0,
            encoder: Encoder::new(64),
            info: InstructionInfoFactory::new(),
        };

        if crate::host_vendor() == "AuthenticAMD" {
            translator.swap_check_form();
        }
        translator.reset();
        Ok(translator)
    }

    /// Throws all code away. The tables of blocks must be emptied with it.
    pub(crate) fn reset(&mut self) {
        self.fault_sites.clear();
        self.interpreted.clear();
        self.singles.clear();
        self.checks.clear();
        self.links.clear();

        (self.hot.origin, self.cold.origin) = (0, HOT_SIZE as u32);
        routines::write(&mut self.hot);
        self.unchecked = self.hot.here();
        self.commit();
    }

    /// Uses the form of the TLB check that other vendors' processors get, or this vendor's again.
    pub(crate) fn swap_check_form(&mut self) {
        self.hot.fast_loop ^= true;
        self.cold.fast_loop ^= true;
    }

    /// Whether it must be reset before the next translation.
    pub(crate) fn is_full(&self) -> bool {
        self.hot.origin + BLOCK_ROOM > HOT_SIZE as u32
            || self.cold.origin + BLOCK_ROOM > (HOT_SIZE + COLD_SIZE) as u32
    }

    /// Translates a block.
    pub(crate) fn translate(&mut self, request: &Request) -> Translated {
        let instructions = self.decode(request);
        let start = self.hot.here();
        self.calls.clear();
        let is_call = block::Block::new(self, request, &instructions).write();
        self.dump(&instructions);
        self.commit();
        Translated {
            start,
            length: instructions.iter().map(|decoded| decoded.instruction.len()).sum(),
            is_call,
        }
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
            calls: &[],
            probes: &[],
            breakpoints: &[],
            filter: None,
            unmerged: !0,
            ram,
        };
        let start = self.translate(&request).start;
        self.singles.insert(key, start);
        start
    }

    fn commit(&mut self) {
        for part in [&mut self.hot, &mut self.cold] {
            self.buffer.write(part.origin, &part.bytes);
            part.origin = part.here();
            part.bytes.clear();
        }
    }

    /// Points a branch at a block.
    pub(crate) fn link(&mut self, number: u64, block: u32) {
        let Link { end, guess } = self.links[number as usize];
        let mut patch = |end: u32, value: u32| self.buffer.write(end - 4, &value.to_le_bytes());
        patch(end, block.wrapping_sub(end));
        if let Some((end, expected)) = guess {
            patch(end, (expected as u32).wrapping_sub(block));
        }
    }

    /// Removes a jump if it is the last thing written, so that the next block takes its place.
    pub(crate) fn fall_through(&mut self, number: u64) -> bool {
        let Link { end, guess } = self.links[number as usize];
        let last = guess.is_none()
            && end == self.hot.origin
            && self.buffer.bytes()[end as usize - 5] == asm::JUMP
            && !self.is_full();
        if last {
            self.hot.origin -= 5;
            self.unchecked = self.unchecked.min(self.hot.origin);
        }
        last
    }

    /// The host addresses of the code buffer.
    pub(crate) fn bounds(&self) -> std::ops::Range<usize> {
        self.buffer.bounds()
    }

    /// The TLB check that ends at a host address.
    pub(crate) fn check_before(&self, code: u64) -> Check {
        self.checks.get(self.offset_of(code)).expect("only checks miss")
    }

    /// The guest instruction that faulted at a host address.
    pub(crate) fn site_at(&self, code: u64) -> GuestSite {
        let code = self.offset_of(code);
        self.fault_sites[self.fault_sites.partition_point(|&(start, _)| start <= code) - 1].1
    }

    fn offset_of(&self, code: u64) -> u32 {
        (code as usize - self.bounds().start) as u32
    }

    /// An instruction that a block left to the interpreter, decoded at its offset in the page.
    pub(crate) fn interpreted(&self, number: u64) -> Instruction {
        self.interpreted[number as usize]
    }

    pub(crate) fn registers_of(&mut self, instruction: &Instruction) -> RegisterSet {
        RegisterSet::used_by(instruction, self.info.info(instruction))
    }
}

/// The bit for the 64th part of a page that holds an offset.
pub(crate) fn stretch_of(offset: u64) -> u64 {
    1 << (offset / (PAGE_SIZE as u64 / 64) % 64)
}

fn leave(code: &mut Assembler, reason: u32) {
    code.constant(SCRATCH, reason.into());
    code.jump_through(Mem::slot(offset_of!(JitContext, leave)));
}
