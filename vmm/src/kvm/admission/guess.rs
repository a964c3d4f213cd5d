//! Looks for offenders in code that nothing certain leads to, such as a function that is only
//! called through a pointer and has not run yet.
//!
//! It decodes the page from end to end, which is right for all that a compiler writes. Data among
//! the code can hide an offender from it.

use iced_x86::{Decoder, DecoderError, DecoderOptions, Instruction, Mnemonic, OpKind};
use relog_cpu::{PAGE_SIZE, Page, Profile};

use super::flow::ends_run;
use super::{MAX_LENGTH, is_offender};

/// Bytes that decode as nonsense make this many instructions after them look like data.
const DATA_REACH: usize = 24;
/// A run of this many zeros may be padding, and not the tail of an instruction.
const PADDING: usize = 4;
/// Enough for decoding to fall into step, and to get out of the reach of what it misread first.
const RUN_UP: usize = 192;
const END: usize = RUN_UP + PAGE_SIZE;

/// The last bytes before a page, which tell where its first instruction starts.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct RunUp([u8; RUN_UP]);

impl RunUp {
    /// For a page that follows no code: `ret`s, after which the page's first byte is a start.
    pub(super) const NONE: Self = Self([0xc3; _]);

    pub(super) fn end_of(page: &Page) -> Self {
        Self(*page.last_chunk().expect("a page is longer"))
    }
}

struct Search<'a> {
    profile: Profile,
    decoder: Decoder<'a>,
    seen: [bool; END],
}

/// The error is a likely offender that ends in the page.
pub(super) fn search(profile: Profile, run_up: &RunUp, page: &Page) -> Result<(), Instruction> {
    let bytes = [&run_up.0[..], page].concat();
    let decoder = Decoder::new(64, &bytes, DecoderOptions::NONE);
    let mut search = Search { profile, decoder, seen: [false; END] };
    let mut starts: Vec<usize> = (RUN_UP - MAX_LENGTH..RUN_UP + MAX_LENGTH).collect();
    search.sweep(&mut starts)?;
    let follows_padding = |&at: &usize| bytes[at] != 0 && bytes[at - PADDING..at] == [0; PADDING];
    starts.extend((RUN_UP..END).filter(follows_padding));
    starts.into_iter().try_for_each(|start| search.try_start(start))
}

impl Search<'_> {
    /// The instruction at an offset, unless it has been seen or leaves the page.
    fn decode(&mut self, at: usize) -> Option<Instruction> {
        if std::mem::replace(self.seen.get_mut(at)?, true) {
            return None;
        }
        self.decoder.set_position(at).ok()?;
        self.decoder.set_ip(at as u64);
        let instruction = self.decoder.decode();
        (self.decoder.last_error() != DecoderError::NoMoreBytes).then_some(instruction)
    }

    fn offends(&self, instruction: &Instruction) -> bool {
        instruction.next_ip() > RUN_UP as u64 && is_offender(self.profile, instruction)
    }

    /// Decodes all the bytes in a row, and adds the targets of branches to `starts`. Tables of
    /// constants lie among code, so an offender with a short encoding counts only if it is neither
    /// just after nonsense nor on the way into it.
    fn sweep(&mut self, starts: &mut Vec<usize>) -> Result<(), Instruction> {
        let (mut at, mut since_nonsense, mut suspected) = (0, DATA_REACH, None);
        while let Some(instruction) = self.decode(at) {
            since_nonsense += 1;
            if is_nonsense(&instruction) {
                (since_nonsense, suspected) = (0, None);
            }
            if self.offends(&instruction) {
                if is_unmistakable(&instruction) {
                    return Err(instruction);
                }
                if since_nonsense > DATA_REACH {
                    suspected = Some(instruction);
                }
            } else if suspected.is_some() && ends_run(&instruction) {
                break;
            }
            if instruction.op0_kind() == OpKind::NearBranch64 {
                starts.push(instruction.near_branch64() as usize);
            }
            at += if instruction.is_invalid() { 1 } else { instruction.len() };
        }
        suspected.map_or(Ok(()), Err)
    }

    /// Decodes on from an offset that may well start no instruction.
    fn try_start(&mut self, mut at: usize) -> Result<(), Instruction> {
        while let Some(instruction) = self.decode(at).filter(|found| !found.is_invalid()) {
            if is_unmistakable(&instruction) && self.offends(&instruction) {
                return Err(instruction);
            }
            at += instruction.len();
        }
        Ok(())
    }
}

/// Whether it is one of the offenders whose encoding is too long to turn up by chance.
fn is_unmistakable(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Cpuid | Rdrand | Rdseed | Rdpid | Xgetbv | Rdpkru | Wrpkru | Xtest => true,
        Rdfsbase | Rdgsbase | Wrfsbase | Wrgsbase => true,
        Fxsave | Fxsave64 | Fxrstor | Fxrstor64 | Xsave | Xsave64 | Xrstor | Xrstor64 => true,
        Xsavec | Xsavec64 | Xsaveopt | Xsaveopt64 => true,
        // With a memory operand, they are what the middle of a displacement looks like.
        Lsl | Lar => instruction.op1_kind() == OpKind::Register,
        _ => instruction.is_vsib(),
    }
}

/// Whether no program has it in its user code.
fn is_nonsense(instruction: &Instruction) -> bool {
    instruction.is_invalid()
        || instruction.is_privileged() && instruction.mnemonic() != Mnemonic::Hlt
}
