//! Decides whether a page of code may run in KVM.
//!
//! Some instructions run in ring 3 without trapping and give the host's answer, so a page that
//! holds one is left to the translator. Nothing marks where instructions start, so this is a
//! heuristic: code that beats it makes the replay report a divergence.

use iced_x86::{Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};
use relog_cpu::{PAGE_SIZE, Page, Profile};

const MAX_LENGTH: usize = 15;
/// Bytes that decode as nonsense make this many instructions after them look like data.
const DATA_REACH: usize = 24;
/// A run of this many zeros may be padding, and not the tail of an instruction.
const PADDING: usize = 4;

/// A page whose whole instructions may run in KVM.
pub(super) struct Cleared {
    /// The starts of the instructions that go on in the next page.
    tails: Vec<usize>,
}

impl Cleared {
    /// Whether the instructions that straddle into `next` may run too.
    pub(super) fn may_precede(&self, profile: Profile, page: &Page, next: &Page) -> bool {
        self.tails.iter().all(|&start| {
            let bytes = [&page[start..], &next[..MAX_LENGTH]].concat();
            !profile.differs_natively(&Decoder::new(64, &bytes, DecoderOptions::NONE).decode())
        })
    }
}

struct Scan<'a> {
    profile: Profile,
    decoder: Decoder<'a>,
    seen: [bool; PAGE_SIZE],
    tails: Vec<usize>,
}

/// Scans a page, in which execution is known to have reached `entries`. The error is an offender.
pub(super) fn clear(
    profile: Profile,
    page: &Page,
    entries: &[u16],
) -> Result<Cleared, Instruction> {
    let decoder = Decoder::new(64, page, DecoderOptions::NONE);
    let mut scan = Scan { profile, decoder, seen: [false; PAGE_SIZE], tails: Vec::new() };
    let mut guesses: Vec<usize> = (1..MAX_LENGTH).collect();
    scan.sweep(&mut guesses)?;
    guesses.extend(
        (PADDING..PAGE_SIZE).filter(|&at| page[at] != 0 && page[at - PADDING..at] == [0; PADDING]),
    );
    guesses.into_iter().try_for_each(|start| scan.follow(start, false))?;
    scan.seen.fill(false);
    entries.iter().try_for_each(|&start| scan.follow(start.into(), true))?;
    scan.tails.sort_unstable();
    scan.tails.dedup();
    Ok(Cleared { tails: scan.tails })
}

impl Scan<'_> {
    /// The instruction at an offset, unless it has been seen or leaves the page.
    fn decode(&mut self, at: usize) -> Option<Instruction> {
        if std::mem::replace(self.seen.get_mut(at)?, true) {
            return None;
        }
        self.decoder.set_position(at).ok()?;
        self.decoder.set_ip(at as u64);
        let instruction = self.decoder.decode();
        if self.decoder.last_error() == DecoderError::NoMoreBytes {
            self.tails.push(at);
            return None;
        }
        Some(instruction)
    }

    /// Decodes the page from its start, and adds the targets of its branches to `guesses`. Tables
    /// of constants lie among code, so an offender with a short encoding counts only if it is
    /// neither just after nonsense nor on the way into it.
    fn sweep(&mut self, guesses: &mut Vec<usize>) -> Result<(), Instruction> {
        let (mut at, mut since_nonsense, mut suspected) = (0, DATA_REACH, None);
        while let Some(instruction) = self.decode(at) {
            since_nonsense += 1;
            if is_nonsense(&instruction) {
                (since_nonsense, suspected) = (0, None);
            }
            if self.profile.differs_natively(&instruction) {
                if is_unmistakable(&instruction) {
                    return Err(instruction);
                }
                // The first bytes may be the rest of an instruction from the page before.
                if since_nonsense > DATA_REACH && at >= 2 * MAX_LENGTH {
                    suspected = Some(instruction);
                }
            } else if suspected.is_some() && ends_run(&instruction) {
                break;
            }
            guesses.extend(
                Some(instruction.near_branch_target() as usize).filter(|&target| target != 0),
            );
            at += if instruction.is_invalid() { 1 } else { instruction.len() };
        }
        suspected.map_or(Ok(()), Err)
    }

    /// Decodes on from an offset, which is `certain` to start an instruction or only a guess.
    fn follow(&mut self, mut at: usize, certain: bool) -> Result<(), Instruction> {
        while let Some(instruction) = self.decode(at) {
            if self.profile.differs_natively(&instruction)
                && (certain || is_unmistakable(&instruction))
            {
                return Err(instruction);
            }
            if instruction.is_invalid()
                || certain && (ends_run(&instruction) || instruction.is_call_near())
            {
                break;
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
        Cpuid | Rdrand | Rdseed | Rdpid | Xgetbv => true,
        Fxsave | Fxsave64 | Fxrstor | Fxrstor64 | Xsave | Xsave64 | Xrstor | Xrstor64 => true,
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

fn ends_run(instruction: &Instruction) -> bool {
    use FlowControl::*;
    matches!(instruction.flow_control(), Return | UnconditionalBranch | IndirectBranch | Exception)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(filler: u8, at: usize, code: &[u8]) -> Page {
        let mut page = [filler; PAGE_SIZE];
        page[at..][..code.len()].copy_from_slice(code);
        page
    }

    fn is_cleared(page: &Page, entries: &[u16]) -> bool {
        clear(Profile::host(), page, entries).is_ok()
    }

    #[test]
    fn offenders_are_found_after_any_padding() {
        for (filler, at) in [(0, 100), (0, 101), (0x90, 3), (0xcc, 4000)] {
            assert!(!is_cleared(&page(filler, at, b"\x0f\xa2\xc3"), &[]), "cpuid at {at}");
        }
        assert!(!is_cleared(&page(0x90, 100, b"\xd9\x37\xc3"), &[]), "fnstenv");
        assert!(
            !is_cleared(&page(0x90, 0, b"\x9d\xc3"), &[0]),
            "popf where the translator has been"
        );
    }

    #[test]
    fn operands_and_tables_are_not_instructions() {
        assert!(is_cleared(&page(0x90, 0, b"\x0f\x00\x00"), &[]), "the end of a displacement");
        assert!(is_cleared(&page(0x90, 100, b"\xb8\x0f\xa2\x00\x00\xc3"), &[]));
        assert!(is_cleared(&page(0x90, 100, b"\xc3\x06\x9d\x8c\xc0\xcf\xc3"), &[]));
    }

    #[test]
    fn a_straddler_is_judged_by_both_pages() {
        let first = page(0x90, PAGE_SIZE - 1, b"\x0f");
        let cleared = clear(Profile::host(), &first, &[]).unwrap();
        assert!(!cleared.may_precede(Profile::host(), &first, &page(0x90, 0, b"\xa2")));
        assert!(cleared.may_precede(Profile::host(), &first, &page(0x90, 0, b"\x57\xc0")));
    }
}
