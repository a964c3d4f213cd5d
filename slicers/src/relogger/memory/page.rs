//! What the output's player has of one frame, and the edits that bring it up to date.

use std::ops::Range;

use relog_cpu::{Frame, PAGE_SIZE, Page, Verdict, VirtAddr, page_fingerprint};
use relog_introspect::SpaceId;
use relog_replay::ByteSet;
use relog_replay::excerpt::Edit;

use super::Extent;
use crate::excerpt_writer::{ExcerptWriter, When};

/// Patches that are at most this far apart become one, as a record costs more than that.
const BRIDGED: usize = 4;
/// The TLB is told which bytes are unknown once they have stayed so for this many accesses.
const STEADY: u8 = 3;

/// The player has the known bytes of `before`, or else of the input's frame, and zeros elsewhere.
pub(crate) struct OutputPage {
    /// The frame's number in the output.
    pub slot: Frame,
    /// `None` stands for every byte.
    known: Option<Box<ByteSet>>,
    /// The frame as it was before a hand that is not kept wrote to it. It is *stale* while this is set.
    pub before: Option<Box<Page>>,
    /// Whether the player has been told that it is stale.
    pub hidden: bool,
    /// Unknown bytes that kept instructions have written since the last stop.
    written: Option<Box<ByteSet>>,
    /// How many accesses have been seen since the known bytes last changed.
    steady: u8,
    /// How many accesses have needed nothing new since it was last stale.
    pub uses: u32,
    /// Its share of the fingerprint of memory.
    pub hash: u64,
    /// Whether `hash` is out of date.
    pub unhashed: bool,
    /// Whether the TLB may let kept instructions write to it unseen.
    pub writable: bool,
    /// One page at which the output maps it.
    pub mapped_at: Option<(SpaceId, VirtAddr)>,
}

/// Where the edits of one frame go.
pub(crate) struct Edits<'a> {
    pub out: &'a mut ExcerptWriter,
    pub when: When,
    /// The frame's present contents in the input.
    pub page: &'a Page,
}

impl OutputPage {
    pub fn new(slot: Frame) -> Self {
        Self {
            slot,
            known: Some(Box::default()),
            before: None,
            hidden: false,
            written: None,
            steady: 0,
            uses: 0,
            hash: 0,
            unhashed: false,
            writable: false,
            mapped_at: None,
        }
    }

    pub fn is_whole(&self) -> bool {
        self.known.is_none()
    }

    #[inline]
    pub fn extent(&self) -> Extent {
        if self.is_whole() { Extent::Whole } else { Extent::Part }
    }

    pub fn is_blank(&self) -> bool {
        self.known.as_ref().is_some_and(|known| known.is_empty())
    }

    #[inline]
    pub fn knows(&self, range: Range<usize>) -> bool {
        self.known.as_ref().is_none_or(|known| known.covers(range))
    }

    pub fn known(&self) -> ByteSet {
        self.known.as_deref().copied().unwrap_or(ByteSet::FULL)
    }

    /// Notes a kept access to a frame that is partly known, and says which others may go unseen.
    #[inline]
    pub fn verdict(&mut self) -> Verdict {
        self.steady = self.steady.saturating_add(1);
        let known = self.known.as_ref().filter(|_| self.steady >= STEADY);
        known.map_or(Verdict::Once, |known| Verdict::CacheExcept(Box::new(!**known)))
    }

    pub fn set_known(&mut self, known: ByteSet) {
        self.steady = 0;
        match &mut self.known {
            _ if known.is_full() => self.known = None,
            Some(old) => **old = known,
            None => self.known = Some(Box::new(known)),
        }
    }

    /// Notes that `hash` is out of date, and lists `frame` if that is news.
    #[inline]
    pub fn outdate_hash(&mut self, frame: Frame, unhashed: &mut Vec<Frame>) {
        if !std::mem::replace(&mut self.unhashed, true) {
            unhashed.push(frame);
        }
    }

    /// Renews `hash`, given the input's frame, and returns by how much it has changed.
    pub fn rehash(&mut self, page: &Page) -> u64 {
        let page = self.before.as_deref().unwrap_or(page);
        let hash = match &self.known {
            None => page_fingerprint(self.slot, page),
            Some(known) => {
                let mut masked = [0; PAGE_SIZE];
                known.runs().for_each(|run| masked[run.clone()].copy_from_slice(&page[run]));
                page_fingerprint(self.slot, &masked)
            }
        };
        self.unhashed = false;
        hash.wrapping_sub(std::mem::replace(&mut self.hash, hash))
    }

    /// Says where a process has the frame, if its changes are about to be stored.
    pub fn name_address(&self, edits: &mut Edits, address: Option<(SpaceId, VirtAddr)>) {
        if let (Some((space, page)), Some(before), false) = (address, &self.before, self.hidden)
            && **before != *edits.page
        {
            edits.out.edit(edits.when, Edit::Address { space, page, frame: self.slot });
        }
    }

    /// Ends staleness. Bytes that have changed are stored if `store_changes`, and otherwise
    /// forgotten, as are all that are not `usable`.
    pub fn renew(&mut self, edits: &mut Edits, usable: ByteSet, store_changes: bool) {
        let Some(before) = self.before.take() else { return };
        self.uses = 0;
        let changed = ByteSet::differences(&before, edits.page);
        self.forget(edits, if store_changes { !usable } else { !usable | changed });
        if store_changes {
            self.store(edits, changed & usable);
        }
        if self.hidden {
            self.hidden = false;
            edits.out.edit(edits.when, Edit::Show(self.slot));
        }
    }

    /// Stores `bytes` from the input's frame.
    pub fn store(&mut self, edits: &mut Edits, bytes: ByteSet) {
        let (frame, page, known) = (self.slot, edits.page, self.known());
        if bytes.is_full() && known.is_empty() {
            let words = page.as_chunks::<8>().0;
            let length = words.iter().rposition(|word| *word != [0; 8]).map_or(0, |last| last + 1);
            edits.out.edit(edits.when, Edit::Page { frame, bytes: &page[..8 * length] });
        } else if edits.when == When::Now && (bytes & known).is_empty() {
            bytes.runs().for_each(|run| edits.out.reveal(frame, page, run));
        } else {
            let mut runs = bytes.runs().peekable();
            while let Some(mut run) = runs.next() {
                while let Some(next) =
                    runs.next_if(|next| self.is_whole() && next.start - run.end <= BRIDGED)
                {
                    run.end = next.end;
                }
                let offset = run.start as u16;
                edits.out.edit(edits.when, Edit::Patch { frame, offset, bytes: &page[run] });
            }
        }
        self.set_known(known | bytes);
    }

    /// Stores the unknown bytes of a short range now.
    pub fn reveal(&mut self, out: &mut ExcerptWriter, page: &Page, mut range: Range<usize>) {
        let Some(known) = &mut self.known else { return };
        while !known.covers(range.clone()) {
            let start = known.find(range.start, false);
            let is_last = !known.intersects(start..range.end);
            range.start = if is_last { range.end } else { known.find(start, true) };
            out.reveal(self.slot, page, start..range.start);
            known.insert(start..range.start);
        }
        self.steady = 0;
        self.known.take_if(|known| known.is_full());
    }

    /// Makes `bytes` unknown.
    pub fn forget(&mut self, edits: &mut Edits, bytes: ByteSet) {
        let (known, lost) = (self.known(), self.known() & bytes);
        if lost.is_empty() {
            return;
        }
        self.wipe(edits.out, edits.when, if lost == known { ByteSet::FULL } else { lost });
        self.set_known(known & !lost);
    }

    fn wipe(&self, out: &mut ExcerptWriter, when: When, bytes: ByteSet) {
        for run in bytes.runs() {
            let (offset, length) = (run.start as u16, run.len() as u16);
            out.edit(when, Edit::Forget { frame: self.slot, offset, length });
        }
    }

    /// Leaves the player with nothing of the frame.
    pub fn clear(&mut self, out: &mut ExcerptWriter) {
        if !self.is_blank() || self.hidden {
            self.wipe(out, When::Now, ByteSet::FULL);
        }
        (self.before, self.hidden) = (None, false);
        self.set_known(ByteSet::EMPTY);
    }

    pub fn has_unreported_stores(&self) -> bool {
        self.written.is_some()
    }

    /// Notes that a kept instruction writes `range`, after which the player has the right bytes
    /// there if `known`.
    pub fn note_write(&mut self, range: Range<usize>, known: bool) {
        self.written.get_or_insert_default().insert(range.clone());
        self.steady = 0;
        let bytes = self.known.get_or_insert_with(|| Box::new(ByteSet::FULL));
        if known {
            bytes.insert(range);
        } else {
            bytes.remove(range);
        }
        self.known.take_if(|bytes| bytes.is_full());
    }

    /// Tells the player what became of the unknown bytes that were written.
    pub fn report_stores(&mut self, out: &mut ExcerptWriter) {
        let Some(written) = self.written.take() else { return };
        for run in (*written & self.known()).runs() {
            let (offset, length) = (run.start as u16, run.len() as u16);
            out.edit(When::Now, Edit::Learn { frame: self.slot, offset, length });
        }
        self.wipe(out, When::Now, *written & !self.known());
    }
}
