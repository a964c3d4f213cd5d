//! The `vmm` crate of relog.
