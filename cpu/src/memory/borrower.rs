//! Names the other engines that pages are lent to.

use std::ops::{BitAnd, BitOr};

use bytemuck::{Pod, Zeroable};

/// One engine that keeps page tables of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Borrower(u8);

impl Borrower {
    /// How many there can be.
    pub const MOST: usize = u16::BITS as usize;

    /// The one with this number, if there can be one. The default has number 0.
    pub fn new(index: usize) -> Option<Self> {
        (index < Self::MOST).then_some(Self(index as u8))
    }

    /// Its number.
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// A set of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Borrowers(u16);

impl Borrowers {
    /// The empty set.
    pub const NONE: Self = Self(0);

    /// Whether it is empty.
    #[inline]
    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// Whether it has this member.
    pub fn contains(self, borrower: Borrower) -> bool {
        self.0 >> borrower.0 & 1 != 0
    }

    /// Adds or removes a member.
    pub fn set(&mut self, borrower: Borrower, is_member: bool) {
        self.0 = self.0 & !(1 << borrower.0) | u16::from(is_member) << borrower.0;
    }

    /// Those that are not among `others`.
    pub fn without(self, others: impl Into<Self>) -> Self {
        Self(self.0 & !others.into().0)
    }

    /// The members, in order.
    pub fn iter(self) -> impl Iterator<Item = Borrower> {
        (0..Borrower::MOST as u8).map(Borrower).filter(move |&borrower| self.contains(borrower))
    }
}

impl From<Borrower> for Borrowers {
    fn from(borrower: Borrower) -> Self {
        Self(1 << borrower.0)
    }
}

impl FromIterator<Borrower> for Borrowers {
    fn from_iter<I: IntoIterator<Item = Borrower>>(members: I) -> Self {
        members.into_iter().map(Self::from).fold(Self::NONE, BitOr::bitor)
    }
}

impl BitOr for Borrowers {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Borrowers {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}
