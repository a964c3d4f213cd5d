//! Puts together what arrives or leaves in pieces, which may never lie side by side in memory.

use std::ops::Range;

use relog_cpu::{Cpu, PhysAddr, Source, Target, VirtAddr, gpr};
use relog_devices::layout::SERIAL_PORT;
use relog_introspect::abi::{self, IOV_MAX, IOVEC_SIZE, SYSCALL_LENGTH, Sysno};
use relog_replay::Injected;
use relog_taint_engine::{Cell, CellSpan, Grade, Label};
use rustc_hash::FxHashMap;

use super::segment::{Connection, Segment};
use super::tail::Tail;
use super::{Matcher, SecretLocation, Sighting};
use crate::redact::Limit;

/// The most streams and system calls in progress that are remembered.
const MOST_OPEN: usize = 1 << 18;
/// Where a `struct msghdr` has the address of its buffers.
const MSG_IOV: u64 = 16;
const SERIAL_DATA: Target = Target::Port { port: SERIAL_PORT, size: 1 };

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Descriptor { page_tables: PhysAddr, descriptor: u32, writes: bool },
    Connection(Connection),
    Serial,
}

/// How a system call names its buffers.
#[derive(Clone, Copy)]
enum Buffers {
    Single,
    Vector,
    Message,
}

/// A system call that moves data, and has not returned yet.
struct Call {
    key: Key,
    buffers: Buffers,
    address: VirtAddr,
    returns_to: u64,
}

/// What a system call has just read or written: the buffers as far as they were used, and the list
/// of them if there is one.
pub(crate) type Transfer = Vec<(VirtAddr, usize)>;

/// What a search of streams works with.
pub(super) struct Context<'a> {
    pub cpu: &'a Cpu,
    pub matcher: &'a mut Matcher,
    pub label: &'a dyn Fn(Cell) -> Label,
    pub sightings: &'a mut Vec<Sighting>,
}

/// Finds secrets in TCP connections, on the serial port, and in what programs read and write.
#[derive(Default)]
pub(super) struct Streams {
    tails: FxHashMap<Key, Tail>,
    /// By address space and stack pointer, which tell threads apart.
    calls: FxHashMap<(PhysAddr, u64), Call>,
}

impl Streams {
    pub(super) fn check_limit(&self) -> Result<(), Limit> {
        if self.tails.len() + self.calls.len() > MOST_OPEN { Err(Limit::Streams) } else { Ok(()) }
    }

    pub(super) fn system_call(&mut self, cpu: &Cpu) {
        let (registers, page_tables) = (cpu.registers(), cpu.system().page_tables());
        let Some(number) = abi::system_call(registers) else { return };
        let (buffers, writes) = match number {
            Sysno::read | Sysno::pread64 | Sysno::recvfrom => (Buffers::Single, false),
            Sysno::write | Sysno::pwrite64 | Sysno::sendto => (Buffers::Single, true),
            Sysno::readv | Sysno::preadv | Sysno::preadv2 => (Buffers::Vector, false),
            Sysno::writev | Sysno::pwritev | Sysno::pwritev2 => (Buffers::Vector, true),
            Sysno::recvmsg => (Buffers::Message, false),
            Sysno::sendmsg => (Buffers::Message, true),
            _ => return,
        };
        let [descriptor, address, ..] = abi::arguments(registers);
        let key = Key::Descriptor { page_tables, descriptor: descriptor as u32, writes };
        let returns_to = registers.rip.wrapping_add(SYSCALL_LENGTH);
        let call = Call { key, buffers, address: VirtAddr(address), returns_to };
        self.calls.insert((page_tables, registers.gpr[gpr::RSP]), call);
    }

    pub(super) fn returned(&mut self, context: &mut Context) -> Option<Transfer> {
        let cpu = context.cpu;
        let registers = cpu.registers();
        let call = self.calls.remove(&(cpu.system().page_tables(), registers.gpr[gpr::RSP]));
        let call = call.filter(|call| call.returns_to == registers.rip)?;
        let mut left = u64::from(u32::try_from(registers.gpr[gpr::RAX]).ok()?);
        let mut ranges = Vec::new();
        let word = |at: VirtAddr| {
            let mut bytes = [0; 8];
            cpu.read_virtual(at, &mut bytes).map(|()| u64::from_le_bytes(bytes))
        };
        let vectors = match call.buffers {
            Buffers::Single => None,
            Buffers::Vector => Some(call.address),
            Buffers::Message => Some(VirtAddr(word(call.address + MSG_IOV).unwrap_or(0))),
        };
        for index in 0..IOV_MAX {
            let buffer = match vectors.map(|first| first + IOVEC_SIZE * index) {
                Some(at) => word(at).map(VirtAddr).zip(word(at + 8)),
                None => Some((call.address, left)),
            };
            let Some((start, length)) = buffer.filter(|_| left > 0) else { break };
            let length = length.min(left);
            left -= length;
            let entry = vectors.map(|first| first + IOVEC_SIZE * index);
            let pointer = entry.map_or(CellSpan::gpr(gpr::RSI), |at| CellSpan::memory(cpu, at, 8));
            let own = pointer
                .cells()
                .map(context.label)
                .max_by_key(|label| label.grade())
                .unwrap_or_default();
            ranges.extend(entry.map(|at| (at, IOVEC_SIZE as usize)));
            // To store a buffer that a secret chose would show which one it is.
            if own.grade() < Some(Grade::Chosen) {
                ranges.push((start, length as usize));
            }
            // The kernel's copy of a chosen character has taint, although the program's table has none.
            let derived = |_| own.with_grade(Grade::Derived);
            let is_character = own.grade() == Some(Grade::Chosen) && length == 1;
            let label = if is_character { &derived } else { context.label };
            let context =
                &mut Context { cpu, matcher: context.matcher, label, sightings: context.sightings };
            self.add(call.key, length as usize, context, |part| {
                CellSpan::memory(cpu, start + part.start as u64, part.len()).cells()
            });
        }
        Some(ranges)
    }

    pub(super) fn supplied(&mut self, source: Source, context: &mut Context) {
        if source == Source::Device(SERIAL_DATA) {
            self.add(Key::Serial, 1, context, |part| {
                CellSpan::gpr(gpr::RAX).part(0, part.len()).cells()
            });
        }
    }

    /// Looks for TCP segments among what devices wrote.
    pub(super) fn injected(&mut self, injected: &[Injected], context: &mut Context) {
        let mut ranges: Vec<_> = injected.iter().map(|each| (each.phys, each.length)).collect();
        ranges.dedup_by(|next, kept| {
            let joins = kept.0 + kept.1 as u64 == next.0;
            kept.1 += if joins { next.1 } else { 0 };
            joins
        });
        for (start, length) in ranges {
            let mut headers = [0; Segment::LONGEST_HEADERS];
            let headers = &mut headers[..length.min(Segment::LONGEST_HEADERS)];
            let read = context.cpu.ram().read(start, headers);
            let Some(segment) = read.and_then(|()| Segment::parse(headers)) else { continue };
            let key = Key::Connection(segment.connection);
            let expected = self.tails.get(&key).and_then(|tail| tail.sequence);
            let repeated = expected.map_or(0, |next| next.wrapping_sub(segment.sequence) as i32);
            let first = segment.payload.start + repeated.max(0) as usize;
            let end = segment.payload.end.min(length);
            if first < end {
                self.add(key, end - first, context, |part| {
                    part.map(move |index| Cell::memory(start + (first + index) as u64))
                });
                let next = segment.sequence.wrapping_add(segment.payload.len() as u32);
                self.tails.entry(key).or_default().sequence = Some(next);
            }
        }
    }

    /// Adds a piece of `length` bytes. Only its ends matter: the search of memory sees the rest.
    fn add<Cells: Iterator<Item = Cell>>(
        &mut self,
        key: Key,
        length: usize,
        context: &mut Context,
        cells: impl Fn(Range<usize>) -> Cells,
    ) {
        let tail = self.tails.entry(key).or_default();
        let keep = context.matcher.reach();
        let seam = tail.bytes.len();
        tail.extend(cells(0..length.min(keep)), context);
        for hit in context.matcher.find(&tail.bytes, seam..seam) {
            let all = tail.spots();
            let spots = hit.bytes().filter_map(|index| all[index]).collect();
            let place = match key {
                Key::Descriptor { descriptor, .. } => SecretLocation::Descriptor(descriptor),
                Key::Connection(_) => SecretLocation::Connection,
                Key::Serial => SecretLocation::Serial,
            };
            context.sightings.push(Sighting { secret: hit.secret, place, spots });
        }
        tail.extend(cells(length.saturating_sub(keep).max(keep).min(length)..length), context);
        tail.keep_last(keep);
    }
}
