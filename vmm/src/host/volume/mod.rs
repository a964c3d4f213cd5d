//! Serves a host folder to the guest's virtiofs driver, which speaks FUSE.
//!
//! ```text
//!  request --> protocol --> server, changes --> tree --> the folder
//! ```
//!
//! The guest may send any request, so nothing relies on the checks of its kernel. [`tree`] keeps it
//! inside the folder, and [`changes`] is never reached for a read-only one. There are no
//! privileges to borrow: each request runs as the user who runs relog.

mod changes;
mod owners;
mod protocol;
mod server;
#[cfg(test)]
mod tests;
mod tree;

use std::sync::mpsc::{Sender, channel};

use relog_devices::{Input, VolumeReply, VolumeRequest};

use super::inbox::Post;
use super::{Error, Volume, Worker};
use server::Server;

/// The thread of one volume. Dropping this waits for the requests that were submitted.
pub(super) struct VolumeWorker {
    /// The board bounds what is in flight. Dropped before the thread, which ends it.
    requests: Sender<VolumeRequest>,
    _thread: Worker,
}

impl VolumeWorker {
    /// Opens the folder, in which the guest may have `max_open` files open at once.
    pub fn start(volume: &Volume, max_open: usize, post: Post) -> Result<Self, Error> {
        let mut server = Server::new(volume, max_open)?;
        let (requests, receiver) = channel();
        let thread = Worker::spawn("volume", move || {
            for VolumeRequest { volume, tag, message } in receiver {
                let (head, data) = server.answer(&message);
                post.send(Input::Volume(VolumeReply { volume, tag, head, data }));
            }
        })?;
        Ok(Self { requests, _thread: thread })
    }

    pub fn submit(&self, request: VolumeRequest) {
        // This fails only after a panic, which the thread has reported.
        let _ = self.requests.send(request);
    }
}
