//! Compares a player with its recording, and reports where it has left it.

use relog_cpu::{Exit, Frame, Trap, page_fingerprint};
use relog_introspect::Process;
use relog_recording::Level;

use super::Player;
use crate::divergence::difference_in;
use crate::excerpt::{Check, MemorySum, tables};
use crate::state::ReplayState;
use crate::{Divergence, Error, Result};

impl Player {
    pub(super) fn check(&mut self, recorded: &Check, state: &ReplayState) -> Result<()> {
        let registers = recorded.registers.iter();
        let registers = registers.flat_map(|check| check.differences(self.cpu.registers()));
        let mut parts: Vec<String> = registers.map(String::from).collect();
        let mut expected = recorded.memory;
        expected += self.playback.bias;
        let tables = self.playback.tables.fingerprint();
        if self.cpu.memory_mut().fingerprint().wrapping_sub(tables) != expected.fingerprint {
            parts.extend(self.differing_pages(&expected));
        }
        if !parts.is_empty() {
            return Err(self.diverged(state, difference_in(&parts)));
        }
        self.playback.matched = self.playback.target;
        Ok(())
    }

    /// Names pages, which costs nothing until the replay has failed. There is one name at least.
    fn differing_pages(&self, expected: &MemorySum) -> Vec<String> {
        let (ram, mut found) = (self.cpu.ram(), MemorySum::default());
        for &frame in self.cpu.memory().written().iter().filter(|&&frame| self.is_data(frame)) {
            found.add(frame, ram.page(frame).map_or(0, |page| page_fingerprint(frame, page)));
        }
        let frames = found.differences(expected, ram.frame_limit());
        let mut names: Vec<_> = frames.iter().flatten().map(|&one| self.name_page(one)).collect();
        names.sort();
        match frames.len() - names.len() {
            0 if names.is_empty() => names.push("memory".into()),
            0 => {}
            crowded => names.push(format!("at least {} unnamed pages", 2 * crowded)),
        }
        names
    }

    fn name_page(&self, frame: Frame) -> String {
        if self.level == Level::Machine {
            return format!("the physical page {:#x}", frame.address().0);
        }
        let root = self.cpu.system().page_tables().frame();
        match tables::page_of(self.cpu.memory(), root, frame) {
            Some(page) => format!("the page at {:#x}", page.0),
            None => format!("frame {} (not mapped in this process)", frame.0),
        }
    }

    pub(super) fn unexpected(&self, state: &ReplayState, exit: Exit) -> Error {
        let what = match exit {
            Exit::Trap(Trap::Syscall) => "a system call".into(),
            Exit::Trap(Trap::Exception(exception)) => format!("exception {}", exception.vector),
            Exit::Read(_) => "a read from outside".into(),
            _ => "a trap".to_string(),
        };
        self.diverged(state, format!("{what} is not in the recording"))
    }

    pub(super) fn diverged(&self, state: &ReplayState, difference: String) -> Error {
        Error::Diverged(Box::new(Divergence {
            matched: self.playback.matched.into(),
            failed: self.now(),
            rip: self.cpu.registers().rip,
            difference,
            process: state.threads.table().last_running().map(Process::label),
        }))
    }
}
