//! What the passes have found, by position alone.

use relog_introspect::symbols::Frame;
use relog_replay::{Position, Replay};
use rustc_hash::FxHashMap;

use super::functions::Function;
use super::{Kind, Relation};

/// Errors are the same if this many of the program's innermost frames are.
pub const FRAMES_COMPARED: usize = 4;

/// An instant whose stack may be wanted.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub position: Position,
    /// The function that the thread is in, if it is a known one. Its code often has no name.
    pub function: Option<&'static Function>,
}

impl PartialEq for Site {
    fn eq(&self, other: &Self) -> bool {
        self.position == other.position
    }
}

impl Eq for Site {}

/// A site whose stack is still in memory.
#[derive(Clone, Copy)]
pub struct Here {
    pub site: Site,
    pub frame: Frame,
}

impl Here {
    pub fn new(replay: &Replay, function: Option<&'static Function>) -> Self {
        let site = Site { position: replay.position(), function };
        Self { site, frame: Frame::of(replay.cpu().registers()) }
    }
}

/// What is wrong, without the place.
pub struct Diagnosis {
    pub kind: Kind,
    pub description: String,
    pub related: Vec<(Relation, Site)>,
}

/// A finding without its stacks.
pub struct Fault {
    pub diagnosis: Diagnosis,
    pub site: Site,
    pub count: u64,
    pub lost_bytes: u64,
}

/// The faults so far, with repeats folded.
#[derive(Default)]
pub struct Faults {
    all: Vec<Fault>,
    by_callers: FxHashMap<(Kind, Vec<u64>), usize>,
}

impl Faults {
    /// Adds a fault, or counts it with an earlier one that has the same `callers`.
    pub fn fold(&mut self, callers: Vec<u64>, site: Site, diagnosis: Diagnosis) {
        let index = *self.by_callers.entry((diagnosis.kind, callers)).or_insert(self.all.len());
        match self.all.get_mut(index) {
            Some(fault) => fault.count += 1,
            None => self.add(Fault { diagnosis, site, count: 1, lost_bytes: 0 }),
        }
    }

    pub fn add(&mut self, fault: Fault) {
        self.all.push(fault);
    }

    pub fn into_vec(self) -> Vec<Fault> {
        self.all
    }
}

/// A number of bytes, in words.
pub fn bytes(count: u64) -> String {
    format!("{count} byte{}", if count == 1 { "" } else { "s" })
}
