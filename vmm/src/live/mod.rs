//! Runs a guest against the outside world. `door` is the only way from there into the machine.

mod account;
mod alarm;
mod audit;
mod checkpoints;
mod checks;
mod crossing;
mod door;
mod holds;
mod kvm_runner;
mod landing;
mod landmark;
mod landmark_budget;
mod limits;
mod parallel;
mod preemption;
mod rounds;
mod sharing;
mod turns;

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use relog_cpu::{Cpu, Exit, Profile, Trap, Unobserved, VirtAddr};
use relog_devices::{Board, Ending, Input, Output};
use relog_recording::wire::{ToWire, v1};
use relog_recording::{Activity, Header, encoded};

pub use account::ProcessNamer;
pub use alarm::Stopper;
pub use rounds::Seeder;

use crate::Error;
use crate::boot::{self, BootImage};
use crate::host::{Host, Report};
use crate::kvm::{Choice, Engine, Pacing};
use crate::log::{self, Saver, Writer};
use account::Account;
use alarm::Alarm;
use audit::{Audit, BurstEnd};
use checks::Rotation;
use holds::Holds;
use kvm_runner::KvmRunner;
use limits::{Limits, Outlook};
use parallel::Parallel;
use preemption::Prompt;
use relog_machine::Vm;
use relog_machine::event::CLOCK_STEP;
use rounds::Rounds;
use turns::{Turn, TurnEnd, Turns};

/// The translator looks at the outside world after this many instructions.
const QUANTUM: u64 = 100_000;
/// A panicked kernel gets this long to finish its message and reset the machine, in nanoseconds.
const PANIC_GRACE: u64 = 1_000_000_000;

/// Whether user code runs in KVM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accel {
    /// If KVM can be used; a warning is logged if not.
    Auto,
    /// Yes, or the machine does not start.
    Kvm,
    /// No, everything runs in the translator.
    Soft,
}

impl Accel {
    pub(crate) fn start(self, cpu: &mut Cpu) -> Result<Option<(Engine, Pacing)>, Error> {
        Ok(match self {
            Self::Soft => None,
            Self::Kvm => Some(Engine::new(cpu)?),
            Self::Auto => Engine::new(cpu).inspect_err(|error| tracing::warn!("{error}")).ok(),
        })
    }
}

/// Is shown the processor at a breakpoint, and the guest's time. It must not wait.
pub type BreakpointHandler = Box<dyn FnMut(&Cpu, u64) + Send>;

/// A guest with its devices and the host behind them.
pub struct Machine {
    kvm: Option<KvmRunner>,
    parallel: Option<Box<Parallel>>,
    vm: Vm,
    prompt: Prompt,
    limits: Limits,
    turns: Turns,
    holds: Option<Holds>,
    rounds: Option<Rounds>,

    audit: Option<Audit>,
    host: Host,
    writer: Option<Writer>,
    alarm: Arc<Alarm>,
    /// The host's instant at which the guest's time was zero.
    epoch: Instant,
    /// An input that the host has given and the guest has not had yet.
    held: Option<Input>,
    /// The host's time at which the current batch began, and at which checkpoints next get a turn.
    batch_began: u64,
    next_copy: u64,
    /// The host's time at which the run ends.
    end: u64,
    rotation: Rotation,
    account: Account,
    on_breakpoint: BreakpointHandler,
}

impl Machine {
    /// Tries whether this host can run the KVM engine.
    pub fn probe_kvm() -> Result<(), Error> {
        const SOME_RAM: u64 = 1 << 20;
        let mut cpu = Cpu::new(Profile::host(), SOME_RAM)?;
        Engine::new(&mut cpu).map(drop)
    }

    /// Loads a kernel, ready to run.
    pub fn boot(image: &BootImage, mut host: Host, accel: Accel) -> Result<Self, Error> {
        let config = host.board_config();
        let mut cpu = Cpu::new(Profile::host(), config.memory)?;
        // The real-time clock gives only whole seconds, so relog's init sets the time from this.
        let cmdline = format!("relog.started={} {}", config.wall_clock, image.cmdline);
        let image = &BootImage { cmdline: &cmdline, ..*image };
        let state =
            boot::load(image, &config, &mut cpu.memory_mut().lend_to_devices(&mut Unobserved))?;
        cpu.set_state(state);
        if config.cpus() > 1 {
            cpu.stop_at_pauses();
        }
        let engine = accel.start(&mut cpu)?;
        let alarm = Arc::new(Alarm::default());
        let ringer = alarm.clone();
        host.set_waker(Arc::new(move || ringer.ring()));
        Ok(Self {
            kvm: engine.map(KvmRunner::new),
            parallel: None,
            audit: Audit::from_environment(&mut cpu)?,

            vm: Vm::new(cpu, Board::new(&config)),
            prompt: Prompt::default(),
            limits: Limits::default(),
            turns: Turns::new(config.cpus()),
            holds: None,
            rounds: None,
            host,
            writer: None,
            alarm,
            epoch: Instant::now(),
            held: None,
            batch_began: 0,
            next_copy: 0,
            end: u64::MAX,
            rotation: Rotation::default(),
            account: Account::default(),
            on_breakpoint: Box::new(|_, _| {}),
        })
    }

    /// Records the run in `output`. A flight recorder comes with a way to save its window.
    pub fn record(
        &mut self,
        output: impl Write + Send + 'static,
        mut header: Header,
        options: log::Options,
    ) -> Result<Option<Saver>, Error> {
        header.host_cpu = format!("{} {}", relog_cpu::host_vendor(), relog_cpu::host_model());
        let profile = self.vm.cpu.profile();
        header.model = profile.model;
        header.cpus = self.vm.board.processors().count();
        header.cpu_profile = encoded::<v1::CpuProfile>(&profile.to_wire());
        header.started = Some(self.vm.board.wall_clock());
        let state = self.vm.state();
        let writer = Writer::start(output, &header, options, self.vm.cpu.memory_mut(), state)?;
        Ok(self.writer.insert(writer).saver())
    }

    /// Lets the recording say by name which processes were kept out of KVM.
    pub fn name_processes(&mut self, namer: ProcessNamer) {
        self.account.namer = namer;
    }

    /// Calls `handler` whenever the kernel is at one of these addresses. The guest cannot tell.
    pub fn set_breakpoints(&mut self, addresses: Vec<VirtAddr>, handler: BreakpointHandler) {
        self.vm.cpu.set_breakpoints(addresses);
        self.on_breakpoint = handler;
    }

    /// What ends the run from another thread.
    pub fn stopper(&self) -> Stopper {
        Stopper(self.alarm.clone())
    }

    /// Runs the guest until it ends or is stopped, and completes the recording.
    pub fn run(mut self) -> Result<Report, Error> {
        self.epoch = Instant::now();
        let ran = self.run_to_end();
        let recorded = self.writer.take().map_or(Ok(()), Writer::finish);
        let report = self.host.finish();
        ran?;
        recorded?;
        Ok(report?)
    }

    fn run_to_end(&mut self) -> Result<(), Error> {
        loop {
            let now = self.now();
            self.book_turn(now);
            if self.tend_workers(now)? == Turn::Interrupted {
                continue;
            }
            if self.serve(now).is_break() {
                return Ok(());
            }
            if self.take_turns(now) == Turn::Interrupted {
                continue;
            }
            let switch_at = self.switch_to_kvm_at();
            if self.limits.turn(&self.vm.cpu) == Outlook::Resets {
                self.pass_output(Output::Reset);
            } else if self.vm.interrupt_is_due() {
                let trap = self.vm.acknowledge();
                self.enter(trap);
            } else if self.vm.halted {
                self.wait();
            } else if self.vm.cpu.count() >= switch_at {
                if self.choose_engine() == Choice::Kvm {
                    self.account.switch(now, Some(Activity::Kvm));
                    self.run_preemptibly_in_kvm()?;
                }
            } else {
                if self.vm.is_user() {
                    self.account.switch(now, Some(Activity::User));
                }
                let exit = self.translate_or_brake(now, switch_at);
                self.handle(exit);
            }
            if let Some(failure) = self.audit.as_mut().and_then(|audit| audit.failure.take()) {
                return Err(failure);
            }
        }
    }

    /// The count at which the present burst moves to KVM, where no access can be observed, and
    /// where no turn can end on time unless a worker takes it.
    #[inline]
    fn switch_to_kvm_at(&self) -> u64 {
        let is_free = self.vm.is_user()
            && (self.turns.end == TurnEnd::Open || self.parallel.is_some())
            && !self.holds.as_ref().is_some_and(Holds::is_observing);
        self.kvm.as_ref().filter(|_| is_free).map_or(u64::MAX, |kvm| kvm.pacing.switch_at)
    }

    /// The host's time, in the guest's terms.
    fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    fn handle(&mut self, exit: Exit) {
        match exit {
            Exit::Trap(trap) => self.enter(trap),
            Exit::Read(source) => {
                self.audit_burst(BurstEnd::Exit(exit));
                self.read(source);
            }
            Exit::Write(..) => self.pass_outputs(),
            Exit::Returned => self.hold_at_return(),
            Exit::Pause => return self.turns.has_paused = true,
            Exit::Stopped => {
                return match self.vm.cpu.memory_mut().take_contention() {
                    Some(contention) => self.settle(contention),
                    None => self.hold_at_access(),
                };
            }
            Exit::Breakpoint => return (self.on_breakpoint)(&self.vm.cpu, self.vm.time()),
            _ => return,
        }
        if self.vm.is_user() {
            self.start_in_translator();
        }
    }

    /// Has the audit run the burst again, if it has been in KVM.
    fn audit_burst(&mut self, end: BurstEnd) {
        let was_in_kvm = self.uncounted().is_some();
        if let Some(audit) = self.audit.as_mut().filter(|_| was_in_kvm) {
            audit.end_burst(&self.vm.cpu, end);
        }
    }

    fn enter(&mut self, trap: Trap) {
        self.audit_burst(BurstEnd::Exit(Exit::Trap(trap)));
        if let Some(writer) = &mut self.writer {
            writer.entry_flags(self.vm.cpu.arithmetic_flags());
        }
        let outlook = match trap {
            Trap::Exception(exception) => self.limits.exception(&self.vm.cpu, exception),
            _ => Outlook::Runs,
        };
        let delivered = self.vm.deliver(trap, &mut Unobserved);
        if delivered.is_err() || outlook == Outlook::Resets {
            self.pass_output(Output::Reset);
        }
    }

    fn pass_outputs(&mut self) {
        let mut begins_round = false;
        while let Some(output) = self.vm.board.take_output() {
            begins_round |= self.announces_round(&output);
            self.pass_output(output);
        }
        if begins_round {
            self.begin_round();
        }
    }

    fn pass_output(&mut self, output: Output) {
        if matches!(output, Output::PowerOff | Output::Reset) {
            self.end = 0;
        }
        self.host.submit(output);
        if self.end == u64::MAX && matches!(self.host.ending(), Some(Ending::Panicked(_))) {
            self.end = self.now() + PANIC_GRACE;
        }
    }

    /// Sleeps until the guest's next timer, an input, or the end of the batch.
    fn wait(&mut self) {
        if self.is_stopped_for_good() {
            // This is how Linux halts for good.
            return self.pass_output(Output::PowerOff);
        }
        let (now, timer) = (self.now(), self.vm.board.deadline().unwrap_or(u64::MAX));
        if timer <= now {
            self.vm.idle();
        } else {
            let release = self.holds.as_ref().map_or(self.next_recall(), Holds::next_end);
            let until = timer.min(self.next_duty()).min(release).max(now + CLOCK_STEP);
            self.account.switch(now, None);
            self.alarm.sleep(Duration::from_nanos(until - now));
        }
    }
}
