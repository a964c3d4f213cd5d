//! The `cpu` crate of relog.
