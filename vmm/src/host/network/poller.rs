//! Waits for any number of sockets, at a cost that depends only on those that stir.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

const EVENTS_AT_ONCE: usize = 256;

/// A socket is watched until it is closed.
pub(super) struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    /// Reports `source` for as long as it has something to read.
    pub fn watch_input(&self, source: impl AsFd) -> io::Result<()> {
        self.watch(source, EventFlags::IN)
    }

    /// Reports `source` once each time that it gains something to read or room to write.
    pub fn watch_changes(&self, source: impl AsFd) -> io::Result<()> {
        self.watch(source, EventFlags::IN | EventFlags::OUT | EventFlags::ET)
    }

    fn watch(&self, source: impl AsFd, flags: EventFlags) -> io::Result<()> {
        let name = EventData::new_u64(source.as_fd().as_raw_fd() as u64);
        Ok(epoll::add(&self.0, source, name, flags)?)
    }

    /// The sockets that stirred. There may be none, even before the time is up.
    pub fn wait(&self, limit: Option<Duration>) -> Vec<RawFd> {
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let mut events = Vec::with_capacity(EVENTS_AT_ONCE);
        // This fails only if it is interrupted.
        let _ = epoll::wait(&self.0, spare_capacity(&mut events), limit.as_ref());
        events.into_iter().map(|event| { event.data }.u64() as RawFd).collect()
    }
}
