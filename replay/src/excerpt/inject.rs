//! Applies an excerpt's edits to the player's memory.

use std::ops::Range;
use std::sync::Arc;

use relog_cpu::{
    Access, AccessKind, Accessor, Frame, GuestRam, PAGE_SIZE, Page, PhysAddr, VirtAddr,
};
use relog_recording::Level;

use super::tables::Tables;
use super::{Edit, FIRST_DATA_FRAME};
use crate::observe::InformedObserver;
use crate::state::ReplayState;
use crate::{Error, Injected, Result};

const ZEROS: Page = [0; PAGE_SIZE];
const WHOLE: Range<usize> = 0..PAGE_SIZE;

/// Where a process has a frame.
#[derive(Clone, Copy)]
pub(super) struct Address {
    page_tables: PhysAddr,
    page: VirtAddr,
    frame: Frame,
}

pub(super) struct Injector<'a, W> {
    pub level: Level,
    pub memory: &'a mut GuestRam,
    pub tables: &'a mut Arc<Tables>,
    /// What the last [`Edit::Address`] said.
    pub address: &'a mut Option<Address>,
    pub state: &'a mut ReplayState,
    pub observer: &'a mut W,
}

impl<W: InformedObserver> Injector<'_, W> {
    pub fn apply(&mut self, edit: Edit) -> Result<()> {
        match edit {
            Edit::Page { frame, bytes } => {
                let mut page = ZEROS;
                page[self.range(frame, 0, bytes.len())?].copy_from_slice(bytes);
                self.write(frame, 0, &page, false, None);
                self.mark(frame, WHOLE, true);
            }
            Edit::Patch { frame, offset, bytes } => {
                let range = self.range(frame, offset, bytes.len())?;
                self.patch(frame, range, bytes, None);
            }
            Edit::Learn { frame, offset, length } => {
                self.mark(frame, self.range(frame, offset, length.into())?, true);
            }
            Edit::Forget { frame, offset, length } => {
                let range = self.range(frame, offset, length.into())?;
                self.write(frame, range.start, &ZEROS[range.clone()], false, None);
                self.mark(frame, range, false);
            }
            Edit::Hide(frame) => {
                self.check(frame)?;
                Arc::make_mut(&mut self.state.known).set_hidden(frame, true);
                self.state.hidden_frames.push(frame);
            }
            Edit::Show(frame) => Arc::make_mut(&mut self.state.known).set_hidden(frame, false),
            Edit::Copy { from, to } => {
                let page = *self.check(from)?;
                self.check(to)?;
                self.write(to, 0, &page, false, Some(from.address()));
                self.mark(to, WHOLE, true);
            }
            Edit::Address { space, page, frame } => {
                let page_tables = self.tables.root(space);
                *self.address = page_tables.map(|page_tables| Address { page_tables, page, frame });
            }
            Edit::Map { .. } | Edit::Drop(_) if self.level == Level::Machine => {
                return Err(Error::malformed("a machine has mappings of its own"));
            }
            Edit::Map { space, page, frame } => {
                frame.map(|frame| self.check(frame)).transpose()?;
                Arc::make_mut(self.tables).map(self.memory, space, page, frame)?;
            }
            Edit::Drop(space) => Arc::make_mut(self.tables).remove(self.memory, space),
        }
        Ok(())
    }

    /// Applies a [`Record::Transfer`](super::Record::Transfer).
    pub fn transfer(&mut self, from: PhysAddr, to: PhysAddr, length: u16) -> Result<()> {
        let range = |at: PhysAddr| self.range(at.frame(), at.offset() as u16, length.into());
        let (source, target) = (range(from)?, range(to)?);
        let page = *self.check(from.frame())?;
        self.patch(to.frame(), target, &page[source], Some(from));
        Ok(())
    }

    /// Bytes that were known have been changed by the guest; the others are only revealed.
    fn patch(&mut self, frame: Frame, range: Range<usize>, bytes: &[u8], from: Option<PhysAddr>) {
        if self.state.known.is_whole(frame) {
            return self.write(frame, range.start, bytes, true, from);
        }
        let known = self.state.known.bytes(frame);
        let mut start = range.start;
        while start < range.end {
            let changed = known.contains(start);
            let end = known.find(start, !changed).min(range.end);
            let part = start - range.start..end - range.start;
            let from = from.map(|from| from + part.start as u64);
            self.write(frame, start, &bytes[part], changed, from);
            start = end;
        }
        self.mark(frame, range, true);
    }

    fn write(
        &mut self,
        frame: Frame,
        offset: usize,
        bytes: &[u8],
        changed: bool,
        copied_from: Option<PhysAddr>,
    ) {
        let (phys, length) = (frame.address() + offset as u64, bytes.len());
        let address = self.address.filter(|address| changed && address.frame == frame);
        let virt = address.map(|address| address.page + offset as u64);
        let access = Access {
            kind: AccessKind::Write,
            reads: false,
            accessor: Accessor::Device,
            page_tables: address.map_or(PhysAddr(0), |address| address.page_tables),
            virt: virt.unwrap_or_default(),
            phys,
            length,
            value: None,
        };
        self.observer.access(self.memory.ram(), &self.state.known, &access);
        while let Some(frame) = self.observer.next_eviction() {
            self.memory.evict(frame);
        }
        // Comparing first leaves the host's memory untouched under a snapshot's zero pages.
        if self.memory.ram().page(frame).is_some_and(|page| page[offset..][..length] != *bytes) {
            self.memory.write(phys, bytes);
        }
        self.state.injected.push(Injected { phys, length, virt, changed, copied_from });
    }

    fn mark(&mut self, frame: Frame, range: Range<usize>, known: bool) {
        Arc::make_mut(&mut self.state.known).set(frame, range, known);
    }

    fn range(&self, frame: Frame, offset: u16, length: usize) -> Result<Range<usize>> {
        let range = usize::from(offset)..usize::from(offset) + length;
        match self.check(frame)?.get(range.clone()) {
            Some(_) => Ok(range),
            None => Err(Error::malformed("an injection runs past the end of its page")),
        }
    }

    fn check(&self, frame: Frame) -> Result<&Page> {
        let allowed = self.level == Level::Machine || frame >= FIRST_DATA_FRAME;
        let page = self.memory.ram().page(frame).filter(|_| allowed);
        page.ok_or_else(|| Error::malformed("an injection lies outside its memory"))
    }
}
