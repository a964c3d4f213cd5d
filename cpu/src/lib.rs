//! An x86-64 processor with its RAM. It knows no device and no file.
//!
//! A [`Cpu`] is three things: a [`Vcpu`], the [`GuestRam`] that it runs on, and a [`CodeCache`].
//! [`Cpu::run`] executes guest code until something needs the caller, which it says with an [`Exit`].
//! An [`Observer`] can watch memory. The guest can never tell what was cached or translated.
//!
//! | Module | Job |
//! | --- | --- |
//! | `table` | how each instruction is treated |
//! | `translate` | writes host code for blocks of guest code |
//! | `code` | holds that code, and finds it again |
//! | `jit` | the registers of that code, and how to enter and leave it |
//! | `dispatch` | the run loop, and TLB misses |
//! | `interpret` | system instructions, strings and traps |
//! | `debug` | the debug registers |
//! | `seat` | where vCPUs wait for their turn |
//! | `coverage` | which bytes were run and written, if anyone asks |
//! | `memory` | the MMU, and all that must change when RAM does |
//!
//! Guest code is untrusted. Translated code reaches memory only through a TLB entry, an aperture or an
//! answer of the dispatcher, and those point into the guest's RAM or at a copy of one operand.
//! `unsafe` is in `mapping`, `ram`, `jit`,
//! the one call of it in `dispatch`, and two marker traits in `memory::set`.

mod address;
pub mod bits;
mod byte_set;
mod clock;
mod code;
mod coverage;
mod cpu;
mod debug;
mod dispatch;
mod dma;
mod error;
mod exit;
mod fpu;
mod guards;
mod interpret;
mod jit;
mod landmark_filter;
mod mapping;
mod memory;
mod observer;
mod profile;
mod ram;
mod register_set;
mod seat;
mod state;
mod table;
mod translate;
mod vcpu;

pub use address::{Frame, PAGE_SIZE, Page, PhysAddr, VirtAddr};
pub use byte_set::ByteSet;
pub use clock::LentClock;
pub use code::{CodeCache, Tiering};
pub use coverage::PageBits;
pub use cpu::Cpu;
pub use dma::{DeviceRam, Direction, DiskTransfer, DmaMemory, DmaRegion, Medium};
pub use error::Error;
pub use exit::{Exception, Exit, Shutdown, Source, Target, Trap};
pub use fpu::XsaveArea;
pub use interpret::{Startup, StartupError};
pub use jit::gate::Gate;
pub use landmark_filter::LandmarkFilter;
pub use memory::{
    Borrower, Borrowers, Bucket, Contention, Contents, DirtySet, GuestRam, Loan, PageHashBuckets,
    Revocation, Right, Translation, page_fingerprint,
};
pub use observer::{
    Access, AccessKind, Accessor, DataAccess, Interest, LateReads, Observer, Unobserved, Verdict,
};
pub use profile::{MachineModel, Profile, host_model, host_vendor};
pub use ram::{PinnedRam, Ram};
pub use register_set::RegisterSet;
pub use seat::{SaveArea, Seat};
pub use state::{Registers, State, System, Table, X87, gpr};
pub use table::Treatment;
pub use vcpu::Vcpu;
