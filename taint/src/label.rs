//! What a tainted byte carries.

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
    /// It was computed from the origin, or looked up by it.
    Derived,
    /// It is a copy of the origin.
    Copy,
}

/// The taint of one byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label(u16);

impl Label {
    const ORIGIN_BITS: u32 = 13;

    /// No taint.
    pub const CLEAN: Self = Self(0);

    /// A taint.
    pub fn new(origin: Origin, grade: Grade) -> Self {
        Self((grade as u16) << Self::ORIGIN_BITS | origin.0)
    }

    /// Whether there is any taint.
    pub fn is_tainted(self) -> bool {
        self != Self::CLEAN
    }

    /// How the byte relates to its origin, if it is tainted.
    pub fn grade(self) -> Option<Grade> {
        match self.0 >> Self::ORIGIN_BITS {
            0 => None,
            1 => Some(Grade::Ingredient),
            2 => Some(Grade::Position),
            3 => Some(Grade::Derived),
            _ => Some(Grade::Copy),
        }
    }

    /// Where the taint comes from, if there is any.
    pub fn origin(self) -> Option<Origin> {
        self.is_tainted().then_some(Origin(self.0 & Origin::SEVERAL.0))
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
            Self(stronger | Origin::SEVERAL.0)
        } else {
            Self(stronger)
        }
    }
}
