//! The entropy source (virtio 1.2, section 5.4). It serves one request at a time.

use relog_recording::mirror;
use relog_recording::wire::v1;

use super::{Broken, Device, Queues};
use crate::{Input, Output};

const REQUESTS: usize = 0;
/// The most bytes given for one request. They all go into the recording.
const MAX_REQUEST: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rng {
    /// Whether the host owes an answer. The chain that it is for stays in the queue meanwhile.
    waiting: bool,
}

impl Device for Rng {
    const ID: u32 = virtio_bindings::virtio_ids::VIRTIO_ID_RNG;
    const QUEUE_SIZES: &[u16] = &[8];

    fn features(&self) -> u64 {
        0
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn notify(&mut self, _queue: usize, queues: &mut Queues) -> Result<(), Broken> {
        if !self.waiting
            && let Some(chain) = queues.take(REQUESTS)?
        {
            queues.put_back(REQUESTS, 1)?;
            queues.emit(Output::EntropyRequest(chain.writable.len().min(MAX_REQUEST) as u32));
            self.waiting = true;
        }
        Ok(())
    }

    fn input(&mut self, input: &Input, queues: &mut Queues) -> Result<(), Broken> {
        let Input::Entropy(bytes) = input else { return Ok(()) };
        self.waiting = false;
        if let Some(chain) = queues.take(REQUESTS)? {
            queues.fill(REQUESTS, &chain, bytes)?;
        }
        self.notify(REQUESTS, queues)
    }

    /// An answer that is owed still comes, and serves the next driver.
    fn reset(&mut self) {}
}

mirror! {
    struct Rng = v1::Rng { waiting }
}
