//! The channel to the log thread, which bounds the bytes on their way.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};

use super::Message;

/// Beyond this the sender waits, so a slow disk slows the guest instead of filling memory.
pub const CAPACITY: usize = 48 << 20;

#[derive(Default)]
struct Backlog {
    bytes: Mutex<usize>,
    shrunk: Condvar,
}

impl Backlog {
    fn lock(&self) -> MutexGuard<'_, usize> {
        self.bytes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A message's share of the backlog. Dropping it frees that share, even if the log thread died.
pub struct Share {
    backlog: Arc<Backlog>,
    bytes: usize,
}

impl Drop for Share {
    fn drop(&mut self) {
        *self.backlog.lock() -= self.bytes;
        self.backlog.shrunk.notify_one();
    }
}

pub type Receiver = mpsc::Receiver<(Message, Share)>;

pub struct Sender {
    channel: mpsc::Sender<(Message, Share)>,
    backlog: Arc<Backlog>,
}

pub fn channel() -> (Sender, Receiver) {
    let (channel, receiver) = mpsc::channel();
    (Sender { channel, backlog: Arc::default() }, receiver)
}

impl Sender {
    /// The bytes that were sent and are not yet written.
    pub fn backlog(&self) -> usize {
        *self.backlog.lock()
    }

    /// Sends a message that holds about `bytes` of memory, once there is room for it.
    pub fn send(&self, message: Message, bytes: usize) {
        let is_full = |backlog: &mut usize| *backlog > 0 && *backlog + bytes > CAPACITY;
        let waited = self.backlog.shrunk.wait_while(self.backlog.lock(), is_full);
        *waited.unwrap_or_else(PoisonError::into_inner) += bytes;
        // A log thread that has gone has reported why.
        let _ = self.channel.send((message, Share { backlog: self.backlog.clone(), bytes }));
    }
}
