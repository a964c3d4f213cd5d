//! Keeps the processor away from the frames of bursts that run on other threads.
//!
//! A [`Borrower`] *claims* each frame that it can reach. While its claims are *enforced*, an
//! instruction that conflicts with one is stopped, and leaves no trace. Whatever the processor did
//! meanwhile could therefore have come wholly before that borrower's burst.
//!
//! # Invariants
//!
//! 1. **The TLB allows nothing that conflicts with an enforced claim.** A claim evicts its frame. One
//!    that is not enforced stops nothing, so the frames that are cached in spite of it are listed, and
//!    evicted again when it next is.
//! 2. **A stopped instruction has set no bit in a page table**, since a replay makes no such attempt.
//!    So while claims are enforced, only an instruction that runs by itself may set bits, and they are
//!    taken back if it is stopped.
//!
//! Traps and devices cannot be stopped. The caller keeps devices off claimed frames, and no kernel lets
//! user code reach what a trap uses. If either conflicts all the same, that is a *trespass*.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::frame_set::FrameSet;
use super::tlb::Lane;
use super::{Borrower, Borrowers, GuestRam};
use crate::bits::pte;
use crate::mapping::Mapping;
use crate::{AccessKind, Error, Exit, Frame, PhysAddr, Trap};

/// What a borrower can do with a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    /// Depend on its present entries, as a page table's.
    Walk,
    /// Read or execute it.
    Read,
    /// Read and write it.
    Write,
}

/// Why an instruction was stopped for the sake of claims.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contention {
    /// It conflicts with the claims of these borrowers on a frame.
    Frame(Frame, Borrowers),
    /// It writes to a device, which may then reach any buffer that it has been given.
    Device,
    /// It would be completed by a trap, which may reach any frame.
    Trap,
}

/// Who has each right to a frame.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Claimants {
    walk: Borrowers,
    read: Borrowers,
    write: Borrowers,
    /// Those that have it among their `cached` frames.
    listed: Borrowers,
}

/// How the present instruction runs.
#[derive(Default)]
enum Attempt {
    #[default]
    InBlock,
    /// By itself. These are the bytes of page tables that it has changed, with their old values.
    Alone(Vec<(PhysAddr, u8)>),
    /// It is the delivery of a trap.
    Unstoppable,
}

struct Account {
    writable: FrameSet,
    /// The frames that the TLB may allow in spite of a claim.
    cached: Vec<Frame>,
}

pub(super) struct Claims {
    frames: Mapping<Claimants>,
    /// By the borrower's number. It is empty until the first claim.
    accounts: Vec<Account>,
    enforced: Borrowers,
    attempt: Attempt,
    allows_devices: bool,
    contention: Option<Contention>,
    trespass: Option<Frame>,
}

impl Claims {
    pub(super) fn new(frame_limit: usize) -> Result<Self, Error> {
        Ok(Self {
            frames: Mapping::new(frame_limit)?,
            accounts: Vec::new(),
            enforced: Borrowers::NONE,
            attempt: Attempt::default(),
            allows_devices: false,
            contention: None,
            trespass: None,
        })
    }

    #[inline]
    pub(super) fn are_in_use(&self) -> bool {
        !self.accounts.is_empty()
    }

    /// Whether a write to the frame must not be cached, because the next may change a present entry.
    #[inline]
    pub(super) fn is_enforced_table(&self, frame: Frame) -> bool {
        !self.enforced.is_empty() && !(self.of(frame).walk & self.enforced).is_empty()
    }

    /// Whether another thread may be writing the frame.
    pub(super) fn is_being_written(&self, frame: Frame) -> bool {
        !self.enforced.is_empty() && !(self.of(frame).write & self.enforced).is_empty()
    }

    fn of(&self, frame: Frame) -> Claimants {
        self.frames.get(frame.0 as usize).copied().unwrap_or(Zeroable::zeroed())
    }

    /// Stops the present instruction if any of these claims on the frame is enforced.
    fn respect(&mut self, frame: Frame, claimants: Borrowers) -> Result<(), Exit> {
        let rivals = claimants & self.enforced;
        match self.attempt {
            _ if rivals.is_empty() => Ok(()),
            Attempt::Unstoppable => {
                self.trespass = Some(frame);
                Ok(())
            }
            Attempt::InBlock | Attempt::Alone(_) => self.stop(Contention::Frame(frame, rivals)),
        }
    }

    fn stop(&mut self, contention: Contention) -> Result<(), Exit> {
        // A stop in a block only makes the instruction run by itself.
        self.contention = matches!(self.attempt, Attempt::Alone(_)).then_some(contention);
        Err(Exit::Stopped)
    }
}

impl GuestRam {
    /// The borrowers whose claims on a frame conflict with a right, enforced or not.
    pub fn rivals(&self, frame: Frame, right: Right) -> Borrowers {
        let Claimants { walk, read, write, .. } = self.claims.of(frame);
        if right == Right::Write { walk | read | write } else { write }
    }

    /// Replaces a borrower's claim on a frame of RAM. No enforced claim may conflict with it.
    pub fn set_claim(&mut self, borrower: Borrower, frame: Frame, right: Option<Right>) {
        let limit = self.ram.frame_limit();
        while self.claims.accounts.len() <= borrower.index() {
            self.claims.accounts.push(Account { writable: FrameSet::new(limit), cached: vec![] });
        }
        let claimants = &mut self.claims.frames[frame.0 as usize];
        claimants.walk.set(borrower, right == Some(Right::Walk));
        claimants.read.set(borrower, right == Some(Right::Read));
        claimants.write.set(borrower, right == Some(Right::Write));
        let writable = &mut self.claims.accounts[borrower.index()].writable;
        match right {
            Some(Right::Write) => writable.insert(frame),
            _ => writable.remove(frame),
        }
        self.evict_for(borrower, frame);
    }

    /// Takes from the TLB what conflicts with a borrower's claim on a frame.
    fn evict_for(&mut self, borrower: Borrower, frame: Frame) {
        let Claimants { walk, read, write, .. } = self.claims.of(frame);
        if write.contains(borrower) {
            self.tlb.drop_frame(frame, Lane::Data);
            self.tlb.drop_frame(frame, Lane::Fetch);
        } else if (walk | read).contains(borrower) {
            self.tlb.protect(frame);
        }
    }

    /// Enforces a borrower's claims, so that its burst may run beside the processor.
    pub fn enforce_claims(&mut self, borrower: Borrower) {
        self.claims.enforced.set(borrower, true);
        let Some(account) = self.claims.accounts.get_mut(borrower.index()) else { return };
        for frame in std::mem::take(&mut account.cached) {
            self.claims.frames[frame.0 as usize].listed.set(borrower, false);
            self.evict_for(borrower, frame);
        }
    }

    /// Lets the processor pass a borrower's claims again. They are kept for its next burst.
    pub fn relax_claims(&mut self, borrower: Borrower) {
        self.claims.enforced.set(borrower, false);
    }

    /// The borrowers whose claims are enforced.
    #[inline]
    pub fn enforced_claims(&self) -> Borrowers {
        self.claims.enforced
    }

    /// The frames that those can write, in order.
    pub fn frames_being_written(&self) -> Vec<Range<Frame>> {
        let accounts =
            self.claims.enforced.iter().flat_map(|it| self.claims.accounts.get(it.index()));
        let mut frames: Vec<_> = accounts.flat_map(|it| it.writable.iter_from(Frame(0))).collect();
        frames.sort();
        let runs = frames.chunk_by(|one, next| one.0 + 1 == next.0);
        runs.map(|run| run[0]..Frame(run[0].0 + run.len() as u32)).collect()
    }

    /// Says whether writes to devices go ahead while claims are enforced.
    pub fn allow_devices(&mut self, allows: bool) {
        self.claims.allows_devices = allows;
    }

    /// What the last [`Exit::Stopped`] was for, if it was for claims.
    pub fn take_contention(&mut self) -> Option<Contention> {
        self.claims.contention.take()
    }

    /// A frame that a trap or a device has reached in spite of an enforced claim.
    pub fn trespass(&self) -> Option<Frame> {
        self.claims.trespass
    }

    /// Stops an access that conflicts with an enforced claim, and lists its frame for any other.
    pub(super) fn respect_claims(
        &mut self,
        at: PhysAddr,
        length: usize,
        kind: AccessKind,
    ) -> Result<(), Exit> {
        let (frame, writes) = (at.frame(), kind == AccessKind::Write);
        if !self.ram.contains(frame) {
            let is_free = self.claims.enforced.is_empty() || self.claims.allows_devices;
            let may_stop = !matches!(self.claims.attempt, Attempt::Unstoppable);
            return match writes && may_stop && !is_free {
                true => self.claims.stop(Contention::Device),
                false => Ok(()),
            };
        }
        let rivals = self.rivals(frame, if writes { Right::Write } else { Right::Read });
        if rivals.is_empty() {
            return Ok(());
        }
        let Claimants { walk, listed, .. } = self.claims.of(frame);
        let unharmed = if self.holds_present_entry(at, length) { Borrowers::NONE } else { walk };
        self.claims.respect(frame, rivals.without(unharmed))?;
        for borrower in rivals.without(listed).iter() {
            self.claims.frames[frame.0 as usize].listed.set(borrower, true);
            self.claims.accounts[borrower.index()].cached.push(frame);
        }
        Ok(())
    }

    fn holds_present_entry(&self, at: PhysAddr, length: usize) -> bool {
        let mut slots = at.offset() / 8..(at.offset() + length).div_ceil(8);
        slots
            .any(|slot| self.ram.word(at.page() + 8 * slot as u64).unwrap_or(0) & pte::PRESENT != 0)
    }

    /// Whether a right to a frame conflicts with an enforced claim.
    pub fn is_barred(&self, frame: Frame, right: Right) -> bool {
        let enforced = self.claims.enforced;
        !enforced.is_empty() && !(self.rivals(frame, right) & enforced).is_empty()
    }

    /// Notes a trespass if an access that cannot be stopped conflicts with an enforced claim.
    pub(crate) fn check_unstoppable(&mut self, frame: Frame, right: Right) {
        if self.is_barred(frame, right) {
            self.claims.trespass = Some(frame);
        }
    }

    /// Stops a walk through a table that another thread may be writing.
    pub(super) fn before_reading_entry(&mut self, at: PhysAddr) -> Result<(), Exit> {
        self.claims.respect(at.frame(), self.claims.of(at.frame()).write)
    }

    /// Makes sure that the bits which a walk is about to set can be taken back.
    pub(super) fn before_setting_bits(&mut self, at: PhysAddr, entry: u64) -> Result<(), Exit> {
        self.claims.respect(at.frame(), self.claims.of(at.frame()).read)?;
        match &mut self.claims.attempt {
            Attempt::InBlock => return Err(Exit::Stopped),
            Attempt::Alone(changed) => changed.push((at, entry as u8)),
            Attempt::Unstoppable => {}
        }
        Ok(())
    }

    /// Does work that claims cannot stop.
    #[inline]
    pub(crate) fn without_stopping<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.claims.attempt = Attempt::Unstoppable;
        let outcome = work(self);
        self.claims.attempt = Attempt::InBlock;
        outcome
    }

    /// Prepares for an instruction that runs by itself while claims are enforced.
    pub(crate) fn begin_attempt(&mut self) {
        self.claims.attempt = Attempt::Alone(Vec::new());
    }

    /// Ends that attempt, and undoes it if it must wait for claims.
    pub(crate) fn end_attempt<T>(&mut self, mut outcome: Result<T, Exit>) -> Result<T, Exit> {
        if let Err(Exit::Trap(Trap::Descriptor)) = outcome {
            outcome = self.claims.stop(Contention::Trap).and(outcome);
        }
        let attempt = std::mem::take(&mut self.claims.attempt);
        if let (Attempt::Alone(changed), Err(Exit::Stopped)) = (attempt, &outcome) {
            for (at, old) in changed.into_iter().rev() {
                if let Some(page) = self.ram.page_mut(at.frame()) {
                    page[at.offset()] = old;
                }
                self.evict(at.frame());
            }
        }
        outcome
    }
}
