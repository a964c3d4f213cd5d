//! The kernel's descriptors, files, page cache and packets.
//!
//! An [`IoProfile`] knows where these are in one build of the kernel, and an [`IoView`] reads them at
//! one instant. To see them change, stop the replay at the [`Hook`]s, and have the view decode the
//! [`KernelCall`] that is about to run.
//!
//! Handles such as [`File`] are addresses in the kernel, and hold only while it keeps the object.

mod calls;
mod descriptors;
mod layout;
mod page_cache;
mod sockets;
mod transfers;

use relog_cpu::{PhysAddr, Ram, VirtAddr};
use serde::{Deserialize, Serialize};

pub use calls::{Hook, KernelCall, Request};
pub use descriptors::{Dentry, Descriptor, File, Mount};
pub use layout::{IoProfile, IoProfileError};
pub use page_cache::{CachedPage, Inode, InodeKey, PageCache};
pub use sockets::{Endpoints, Packet, Protocol};
pub use transfers::{Direction, Transfer};

use super::{Kernel, Task};
use crate::{Text, Tid};

/// Says which bytes of a replay's RAM are the guest's. An excerpt does not hold them all.
pub trait KnownMemory {
    /// Whether it holds these bytes, which lie in one frame.
    fn holds(&self, at: PhysAddr, length: usize) -> bool;
}

/// Bytes of RAM within one frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The first.
    pub at: PhysAddr,
    /// How many.
    pub length: usize,
}

impl Piece {
    /// The pieces of `length` bytes from `at`.
    pub fn split(at: PhysAddr, length: usize) -> impl Iterator<Item = Self> {
        at.pieces(length).map(|(at, part)| Self { at, length: part.len() })
    }
}

/// Bytes of the running process's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// The first.
    pub at: VirtAddr,
    /// How many.
    pub length: u64,
}

/// The process that does something, which may be one of the kernel's own.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Actor {
    /// Its pid in the guest's root namespace.
    pub pid: u32,
    /// Its name at the time.
    pub name: Text,
}

/// A look at the kernel's input and output at one instant. What cannot be read is `None`.
pub struct IoView<'a> {
    kernel: Kernel<'a>,
    profile: &'a IoProfile,
    at: &'a layout::Offsets,
}

impl IoProfile {
    /// Looks at `ram`, of which all is the guest's unless `known` says otherwise.
    pub fn view<'a>(&'a self, ram: &'a Ram, known: Option<&'a dyn KnownMemory>) -> IoView<'a> {
        let kernel = Kernel { known, ..Kernel::new(&self.processes, ram) };
        IoView { kernel, profile: self, at: &self.offsets }
    }
}

impl IoView<'_> {
    fn task(&self) -> Option<Task> {
        self.kernel.current()
    }

    /// The process on the CPU.
    pub fn actor(&self) -> Option<Actor> {
        let leader = self.kernel.leader(self.task()?)?;
        let name = Text::until_nul(&self.kernel.comm(leader)?);
        Some(Actor { pid: self.kernel.tid(leader)?.0, name })
    }

    /// The thread on the CPU.
    pub fn thread(&self) -> Option<Tid> {
        self.kernel.tid(self.task()?)
    }

    /// Where the first `length` bytes of the running process's `buffers` are, if all are in RAM.
    pub fn pieces(&self, buffers: &[Buffer], mut length: u64) -> Option<Vec<Piece>> {
        let root = self.kernel.page_tables(self.kernel.mm(self.task()?)?)?;
        let mut pieces = Vec::new();
        for buffer in buffers {
            let used = buffer.length.min(length);
            for (at, part) in buffer.at.pieces(used as usize) {
                let at = self.kernel.ram.translate(root, at)?.phys;
                pieces.push(Piece { at, length: part.len() });
            }
            length -= used;
        }
        (length == 0).then_some(pieces)
    }

    /// The arguments and the environment that exec gave the running process.
    pub fn arguments(&self) -> Option<Vec<Piece>> {
        /// More than exec accepts.
        const LONGEST: u64 = 8 << 20;
        let mm = self.kernel.mm(self.task()?)?.0;
        let start = self.kernel.u64(mm, self.kernel.at.mm_arg_start)?;
        let length = self.kernel.u64(mm, self.at.mm_environment_end)?.checked_sub(start)?;
        self.pieces(&[Buffer { at: VirtAddr(start), length }], length.min(LONGEST))
    }

    fn u8(&self, base: u64, offset: u32) -> Option<u8> {
        self.kernel.array(base, offset).map(u8::from_le_bytes)
    }

    fn u16(&self, base: u64, offset: u32) -> Option<u16> {
        self.kernel.array(base, offset).map(u16::from_le_bytes)
    }
}
