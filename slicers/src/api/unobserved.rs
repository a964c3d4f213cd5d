//! The one observer and filter that is supported.

/// The observer that watches nothing, and the filter that hides nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unobserved;

/// Watches a [`Replay`](crate::Replay). Only [`Unobserved`] implements it.
pub trait Observer: sealed::Sealed {}

/// Says what a [`Relogger`](crate::Relogger) must not store. Only [`Unobserved`] implements it.
pub trait Filter: Observer {}

impl sealed::Sealed for Unobserved {}
impl Observer for Unobserved {}
impl Filter for Unobserved {}

mod sealed {
    pub trait Sealed {}
}
