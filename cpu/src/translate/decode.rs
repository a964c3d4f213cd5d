//! Finds the instructions of a block, and what each does with registers and memory.

use super::{Request, Translator};
use crate::gpr::{RBP, RSP};
use crate::memory::Need;
use crate::table::{Treatment, has_memory_operand, tests_bit_string};
use crate::{PAGE_SIZE, RegisterSet};
use iced_x86::{
    Code, Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, Mnemonic, OpAccess,
    OpKind, Register,
};

/// The most instructions in a block.
pub(crate) const MAX_BLOCK: u64 = 40;
/// The most bytes in an instruction.
pub(crate) const MAX_LENGTH: usize = 15;

pub(super) struct Decoded {
    /// Its `ip` is its offset in the page.
    pub(super) instruction: Instruction,
    pub(super) treatment: Treatment,
    pub(super) used: RegisterSet,
    /// The general registers that it may write, one bit each.
    pub(super) written: u16,
    /// What it does with each operand.
    pub(super) operands: [OpAccess; 5],
    pub(super) memory: Touch,
}

/// The memory that an instruction reaches.
#[derive(Clone, Copy)]
pub(super) enum Touch {
    Nothing,
    /// One access at a constant distance from a register, which can share a TLB check.
    Simple(Simple),
    Other,
}

#[derive(Clone, Copy)]
pub(super) struct Simple {
    pub(super) base: usize,
    pub(super) displacement: i32,
    pub(super) size: u8,
    pub(super) need: Need,
}

impl Simple {
    pub(super) const PUSH: Self = Self { base: RSP, displacement: -8, size: 8, need: Need::STORE };
    pub(super) const POP: Self = Self { base: RSP, displacement: 0, size: 8, need: Need::LOAD };
    pub(super) const LEAVE: Self = Self { base: RBP, ..Self::POP };
}

impl Decoded {
    /// What it does with its explicit memory operand.
    pub(super) fn need(&self) -> Need {
        let operand = self.instruction.op_kinds().position(|kind| kind == OpKind::Memory);
        match operand.map(|operand| self.operands[operand]) {
            Some(OpAccess::Read | OpAccess::CondRead) => Need::LOAD,
            Some(OpAccess::Write) => Need::STORE,
            _ => Need::MODIFY,
        }
    }

    fn touch(&self) -> Touch {
        let instruction = &self.instruction;
        let explicit = has_memory_operand(instruction) && instruction.mnemonic() != Mnemonic::Lea;
        match (self.treatment, explicit, instruction.stack_pointer_increment()) {
            (Treatment::Ignored, ..) => Touch::Nothing,
            (Treatment::Interpreted | Treatment::Undefined, ..) => Touch::Other,
            _ if instruction.is_string_instruction() => Touch::Other,
            _ if instruction.code() == Code::Leaveq => Touch::Simple(Simple::LEAVE),
            (_, false, 0) if !instruction.is_stack_instruction() => Touch::Nothing,
            (_, false, ..0) => Touch::Simple(Simple::PUSH),
            (_, false, _) => Touch::Simple(Simple::POP),
            (_, true, 0) => self.simple_operand().map_or(Touch::Other, Touch::Simple),
            _ => Touch::Other,
        }
    }

    pub(super) fn simple_operand(&self) -> Option<Simple> {
        let instruction = &self.instruction;
        let displacement = instruction.memory_displacement64() as i32;
        let simple = instruction.memory_base().is_gpr64()
            && instruction.memory_index() == Register::None
            && !matches!(instruction.memory_segment(), Register::FS | Register::GS)
            && displacement.unsigned_abs() < 1 << 30
            && !tests_bit_string(instruction);
        simple.then(|| Simple {
            base: instruction.memory_base().number(),
            displacement,
            size: instruction.memory_size().size() as u8,
            need: self.need(),
        })
    }
}

/// Decodes one instruction, or returns `None` if it needs more bytes.
pub(crate) fn decode_at(bytes: &[u8], ip: u64) -> Option<Instruction> {
    let mut decoder = Decoder::with_ip(64, bytes, ip, DecoderOptions::NONE);
    let instruction = decoder.decode();
    (decoder.last_error() != DecoderError::NoMoreBytes).then_some(instruction)
}

/// Whether a kernel's `pushf` that these bytes follow is the idiom for reading the interrupt flag.
/// It then pushes no arithmetic flags, whose undefined values would bring the vendor into RAM.
pub(crate) fn reads_flags_only(following: &[u8]) -> bool {
    matches!(following, [0x58..=0x5f, ..] | [0x41, 0x58..=0x5f, ..])
}

/// Whether it is a `rep stos`, a `rep movs` or a `movsq`, with no other prefix that matters.
fn is_plain_fill_or_copy(instruction: &Instruction) -> bool {
    let once = instruction.code() == Code::Movsq_m64_m64 && !instruction.has_repne_prefix();
    (instruction.has_rep_prefix() || once)
        && instruction.op0_kind() == OpKind::MemoryESRDI
        && !instruction.has_segment_prefix()
        && !instruction.is_privileged()
}

impl Translator {
    pub(super) fn decode(&mut self, request: &Request) -> Vec<Decoded> {
        let mut decoder =
            Decoder::with_ip(64, request.bytes, request.offset as u64, DecoderOptions::NONE);
        let mut block = Vec::with_capacity(MAX_BLOCK as usize);
        loop {
            let instruction = decoder.decode();
            if decoder.last_error() == DecoderError::NoMoreBytes {
                return block;
            }
            let following = request.bytes.get(decoder.position()..).unwrap_or_default();
            let inline = !request.user
                && request.blocks.is_some()
                && (instruction.next_ip() as usize) < PAGE_SIZE;
            let treatment = match instruction.code() {
                Code::Cli | Code::Sti if inline => Treatment::Expanded,
                Code::Pushfq if inline && reads_flags_only(following) => Treatment::Expanded,
                _ if request.blocks.is_some() && is_plain_fill_or_copy(&instruction) => {
                    Treatment::Expanded
                }
                _ => self.profile.treatment(&instruction),
            };
            let info = self.info.info(&instruction);
            let written = info.used_registers().iter().filter(|used| {
                used.register().is_gpr()
                    && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
            });
            let mut decoded = Decoded {
                instruction,
                treatment,
                used: RegisterSet::used_by(&instruction, info),
                written: written
                    .fold(0, |all, used| all | 1 << used.register().full_register().number()),
                operands: std::array::from_fn(|i| info.op_access(i as u32)),
                memory: Touch::Nothing,
            };
            decoded.memory = decoded.touch();
            block.push(decoded);

            let goes_on = matches!(
                instruction.flow_control(),
                FlowControl::Next | FlowControl::ConditionalBranch
            ) && !matches!(treatment, Treatment::Interpreted | Treatment::Undefined);
            let next_is_new = request
                .blocks
                .is_some_and(|blocks| blocks.get(instruction.next_ip() as usize) == Some(&0));
            if !goes_on || !next_is_new || block.len() == MAX_BLOCK as usize {
                return block;
            }
        }
    }
}
