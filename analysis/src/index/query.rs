//! Asking an index.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use relog_cpu::VirtAddr;
use relog_introspect::{SpaceId, Tid};
use relog_replay::{Moment, Position};
use rusqlite::Connection;

use super::footprint::intersects;
use super::player::{Hit, Player, TargetRanges};
use super::sources::Sources;
use super::target::{Base, Target};
use super::{IndexError, Result, database};
use relog_introspect::symbols::{Files, Location, Warning};

/// Only what comes before both of these is asked about.
#[derive(Clone, Copy, Debug)]
pub(super) struct Before {
    pub time: u64,
    /// An index is of an excerpt, so it keeps positions as counts.
    pub position: u64,
}

impl From<Moment> for Before {
    fn from(moment: Moment) -> Self {
        match moment {
            Moment::Time(time) => Self { time, position: u64::MAX },
            Moment::Position(position) => Self { time: u64::MAX, position: position.count() },
        }
    }
}

/// A write or a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// Just before the write, or at the function's first instruction.
    pub position: Position,
    /// The guest time of the last entry to or return from the kernel.
    pub time: u64,
    /// The process.
    pub pid: u32,
    /// The thread.
    pub thread: Tid,
    /// What it did.
    pub action: Action,
    /// The instruction that wrote, or an address inside the one that called.
    pub pc: u64,
    /// The guest's file that has that instruction, and the offset there.
    pub code: Option<(relog_introspect::Text, u64)>,
    /// The nearest line outside the C library, or else what is known of `pc`.
    pub location: Location,
    /// The function or library of `pc`, if `location` is that of a caller.
    pub via: Option<String>,
}

/// What an answer reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Memory was written.
    Write {
        /// The first byte's address.
        address: u64,
        /// The new bytes.
        value: Vec<u8>,
        /// Whether the kernel or a process outside the slice wrote, while the thread was away.
        outside: bool,
    },
    /// The function was entered.
    Call {
        /// The six integer argument registers.
        arguments: [u64; 6],
    },
}

/// An open index.
pub struct Index {
    database: Connection,
    sources: Sources,
}

impl Index {
    /// Opens an index. `files` finds the symbols.
    pub fn open(path: &Path, files: Files) -> Result<Self> {
        let database = database::open(path)?;
        Ok(Self { sources: Sources::new(&database, files)?, database })
    }

    /// The files whose symbols are missing or doubtful.
    pub fn take_warnings(&mut self) -> Vec<Warning> {
        self.sources.code.files.take_warnings()
    }

    /// The last write to any byte of the target.
    pub fn last_write(&mut self, target: &Target, before: Moment) -> Result<Option<Answer>> {
        let before = Before::from(before);
        let targets = self.targets(target)?;
        for epoch in self.epochs("written", &targets, before)?.into_iter().rev() {
            let open = |before| Player::open(&self.database, epoch, &targets, before);
            let Some(window) = open(before)?.approach_last_write()? else { continue };
            let position = before.position.min(window.end);
            let (mut player, mut last) = (open(Before { position, ..before })?, None);
            player.skip_to(window.start)?;
            while let Some(hit) = player.next_write()? {
                last = Some(answer(&mut self.sources, &player, hit));
            }
            if last.is_some() {
                return Ok(last);
            }
        }
        Ok(None)
    }

    /// Reports every write to any byte of the target, in order.
    pub fn writes(
        &mut self,
        target: &Target,
        before: Moment,
        report: &mut dyn FnMut(Answer),
    ) -> Result {
        let before = Before::from(before);
        let targets = self.targets(target)?;
        for epoch in self.epochs("written", &targets, before)? {
            let mut player = Player::open(&self.database, epoch, &targets, before)?;
            while let Some(hit) = player.next_write()? {
                report(answer(&mut self.sources, &player, hit));
            }
        }
        Ok(())
    }

    /// Reports every call of the target, in order.
    pub fn calls(
        &mut self,
        target: &Target,
        before: Moment,
        report: &mut dyn FnMut(Answer),
    ) -> Result {
        let before = Before::from(before);
        let mut targets = self.targets(target)?;
        for range in targets.by_space.values_mut().chain([&mut targets.elsewhere]) {
            range.end = range.end.min(range.start.saturating_add(1));
        }
        for epoch in self.epochs("executed", &targets, before)? {
            let mut player = Player::open(&self.database, epoch, &targets, before)?;
            player.break_at_targets();
            while let Some(hit) = player.next_call()? {
                report(answer(&mut self.sources, &player, hit));
            }
        }
        Ok(())
    }

    fn targets(&mut self, target: &Target) -> Result<TargetRanges> {
        match &target.base {
            &Base::Address(at) => Ok(TargetRanges {
                by_space: [].into(),
                elsewhere: target.within(at..at.saturating_add(1)),
            }),
            Base::Symbol(name) => {
                let mut by_space = self.sources.find(name);
                by_space.values_mut().for_each(|range| *range = target.within(range.clone()));
                let targets = TargetRanges { by_space, elsewhere: 0..0 };
                Some(targets)
                    .filter(|targets| !targets.by_space.is_empty())
                    .ok_or(IndexError::UnknownSymbol(name.clone()))
            }
        }
    }

    /// The epochs in which a table of footprints has any of the targets.
    fn epochs(&self, table: &str, targets: &TargetRanges, before: Before) -> Result<BTreeSet<i64>> {
        let signed = |bound: u64| i64::try_from(bound).unwrap_or(i64::MAX);
        let mut next_space =
            self.database.prepare(&format!("SELECT min(space) FROM {table} WHERE space > ?"))?;
        let mut select = self.database.prepare(&format!(
            "SELECT epoch, page, runs FROM {table} JOIN epochs USING (epoch)
             WHERE space = ? AND page >= ? AND page < ? AND start < ? AND time < ?"
        ))?;
        let (mut epochs, mut space) = (BTreeSet::new(), i64::MIN);
        while let Some(next) = next_space.query_row([space], |row| row.get(0))? {
            space = next;
            let Range { start, end } = *targets.within(SpaceId(space as u64));
            let [first, last, position, time] =
                [VirtAddr(start).page().0, end, before.position, before.time].map(signed);
            for row in select.query_map([space, first, last, position, time], |row| {
                <(i64, i64, Vec<u8>)>::try_from(row)
            })? {
                let (epoch, page, runs) = row?;
                let offset = |address: u64| address.saturating_sub(page as u64);
                if intersects(&runs, offset(start)..offset(end)) {
                    epochs.insert(epoch);
                }
            }
        }
        Ok(epochs)
    }
}

fn answer(sources: &mut Sources, player: &Player, hit: Hit) -> Answer {
    let Hit { position, who, action, frame } = hit;
    let (location, via) = sources.blame(who.space, frame, &|address| player.word(who, address));
    let time = player.replay.time();
    Answer {
        position: Position::from_count(position),
        time,
        pid: who.process.pid,
        thread: who.thread,
        action,
        pc: frame.pc,
        code: sources.file_at(who.space, frame.pc),
        location,
        via,
    }
}
