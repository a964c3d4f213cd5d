//! Replays any recording: an original or an excerpt, of a machine or of processes.

#![forbid(unsafe_code)]

mod byte_set;
mod error;
pub mod excerpt;
mod known;
pub mod original;
pub mod registers;
pub mod replay;
pub mod thread_table;
pub mod time;
pub mod timeline;

pub use byte_set::ByteSet;
pub use error::{Divergence, Error, Instant, Result};
pub use excerpt::survey;
pub use known::Known;
pub use replay::{Injected, Output, Replay, Saved, Stop, Stream, verify};
pub use time::{Seconds, kept_time};
