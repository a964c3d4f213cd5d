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

mod byte_set;
mod error;
mod excerpt;
mod known;
pub mod redact;
mod registers;
mod relogger;
mod replay;
mod roster;
mod stages;
mod taint;
mod time;

pub use byte_set::ByteSet;
pub use error::{Divergence, Error, Instant, Result};
pub use excerpt::survey;
pub use known::Known;
pub use relog_cpu::Unobserved;
pub use relog_introspect::{Process, ProcessId, ProcessTable, RunningThread, Selector};
pub use relog_recording::Reader;
pub use relogger::{Filter, Granularity, Options, Relogger, Scope, Totals};
pub use replay::{Injected, Output, Replay, Saved, Stop, Stream, verify};
pub use stages::{Outputs, Progress, Selection, Span, Task, prune, slice, slice_each};
pub use time::{Seconds, kept_time};
