//! The `vmm` crate of relog.

pub mod boot;
pub mod host;
