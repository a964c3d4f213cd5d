//! Replays any recording: an original or an excerpt, of a machine or of processes.

#![forbid(unsafe_code)]

mod byte_set;
mod divergence;
mod error;
pub mod excerpt;
mod known;
mod original;
mod position;
pub mod registers;
pub mod replay;
mod stop;
pub mod thread_table;
pub mod time;
pub mod timeline;

pub use byte_set::ByteSet;
pub use divergence::Divergence;
pub use error::{Error, Result};
pub use excerpt::{Instant, survey};
pub use known::Known;
pub use position::{BadPosition, Moment, Position, Timestamp};
pub use replay::{Replay, Saved, verify};
pub use stop::{Injected, Output, Stop, Stream};
pub use time::{Seconds, kept_time};
