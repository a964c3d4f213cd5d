//! Finds secrets while a recording replays: in memory, registers, streams and the guest's marks.

mod disguises;
mod escapes;
mod marks;
mod matcher;
mod memory;
mod overruns;
mod segment;
mod skeleton;
mod streams;
mod tail;
#[cfg(test)]
mod tests;

use std::fmt;

use relog_cpu::{Access, Frame, Ram, RegisterSet, Tiering, Trap, Verdict};
use relog_replay::{Replay, Stop};

use super::Limit;
use marks::Marks;
pub(crate) use marks::next_mark;
pub use matcher::Presence;
pub(crate) use matcher::{FRAGMENT, Hit, Matcher, is_distinctive};
pub(crate) use memory::Haunts;
use memory::{MemorySearch, Runner};
use relog_taint_engine::register_bytes;
use relog_taint_engine::{Cell, CellSpan, Label, layout};
use streams::{Context, Streams, Transfer};

/// The most instructions between two searches of memory.
pub(crate) const SEARCH_INTERVAL: u64 = 100_000;

/// Where a secret was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SecretLocation {
    /// In the bytes of the file.
    File,
    /// In memory, from this byte on.
    Memory(Cell),
    /// In a register.
    Register(Cell),
    /// In several pieces that a program read from this descriptor, or wrote to it.
    Descriptor(u32),
    /// In several segments of a TCP connection.
    Connection,
    /// In the input of the serial port.
    Serial,
    /// Under a mark of the guest's, from this byte on.
    Mark(Cell),
}

impl fmt::Display for SecretLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File => f.write_str("the stored bytes"),
            Self::Memory(cell) => write!(f, "memory at {cell}"),
            Self::Register(cell) => write!(f, "register {cell}"),
            Self::Descriptor(descriptor) => write!(f, "the data of descriptor {descriptor}"),
            Self::Connection => f.write_str("a TCP connection"),
            Self::Serial => f.write_str("the serial port's input"),
            Self::Mark(cell) => write!(f, "marked memory at {cell}"),
        }
    }
}

/// What a search looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Places {
    /// Everything.
    All,
    /// Memory, registers and marks, which need nothing from before a checkpoint.
    Memory,
    /// Connections, the serial port and what programs read and write.
    Streams,
}

/// A byte of the machine at an instant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spot {
    pub cell: Cell,
    pub count: u64,
}

/// A secret, or part of one, where the caller did not know it to be.
pub(crate) struct Sighting {
    pub secret: usize,
    pub place: SecretLocation,
    pub spots: Vec<Spot>,
}

/// Finds secrets while a recording replays.
///
/// Pass it the accesses, run no further than [`Self::limit`] with [`Self::guard`] set, and call
/// [`Self::search`] at every stop.
pub(crate) struct Finder<'a> {
    pub matcher: &'a mut Matcher,
    /// For the caller to take.
    pub sightings: Vec<Sighting>,
    /// Bytes that the guest has declared harmless, for the caller to take.
    pub released: Vec<CellSpan>,
    /// What the system call that returned last has moved, for the caller to take.
    pub transfer: Option<Transfer>,
    places: Places,
    memory: MemorySearch,
    streams: Streams,
    marks: Marks,
    /// The secret that stands for the guest's marks.
    marked: Option<usize>,
    /// The vector and x87 registers at the last search, what the matcher knew then, and their hits.
    vectors: (Vec<u8>, usize, Vec<Hit>),
    /// Whether the processor was stopped for a search.
    asked: bool,
    limit: u64,
    /// Who was to run from the last stop.
    runner: Runner,
}

impl<'a> Finder<'a> {
    /// Searches the replay's first state.
    pub(crate) fn new(
        replay: &mut Replay,
        matcher: &'a mut Matcher,
        marked: Option<usize>,
        every_write: bool,
        places: Places,
    ) -> Self {
        let mut finder = Self {
            matcher,
            sightings: Vec::new(),
            released: Vec::new(),
            transfer: None,
            places,
            memory: MemorySearch::default(),
            streams: Streams::default(),
            marks: Marks::default(),
            marked,
            vectors: Default::default(),
            asked: false,
            limit: 0,
            runner: next_runner(replay),
        };
        finder.memory.every_write = every_write;
        if places != Places::Streams {
            replay.cpu_mut().set_tiering(Tiering::WhenHotWithoutApertures);
        }
        let knew = finder.matcher.knowledge();
        finder.search_machine(replay, &|_| false, true);
        if finder.matcher.knowledge() != knew {
            finder.sightings.clear();
            finder.search_machine(replay, &|_| false, true);
        }
        finder
    }

    /// Watches no other frames than those of an earlier search for the same secrets in the same replay.
    pub(crate) fn keep_to(&mut self, haunts: Option<Haunts>) {
        self.memory.only = haunts;
    }

    /// Watches the kernel's own pages only where they hold taint or a device writes. They are most of
    /// what changes in a server.
    pub(crate) fn ignore_kernel(&mut self) {
        self.memory.ignores_kernel = true;
    }

    /// The frames in which a secret has been.
    pub(crate) fn into_haunts(self) -> Haunts {
        self.memory.only.unwrap_or(self.memory.haunts)
    }

    /// Fails if there has been more to remember than there is room for.
    pub(crate) fn check_limits(&self) -> Result<(), Limit> {
        self.marks.check_limit()?;
        if self.matcher.is_full() { Err(Limit::Data) } else { self.streams.check_limit() }
    }

    /// The count of the next search.
    pub(crate) fn limit(&self) -> u64 {
        self.limit
    }

    /// The registers before whose use the processor must stop, for [`Self::mark`].
    pub(crate) fn guard(&self) -> RegisterSet {
        if self.marked.is_some() { RegisterSet::MARK } else { RegisterSet::EMPTY }
    }

    /// Notes an access to a frame, which may be `tainted`.
    pub(crate) fn access(&mut self, ram: &Ram, access: &Access, tainted: bool) -> Verdict {
        if self.places == Places::Streams {
            return Verdict::Cache;
        }
        let marked = self.marks.access(access);
        let verdict = self.memory.access(ram, access, tainted, self.matcher);
        self.asked |= marked || verdict == Verdict::Stop;
        if marked { Verdict::Stop } else { verdict }
    }

    /// Notes that a frame has gained taint since it was written.
    pub(crate) fn note_tainted(&mut self, frame: Frame) {
        self.memory.widen(frame);
    }

    /// Call before stepping an instruction. Returns whether it is a mark that counts.
    pub(crate) fn mark(&mut self, replay: &Replay) -> bool {
        let taints = self.marked.and_then(|_| next_mark(replay.cpu()));
        taints.map(|taints| self.marks.read(replay.cpu(), taints)).is_some()
    }

    /// Searches whatever the stop calls for. Bytes whose `label` spreads are left out of sightings.
    pub(crate) fn search(
        &mut self,
        replay: &mut Replay,
        stop: &Stop,
        label: &dyn Fn(Cell) -> Label,
    ) {
        let is_known = &|cell| label(cell).spreads();
        self.memory.note_run(std::mem::replace(&mut self.runner, next_runner(replay)));
        let boundary = matches!(
            stop,
            Stop::Entering(_) | Stop::Returned | Stop::Gap(_) | Stop::Stitched | Stop::End
        );
        if boundary || self.asked || replay.count() >= self.limit || !replay.injected().is_empty() {
            self.search_machine(replay, is_known, false);
        }
        self.take_marks(replay, is_known);
        if self.places != Places::Memory {
            self.search_streams(replay, stop, label);
        }
        self.sightings.retain(|sighting| !sighting.spots.is_empty());
    }

    fn search_streams(&mut self, replay: &Replay, stop: &Stop, label: &dyn Fn(Cell) -> Label) {
        let (cpu, sightings) = (replay.cpu(), &mut self.sightings);
        let context = &mut Context { cpu, matcher: self.matcher, label, sightings };
        self.streams.injected(replay.injected(), context);
        match *stop {
            Stop::Entering(Trap::Syscall) => self.streams.system_call(cpu),
            Stop::Returned => self.transfer = self.streams.returned(context),
            Stop::Supplied(source, _) => self.streams.supplied(source, context),
            _ => {}
        }
    }

    fn search_machine(&mut self, replay: &mut Replay, is_known: &dyn Fn(Cell) -> bool, all: bool) {
        let count = replay.count();
        (self.asked, self.limit) = (false, count.saturating_add(SEARCH_INTERVAL));
        if self.places == Places::Streams {
            return;
        }
        let found = &mut |secret, cells: &mut dyn Iterator<Item = Cell>| {
            let unknown = cells.filter(|&cell| !is_known(cell));
            let spots: Vec<_> = unknown.map(|cell| Spot { cell, count }).collect();
            if let Some(&Spot { cell, .. }) = spots.first() {
                let place = if cell.address().is_some() {
                    SecretLocation::Memory
                } else {
                    SecretLocation::Register
                };
                self.sightings.push(Sighting { secret, place: place(cell), spots });
            }
        };
        if all {
            self.memory.search_all(replay.cpu(), self.matcher, found);
        } else {
            self.memory.search_changes(replay.cpu_mut(), self.matcher, found);
        }
        let registers = register_bytes(replay.cpu().registers());
        let (general, vectors) = (0..layout::YMM, layout::YMM..registers.len());
        let (seen, knew, hits) = &mut self.vectors;
        if seen[..] != registers[vectors.clone()] || *knew != self.matcher.knowledge() {
            *hits = self.matcher.find(&registers, vectors.clone());
            (*seen, *knew) = (registers[vectors].to_vec(), self.matcher.knowledge());
        }
        for hit in self.matcher.find(&registers, general).iter().chain(&*hits) {
            found(hit.secret, &mut hit.bytes().map(Cell::register));
        }
    }

    fn take_marks(&mut self, replay: &Replay, is_known: &dyn Fn(Cell) -> bool) {
        let Some(secret) = self.marked else { return };
        for mark in self.marks.due.drain(..) {
            let bytes: Vec<_> = mark.span.cells().map(|cell| cell.value(replay.cpu())).collect();
            if mark.taints {
                self.matcher.learn(secret, &bytes);
                let unknown = mark.span.cells().filter(|&cell| !is_known(cell));
                let spots = unknown.map(|cell| Spot { cell, count: replay.count() }).collect();
                self.sightings.push(Sighting {
                    secret,
                    place: SecretLocation::Mark(mark.span.cell(0)),
                    spots,
                });
            } else {
                self.matcher.release(secret, &bytes);
                self.released.push(mark.span);
            }
        }
    }
}

/// Who runs from this stop to the next, since each change of mode is a stop.
fn next_runner(replay: &Replay) -> Runner {
    let system = replay.cpu().system();
    match replay.entering() {
        // An instruction such as `sgdt` reaches the program's memory while its trap is delivered.
        Some(Trap::Descriptor) => Runner::Several,
        None if system.is_user() => Runner::User(system.page_tables()),
        _ => Runner::Kernel,
    }
}
