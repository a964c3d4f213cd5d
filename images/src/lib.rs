//! The `images` crate of relog.
