//! Replaying one epoch, and stopping where a target is written or called.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use relog_cpu::{
    Access, AccessKind, Accessor, Observer, PAGE_SIZE, Ram, Unobserved, Verdict, VirtAddr, gpr,
};
use relog_introspect::symbols::Frame;
use relog_introspect::{RunningThread, SpaceId};
use relog_recording::Reader;
use relog_replay::{Replay, Stop};
use rusqlite::Connection;

use super::query::Before;
use super::{Action, Result};

/// A write is reported whole up to this length, and otherwise only where it meets the target.
const WHOLE_WRITE: u64 = 64;
/// The search for the last write narrows an epoch down to this many instructions.
const STRIDE: u64 = 4096;

/// The addresses that a query is about, in each address space.
pub struct TargetRanges {
    pub by_space: BTreeMap<SpaceId, Range<u64>>,
    /// Those in every other space.
    pub elsewhere: Range<u64>,
}

impl TargetRanges {
    pub fn within(&self, space: SpaceId) -> &Range<u64> {
        self.by_space.get(&space).unwrap_or(&self.elsewhere)
    }
}

fn common(a: &Range<u64>, b: &Range<u64>) -> Option<Range<u64>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|common| !common.is_empty())
}

fn reported(write: Range<u64>, target: &Range<u64>) -> Option<Range<u64>> {
    let part = common(&write, target)?;
    Some(if write.end - write.start <= WHOLE_WRITE { write } else { part })
}

/// Something that a query was looking for, while the replay is still there.
pub struct Hit {
    pub position: u64,
    pub who: RunningThread,
    pub action: Action,
    /// The code that did it.
    pub frame: Frame,
}

/// Notes the writes to the target's pages. One instruction's parts are joined.
struct Watch {
    target: Range<u64>,
    on_hit: Verdict,
    hit: bool,
    last: Range<u64>,
}

impl Observer for Watch {
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        let (page, start) = (access.virt.page().0, access.virt.0);
        let near = common(&(page..page.saturating_add(PAGE_SIZE as u64)), &self.target).is_some();
        if access.kind != AccessKind::Write || access.accessor != Accessor::User || !near {
            return Verdict::Cache;
        }
        let write = start..start.saturating_add(access.length as u64);
        if common(&write, &self.target).is_none() {
            return Verdict::Once;
        }
        self.last =
            if self.hit && self.last.end == start { self.last.start..write.end } else { write };
        self.hit = true;
        self.on_hit.clone()
    }
}

struct OutsideWrite {
    position: u64,
    range: Range<u64>,
    value: Vec<u8>,
}

pub struct Player<'a> {
    pub replay: Replay,
    targets: &'a TargetRanges,
    /// The position that the replay's count of zero stands for.
    origin: u64,
    /// Where to stop.
    end: Before,
    outside: VecDeque<OutsideWrite>,
}

impl<'a> Player<'a> {
    pub fn open(
        database: &Connection,
        epoch: i64,
        targets: &'a TargetRanges,
        before: Before,
    ) -> Result<Self> {
        let (start, end, slice): (i64, i64, Vec<u8>) = database
            .prepare_cached(
                "SELECT start, end, slice FROM epochs JOIN slices USING (epoch) WHERE epoch = ?",
            )?
            .query_row([epoch], |row| row.try_into())?;
        let mut replay = Replay::open(&Reader::from_bytes(slice)?, 0)?;
        while replay.running().is_none()
            && !matches!(replay.run(u64::MAX, &mut Unobserved)?, Stop::End)
        {}

        let mut outside = VecDeque::new();
        let mut select = database.prepare_cached(
            "SELECT position, space, address, value FROM outside_writes
             WHERE position >= ? AND position < ? ORDER BY position, rowid",
        )?;
        for row in
            select.query_map([start, end], |row| <(i64, i64, i64, Vec<u8>)>::try_from(row))?
        {
            let (position, space, address, value) = row?;
            let (position, address) = (position as u64, address as u64);
            let write = address..address.saturating_add(value.len() as u64);
            if let Some(range) = reported(write, targets.within(SpaceId(space as u64))) {
                let value =
                    value[(range.start - address) as usize..(range.end - address) as usize].into();
                outside.push_back(OutsideWrite { position, range, value });
            }
        }
        let origin = (start as u64).wrapping_sub(replay.count());
        let end = Before { position: before.position.min(end as u64), ..before };
        Ok(Self { replay, targets, origin, end, outside })
    }

    fn position(&self) -> u64 {
        self.origin.wrapping_add(self.replay.count())
    }

    /// Runs to the next stop before `limit`, unless there is none.
    fn advance(&mut self, limit: u64, observer: &mut dyn Observer) -> Result<Option<Stop>> {
        let left = limit.min(self.end.position).saturating_sub(self.position());
        let stop = self.replay.run(self.replay.count().saturating_add(left), observer)?;
        let over = matches!(stop, Stop::Limit | Stop::End) || self.replay.time() >= self.end.time;
        Ok((!over).then_some(stop))
    }

    fn watch(&self, on_hit: Verdict) -> Watch {
        let target = self
            .replay
            .running()
            .map_or(0..0, |running| self.targets.within(running.space).clone());
        Watch { target, on_hit, hit: false, last: 0..0 }
    }

    /// Runs through the epoch without stopping at writes, and returns the few positions that hold
    /// the last of them.
    pub fn approach_last_write(mut self) -> Result<Option<Range<u64>>> {
        let mut last = None;
        loop {
            let (from, mut watch) = (self.position(), self.watch(Verdict::Once));
            let stride = from..from.saturating_add(STRIDE);
            let stopped = self.advance(stride.end, &mut watch)?.is_some();
            let (position, in_time) = (self.position(), self.replay.time() < self.end.time);
            if watch.hit {
                last = Some(stride);
            }
            while let Some(write) =
                self.outside.pop_front_if(|write| write.position < position && in_time)
            {
                last = Some(write.position..write.position.saturating_add(STRIDE));
            }
            if !in_time || !stopped && position == from {
                return Ok(last);
            }
        }
    }

    pub fn skip_to(&mut self, position: u64) -> Result {
        while self.advance(position, &mut Unobserved)?.is_some() {}
        self.outside.retain(|write| write.position >= position);
        Ok(())
    }

    pub fn next_write(&mut self) -> Result<Option<Hit>> {
        loop {
            let position = self.position();
            if let Some(who) = self.replay.running()
                && let Some(write) = self.outside.pop_front_if(|write| write.position < position)
            {
                let action =
                    Action::Write { address: write.range.start, value: write.value, outside: true };
                let frame = Frame::of(self.replay.cpu().registers());
                return Ok(Some(Hit { position: write.position, who, action, frame }));
            }
            match self.advance(u64::MAX, &mut self.watch(Verdict::Stop))? {
                None => return Ok(None),
                Some(Stop::Stopped) => match self.step_write()? {
                    None => {}
                    hit => return Ok(hit),
                },
                Some(_) => {}
            }
        }
    }

    /// Runs the instruction that is about to write.
    fn step_write(&mut self) -> Result<Option<Hit>> {
        let (position, who) = (self.position(), self.replay.running());
        let (frame, mut watch) =
            (Frame::of(self.replay.cpu().registers()), self.watch(Verdict::Once));
        self.replay.step(&mut watch)?;
        let (Some(who), Some(range)) = (who, reported(watch.last, &watch.target)) else {
            return Ok(None);
        };
        let mut value = vec![0; (range.end - range.start) as usize];
        let known = self.read(who, VirtAddr(range.start), &mut value);
        value.truncate(known);
        let action = Action::Write { address: range.start, value, outside: false };
        Ok(Some(Hit { position, who, action, frame }).filter(|_| self.position() > position))
    }

    pub fn break_at_targets(&mut self) {
        let ranges = self.targets.by_space.values().chain([&self.targets.elsewhere]);
        self.replay.set_breakpoints(
            ranges.filter(|range| !range.is_empty()).map(|range| VirtAddr(range.start)),
        );
    }

    pub fn next_call(&mut self) -> Result<Option<Hit>> {
        use gpr::*;
        while let Some(stop) = self.advance(u64::MAX, &mut Unobserved)? {
            let (Stop::Breakpoint, Some(who)) = (stop, self.replay.running()) else { continue };
            let registers = self.replay.cpu().registers();
            if registers.rip == self.targets.within(who.space).start {
                let action = Action::Call {
                    arguments: [RDI, RSI, RDX, RCX, R8, R9].map(|i| registers.gpr[i]),
                };
                let frame = Frame::of(registers).at_entry_to_caller(&|at| self.word(who, at));
                return Ok(Some(Hit { position: self.position(), who, action, frame }));
            }
        }
        Ok(None)
    }

    fn read(&self, who: RunningThread, at: VirtAddr, bytes: &mut [u8]) -> usize {
        self.replay.page_tables(who.process).map_or(0, |tables| self.replay.read(tables, at, bytes))
    }

    pub fn word(&self, who: RunningThread, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        (self.read(who, VirtAddr(address), &mut bytes) == bytes.len())
            .then(|| u64::from_le_bytes(bytes))
    }
}
