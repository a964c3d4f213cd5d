//! What a replay shows of memory.

use relog_cpu::{DiskTransfer, Frame, PAGE_SIZE, PhysAddr, VirtAddr};
use relog_introspect::ProcessId;
use relog_recording::Level;

use super::{Player, Replay};
use crate::{Injected, Known};

impl Replay {
    /// The top page table of a process. An excerpt knows it once the process has run, and a process
    /// slice still does after the process has ended, until another one runs.
    pub fn page_tables(&self, process: ProcessId) -> Option<PhysAddr> {
        let last = self.state.threads.space(process);
        match &self.player {
            Player::Original(original) => {
                original.tracker()?.page_tables(self.cpu().ram(), process)
            }
            Player::Excerpt(player) if self.level() == Level::Process => {
                player.page_tables(last?.0)
            }
            Player::Excerpt(_) => self.processes().get(process)?.end.is_none().then_some(last?.1),
        }
    }

    /// Fills `bytes` from virtual memory, up to the first byte that is unmapped or not known, and
    /// returns how many it filled.
    pub fn read(&self, page_tables: PhysAddr, at: VirtAddr, bytes: &mut [u8]) -> usize {
        if at.offset() + bytes.len() <= PAGE_SIZE {
            return self.read_in_page(page_tables, at, bytes).unwrap_or(0);
        }
        for (at, part) in at.pieces(bytes.len()) {
            let read = self.read_in_page(page_tables, at, &mut bytes[part.clone()]).unwrap_or(0);
            if read != part.len() {
                return part.start + read;
            }
        }
        bytes.len()
    }

    /// Interpreters and checkers read words all the time, and mostly those that the guest has just used.
    #[inline]
    fn read_in_page(&self, page_tables: PhysAddr, at: VirtAddr, bytes: &mut [u8]) -> Option<usize> {
        let cpu = self.cpu();
        let phys = match page_tables == cpu.system().page_tables() {
            true => cpu.physical(at)?,
            false => cpu.ram().translate(page_tables, at)?.phys,
        };
        let page = cpu.ram().page(phys.frame())?;
        let known = match self.known().is_whole(phys.frame()) {
            true => bytes.len(),
            false => self.known().prefix(phys, bytes.len()),
        };
        bytes[..known].copy_from_slice(&page[phys.offset()..][..known]);
        Some(known)
    }

    /// Which bytes of RAM are the guest's.
    pub fn known(&self) -> &Known {
        &self.state.known
    }

    /// What devices, injections and stitches wrote on the way to the last stop, whatever its kind.
    /// The observer was shown each beforehand, as the write of a device.
    pub fn injected(&self) -> &[Injected] {
        &self.state.injected
    }

    /// What the disks of an original moved on the way to the last stop, in order.
    pub fn disk_transfers(&self) -> &[DiskTransfer] {
        &self.state.disk_transfers
    }

    /// The frames that stopped being known on the way to the last stop. They keep their bytes, and
    /// may become known again with no more than a small injection.
    pub fn hidden_frames(&self) -> &[Frame] {
        &self.state.hidden_frames
    }
}
