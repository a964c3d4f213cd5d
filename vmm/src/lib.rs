//! The `vmm` crate of relog.

pub mod boot;
pub mod event;
pub mod host;
pub mod log;
