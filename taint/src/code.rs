//! Lets code run at full speed beside tainted bytes, such as a secret among its immediates.
//!
//! Each address at which an instruction could hold a tainted byte gets a breakpoint. Only then may
//! the TLB hold the page for fetching.

use relog_cpu::{Frame, VirtAddr};
use relog_replay::ByteSet;
use rustc_hash::FxHashMap;

const LONGEST_INSTRUCTION: usize = 15;
/// A page that needs more breakpoints than this runs one instruction at a time.
const MOST_BREAKPOINTS: usize = 1024;

/// What may be done about a fetch from a frame with taint.
pub(crate) enum Fetch {
    /// The breakpoints cover its taint.
    Guarded,
    /// They will, once the processor has stopped and been given them.
    NeedsBreakpoints,
    TooTainted,
}

struct GuardedPage {
    /// The bytes that the breakpoints cover.
    bytes: ByteSet,
    /// The frames that may be cached on their strength.
    frames: Vec<Frame>,
}

/// The breakpoints that keep tainted code from running unseen.
#[derive(Default)]
pub(crate) struct CodeGuards {
    pages: FxHashMap<VirtAddr, GuardedPage>,
    /// Whether the processor lacks some of them.
    has_changed: bool,
}

/// The distances from a page's start of the instructions that could hold one of its `bytes`.
fn starts(bytes: &ByteSet) -> impl Iterator<Item = i64> {
    let reach = LONGEST_INSTRUCTION as i64 - 1;
    bytes.runs().flat_map(move |run| run.start as i64 - reach..run.end as i64)
}

impl CodeGuards {
    pub fn fetch(&mut self, page: VirtAddr, frame: Frame, tainted: &ByteSet) -> Fetch {
        let covered = self.pages.get(&page).map_or(ByteSet::EMPTY, |guarded| guarded.bytes);
        let bytes = covered | *tainted;
        if starts(&bytes).nth(MOST_BREAKPOINTS).is_some() {
            return Fetch::TooTainted;
        }
        let guarded = self.pages.entry(page).or_insert(GuardedPage { bytes, frames: Vec::new() });
        guarded.bytes = bytes;
        if !guarded.frames.contains(&frame) {
            guarded.frames.push(frame);
        }
        self.has_changed |= bytes != covered;
        if self.has_changed { Fetch::NeedsBreakpoints } else { Fetch::Guarded }
    }

    /// Drops the breakpoints of a page that other code now runs in. Returns the frames to evict.
    pub fn drop_page(&mut self, page: VirtAddr) -> Vec<Frame> {
        let dropped = self.pages.remove(&page);
        self.has_changed |= dropped.is_some();
        dropped.map_or(Vec::new(), |guarded| guarded.frames)
    }

    /// Whether the breakpoints have changed since the last call.
    pub fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    pub fn breakpoints(&self) -> impl Iterator<Item = VirtAddr> {
        self.pages.iter().flat_map(|(&page, guarded)| {
            starts(&guarded.bytes).map(move |distance| page + distance as u64)
        })
    }
}
