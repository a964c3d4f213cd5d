//! Follows tainted bytes through a replay, in registers and RAM, in user and kernel code.
//!
//! # How to use it
//!
//! Wrap a replay in a [`TaintedReplay`], and run that from stop to stop. At any stop, give some
//! bytes an [`Origin`] each, or ask which origins some bytes have:
//!
//! ```no_run
//! # use relog_cpu::{VirtAddr, gpr};
//! # use relog_replay::{Replay, Stop};
//! # use relog_taint_engine::{CellSpan, Linkage, Origin, Policy, TaintedReplay};
//! # fn example(replay: Replay, buffer: VirtAddr) -> relog_replay::Result<()> {
//! let policy = Policy { linkage: Linkage::Data, ..Policy::default() };
//! let mut tainted = TaintedReplay::new(replay, policy);
//! // The 100 bytes of a buffer become origins 5000 to 5099. A span covers a page at most.
//! let (replay, shadow) = tainted.split();
//! shadow.number(CellSpan::memory(replay.cpu(), buffer, 100), Origin(5000));
//!
//! while tainted.run(u64::MAX)? != Stop::End {
//!     let label = tainted.shadow().join_all(CellSpan::gpr(gpr::RAX));
//!     println!("rax is made from {:?}", tainted.shadow().origins(label));
//! }
//! # Ok(())
//! # }
//! ```
//!
//! A label names the exact set of its origins, however many there are. The [`Linkage`] says which
//! dependencies count. [`TaintedReplay::run_visiting`] also shows each instruction that touches
//! taint. Those instructions cost far more than the others, so label no more than the question needs.
//! A client that must run the replay by itself, as redaction does, uses a [`TaintTracker`].
//!
//! # The idea
//!
//! A [`Cell`] names one byte of a register or of *physical* memory, and a [`Shadow`] holds a
//! [`Label`] for each. So taint passes through the kernel's pipes, sockets and page cache like any
//! other data, and no system call is modelled. The sectors of disks have labels too.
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
//! a pointer carries taint, and `control` how far a branch does.
//!
//! # Invariants
//!
//! - No instruction reads or writes a tainted byte outside a step. For that, a frame is evicted
//!   from the TLB when it gains taint. It is cached again only with its tainted bytes as holes, and for
//!   fetches only once those have breakpoints (`code`).
//! - All assignments of an effect read the labels from before the instruction.
//! - A branch on a tainted flag taints nothing, unless the linkage is [`Linkage::Control`] or the
//!   flag comes from a tally.
//! - The stack pointer and page table entries in use hold no taint, as nothing could run without them.

#![forbid(unsafe_code)]

mod cell;
mod choice;
mod code;
mod control;
mod driver;
mod effect;
mod label;
mod origin;
mod policy;
mod rules;
mod shadow;
mod stepper;
#[cfg(test)]
mod tests;
mod tracker;

pub use cell::{Cell, CellSpan, layout, register_bytes};
pub use driver::TaintedReplay;
pub use effect::{Effect, Link, Load, Source};
pub use label::{Grade, Label};
pub use origin::Origin;
pub use policy::{Linkage, Policy};
pub use shadow::{RegisterLabels, Shadow};
pub use stepper::{NextStep, Stepper};
pub use tracker::{Stepped, TaintTracker};
