//! What the translator knows about one instruction.

use super::counts::Ways;
use super::touch::{Derivation, Touch};
use super::traits::Traits;
use super::{Request, Translator, system};
use crate::memory::stretches_of;
use crate::table::{Treatment, acts_before_its_store};
use crate::{PAGE_SIZE, RegisterSet, VirtAddr};
use iced_x86::{
    Code, Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, OpAccess, OpKind,
};

/// The most instructions in a block, and between two tests of the budget.
pub(crate) const MAX_BLOCK: u64 = 40;
/// The most bytes in an instruction.
pub(crate) const MAX_LENGTH: usize = 15;

pub(super) struct Decoded {
    /// Its `ip` is its offset in the page.
    pub(super) instruction: Instruction,
    pub(super) treatment: Treatment,
    pub(super) used: RegisterSet,
    /// The general registers that it may read, and may write, one bit each.
    pub(super) read: u16,
    pub(super) written: u16,
    /// What it does with each operand.
    pub(super) operands: [OpAccess; 5],
    pub(super) memory: Touch,
    pub(super) derivation: Option<Derivation>,
    /// The general register that it leaves below 2^32.
    pub(super) narrows: Option<usize>,
    /// The address of its page, if it reaches memory through apertures.
    pub(super) aperture_page: Option<VirtAddr>,
    /// The later instructions that can run next: by falling through, and by a jump.
    pub(super) successors: [Option<usize>; 2],
    /// Whether a region can be entered here, so that nothing is known about what came before.
    pub(super) is_entry: bool,
    /// Whether direct branches come to that entry.
    pub(super) needs_head: bool,
    /// Of a conditional branch: how it has gone, in a mature region, or else whether it is counted.
    pub(super) ways: Option<Ways>,
    pub(super) is_counted: bool,
    /// Of a direct jump: whether its target is written next, so that the host falls through to it.
    pub(super) is_turned: bool,
}

impl Decoded {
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

    pub(super) fn is_branch(&self) -> bool {
        self.instruction.flow_control() != FlowControl::Next
    }

    /// Whether it is a jump that depends on the flags alone.
    pub(super) fn is_plain_condition(&self) -> bool {
        self.is_translated() && self.instruction.is_jcc_short_or_near()
    }

    /// The offset that the guest is at when the host's code falls through.
    pub(super) fn straight_on(&self) -> u64 {
        if self.is_turned { self.instruction.near_branch64() } else { self.instruction.next_ip() }
    }

    pub(super) fn falls_through(&self) -> bool {
        let flow = self.instruction.flow_control();
        self.is_translated() && matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch)
    }

    pub(super) fn is_call(&self) -> bool {
        matches!(self.instruction.code(), Code::Call_rel32_64 | Code::Call_rm64)
    }

    /// Where it leads, if it is a direct jump.
    pub(super) fn jump_target(&self) -> Option<u64> {
        let is_direct = self.instruction.op0_kind() == OpKind::NearBranch64;
        (is_direct && self.is_translated() && !self.is_call())
            .then(|| self.instruction.near_branch64())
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
    pub(super) fn classify(
        &mut self,
        &instruction: &Instruction,
        following: &[u8],
        request: &Request,
    ) -> Decoded {
        let inline = !request.user
            && request.blocks.is_some()
            && (instruction.next_ip() as usize) < PAGE_SIZE;
        let Traits { treatment, used, read, written, operands } = self.traits.find(&instruction);
        let treatment = match instruction.code() {
            Code::Cli | Code::Sti | Code::Swapgs if inline => Treatment::Expanded,
            Code::Pause if self.stops_at_pauses && request.blocks.is_some() => {
                Treatment::Interpreted
            }
            Code::Invlpg_m if inline => Treatment::Ignored,
            _ if inline && system::field_read_by(&instruction).is_some() => Treatment::Expanded,
            Code::Cld | Code::Rdtsc | Code::Rdtscp if request.blocks.is_some() => {
                Treatment::Expanded
            }
            Code::Pushfq if inline && reads_flags_only(following) => Treatment::Expanded,
            _ if request.blocks.is_some() && is_plain_fill_or_copy(&instruction) => {
                Treatment::Expanded
            }
            _ => treatment,
        };
        // The host may do part of these before it faults, or not try their store at all.
        let needs_tlb = used.intersects(RegisterSet::X87) || acts_before_its_store(&instruction);
        let binding = request.binding.filter(|_| !needs_tlb);
        let mut decoded = Decoded {
            instruction,
            treatment,
            used,
            read,
            written,
            operands,
            memory: Touch::Nothing,
            derivation: None,
            narrows: None,
            aperture_page: binding.and_then(|it| it.aperture_page(instruction.ip())),
            successors: [None; 2],
            is_entry: false,
            needs_head: false,
            ways: None,
            is_counted: false,
            is_turned: false,
        };
        decoded.memory = decoded.find_touch();
        decoded.derivation = decoded.find_derivation();
        decoded.narrows = decoded.find_narrowing();
        decoded
    }
}
