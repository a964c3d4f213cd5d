//! Writes an excerpt of the whole machine.
//!
//! While the output is keeping, the player runs every instruction, in the kernel and in user mode,
//! on the guest's own page tables and with each frame where the input has it. Only devices are
//! foreign. A stitch restates the processor.

use std::mem;

use relog_cpu::{Access, AccessKind, Accessor, Frame, Seat, Verdict};
use relog_introspect::ProcessEvent;
use relog_replay::excerpt::Record;
use relog_replay::thread_table::Parked;

use super::memory::{Extent, Hint, InputMemory, Need, OutputMemory};
use super::{Input, Options, Output};

pub(super) struct MachineWriter {
    /// What the player has in its registers during a gap. Before the first, it is fresh from reset.
    suspended: Option<Parked>,
    /// Whether all of RAM is still to be stored, for [`Options::whole_snapshot`].
    owes_whole_snapshot: bool,
}

impl MachineWriter {
    pub fn new(options: &Options) -> Self {
        Self { suspended: None, owes_whole_snapshot: options.whole_snapshot }
    }

    /// Fills a snapshot or a stitch that has just been opened. `events` restate the processes.
    pub fn begin_interval(&mut self, output: &mut Output, input: Input, events: Vec<ProcessEvent>) {
        let is_whole = mem::take(&mut self.owes_whole_snapshot);
        if is_whole {
            store_all(&mut output.memory, input.memory());
        }
        events.into_iter().for_each(|event| output.write_event(input, event));
    }

    pub fn suspend(&mut self, input: Input) {
        self.suspended = Some(input.registers_as_played());
    }

    /// Gives the player the input's processor, at the end of a gap.
    pub fn write_processor(&self, output: &mut Output, input: Input) {
        if input.replay.cpu().system().seat().count > 1 {
            // No instruction reads this, but whoever looks for the running task does.
            let need = Need::Read(0..size_of::<u64>());
            output.memory.provide(input.memory(), Seat::RUNNING.frame(), need, Hint::default());
        }
        output.push(&Record::Registers(input.registers_since(self.suspended.as_ref())));
        output.push(&Record::System(Box::new(input.replay.cpu().system().clone())));
    }

    /// Stores the top page table. The TLB's entries for the kernel outlast a change of that table, so
    /// code can run on a new one without any walk being seen.
    pub fn keep_top_table(&self, output: &mut Output, input: Input) {
        let (cpu, known) = (input.replay.cpu(), input.replay.known());
        let top = cpu.system().page_tables().frame();
        let is_usable =
            || cpu.ram().contains(top) && known.bytes(top).is_full() && !known.is_hidden(top);
        if output.memory.current(top) != Some(Extent::Whole) && is_usable() {
            output.memory.provide(input.memory(), top, Need::Page, Hint::default());
        }
    }

    /// Stores what devices have written to frames that the player has.
    pub fn write_device_changes(&self, output: &mut Output, input: Input) {
        for frame in output.memory.take_stale() {
            output.memory.sync(input.memory(), frame, None);
        }
    }

    /// Stores the bytes that the guest printed, and has the player print them from its memory.
    pub fn write_console(&self, output: &mut Output, input: Input, text: &relog_replay::Output) {
        let pieces = text.ranges.iter().flat_map(|&(at, length)| at.pieces(length));
        let ranges: Vec<_> = pieces.map(|(at, part)| (at, part.len() as u16)).collect();
        for &(at, length) in &ranges {
            let need = Need::Read(at.offset()..at.offset() + usize::from(length));
            output.memory.provide(input.memory(), at.frame(), need, Hint::default());
        }
        output.print(text.stream, &ranges);
    }

    /// Stores the memory that the stage wants shown, and the page table entries that lead to it.
    pub fn write_shown(&self, output: &mut Output, input: Input) {
        let cpu = input.replay.cpu();
        // Otherwise the player would learn only after the return what the call has stored there.
        if !output.shown.is_empty() {
            output.memory.report_stores();
        }
        for (at, part) in output.shown.drain(..).flat_map(|(at, length)| at.pieces(length)) {
            let Some(page) = cpu.translate(at).filter(|page| page.user) else { continue };
            let entries = cpu.ram().entries_for(cpu.system().page_tables(), at);
            let entries = entries.into_iter().map(|entry| (entry, size_of::<u64>()));
            for (phys, length) in entries.chain([(page.phys, part.len())]) {
                if cpu.ram().contains(phys.frame()) && !input.replay.known().is_hidden(phys.frame())
                {
                    let need = Need::Read(phys.offset()..phys.offset() + length);
                    output.memory.provide(input.memory(), phys.frame(), need, Hint::default());
                }
            }
        }
    }

    /// Takes note of an access while the output is keeping.
    #[inline]
    pub fn observe(
        &self,
        memory: &mut OutputMemory,
        input: InputMemory,
        access: &Access,
    ) -> Verdict {
        if access.accessor == Accessor::Device {
            memory.note_foreign(input.ram, access);
            return Verdict::Cache;
        }
        let has = memory.provide(input, access.phys.frame(), Need::of(access), Hint::default());
        if access.accessor == Accessor::Walker && access.kind == AccessKind::Write {
            memory.note_entry_bits(access.phys);
        }
        match memory.verdict(has, access) {
            // Bytes that the player lacks stay as they are until a write is reported.
            Verdict::Once if !memory.was_written_in_gap(access.phys.frame()) => Verdict::Later,
            verdict => verdict,
        }
    }

    /// Takes note of an access in a gap.
    pub fn observe_in_gap(&self, memory: &mut OutputMemory, input: InputMemory, access: &Access) {
        let frame = access.phys.frame();
        let is_harmless = access.accessor == Accessor::Device
            || access.kind != AccessKind::Write && memory.current(frame) == Some(Extent::Whole);
        if !is_harmless {
            memory.evictions.after_gap(frame);
        }
        memory.note_foreign(input.ram, access);
    }
}

fn store_all(memory: &mut OutputMemory, input: InputMemory) {
    for frame in (0..input.ram.frame_limit() as u32).map(Frame) {
        if input.ram.contains(frame) && !input.known.bytes(frame).is_empty() {
            memory.provide(input, frame, Need::Page, Hint::default());
        }
    }
}
