//! Replays any recording: an original or an excerpt, of a machine or of processes.
//!
//! ```text
//! original: checkpoints and a log --> original --+                 +--> stages, analyses, verbs
//!                                                +--> Replay ------+
//! excerpt: a stream of records -----> excerpt ---+                 +--> Timeline --> the debugger
//! ```
//!
//! A [`Replay`] executes the guest's instructions, and returns a [`Stop`] whenever something else
//! happens. Between stops an [observer](relog_cpu::Observer) sees the memory accesses that it asks
//! for. At a stop the client can look at registers, memory and processes, [seek](Replay::seek), or
//! take a [`Snapshot`] to [rewind](Replay::rewind) to. A [`Timeline`] takes snapshots by itself.
//!
//! # Invariants
//!
//! - Nothing that a client does changes the guest: not limits, breakpoints, observers or rewinds.
//! - An instant has the same [`Position`] in every replay of a file, wherever that was opened.
//! - An observer misses no access because of what an earlier one let the TLB cache.
//! - A replay that leaves its recording fails with a [`Divergence`]. It never hangs.
//!
//! docs/replay.md explains these ideas, and says which files a new verb or analysis needs.

#![forbid(unsafe_code)]

mod ahead;
mod divergence;
mod error;
mod examine;
pub mod excerpt;
mod images;
mod known;
mod observe;
mod original;
mod position;
pub mod registers;
mod repair;
mod replay;
mod scripts;
pub mod segment;
mod sources;
mod state;
mod stop;
pub mod thread_table;
pub mod time;
mod timeline;

pub use ahead::Ahead;
pub use divergence::Divergence;
pub use error::{Error, Result};
pub use examine::{Examiner, Loss, Report, verify};
pub use excerpt::{Instant, survey};
pub use known::Known;
pub use observe::{Both, InformedObserver};
pub use position::{BadPosition, Moment, Position, Timestamp};
pub use relog_cpu::ByteSet;
pub use repair::repair;
pub use replay::{
    Motion, Replay, Snapshot, check_position, checkpoint_time, opening_time, require_processes,
};
pub use scripts::ScriptFollower;
pub use sources::{Sources, script_sources};
pub use stop::{Injected, Output, Stop, Stream};
pub use time::{Seconds, kept_time};
pub use timeline::{Follower, Mark, Timeline, Usage};

/// The stack for a thread that runs a replay: as much as the main thread has.
pub const STACK_BYTES: usize = 8 << 20;
