//! What happens to processes, as plain data that can be stored in a recording.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{ExitStatus, Signal, Text};

/// A process. Pids are reused, so it takes the start time too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId {
    /// The thread group id in the guest's root pid namespace.
    pub pid: u32,
    /// When the kernel created it, on the kernel's monotonic clock.
    pub birth: u64,
}

/// A thread id in the guest's root pid namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Tid(pub u32);

impl fmt::Display for Tid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An address space. Ids are never reused, and are the same in every replay of a recording.
///
/// Exec gives a process a new one; `vfork` and `CLONE_VM` make processes share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SpaceId(pub u64);

/// Something that happened to one process.
///
/// The events of a process make sense without those of any other, so a stream can be filtered by
/// [`ProcessEvent::process`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessEvent {
    /// To which process it happened.
    pub process: ProcessId,
    /// What happened.
    pub change: Change,
}

/// What can happen to a process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// The process was created, or was found to exist. For a process that is already known, this
    /// replaces its name, program and threads. [`Change::Mappings`] follows.
    Started {
        /// The process that created it.
        parent: Option<ProcessId>,
        /// Its name.
        name: Text,
        /// What it runs.
        program: Box<Program>,
        /// Its threads; [`Change::ThreadStarted`] may add more at once.
        threads: Vec<Tid>,
        /// For a process that was found, the guest time at which it was created.
        since: Option<u64>,
    },
    /// The process has a new thread, which has not run yet.
    ThreadStarted(Tid),
    /// A thread other than the first has a name of its own.
    ThreadNamed(Tid, Text),
    /// A thread ended. After the last one comes [`Change::Exited`].
    ThreadExited(Tid),
    /// User mode now belongs to this thread, until the next such event of any process.
    Running {
        /// The thread.
        thread: Tid,
        /// The address space that it runs in.
        space: SpaceId,
    },
    /// The process is about to run the first instruction of a new program. Its only thread now has
    /// the pid as its id. [`Change::Mappings`] and [`Change::Running`] follow.
    Exec {
        /// The id that the calling thread had until now.
        caller: Tid,
        /// The new name.
        name: Text,
        /// The new program.
        program: Box<Program>,
    },
    /// The process has a new name.
    Renamed(Text),
    /// The mappings that start in `range` are replaced by these.
    Mappings {
        /// The addresses that changed.
        range: Range<u64>,
        /// What is there now, in address order.
        mappings: Vec<Mapping>,
    },
    /// A signal is being delivered: its handler runs next in that thread, or it dumps core.
    /// Signals that kill without a core file show only in [`Change::Exited`].
    Signal(Signal),
    /// The nanoseconds of CPU time that the kernel has charged to the process so far.
    CpuTime(u64),
    /// The process ended. The status is unknown if it ended in a gap.
    Exited(Option<ExitStatus>),
}

/// What exec set up.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// The executable's path, as the process sees it.
    pub path: Text,
    /// The arguments.
    pub argv: Vec<Text>,
    /// The auxiliary vector as (type, value), without the closing `AT_NULL`.
    pub auxv: Vec<(u64, u64)>,
}

/// A line of `/proc/PID/maps`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mapping {
    /// Its virtual addresses.
    pub range: Range<u64>,
    /// What the process may do with it.
    pub rights: Rights,
    /// A file's absolute path, a name in brackets such as `[stack]`, or nothing.
    pub path: Text,
    /// Where in the file it starts.
    pub offset: u64,
    /// The file's GNU build id, or nothing if it has none or its first page was not in memory.
    pub build_id: Vec<u8>,
}

impl Mapping {
    /// Whether a file is mapped here.
    pub fn is_file(&self) -> bool {
        self.path.0.starts_with(b"/")
    }
}

/// The protection of a mapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rights {
    /// `PROT_READ`.
    pub read: bool,
    /// `PROT_WRITE`.
    pub write: bool,
    /// `PROT_EXEC`.
    pub execute: bool,
    /// `MAP_SHARED`.
    pub shared: bool,
}

impl fmt::Display for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = |set, letter| if set { letter } else { '-' };
        let (r, w, x) =
            (letter(self.read, 'r'), letter(self.write, 'w'), letter(self.execute, 'x'));
        write!(f, "{r}{w}{x}{}", if self.shared { 's' } else { 'p' })
    }
}

impl Change {
    /// Calls `visit` on every piece of guest text in the event, so that it can be scrubbed.
    pub fn visit_text(&mut self, mut visit: impl FnMut(&mut Text)) {
        match self {
            Self::Started { name, program, .. } | Self::Exec { name, program, .. } => {
                [name, &mut program.path].into_iter().chain(&mut program.argv).for_each(visit);
            }
            Self::Renamed(name) | Self::ThreadNamed(_, name) => visit(name),
            Self::Mappings { mappings, .. } => mappings.iter_mut().for_each(|m| visit(&mut m.path)),
            Self::ThreadStarted(_)
            | Self::ThreadExited(_)
            | Self::Running { .. }
            | Self::Signal(_)
            | Self::CpuTime(_)
            | Self::Exited(_) => {}
        }
    }
}
