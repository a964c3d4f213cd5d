//! Puts together what arrives or leaves in pieces, which may never lie side by side in memory.

use std::ops::Range;

use relog_cpu::{Cpu, PhysAddr, Source, Target, VirtAddr, gpr};
use rustc_hash::FxHashMap;

use super::{Matcher, Place, Sighting, Spot};
use crate::Injected;
use crate::taint::{Cell, Span};

/// The most streams, and the most system calls in progress, that are remembered.
const MOST_OPEN: usize = 4096;
/// The most bytes of a stream that are kept for the next piece to complete.
const LONGEST_TAIL: usize = 256;
const MOST_VECTORS: u64 = 1024;
const SERIAL_DATA: Target = Target::Port { port: 0x3f8, size: 1 };

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Descriptor {
        page_tables: PhysAddr,
        descriptor: u32,
        writes: bool,
    },
    /// The addresses and ports, as the headers have them.
    Connection([u8; 36]),
    Serial,
}

/// The end of a stream so far. A byte has no spot if it was known to be secret.
#[derive(Default)]
struct Tail {
    bytes: Vec<u8>,
    spots: Vec<Option<Spot>>,
    /// For a connection, the sequence number of the next byte.
    sequence: Option<u32>,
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

/// What a search of streams works with.
pub(super) struct Context<'a> {
    pub cpu: &'a Cpu,
    pub matcher: &'a mut Matcher,
    pub is_known: &'a dyn Fn(Cell) -> bool,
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
    pub(super) fn system_call(&mut self, cpu: &Cpu) {
        let (registers, page_tables) = (cpu.registers(), cpu.system().page_tables());
        let (buffers, writes) = match registers.gpr[gpr::RAX] {
            // read, pread64, recvfrom; write, pwrite64, sendto
            0 | 17 | 45 => (Buffers::Single, false),
            1 | 18 | 44 => (Buffers::Single, true),
            // readv, preadv, preadv2; writev, pwritev, pwritev2
            19 | 295 | 327 => (Buffers::Vector, false),
            20 | 296 | 328 => (Buffers::Vector, true),
            // recvmsg, sendmsg
            47 => (Buffers::Message, false),
            46 => (Buffers::Message, true),
            _ => return,
        };
        if self.calls.len() >= MOST_OPEN {
            self.calls.clear();
        }
        let key =
            Key::Descriptor { page_tables, descriptor: registers.gpr[gpr::RDI] as u32, writes };
        let (address, returns_to) =
            (VirtAddr(registers.gpr[gpr::RSI]), registers.rip.wrapping_add(2));
        let call = Call { key, buffers, address, returns_to };
        self.calls.insert((page_tables, registers.gpr[gpr::RSP]), call);
    }

    pub(super) fn returned(&mut self, context: &mut Context) {
        let cpu = context.cpu;
        let registers = cpu.registers();
        let call = self.calls.remove(&(cpu.system().page_tables(), registers.gpr[gpr::RSP]));
        let Some(call) = call.filter(|call| call.returns_to == registers.rip) else { return };
        let Ok(mut left) = u32::try_from(registers.gpr[gpr::RAX]).map(u64::from) else { return };
        let word = |at: VirtAddr| {
            let mut bytes = [0; 8];
            cpu.read_virtual(at, &mut bytes).map(|()| u64::from_le_bytes(bytes))
        };
        let vectors = match call.buffers {
            Buffers::Single => None,
            Buffers::Vector => Some(call.address),
            Buffers::Message => Some(VirtAddr(word(call.address + 16).unwrap_or(0))),
        };
        for index in 0..MOST_VECTORS {
            let buffer = match vectors {
                Some(at) => word(at + 16 * index).map(VirtAddr).zip(word(at + (16 * index + 8))),
                None => Some((call.address, left)),
            };
            let Some((start, length)) = buffer.filter(|_| left > 0) else { return };
            let length = length.min(left);
            left -= length;
            self.add(call.key, length as usize, context, |part| {
                Span::memory(cpu, start + part.start as u64, part.len()).cells().collect()
            });
        }
    }

    pub(super) fn supplied(&mut self, source: Source, context: &mut Context) {
        if source == Source::Device(SERIAL_DATA) {
            self.add(Key::Serial, 1, context, |_| vec![Span::gpr(gpr::RAX).cell(0)]);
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
            let mut headers = [0; 160];
            let headers = &mut headers[..length.min(160)];
            let read = context.cpu.ram().read(start, headers);
            let Some(segment) = read.and_then(|()| Segment::parse(headers)) else { continue };
            let key = Key::Connection(segment.connection);
            let expected = self.tails.get(&key).and_then(|tail| tail.sequence);
            let repeated = expected.map_or(0, |next| next.wrapping_sub(segment.sequence) as i32);
            let first = segment.payload.start + repeated.max(0) as usize;
            let end = segment.payload.end.min(length);
            if first < end {
                self.add(key, end - first, context, |part| {
                    part.map(|index| Cell::memory(start + (first + index) as u64)).collect()
                });
                let next = segment.sequence.wrapping_add(segment.payload.len() as u32);
                self.tails.entry(key).or_default().sequence = Some(next);
            }
        }
    }

    /// Adds a piece of `length` bytes. Only its ends matter: the search of memory sees the rest.
    fn add(
        &mut self,
        key: Key,
        length: usize,
        context: &mut Context,
        cells: impl Fn(Range<usize>) -> Vec<Cell>,
    ) {
        if self.tails.len() >= MOST_OPEN && !self.tails.contains_key(&key) {
            self.tails.clear();
        }
        let tail = self.tails.entry(key).or_default();
        let keep = context.matcher.reach().min(LONGEST_TAIL);
        let seam = tail.bytes.len();
        tail.extend(cells(0..length.min(keep)), context);
        for hit in context.matcher.find(&tail.bytes, seam..seam) {
            let spots: Vec<_> = tail.spots[hit.range].iter().flatten().copied().collect();
            let place = match key {
                Key::Descriptor { descriptor, .. } => Place::Descriptor(descriptor),
                Key::Connection(_) => Place::Connection,
                Key::Serial => Place::Serial,
            };
            context.sightings.push(Sighting { secret: hit.secret, place, spots });
        }
        tail.extend(cells(length.saturating_sub(keep).max(keep).min(length)..length), context);
        let excess = tail.bytes.len().saturating_sub(keep);
        tail.bytes.drain(..excess);
        tail.spots.drain(..excess);
    }
}

impl Tail {
    fn extend(&mut self, cells: Vec<Cell>, context: &Context) {
        let count = context.cpu.count();
        for cell in cells {
            self.bytes.push(cell.value(context.cpu));
            self.spots.push((!(context.is_known)(cell)).then_some(Spot { cell, count }));
        }
    }
}

/// A TCP segment in a buffer of the network device.
struct Segment {
    connection: [u8; 36],
    sequence: u32,
    payload: Range<usize>,
}

impl Segment {
    fn parse(buffer: &[u8]) -> Option<Self> {
        /// The device's header and the Ethernet header.
        const IP: usize = 12 + 14;
        const TCP: u8 = 6;
        let number =
            |at: usize| Some(usize::from(u16::from_be_bytes(*buffer.get(at..)?.first_chunk()?)));
        let ip = buffer.get(IP..IP + 40)?;
        let (addresses, tcp, end) = match number(IP - 2)? {
            0x0800 if ip[9] == TCP => {
                (&ip[12..20], IP + usize::from(ip[0] & 15) * 4, IP + number(IP + 2)?)
            }
            0x86dd if ip[6] == TCP => (&ip[8..40], IP + 40, IP + 40 + number(IP + 4)?),
            _ => return None,
        };
        let header = buffer.get(tcp..tcp + 20)?;
        let mut connection = [0; 36];
        connection[..4].copy_from_slice(&header[..4]);
        connection[4..][..addresses.len()].copy_from_slice(addresses);
        let sequence = u32::from_be_bytes(*header[4..].first_chunk()?);
        Some(Self { connection, sequence, payload: tcp + usize::from(header[12] >> 4) * 4..end })
    }
}
