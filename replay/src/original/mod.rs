//! Replays an original recording: runs the machine to each event in its log, and applies it there.
//!
//! [`Player`] knows only the machine. `tracked` adds the processes, which it follows from outside.
//! `gap` goes on at a later checkpoint where the log breaks off, and `examine` checks everything.

mod cursor;
mod divergence;
mod examine;
mod gap;
mod stale_calls;
mod tracked;

use std::sync::Arc;

use relog_cpu::{Cpu, Exit, Gate, Observer, Source, Target, Trap, Unobserved};
use relog_devices::{Board, Transcript};
use relog_machine::event::{Action, Event, Landmark, MAX_BURST, MachineState, Progress, Scope};
use relog_machine::log::Checkpoint;
use relog_machine::{QuietReads, Vm};
use relog_recording::{IndexEntry, Reader};

use crate::state::RunLimit;
use crate::{Divergence, Error, Output, Position, Result, Stop, Timestamp, segment};
use cursor::{Cursor, NextBatch};
pub(crate) use examine::Examiner;
use gap::Gap;
pub(crate) use tracked::{SavedTracked, TrackedPlayer};

/// The machine of an original and its log. Its count starts at zero wherever it is opened.
struct Player {
    vm: Vm,
    playback: Playback,
    /// The tick after which the processor seeks a landmark.
    seeking: Option<u64>,
}

/// How much of the log has been played.
#[derive(Clone)]
struct Playback {
    cursor: Cursor,
    /// The trap that has been reported and not delivered.
    entering: Option<Trap>,
    /// Where a fingerprint last matched.
    matched: Timestamp,
    /// The gap that follows the cursor's last event.
    gap: Option<Gap>,
    /// Why a part of the log was last left out.
    loss: Option<Arc<str>>,
    extent: Extent,
}

impl Playback {
    /// For a machine that has loaded `checkpoint` in order to start at `time`.
    fn new(recording: &Reader, time: u64, checkpoint: &Checkpoint, vm: &Vm) -> Self {
        let cursor = Cursor::new(checkpoint.batches());
        let starts_late = recording.state_before(time).is_some_and(|first| first.time < vm.time());
        let loss =
            recording.damage().first().filter(|_| starts_late).map(|it| it.to_string().into());
        let (matched, extent) = (timestamp(vm), Extent::WholeLog);
        Self { cursor, entering: None, matched, gap: None, loss, extent }
    }
}

/// How far a player goes.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    WholeLog,
    OneSegment,
    /// It has come to the start of this segment, and waits there.
    Reached(usize),
}

/// A player without its RAM.
struct SavedPlayer {
    state: MachineState,
    board: Board,
    count: u64,
    burst_start: u64,
    deferred_at: Option<u64>,
    playback: Playback,
}

/// Where the next event of the log lies.
enum NextEvent {
    Due,
    /// This many instructions can run before it needs another look.
    Ahead(u64),
    /// The log has ended.
    None,
}

/// What an event did to the machine.
enum Effect {
    Changed,
    OnlyChecked,
    Raised(Trap),
}

/// Where the machine is, compared with a landmark.
enum Search {
    Found,
    Within(u64),
    Overshot,
}

/// The position of the last checkpoint at or before `time`, or else of the start.
pub(crate) fn checkpoint_position(recording: &Reader, time: u64) -> Result<Position> {
    // A checkpoint follows a check, which in user mode makes a tick.
    Ok(Position::from_ticks(Checkpoint::before(recording, time)?.state.ticks, 0))
}

/// The time of the last checkpoint before `position`, or else of the start.
pub(crate) fn checkpoint_time_before(recording: &Reader, position: Position) -> Result<u64> {
    // The file's index lists only times, so this is a binary search of the checkpoints themselves.
    let (mut candidates, mut best) = (recording.states(), 0);
    while let Some(middle) = candidates.get(candidates.len() / 2) {
        if checkpoint_position(recording, middle.time)? < position {
            best = middle.time;
            candidates = &candidates[candidates.len() / 2 + 1..];
        } else {
            candidates = &candidates[..candidates.len() / 2];
        }
    }
    Ok(best)
}

impl Player {
    /// Starts at the last sound checkpoint at or before `time`, or else at the first.
    fn open(recording: &Reader, time: u64) -> Result<Self> {
        let checkpoint = Checkpoint::sound_near(recording, time)?;
        let mut vm = Vm::from_state(&checkpoint.state)?;
        checkpoint
            .load_pages(|frame, page| vm.cpu.memory_mut().write(frame.address(), page).is_some())?;
        let playback = Playback::new(recording, time, &checkpoint, &vm);
        Ok(Self { vm, playback, seeking: None })
    }

    /// Goes to where [`open`](Self::open) would start, and keeps its RAM and its translated code.
    fn reopen(&mut self, recording: &Reader, time: u64) -> Result<()> {
        let checkpoint = Checkpoint::sound_near(recording, time)?;
        self.load(&checkpoint, &mut Unobserved)?;
        self.playback = Playback::new(recording, time, &checkpoint, &self.vm);
        Ok(())
    }

    fn save(&self) -> SavedPlayer {
        let vm = &self.vm;
        SavedPlayer {
            state: vm.state(),
            board: vm.board.clone(),
            count: vm.cpu.count(),
            burst_start: vm.burst_start,
            deferred_at: vm.deferred_at,
            playback: self.playback.clone(),
        }
    }

    fn restore(&mut self, saved: &SavedPlayer) {
        self.vm.set_all_but_board(&saved.state);
        self.vm.board.clone_from(&saved.board);
        self.vm.cpu.set_count(saved.count);
        (self.vm.burst_start, self.vm.deferred_at) = (saved.burst_start, saved.deferred_at);
        self.playback.clone_from(&saved.playback);
        self.end_search();
    }

    /// Runs to the next stop, which is [`Stop::Limit`] at `limit`.
    fn next(&mut self, limit: RunLimit, observer: &mut dyn Observer) -> Result<Stop> {
        loop {
            if let Some(output) = self.vm.board.take_output() {
                match printed(&output) {
                    Some(output) => return Ok(Stop::Output(output)),
                    None => continue,
                }
            }
            let at_position = limit.position.map_or(u64::MAX, |target| self.limit_for(target));
            let last = limit.count.min(at_position);
            let arrived = self.vm.cpu.count() >= last;
            if let Some(trap) = self.playback.entering {
                if arrived {
                    return Ok(Stop::Limit);
                }
                self.playback.entering = None;
                // After a triple fault, the recording ends.
                let delivered = self.vm.deliver(trap, observer);
                if delivered.is_ok() && self.vm.is_user() {
                    return Ok(Stop::Returned);
                }
                continue;
            }
            let distance = match self.next_event()? {
                NextEvent::Ahead(distance) => distance,
                NextEvent::Due if arrived && self.is_switch_next() => return Ok(Stop::Limit),
                NextEvent::Due => match self.apply_event(observer)? {
                    Effect::Raised(trap) => return self.enter(trap),
                    Effect::Changed => return Ok(Stop::Input),
                    Effect::OnlyChecked => continue,
                },
                NextEvent::None if arrived && self.playback.gap.is_some() => {
                    return Ok(Stop::Limit);
                }
                NextEvent::None => return self.after_last_event(observer),
            };
            let interrupted = self.vm.interrupt_is_due();
            if self.vm.halted && !interrupted {
                self.vm.idle().ok_or_else(|| self.diverged("the guest waits for ever"))?;
                continue;
            }
            if arrived {
                return Ok(Stop::Limit);
            }
            let exit = if interrupted {
                Exit::Trap(self.vm.acknowledge())
            } else if limit.step {
                self.vm.step(observer)
            } else if let Some(exit) = self.run_across(limit, distance, observer) {
                exit
            } else {
                let next_look = self.vm.cpu.count().saturating_add(distance);
                let reads = self.quiet_reads(limit);
                if limit.is_rough
                    && limit.count.saturating_add(Cpu::SLACK) < next_look.min(at_position)
                {
                    self.vm.run_about(limit.count, reads, observer)
                } else {
                    self.vm.run_reading(last.min(next_look), reads, observer)
                }
            };
            return Ok(match exit {
                Exit::Write(Target::Mmio { .. }, _) => Stop::Input,
                Exit::Limit
                | Exit::Write(..)
                | Exit::Halt
                | Exit::Pause
                | Exit::Interruptible
                | Exit::Candidate => continue,
                Exit::Read(source) => self.read(source, observer)?,
                Exit::Trap(trap) => self.enter(trap)?,
                Exit::Returned => Stop::Returned,
                Exit::Breakpoint => Stop::Breakpoint,
                Exit::Stopped => Stop::Stopped,
                Exit::Guarded => Stop::Guarded,
            });
        }
    }

    /// Runs through the system calls that come well before the next event, if the client does not want them.
    #[inline]
    fn run_across(
        &mut self,
        limit: RunLimit,
        distance: u64,
        observer: &mut dyn Observer,
    ) -> Option<Exit> {
        let cursor = &mut self.playback.cursor;
        let event = cursor.peek().filter(|_| !limit.reports_calls && limit.position.is_none())?;
        let room = distance.min(event.point.ticks.saturating_sub(self.vm.ticks()));
        let mut gate = Gate::imposing(cursor.entry_flags());
        let exit = self.vm.run_across(room, QuietReads::ALL, &mut gate, observer);
        cursor.pass_entries(gate.calls().len());
        exit
    }

    /// The reads of the clock that come before the next event, if the client does not want them.
    #[inline]
    fn quiet_reads(&self, limit: RunLimit) -> QuietReads {
        let event = self
            .playback
            .cursor
            .peek()
            .filter(|_| !limit.reports_clock && limit.position.is_none());
        let ahead = event.map_or(0, |event| event.point.ticks.saturating_sub(self.vm.ticks()));
        match self.vm.is_user() {
            // The read that makes the event's tick must end the run.
            true => QuietReads { most: ahead.saturating_sub(1), until: u64::MAX },
            false => {
                QuietReads { most: u64::MAX, until: self.vm.cpu.count().saturating_add(ahead) }
            }
        }
    }

    /// A count up to which the processor can run without passing `target`. It holds for one run,
    /// since a run ends at a change of mode, and in user mode at every tick.
    fn limit_for(&self, target: Position) -> u64 {
        let (ticks, burst) = target.ticks_and_burst();
        let distance = if timestamp(&self.vm).position >= target {
            0
        } else if !self.vm.is_user() {
            (ticks - self.vm.ticks()).max(1)
        } else if ticks == self.vm.ticks() {
            burst.saturating_sub(self.vm.burst()).max(1)
        } else {
            u64::MAX
        };
        self.vm.cpu.count().saturating_add(distance)
    }

    #[inline]
    fn next_event(&mut self) -> Result<NextEvent> {
        let ticks = self.vm.ticks();
        while self.playback.cursor.peek().is_none() {
            if let Extent::Reached(_) = self.playback.extent {
                break;
            }
            if !self.playback.cursor.entry_flags().is_empty() {
                return Err(self.diverged("the recording entered the kernel more often"));
            }
            match self.playback.cursor.next_batch(ticks) {
                Ok(NextBatch::Loaded) => {}
                Ok(NextBatch::Checkpoint(entry)) => self.pass_checkpoint(entry),
                Ok(NextBatch::Gap) => self.break_off()?,
                Ok(NextBatch::None) => break,
                Err(error) => self.pass_damage(error)?,
            }
        }
        let Some(Event { point, .. }) = self.playback.cursor.peek() else {
            return Ok(NextEvent::None);
        };
        let distance = match (point.ticks.checked_sub(ticks), self.vm.is_user(), &point.progress) {
            (None, ..) => None,
            (Some(0), false, Progress::Kernel) => Some(0),
            (Some(ahead), false, Progress::Read) => Some(ahead.saturating_add(Cpu::SLACK)),
            (Some(0), false, _) | (Some(0), true, Progress::Kernel) => None,
            (Some(ahead), false, _) => Some(ahead),
            (Some(0), true, Progress::Count(count)) => {
                count.min(&MAX_BURST).checked_sub(self.vm.burst())
            }
            (Some(0), true, Progress::Landmark(landmark)) => {
                if self.seeking != Some(ticks) {
                    self.seeking = Some(ticks);
                    self.vm.cpu.seek(Some(landmark.sought()));
                }
                match search(&mut self.vm, landmark) {
                    Search::Found => Some(0),
                    Search::Within(distance) => Some(distance),
                    Search::Overshot => {
                        return Err(self.diverged("no state matched a landmark"));
                    }
                }
            }
            (Some(_), true, _) => MAX_BURST.checked_sub(self.vm.burst()).filter(|&left| left > 0),
        };
        match distance {
            Some(0) => Ok(NextEvent::Due),
            Some(distance) => Ok(NextEvent::Ahead(distance)),
            None => Err(self.diverged("the guest ran past the next event")),
        }
    }

    /// Ends a segment, if the player is to and the next one starts at this checkpoint.
    #[cold]
    fn pass_checkpoint(&mut self, entry: IndexEntry) {
        if self.playback.extent == Extent::OneSegment
            && let Some(batches) = &self.playback.cursor.batches
            && let Some(next) = segment::starting_at(batches.file(), entry)
        {
            self.playback.extent = Extent::Reached(next);
            self.playback.matched = timestamp(&self.vm);
        }
    }

    fn end_search(&mut self) {
        if self.seeking.is_some() {
            self.seeking = None;
            self.vm.cpu.seek(None);
        }
    }

    /// A switch counts as an instruction, so a limit comes before it.
    fn is_switch_next(&self) -> bool {
        self.playback.cursor.peek().is_some_and(|event| matches!(event.action, Action::Switch(_)))
    }

    /// Applies the event that is due.
    fn apply_event(&mut self, observer: &mut dyn Observer) -> Result<Effect> {
        let batch = self.playback.cursor.batch.clone();
        let Event { point, action } = &batch.events[self.playback.cursor.event];
        if point.vcpu != self.vm.running() || !self.vm.allows(action) {
            return Err(self.diverged("the recording has its vCPUs in another state"));
        }
        let mut effect = Effect::Changed;
        if let Action::Check(recorded) = action {
            let replayed = self.vm.check_like(recorded);
            if replayed != *recorded {
                let what = divergence::describe(recorded, &replayed, &self.vm);
                return Err(self.diverged(what));
            }
            self.playback.matched = timestamp(&self.vm);
            effect = Effect::OnlyChecked;
        }
        if let Progress::Landmark(landmark) = &point.progress {
            self.vm.cpu.set_arithmetic_flags(landmark.flags);
            self.end_search();
            if landmark.scope == Scope::ALL {
                self.playback.matched = timestamp(&self.vm);
            }
            effect = Effect::Changed;
        }
        if let Action::Switch(next) = *action {
            effect = Effect::Raised(Trap::Switch(next));
        }
        self.vm.apply(action, false, observer);
        self.playback.cursor.event += 1;
        if self.playback.cursor.peek().is_none() && self.vm.time() != batch.time {
            return Err(self.diverged("the recording has another time"));
        }
        Ok(effect)
    }

    fn read(&mut self, source: Source, observer: &mut dyn Observer) -> Result<Stop> {
        let here = |event: &&Event| {
            event.point.ticks == self.vm.ticks() && event.point.progress == Progress::Read
        };
        let action = self.playback.cursor.peek().filter(here).map(|event| &event.action);
        let random = match (source, action) {
            (Source::Random, Some(&Action::Random(value))) => value,
            (Source::Clock, Some(correction @ Action::Clock(_))) => {
                self.vm.apply(correction, true, observer);
                0
            }
            (Source::Clock | Source::Device(_), None) => 0,
            _ => return Err(self.diverged("the recording read something else here")),
        };
        self.playback.cursor.event += usize::from(action.is_some());
        Ok(Stop::Supplied(source, self.vm.read(source, random)))
    }

    fn enter(&mut self, trap: Trap) -> Result<Stop> {
        let flags = self.playback.cursor.take_entry_flags();
        let flags =
            flags.ok_or_else(|| self.diverged("the recording entered the kernel less often"))?;
        self.vm.cpu.set_arithmetic_flags(flags);
        self.playback.entering = Some(trap);
        Ok(Stop::Entering(trap))
    }

    #[cold]
    fn diverged(&self, difference: impl Into<String>) -> Error {
        Error::Diverged(Box::new(Divergence {
            matched: self.playback.matched,
            failed: timestamp(&self.vm),
            rip: self.vm.cpu.registers().rip,
            difference: difference.into(),
            process: None,
        }))
    }
}

fn timestamp(vm: &Vm) -> Timestamp {
    // In kernel mode each instruction is a tick, and the burst means nothing.
    let burst = if vm.is_user() { vm.burst() } else { 0 };
    Timestamp { position: Position::from_ticks(vm.ticks(), burst), time: vm.time() }
}

fn search(vm: &mut Vm, landmark: &Landmark) -> Search {
    let registers = vm.cpu.registers();
    if registers.rip == landmark.rip
        && registers.fingerprint() == landmark.fingerprint.registers
        && vm.fingerprint(&landmark.scope) == landmark.fingerprint
    {
        return Search::Found;
    }
    match landmark.reach().saturating_sub(vm.burst()) {
        0 => Search::Overshot,
        left => Search::Within(left),
    }
}

/// The text in a device's output, if it is text.
fn printed(output: &relog_devices::Output) -> Option<Output> {
    let (stream, bytes) = Transcript::default().sort(output)?;
    let ranges = match output {
        relog_devices::Output::Console(console) => &console.ranges[..],
        _ => &[],
    };
    let ranges = ranges.iter().map(|range| (range.start, range.length as usize)).collect();
    Some(Output { stream, bytes: bytes.to_vec(), ranges })
}
