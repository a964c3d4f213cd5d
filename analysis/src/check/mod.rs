//! Memory errors, leaks and data races, in programs that were built without instrumentation.
//!
//! A recording can be replayed again, so each pass keeps only what it needs to decide, and leaves
//! the rest to a later one:
//!
//! ```text
//! 1. memory   heap blocks and undefined bits --+--> faults, as positions --> 3. report: stacks
//!       | the pages that threads share         |
//! 2. races    happens-before, in those pages --+
//! ```
//!
//! The first two are each a [`Tool`](tool::Tool). The `driver` keeps one for each address space,
//! and tells it of the calls of the `functions` that `code` has found there.

mod code;
mod driver;
mod faults;
mod functions;
mod memory;
mod races;
mod report;
mod strings;
mod tool;

use std::collections::BTreeSet;

use relog_introspect::scripts::{StackFrame, Stacks};
use relog_introspect::{ProcessId, ProcessTable, RunningThread};
use relog_recording::Reader;
use relog_replay::{Result, Timestamp};

use driver::Driver;
use memory::MemoryChecker;
use races::RaceDetector;
use tool::Shared;

/// What is wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// A block was used after its release.
    UseAfterFree,
    /// Bytes just outside a block were used.
    HeapOverflow,
    /// A block was released twice.
    DoubleFree,
    /// What was released is no block.
    InvalidFree,
    /// Heap memory that was never written decided a branch or an address, or reached the kernel.
    Uninitialized,
    /// Nothing pointed to a block when the process exited.
    Leak,
    /// Two threads used the same bytes, one of them to write, and nothing ordered them.
    Race,
}

impl Kind {
    /// Its name in the output.
    pub fn name(self) -> &'static str {
        match self {
            Self::UseAfterFree => "use-after-free",
            Self::HeapOverflow => "heap-overflow",
            Self::DoubleFree => "double-free",
            Self::InvalidFree => "invalid-free",
            Self::Uninitialized => "uninitialized",
            Self::Leak => "leak",
            Self::Race => "race",
        }
    }
}

/// How another instant bears on a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    /// The block was allocated.
    Allocation,
    /// It was released.
    Release,
    /// The other thread of a race made its access.
    Access,
}

impl Relation {
    /// Its name in the output.
    pub fn name(self) -> &'static str {
        match self {
            Self::Allocation => "allocation",
            Self::Release => "release",
            Self::Access => "access",
        }
    }
}

/// A thread at an instant.
#[derive(Clone, Debug)]
pub struct Scene {
    /// When.
    pub at: Timestamp,
    /// Who.
    pub thread: RunningThread,
    /// Its stack, innermost first.
    pub frames: Vec<StackFrame>,
}

/// One error, and its repeats.
#[derive(Clone, Debug)]
pub struct Finding {
    /// What is wrong.
    pub kind: Kind,
    /// What its first occurrence did.
    pub description: String,
    /// Where that was. For a leak, it is the allocation.
    pub scene: Scene,
    /// What led to it.
    pub related: Vec<(Relation, Scene)>,
    /// How often it occurred.
    pub count: u64,
    /// For a leak, the bytes that all its occurrences lost.
    pub lost_bytes: u64,
}

/// The outcome of a check.
#[derive(Debug)]
pub struct Report {
    /// In the order of their positions.
    pub findings: Vec<Finding>,
    /// What could not be checked.
    pub warnings: BTreeSet<String>,
    /// Whether any of the processes had a C library, without which nothing is checked.
    pub has_checked: bool,
}

/// The processes to check.
#[derive(Debug)]
pub struct Selection {
    reported: BTreeSet<ProcessId>,
    /// Those, and the ancestors whose heaps they have inherited.
    followed: BTreeSet<ProcessId>,
}

impl Selection {
    /// Some of the processes of `table`.
    pub fn new(table: &ProcessTable, reported: BTreeSet<ProcessId>) -> Self {
        let mut followed = reported.clone();
        for id in &reported {
            let mut child = table.get(*id);
            while let Some(parent) =
                child.filter(|it| table.is_plain_fork(it)).and_then(|it| it.parent)
                && followed.insert(parent)
            {
                child = table.get(parent);
            }
        }
        Self { reported, followed }
    }
}

/// Checks the selected processes, or all. `progress` is told each pass's guest time.
pub fn check(
    recording: &Reader,
    selection: Option<&Selection>,
    stacks: &mut Stacks,
    progress: &dyn Fn(u64),
) -> Result<Report> {
    let mut shared = Shared::new(stacks.native(), selection);
    Driver::<MemoryChecker>::run(recording, &mut shared, progress)?;
    if !shared.pages.is_empty() {
        Driver::<RaceDetector>::run(recording, &mut shared, progress)?;
    }
    let Shared { faults, mut warnings, has_checked, .. } = shared;
    let findings = report::findings(recording, faults.into_vec(), stacks, progress)?;
    warnings.extend(stacks.take_warnings());
    Ok(Report { findings, warnings, has_checked })
}
