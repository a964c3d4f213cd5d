//! The `debugger` crate of relog.
