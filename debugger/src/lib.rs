//! Debugging a recording: time travel, a gdb server and core files.
//!
//! ```text
//! gdb       the remote protocol, on gdbstub            serve()
//! session   threads, breakpoints, both directions      Session
//! fork      a throwaway copy to change and to run
//! core_file a process as an ELF core file              Core
//! ```

#![forbid(unsafe_code)]

mod core_file;
mod error;
mod fork;
mod gdb;
mod session;

pub use core_file::{Core, CoreError};
pub use error::{Error, Result};
pub use gdb::{Connection, GDB_COMMANDS, ParseTime, serve};
use relog_introspect::symbols::{self, Module};
pub use relog_introspect::symbols::{Files, Location, Warning};
pub use relog_replay::Usage;
pub use session::{Halt, Plan, Reason, Session, User, Watchpoint};

fn hex(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(bytes)
}
