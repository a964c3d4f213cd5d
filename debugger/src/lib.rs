//! Debugging a recording: time travel, a gdb server, core files and an index of its history.
//!
//! ```text
//! gdb       the remote protocol, on gdbstub            serve()
//! session   threads, breakpoints, both directions      Session
//! timeline  any position, by way of checkpoints
//! fork      a throwaway copy to change and to run
//! core_file a process as an ELF core file              Core
//! index     who wrote what, and who called what        build_index(), Index
//! symbols   the guest's files on this host             Files
//! ```

#![forbid(unsafe_code)]

mod core_file;
mod elf;
mod error;
mod fork;
mod gdb;
mod index;
mod session;
mod symbols;
mod timeline;

pub use core_file::{Core, CoreError};
pub use error::{Error, Result};
pub use gdb::{Connection, GDB_COMMANDS, ParseTime, serve};
pub use index::{Action, Answer, BadTarget, Before, Index, IndexError, Target, build_index};
pub use session::{Halt, Plan, Reason, Session, User, Watchpoint};
pub use symbols::{Files, Location, Warning};
use symbols::{Module, Symbols};
pub use timeline::Usage;

fn hex(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(bytes)
}
