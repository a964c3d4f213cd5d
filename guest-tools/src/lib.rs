//! The `guest-tools` crate of relog.
