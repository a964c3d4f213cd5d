//! Follows tainted bytes through a replay, in registers and RAM, in user and kernel code.
//!
//! # The idea
//!
//! A [`Cell`] names one byte of a register or of *physical* memory, and a [`Shadow`] holds a
//! [`Label`] for each. So taint passes through the kernel's pipes, sockets and page cache like any
//! other data, and no system call is modelled.
//!
//! Most instructions touch no taint, and a [`TaintTracker`] lets them run at full speed. As an
//! observer it stops the processor before tainted memory, and the processor's guard stops it before
//! tainted registers. That one instruction is then stepped:
//!
//! ```text
//! instruction --Stepper--> Effect --Policy--> new labels in the Shadow
//!                          (which bytes came  (which of those links
//!                           from which, how)   carry taint)
//! ```
//!
//! An [`Effect`] is plain data, so it also serves to follow a byte backwards. `choice` says how far
//! a pointer carries taint.
//!
//! # Invariants
//!
//! - No instruction reads or writes a tainted byte outside a step. For that, a frame is evicted
//!   from the TLB when it gains its first taint, and is not cached again while it has any.
//! - All assignments of an effect read the labels from before the instruction.
//! - Taint follows data, never control: a branch on a tainted flag taints nothing.
//! - The stack pointer and page table entries in use hold no taint, as nothing could run without them.

#![forbid(unsafe_code)]

mod cell;
mod choice;
mod effect;
mod label;
mod policy;
mod rules;
mod shadow;
mod stepper;
#[cfg(test)]
mod tests;
mod tracker;

pub use cell::{Cell, CellSpan, layout, register_bytes};
pub use effect::{Effect, Link, Load, Source};
pub use label::{Grade, Label, Origin};
pub use policy::{Linkage, Policy};
pub use shadow::{RegisterLabels, Shadow};
pub use stepper::{NextStep, Stepper};
pub use tracker::{Stepped, TaintTracker};
