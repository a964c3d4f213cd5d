//! The `devices` crate of relog.
