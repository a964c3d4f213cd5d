//! Replays any recording, and makes smaller recordings from it.
//!
//! ```text
//! original --vmm--+                             +--> Relogger --> excerpt
//!                 +--> Replay --stops, accesses-+
//! excerpt --player+                             +--> ps, strace, the debugger
//! ```
//!
//! - `replay` hides which kind of recording runs.
//! - `excerpt` is the format that every stage writes, and its player. An excerpt has no devices: it
//!   is registers, known memory, and events at exact instruction counts.
//! - `relogger` writes an excerpt of the instructions that it is told to keep.
//! - `stages` tells it what to keep for `slice` and `prune`. `examples/` has a stage of a user's own.
//! - [`redact`] is the stage that removes secrets, and `taint` follows them for it.
//!
//! docs/stages.md lists the items that a stage of your own can rely on. The rest may change.

#![forbid(unsafe_code)]

mod excerpt_writer;
pub mod redact;
mod relogger;
mod stages;

pub use relog_cpu::Unobserved;
pub use relog_introspect::{Process, ProcessId, ProcessTable, RunningThread, Selector};
pub use relog_recording::Reader;
pub use relog_replay::ByteSet;
pub use relog_replay::Known;
pub use relog_replay::survey;
pub use relog_replay::{Divergence, Error, Instant, Result};
pub use relog_replay::{Injected, Output, Replay, Saved, Stop, Stream, verify};
pub use relog_replay::{Seconds, kept_time};
pub use relogger::{Filter, Granularity, Options, Relogger, Scope, Totals};
pub use stages::{Outputs, Progress, Selection, Span, Task, prune, slice, slice_each};
