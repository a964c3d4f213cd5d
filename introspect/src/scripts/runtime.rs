//! Which interpreter a process has, and where a thread keeps its state.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Interpreter, Memory, perl, python};
use crate::{Mapping, Process, ProcessId, Text};

/// The `pthread` keys that are searched. An interpreter makes its own among the first.
const KEYS: u64 = 32;
/// glibc's control block has a sequence number and a value for each key, from here on.
const GLIBC_KEYS: u64 = 0x310;
/// musl's has a pointer to the values here. In glibc's it is null.
const MUSL_KEYS: u64 = 0x80;

/// An interpreter for which there is no layout.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("{0} is not a version that relog can read, so its scripts are not shown")]
pub struct Unsupported(pub(super) String);

/// A thread, as its C library knows it.
#[derive(Clone, Copy)]
pub struct Thread<'a> {
    /// Its process's memory.
    pub memory: Memory<'a>,
    /// The address of its control block, which is its FS base and its `pthread_t`.
    pub control_block: u64,
}

impl Thread<'_> {
    /// The memory that holds the values of its `pthread` keys.
    pub fn keys(self) -> Range<u64> {
        let (start, length) = match self.memory.pointer(self.control_block, MUSL_KEYS) {
            Some(values) => (values, 8 * KEYS),
            None => (self.control_block.saturating_add(GLIBC_KEYS), 16 * KEYS),
        };
        start..start.saturating_add(length)
    }

    /// The pointers among those values.
    pub(super) fn values(self) -> impl Iterator<Item = u64> {
        self.keys().step_by(8).filter_map(move |at| self.memory.pointer(at, 0))
    }
}

/// Looks for a thread's interpreter, which need not exist yet.
type Find = fn(&Runtime, Thread) -> Result<Option<Box<dyn Interpreter>>, Unsupported>;

/// The interpreter that a process has mapped.
#[derive(Clone, Debug)]
pub struct Runtime {
    /// The program or library that holds it.
    pub path: Text,
    find: Find,
}

impl Runtime {
    /// The runtime of `process`. A library goes before a program, which then only starts it.
    pub fn of(process: &Process) -> Option<Self> {
        let runtime = |mapping: &Mapping| {
            let name = file_name(&mapping.path)?;
            let find: Find = match name.strip_prefix("lib").unwrap_or(name) {
                name if python::is_interpreter(name) => python::find,
                name if perl::is_interpreter(name) => perl::find,
                _ => return None,
            };
            Some(Self { path: mapping.path.clone(), find })
        };
        let code = process.mappings.values().filter(|mapping| mapping.rights.execute);
        code.filter_map(runtime).min_by_key(|runtime| runtime.path == process.program.path)
    }

    /// The interpreter of a thread, if it has one by now.
    pub fn find(&self, thread: Thread) -> Result<Option<Box<dyn Interpreter>>, Unsupported> {
        (self.find)(self, thread)
    }

    /// The name of the file, without the `lib` of a library.
    pub(super) fn name(&self) -> &str {
        let name = file_name(&self.path).unwrap_or_default();
        name.strip_prefix("lib").unwrap_or(name)
    }
}

fn file_name(path: &Text) -> Option<&str> {
    str::from_utf8(path.0.rsplit(|&byte| byte == b'/').next()?).ok()
}

/// Remembers each process's [`Runtime`] until its program or its number of mappings changes.
#[derive(Default)]
pub struct Runtimes(FxHashMap<ProcessId, (Text, usize, Option<Runtime>)>);

impl Runtimes {
    /// The runtime of `process`.
    pub fn of(&mut self, process: &Process) -> Option<&Runtime> {
        let (program, mappings, runtime) = self.0.entry(process.id).or_default();
        if *mappings != process.mappings.len() || *program != process.program.path {
            program.clone_from(&process.program.path);
            *mappings = process.mappings.len();
            *runtime = Runtime::of(process);
        }
        runtime.as_ref()
    }
}
