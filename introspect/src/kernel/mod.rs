//! Reading a running kernel's structures out of RAM, without side effects.
//!
//! The guest is untrusted, so any pointer may lead nowhere or in a circle. Every read may fail, and
//! every read uses up fuel, which ends all loops.

mod files;
pub mod io;
mod mappings;
mod tasks;

use std::cell::Cell;

use relog_cpu::{PhysAddr, Ram, VirtAddr};

pub use mappings::{Mm, Usage};
pub use tasks::Task;

use crate::image::profile::Offsets;
use crate::{Profile, Text};

/// How many bytes one [`Kernel`] may read: enough to list 400,000 mappings.
const FUEL: usize = if cfg!(test) { 256 << 10 } else { 256 << 20 };
/// What a read costs at least.
const SMALLEST_READ: usize = 16;
/// Where all RAM is mapped if the kernel cannot move that mapping.
const DEFAULT_DIRECT_MAP: u64 = 0xffff_8880_0000_0000;
/// The size of the kernel image's mapping.
const IMAGE_SPAN: u64 = 1 << 30;

/// A look at the kernel at one instant.
pub struct Kernel<'a> {
    ram: &'a Ram,
    profile: &'a Profile,
    at: &'a Offsets,
    direct_map: u64,
    fuel: Cell<usize>,
    /// Which bytes of RAM are the guest's, if not all are.
    known: Option<&'a dyn io::KnownMemory>,
}

impl<'a> Kernel<'a> {
    pub fn new(profile: &'a Profile, ram: &'a Ram) -> Self {
        let in_image = |address: u64| ram.word(PhysAddr(address.wrapping_sub(profile.image_base)));
        let direct_map = profile.variables.page_offset_base.and_then(in_image);
        let direct_map = direct_map.unwrap_or(DEFAULT_DIRECT_MAP);
        Self { ram, profile, at: &profile.offsets, direct_map, fuel: FUEL.into(), known: None }
    }

    fn if_known(&self, at: PhysAddr, length: usize) -> Option<PhysAddr> {
        self.known.is_none_or(|known| known.holds(at, length)).then_some(at)
    }

    /// Only stacks and modules need a page walk; the rest is at a fixed distance from its frames.
    fn translate(&self, address: VirtAddr) -> Option<PhysAddr> {
        let direct = PhysAddr(address.0.wrapping_sub(self.direct_map));
        let in_image = |address: u64| PhysAddr(address.wrapping_sub(self.profile.image_base));
        if self.ram.contains(direct.frame()) {
            Some(direct)
        } else if in_image(address.0).0 < IMAGE_SPAN {
            Some(in_image(address.0))
        } else {
            // Not CR3, which hides the kernel while page-table isolation is on.
            Some(self.ram.translate(in_image(self.profile.variables.init_top_pgt), address)?.phys)
        }
    }

    fn read_through(
        &self,
        translate: impl Fn(VirtAddr) -> Option<PhysAddr>,
        address: u64,
        bytes: &mut [u8],
    ) -> Option<()> {
        self.fuel.set(self.fuel.get().checked_sub(bytes.len().max(SMALLEST_READ))?);
        let mut pieces = VirtAddr(address).pieces(bytes.len());
        pieces.try_for_each(|(at, range)| {
            self.ram.read(self.if_known(translate(at)?, range.len())?, &mut bytes[range])
        })
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        self.read_through(|at| self.translate(at), address, bytes)
    }

    fn array<const N: usize>(&self, base: u64, offset: u32) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(field(base, offset), &mut bytes).map(|()| bytes)
    }

    fn u32(&self, base: u64, offset: u32) -> Option<u32> {
        self.array(base, offset).map(u32::from_le_bytes)
    }

    /// Reads an aligned word. This is the tracker's inner loop, so it copies nothing.
    fn u64(&self, base: u64, offset: u32) -> Option<u64> {
        self.fuel.set(self.fuel.get().checked_sub(SMALLEST_READ)?);
        self.ram.word(self.if_known(self.translate(VirtAddr(field(base, offset)))?, 8)?)
    }

    fn pointer(&self, base: u64, offset: u32) -> Option<u64> {
        self.u64(base, offset).filter(|&pointer| pointer != 0)
    }

    fn short_string(&self, address: u64) -> Option<Text> {
        self.array::<32>(address, 0).map(|bytes| Text::until_nul(&bytes))
    }

    /// The structs on the `list_head` at `head`, which are linked at offset `link`.
    fn list(&self, head: u64, link: u32) -> impl Iterator<Item = u64> {
        let mut seen = rustc_hash::FxHashSet::default();
        std::iter::successors(self.u64(head, 0), |&node| self.u64(node, 0))
            .take_while(move |&node| node != head && seen.insert(node))
            .map(move |node| node.wrapping_sub(link.into()))
    }
}

fn field(base: u64, offset: u32) -> u64 {
    base.wrapping_add(offset.into())
}
