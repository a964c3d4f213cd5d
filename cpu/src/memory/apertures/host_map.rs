//! The apertures of one address space, and the host's mappings in them.

use super::GUARD;
use crate::mapping::Reservation;
use crate::{Error, Frame, PAGE_SIZE, Ram, VirtAddr};
use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const ZONES: usize = 1 << 16;
const ZONE_SIZE: usize = 1 << 32;
const APERTURE_SIZE: usize = GUARD + ZONE_SIZE + GUARD;

/// Linux lets a process have 65,530 mappings by default, and all guests in it share these.
const MOST_MAPPINGS: usize = 56_000;
/// What an aperture counts as. It also keeps all apertures within 16 TiB of the host's addresses.
const MAPPINGS_AN_APERTURE: usize = 16;
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// The aperture of every zone that has none of its own. It never shows a page.
static BLIND: LazyLock<Option<Reservation>> =
    LazyLock::new(|| Reservation::inaccessible(APERTURE_SIZE).ok());

/// Bits 32 to 47 of an address.
pub(crate) fn zone_of(address: VirtAddr) -> u16 {
    (address.0 >> 32) as u16
}

/// Where translated code finds each zone's aperture.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ZoneTable {
    /// The host's address less the guest's.
    pub(crate) addends: [u64; ZONES],
    /// The host's address of the middle of the zone, from which a displacement reaches all of it.
    pub(crate) middles: [u64; ZONES],
}

impl ZoneTable {
    fn set(&mut self, zone: u16, aperture: &Reservation) {
        let host = aperture.start() as u64 + GUARD as u64;
        let guest = i64::from(zone as i16) << 32;
        self.addends[usize::from(zone)] = host.wrapping_sub(guest as u64);
        self.middles[usize::from(zone)] = host + ZONE_SIZE as u64 / 2;
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rights {
    None,
    Read,
    Write,
}

impl Rights {
    fn protection(self) -> i32 {
        match self {
            Self::None => libc::PROT_NONE,
            Self::Read => libc::PROT_READ,
            Self::Write => libc::PROT_READ | libc::PROT_WRITE,
        }
    }
}

/// A page that the host has mapped.
struct Mapped {
    frame: Frame,
    /// What the host allows, and what it should. The second is never more than the first.
    granted: Rights,
    due: Rights,
}

#[derive(Default)]
pub(super) struct HostMap {
    /// Whether every entry of the table leads to an aperture.
    is_prepared: bool,
    apertures: FxHashMap<u16, Reservation>,
    pages: FxHashMap<VirtAddr, Mapped>,
    /// The pages that may be granted more than is due.
    behind: Vec<VirtAddr>,
    /// Its part of [`MAPPINGS`].
    mappings: usize,
}

/// Where some pages lie in their aperture.
fn part(first: VirtAddr, pages: usize) -> Range<usize> {
    let start = GUARD + first.0 as usize % ZONE_SIZE;
    start..start + pages * PAGE_SIZE
}

impl HostMap {
    pub(super) fn host_is_full() -> bool {
        MAPPINGS.load(Relaxed) >= MOST_MAPPINGS
    }

    /// Makes the table fit for use, and says whether the host had the addresses for that.
    pub(super) fn prepare(&mut self, table: &mut ZoneTable) -> bool {
        if let Some(blind) = BLIND.as_ref().filter(|_| !self.is_prepared) {
            (0..=u16::MAX).for_each(|zone| table.set(zone, blind));
            self.is_prepared = true;
        }
        self.is_prepared
    }

    pub(super) fn frame_at(&self, page: VirtAddr) -> Option<Frame> {
        self.pages.get(&page).map(|mapped| mapped.frame)
    }

    /// Maps a frame at a canonical address. After an error the host map must be emptied.
    pub(super) fn show(
        &mut self,
        page: VirtAddr,
        frame: Frame,
        rights: Rights,
        ram: &Ram,
        table: &mut ZoneTable,
    ) -> Result<(), Error> {
        self.count_mappings(page)?;
        let aperture = match self.apertures.entry(zone_of(page)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let aperture = place.insert(Reservation::inaccessible(APERTURE_SIZE)?);
                table.set(zone_of(page), aperture);
                aperture
            }
        };
        let old = self.pages.insert(page, Mapped { frame, granted: rights, due: rights });
        let mut granted = old.filter(|old| old.frame == frame).map(|old| old.granted);
        if granted.is_none() {
            aperture.alias(part(page, 1), ram.reservation(), frame.address().0 as usize)?;
            granted = Some(Rights::Write);
        }
        if granted != Some(rights) {
            aperture.protect(part(page, 1), rights.protection())?;
        }
        Ok(())
    }

    /// Counts what showing a page adds to the host's mappings. A gap between pages is one too.
    fn count_mappings(&mut self, page: VirtAddr) -> Result<(), Error> {
        if self.pages.contains_key(&page) {
            return Ok(());
        }
        if Self::host_is_full() {
            let source = std::io::ErrorKind::QuotaExceeded.into();
            return Err(Error::HostMemory { bytes: PAGE_SIZE, source });
        }
        let neighbours = [page + PAGE_SIZE as u64, page + (PAGE_SIZE as u64).wrapping_neg()];
        let mut added = neighbours.iter().filter(|other| !self.pages.contains_key(other)).count();
        if !self.apertures.contains_key(&zone_of(page)) {
            added += MAPPINGS_AN_APERTURE;
        }
        self.mappings += added;
        MAPPINGS.fetch_add(added, Relaxed);
        Ok(())
    }

    /// Lowers what is due to a page. [`Self::catch_up`] tells the host.
    #[inline]
    pub(super) fn restrict(&mut self, page: VirtAddr, most: Rights) {
        if let Some(mapped) = self.pages.get_mut(&page).filter(|mapped| mapped.due > most) {
            mapped.due = most;
            self.behind.push(page);
        }
    }

    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        !self.behind.is_empty()
    }

    /// Makes the host grant only what is due, and returns how many system calls that took.
    pub(super) fn catch_up(&mut self) -> Result<usize, Error> {
        let mut changes: Vec<(VirtAddr, Rights)> = Vec::new();
        for page in self.behind.drain(..) {
            if let Some(mapped) = self.pages.get_mut(&page).filter(|it| it.granted != it.due) {
                mapped.granted = mapped.due;
                changes.push((page, mapped.due));
            }
        }
        changes.sort_unstable();
        let runs = changes.chunk_by(|&(one, rights), &(other, others)| {
            (one + PAGE_SIZE as u64, zone_of(one), rights) == (other, zone_of(other), others)
        });
        let mut calls = 0;
        for run in runs {
            let (first, rights) = run[0];
            self.apertures[&zone_of(first)].protect(part(first, run.len()), rights.protection())?;
            calls += 1;
        }
        Ok(calls)
    }

    /// Takes all rights away, in a way that needs no new mapping of the host's.
    pub(super) fn hide_all(&mut self) {
        for aperture in self.apertures.values() {
            aperture.protect(0..APERTURE_SIZE, libc::PROT_NONE).expect("no mapping is split");
        }
        for mapped in self.pages.values_mut() {
            (mapped.granted, mapped.due) = (Rights::None, Rights::None);
        }
    }

    /// Gives all apertures back, and returns the pages that were mapped. No code may hold an addend.
    pub(super) fn empty(&mut self, table: &mut ZoneTable) -> Vec<(VirtAddr, Frame)> {
        for (zone, _aperture) in self.apertures.drain() {
            table.set(zone, BLIND.as_ref().expect("a host map with apertures is prepared"));
        }
        MAPPINGS.fetch_sub(std::mem::take(&mut self.mappings), Relaxed);
        self.behind.clear();
        let pages = std::mem::take(&mut self.pages);
        pages.into_iter().map(|(page, mapped)| (page, mapped.frame)).collect()
    }

    /// The pages that code may reach, their frames, and whether it may write them.
    pub(super) fn visible(&self) -> impl Iterator<Item = (VirtAddr, Frame, bool)> {
        let visible = self.pages.iter().filter(|(_, mapped)| mapped.due != Rights::None);
        visible.map(|(&page, mapped)| (page, mapped.frame, mapped.due == Rights::Write))
    }
}

impl Drop for HostMap {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(self.mappings, Relaxed);
    }
}
