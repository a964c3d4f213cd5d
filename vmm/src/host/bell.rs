//! Wakes a thread that waits for descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::retry_on_intr;

use super::Error;

/// An event descriptor, readable from when it is rung until it is cleared.
#[derive(Clone)]
pub(super) struct Bell(Arc<OwnedFd>);

impl Bell {
    pub fn new() -> Result<Self, Error> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self(Arc::new(descriptor.map_err(|errno| Error::Resources(errno.into()))?)))
    }

    pub fn ring(&self) {
        // This fails only if it has been rung 2^64 times already.
        let _ = rustix::io::write(self, &1_u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        // This fails only if it has not been rung.
        let _ = rustix::io::read(self, &mut [0; 8]);
    }

    pub fn rings_within(&self, limit: Timespec) -> bool {
        retry_on_intr(|| poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&limit))) != Ok(0)
    }

    /// Waits for something to read from `source`. Once the bell is rung, reads as its end.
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

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
