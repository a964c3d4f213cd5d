//! What runs inside a guest.
//!
//! [`INIT`] is the guest's first process; its source is in `init/`. The host hands it a [`Job`] in
//! the initramfs, and it answers with one line on the control port of the virtio console:
//! `exit STATUS` or `error STATUS MESSAGE`. Each byte that the host sends on that port is a signal
//! for the command, apart from the messages of [`exec`].

mod account;
pub mod exec;
mod job;

pub use account::{Account, GROUPS_PATH, USERS_PATH};
pub use job::{COPIES_DIR, INIT_PATH, JOB_PATH, Job, LIBRARIES_DIR, Mount, NEW_ROUND, TIMED_OUT};

/// The guest's init, a static x86-64 Linux program.
pub const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));
