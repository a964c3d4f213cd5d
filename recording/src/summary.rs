//! What a recording says about itself at its end.

use std::ops::Range;

use crate::index::Index;
use crate::wire::v2::{Field, summary_field as field};
use crate::wire::{FromWire, ToWire, v1};
use crate::{Costs, Error, Result, Version, decode, encode, encoded, limits, take};

/// What is known only when a recording is finished. All times are in nanoseconds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// The kept intervals of guest time, in order, counted from the start of the original.
    pub intervals: Vec<Range<u64>>,
    /// How long the recorder ran the guest in KVM. Zero in an excerpt.
    pub kvm_nanos: u64,
    /// How long the recorder ran the guest in the translator. Zero in an excerpt.
    pub translator_nanos: u64,
    /// How often the recorder entered KVM. Unknown in an excerpt and in version 1.
    pub kvm_entries: Option<u64>,
    /// How many events are at landmarks. Unknown in an excerpt and in version 1.
    pub landmarks: Option<u64>,
    /// Where the recorder's time went. Unknown in an excerpt and in version 1.
    pub costs: Option<Costs>,
}

impl Summary {
    /// The guest time that the recording covers, without its gaps.
    pub fn duration(&self) -> u64 {
        let lengths = self.intervals.iter().map(|kept| kept.end.saturating_sub(kept.start));
        lengths.fold(0, u64::saturating_add)
    }

    /// The times from the recording's start to its end, gaps included.
    pub fn extent(&self) -> Range<u64> {
        let (first, last) = (self.intervals.first(), self.intervals.last());
        first.map_or(0, |first| first.start)..last.map_or(0, |last| last.end)
    }

    fn validate(&self) -> Result<()> {
        let count = self.intervals.len() as u64;
        Error::check_limit("the number of kept intervals", count, limits::INTERVALS as u64)?;
        if self.intervals.iter().flat_map(|kept| [kept.start, kept.end]).is_sorted() {
            Ok(())
        } else {
            Err(Error::malformed("the kept intervals are out of order"))
        }
    }

    /// Reads the payload of the summary chunk, which holds the index too.
    pub(crate) fn decode(version: Version, mut payload: &[u8]) -> Result<(Self, Index)> {
        let (stored, mut fields) = match version {
            Version::V1 => (decode(payload)?, &[][..]),
            Version::V2 => (take(&mut payload)?, payload),
        };
        let v1::Summary { intervals, kvm_nanos, translator_nanos, index } = stored;
        let mut summary = Self { intervals, kvm_nanos, translator_nanos, ..Self::default() };
        while !fields.is_empty() {
            let Field { tag, value } = take(&mut fields)?;
            match tag {
                field::KVM_ENTRIES => summary.kvm_entries = Some(decode(value)?),
                field::LANDMARKS => summary.landmarks = Some(decode(value)?),
                field::COSTS => summary.costs = Some(Costs::from_wire(decode(value)?)),
                _ => {}
            }
        }
        summary.validate()?;
        Ok((summary, Index::from_wire(index)))
    }

    pub(crate) fn encode(&self, version: Version, index: &Index) -> Result<Vec<u8>> {
        self.validate()?;
        let Self { intervals, kvm_nanos, translator_nanos, kvm_entries, landmarks, costs } =
            self.clone();
        let index = index.to_wire();
        let mut payload = encoded(&v1::Summary { intervals, kvm_nanos, translator_nanos, index });
        if version == Version::V1 {
            return Ok(payload);
        }
        for (tag, count) in [(field::KVM_ENTRIES, kvm_entries), (field::LANDMARKS, landmarks)] {
            if let Some(count) = count {
                encode(&Field { tag, value: &encoded(&count) }, &mut payload)?;
            }
        }
        if let Some(costs) = costs {
            encode(&Field { tag: field::COSTS, value: &encoded(&costs.to_wire()) }, &mut payload)?;
        }
        Ok(payload)
    }
}
