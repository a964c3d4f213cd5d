//! One system call, from its entry to its outcome.

use std::borrow::Cow;
use std::{fmt, iter};

use relog_cpu::{Registers, gpr};
use syscalls::Errno;

use super::decode::Decoder;
use super::signatures::{Kind, optional_mode, returns_address, signature};
use super::value::{Value, write_list};
use crate::abi::{self, CONTEXT_REGISTERS, SYSCALL_LENGTH, Sysno};

/// Results in this range are negated error numbers.
const ERRORS: std::ops::Range<i64> = -4095..0;

/// A decoded system call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// Its name, or `syscall_N`.
    pub name: Cow<'static, str>,
    /// Its arguments, with what the kernel filled in.
    pub arguments: Vec<Value>,
    /// How it ended.
    pub outcome: Outcome,
}

/// How a system call ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It succeeded with this result.
    Returned(Value),
    /// It failed.
    Failed {
        /// Such as `ENOENT`.
        name: Cow<'static, str>,
        /// Such as `No such file or directory`.
        description: &'static str,
    },
    /// A signal interrupted it, and the thread will make it again.
    Restarted,
    /// The thread, the kept interval or the recording ended first.
    Unfinished,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}(", self.name)?;
        write_list(f, &self.arguments)?;
        match &self.outcome {
            Outcome::Returned(value) => write!(f, ") = {value}"),
            Outcome::Failed { name, description } => write!(f, ") = -1 {name} ({description})"),
            Outcome::Restarted => write!(f, ") = ? (to be restarted)"),
            Outcome::Unfinished => write!(f, ") = ?"),
        }
    }
}

/// A call that has not returned.
#[derive(Clone, Debug)]
pub(super) struct Pending {
    pub call: Call,
    /// How many signal handlers have been stacked on the call's return.
    pub handlers: u8,
    number: Option<Sysno>,
    kinds: Vec<Kind>,
    /// The six arguments, and a zero as the one after the last.
    words: [u64; 7],
    rip: u64,
}

impl Pending {
    /// Decodes the call that the instruction at `registers.rip` makes.
    pub fn new(registers: &Registers, decoder: &Decoder) -> Self {
        let (number, raw) = (abi::system_call(registers), registers.gpr[gpr::RAX] as u32);
        let name =
            number.map_or_else(|| format!("syscall_{raw}").into(), |number| number.name().into());
        let mut words = [0; 7];
        words[..6].copy_from_slice(&abi::arguments(registers));

        let mut kinds = signature(number);
        let creates =
            |flags: i32| flags & libc::O_CREAT != 0 || flags & libc::O_TMPFILE == libc::O_TMPFILE;
        if optional_mode(number).is_some_and(|flags| !creates(words[flags] as i32)) {
            kinds.pop();
        }
        let pairs = kinds.iter().zip(words.windows(2));
        let arguments =
            pairs.map(|(&kind, pair)| decoder.argument(kind, pair[0], pair[1], None)).collect();
        let call = Call { name, arguments, outcome: Outcome::Unfinished };
        Self { call, handlers: 0, number, kinds, words, rip: registers.rip }
    }

    /// Completes the call, now that its thread is back in user mode.
    pub fn finish(mut self, registers: &Registers, decoder: &Decoder) -> Call {
        let Some((rip, rax)) = self.resumed_state(registers, decoder) else { return self.call };
        let returned = rip == self.rip.wrapping_add(SYSCALL_LENGTH)
            || self.number == Some(Sysno::rt_sigreturn);
        let succeeded = returned && !ERRORS.contains(&(rax as i64));
        self.call.outcome = match (returned, succeeded) {
            (_, true) if returns_address(self.number) => Outcome::Returned(Value::pointer(rax)),
            (_, true) => Outcome::Returned(Value::Number(rax as i64)),
            (true, false) => failure(-(rax as i32)),
            (false, false) if rip == self.rip => Outcome::Restarted,
            (false, false) => Outcome::Unfinished,
        };
        for (i, (&kind, value)) in self.kinds.iter().zip(&mut self.call.arguments).enumerate() {
            let (word, next) = (self.words[i], self.words[i + 1]);
            match kind {
                Kind::Out(&kind) if succeeded => {
                    *value = decoder.argument(kind, word, next, Some(rax))
                }
                // The kernel may have been the first to touch the page.
                _ if is_partial(value) => *value = decoder.argument(kind, word, next, None),
                _ => {}
            }
        }
        self.call
    }

    /// Every call from which a thread could have come back like this, under any signal handlers.
    pub fn candidates(registers: &Registers, decoder: &Decoder) -> Vec<Self> {
        let states = iter::successors(Some(registers.clone()), |it| before_handler(it, decoder));
        let mut candidates = Vec::new();
        for (handlers, mut entry) in (0..=u8::MAX).zip(states) {
            entry.rip = entry.rip.wrapping_sub(SYSCALL_LENGTH);
            for number in Sysno::iter() {
                entry.gpr[gpr::RAX] = number.id() as u64;
                candidates.push(Self { handlers, ..Self::new(&entry, decoder) });
            }
        }
        candidates
    }

    /// Where the thread goes on, and with what in rax, once its signal handlers have returned.
    fn resumed_state(&self, registers: &Registers, decoder: &Decoder) -> Option<(u64, u64)> {
        let (mut rip, mut rax, mut context) =
            (registers.rip, registers.gpr[gpr::RAX], registers.gpr[gpr::RDX]);
        for _ in 0..self.handlers {
            let saved = CONTEXT_REGISTERS.map(|offset| decoder.word(context.wrapping_add(offset)));
            [context, rax, rip] = [saved[0]?, saved[1]?, saved[2]?];
        }
        Some((rip, rax))
    }
}

/// The interrupted `rip` and arguments, if these registers could be those of a handler at its start.
fn before_handler(registers: &Registers, decoder: &Decoder) -> Option<Registers> {
    let context = registers.gpr[gpr::RDX];
    if registers.gpr[gpr::RSI] != context.wrapping_add(abi::CONTEXT_SIZE) {
        return None;
    }
    let saved = |offset| decoder.word(context.wrapping_add(offset));
    let mut before = Registers { rip: saved(CONTEXT_REGISTERS[2])?, ..Registers::default() };
    for (index, offset) in abi::ARGUMENTS.into_iter().zip(abi::CONTEXT_ARGUMENTS) {
        before.gpr[index] = saved(offset)?;
    }
    Some(before)
}

fn is_partial(value: &Value) -> bool {
    match value {
        Value::Unreadable(_) | Value::Bytes { cut: true, .. } => true,
        Value::List(items) => items.iter().any(is_partial),
        _ => false,
    }
}

fn failure(number: i32) -> Outcome {
    match Errno::new(number).name_and_description() {
        Some((name, description)) => Outcome::Failed { name: name.into(), description },
        None => Outcome::Failed { name: format!("E{number}").into(), description: "Unknown error" },
    }
}
