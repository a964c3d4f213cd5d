//! Chooses the instructions of a block or region, and connects them.
//!
//! A block is a straight run. A region is what can be reached by going forwards, through calls and along
//! the branches that are worth following: see `counts`.

use super::area::Age;
use super::counts::{Frequency, Ways, counters_at};
use super::decode::{Decoded, MAX_BLOCK};
use super::routines::NO_BLOCK;
use super::{Request, Translator};
use crate::PAGE_SIZE;
use iced_x86::{Decoder, DecoderError, DecoderOptions, Instruction};

/// The most instructions in a region.
const MAX_REGION: usize = 512;

impl Translator {
    /// The instructions to translate, in the order of their addresses, and the area for them.
    pub(super) fn decode(&mut self, request: &Request) -> (Vec<Decoded>, Age) {
        let most = if request.binding.is_some() { MAX_REGION } else { MAX_BLOCK as usize };
        let mut decoder = Decoder::new(64, request.bytes, DecoderOptions::NONE);
        let mut found: Vec<Decoded> = Vec::with_capacity(MAX_BLOCK as usize);
        // A region's first conditional branch decides.
        let mut age = request.binding.is_none().then_some(Age::Young);
        let mut instruction = Instruction::new();
        // In falling order.
        let mut pending = vec![request.offset as u64];
        while let Some(offset) = pending.pop().filter(|_| found.len() < most) {
            decoder.set_ip(offset);
            _ = decoder.set_position(offset as usize - request.offset);
            decoder.decode_out(&mut instruction);
            if decoder.last_error() == DecoderError::NoMoreBytes {
                continue;
            }
            let following = request.bytes.get(decoder.position()..).unwrap_or_default();
            let mut decoded = self.classify(&instruction, following, request);
            if let Some(binding) = request.binding.filter(|_| decoded.is_plain_condition()) {
                let ways = counters_at(binding.branches, offset).and_then(|it| self.ways(it));
                match *age.get_or_insert(ways.map_or(Age::Young, |_| Age::Mature)) {
                    // Nothing has come this far, as after a call that does not return.
                    Age::Mature if ways.is_none() => continue,
                    Age::Mature => decoded.ways = ways,
                    Age::Young => decoded.is_counted = true,
                }
            }
            for next in wanted_after(&decoded, request).into_iter().flatten() {
                if let Err(index) = pending.binary_search_by(|other| next.cmp(other)) {
                    pending.insert(index, next);
                }
            }
            found.push(decoded);
        }
        connect(&mut found, request.binding.is_some());
        (found, age.unwrap_or(Age::Mature))
    }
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
    let target = decoded.jump_target().filter(|target| *target > here && is_new(target));
    match decoded.ways {
        // However long a loop is, it ends.
        Some(_) if decoded.jump_target().is_some_and(|target| target <= here) => {
            [fall_through, None]
        }
        Some(Ways { falls, jumps }) => [
            fall_through.filter(|_| falls == Frequency::Common),
            target.filter(|_| jumps == Frequency::Common),
        ],
        None if decoded.falls_through() => [fall_through, target.filter(|&it| binding.has_run(it))],
        None => [None, target],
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
        let falls_to = next.filter(|_| decoded.falls_through());
        let is_turnable = decoded.ways.is_some() || !decoded.falls_through();
        let decoded = &mut instructions[index];
        decoded.successors = [falls_to, target.filter(|&target| target > index)];
        if is_turnable && decoded.successors == [None, Some(index + 1)] {
            decoded.successors = [Some(index + 1), None];
            decoded.is_turned = true;
        }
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
