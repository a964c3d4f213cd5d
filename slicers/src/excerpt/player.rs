//! Replays an excerpt: runs the processor from one record to the next.

use std::sync::Arc;

use relog_cpu::{
    Cpu, Exit, PhysAddr, RegisterSet, Registers, Source, State, System, Trap, Unobserved,
};
use relog_introspect::SpaceId;
use relog_recording::{Kind, Level, Reader};

use super::cursor::Cursor;
use super::inject::{Address, Injector};
use super::tables::Tables;
use super::{Check, Edit, FIRST_DATA_FRAME, Record, Start, user_system};
use crate::registers::Delta;
use crate::replay::scene::{Pace, Plain, Scene, Watcher, Watching};
use crate::roster::Parked;
use crate::{Divergence, Error, Output, Place, Result, Stop, Stream};

/// More instructions than can lie between two records, so that a damaged count cannot spin for ever.
const LONGEST_ADVANCE: u64 = 1 << 40;
/// A longer run of injections is reported in parts.
const CHANGES_AT_ONCE: usize = 1 << 16;
/// Stands for a byte of output that was redacted.
const WITHHELD: u8 = b'*';

pub(crate) struct Player {
    pub cpu: Cpu,
    level: Level,
    progress: Progress,
}

#[derive(Clone)]
struct Progress {
    cursor: Cursor,
    /// Where the next record applies.
    target: Place,
    /// Whether the processor will stop there by itself.
    stops_at_target: bool,
    /// The time as of the last stop that told it.
    time: u64,
    /// What the last stop announced, and the next count does.
    due: Option<Due>,
    matched: Place,
    bias: u64,
    tables: Arc<Tables>,
    address: Option<Address>,
}

#[derive(Clone, Copy)]
enum Due {
    Entry(Trap),
    Gap { nanos: u64 },
}

/// A player without its RAM.
pub(crate) struct Saved {
    state: State,
    count: u64,
    progress: Progress,
}

/// What came of running the processor.
enum Ran {
    /// Nothing that the caller has to know.
    On,
    Stopped(Stop),
    /// The instruction at the target cannot complete by itself.
    Blocked(Exit),
}

impl Player {
    /// Opens an excerpt and applies its snapshot.
    pub fn open(recording: &Reader, scene: &mut Scene) -> Result<Self> {
        let (level, mut chunks) = (recording.header().level, recording.chunks());
        let first = chunks.next().transpose()?.filter(|chunk| chunk.kind == Kind::State);
        let cut_short = || relog_recording::Error::CutShort("snapshot");
        let Start { profile, ram_size, time } =
            recording.read_value(&first.ok_or_else(cut_short)?)?;
        let mut cpu = Cpu::new(profile, ram_size)?;
        if level == Level::Process {
            if !cpu.ram().contains(FIRST_DATA_FRAME) {
                return Err(Error::malformed("it has no memory for its processes"));
            }
            cpu.set_system(System::user(PhysAddr(0)));
        }
        let start = Place { count: 0, time };
        let progress = Progress {
            cursor: Cursor::new(recording.clone(), chunks),
            target: start,
            stops_at_target: false,
            time,
            due: None,
            matched: start,
            bias: 0,
            tables: Arc::default(),
            address: None,
        };
        let mut player = Self { cpu, level, progress };
        loop {
            let pace = Pace { limit: 0, step: false };
            let stop = player.next(pace, scene, &mut Plain(&mut Unobserved))?;
            scene.clear_changes();
            match stop {
                Stop::Stitched => return Ok(player),
                Stop::Process(event) => scene.roster.apply(time, &event),
                Stop::Input => {}
                Stop::End => return Err(cut_short().into()),
                _ => return Err(Error::malformed("an event comes before its snapshot")),
            }
        }
    }

    pub fn time(&self) -> u64 {
        self.progress.time
    }

    pub fn page_tables(&self, space: SpaceId) -> Option<PhysAddr> {
        self.progress.tables.root(space)
    }

    pub fn save(&self) -> Saved {
        let (state, count) = (self.cpu.state().clone(), self.cpu.count());
        Saved { state, count, progress: self.progress.clone() }
    }

    pub fn restore(&mut self, saved: &Saved) {
        self.cpu.set_state(saved.state.clone());
        self.cpu.set_count(saved.count);
        self.progress.clone_from(&saved.progress);
    }

    pub fn next(
        &mut self,
        pace: Pace,
        scene: &mut Scene,
        watcher: &mut impl Watcher,
    ) -> Result<Stop> {
        let stop = self.play(pace, scene, watcher)?;
        if stop.tells_time() {
            self.progress.time = self.progress.target.time;
        }
        Ok(stop)
    }

    fn play(&mut self, pace: Pace, scene: &mut Scene, watcher: &mut impl Watcher) -> Result<Stop> {
        let mut blocked = None;
        loop {
            let at_limit = self.cpu.count() >= pace.limit;
            if self.progress.due.is_some() || self.cpu.count() < self.progress.target.count {
                if at_limit {
                    return Ok(Stop::Limit);
                }
                match self.proceed(pace, scene, watcher)? {
                    Ran::On => {}
                    Ran::Stopped(stop) => return Ok(stop),
                    Ran::Blocked(exit) => blocked = Some(exit),
                }
                continue;
            }

            let Some(upcoming) = self.progress.cursor.peek()? else { return Ok(Stop::End) };
            let (record, length) = upcoming.decode()?;
            if self.has_news_before(&record, scene) {
                return Ok(Stop::Input);
            }
            if at_limit && record.counts() {
                return Ok(Stop::Limit);
            }
            if blocked.is_none() && record.blocks() {
                match self.execute(pace, true, scene, watcher)? {
                    Ran::On => continue,
                    Ran::Stopped(stop) => return Ok(stop),
                    Ran::Blocked(exit) => blocked = Some(exit),
                }
            }
            self.progress.cursor.skip(length);
            if let Some(stop) = self.apply(record, blocked.take(), scene, watcher)? {
                return Ok(stop);
            }
        }
    }

    /// Whether changes from outside must be reported before `record`, as they always are before
    /// an instruction runs.
    fn has_news_before(&self, record: &Record, scene: &Scene) -> bool {
        match record {
            Record::Advance { .. } => {
                scene.changes() > 0 || self.progress.time != self.progress.target.time
            }
            _ if record.counts() => scene.changes() > 0,
            _ => scene.changes() >= CHANGES_AT_ONCE,
        }
    }

    /// Moves the count on towards the target.
    fn proceed(
        &mut self,
        pace: Pace,
        scene: &mut Scene,
        watcher: &mut impl Watcher,
    ) -> Result<Ran> {
        let Some(due) = self.progress.due.take() else {
            return self.execute(pace, self.progress.stops_at_target, scene, watcher);
        };
        match due {
            Due::Entry(trap) if self.level == Level::Machine => {
                let observer = &mut Watching { watcher, known: &scene.known, injected: None };
                // A triple fault ended the recorded machine too, so only the last check follows.
                _ = self.cpu.deliver(trap, observer);
            }
            Due::Entry(_) => self.cpu.dismiss_trap(),
            Due::Gap { nanos } => {
                self.cpu.dismiss_trap();
                self.progress.target.time = self.progress.target.time.saturating_add(nanos);
                if nanos > 0 {
                    scene.roster.cross_gap();
                }
            }
        }
        self.progress.target.count += 1;
        Ok(Ran::On)
    }

    fn execute(
        &mut self,
        pace: Pace,
        stops_by_itself: bool,
        scene: &Scene,
        watcher: &mut impl Watcher,
    ) -> Result<Ran> {
        let target = self.progress.target.count;
        let observer = &mut Watching { watcher, known: &scene.known, injected: None };
        let exit = if pace.step {
            self.cpu.step(observer)
        } else {
            let slack = if stops_by_itself { Cpu::SLACK } else { 0 };
            self.cpu.run(pace.limit.min(target + slack), observer)
        };
        let count = self.cpu.count();
        match exit {
            _ if count > target => {
                Err(self.diverged(scene, format!("it ran past an event at position {target}")))
            }
            Exit::Trap(_) | Exit::Read(_) if count == target => Ok(Ran::Blocked(exit)),
            Exit::Trap(_) | Exit::Read(_) => Err(self.unexpected(scene, exit)),
            Exit::Breakpoint => Ok(Ran::Stopped(Stop::Breakpoint)),
            Exit::Stopped => Ok(Ran::Stopped(Stop::Stopped)),
            Exit::Guarded => Ok(Ran::Stopped(Stop::Guarded)),
            // An excerpt has no devices to write to, and no reason to wait.
            _ => Ok(Ran::On),
        }
    }

    fn apply(
        &mut self,
        record: Record,
        blocked: Option<Exit>,
        scene: &mut Scene,
        watcher: &mut impl Watcher,
    ) -> Result<Option<Stop>> {
        match record {
            Record::Advance { instructions, nanos } => self.aim(instructions, nanos)?,
            Record::Enter { trap, flags, raised } => {
                scene.entry_imposed = !raised;
                if let Some(exit) = blocked.filter(|&exit| exit != Exit::Trap(trap)) {
                    return Err(self.unexpected(scene, exit));
                }
                self.cpu.set_arithmetic_flags(flags);
                self.progress.due = Some(Due::Entry(trap));
                return Ok(Some(Stop::Entering(trap)));
            }
            Record::Supply(value) => return self.supply(value as u64, blocked, scene).map(Some),
            Record::Returned => return Ok(Some(Stop::Returned)),
            Record::Resume(delta) => return self.resume(&delta, scene).map(Some),
            Record::Edit(edit) => {
                if let Edit::Drop(space) = edit
                    && self.page_tables(space) == Some(self.cpu.system().page_tables())
                {
                    self.cpu.set_system(user_system(self.cpu.system(), PhysAddr(0)));
                }
                let Progress { tables, address, .. } = &mut self.progress;
                let (level, memory) = (self.level, self.cpu.memory_mut());
                Injector { level, memory, tables, address, scene, watcher }.apply(edit)?;
            }
            Record::Output { stream, ranges } => {
                return self.print(stream, &ranges, scene).map(Some);
            }
            Record::Process(event) => return Ok(Some(Stop::Process(event))),
            Record::Check(check) => self.check(&check, scene)?,
            Record::Bias(bias) => self.progress.bias = bias,
            Record::Gap { nanos } => {
                self.progress.due = Some(Due::Gap { nanos });
                let start = self.progress.target.time;
                return Ok(Some(Stop::Gap(start..start.saturating_add(nanos))));
            }
            Record::Registers(delta) => {
                self.set_registers(delta.apply(self.cpu.registers()), &delta, scene);
            }
            Record::System(system) => self.cpu.set_system(match self.level {
                Level::Machine => *system,
                Level::Process => user_system(&system, self.cpu.system().page_tables()),
            }),
            Record::Parked(thread, delta) => {
                let registers = delta.apply(&Registers::default());
                scene.roster.park(thread, Parked { registers, hidden: delta.hidden() });
            }
            Record::Stitched { in_thread } => {
                scene.starts_in_thread = in_thread && self.level == Level::Machine;
                return Ok(Some(Stop::Stitched));
            }
        }
        Ok(None)
    }

    fn aim(&mut self, instructions: u64, nanos: u64) -> Result<()> {
        if instructions > LONGEST_ADVANCE {
            return Err(Error::malformed("too many instructions lie between two events"));
        }
        let target = &mut self.progress.target;
        *target =
            Place { count: target.count + instructions, time: target.time.saturating_add(nanos) };
        let upcoming = if instructions > 0 { self.progress.cursor.peek()? } else { None };
        self.progress.stops_at_target = match &upcoming {
            Some(upcoming) => match upcoming.decode()?.0 {
                Record::Returned => true,
                record => record.blocks(),
            },
            None => false,
        };
        Ok(())
    }

    fn supply(&mut self, stored: u64, blocked: Option<Exit>, scene: &Scene) -> Result<Stop> {
        let Some(Exit::Read(source)) = blocked else {
            return Err(self.unexpected(scene, blocked.unwrap_or(Exit::Limit)));
        };
        let base = if source == Source::Clock { self.progress.target.time } else { 0 };
        let value = base.wrapping_add(stored);
        self.cpu.supply(value);
        self.progress.target.count += 1;
        Ok(Stop::Supplied(source, value))
    }

    fn resume(&mut self, delta: &Delta, scene: &mut Scene) -> Result<Stop> {
        let running = scene.roster.table().running().filter(|_| self.level == Level::Process);
        let running = running.ok_or_else(|| Error::malformed("an unknown thread is resumed"))?;
        let root = match self.page_tables(running.space) {
            Some(root) => root,
            None => Arc::make_mut(&mut self.progress.tables).create(running.space)?.address(),
        };
        if self.cpu.system().page_tables() != root {
            self.cpu.set_system(user_system(self.cpu.system(), root));
        }
        let registers = match scene.roster.parked(running.thread) {
            Some(parked) => delta.apply(&parked.registers),
            None => delta.apply(&Registers::default()),
        };
        self.set_registers(registers, delta, scene);
        Ok(Stop::Returned)
    }

    fn set_registers(&mut self, registers: Registers, delta: &Delta, scene: &mut Scene) {
        *self.cpu.registers_mut() = registers;
        scene.hidden_registers = delta.hidden();
    }

    fn print(&self, stream: Stream, ranges: &[(PhysAddr, u16)], scene: &Scene) -> Result<Stop> {
        let mut bytes = Vec::new();
        for &(at, length) in ranges {
            let page = self.cpu.ram().page(at.frame());
            let text = page.and_then(|page| page[at.offset()..].get(..length.into()));
            let text = text.ok_or_else(|| Error::malformed("output lies outside its memory"))?;
            if scene.known.is_whole(at.frame()) {
                bytes.extend_from_slice(text);
            } else {
                let known = scene.known.bytes(at.frame());
                let shown = |(offset, &byte)| if known.contains(offset) { byte } else { WITHHELD };
                bytes.extend((at.offset()..).zip(text).map(shown));
            }
        }
        let ranges = ranges.iter().map(|&(at, length)| (at, length.into())).collect();
        Ok(Stop::Output(Output { stream, bytes, ranges }))
    }

    fn check(&mut self, recorded: &Check, scene: &Scene) -> Result<()> {
        let not_logged = self.progress.tables.fingerprint().wrapping_add(self.progress.bias);
        let memory = self.cpu.memory_mut().fingerprint().wrapping_sub(not_logged);
        let hidden = recorded.registers.as_ref().map(|check| RegisterSet(check.hidden));
        let found = Check::new(memory, hidden.map(|hidden| (self.cpu.registers(), hidden)));
        match recorded.difference(&found) {
            Some(difference) => Err(self.diverged(scene, difference)),
            None => {
                self.progress.matched = self.progress.target;
                Ok(())
            }
        }
    }

    fn unexpected(&self, scene: &Scene, exit: Exit) -> Error {
        let what = match exit {
            Exit::Trap(Trap::Syscall) => "a system call".into(),
            Exit::Trap(Trap::Exception(exception)) => format!("exception {}", exception.vector),
            Exit::Read(_) => "a read from outside".into(),
            _ => "a trap".to_string(),
        };
        let rip = self.cpu.registers().rip;
        self.diverged(scene, format!("{what} at {rip:#x} is not in the recording"))
    }

    fn diverged(&self, scene: &Scene, difference: String) -> Error {
        Error::Diverged(Box::new(Divergence {
            matched: self.progress.matched,
            failed: Place { count: self.cpu.count(), time: self.progress.time },
            difference,
            process: scene.roster.describe_running(),
        }))
    }
}
