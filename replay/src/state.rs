//! What the two players are given to work with.

use std::sync::Arc;

use relog_cpu::{DiskTransfer, Frame, RegisterSet};

use crate::thread_table::ThreadTable;
use crate::{Injected, Known, Position};

/// Where a player is to report [`Stop::Limit`](crate::Stop::Limit).
#[derive(Clone, Copy, Debug)]
pub(crate) struct RunLimit {
    pub count: u64,
    /// Before the first instruction at or after this position, if that comes sooner.
    pub position: Option<Position>,
    /// Whether to ignore guards and breakpoints. `count` is then the next one.
    pub step: bool,
    /// Whether each read of the clock must be a stop.
    pub reports_clock: bool,
    /// Whether user code may pass `count` a little, which is quicker.
    pub is_rough: bool,
    /// Whether each system call and each return must be a stop. If not, there is no other limit.
    pub reports_calls: bool,
}

impl RunLimit {
    pub fn count(count: u64) -> Self {
        Self {
            count,
            position: None,
            step: false,
            reports_clock: true,
            is_rough: false,
            reports_calls: true,
        }
    }

    /// For a client that wants to see no more than it must.
    pub fn unwatched(count: u64) -> Self {
        Self { reports_clock: false, is_rough: true, ..Self::count(count) }
    }

    /// For a client that wants only what the guest prints.
    pub fn silent() -> Self {
        Self { reports_calls: false, ..Self::unwatched(u64::MAX) }
    }
}

/// What a replay knows besides its processor and RAM.
#[derive(Clone)]
pub(crate) struct ReplayState {
    pub known: Arc<Known>,
    pub threads: ThreadTable,
    /// The registers that the last injection left out.
    pub hidden_registers: RegisterSet,
    /// Whether the last kernel entry was imposed on the processor, which did not try an instruction.
    pub entry_imposed: bool,
    /// Whether a thread is running where the last stitch or the snapshot leaves a machine.
    pub starts_in_thread: bool,
    /// What was written from outside since the last stop.
    pub injected: Vec<Injected>,
    /// What disks moved since the last stop.
    pub disk_transfers: Vec<DiskTransfer>,
    /// The frames that went out of date since the last stop, without being written.
    pub hidden_frames: Vec<Frame>,
}

impl ReplayState {
    pub fn new(known: Known) -> Self {
        Self {
            known: Arc::new(known),
            threads: ThreadTable::default(),
            hidden_registers: RegisterSet::EMPTY,
            entry_imposed: false,
            starts_in_thread: false,
            injected: Vec::new(),
            disk_transfers: Vec::new(),
            hidden_frames: Vec::new(),
        }
    }

    pub fn changes(&self) -> usize {
        self.injected.len() + self.hidden_frames.len()
    }

    pub fn clear_changes(&mut self) {
        self.injected.clear();
        self.disk_transfers.clear();
        self.hidden_frames.clear();
    }
}
