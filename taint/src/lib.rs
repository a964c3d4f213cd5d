//! Follows tainted bytes through a replay, in registers and RAM, in user and kernel code.
//!
//! A [`Shadow`] holds a [`Label`] for every [`Cell`]. A [`Tracker`] lets untainted code run at full
//! speed: as an observer it stops the processor before tainted memory, and the processor's guard
//! stops it before tainted registers. That one instruction is then stepped, `rules` turns it into
//! an `Effect`, and the [`Policy`] moves the labels accordingly.

pub mod cell;
pub mod effect;
mod label;
mod policy;
mod rules;
mod shadow;
pub mod stepper;
#[cfg(test)]
mod tests;
mod tracker;

pub use cell::{Cell, Span};
pub use label::{Grade, Label, Origin};
pub use policy::{Linkage, Policy};
pub use shadow::Shadow;
pub use stepper::Next;
pub use tracker::Tracker;

pub use shadow::RegisterLabels;
