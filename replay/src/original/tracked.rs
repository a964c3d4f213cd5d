//! The replay of an original recording, with its processes followed from outside.

use std::collections::VecDeque;

use relog_cpu::{Cpu, Trap, VirtAddr};
use relog_introspect::{Process, ProcessEvent, ProcessTable, Profile, Tracker};
use relog_recording::Reader;

use super::{Extent, Player, SavedPlayer};
use crate::observe::{InformedObserver, Informing};
use crate::registers::floating_point;
use crate::state::{ReplayState, RunLimit};
use crate::thread_table::{Parked, ThreadTable};
use crate::{Error, Result, Stop, Timestamp};

/// A [`Player`], and a tracker that learns of processes at breakpoints in the kernel: its hooks.
pub(crate) struct TrackedPlayer {
    pub(super) player: Player,
    recording: Reader,
    /// The caller's breakpoints, as opposed to the tracker's.
    breakpoints: Vec<VirtAddr>,
    hooks: Vec<VirtAddr>,
    tracking: Tracking,
}

/// A tracked player without its RAM and breakpoints.
pub(crate) struct SavedTracked {
    player: SavedPlayer,
    tracking: Tracking,
}

#[derive(Clone, Default)]
struct Tracking {
    tracker: Option<Tracker>,
    /// The count at which the tracker last saw one of its breakpoints.
    hooked: Option<u64>,
    /// Stops at the present count that are yet to be reported.
    queue: VecDeque<Stop>,
}

impl TrackedPlayer {
    pub fn open(recording: &Reader, from: u64) -> Result<Self> {
        let player = Player::open(recording, from)?;
        let (breakpoints, hooks, tracking) = Default::default();
        Ok(Self { player, recording: recording.clone(), breakpoints, hooks, tracking })
    }

    /// Like [`Player::reopen`]. It no longer follows processes.
    pub fn reopen(&mut self, from: u64) -> Result<()> {
        self.tracking = Tracking::default();
        self.player.reopen(&self.recording, from)
    }

    pub fn cpu(&self) -> &Cpu {
        &self.player.vm.cpu
    }

    pub fn cpu_mut(&mut self) -> &mut Cpu {
        &mut self.player.vm.cpu
    }

    /// The position, and the time on the machine's clock.
    pub fn now(&self) -> Timestamp {
        super::timestamp(&self.player.vm)
    }

    #[inline]
    pub fn ahead(&self) -> crate::Ahead {
        let Player { vm, playback, .. } = &self.player;
        let is_interrupted = || {
            let has_timer = vm.board.deadline().is_some_and(|due| due <= vm.time());
            has_timer || vm.board.interrupt_pending() || vm.board.processors().nmi_pending()
        };
        let in_burst = vm.is_user() && playback.entering.is_none() && !is_interrupted();
        crate::Ahead::of(playback.cursor.peek(), in_burst.then(|| vm.ticks()))
    }

    /// Finds the processes that exist, and follows them from now on if the kernel allows it.
    pub fn follow_processes(&mut self, threads: &mut ThreadTable) {
        let Some(tracker) = self.find_processes(threads, false) else { return };
        let table = threads.table().clone();
        self.adopt(tracker, &table, threads);
    }

    /// Makes the replay end where the next segment starts.
    pub fn keep_to_segment(&mut self) {
        self.player.playback.extent = Extent::OneSegment;
        self.tracking.tracker.iter_mut().for_each(Tracker::report_unseen_exits);
    }

    /// The segment at whose start the replay has ended.
    pub fn reached_segment(&self) -> Option<usize> {
        match self.player.playback.extent {
            Extent::Reached(segment) => Some(segment),
            Extent::WholeLog | Extent::OneSegment => None,
        }
    }

    /// Goes on with a new tracker, which has found the processes in `table`.
    fn adopt(&mut self, tracker: Tracker, table: &ProcessTable, threads: &mut ThreadTable) {
        let ram = self.cpu().ram();
        for process in table.processes() {
            for &thread in &process.threads {
                if let Some(registers) = tracker.saved_registers(ram, process.id, thread) {
                    threads.park(thread, Parked { registers, hidden: floating_point() });
                }
            }
        }
        self.hooks = tracker.breakpoints().collect();
        self.tracking.tracker = Some(tracker);
        self.set_breakpoints(self.breakpoints.clone());
    }

    /// Queues what has become of the processes in a gap that was just crossed.
    fn catch_up(&mut self, state: &mut ReplayState) {
        state.threads.cross_gap();
        state.starts_in_thread = self.cpu().system().is_user();
        self.tracking.queue.push_back(Stop::Input);
        let mut found = ThreadTable::default();
        if self.tracking.tracker.is_some()
            && let Some(tracker) = self.find_processes(&mut found, false)
        {
            let events = found.table().catch_up(state.threads.table());
            self.tracking.queue.extend(events.into_iter().map(Stop::Process));
            self.adopt(tracker, found.table(), &mut state.threads);
        }
    }

    /// Why a part of the log was last left out.
    pub fn loss(&self) -> Option<&str> {
        self.player.playback.loss.as_deref()
    }

    /// Leaves out the log up to the next sound checkpoint.
    pub fn give_up_interval(&mut self, cause: &str) -> Result<()> {
        self.player.playback.loss = Some(cause.into());
        self.player.break_off()
    }

    fn find_processes(&self, threads: &mut ThreadTable, even_in_kernel: bool) -> Option<Tracker> {
        let profile = Profile::decode(&self.recording.header().kernel_profile).ok()?;
        let (cpu, mut tracker, mut events) = (self.cpu(), Tracker::new(profile), vec![]);
        tracker.start(cpu.ram(), &mut events);
        if even_in_kernel || cpu.system().is_user() {
            tracker.user_return(cpu.ram(), cpu.registers(), &mut events);
        }
        events.iter().for_each(|event| threads.apply(self.now().time, event));
        Some(tracker)
    }

    pub fn tracker(&self) -> Option<&Tracker> {
        self.tracking.tracker.as_ref()
    }

    pub fn set_breakpoints(&mut self, breakpoints: Vec<VirtAddr>) {
        self.player.vm.cpu.set_breakpoints(breakpoints.iter().chain(&self.hooks).copied());
        self.breakpoints = breakpoints;
    }

    pub fn save(&self) -> SavedTracked {
        SavedTracked { player: self.player.save(), tracking: self.tracking.clone() }
    }

    pub fn restore(&mut self, saved: &SavedTracked) {
        self.player.restore(&saved.player);
        self.tracking.clone_from(&saved.tracking);
    }

    /// Like [`Player::next`], with the events of processes before the stop that revealed them.
    pub fn next(
        &mut self,
        limit: RunLimit,
        state: &mut ReplayState,
        observer: &mut impl InformedObserver,
    ) -> Result<Stop> {
        loop {
            if limit.step && self.tracking.queue.is_empty() {
                self.run_hook();
            }
            if let Some(stop) = self.tracking.queue.pop_front() {
                return Ok(stop);
            }
            let devices = Some((&mut state.injected, &mut state.disk_transfers));
            let observer = &mut Informing { observer, known: &state.known, devices };
            let stop = self.player.next(limit, observer);
            let stop = stop.map_err(|error| self.name_process(error, &state.threads))?;
            self.tell_tracker(&stop);
            if let Stop::Stitched = stop {
                self.catch_up(state);
            }
            if !self.is_only_hook(&stop) {
                if self.tracking.queue.is_empty() {
                    return Ok(stop);
                }
                self.tracking.queue.push_back(stop);
            } else if !state.injected.is_empty() {
                // Whatever a device wrote is reported before another instruction runs.
                self.tracking.queue.push_back(Stop::Input);
            }
        }
    }

    fn tell_tracker(&mut self, stop: &Stop) {
        match stop {
            Stop::Breakpoint => self.run_hook(),
            Stop::Entering(Trap::Syscall) => {
                self.track(|tracker, cpu, _| tracker.system_call(cpu.registers()));
            }
            Stop::Returned => self.track(|tracker, cpu, events| {
                tracker.user_return(cpu.ram(), cpu.registers(), events);
            }),
            _ => {}
        }
    }

    /// Whether `stop` is for a breakpoint that the caller did not set.
    fn is_only_hook(&self, stop: &Stop) -> bool {
        let rip = VirtAddr(self.cpu().registers().rip);
        matches!(stop, Stop::Breakpoint)
            && self.hooks.contains(&rip)
            && !self.breakpoints.contains(&rip)
    }

    /// Shows the tracker the next instruction, once, if it has a breakpoint there.
    fn run_hook(&mut self) {
        let (cpu, count) = (self.cpu(), self.cpu().count());
        let at_hook =
            self.hooks.contains(&VirtAddr(cpu.registers().rip)) && !cpu.system().is_user();
        if at_hook && self.tracking.hooked != Some(count) {
            self.tracking.hooked = Some(count);
            self.track(|tracker, cpu, events| {
                tracker.breakpoint(cpu.ram(), cpu.registers(), events);
            });
        }
    }

    fn track(&mut self, tell: impl FnOnce(&mut Tracker, &Cpu, &mut Vec<ProcessEvent>)) {
        if let Some(tracker) = &mut self.tracking.tracker {
            let mut events = Vec::new();
            tell(tracker, &self.player.vm.cpu, &mut events);
            self.tracking.queue.extend(events.into_iter().map(Stop::Process));
        }
    }

    /// Names the process, which costs nothing until the replay has failed.
    pub(super) fn name_process(&self, error: Error, followed: &ThreadTable) -> Error {
        let Error::Diverged(mut divergence) = error else { return error };
        let (cpu, mut threads) = (self.cpu(), ThreadTable::default());
        let tracker = self.find_processes(&mut threads, true);
        // The kernel idles, and runs its own threads, on the page tables of the last process.
        let lent_page_tables = || {
            let (tracker, in_use) = (tracker?, Some(cpu.system().page_tables()));
            let mut processes = threads.table().processes().iter();
            processes.find(|process| tracker.page_tables(cpu.ram(), process.id) == in_use)
        };
        let process = threads.table().last_running().or_else(lent_page_tables);
        let process = process.or(followed.table().last_running());
        divergence.process = process.map(Process::label);
        Error::Diverged(divergence)
    }
}
