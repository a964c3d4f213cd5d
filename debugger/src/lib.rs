//! Debugging a recording: time travel, a gdb server and core files.
//!
//! ```text
//! gdb       the remote protocol, on gdbstub            serve()
//! session   threads, breakpoints, both directions      Session
//! fork      a throwaway copy to change and to run
//! script    the same by lines of Python or Perl        ScriptSession, Console
//! dap       that, for editors                          serve_dap()
//! core_file a process as an ELF core file              Core
//! ```

#![forbid(unsafe_code)]

mod core_file;
mod dap;
mod error;
mod fork;
mod gdb;
mod script;
mod session;

pub use core_file::{Core, CoreError};
pub use dap::serve_dap;
pub use error::{Error, Result};
pub use gdb::{Connection, GDB_COMMANDS, ParseTime, serve};
use relog_introspect::symbols::{self, Module};
pub use relog_introspect::symbols::{Files, Location, Warning};
pub use relog_replay::Usage;
pub use script::{Breakpoint, Console, Direction, Pause, Scope, ScriptSession, Stride};
pub use session::{
    Bookmark, Condition, Halt, Plan, Reason, Session, SystemCalls, User, Watchpoint,
};

fn hex(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(bytes)
}
