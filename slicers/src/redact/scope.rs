//! Which of the input's processes and times the output of a pass is to hold.

use relog_recording::Level;
use relog_replay::{Replay, Stop};

use crate::relogger::Scope;
use crate::stages::{Plan, Window};

/// Where a replay is in relation to what was selected. Taint is followed outside of that too.
pub(super) struct Selected<'a> {
    plan: &'a Plan,
    window: Window<'a>,
    level: Level,
    is_inside: bool,
}

impl<'a> Selected<'a> {
    pub fn new(plan: &'a Plan, replay: &mut Replay) -> Self {
        let level = if plan.processes.is_empty() { replay.level() } else { Level::Process };
        Self { plan, window: Window::new(&plan.ranges, replay), level, is_inside: false }
    }

    /// The level of the output.
    pub fn level(&self) -> Level {
        self.level
    }

    pub fn scope(&self) -> Scope {
        match self.level {
            Level::Machine => Scope::Machine,
            Level::Process if self.plan.processes.is_empty() => Scope::AllProcesses,
            Level::Process => Scope::Processes(self.plan.processes.clone()),
        }
    }

    /// Call at every stop.
    pub fn note(&mut self, replay: &mut Replay, stop: &Stop) {
        match stop {
            Stop::Time => self.window.cross(replay),
            Stop::Process(_) => {}
            _ => return,
        }
        let processes = || self.plan.processes.iter().map(|&id| replay.processes().get(id));
        let have_begun = processes().any(|process| process.is_some());
        let have_ended = processes().all(|process| process.is_some_and(|it| it.end.is_some()));
        let exist = self.plan.processes.is_empty() || have_begun && !have_ended;
        self.is_inside = self.window.is_inside() && exist;
    }

    /// Whether the output holds this time.
    pub fn is_inside(&self) -> bool {
        self.is_inside
    }

    /// Whether a thread of a selected process is in user mode.
    pub fn has_thread(&self, replay: &Replay) -> bool {
        let processes = &self.plan.processes;
        replay.running().is_some_and(|it| processes.is_empty() || processes.contains(&it.process))
    }

    /// Whether the output would hold the next instruction, were it not for secrets.
    pub fn has_instruction(&self, replay: &Replay) -> bool {
        self.is_inside && (self.plan.processes.is_empty() || self.has_thread(replay))
    }
}
