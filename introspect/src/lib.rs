//! The `introspect` crate of relog.
