//! The shared folder, a virtiofs device (virtio 1.2, section 5.11). It passes each FUSE request on
//! to the host, and the host's answer back. Nothing that the guest sees depends on what they say.

use std::collections::BTreeMap;

use relog_cpu::{Direction, Medium};
use relog_recording::mirror;
use relog_recording::wire::v2;

use super::chain::{Chain, MAX_BYTES};
use super::{Broken, Device, Queues};
use crate::{Dma, Input, InvalidState, Output, VolumeReply, VolumeRequest};

const TAG_SIZE: usize = 36;
const REQUEST_QUEUES: u32 = 1;
const FUSE_READ: u32 = 15;
const FUSE_WRITE: u32 = 16;
/// The header of a request and the arguments of a read or a write. A write's data follows.
const TRANSFER_SIZE: usize = 80;

/// A request that the host has yet to answer.
#[derive(Clone, Debug, PartialEq, Eq)]
struct InFlight {
    queue: u8,
    chain: Chain,
    /// Whether the device was reset since, so that the chain is no longer ours to write.
    abandoned: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Volume {
    index: u8,
    in_flight: BTreeMap<u8, InFlight>,
}

impl Volume {
    pub fn new(index: u8) -> Self {
        Self { index, in_flight: BTreeMap::new() }
    }

    /// The tag for another request, unless those in flight take too much of the host's memory.
    fn free_tag(&self) -> Option<u8> {
        let bytes: usize = self.in_flight.values().map(|request| request.chain.len()).sum();
        (0..=u8::MAX).find(|tag| !self.in_flight.contains_key(tag)).filter(|_| bytes < MAX_BYTES)
    }

    fn finish(&mut self, reply: &VolumeReply, queues: &mut Queues) -> Result<(), Broken> {
        let Some(InFlight { queue, chain, abandoned: false }) = self.in_flight.remove(&reply.tag)
        else {
            return Ok(());
        };
        let VolumeReply { head, data, .. } = reply;
        chain.writable.write(0, head, queues.dma())?;
        chain.writable.write(head.len(), data, queues.dma())?;
        if let Some(place) = place(&chain, FUSE_READ, queues.dma()) {
            let part = head.len()..head.len() + data.len();
            chain.note_transfer(Direction::FromDisk, part, place, queues.dma());
        }
        queues.give_back(queue.into(), &chain, head.len() + data.len())
    }
}

/// The file and offset that a request is about, if it has this opcode.
fn place(chain: &Chain, opcode: u32, dma: &dyn Dma) -> Option<(Medium, u64)> {
    let mut words = [[0; 8]; TRANSFER_SIZE / 8];
    chain.readable.read(0, words.as_flattened_mut(), dma).ok()?;
    let [length_and_opcode, _, node, _, _, _handle, offset, ..] = words.map(u64::from_le_bytes);
    let is_valid = length_and_opcode >> 32 == u64::from(opcode) && i64::try_from(offset).is_ok();
    is_valid.then_some((Medium::File(node), offset))
}

impl Device for Volume {
    const ID: u32 = virtio_bindings::virtio_ids::VIRTIO_ID_FS;
    /// The first takes the requests that get an empty answer, and the second all others.
    const QUEUE_SIZES: &[u16] = &[64, 128];

    fn features(&self) -> u64 {
        0
    }

    fn config(&self) -> Vec<u8> {
        let mut config = format!("volume{}", self.index).into_bytes();
        config.resize(TAG_SIZE, 0);
        config.extend(REQUEST_QUEUES.to_le_bytes());
        config
    }

    fn notify(&mut self, queue: usize, queues: &mut Queues) -> Result<(), Broken> {
        while let Some(tag) = self.free_tag()
            && let Some(chain) = queues.take(queue)?
        {
            let message = chain.readable.read_from(0, queues.dma())?;
            if let Some(place) = place(&chain, FUSE_WRITE, queues.dma()) {
                let part = TRANSFER_SIZE..message.len();
                chain.note_transfer(Direction::ToDisk, part, place, queues.dma());
            }
            self.in_flight.insert(tag, InFlight { queue: queue as u8, chain, abandoned: false });
            queues.emit(Output::Volume(VolumeRequest { volume: self.index, tag, message }));
        }
        Ok(())
    }

    fn input(&mut self, input: &Input, queues: &mut Queues) -> Result<(), Broken> {
        let Input::Volume(reply) = input else { return Ok(()) };
        self.finish(reply, queues)?;
        (0..Self::QUEUE_SIZES.len()).try_for_each(|queue| self.notify(queue, queues))
    }

    fn held_chains(&self) -> Vec<&Chain> {
        self.in_flight.values().map(|request| &request.chain).collect()
    }

    /// Requests in flight keep their tags, and count towards the limit, until the host answers.
    fn reset(&mut self) {
        self.in_flight.values_mut().for_each(|request| request.abandoned = true);
    }

    fn validate(&self) -> Result<(), InvalidState> {
        let within_limits = self.in_flight.values().all(|request| request.chain.within_limits());
        InvalidState::unless(within_limits, "a request to a volume is too large")
    }
}

mirror! {
    struct InFlight = v2::VolumeInFlight { queue, chain, abandoned }
    struct Volume = v2::Volume { index, in_flight }
}
