//! The file, and what its player has at either level: memory, processes and the time.

use std::fs::File;
use std::ops::Range;

use relog_cpu::{PhysAddr, RegisterSet, Registers, VirtAddr};
use relog_introspect::ProcessEvent;
use relog_recording::{Header, Summary};
use relog_replay::excerpt::{Check, OUTPUT_RANGES, Record, RegisterCheck, Start};
use relog_replay::registers::Delta;
use relog_replay::thread_table::ThreadTable;
use relog_replay::{Replay, Stream};

use super::Input;
use super::memory::{OutputMemory, Slots};
use crate::error::Result;
use crate::excerpt_writer::ExcerptWriter;

/// A check comes at the first stop after this many instructions or records.
const CHECK_INSTRUCTIONS: u64 = 1 << 27;
const CHECK_RECORDS: u64 = 1 << 13;

pub(super) struct Output {
    /// It holds the file, as it writes in the middle of an access.
    pub memory: OutputMemory,
    /// The processes and threads that the player knows.
    pub threads: ThreadTable,
    /// Memory of the returning thread that is to be stored at the present stop.
    pub shown: Vec<(VirtAddr, usize)>,
    ram_size: u64,
    intervals: Vec<Range<u64>>,
    count_at_check: u64,
    records_at_check: u64,
}

impl Output {
    pub fn new(replay: &Replay, file: File, header: &Header, is_prompt: bool) -> Result<Self> {
        let (slots, ram_size) = Slots::new(replay.level(), replay.cpu().ram().size(), header.level);
        Ok(Self {
            memory: OutputMemory::new(ExcerptWriter::new(file, header, is_prompt)?, slots),
            threads: ThreadTable::default(),
            shown: Vec::new(),
            ram_size,
            intervals: Vec::new(),
            count_at_check: 0,
            records_at_check: 0,
        })
    }

    /// Writes what the player starts from.
    pub fn start(&mut self, replay: &Replay) {
        let (profile, time) = (replay.cpu().profile(), replay.time());
        self.memory.out.start(Start { profile, ram_size: self.ram_size, time });
    }

    pub fn push(&mut self, record: &Record) {
        self.memory.out.push(record);
    }

    /// The player's count at the next record.
    pub fn count(&self) -> u64 {
        self.memory.out.now.count
    }

    /// Has the player run instructions before the next record.
    pub fn add_instructions(&mut self, instructions: u64) {
        self.memory.out.now.count += instructions;
    }

    /// The player's time at the next record.
    pub fn time(&self) -> u64 {
        self.memory.out.now.time
    }

    pub fn set_time(&mut self, time: u64) {
        self.memory.out.now.time = time;
    }

    /// The time of the last record.
    pub fn written_time(&self) -> u64 {
        self.memory.out.written().time
    }

    /// Writes the time if it has moved, so that the instructions that follow run at the right one.
    pub fn write_time(&mut self) {
        if self.time() != self.written_time() {
            self.memory.out.catch_up();
        }
    }

    /// Begins a kept interval now, or goes on with the last if no time has passed since it ended.
    pub fn begin_interval(&mut self) {
        let time = self.time();
        if self.intervals.last().is_none_or(|last| last.end < time) {
            self.intervals.push(time..time);
        }
    }

    pub fn interval_start(&self) -> u64 {
        self.intervals.last().map_or(0, |interval| interval.start)
    }

    pub fn end_interval(&mut self, time: u64) {
        self.set_time(time);
        self.memory.out.catch_up();
        let end = self.time();
        if let Some(interval) = self.intervals.last_mut() {
            interval.end = end;
        }
    }

    /// Stores an event of the input.
    pub fn write_event(&mut self, input: Input, mut event: ProcessEvent) {
        input.filter.scrub_event(&mut event);
        self.write_own_event(event);
    }

    /// Stores an event that holds no text of the guest's.
    pub fn write_own_event(&mut self, event: ProcessEvent) {
        self.threads.apply(self.time(), &event);
        self.push(&Record::Process(event));
    }

    /// Stores the registers of the known threads that are not running, for a debugger.
    pub fn write_sleeping_threads(&mut self, replay: &Replay) {
        let running = replay.running().map(|running| running.thread);
        let processes = self.threads.table().processes().iter();
        let threads: Vec<_> = processes.flat_map(|process| &process.threads).copied().collect();
        for thread in threads.into_iter().filter(|&thread| Some(thread) != running) {
            if let Some(parked) = replay.parked(thread) {
                let (reset, sure) = (Registers::default(), RegisterSet::EMPTY);
                let delta = Delta::new(&reset, sure, &parked.registers, parked.hidden);
                self.push(&Record::Parked(thread, delta));
                self.threads.park(thread, parked.clone());
            }
        }
    }

    /// Has the player print what it holds at some of the input's addresses.
    pub fn print(&mut self, stream: Stream, ranges: &[(PhysAddr, u16)]) {
        for ranges in ranges.chunks(OUTPUT_RANGES) {
            let in_output = |&(at, length): &(PhysAddr, u16)| {
                Some((self.memory.get(at.frame())?.slot.address() + at.offset() as u64, length))
            };
            let ranges = ranges.iter().filter_map(in_output).collect();
            self.push(&Record::Output { stream, ranges });
        }
    }

    pub fn is_check_due(&self) -> bool {
        self.count() - self.count_at_check >= CHECK_INSTRUCTIONS
            || self.memory.out.records() - self.records_at_check >= CHECK_RECORDS
    }

    /// Stores the fingerprint that the player's memory must have here, and that of its registers.
    pub fn write_check(&mut self, input: Input, registers: Option<RegisterCheck>) {
        let memory = self.memory.fingerprint(input.memory());
        self.push(&Record::Check(Box::new(Check { memory, registers })));
        self.count_at_check = self.count();
        self.records_at_check = self.memory.out.records();
    }

    /// Fails if anything could not be written.
    pub fn status(&mut self) -> Result<()> {
        self.memory.out.status()
    }

    pub fn finish(self) -> Result<()> {
        self.memory.out.finish(&Summary { intervals: self.intervals, ..Summary::default() })
    }
}
