//! Wakes a thread that waits for descriptors.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::Error;

/// A shared [`EventFd`], readable from when it is signalled until it is cleared.
#[derive(Clone)]
pub(super) struct Wakeup(Arc<EventFd>);

impl Wakeup {
    pub fn new() -> Result<Self, Error> {
        let descriptor = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK);
        Ok(Self(Arc::new(descriptor.map_err(Error::Resources)?)))
    }

    pub fn signal(&self) {
        // This fails only if it has been signalled 2^64 times already.
        let _ = self.0.write(1);
    }

    pub fn clear(&self) {
        // This fails only if it has not been signalled.
        let _ = self.0.read();
    }

    pub fn is_signalled_within(&self, limit: Timespec) -> bool {
        retry_on_intr(|| poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&limit))) != Ok(0)
    }

    /// Waits for something to read from `source`. Once this is signalled, reads as its end.
    pub fn read(&self, source: impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let mut waits = [PollFd::new(self, PollFlags::IN), PollFd::new(&source, PollFlags::IN)];
            retry_on_intr(|| poll(&mut waits, None))?;
            if !waits[0].revents().is_empty() {
                return Ok(0);
            }
            match rustix::io::read(&source, &mut *buffer) {
                Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => {}
                result => return Ok(result?),
            }
        }
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the `EventFd` closes its descriptor only when it is dropped, and `self` keeps it
        // alive for as long as the borrow lasts.
        unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }
    }
}
