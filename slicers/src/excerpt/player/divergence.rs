//! Compares a player with its recording, and reports where it has left it.

use relog_cpu::{Exit, RegisterSet, Trap};

use super::Player;
use crate::excerpt::Check;
use crate::replay::scene::Scene;
use crate::{Divergence, Error, Instant, Result};

impl Player {
    pub(super) fn check(&mut self, recorded: &Check, scene: &Scene) -> Result<()> {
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

    pub(super) fn unexpected(&self, scene: &Scene, exit: Exit) -> Error {
        let what = match exit {
            Exit::Trap(Trap::Syscall) => "a system call".into(),
            Exit::Trap(Trap::Exception(exception)) => format!("exception {}", exception.vector),
            Exit::Read(_) => "a read from outside".into(),
            _ => "a trap".to_string(),
        };
        let rip = self.cpu.registers().rip;
        self.diverged(scene, format!("{what} at {rip:#x} is not in the recording"))
    }

    pub(super) fn diverged(&self, scene: &Scene, difference: String) -> Error {
        Error::Diverged(Box::new(Divergence {
            matched: self.progress.matched,
            failed: Instant { count: self.cpu.count(), time: self.progress.time },
            difference,
            process: scene.roster.describe_running(),
        }))
    }
}
