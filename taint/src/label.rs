//! What a tainted byte carries.

use super::choice::Choice;
use super::origin::{Origin, OriginSet};

/// How a byte relates to its origins. Where two meet, the later in this list wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grade {
    /// A secret was computed from it. Its copies are tainted, but not what is computed from it.
    Ingredient = 1,
    /// A length or an address that depends on the origin. It lives in registers, and not for long.
    Position,
    /// An address in a program that the origin chose. What is loaded through it is derived.
    Chosen,
    /// It was computed from the origin, looked up by it, or decided by it.
    Derived,
    /// It is a copy of the origin.
    Copy,
}

/// The taint of one byte. Only a chosen pointer has a depth and a number. A derived byte uses the
/// depth to say that it is a [tally](Self::is_tally).
///
/// ```text
/// 63   61 60   59 58    45 44            0
/// | grade | depth | number | set of origins |
/// ```
///
/// A label with more than one origin means something only to the [`Shadow`](crate::Shadow) that
/// made it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label(u64);

impl Label {
    const NUMBER_SHIFT: u32 = OriginSet::BITS;
    const DEPTH_SHIFT: u32 = Self::NUMBER_SHIFT + Choice::NUMBER_BITS;
    const GRADE_SHIFT: u32 = Self::DEPTH_SHIFT + 2;
    const SET: u64 = (1 << OriginSet::BITS) - 1;

    /// No taint.
    pub const CLEAN: Self = Self(0);

    /// A taint with one origin.
    pub fn new(origin: Origin, grade: Grade) -> Self {
        Self((grade as u64) << Self::GRADE_SHIFT).with_set(OriginSet::of(origin))
    }

    /// Whether there is any taint.
    #[inline]
    pub fn is_tainted(self) -> bool {
        self != Self::CLEAN
    }

    /// How the byte relates to its origins, if it is tainted.
    #[inline]
    pub fn grade(self) -> Option<Grade> {
        match self.0 >> Self::GRADE_SHIFT {
            0 => None,
            1 => Some(Grade::Ingredient),
            2 => Some(Grade::Position),
            3 => Some(Grade::Chosen),
            4 => Some(Grade::Derived),
            _ => Some(Grade::Copy),
        }
    }

    /// The origin, if there is exactly one. [`Shadow::origins`](crate::Shadow::origins) lists any number.
    pub fn sole_origin(self) -> Option<Origin> {
        self.set().sole().filter(|_| self.is_tainted())
    }

    #[inline]
    pub(crate) fn set(self) -> OriginSet {
        OriginSet(self.0 & Self::SET)
    }

    #[inline]
    pub(crate) fn with_set(self, set: OriginSet) -> Self {
        debug_assert!(self.is_tainted());
        Self(self.0 & !Self::SET | set.0)
    }

    #[inline]
    pub(crate) fn choice(self) -> Option<Choice> {
        let number = (self.0 >> Self::NUMBER_SHIFT) as u16 % (1 << Choice::NUMBER_BITS);
        let depth = (self.0 >> Self::DEPTH_SHIFT) as u8 % 4;
        (self.grade() == Some(Grade::Chosen)).then_some(Choice { number, depth })
    }

    /// The same origins, as a chosen pointer.
    pub(crate) fn with_choice(self, choice: Choice) -> Self {
        debug_assert!(self.is_tainted());
        let depth = u64::from(choice.depth) << Self::DEPTH_SHIFT;
        let number = u64::from(choice.number) << Self::NUMBER_SHIFT;
        Self(self.with_grade(Grade::Chosen).0 | depth | number)
    }

    /// Whether the byte counts how often something tainted had a certain value.
    #[inline]
    pub(crate) fn is_tally(self) -> bool {
        self.is_tainted() && self == self.as_tally()
    }

    /// The same origins, as a tally.
    #[inline]
    pub(crate) fn as_tally(self) -> Self {
        debug_assert!(self.is_tainted());
        Self(self.with_grade(Grade::Derived).0 | 1 << Self::DEPTH_SHIFT)
    }

    /// Whether all that is computed from the byte is tainted as well.
    #[inline]
    pub fn spreads(self) -> bool {
        self.grade() >= Some(Grade::Derived)
    }

    /// The same origins at another grade; clean stays clean.
    #[inline]
    pub fn with_grade(self, grade: Grade) -> Self {
        match self {
            Self::CLEAN => self,
            _ => Self((grade as u64) << Self::GRADE_SHIFT | self.0 & Self::SET),
        }
    }

    /// The one whose grade and choice a byte gets if it depends on both.
    #[inline]
    pub(crate) fn stronger(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }

    /// Whether its origins count in a byte that also depends on the `strongest`. Those of a length
    /// or an ingredient give way.
    #[inline]
    pub(crate) fn counts_beside(self, strongest: Self) -> bool {
        self.grade() >= strongest.grade().min(Some(Grade::Chosen)) && self.is_tainted()
    }
}
