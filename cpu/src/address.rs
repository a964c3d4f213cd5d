//! Guest addresses and pages.

use std::fmt;

/// The size of a page, in bytes.
pub const PAGE_SIZE: usize = 4096;
pub(crate) const PAGE_SHIFT: u32 = 12;
const OFFSET_MASK: u64 = PAGE_SIZE as u64 - 1;

/// The contents of one page.
pub type Page = [u8; PAGE_SIZE];

macro_rules! address {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl $name {
            /// The first address of this address's page.
            pub const fn page(self) -> Self {
                Self(self.0 & !OFFSET_MASK)
            }

            /// The distance from the start of the page.
            pub const fn offset(self) -> usize {
                (self.0 & OFFSET_MASK) as usize
            }

            /// Splits `length` bytes from here into the parts that lie in one page each.
            pub fn pieces(self, length: usize) -> impl Iterator<Item = (Self, std::ops::Range<usize>)> {
                let mut done = 0;
                std::iter::from_fn(move || {
                    let (start, at) = (done, self + done as u64);
                    done += (PAGE_SIZE - at.offset()).min(length - done);
                    (done > start).then_some((at, start..done))
                })
            }
        }

        /// Wraps around, as the processor's address arithmetic does.
        impl std::ops::Add<u64> for $name {
            type Output = Self;
            fn add(self, bytes: u64) -> Self {
                Self(self.0.wrapping_add(bytes))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

address! {
    /// A guest-virtual address.
    VirtAddr
}

address! {
    /// A guest-physical address.
    PhysAddr
}

impl VirtAddr {
    /// Whether bits 47 to 63 are all equal, as every access requires.
    pub const fn is_canonical(self) -> bool {
        ((self.0 << 16) as i64 >> 16) as u64 == self.0
    }

    /// Whether the address lies in the upper half, where kernels live.
    pub const fn is_high(self) -> bool {
        self.0 >> 63 != 0
    }
}

impl PhysAddr {
    /// The frame that holds this address. Addresses from 16 TiB up share a frame that is never RAM.
    #[inline]
    pub fn frame(self) -> Frame {
        Frame(u32::try_from(self.0 >> PAGE_SHIFT).unwrap_or(u32::MAX))
    }
}

/// The number of a guest-physical page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frame(pub u32);

impl Frame {
    /// The address of the frame's first byte.
    pub const fn address(self) -> PhysAddr {
        PhysAddr((self.0 as u64) << PAGE_SHIFT)
    }
}
