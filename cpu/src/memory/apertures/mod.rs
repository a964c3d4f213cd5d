//! Lets the host's MMU check the accesses of hot code.
//!
//! # The idea
//!
//! A *zone* is 4 GiB of a guest's address space. An *aperture* is as much of the host's, in which the
//! zone's pages appear at the same offsets, as further mappings of RAM. A table gives each zone's
//! addend, so an access needs no tag and no branch, and one look-up serves every access near it:
//!
//! ```text
//! rorx  r12, rbx, 32
//! movzx r12d, r12w                    bits 32 to 47 choose the zone
//! mov   r12, [rsp + r12*8 + table]
//! add   [rbx + r12 + 8], eax          the host faults if the page is not shown
//! ```
//!
//! After such a fault the dispatcher runs the instruction through the TLB, and then shows the pages
//! that the TLB has come to hold. Each address space's user mode has a *host map*, which is its own
//! table and apertures, and so has the kernel. That costs system calls, so `policy` says who gets one.
//!
//! # Invariants
//!
//! 1. **An access stays in an aperture.** Every entry of a table leads to one, if only to the one that
//!    never shows a page. An aperture has [`GUARD`] inaccessible bytes at each end, and an addend serves
//!    addresses within [`REACH`] of the one that chose it. An address whose top 16 bits are not those
//!    of its zone gives a host address above 2^48, where nothing is mapped.
//! 2. **An aperture allows only what the TLB may.** Whatever would drop a TLB entry or its right to
//!    write comes here too, whether or not the entry is still there, and takes effect before code runs.

mod host_map;
mod policy;

pub(crate) use host_map::{ZoneTable, zone_of};

use super::GuestRam;
use super::tlb::{Group, SETS};
use crate::jit::JitContext;
use crate::{Frame, VirtAddr};
use host_map::{HostMap, Rights};
use policy::{Account, Change};
use rustc_hash::FxHashMap;

/// How far an access may lie from the address whose addend it uses.
pub(crate) const REACH: i32 = 1 << 20;
const GUARD: usize = 2 * REACH as usize;
/// A frame stays writable in its apertures until this many fingerprints in a row find it unchanged.
/// Hashing it costs a fortieth of taking the right away and giving it back.
const IDLE_FINGERPRINTS: u8 = 8;

/// The kernel waits this many times as long for its host map, which also gets it past its boot.
const KERNEL_PATIENCE: u64 = 12;

/// Where a frame is shown.
#[derive(Default)]
struct Shown {
    /// The host maps, by their set, and the pages in them.
    places: Vec<(usize, VirtAddr)>,
    /// The fingerprints that may still find it unchanged. It is zero unless an aperture can write it.
    patience: u8,
}

/// The host maps of all sets of the TLB.
#[derive(Default)]
pub(super) struct Apertures {
    maps: [HostMap; SETS],
    accounts: [Account; SETS],
    frames: FxHashMap<Frame, Shown>,
}

impl Apertures {
    /// Stops showing a page.
    #[inline]
    pub(super) fn hide_page(&mut self, set: usize, page: VirtAddr) {
        self.maps[set].restrict(page, Rights::None);
    }

    /// Stops showing a frame, in every host map.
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
            self.maps[set].restrict(page, most);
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

    /// Closes a host map. No code that uses it may be reachable any more.
    pub(super) fn close(&mut self, set: usize, table: &mut ZoneTable) {
        self.empty(set, table);
        self.accounts[set].close();
    }

    fn empty(&mut self, set: usize, table: &mut ZoneTable) {
        for (page, frame) in self.maps[set].empty(table) {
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

    /// The pages that a host map shows, their frames, and whether they can be written.
    pub(super) fn pages(&self, set: usize) -> impl Iterator<Item = (VirtAddr, Frame, bool)> {
        self.maps[set].visible()
    }
}

impl GuestRam {
    /// Whether code at an address may use apertures, in this mode and address space.
    pub(crate) fn has_apertures(&self, user: bool, code: VirtAddr) -> bool {
        let group = self.group(user, code);
        group != Group::KERNEL_LOW && self.tlb.apertures.accounts[group.set()].is_open()
    }

    /// Opens the host map of this mode and address space, if the host has the addresses for it.
    pub(crate) fn open_apertures(&mut self, user: bool) {
        let group = self.aperture_group(user);
        let (apertures, table) = self.tlb.apertures_with_table(group);
        if !apertures.accounts[group.set()].is_open() && apertures.maps[group.set()].prepare(table)
        {
            apertures.accounts[group.set()].open();
            self.tlb.flush_fetches(group);
        }
    }

    /// Notes that instructions have run in this mode and address space, which may open or close its host map.
    pub(crate) fn note_running(&mut self, user: bool, instructions: u64) {
        let (group, apertures) = (self.aperture_group(user), &mut self.tlb.apertures);

        let waited = if user { instructions } else { instructions / KERNEL_PATIENCE };
        match apertures.accounts[group.set()].run(instructions, waited) {
            Change::None => {}
            Change::Open => self.open_apertures(user),
            Change::Close => self.tlb.flush(group),
        }
    }

    /// Notes that another engine has run about this many instructions of the current address space. One
    /// that mostly runs there needs no host map.
    pub fn note_running_elsewhere(&mut self, instructions: u64) {
        let set = self.aperture_group(true).set();
        self.tlb.apertures.accounts[set].put_off(instructions);
    }

    /// Notes that an instruction faulted in an aperture.
    pub(crate) fn note_aperture_fault(&mut self, user: bool) {
        let set = self.aperture_group(user).set();
        self.tlb.apertures.accounts[set].pay_for_fault();
    }

    /// Shows the page of an address as far as the TLB holds it.
    pub(crate) fn show_page(&mut self, address: VirtAddr, user: bool) {
        let Some(frame) = self.cached(address, false, user) else { return };
        if !self.has_apertures(user, address) {
            return;
        }
        let (page, set) = (address.page(), self.aperture_group(user).set());
        let is_writable = self.cached(address, true, user).is_some();
        let rights = if is_writable { Rights::Write } else { Rights::Read };
        if HostMap::host_is_full() {
            self.tlb.empty_apertures();
        }
        let (apertures, table) = self.tlb.apertures_with_table(self.aperture_group(user));
        if let Some(old) = apertures.maps[set].frame_at(page) {
            apertures.forget(old, (set, page));
        }
        if apertures.maps[set].show(page, frame, rights, &self.ram, table).is_err() {
            // The host has run out of addresses or mappings, and the page's state is unknown.
            apertures.accounts[set].give_up();
            return self.tlb.flush(self.aperture_group(user));
        }
        let shown = apertures.frames.entry(frame).or_default();
        shown.places.push((set, page));
        if is_writable {
            shown.patience = IDLE_FINGERPRINTS;
        }
    }

    /// Makes the host take away the rights that the host map has lost. It must be called before code runs.
    #[inline]
    pub(crate) fn update_apertures(&mut self, user: bool) {
        let group = self.aperture_group(user);
        if self.tlb.apertures.maps[group.set()].is_behind() {
            self.catch_up_apertures(group);
        }
    }

    /// A mode's context, if code may run in it without [`Self::update_apertures`].
    #[inline]
    pub(crate) fn ready_context(&mut self, user: bool) -> Option<&mut JitContext> {
        let is_behind = self.tlb.apertures.maps[self.aperture_group(user).set()].is_behind();
        (!is_behind).then(|| self.context(user))
    }

    #[cold]
    fn catch_up_apertures(&mut self, group: Group) {
        let apertures = &mut self.tlb.apertures;
        match apertures.maps[group.set()].catch_up() {
            Ok(calls) => apertures.accounts[group.set()].pay_for_calls(calls),
            Err(_) => apertures.maps[group.set()].hide_all(),
        }
    }

    fn aperture_group(&self, user: bool) -> Group {
        if user { Group::user(self.tables.space) } else { Group::KERNEL_HIGH }
    }
}

impl super::tlb::Tlb {
    /// Gives the host back the mappings of every host map. The host maps stay open.
    fn empty_apertures(&mut self) {
        for group in Group::all().filter(|&group| group != Group::KERNEL_LOW) {
            let (apertures, table) = self.apertures_with_table(group);
            apertures.empty(group.set(), table);
        }
    }
}
