//! The `tests` crate of relog.
