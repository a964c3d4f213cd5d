//! Replays an original recording: runs the machine to each event's position and applies it there.

mod cursor;
mod divergence;

use relog_cpu::{Cpu, Exit, Observer, Source, Target, Trap};
use relog_devices::{Board, Output};
use relog_recording::Reader;

pub use divergence::Divergence;

use cursor::Cursor;
use divergence::Instant;
use relog_machine::Vm;
use relog_machine::event::{Action, Event, Landmark, MAX_BURST, MachineState, Progress};
use relog_machine::log::Checkpoint;

/// Why [`Replayer::run`] returned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The count has reached the limit, and every event there has been applied.
    Limit,
    /// The time given to [`Replayer::stop_at_time`] has come.
    Time,
    /// The next instruction has a breakpoint.
    Breakpoint,
    /// The observer stopped the next instruction.
    Stopped,
    /// The next instruction uses a guarded register.
    Guarded,
    /// The next step delivers this trap.
    Entering(Trap),
    /// The processor is in user mode again.
    Returned,
    /// The last instruction read this value from outside.
    Supplied(Source, u64),
    /// An event was applied, or a device was set to work: the time, RAM or the arithmetic flags
    /// may have changed.
    Input,
    /// A device sent this.
    Output(Output),
    /// The recording ends here.
    End,
}

/// Where a replay is in its recording.
#[derive(Clone)]
struct Place {
    cursor: Cursor,
    /// The trap that has been reported and not delivered.
    entering: Option<Trap>,
    /// Where a fingerprint last matched.
    matched: Instant,
}

/// Everything about a replay but its RAM.
#[derive(Clone)]
pub struct Saved {
    state: MachineState,
    board: Board,
    count: u64,
    burst_start: u64,
    place: Place,
}

/// A replay of an original recording. Its instruction count starts at zero wherever it is opened.
pub struct Replayer {
    vm: Vm,
    place: Place,
    alarm: Option<u64>,
    /// The tick after which the processor seeks a landmark.
    seeking: Option<u64>,
}

impl Replayer {
    /// Starts at the last checkpoint at or before `time`, or else at the recording's start.
    pub fn open(recording: Reader, time: u64) -> Result<Self, Error> {
        let checkpoint = Checkpoint::before(&recording, time)?;
        let mut vm = Vm::from_state(&checkpoint.state)?;
        checkpoint
            .load_pages(|frame, page| vm.cpu.memory_mut().write(frame.address(), page).is_some())?;
        let matched = Instant { ticks: vm.ticks(), time: vm.time() };
        let place = Place { cursor: Cursor::new(checkpoint.batches()), entering: None, matched };
        Ok(Self { vm, place, alarm: None, seeking: None })
    }

    /// The processor and its memory.
    pub fn cpu(&self) -> &Cpu {
        &self.vm.cpu
    }

    /// The same, for breakpoints, guards and caches. Changing its state makes the replay diverge.
    pub fn cpu_mut(&mut self) -> &mut Cpu {
        &mut self.vm.cpu
    }

    /// The guest's time, in nanoseconds since boot.
    pub fn time(&self) -> u64 {
        self.vm.time()
    }

    /// Asks for one [`Stop::Time`], at the first instant that is not before `time`.
    pub fn stop_at_time(&mut self, time: Option<u64>) {
        self.alarm = time;
    }

    /// Saves everything but RAM.
    pub fn save(&self) -> Saved {
        let vm = &self.vm;
        Saved {
            state: vm.state(),
            board: vm.board.clone(),
            count: vm.cpu.count(),
            burst_start: vm.burst_start,
            place: self.place.clone(),
        }
    }

    /// Goes back, or ahead, to a saved state. The caller restores RAM.
    pub fn restore(&mut self, saved: &Saved) {
        self.vm.set_all_but_board(&saved.state);
        self.vm.board.clone_from(&saved.board);
        self.vm.cpu.set_count(saved.count);
        self.vm.burst_start = saved.burst_start;
        self.place.clone_from(&saved.place);
        self.end_search();
    }

    /// Runs until the count reaches `limit` or something happens.
    pub fn run(&mut self, limit: u64, observer: &mut dyn Observer) -> Result<Stop, Error> {
        self.advance(limit, false, observer)
    }

    /// Like a run of one instruction, whatever the breakpoints and guards.
    pub fn step(&mut self, observer: &mut dyn Observer) -> Result<Stop, Error> {
        self.advance(self.vm.cpu.count().saturating_add(1), true, observer)
    }

    fn advance(
        &mut self,
        limit: u64,
        stepping: bool,
        observer: &mut dyn Observer,
    ) -> Result<Stop, Error> {
        loop {
            if let Some(output) = self.vm.board.take_output() {
                return Ok(Stop::Output(output));
            }
            let arrived = self.vm.cpu.count() >= limit;
            if let Some(trap) = self.place.entering {
                if arrived {
                    return Ok(Stop::Limit);
                }
                self.place.entering = None;
                // After a triple fault, the recording ends.
                if self.vm.deliver(trap, observer).is_ok() && self.vm.is_user() {
                    return Ok(Stop::Returned);
                }
                continue;
            }
            if self.alarm.take_if(|time| *time <= self.vm.time()).is_some() {
                return Ok(Stop::Time);
            }
            let Some(distance) = self.distance_to_event()? else { return Ok(Stop::End) };
            if distance == 0 {
                match self.apply_event(observer)? {
                    true => return Ok(Stop::Input),
                    false => continue,
                }
            }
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
            } else if stepping {
                self.vm.step(observer)
            } else {
                let alarm = self
                    .alarm
                    .filter(|_| !self.vm.is_user())
                    .map_or(u64::MAX, |time| self.vm.count_at(time));
                self.vm.run(
                    limit.min(alarm).min(self.vm.cpu.count().saturating_add(distance)),
                    observer,
                )
            };
            return Ok(match exit {
                Exit::Write(Target::Mmio { .. }, _) => Stop::Input,
                Exit::Limit
                | Exit::Write(..)
                | Exit::Halt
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

    /// How many instructions can run before the next event needs another look: zero if it is due,
    /// and `None` at the end of the recording.
    #[inline]
    fn distance_to_event(&mut self) -> Result<Option<u64>, Error> {
        let ticks = self.vm.ticks();
        while self.place.cursor.peek().is_none() {
            if self.place.cursor.has_entry_flags() {
                return Err(self.diverged("the recording entered the kernel more often"));
            }
            if !self.place.cursor.next_batch(ticks)? {
                break;
            }
        }
        let Some(Event { position, .. }) = self.place.cursor.peek() else { return Ok(None) };
        let distance =
            match (position.ticks.checked_sub(ticks), self.vm.is_user(), &position.progress) {
                (None, ..) => None,
                (Some(0), false, Progress::Kernel) => Some(0),
                (Some(ahead), false, Progress::Read) => Some(ahead.saturating_add(Cpu::SLACK)),
                (Some(0), false, _) | (Some(0), true, Progress::Kernel) => None,
                (Some(ahead), false, _) => Some(ahead),
                (Some(0), true, Progress::Count(count)) => {
                    count.min(&MAX_BURST).checked_sub(self.vm.burst())
                }
                (Some(0), true, Progress::Landmark(landmark)) => {
                    if self.seeking.replace(ticks) != Some(ticks) {
                        self.vm.cpu.seek(Some(landmark.sought()));
                    }
                    return match search(&mut self.vm, landmark) {
                        None => Err(self.diverged("no state matched a landmark")),
                        distance => Ok(distance),
                    };
                }
                (Some(_), true, _) => {
                    MAX_BURST.checked_sub(self.vm.burst()).filter(|&left| left > 0)
                }
            };
        distance.map(Some).ok_or_else(|| self.diverged("the guest ran past the next event"))
    }

    fn end_search(&mut self) {
        if self.seeking.take().is_some() {
            self.vm.cpu.seek(None);
        }
    }

    /// Applies the event that is due, and says whether it changed anything.
    fn apply_event(&mut self, observer: &mut dyn Observer) -> Result<bool, Error> {
        let batch = self.place.cursor.batch.clone();
        let Event { position, action } = &batch.events[self.place.cursor.event];
        let mut changed = true;
        if let Action::Check(recorded) = action {
            let replayed = self.vm.check(recorded.pages.len());
            if replayed != *recorded {
                let what = divergence::describe(recorded, &replayed, self.vm.cpu.ram());
                return Err(self.diverged(what));
            }
            (self.place.matched, changed) = (self.instant(), false);
        }
        if let Progress::Landmark(landmark) = &position.progress {
            self.vm.cpu.set_arithmetic_flags(landmark.flags);
            self.end_search();
            (self.place.matched, changed) = (self.instant(), true);
        }
        self.vm.apply(action, false, observer);
        self.place.cursor.event += 1;
        if self.place.cursor.peek().is_none() && self.vm.time() != batch.time {
            return Err(self.diverged("the recording has another time"));
        }
        Ok(changed)
    }

    fn read(&mut self, source: Source, observer: &mut dyn Observer) -> Result<Stop, Error> {
        let here = |event: &&Event| {
            event.position.ticks == self.vm.ticks() && event.position.progress == Progress::Read
        };
        let action = self.place.cursor.peek().filter(here).map(|event| &event.action);
        let random = match (source, action) {
            (Source::Random, Some(&Action::Random(value))) => value,
            (Source::Clock, Some(correction @ Action::Clock(_))) => {
                self.vm.apply(correction, true, observer);
                0
            }
            (Source::Clock | Source::Device(_), None) => 0,
            _ => return Err(self.diverged("the recording read something else here")),
        };
        self.place.cursor.event += usize::from(action.is_some());
        Ok(Stop::Supplied(source, self.vm.read(source, random)))
    }

    fn enter(&mut self, trap: Trap) -> Result<Stop, Error> {
        let flags = self.place.cursor.take_entry_flags();
        let flags =
            flags.ok_or_else(|| self.diverged("the recording entered the kernel less often"))?;
        self.vm.cpu.set_arithmetic_flags(flags);
        self.place.entering = Some(trap);
        Ok(Stop::Entering(trap))
    }

    fn instant(&self) -> Instant {
        Instant { ticks: self.vm.ticks(), time: self.vm.time() }
    }

    #[cold]
    fn diverged(&self, what: impl Into<String>) -> Error {
        let (matched, rip) = (self.place.matched, self.vm.cpu.registers().rip);
        Box::new(Divergence { matched, at: self.instant(), rip, what: what.into() }).into()
    }
}

/// Zero if the machine is at the landmark, or else how much further it can be, if any.
fn search(vm: &mut Vm, landmark: &Landmark) -> Option<u64> {
    let registers = vm.cpu.registers();
    let found = registers.rip == landmark.rip
        && registers.fingerprint() == landmark.fingerprint.registers
        && vm.fingerprint() == landmark.fingerprint;
    let ceiling = 1u64.checked_shl(landmark.ceiling.into()).unwrap_or(u64::MAX).min(MAX_BURST);
    if found { Some(0) } else { ceiling.checked_sub(vm.burst()).filter(|&left| left > 0) }
}

/// Why the replay of an original cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The machine cannot be made.
    #[error(transparent)]
    Machine(#[from] relog_machine::Error),
    /// The recording cannot be read.
    #[error(transparent)]
    Recording(#[from] relog_recording::Error),
    /// The replay left the recorded path.
    #[error(transparent)]
    Diverged(#[from] Box<Divergence>),
}
