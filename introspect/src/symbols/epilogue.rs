//! Finding a function's caller without tables, by reading ahead to its return.
//!
//! musl has no `.eh_frame`. But whichever way a function goes on, it takes the same off the stack before it
//! returns. A way that runs through a call which never returns, and on into the next function, is known by
//! the stack that it leaves misaligned.

use std::collections::VecDeque;

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, Register};
use rustc_hash::FxHashSet;

use super::unwind::{Frame, ReadWord};

/// The most instructions that are read from one place.
const MOST_READ: usize = 2000;
const MOST_EPILOGUES: usize = 4;
const LONGEST_INSTRUCTION: usize = 15;
/// That of the stack before a call.
const ALIGNMENT: u64 = 16;

/// An address on the stack, by what the registers held when the reading began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Place {
    FromRsp(i64),
    FromRbp(i64),
}

impl Place {
    fn plus(self, bytes: i64) -> Self {
        match self {
            Self::FromRsp(offset) => Self::FromRsp(offset.wrapping_add(bytes)),
            Self::FromRbp(offset) => Self::FromRbp(offset.wrapping_add(bytes)),
        }
    }

    fn address(self, frame: Frame) -> u64 {
        match self {
            Self::FromRsp(offset) => frame.rsp.wrapping_add_signed(offset),
            Self::FromRbp(offset) => frame.rbp.wrapping_add_signed(offset),
        }
    }
}

/// What some instructions do to the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Epilogue {
    /// Unknown after `alloca`, until it is restored from `rbp`.
    rsp: Option<Place>,
    /// What `rbp` points at if it is a frame pointer.
    rbp: Place,
    /// Where they push `rbp`.
    pushed_rbp: Option<Place>,
    /// Where they pop it from, unless they have pushed it there themselves.
    saved_rbp: Option<Place>,
}

impl Epilogue {
    /// The shortest ways to a return from the instruction at `start`. `read` fills in code, and says how much.
    pub fn all(start: u64, read: impl Fn(u64, &mut [u8]) -> usize) -> Vec<Self> {
        let (rsp, rbp) = (Some(Place::FromRsp(0)), Place::FromRbp(0));
        let mut ways =
            VecDeque::from([(start, Self { rsp, rbp, pushed_rbp: None, saved_rbp: None })]);
        let (mut found, mut seen) = (Vec::new(), FxHashSet::default());
        while let Some((at, way)) = ways.pop_front().filter(|_| found.len() < MOST_EPILOGUES) {
            if seen.len() == MOST_READ || !seen.insert((at, way)) {
                continue;
            }
            let mut bytes = [0; LONGEST_INSTRUCTION];
            let length = read(at, &mut bytes);
            let next = Decoder::with_ip(64, &bytes[..length], at, DecoderOptions::NONE).decode();
            let (on, away) = ((next.next_ip(), way), (next.near_branch_target(), way));
            match next.flow_control() {
                FlowControl::Next => ways.push_back((on.0, way.after(&next))),
                FlowControl::Call | FlowControl::IndirectCall => ways.push_back(on),
                FlowControl::ConditionalBranch => ways.extend([on, away]),
                FlowControl::UnconditionalBranch => ways.push_back(away),
                FlowControl::Return if way.rsp.is_some() && !found.contains(&way) => {
                    found.push(way)
                }
                // This is a tail call, where a jump through a register may be one to a case.
                FlowControl::IndirectBranch if next.is_ip_rel_memory_operand() => found.push(way),
                _ => {}
            }
        }
        found
    }

    fn after(mut self, instruction: &Instruction) -> Self {
        let (to, from) = (instruction.op0_register(), instruction.op1_register());
        let moved = |by: i64| self.rsp.map(|rsp| rsp.plus(by));
        let constant = instruction.try_immediate(1).ok().map(|value| value as i64);
        let displacement = instruction.memory_displacement64() as i64;
        self.rsp = match (instruction.mnemonic(), to) {
            (Mnemonic::Leave, _) => {
                self.pop_rbp(Some(self.rbp));
                Some(self.rbp.plus(8))
            }
            (Mnemonic::Pop, Register::RBP) => {
                let (from, next) = (self.rsp, moved(8));
                self.pop_rbp(from);
                next
            }
            (Mnemonic::Push, Register::RBP) => {
                self.pushed_rbp = moved(-8);
                self.pushed_rbp
            }
            (Mnemonic::Mov, Register::RBP) if from == Register::RSP => {
                self.rbp = self.rsp.unwrap_or(self.rbp);
                self.rsp
            }
            (Mnemonic::Mov, Register::RSP) if from == Register::RBP => Some(self.rbp),
            (Mnemonic::Add, Register::RSP) => constant.and_then(moved),
            (Mnemonic::Sub, Register::RSP) => constant.map(i64::wrapping_neg).and_then(moved),
            (Mnemonic::Lea, Register::RSP) => match instruction.memory_base() {
                Register::RBP => Some(self.rbp.plus(displacement)),
                Register::RSP => moved(displacement),
                _ => None,
            },
            (_, Register::RSP) if instruction.code() != Code::Cmp_rm64_r64 => None,
            _ => moved(instruction.stack_pointer_increment().into()),
        };
        self
    }

    fn pop_rbp(&mut self, from: Option<Place>) {
        if self.pushed_rbp.take() != from {
            self.saved_rbp = from;
        }
    }

    /// The caller of `frame`, if this is a way in which that can return.
    pub fn caller(self, frame: Frame, read: ReadWord) -> Option<Frame> {
        let slot = self.rsp?.address(frame);
        let rsp = slot.checked_add(8).filter(|rsp| rsp.is_multiple_of(ALIGNMENT))?;
        let rbp = self.saved_rbp.and_then(|place| read(place.address(frame)));
        Some(Frame::of_call(read(slot)?, rsp, rbp.unwrap_or(frame.rbp)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where the return address is and what `rbp` becomes, if each word of the stack holds its address.
    fn unwound(code: &[u8], rsp: u64) -> Option<(u64, u64)> {
        let read = |at: u64, bytes: &mut [u8]| {
            let rest = code.get(at as usize..).unwrap_or_default();
            bytes.iter_mut().zip(rest).map(|(byte, code)| *byte = *code).count()
        };
        let frame = Frame::of_call(0, rsp, 0x200);
        let caller = Epilogue::all(0, read).into_iter().find_map(|it| it.caller(frame, &Some))?;
        Some((caller.pc + 1, caller.rbp))
    }

    #[test]
    fn the_return_address_is_found_from_anywhere_in_a_function() {
        // push rbp; sub rsp, 16; call; add rsp, 16; pop rbp; ret
        let plain = b"\x55\x48\x83\xec\x10\xe8\0\0\0\0\x48\x83\xc4\x10\x5d\xc3";
        assert_eq!(unwound(plain, 0x108), Some((0x108, 0x200)));
        assert_eq!(unwound(&plain[10..], 0xf0), Some((0x108, 0x100)));
        // push rbp; mov rbp, rsp; sub rsp, rax; leave; ret
        let framed = b"\x55\x48\x89\xe5\x48\x29\xc4\xc9\xc3";
        assert_eq!(unwound(framed, 0x108), Some((0x108, 0x200)));
        assert_eq!(unwound(&framed[4..], 0x100), Some((0x208, 0x200)));
        // jz far; call abort; the next function's ret; far: nop; nop; pop rbx; ret
        let aborts = b"\x74\x06\xe8\0\0\0\0\xc3\x90\x90\x5b\xc3";
        assert_eq!(unwound(aborts, 0x100), Some((0x108, 0x200)));
        assert_eq!(unwound(b"\xeb\xfe", 0x108), None);
    }
}
