//! One way to replay every recording: original or excerpt, machine or process.

mod original;
pub(crate) mod scene;
mod stop;

use std::ops::Range;

use std::sync::Arc;

use relog_cpu::{
    Cpu, Frame, Observer, PhysAddr, RegisterSet, Registers, Trap, Unobserved, VirtAddr,
};
use relog_introspect::{ProcessId, ProcessTable, Profile, RunningThread, Tid};
use relog_recording::{Level, Origin, Reader};

use crate::excerpt::{self, Player};
use crate::registers::still_hidden;
use crate::roster::Parked;
use crate::time::kept_time;
use crate::{Error, Known, Result};
use original::Original;
use scene::{Learning, Pace, Plain, Scene, Watcher};
pub use stop::{Injected, Output, Stop, Stream};

/// A recording that is being replayed.
///
/// Counts start at zero where the replay was opened. An excerpt always opens at its start, so its
/// counts are the same in every replay.
pub struct Replay {
    recording: Reader,
    source: Source,
    status: Status,
}

enum Source {
    Original(Box<Original>),
    Excerpt(Box<Player>),
}

/// What the stops that were reported so far add up to.
#[derive(Clone)]
struct Status {
    scene: Scene,
    time: u64,
    /// The time at which to stop.
    alarm: Option<u64>,
    /// A stop that waits until [`Stop::Time`] has been reported.
    held: Option<Stop>,
    /// The count up to which the processor's registers are those of the running thread.
    user_until: Option<u64>,
    /// The last kernel entry, and the count at which it was announced.
    entry: Option<(u64, Trap)>,
    /// The gap whose stitch is still to come.
    gap: Option<Range<u64>>,
}

/// Everything about a replay but its RAM and its breakpoints.
pub struct Saved {
    source: SavedSource,
    status: Status,
}

enum SavedSource {
    Original(Box<(relog_vmm::Saved, original::Progress)>),
    Excerpt(Box<excerpt::Saved>),
}

impl Replay {
    /// Opens a recording at or before the guest time `from`: an original at a checkpoint, an
    /// excerpt at its start. The processes that exist there are in the table, without events.
    pub fn open(recording: &Reader, from: u64) -> Result<Self> {
        let mut replay = Self::without_tracking(recording, from)?;
        if let Source::Original(original) = &mut replay.source {
            original.follow_processes(&mut replay.status.scene.roster);
        }
        replay.resume_if_in_thread();
        Ok(replay)
    }

    /// Opens a recording at its start, and spends no time on the processes of an original.
    pub fn plain(recording: &Reader) -> Result<Self> {
        let mut replay = Self::without_tracking(recording, 0)?;
        replay.resume_if_in_thread();
        Ok(replay)
    }

    /// Opens a recording and runs to `time`, which must lie in a kept interval.
    pub fn at(recording: &Reader, time: u64) -> Result<Self> {
        let time = kept_time(time, &recording.summary().intervals)?;
        let mut replay = Self::open(recording, time)?;
        replay.stop_at_time(Some(time));
        while !matches!(replay.run(u64::MAX, &mut Unobserved)?, Stop::Time | Stop::End) {}
        Ok(replay)
    }

    fn without_tracking(recording: &Reader, from: u64) -> Result<Self> {
        let (source, scene) = match recording.header().origin {
            Origin::Original => {
                let original = Original::open(recording, from)?;
                let starts_in_thread = original.replayer.cpu().system().is_user();
                let scene = Scene { starts_in_thread, ..Scene::new(Known::everything()) };
                (Source::Original(Box::new(original)), scene)
            }
            Origin::Excerpt => {
                let mut scene = Scene::new(Known::default());
                (Source::Excerpt(Box::new(Player::open(recording, &mut scene)?)), scene)
            }
        };
        let time = source.time();
        let status = Status {
            scene,
            time,
            alarm: None,
            held: None,
            user_until: None,
            entry: None,
            gap: None,
        };
        Ok(Self { recording: recording.clone(), source, status })
    }

    /// Runs until the count reaches `limit` or something happens.
    pub fn run(&mut self, limit: u64, observer: &mut dyn Observer) -> Result<Stop> {
        self.advance(Pace { limit, step: false }, &mut Plain(observer))
    }

    /// Like [`run`](Self::run), but bytes are [`known`](Self::known) as soon as they are written,
    /// not only from the next event on. That slows stores to frames that are partly known.
    pub fn run_learning(&mut self, limit: u64, observer: &mut dyn Observer) -> Result<Stop> {
        let mut learning = Learning { observer, stored: Default::default(), edited: None };
        let stop = self.advance(Pace { limit, step: false }, &mut learning)?;
        for (frame, stored) in learning.stored {
            for run in (stored & !self.known().bytes(frame)).runs() {
                Arc::make_mut(&mut self.status.scene.known).set(frame, run, true);
            }
        }
        Ok(stop)
    }

    /// Like running to the next count, but past a guard or a breakpoint. A stop that is due first
    /// is reported without moving.
    pub fn step(&mut self, observer: &mut dyn Observer) -> Result<Stop> {
        self.advance(self.one_step(), &mut Plain(observer))
    }

    /// Asks for one [`Stop::Time`], before the first thing that happens at `time` or later.
    pub fn stop_at_time(&mut self, time: Option<u64>) {
        self.status.alarm = time;
    }

    /// Replaces the breakpoints. Setting them on the processor would lose the replay's own.
    pub fn set_breakpoints(&mut self, addresses: impl IntoIterator<Item = VirtAddr>) {
        match &mut self.source {
            Source::Original(original) => original.set_breakpoints(addresses.into_iter().collect()),
            Source::Excerpt(player) => player.cpu.set_breakpoints(addresses),
        }
    }

    pub(crate) fn one_step(&self) -> Pace {
        Pace { limit: self.count().saturating_add(1), step: true }
    }

    pub(crate) fn advance(&mut self, pace: Pace, watcher: &mut impl Watcher) -> Result<Stop> {
        let status = &mut self.status;
        status.scene.clear_changes();
        if status.gap.is_none() && status.alarm.take_if(|alarm| *alarm <= status.time).is_some() {
            return Ok(Stop::Time);
        }
        let stop = match (status.held.take(), &mut self.source) {
            (Some(stop), _) => stop,
            (None, Source::Original(original)) => {
                original.next(pace, &mut status.scene, watcher)?
            }
            (None, Source::Excerpt(player)) => player.next(pace, &mut status.scene, watcher)?,
        };
        if stop.tells_time() {
            let now = self.source.time();
            if let Some(alarm) = status.alarm.take_if(|alarm| status.gap.is_none() && *alarm <= now)
            {
                (status.time, status.held) = (alarm, Some(stop));
                return Ok(Stop::Time);
            }
            status.time = now;
        }
        self.note(&stop);
        Ok(stop)
    }

    fn note(&mut self, stop: &Stop) {
        match stop {
            Stop::Entering(trap) => {
                self.leave_user_mode();
                self.status.entry = Some((self.count(), *trap));
            }
            Stop::Returned => self.resume(),
            Stop::Process(event) => self.status.scene.roster.apply(self.status.time, event),
            Stop::Gap(gap) => {
                self.leave_user_mode();
                self.status.gap = Some(gap.clone());
            }
            Stop::Stitched => {
                self.status.gap = None;
                self.resume_if_in_thread();
            }
            _ => {}
        }
    }

    fn leave_user_mode(&mut self) {
        if let Some(running) = self.running() {
            let (registers, hidden) = (self.cpu().registers().clone(), self.hidden_registers());
            self.status.scene.roster.park(running.thread, Parked { registers, hidden });
            self.status.user_until = Some(self.count());
        }
    }

    fn resume(&mut self) {
        let page_tables = self.cpu().system().page_tables();
        self.status.scene.roster.resume(page_tables);
        self.status.user_until = Some(u64::MAX);
    }

    fn resume_if_in_thread(&mut self) {
        if self.status.scene.starts_in_thread {
            self.resume();
        }
    }

    /// The trap that [`Stop::Entering`] announced, until it is delivered.
    pub(crate) fn entering(&self) -> Option<Trap> {
        self.status.entry.filter(|&(count, _)| count == self.count()).map(|(_, trap)| trap)
    }

    /// Whether the last kernel entry came without an attempt at the instruction that caused it.
    pub(crate) fn was_entry_imposed(&self) -> bool {
        self.status.scene.entry_imposed
    }

    /// Like [`Self::entering`], but also if [`Stop::Time`] has come before the announcement.
    pub(crate) fn next_trap(&self) -> Option<Trap> {
        match self.status.held {
            Some(Stop::Entering(trap)) => Some(trap),
            _ => self.entering(),
        }
    }

    /// The gap that [`Stop::Gap`] announced, until it is stitched.
    pub(crate) fn gap(&self) -> Option<Range<u64>> {
        self.status.gap.clone()
    }

    /// The recording.
    pub fn recording(&self) -> &Reader {
        &self.recording
    }

    /// What the recording replays.
    pub fn level(&self) -> Level {
        self.recording.header().level
    }

    /// The processor and its RAM. A process slice has a RAM of its own, with page tables that map
    /// every page with all rights.
    pub fn cpu(&self) -> &Cpu {
        match &self.source {
            Source::Original(original) => original.replayer.cpu(),
            Source::Excerpt(player) => &player.cpu,
        }
    }

    /// The processor, for guards, evictions and restoring RAM.
    pub fn cpu_mut(&mut self) -> &mut Cpu {
        match &mut self.source {
            Source::Original(original) => original.replayer.cpu_mut(),
            Source::Excerpt(player) => &mut player.cpu,
        }
    }

    /// The instructions since the replay was opened.
    pub fn count(&self) -> u64 {
        self.cpu().count()
    }

    /// The guest's time in nanoseconds. It moves only at kernel entries, returns, inputs, outputs,
    /// process events and gaps.
    pub fn time(&self) -> u64 {
        self.status.time
    }

    /// Fails with the reason if the recording cannot show its processes.
    pub fn require_processes(&self) -> Result<()> {
        require_processes(&self.recording)
    }

    /// Every process since the replay was opened, with its mappings.
    pub fn processes(&self) -> &ProcessTable {
        self.status.scene.roster.table()
    }

    /// The thread whose registers the processor has: from a return up to and including the next
    /// kernel entry or gap.
    pub fn running(&self) -> Option<RunningThread> {
        self.status.user_until.filter(|&until| self.count() <= until)?;
        self.processes().running()
    }

    /// A thread's user registers, now or as it last left them. Those of a thread that has ended
    /// remain until another one runs.
    pub fn registers(&self, thread: Tid) -> Option<&Registers> {
        match self.running() {
            Some(running) if running.thread == thread => Some(self.cpu().registers()),
            _ => self.parked(thread).map(|parked| &parked.registers),
        }
    }

    /// The processor's registers that were left out and have not been overwritten since.
    pub fn hidden_registers(&self) -> RegisterSet {
        still_hidden(self.cpu().registers(), self.status.scene.hidden_registers)
    }

    /// Those of a thread's [`registers`](Self::registers) whose values are not known.
    pub fn hidden_registers_of(&self, thread: Tid) -> RegisterSet {
        match self.running() {
            Some(running) if running.thread == thread => self.hidden_registers(),
            _ => self.parked(thread).map_or(RegisterSet::EMPTY, |parked| parked.hidden),
        }
    }

    pub(crate) fn parked(&self, thread: Tid) -> Option<&Parked> {
        self.status.scene.roster.parked(thread)
    }

    /// The top page table of a process. An excerpt knows it once the process has run, and a process
    /// slice still does after the process has ended, until another one runs.
    pub fn page_tables(&self, process: ProcessId) -> Option<PhysAddr> {
        let last = self.status.scene.roster.space(process);
        match &self.source {
            Source::Original(original) => {
                original.tracker()?.page_tables(self.cpu().ram(), process)
            }
            Source::Excerpt(player) if self.level() == Level::Process => {
                player.page_tables(last?.0)
            }
            Source::Excerpt(_) => self.processes().get(process)?.end.is_none().then_some(last?.1),
        }
    }

    /// Fills `bytes` from virtual memory, up to the first byte that is unmapped or not known, and
    /// returns how many it filled.
    pub fn read(&self, page_tables: PhysAddr, at: VirtAddr, bytes: &mut [u8]) -> usize {
        let ram = self.cpu().ram();
        for (at, part) in at.pieces(bytes.len()) {
            let read = ram.translate(page_tables, at).and_then(|translation| {
                let known = self.known().prefix(translation.phys, part.len());
                ram.read(translation.phys, &mut bytes[part.start..][..known])?;
                Some(known)
            });
            if read != Some(part.len()) {
                return part.start + read.unwrap_or(0);
            }
        }
        bytes.len()
    }

    /// Which bytes of RAM are the guest's.
    pub fn known(&self) -> &Known {
        &self.status.scene.known
    }

    /// What devices, injections and stitches wrote on the way to the last stop, whatever its kind.
    /// The observer was shown each beforehand, as the write of a device.
    pub fn injected(&self) -> &[Injected] {
        &self.status.scene.injected
    }

    /// The frames that stopped being known on the way to the last stop. They keep their bytes, and
    /// may become known again with no more than a small injection.
    pub fn hidden_frames(&self) -> &[Frame] {
        &self.status.scene.hidden_frames
    }

    /// Remembers the present stop. This is cheap, as the copy shares what does not change.
    pub fn save(&self) -> Saved {
        let source = match &self.source {
            Source::Original(original) => SavedSource::Original(Box::new(original.save())),
            Source::Excerpt(player) => SavedSource::Excerpt(Box::new(player.save())),
        };
        Saved { source, status: self.status.clone() }
    }

    /// Goes back or forth to a saved stop. The caller restores RAM.
    ///
    /// # Panics
    ///
    /// If `saved` is from the replay of another kind of recording.
    pub fn restore(&mut self, saved: &Saved) {
        match (&mut self.source, &saved.source) {
            (Source::Original(original), SavedSource::Original(saved)) => original.restore(saved),
            (Source::Excerpt(player), SavedSource::Excerpt(saved)) => player.restore(saved),
            _ => panic!("the saved state belongs to another replay"),
        }
        self.status.clone_from(&saved.status);
    }
}

impl Source {
    fn time(&self) -> u64 {
        match self {
            Self::Original(original) => original.replayer.time(),
            Self::Excerpt(player) => player.time(),
        }
    }
}

pub(crate) fn require_processes(recording: &Reader) -> Result<()> {
    match recording.header().level {
        Level::Process => Ok(()),
        Level::Machine => Profile::decode(&recording.header().kernel_profile)
            .map(drop)
            .map_err(|error| Error::NoProcesses(error.to_string())),
    }
}

/// Checks every checksum of a recording, replays it, and returns the number of instructions.
/// `progress` is told the guest's time as it passes.
pub fn verify(recording: &Reader, progress: &mut dyn FnMut(u64)) -> Result<u64> {
    recording.check()?;
    let mut replay = Replay::plain(recording)?;
    while replay.run(u64::MAX, &mut Unobserved)? != Stop::End {
        progress(replay.time());
    }
    Ok(replay.count())
}
