//! The `recording` crate of relog.
