//! Finds the instructions of a block or region, and what each does with registers and memory.

use super::routines::NO_BLOCK;
use super::{Request, Translator};
use crate::gpr::{RBP, RSP};
use crate::memory::{Need, stretches_of};
use crate::table::{Treatment, has_memory_operand, tests_bit_string};
use crate::{PAGE_SIZE, RegisterSet};
use iced_x86::{
    Code, Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, Mnemonic, OpAccess,
    OpKind, Register,
};

/// The most instructions in a region.
const MAX_REGION: usize = 512;
/// The most instructions in a block, and between two tests of the budget.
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
    /// The later instructions that can run next: by falling through, and by a jump.
    pub(super) successors: [Option<usize>; 2],
    /// Whether a region can be entered here, so that nothing is known about what came before.
    pub(super) is_entry: bool,
    /// Whether direct branches come to that entry.
    pub(super) needs_head: bool,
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

    /// The stretches of the page that its translation depends on.
    pub(super) fn stretches(&self) -> u64 {
        // What a `pushf` does depends on the two bytes after it.
        let following = if self.instruction.code() == Code::Pushfq { 2 } else { 0 };
        stretches_of(
            self.instruction.ip() as usize..self.instruction.next_ip() as usize + following,
        )
    }

    fn is_translated(&self) -> bool {
        !matches!(self.treatment, Treatment::Interpreted | Treatment::Undefined)
    }

    fn falls_through(&self) -> bool {
        let flow = self.instruction.flow_control();
        self.is_translated() && matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch)
    }

    fn is_call(&self) -> bool {
        matches!(self.instruction.code(), Code::Call_rel32_64 | Code::Call_rm64)
    }

    /// Where it leads, if it is a direct jump.
    fn jump_target(&self) -> Option<u64> {
        let is_direct = self.instruction.op0_kind() == OpKind::NearBranch64;
        (is_direct && self.is_translated() && !self.is_call())
            .then(|| self.instruction.near_branch64())
    }

    /// What it adds to a general register, if that is a small constant.
    pub(super) fn movement(&self, guest: usize) -> Option<i32> {
        use Code::*;
        if self.written & 1 << guest == 0 {
            return Some(0);
        }
        let (instruction, register) = (&self.instruction, Register::RAX + guest as u32);
        let is_destination = instruction.op0_register() == register;
        let moved = match instruction.code() {
            Push_r64 | Pushq_imm8 | Pushq_imm32 | Pushfq => -8,
            Pop_r64 if !is_destination => 8,
            Add_rm64_imm8 | Add_rm64_imm32 if is_destination => instruction.immediate(1) as i64,
            Sub_rm64_imm8 | Sub_rm64_imm32 if is_destination => -(instruction.immediate(1) as i64),
            _ => return None,
        };
        i16::try_from(moved).ok().map(i32::from)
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
    /// The instructions to translate, in the order of their addresses.
    ///
    /// A block is a straight run of them. A region is all that can be reached by going forwards,
    /// through calls and along the branches that blocks have taken.
    pub(super) fn decode(&mut self, request: &Request) -> Vec<Decoded> {
        let most = if request.binding.is_some() { MAX_REGION } else { MAX_BLOCK as usize };
        let mut decoder = Decoder::new(64, request.bytes, DecoderOptions::NONE);
        let mut found: Vec<Decoded> = Vec::with_capacity(MAX_BLOCK as usize);
        // In falling order.
        let mut pending = vec![request.offset as u64];
        while let Some(offset) = pending.pop().filter(|_| found.len() < most) {
            decoder.set_ip(offset);
            _ = decoder.set_position(offset as usize - request.offset);
            let instruction = decoder.decode();
            if decoder.last_error() == DecoderError::NoMoreBytes {
                continue;
            }
            let following = request.bytes.get(decoder.position()..).unwrap_or_default();
            let decoded = self.classify(instruction, following, request);
            for next in Self::wanted_after(&decoded, request).into_iter().flatten() {
                if let Err(index) = pending.binary_search_by(|other| next.cmp(other)) {
                    pending.insert(index, next);
                }
            }
            found.push(decoded);
        }
        connect(&mut found, request.binding.is_some());
        found
    }

    /// The offsets after an instruction that belong in the same block or region.
    fn wanted_after(decoded: &Decoded, request: &Request) -> [Option<u64>; 2] {
        let Some(blocks) = request.blocks else { return [None; 2] };
        let is_new = |offset: &u64| blocks.get(*offset as usize) == Some(&NO_BLOCK);
        let (here, next) = (decoded.instruction.ip(), decoded.instruction.next_ip());
        let fall_through = Some(next).filter(|next| decoded.falls_through() && is_new(next));
        let Some(binding) = request.binding else { return [fall_through, None] };
        if decoded.is_call() {
            // The code after a call must lie right behind it for the host to predict the return.
            let is_wanted =
                next < PAGE_SIZE as u64 && request.host_call(&decoded.instruction).is_none();
            return [is_wanted.then_some(next), None];
        }
        let is_wanted = |target: &u64| *target > here && is_new(target) && binding.has_run(*target);
        [fall_through, decoded.jump_target().filter(is_wanted)]
    }

    fn classify(
        &mut self,
        instruction: Instruction,
        following: &[u8],
        request: &Request,
    ) -> Decoded {
        let inline = !request.user
            && request.blocks.is_some()
            && (instruction.next_ip() as usize) < PAGE_SIZE;
        let treatment = match instruction.code() {
            Code::Cli | Code::Sti | Code::Swapgs if inline => Treatment::Expanded,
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
            successors: [None; 2],
            is_entry: false,
            needs_head: false,
        };
        decoded.memory = decoded.touch();
        decoded
    }
}

/// The index of the instruction at an offset.
pub(super) fn index_of(instructions: &[Decoded], offset: u64) -> Option<usize> {
    instructions.binary_search_by_key(&offset, |decoded| decoded.instruction.ip()).ok()
}

/// Finds each instruction's successors, and in a region its entries.
fn connect(instructions: &mut [Decoded], is_region: bool) {
    for index in 0..instructions.len() {
        let decoded = &instructions[index];
        let next = decoded.instruction.next_ip();
        let next = match instructions.get(index + 1) {
            Some(following) if following.instruction.ip() == next => Some(index + 1),
            _ => index_of(instructions, next),
        };
        let target = decoded.jump_target().filter(|_| is_region);
        let target = target.and_then(|target| index_of(instructions, target));
        let after_call = next.filter(|_| decoded.is_call());
        instructions[index].successors =
            [next.filter(|_| decoded.falls_through()), target.filter(|&target| target > index)];
        if let Some(after_call) = after_call {
            instructions[after_call].is_entry = true;
        }
        let first = (index == 0 && is_region).then_some(0);
        for head in [target.filter(|&target| target <= index), first].into_iter().flatten() {
            instructions[head].is_entry = true;
            instructions[head].needs_head = true;
        }
    }
}
