//! What a tainted byte carries.

use super::choice::Choice;

/// Which source a taint comes from. Whoever plants the taint gives the numbers their meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin(u16);

impl Origin {
    /// More than one source, or one whose number is too high to tell apart.
    pub const SEVERAL: Self = Self((1 << Label::ORIGIN_BITS) - 1);

    /// The source with this number.
    pub fn new(number: usize) -> Self {
        Self(number.min(Self::SEVERAL.0.into()) as u16)
    }
}

/// How a byte relates to its origin. Where two meet, the later in this list wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grade {
    /// A secret was computed from it. Its copies are tainted, but not what is computed from it.
    Ingredient = 1,
    /// A length or an address that depends on the origin. It lives in registers, and not for long.
    Position,
    /// An address in a program that the origin chose. What is loaded through it is derived.
    Chosen,
    /// It was computed from the origin, or looked up by it.
    Derived,
    /// It is a copy of the origin.
    Copy,
}

/// The taint of one byte. Only a chosen pointer has a depth and a number.
///
/// ```text
/// 31   29 28      16 15   14 13       0
/// | grade |  origin  | depth |  number  |
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label(u32);

impl Label {
    const ORIGIN_BITS: u32 = 13;
    const ORIGIN_SHIFT: u32 = 16;
    const GRADE_SHIFT: u32 = Self::ORIGIN_SHIFT + Self::ORIGIN_BITS;

    /// No taint.
    pub const CLEAN: Self = Self(0);

    /// A taint.
    pub fn new(origin: Origin, grade: Grade) -> Self {
        Self((grade as u32) << Self::GRADE_SHIFT | u32::from(origin.0) << Self::ORIGIN_SHIFT)
    }

    /// Whether there is any taint.
    pub fn is_tainted(self) -> bool {
        self != Self::CLEAN
    }

    /// How the byte relates to its origin, if it is tainted.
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

    /// Where the taint comes from, if there is any.
    pub fn origin(self) -> Option<Origin> {
        self.is_tainted()
            .then_some(Origin((self.0 >> Self::ORIGIN_SHIFT) as u16 & Origin::SEVERAL.0))
    }

    pub(crate) fn choice(self) -> Option<Choice> {
        let bits = self.0 as u16;
        let (number, depth) = (bits % (1 << Choice::NUMBER_BITS), bits >> Choice::NUMBER_BITS);
        (self.grade() == Some(Grade::Chosen)).then_some(Choice { number, depth: depth as u8 })
    }

    /// The same origin, as a chosen pointer.
    pub(crate) fn with_choice(self, choice: Choice) -> Self {
        debug_assert!(self.is_tainted());
        let bits = u32::from(choice.depth) << Choice::NUMBER_BITS | u32::from(choice.number);
        Self(self.with_grade(Grade::Chosen).0 | bits)
    }

    /// Whether all that is computed from the byte is tainted as well.
    pub fn spreads(self) -> bool {
        self.grade() >= Some(Grade::Derived)
    }

    /// The same origin at another grade; clean stays clean.
    pub fn with_grade(self, grade: Grade) -> Self {
        self.origin().map_or(Self::CLEAN, |origin| Self::new(origin, grade))
    }

    /// The label of a byte that depends on both.
    pub fn join(self, other: Self) -> Self {
        if self == other {
            return self;
        }
        let stronger = self.0.max(other.0);
        if self.spreads() && other.spreads() && self.origin() != other.origin() {
            Self(stronger | u32::from(Origin::SEVERAL.0) << Self::ORIGIN_SHIFT)
        } else {
            Self(stronger)
        }
    }
}
