//! Processes as plain data: the events, and the table that is built from them alone.

mod event;
mod select;
mod signal;
mod table;
mod text;
mod title;
mod wire;

pub use event::{Change, Mapping, ProcessEvent, ProcessId, Program, Rights, SpaceId, Tid};
pub use select::{SelectError, Selector};
pub use signal::{ExitStatus, Signal, signal_name};
pub(crate) use table::replace_mappings;
pub use table::{Process, ProcessTable, RunningThread};
pub use text::Text;
pub use title::ArgumentArea;
