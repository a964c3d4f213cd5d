//! Makes smaller recordings from recordings, and lets you write a stage of your own.
//!
//! ```text
//! Reader --> Replay --stops and accesses--> Relogger --> a new recording --> verify
//!               |                              ^
//!               +--stops--> your stage --------+ keep, skip or cut
//! ```
//!
//! Every item at the top of this crate is supported, and keeps working in every later release.
//! `examples/drop_process.rs` is a whole stage, and docs/stages.md is the guide.
//!
//! Nothing else can be reached through those items. Not the other stages:
//!
//! ```compile_fail,E0432
//! use relog_slicers::slice;
//! ```
//!
//! Not the processor:
//!
//! ```compile_fail,E0599
//! fn peek(replay: &relog_slicers::Replay) {
//!     replay.cpu();
//! }
//! ```
//!
//! Not what a stop carries:
//!
//! ```compile_fail,E0609
//! fn peek(stop: relog_slicers::Stop) {
//!     if let relog_slicers::Stop::Process(event) = stop {
//!         drop(event.change);
//!     }
//! }
//! ```
//!
//! And not the kinds of error:
//!
//! ```compile_fail,E0599
//! let _ = relog_slicers::Error::NothingKept;
//! ```

// The modules:
// - `api` is the supported surface: thin wrappers, so that all that they wrap is free to change.
// - `relogger` writes an excerpt of the instructions that it is told to keep, and `excerpt_writer`
//   puts its records into chunks.
// - `stages` tells it what to keep for `slice` and `prune`, and `redact` for the removal of secrets.

#![forbid(unsafe_code)]
// Much of the relogger serves only the stages behind `internal`.
#![cfg_attr(not(feature = "internal"), allow(dead_code))]

mod api;
mod chunk_sink;
mod error;
mod excerpt_writer;
#[cfg(feature = "internal")]
mod redact;
mod relogger;
mod revelations;
#[cfg(feature = "internal")]
mod stages;

pub use api::error::{Error, Result};
pub use api::processes::{Process, ProcessId, ProcessTable, RunningThread, Selector};
pub use api::relogger::{Options, Relogger, Scope};
pub use api::replay::{Reader, Replay, verify};
pub use api::stop::{Detail, Stop};
pub use api::unobserved::{Filter, Observer, Unobserved};
pub use relogger::Totals;

/// For the other crates of this workspace only. Anything here may change in any release.
#[cfg(feature = "internal")]
#[doc(hidden)]
pub mod internal {
    pub use crate::error::{Error, Result};
    pub use crate::relogger::{Filter, Granularity, Options, Relogger, Scope, Totals};
    pub use crate::stages::{
        Outputs, ProgressSink, Selection, Task, TimeSelection, prune, slice, slice_each,
    };

    /// The stage that removes secrets.
    pub mod redact {
        pub use crate::redact::*;
    }
}
