//! Looks at generated code: a listing for people, and a test of the translator's invariants.

use super::Translator;
use super::area::COUNTERS;
use super::decode::Decoded;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use std::fmt::Write;

fn instructions(bytes: &[u8], origin: u32) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, bytes, origin.into(), DecoderOptions::NONE).into_iter()
}

impl Translator {
    /// Logs the code that has just been written, under `RUST_LOG=relog_cpu::code=trace`.
    pub(super) fn dump(&self, guest: &[Decoded]) {
        tracing::trace!(target: "relog_cpu::code", "{}", self.listing(guest));
    }

    fn listing(&self, guest: &[Decoded]) -> String {
        let [hot, cold] = [&self.hot, &self.cold].map(|it| instructions(&it.bytes, it.origin));
        let parts: [(_, Vec<_>); 3] = [
            ("guest", guest.iter().map(|decoded| decoded.instruction).collect()),
            ("usual path", hot.collect()),
            ("ways out", cold.collect()),
        ];
        let mut text = String::new();
        for (title, part) in parts {
            _ = write!(text, "\n{title}:");
            part.iter().for_each(|it| _ = write!(text, "\n  {:8x}  {it}", it.ip()));
        }
        text
    }

    /// Asserts that the blocks written since the last call have only instructions of safe forms.
    pub(crate) fn check_new_code(&mut self) {
        for area in &self.areas {
            let bytes = &self.buffer.bytes()[area.unchecked as usize..area.end as usize];
            for instruction in instructions(bytes, area.unchecked) {
                let is_safe = self.stays_inside(&instruction) && has_checked_operand(&instruction);
                assert!(is_safe, "the translator wrote `{instruction}` at {:#x}", instruction.ip());
            }
        }
        self.areas.iter_mut().for_each(|area| area.unchecked = area.end);
    }

    fn stays_inside(&self, instruction: &Instruction) -> bool {
        use FlowControl::*;
        match instruction.flow_control() {
            Next => !instruction.is_privileged() && !instruction.is_string_instruction(),
            Return => instruction.mnemonic() == Mnemonic::Ret,
            IndirectBranch | IndirectCall => instruction.op0_register() == Register::RCX,
            UnconditionalBranch | ConditionalBranch | Call => {
                instruction.op0_kind() == OpKind::NearBranch64
                    && instruction.near_branch64() < self.bounds().len() as u64
            }
            _ => false,
        }
    }
}

/// Whether its memory operand, if it has one, is built on a register that only the translator sets.
fn has_checked_operand(instruction: &Instruction) -> bool {
    use Register::{R12, RBP, RCX, RSP};
    let accesses = crate::table::has_memory_operand(instruction)
        && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop);
    let operand = (instruction.memory_base(), instruction.memory_index());
    let is_ours = matches!(operand, (RSP | R12, _) | (_, R12) | (RBP | RCX, Register::None));
    let is_counter = instruction.is_ip_rel_memory_operand()
        && COUNTERS.contains(&instruction.memory_displacement32());
    !accesses || (is_ours || is_counter) && !instruction.has_segment_prefix()
}
