//! Carries out what the client asks for when it resumes.

use gdbstub::common::{Signal, Tid as ClientTid};
use gdbstub::stub::MultiThreadStopReason as Why;
use gdbstub::target::ext::base::multithread::{
    MultiThreadRangeStepping, MultiThreadRangeSteppingOps, MultiThreadResume,
    MultiThreadSchedulerLocking, MultiThreadSchedulerLockingOps, MultiThreadSingleStep,
    MultiThreadSingleStepOps,
};
use gdbstub::target::ext::base::reverse_exec::{
    ReverseCont, ReverseContOps, ReverseStep, ReverseStepOps,
};
use relog_introspect::Tid;

use super::Connection;
use super::inspect::View;
use super::report::Report;
use super::target::{Target, from_client, to_client};
use super::waiting::Waiting;
use crate::fork::{Fork, Outcome};
use crate::symbols::Symbols;
use crate::{Error, Module, Plan, Result, User};

/// The instructions that a fork runs between two looks for Ctrl-C.
const FORK_STRIDE: u64 = 1_000_000;

/// Which way to go.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Motion {
    #[default]
    Forward,
    ContinueBack,
    StepBack,
}

/// What the client has asked for.
#[derive(Default)]
pub(super) struct Resume {
    motion: Motion,
    plan: Plan,
    /// The threads that it has named.
    named: Vec<Tid>,
    /// The thread of the last `Hc` packet, if that named one.
    stepping_back: Option<Tid>,
    /// A stop that is yet to be reported, because news of the libraries had to go first.
    owed: Option<(Option<Motion>, Why<u64>)>,
}

impl Target {
    /// Runs as the client has asked, until there is a stop to report.
    pub fn run(&mut self, client: &mut Connection) -> Result<Report> {
        let mut user = Waiting::new(client);
        let report = self.run_for(&mut user)?;
        user.finish().map(|()| report).map_err(Error::client)
    }

    /// Makes the next resumption stop at once, so that the client looks at everything afresh.
    pub fn stop_at_once(&mut self) {
        let tid = to_client(self.session.current_thread().0);
        self.resume.owed = Some((None, Why::SignalWithThread { tid, signal: Signal::SIGZERO }));
    }

    /// Forgets what belonged to the present position.
    pub fn leave_position(&mut self) {
        (self.fork, self.resume.owed) = (None, None);
    }

    pub fn choose_for_step_back(&mut self, thread: Option<Tid>) {
        self.resume.stepping_back = thread;
    }

    fn run_for(&mut self, user: &mut Waiting<'_>) -> Result<Report> {
        let motion = self.resume.motion;
        self.child = None;
        if let Some(mut fork) = self.fork.take() {
            if fork.is_away() && motion == Motion::Forward {
                let reason = self.run_fork(&mut fork, user);
                self.fork = Some(fork);
                return Ok(self.report(reason));
            } else if !fork.has_run() {
                user.say("the replay goes on as it was recorded, without your changes");
            }
        }
        let owed = self.resume.owed.take().filter(|(way, _)| way.is_none_or(|way| way == motion));
        let mut reason = owed.map(|(_, reason)| reason);
        loop {
            if let Some(news) = self.news(user) {
                // gdb gives up a step at an exec, as it does when live.
                let stepped =
                    matches!(reason, Some(Why::SignalWithThread { signal: Signal::SIGTRAP, .. }));
                let reason = reason.filter(|_| !(stepped && news.packet.is_some()));
                self.resume.owed = reason.map(|reason| (Some(motion), reason));
                return Ok(news);
            }
            if let Some(reason) = reason {
                return Ok(self.report(reason));
            }
            let halt = match motion {
                Motion::Forward => self.session.forward(&self.resume.plan, user),
                Motion::ContinueBack => self.session.continue_back(user),
                Motion::StepBack => {
                    self.session.step_back(self.resume.stepping_back.unwrap_or(self.selected))
                }
            }?;
            self.select(halt.thread);
            reason = self.word(halt, user);
        }
    }

    /// The addresses of `malloc`.
    fn allocators(&self) -> Vec<u64> {
        let find = |module: &Module| Symbols::new(module.clone(), &self.files).find("malloc");
        self.modules.iter().filter_map(find).map(|range| range.start).collect()
    }

    fn run_fork(&self, fork: &mut Fork, user: &mut Waiting<'_>) -> Why<u64> {
        let view = View { session: &self.session, modules: &self.modules };
        let tid = to_client(fork.thread().unwrap_or(self.selected).0);
        let stepping = self.resume.plan.step.is_some();
        let signal = loop {
            let instructions = if stepping { 1 } else { FORK_STRIDE };
            match fork.run(&view, &self.session.breakpoints, instructions) {
                Outcome::Breakpoint => return Why::SwBreak(tid),
                Outcome::Failed(_) if fork.allocate_instead(&view, &self.allocators()) => {}
                Outcome::Failed(failure) => {
                    user.say(format_args!("the fork cannot go on: {failure}"));
                    // gdb resumes by itself after any other that `handle` has told it to. A step
                    // would take SIGTRAP for its own.
                    break if stepping { Signal::SIGINT } else { Signal::SIGTRAP };
                }
                Outcome::Printed(text) => user.print_untrusted(&text),
                Outcome::Paused => {}
            }
            if stepping {
                break Signal::SIGTRAP;
            } else if user.interrupts() {
                break Signal::SIGINT;
            }
        };
        Why::SignalWithThread { tid, signal }
    }
}

/// The recording decides which threads run and which signals they get, whatever the client says.
impl MultiThreadResume for Target {
    fn resume(&mut self) -> Result<()> {
        self.resume.motion = Motion::Forward;
        Ok(())
    }

    fn clear_resume_actions(&mut self) -> Result<()> {
        self.resume.plan = Plan::default();
        self.resume.named.clear();
        Ok(())
    }

    fn set_resume_action_continue(&mut self, thread: ClientTid, _: Option<Signal>) -> Result<()> {
        self.resume.named.push(from_client(thread));
        Ok(())
    }

    fn support_single_step(&mut self) -> Option<MultiThreadSingleStepOps<'_, Self>> {
        Some(self)
    }

    fn support_range_step(&mut self) -> Option<MultiThreadRangeSteppingOps<'_, Self>> {
        Some(self)
    }

    fn support_reverse_step(&mut self) -> Option<ReverseStepOps<'_, ClientTid, Self>> {
        Some(self)
    }

    fn support_reverse_cont(&mut self) -> Option<ReverseContOps<'_, ClientTid, Self>> {
        Some(self)
    }

    fn support_scheduler_locking(&mut self) -> Option<MultiThreadSchedulerLockingOps<'_, Self>> {
        Some(self)
    }
}

impl MultiThreadSingleStep for Target {
    fn set_resume_action_step(&mut self, thread: ClientTid, _: Option<Signal>) -> Result<()> {
        self.set_resume_action_range_step(thread, 0, 0)
    }
}

impl MultiThreadRangeStepping for Target {
    fn set_resume_action_range_step(
        &mut self,
        thread: ClientTid,
        start: u64,
        end: u64,
    ) -> Result<()> {
        self.resume.plan.step = Some((from_client(thread), start..end));
        self.set_resume_action_continue(thread, None)
    }
}

impl MultiThreadSchedulerLocking for Target {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<()> {
        self.resume.plan.only = Some(self.resume.named.clone());
        Ok(())
    }
}

impl ReverseCont<ClientTid> for Target {
    fn reverse_cont(&mut self) -> Result<()> {
        self.resume.motion = Motion::ContinueBack;
        Ok(())
    }
}

impl ReverseStep<ClientTid> for Target {
    /// The packet names no thread, and gdbstub's guess is the one that stopped last.
    fn reverse_step(&mut self, _: ClientTid) -> Result<()> {
        self.resume.motion = Motion::StepBack;
        Ok(())
    }
}
