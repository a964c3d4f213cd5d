//! Lets the host's MMU check the accesses of hot code.
//!
//! # The idea
//!
//! A *chunk* is 4 GiB of a guest's address space. A *window* is as much of the host's, in which the
//! chunk's pages appear at the same offsets, as further views of RAM. A table gives each chunk's
//! addend, so an access needs no tag and no branch, and one look-up serves every access near it:
//!
//! ```text
//! rorx  rcx, rbx, 32
//! movzx ecx, cx                       bits 32 to 47 choose the chunk
//! mov   r12, [rsp + rcx*8 + table]
//! add   [rbx + r12 + 8], eax          the host faults if the page is not shown
//! ```
//!
//! After such a fault the dispatcher runs the instruction through the TLB, and then shows the pages
//! that the TLB has come to hold. Each address space's user mode has a *view*, which is its own
//! table and windows, and so has the kernel. That costs system calls, so `policy` decides who gets one.
//!
//! # Invariants
//!
//! 1. **An access stays in a window.** Every entry of a table leads to a window, if only to the one that
//!    never shows a page. A window has [`GUARD`] inaccessible bytes at each end, and an addend serves
//!    addresses within [`REACH`] of the one that chose it. An address whose top 16 bits are not those
//!    of its chunk gives a host address above 2^48, where nothing is mapped.
//! 2. **A window allows only what the TLB may.** Whatever would drop a TLB entry or its right to write
//!    comes here too, whether or not the entry is still there, and takes effect before code next runs.

mod policy;
mod view;

pub(crate) use view::{ChunkTable, chunk_of};

use super::GuestRam;
use super::tlb::{Group, SETS};
use crate::{Frame, VirtAddr};
use policy::{Account, Change};
use rustc_hash::FxHashMap;
use view::{Rights, View};

/// How far an access may lie from the address whose addend it uses.
pub(crate) const REACH: i32 = 1 << 20;
const GUARD: usize = 2 * REACH as usize;
/// A frame stays writable in its windows until this many fingerprints in a row find it unchanged.
/// Hashing it costs a fortieth of taking the right away and giving it back.
const IDLE_FINGERPRINTS: u8 = 8;

/// The kernel waits this many times as long for its view, which also gets it past its boot.
const KERNEL_PATIENCE: u64 = 12;

/// Where a frame is shown.
#[derive(Default)]
struct Shown {
    /// The views, by their set, and the pages in them.
    places: Vec<(usize, VirtAddr)>,
    /// The fingerprints that may still find it unchanged. It is zero unless a window can write it.
    patience: u8,
}

/// The views of all sets of the TLB.
#[derive(Default)]
pub(super) struct Windows {
    views: [View; SETS],
    accounts: [Account; SETS],
    frames: FxHashMap<Frame, Shown>,
}

impl Windows {
    /// Stops showing a page.
    #[inline]
    pub(super) fn hide_page(&mut self, set: usize, page: VirtAddr) {
        self.views[set].restrict(page, Rights::None);
    }

    /// Stops showing a frame, in every view.
    pub(super) fn hide_frame(&mut self, frame: Frame) {
        self.restrict(frame, Rights::None);
    }

    /// Makes the next write to a frame fault.
    pub(super) fn protect(&mut self, frame: Frame) {
        self.restrict(frame, Rights::Read);
    }

    fn restrict(&mut self, frame: Frame, most: Rights) {
        let Some(shown) = self.frames.get_mut(&frame) else { return };
        shown.patience = 0;
        for &(set, page) in &shown.places {
            self.views[set].restrict(page, most);
        }
    }

    /// Notes what a fingerprint found in a frame, and says whether to hash it again for the next
    /// rather than watch for its next write.
    pub(super) fn stays_writable(&mut self, frame: Frame, changed: bool) -> bool {
        let shown = self.frames.get_mut(&frame).filter(|shown| shown.patience > 0);
        shown.is_some_and(|shown| {
            shown.patience = if changed { IDLE_FINGERPRINTS } else { shown.patience - 1 };
            shown.patience > 0
        })
    }

    /// Closes a view. No code that uses it may be reachable any more.
    pub(super) fn close(&mut self, set: usize, table: &mut ChunkTable) {
        self.empty(set, table);
        self.accounts[set].close();
    }

    fn empty(&mut self, set: usize, table: &mut ChunkTable) {
        for (page, frame) in self.views[set].empty(table) {
            self.forget(frame, (set, page));
        }
    }

    fn forget(&mut self, frame: Frame, place: (usize, VirtAddr)) {
        let Some(shown) = self.frames.get_mut(&frame) else { return };
        shown.places.retain(|&other| other != place);
        if shown.places.is_empty() {
            self.frames.remove(&frame);
        }
    }

    /// The pages that a view shows, their frames, and whether they can be written.
    pub(super) fn pages(&self, set: usize) -> impl Iterator<Item = (VirtAddr, Frame, bool)> {
        self.views[set].visible()
    }
}

impl GuestRam {
    /// Whether code at an address may use windows, in this mode and address space.
    pub fn has_windows(&self, user: bool, code: VirtAddr) -> bool {
        let group = self.group(user, code);
        group != Group::KERNEL_LOW && self.tlb.windows.accounts[group.set()].is_open()
    }

    /// Opens the view of this mode and address space, if the host has the addresses for it.
    pub(crate) fn open_windows(&mut self, user: bool) {
        let group = self.windowed_group(user);
        let (windows, table) = self.tlb.windows_with_table(group);
        if !windows.accounts[group.set()].is_open() && windows.views[group.set()].prepare(table) {
            windows.accounts[group.set()].open();
            self.tlb.flush_fetches(group);
        }
    }

    /// Notes that instructions have run in this mode and address space, which may open or close its view.
    pub(crate) fn note_running(&mut self, user: bool, instructions: u64) {
        let (group, windows) = (self.windowed_group(user), &mut self.tlb.windows);

        let waited = if user { instructions } else { instructions / KERNEL_PATIENCE };
        match windows.accounts[group.set()].run(instructions, waited) {
            Change::None => {}
            Change::Open => self.open_windows(user),
            Change::Close => self.tlb.flush(group),
        }
    }

    /// Notes that an instruction faulted in a window.
    pub(crate) fn note_window_fault(&mut self, user: bool) {
        let set = self.windowed_group(user).set();
        self.tlb.windows.accounts[set].pay_for_fault();
    }

    /// Shows the page of an address as far as the TLB holds it.
    pub(crate) fn show_page(&mut self, address: VirtAddr, user: bool) {
        let Some(frame) = self.cached(address, false, user) else { return };
        if !self.has_windows(user, address) {
            return;
        }
        let (page, set) = (address.page(), self.windowed_group(user).set());
        let is_writable = self.cached(address, true, user).is_some();
        let rights = if is_writable { Rights::Write } else { Rights::Read };
        if View::host_is_full() {
            self.tlb.empty_windows();
        }
        let (windows, table) = self.tlb.windows_with_table(self.windowed_group(user));
        if let Some(old) = windows.views[set].frame_at(page) {
            windows.forget(old, (set, page));
        }
        if windows.views[set].show(page, frame, rights, &self.ram, table).is_err() {
            // The host has run out of addresses or mappings, and the page's state is unknown.
            windows.accounts[set].give_up();
            return self.tlb.flush(self.windowed_group(user));
        }
        let shown = windows.frames.entry(frame).or_default();
        shown.places.push((set, page));
        if is_writable {
            shown.patience = IDLE_FINGERPRINTS;
        }
    }

    /// Makes the host take away the rights that the view has lost. It must be called before code runs.
    #[inline]
    pub(crate) fn update_windows(&mut self, user: bool) {
        let group = self.windowed_group(user);
        if self.tlb.windows.views[group.set()].is_behind() {
            self.catch_up_windows(group);
        }
    }

    #[cold]
    fn catch_up_windows(&mut self, group: Group) {
        let windows = &mut self.tlb.windows;
        match windows.views[group.set()].catch_up() {
            Ok(calls) => windows.accounts[group.set()].pay_for_calls(calls),
            Err(_) => windows.views[group.set()].hide_all(),
        }
    }

    fn windowed_group(&self, user: bool) -> Group {
        if user { Group::user(self.tables.space) } else { Group::KERNEL_HIGH }
    }
}

impl super::tlb::Tlb {
    /// Gives the host back the mappings of every view. The views stay open.
    fn empty_windows(&mut self) {
        for group in Group::all().filter(|&group| group != Group::KERNEL_LOW) {
            let (windows, table) = self.windows_with_table(group);
            windows.empty(group.set(), table);
        }
    }
}
