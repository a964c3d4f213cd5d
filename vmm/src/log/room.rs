//! Whether the disk has room for a flight recorder's window, and for saving it.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use relog_recording::{Header, Result};
use rustix::fs::{FallocateFlags, fallocate, statvfs};

use super::encoder::Encoder;
use super::folder::{ZERO_SLOT, extent};
use super::window::Window;

/// For the file system's own needs.
const MARGIN: u64 = 1 << 20;
/// With less than this free, even a small window may soon not fit.
const LOW: u64 = 32 << 20;

/// How a saved window fits on the disk of its spool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    Beside,
    /// Only if the spool is freed as it is read, which ruins it.
    InPlace,
    No,
}

/// The bytes that this user can still write in `folder`. A disk that does not say has no limit.
fn free_bytes(folder: &Path) -> u64 {
    let disk = statvfs(folder).ok().filter(|disk| disk.f_blocks > 0);
    disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Gives a range of a file back to the disk.
pub fn punch_hole(file: &File, range: Range<u64>) -> io::Result<()> {
    let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(fallocate(file, hole, range.start, range.end - range.start)?)
}

/// Finds out how `window` fits, by encoding it into nothing if room is short. The spool takes
/// `spool_bytes`.
pub fn fit(window: &Window, header: &Header, folder: &Path, spool_bytes: u64) -> Result<Fit> {
    if free_bytes(folder) > 2 * spool_bytes + LOW {
        return Ok(Fit::Beside);
    }
    let meter = Meter::default();
    let mut release =
        |_: &File, range: Range<u64>| meter.freed.update(|it| it + range.end - range.start);
    let encoder = Encoder::new(&meter, header)?;
    // The output has its header already.
    meter.written.set(0);
    meter.peak.set(0);
    window.encode(encoder, &mut release)?;
    let free = free_bytes(folder).saturating_sub(MARGIN);
    Ok(if meter.written.get() <= free {
        Fit::Beside
    } else if meter.peak.get() <= free && punch_hole(&window.pages, extent(ZERO_SLOT)).is_ok() {
        Fit::InPlace
    } else {
        Fit::No
    })
}

/// An output that only counts.
#[derive(Default)]
struct Meter {
    written: Cell<u64>,
    freed: Cell<u64>,
    /// The most that `written` has been ahead of `freed`.
    peak: Cell<u64>,
}

impl Write for &Meter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.written.update(|written| written + bytes.len() as u64);
        self.peak.update(|peak| peak.max(self.written.get().saturating_sub(self.freed.get())));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Warns when the disk could not hold the spool a second time, and again after it has recovered.
#[derive(Default)]
pub struct Lookout {
    has_warned: bool,
}

impl Lookout {
    pub fn look(&mut self, folder: &Path, spool_bytes: u64) {
        let (free, wanted) = (free_bytes(folder), spool_bytes.max(LOW));
        if free < wanted && !self.has_warned {
            tracing::warn!(
                "{}: room is short: the window takes {} MiB, and {} MiB are free; recording stops \
                 if the disk fills",
                folder.display(),
                spool_bytes >> 20,
                free >> 20,
            );
            self.has_warned = true;
        } else if free / 2 > wanted {
            self.has_warned = false;
        }
    }
}
