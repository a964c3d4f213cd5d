//! What a slice is asked to keep.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use relog_cpu::{Access, Frame, Observer, Ram, Verdict};
use relog_introspect::{ProcessId, ProcessTable, Selector};
use relog_replay::time::range_text;
use relog_replay::{Moment, Seconds};

use super::window::Edge;
use crate::error::{Error, Result};
use crate::relogger::{Filter, Granularity};

/// The time that a slice keeps, in guest nanoseconds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum TimeSelection {
    /// All of it.
    #[default]
    All,
    /// These ranges, which may overlap. An open end is [`Moment::START`] or [`Moment::END`].
    Ranges(Vec<Range<Moment>>),
    /// This much before the end of the selected processes, or else of the recording.
    Last(u64),
}

/// What a slice keeps. It shows as the command line that asks for it.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// The processes. With none, the slice is at the level of its input.
    pub processes: Vec<Selector>,
    /// Whether their descendants are kept too.
    pub children: bool,
    /// The time.
    pub span: TimeSelection,
    /// Whether all of each page that is used is stored after a gap or a fork, and not just the bytes
    /// that are read. That is faster, and lets data of the gap or the parent into the file.
    pub whole_pages: bool,
    /// All the processes of the input, if they are known. That spares replaying to find them.
    pub known: Option<ProcessTable>,
}

impl Selection {
    /// Whether it leaves nothing out.
    pub fn is_everything(&self) -> bool {
        self.processes.is_empty() && self.span == TimeSelection::All
    }

    /// The processes of `table` that are meant.
    pub(super) fn choose(&self, table: &ProcessTable) -> Result<BTreeSet<ProcessId>> {
        let named = table.select(&self.processes)?;
        Ok(if self.children { table.with_descendants(&named) } else { named })
    }

    /// Fails unless each selector led to a process that `ran` in `ranges`.
    pub(crate) fn check_ran(
        &self,
        table: &ProcessTable,
        ran: &BTreeSet<ProcessId>,
        ranges: &[Range<Edge>],
    ) -> Result<()> {
        for selector in &self.processes {
            let alone = Self { processes: vec![selector.clone()], ..self.clone() };
            if alone.choose(table)?.is_disjoint(ran) {
                let processes = table.processes().iter().filter(|one| selector.fits(one));
                let lifetimes = processes.map(|one| one.start..one.end.unwrap_or(u64::MAX));
                let ranges = ranges.iter().map(|range| range.start.time..range.end.time).collect();
                let selector = selector.clone();
                return Err(Error::NeverRan { selector, ranges, lifetimes: lifetimes.collect() });
            }
        }
        Ok(())
    }

    pub(super) fn filter(&self) -> impl Filter + use<> {
        GapFilter(if self.whole_pages { Granularity::Page } else { Granularity::Bytes })
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("slice")?;
        self.processes.iter().try_for_each(|process| write!(f, " --process {process}"))?;
        if self.children {
            f.write_str(" --children")?;
        }
        match &self.span {
            TimeSelection::All => {}
            TimeSelection::Ranges(ranges) => {
                ranges.iter().try_for_each(|range| write!(f, " --time {}", range_text(range)))?;
            }
            TimeSelection::Last(length) => write!(f, " --last {}", Seconds(*length))?,
        }
        if self.whole_pages { f.write_str(" --whole-pages") } else { Ok(()) }
    }
}

/// Says how much to store of the frames that were written in a gap, or inherited at a fork.
struct GapFilter(Granularity);

impl Observer for GapFilter {
    fn access(&mut self, _: &Ram, _: &Access) -> Verdict {
        Verdict::Cache
    }
}

impl Filter for GapFilter {
    fn granularity(&self, _: Frame, written_in_gap: bool) -> Granularity {
        if written_in_gap { self.0 } else { Granularity::Page }
    }
}
