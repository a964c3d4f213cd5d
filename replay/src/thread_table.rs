//! The processes and threads that a replay knows of.
//!
//! The relogger keeps one too, and feeds it what the output's player will, so that both agree on
//! the registers that a change refers to.

use std::sync::Arc;

use relog_cpu::{PhysAddr, RegisterSet, Registers};
use relog_introspect::{Change, ProcessEvent, ProcessId, ProcessTable, SpaceId, Tid};
use rustc_hash::FxHashMap;

/// The most threads whose registers are remembered.
const MAX_THREADS: usize = 1 << 16;

/// The user registers of a thread that is not running.
#[derive(Clone, Debug)]
pub struct Parked {
    /// Their values.
    pub registers: Registers,
    /// Those that are not known.
    pub hidden: RegisterSet,
}

/// Clones share whatever neither has changed.
#[derive(Clone, Debug, Default)]
pub struct ThreadTable {
    table: Arc<ProcessTable>,
    parked: Arc<FxHashMap<Tid, Parked>>,
    spaces: Arc<FxHashMap<ProcessId, (SpaceId, PhysAddr)>>,
    /// Threads that have ended. Their registers stay until another runs, for a look at a crash.
    departed: Vec<Tid>,
}

impl ThreadTable {
    /// The processes.
    pub fn table(&self) -> &ProcessTable {
        &self.table
    }

    /// The registers that a thread last left user mode with.
    pub fn parked(&self, thread: Tid) -> Option<&Parked> {
        self.parked.get(&thread)
    }

    /// Those of all threads, in no order.
    pub(crate) fn all_parked(&self) -> impl Iterator<Item = (Tid, &Parked)> {
        self.parked.iter().map(|(&thread, parked)| (thread, parked))
    }

    /// Whether some of those threads have ended.
    pub(crate) fn has_departed(&self) -> bool {
        !self.departed.is_empty()
    }

    /// The address space in which the process last ran, and its top page table then.
    pub fn space(&self, process: ProcessId) -> Option<(SpaceId, PhysAddr)> {
        self.spaces.get(&process).copied()
    }

    /// Takes in an event that happens at guest time `time`.
    pub fn apply(&mut self, time: u64, event: &ProcessEvent) {
        match event.change {
            Change::ThreadExited(thread) => self.depart([thread]),
            Change::Exec { .. } | Change::Exited(_) => {
                let threads = self.table.get(event.process).map(|old| old.threads.clone());
                self.depart(threads.unwrap_or_default());
            }
            _ => {}
        }
        Arc::make_mut(&mut self.table).apply(time, event);
    }

    fn depart(&mut self, threads: impl IntoIterator<Item = Tid>) {
        let room = MAX_THREADS - self.departed.len();
        self.departed.extend(threads.into_iter().take(room));
    }

    /// Remembers the registers of a thread that leaves user mode.
    pub fn park(&mut self, thread: Tid, parked: Parked) {
        if self.parked.len() < MAX_THREADS || self.parked.contains_key(&thread) {
            Arc::make_mut(&mut self.parked).insert(thread, parked);
        }
    }

    /// Notes that the table's running thread is in user mode, on these page tables.
    pub fn resume(&mut self, page_tables: PhysAddr) {
        for thread in self.departed.drain(..) {
            Arc::make_mut(&mut self.parked).remove(&thread);
        }
        if let Some(running) = self.table.running()
            && self.space(running.process) != Some((running.space, page_tables))
        {
            Arc::make_mut(&mut self.spaces).insert(running.process, (running.space, page_tables));
        }
    }

    /// Drops what a gap makes out of date.
    pub fn cross_gap(&mut self) {
        self.parked = Arc::default();
        self.spaces = Arc::default();
    }
}
