//! Follows control flow within one frame, from starts that are certain.

use iced_x86::{Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, OpKind};
use relog_cpu::{PAGE_SIZE, Page, Profile};

use super::is_offender;

/// A way out of the page.
#[derive(Clone, Copy)]
pub(super) enum Exit {
    /// To this distance from the page's start, which wraps round for an earlier page.
    To(u64),
    /// The instruction at this offset goes on in the next page, and has not been judged.
    Straddler(usize),
}

pub(super) struct Flow {
    /// The starts that have been followed, one bit for each offset.
    followed: [u64; PAGE_SIZE / 64],
    exits: Vec<Exit>,
}

impl Default for Flow {
    fn default() -> Self {
        Self { followed: [0; _], exits: Vec::new() }
    }
}

impl Flow {
    /// The exits of all that has been followed.
    pub(super) fn exits(&self) -> &[Exit] {
        &self.exits
    }

    /// Follows all that `start` leads to in the page, and returns the exits that are new. The error
    /// is an offender. No offset is decoded twice, however often this is called.
    pub(super) fn follow(
        &mut self,
        profile: Profile,
        page: &Page,
        start: usize,
    ) -> Result<Vec<Exit>, Instruction> {
        if self.is_followed(start) {
            return Ok(Vec::new());
        }
        let mut decoder = Decoder::new(64, page, DecoderOptions::NONE);
        let (mut starts, mut exits) = (vec![start], Vec::new());
        let mut instruction = Instruction::new();
        while let Some(at) = starts.pop() {
            if self.is_followed(at) {
                continue;
            }
            self.followed[at / 64] |= 1 << (at % 64);
            decoder.set_position(at).expect("the offset is in the page");
            decoder.set_ip(at as u64);
            decoder.decode_out(&mut instruction);
            if decoder.last_error() == DecoderError::NoMoreBytes {
                exits.push(Exit::Straddler(at));
                continue;
            }
            if is_offender(profile, &instruction) {
                return Err(instruction);
            }
            for next in successors(&instruction) {
                if next < PAGE_SIZE as u64 {
                    starts.push(next as usize);
                } else {
                    exits.push(Exit::To(next));
                }
            }
        }
        self.exits.extend(&exits);
        Ok(exits)
    }

    fn is_followed(&self, at: usize) -> bool {
        self.followed[at / 64] >> (at % 64) & 1 != 0
    }
}

/// Where KVM can go from an instruction without stopping, as far as the instruction itself says.
/// Every call is taken to return.
pub(super) fn successors(instruction: &Instruction) -> impl Iterator<Item = u64> + use<> {
    let traps = instruction.flow_control() == FlowControl::Interrupt || instruction.is_privileged();
    let next = (!traps && !ends_run(instruction)).then(|| instruction.next_ip());
    let branches = instruction.op0_kind() == OpKind::NearBranch64;
    branches.then(|| instruction.near_branch64()).into_iter().chain(next)
}

/// Whether the bytes after it need not be code.
pub(super) fn ends_run(instruction: &Instruction) -> bool {
    use FlowControl::*;
    matches!(instruction.flow_control(), Return | UnconditionalBranch | IndirectBranch | Exception)
}
