//! Lends user pages to other engines, which keep page tables of their own.
//!
//! Such an engine must never cause an effect that the guest can see, so it gets only pages whose
//! accessed bit, and for writing whose dirty bit, is already set. It learns from [`Revocation`]s
//! what to unmap before it runs again.

use super::tlb::{Group, SPACES};
use super::walk::Path;
use super::{Borrower, Contents, GuestRam, watch};
use crate::bits::pte;
use crate::{Frame, VirtAddr};

/// Beyond this many queued revocations, whole address spaces are given up.
const QUEUE_LIMIT: usize = 16_384;
/// Beyond this many, everything is.
const LONGEST_QUEUE: usize = 4 * QUEUE_LIMIT;

/// A user page that the other engine may map.
#[derive(Clone, Copy, Debug)]
pub struct Loan {
    /// Its frame.
    pub frame: Frame,
    /// Whether it may be written, after [`GuestRam::lend_for_writing`].
    pub writable: bool,
    /// Whether it may be executed, after [`GuestRam::lend_for_executing`].
    pub executable: bool,
}

/// What the other engine must unmap.
#[derive(Clone, Copy, Debug)]
pub enum Revocation {
    /// Every page, and all that it knows of any frame.
    Everything,
    /// Everything in an address space.
    Space(usize),
    /// A number of pages in an address space.
    Pages(usize, VirtAddr, u64),
    /// The right to write a frame, in every address space.
    Writing(Frame),
    /// The right to execute a frame, whose contents may have changed.
    Executing(Frame),
}

/// What one borrower has, and has yet to give back.
#[derive(Default)]
struct Loans {
    /// Whether it has borrowed since it last had to give up everything.
    has_any: bool,
    held: [bool; SPACES],
    queue: Vec<Revocation>,
}

impl Loans {
    fn revoke_space(&mut self, space: usize) {
        if std::mem::take(&mut self.held[space]) {
            self.queue.push(Revocation::Space(space));
        }
    }
}

/// The loans, by the borrower's number.
#[derive(Default)]
pub(super) struct Mirror(Vec<Loans>);

impl Mirror {
    pub(super) fn holds(&self, space: usize) -> bool {
        self.0.iter().any(|loans| loans.held[space])
    }

    pub(super) fn revoke_space(&mut self, space: usize) {
        self.0.iter_mut().for_each(|loans| loans.revoke_space(space));
    }

    pub(super) fn revoke_pages(&mut self, space: usize, start: VirtAddr, pages: u64) {
        for loans in self.0.iter_mut().filter(|loans| loans.held[space]) {
            match loans.queue.len() {
                ..QUEUE_LIMIT => loans.queue.push(Revocation::Pages(space, start, pages)),
                _ => loans.revoke_space(space),
            }
        }
    }

    pub(super) fn revoke(&mut self, revocation: Revocation) {
        for loans in self.0.iter_mut().filter(|loans| loans.has_any) {
            match loans.queue.len() {
                ..LONGEST_QUEUE => loans.queue.push(revocation),
                _ => *loans = Loans { queue: vec![Revocation::Everything], ..Loans::default() },
            }
        }
    }

    fn of(&mut self, borrower: Borrower) -> &mut Loans {
        if self.0.len() <= borrower.index() {
            self.0.resize_with(borrower.index() + 1, Loans::default);
        }
        &mut self.0[borrower.index()]
    }
}

impl GuestRam {
    /// The number of address spaces that can be on loan at once.
    pub const SPACES: usize = SPACES;

    /// The number, below [`Self::SPACES`], under which the current address space is lent.
    pub fn space(&self) -> usize {
        self.tables.space
    }

    /// Offers a page of the current address space for reading.
    pub fn lend(&mut self, borrower: Borrower, address: VirtAddr) -> Option<Loan> {
        let path = Path::follow(&self.ram, self.tables.root, address, self.tables.rules.no_execute);
        let page = path.outcome.ok().filter(|page| page.user && address.is_canonical())?;
        let frame = page.phys.frame();
        if !self.ram.contains(frame)
            || path.entries().iter().any(|(_, entry)| entry & pte::ACCESSED == 0)
        {
            return None;
        }
        self.watch_path(Group::user(self.tables.space), address, &path);
        let loans = self.mirror.of(borrower);
        (loans.has_any, loans.held[self.tables.space]) = (true, true);
        let dirty = path.entries().last().is_some_and(|(_, entry)| entry & pte::DIRTY != 0);
        let watched = self.is_watched(frame);
        Some(Loan {
            frame,
            writable: page.writable && dirty && !watched,
            executable: page.executable,
        })
    }

    /// Lets the other engine write a frame until it is revoked. Its writes are not seen: use
    /// [`Self::find_unseen_writes`] or [`Self::mark_dirty`] before the next fingerprint or checkpoint.
    pub fn lend_for_writing(&mut self, frame: Frame) {
        self.frames[frame.0 as usize].watch |= watch::LENT_FOR_WRITING;
    }

    /// Promises a revocation before the frame next changes.
    pub fn lend_for_executing(&mut self, frame: Frame) {
        self.watch(frame, watch::LENT_FOR_EXECUTING);
    }

    /// Hashes a frame again, to find out whether the other engine has written it. One that is
    /// being written now counts as changed, and is not read.
    pub fn find_unseen_writes(&mut self, frame: Frame) -> Contents {
        if self.claims.is_being_written(frame) {
            self.mark_dirty(frame);
            return Contents::Changed;
        }
        let contents = self.rehash(frame);
        if contents == Contents::Changed {
            self.mark_hashed_dirty(frame);
        }
        contents
    }

    /// A borrower's revocations since the last call, in order.
    pub fn take_revocations(&mut self, borrower: Borrower) -> Vec<Revocation> {
        std::mem::take(&mut self.mirror.of(borrower).queue)
    }
}
