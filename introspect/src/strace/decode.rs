//! Decoding one argument, with the memory that it points to.
//!
//! The structs are part of the x86-64 system call interface, so their layouts never change.

use std::net::{SocketAddrV4, SocketAddrV6};

use relog_cpu::VirtAddr;

use super::constants::{FAMILY, FILE_TYPE, POLL};
use super::signatures::Kind;
use super::{ReadMemory, Value};
use crate::abi::IOVEC_SIZE;
use crate::image::bytes::{u16_at, u32_at, u64_at};
use crate::{ExitStatus, signal_name};

const PATH_MAX: usize = 4096;
/// Most paths end within this many bytes, which are read first.
const SHORT_STRING: usize = 128;
/// Longer arrays end in `...`.
const MAX_ITEMS: u64 = 32;

pub struct Decoder<'a> {
    pub memory: ReadMemory<'a>,
    /// How many bytes of a buffer to show.
    pub buffer_limit: usize,
    /// Whether the unknown bytes of a buffer are shown as asterisks, rather than end it.
    pub masks: bool,
}

impl Decoder<'_> {
    /// Decodes `word`. `next` is the argument after it, and `bytes` is how much the call transferred,
    /// if that is known.
    pub fn argument(&self, kind: Kind, word: u64, next: u64, bytes: Option<u64>) -> Value {
        let pointee = match kind {
            Kind::Folder if word as i32 == libc::AT_FDCWD => return Value::symbol("AT_FDCWD"),
            Kind::Int | Kind::Folder => return int(word as u32),
            Kind::Long => return Value::Number(word as i64),
            Kind::Hex | Kind::Octal if word == 0 => return Value::symbol(0),
            Kind::Hex | Kind::Pointer | Kind::Out(_) => return Value::pointer(word),
            Kind::Octal => return Value::Symbol(format!("0{:o}", word as u32)),
            Kind::Signal => return Value::symbol(signal_name((word as u32).into())),
            Kind::Named(names) => return names.decode(word as u32),
            _ if word == 0 => return Value::pointer(0),
            Kind::Path => self.string(word),
            Kind::Paths => self.strings(word),
            Kind::Buffer => self.buffer(word, bytes.unwrap_or(next).min(next)),
            Kind::Vectors => self.vectors(word, next, bytes.unwrap_or(u64::MAX)),
            Kind::Polls => list(next, |i| self.poll(word.wrapping_add(8 * i))),
            Kind::Timespec => self.timespec(word),
            Kind::SocketAddress => self.socket_address(word),
            Kind::Pair => {
                list(2, |i| self.array(word.wrapping_add(4 * i)).map(u32::from_le_bytes).map(int))
            }
            Kind::WaitStatus => self.array(word).map(u32::from_le_bytes).map(wait_status),
            Kind::Stat => self.stat(word),
        };
        pointee.unwrap_or(Value::Unreadable(word))
    }

    fn array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        ((self.memory)(VirtAddr(address), &mut bytes) == N).then_some(bytes)
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_le_bytes)
    }

    /// The known bytes among the first `length`, unless there are none.
    fn prefix(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        let known = (self.memory)(VirtAddr(address), &mut bytes);
        bytes.truncate(known);
        (known > 0 || length == 0).then_some(bytes)
    }

    /// The first `length` bytes, with an asterisk for each that is unknown.
    fn masked(&self, address: u64, length: usize) -> Vec<u8> {
        let (mut bytes, mut done) = (vec![b'*'; length], 0);
        while done < length {
            done += (self.memory)(VirtAddr(address) + done as u64, &mut bytes[done..]) + 1;
        }
        bytes
    }

    fn buffer(&self, address: u64, length: u64) -> Option<Value> {
        let shown = length.min(self.buffer_limit as u64) as usize;
        let bytes =
            if self.masks { self.masked(address, shown) } else { self.prefix(address, shown)? };
        Some(Value::Bytes { cut: (bytes.len() as u64) < length, bytes })
    }

    fn string(&self, address: u64) -> Option<Value> {
        let short = self.prefix(address, SHORT_STRING)?;
        let goes_on = short.len() == SHORT_STRING && !short.contains(&0);
        let mut bytes = if goes_on { self.prefix(address, PATH_MAX)? } else { short };
        let end = memchr::memchr(0, &bytes);
        bytes.truncate(end.unwrap_or(PATH_MAX));
        Some(Value::Bytes { bytes, cut: end.is_none() })
    }

    fn strings(&self, address: u64) -> Option<Value> {
        let pointer = |i: u64| self.word(address.wrapping_add(8 * i));
        let count = (0..=MAX_ITEMS).take_while(|&i| pointer(i) != Some(0)).count();
        list(count as u64, |i| {
            pointer(i).map(|at| self.string(at).unwrap_or(Value::Unreadable(at)))
        })
    }

    fn vectors(&self, address: u64, count: u64, mut bytes: u64) -> Option<Value> {
        list(count as u32 as u64, |i| {
            let vector = self.array::<16>(address.wrapping_add(IOVEC_SIZE * i))?;
            let (base, length) = (u64_at(&vector, 0)?, u64_at(&vector, 8)?.min(bytes));
            bytes -= length;
            Some(self.buffer(base, length).unwrap_or(Value::Unreadable(base)))
        })
    }

    fn poll(&self, address: u64) -> Option<Value> {
        let poll = self.array::<6>(address)?;
        let events = POLL.decode(u16_at(&poll, 4)?.into());
        Some(Value::Struct(vec![("fd", int(u32_at(&poll, 0)?)), ("events", events)]))
    }

    fn timespec(&self, address: u64) -> Option<Value> {
        let number = |offset| Some(Value::Number(self.word(address.wrapping_add(offset))? as i64));
        Some(Value::Struct(vec![("tv_sec", number(0)?), ("tv_nsec", number(8)?)]))
    }

    fn stat(&self, address: u64) -> Option<Value> {
        let mode = self.array(address.wrapping_add(24)).map(u32::from_le_bytes)?;
        let mode = format!("{}|0{:o}", FILE_TYPE.decode(mode & libc::S_IFMT), mode & !libc::S_IFMT);
        let size = Value::Number(self.word(address.wrapping_add(48))? as i64);
        Some(Value::Struct(vec![("st_mode", Value::Symbol(mode)), ("st_size", size)]))
    }

    fn socket_address(&self, address: u64) -> Option<Value> {
        let at = |offset| address.wrapping_add(offset);
        let family = self.array(address).map(u16::from_le_bytes)?;
        let port = || self.array(at(2)).map(u16::from_be_bytes);
        let place = match family.into() {
            libc::AF_INET => Value::symbol(SocketAddrV4::new(self.array(at(4))?.into(), port()?)),
            libc::AF_INET6 => {
                Value::symbol(SocketAddrV6::new(self.array(at(8))?.into(), port()?, 0, 0))
            }
            libc::AF_UNIX => self.string(at(2))?,
            _ => Value::symbol("..."),
        };
        Some(Value::Struct(vec![("family", FAMILY.decode(family.into())), ("address", place)]))
    }
}

fn int(bits: u32) -> Value {
    Value::Number((bits as i32).into())
}

fn list(count: u64, item: impl FnMut(u64) -> Option<Value>) -> Option<Value> {
    let mut items = (0..count.min(MAX_ITEMS)).map(item).collect::<Option<Vec<_>>>()?;
    items.extend((count > MAX_ITEMS).then(|| Value::symbol("...")));
    Some(Value::List(items))
}

fn wait_status(status: u32) -> Value {
    let signal = |number: u8| Value::symbol(signal_name(number.into()));
    Value::Struct(vec![match ExitStatus::from_wait_status(status) {
        _ if libc::WIFCONTINUED(status as i32) => ("continued", signal(libc::SIGCONT as u8)),
        _ if libc::WIFSTOPPED(status as i32) => ("stopped", signal((status >> 8) as u8)),
        ExitStatus::Code(code) => ("exited", Value::Number(code.into())),
        ExitStatus::Killed(number) => ("killed", signal(number)),
    }])
}
