//! What the output is doing, at either level.

/// The state of an output. It changes only at a stop of the input, and only in these ways:
///
/// ```text
///             snapshot            skip
/// Unopened ------------> Keeping ------> Skipping
///                         ^ | ^             | |
///                         | | +--stitch-----+ |
///                  stitch | | cut             | cut
///                         | v                 |
///                        Cutting <------------+
/// ```
///
/// A gap in the input acts as a skip if it leaves out no time, and otherwise as a cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Nothing has been kept yet.
    Unopened,
    /// Within a kept interval, and keeping instructions.
    Keeping,
    /// Within a kept interval, in a gap that leaves out instructions and no time.
    Skipping,
    /// In a gap between two kept intervals.
    Cutting,
}

/// A kind of gap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Gap {
    Skip,
    Cut,
}

impl Phase {
    /// The phase once a gap has been asked for. A cut is never made into a skip, as its stops are
    /// lost already.
    pub fn after(self, gap: Gap) -> Self {
        match (self, gap) {
            (Self::Unopened, _) => Self::Unopened,
            (Self::Keeping | Self::Skipping, Gap::Skip) => Self::Skipping,
            (Self::Cutting, _) | (_, Gap::Cut) => Self::Cutting,
        }
    }

    pub fn is_gap(self) -> bool {
        matches!(self, Self::Skipping | Self::Cutting)
    }

    /// Whether the input's time and stops go into the output.
    pub fn is_in_interval(self) -> bool {
        matches!(self, Self::Keeping | Self::Skipping)
    }
}
