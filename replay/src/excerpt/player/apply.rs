//! What each record does to a player that has come to it.

use std::sync::Arc;

use relog_cpu::{Exit, PhysAddr, Registers, Source};
use relog_recording::Level;

use super::{Due, Instant, Playback, Player};
use crate::excerpt::inject::Injector;
use crate::excerpt::{Edit, Record, user_system};
use crate::observe::InformedObserver;
use crate::registers::Delta;
use crate::state::ReplayState;
use crate::thread_table::Parked;
use crate::{Error, Output, Result, Stop, Stream};

/// More instructions than can lie between two records, so that a damaged count cannot spin for ever.
const LONGEST_ADVANCE: u64 = 1 << 40;
/// Stands for a byte of output that was redacted.
const WITHHELD: u8 = b'*';

impl Player {
    /// `blocked` is why the processor stopped, if the record says that it must.
    pub(super) fn apply(
        &mut self,
        record: Record,
        blocked: Option<Exit>,
        state: &mut ReplayState,
        observer: &mut impl InformedObserver,
    ) -> Result<Option<Stop>> {
        match record {
            Record::Advance { instructions, nanos } => self.aim(instructions, nanos)?,
            Record::Enter { trap, flags, raised } => {
                state.entry_imposed = !raised;
                if let Some(exit) = blocked.filter(|&exit| exit != Exit::Trap(trap)) {
                    return Err(self.unexpected(state, exit));
                }
                self.cpu.set_arithmetic_flags(flags);
                self.playback.due = Some(Due::Entry(trap));
                return Ok(Some(Stop::Entering(trap)));
            }
            Record::Supply(value) => return self.supply(value as u64, blocked, state).map(Some),
            Record::Returned => return Ok(Some(Stop::Returned)),
            Record::Resume(delta) => return self.resume(&delta, state).map(Some),
            Record::Edit(edit) => {
                if let Edit::Drop(space) = edit
                    && self.page_tables(space) == Some(self.cpu.system().page_tables())
                {
                    self.cpu.set_system(user_system(self.cpu.system(), PhysAddr(0)));
                }
                self.injector(state, observer).apply(edit)?;
            }
            Record::Transfer { from, to, length } => {
                self.injector(state, observer).transfer(from, to, length)?;
            }
            Record::Output { stream, ranges } => {
                return self.print(stream, &ranges, state).map(Some);
            }
            Record::Process(event) => return Ok(Some(Stop::Process(event))),
            Record::Check(check) => self.check(&check, state)?,
            Record::Bias(bias) => self.playback.bias = *bias,
            Record::Gap { nanos } => {
                self.playback.due = Some(Due::Gap { nanos });
                let start = self.playback.target.time;
                return Ok(Some(Stop::Gap(start..start.saturating_add(nanos))));
            }
            Record::Registers(delta) => {
                self.set_registers(delta.apply(self.cpu.registers()), &delta, state);
            }
            Record::System(system) => self.cpu.set_system(match self.level {
                Level::Machine => *system,
                Level::Process => user_system(&system, self.cpu.system().page_tables()),
            }),
            Record::Parked(thread, delta) => {
                let registers = delta.apply(&Registers::default());
                state.threads.park(thread, Parked { registers, hidden: delta.hidden() });
            }
            Record::Stitched { in_thread } => {
                state.starts_in_thread = in_thread && self.level == Level::Machine;
                return Ok(Some(Stop::Stitched));
            }
        }
        Ok(None)
    }

    fn injector<'a, W>(
        &'a mut self,
        state: &'a mut ReplayState,
        observer: &'a mut W,
    ) -> Injector<'a, W> {
        let Playback { tables, address, .. } = &mut self.playback;
        let (level, memory) = (self.level, self.cpu.memory_mut());
        Injector { level, memory, tables, address, state, observer }
    }

    fn aim(&mut self, instructions: u64, nanos: u64) -> Result<()> {
        if instructions > LONGEST_ADVANCE {
            return Err(Error::malformed("too many instructions lie between two events"));
        }
        let target = &mut self.playback.target;
        *target =
            Instant { count: target.count + instructions, time: target.time.saturating_add(nanos) };
        let upcoming = if instructions > 0 { self.playback.cursor.peek()? } else { None };
        self.playback.stops_at_target = match &upcoming {
            Some(upcoming) => match upcoming.decode()?.0 {
                Record::Returned => true,
                record => record.blocks(),
            },
            None => false,
        };
        Ok(())
    }

    fn supply(&mut self, stored: u64, blocked: Option<Exit>, state: &ReplayState) -> Result<Stop> {
        let Some(Exit::Read(source)) = blocked else {
            return Err(self.unexpected(state, blocked.unwrap_or(Exit::Limit)));
        };
        let base = if source == Source::Clock { self.playback.target.time } else { 0 };
        let value = base.wrapping_add(stored);
        self.cpu.supply(value);
        self.playback.target.count += 1;
        Ok(Stop::Supplied(source, value))
    }

    fn resume(&mut self, delta: &Delta, state: &mut ReplayState) -> Result<Stop> {
        let running = state.threads.table().running().filter(|_| self.level == Level::Process);
        let running = running.ok_or_else(|| Error::malformed("an unknown thread is resumed"))?;
        let root = match self.page_tables(running.space) {
            Some(root) => root,
            None => Arc::make_mut(&mut self.playback.tables).create(running.space)?.address(),
        };
        if self.cpu.system().page_tables() != root {
            self.cpu.set_system(user_system(self.cpu.system(), root));
        }
        let registers = match state.threads.parked(running.thread) {
            Some(parked) => delta.apply(&parked.registers),
            None => delta.apply(&Registers::default()),
        };
        self.set_registers(registers, delta, state);
        Ok(Stop::Returned)
    }

    fn set_registers(&mut self, registers: Registers, delta: &Delta, state: &mut ReplayState) {
        *self.cpu.registers_mut() = registers;
        state.hidden_registers = delta.hidden();
    }

    fn print(
        &self,
        stream: Stream,
        ranges: &[(PhysAddr, u16)],
        state: &ReplayState,
    ) -> Result<Stop> {
        let mut bytes = Vec::new();
        for &(at, length) in ranges {
            let page = self.cpu.ram().page(at.frame());
            let text = page.and_then(|page| page[at.offset()..].get(..length.into()));
            let text = text.ok_or_else(|| Error::malformed("output lies outside its memory"))?;
            if state.known.is_whole(at.frame()) {
                bytes.extend_from_slice(text);
            } else {
                let known = state.known.bytes(at.frame());
                let shown = |(offset, &byte)| if known.contains(offset) { byte } else { WITHHELD };
                bytes.extend((at.offset()..).zip(text).map(shown));
            }
        }
        let ranges = ranges.iter().map(|&(at, length)| (at, length.into())).collect();
        Ok(Stop::Output(Output { stream, bytes, ranges }))
    }
}
