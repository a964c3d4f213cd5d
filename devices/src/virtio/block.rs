//! The disk (virtio 1.2, section 5.2). It checks requests and passes them on to the host, which
//! may answer them in any order.

use std::collections::BTreeMap;

use relog_cpu::{Direction, Medium};
use relog_recording::mirror;
use relog_recording::wire::v1;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};

use super::chain::{Chain, MAX_BYTES};
use super::{Broken, Device, Queues};
use crate::{DiskCompletion, DiskConfig, DiskOperation, DiskRequest, Input, InvalidState, Output};

const REQUESTS: usize = 0;
const QUEUE_SIZE: u16 = 128;
const SECTOR: u64 = 512;
const HEADER_SIZE: usize = 16;
/// The header and the status take a descriptor each.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;
const MAX_SEGMENT_SIZE: u32 = 64 << 10;
/// With this many bytes in flight the device takes no more requests, which bounds the host's memory.
const MAX_BYTES_IN_FLIGHT: usize = MAX_BYTES;

/// A request that the host has yet to answer.
#[derive(Clone, Debug, PartialEq, Eq)]
struct InFlight {
    chain: Chain,
    /// The number of bytes that the answer must carry.
    expected: u32,
    /// Whether the device was reset since, so that the chain is no longer ours to write.
    abandoned: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    index: u8,
    config: DiskConfig,
    in_flight: BTreeMap<u8, InFlight>,
}

impl Block {
    pub fn new(index: u8, config: DiskConfig) -> Self {
        Self { index, config, in_flight: BTreeMap::new() }
    }

    /// The tag for another request, if there is room for one.
    fn free_tag(&self) -> Option<u8> {
        let bytes: usize = self.in_flight.values().map(|request| request.chain.len()).sum();
        (0..=u8::MAX)
            .find(|tag| !self.in_flight.contains_key(tag))
            .filter(|_| bytes < MAX_BYTES_IN_FLIGHT)
    }

    fn start(&mut self, tag: u8, chain: Chain, queues: &mut Queues) -> Result<(), Broken> {
        let (kind, sector) = header(&chain, queues)?;
        let room = chain.writable.len().checked_sub(1).ok_or(Broken)?;
        let operation = match kind {
            VIRTIO_BLK_T_IN => self
                .offset(sector, room)
                .map(|offset| DiskOperation::Read { offset, length: room as u32 }),
            VIRTIO_BLK_T_OUT if self.config.read_only => None,
            VIRTIO_BLK_T_OUT => {
                let data = chain.readable.read_from(HEADER_SIZE, queues.dma())?;
                self.offset(sector, data.len()).map(|offset| DiskOperation::Write { offset, data })
            }
            VIRTIO_BLK_T_FLUSH => Some(DiskOperation::Flush),
            VIRTIO_BLK_T_GET_ID => {
                let mut name = format!("relog{}", self.index).into_bytes();
                name.resize(room.min(VIRTIO_BLK_ID_BYTES as usize), 0);
                return answer(&chain, &name, VIRTIO_BLK_S_OK, queues);
            }
            _ => return answer(&chain, &[], VIRTIO_BLK_S_UNSUPP, queues),
        };
        let Some(operation) = operation else {
            return answer(&chain, &[], VIRTIO_BLK_S_IOERR, queues);
        };
        if let DiskOperation::Write { data, .. } = &operation {
            self.note_transfer(Direction::ToDisk, &chain, data.len(), queues);
        }
        let expected = if kind == VIRTIO_BLK_T_IN { room as u32 } else { 0 };
        self.in_flight.insert(tag, InFlight { chain, expected, abandoned: false });
        queues.emit(Output::Disk(DiskRequest { disk: self.index, tag, operation }));
        Ok(())
    }

    /// Says where the `length` bytes of a request are, for whoever follows data through the disk.
    fn note_transfer(
        &self,
        direction: Direction,
        chain: &Chain,
        length: usize,
        queues: &mut Queues,
    ) {
        let sector = header(chain, queues).ok().map(|(_, sector)| sector);
        if let Some(offset) = sector.and_then(|sector| self.offset(sector, length)) {
            let skipped = if direction == Direction::ToDisk { HEADER_SIZE } else { 0 };
            let place = (Medium::Disk(self.index), offset);
            chain.note_transfer(direction, skipped..skipped + length, place, queues.dma());
        }
    }

    /// The offset of `sector`, if `length` bytes from there are whole sectors within the disk.
    fn offset(&self, sector: u64, length: usize) -> Option<u64> {
        let offset = sector.checked_mul(SECTOR)?;
        let end = offset.checked_add(length as u64)?;
        (end % SECTOR == 0 && end <= self.config.size).then_some(offset)
    }

    fn finish(&mut self, completion: &DiskCompletion, queues: &mut Queues) -> Result<(), Broken> {
        match self.in_flight.remove(&completion.tag) {
            Some(InFlight { chain, expected, abandoned: false }) => {
                if completion.ok && completion.data.len() == expected as usize {
                    answer(&chain, &completion.data, VIRTIO_BLK_S_OK, queues)?;
                    self.note_transfer(Direction::FromDisk, &chain, completion.data.len(), queues);
                    Ok(())
                } else {
                    answer(&chain, &[], VIRTIO_BLK_S_IOERR, queues)
                }
            }
            _ => Ok(()),
        }
    }
}

/// The kind of a request, and its first sector.
fn header(chain: &Chain, queues: &mut Queues) -> Result<(u32, u64), Broken> {
    let mut header = [0; HEADER_SIZE];
    chain.readable.read(0, &mut header, queues.dma())?;
    let header = u128::from_le_bytes(header);
    Ok((header as u32, (header >> 64) as u64))
}

/// Completes a request: `data` goes to the start of its writable part, and `status` to the end.
fn answer(chain: &Chain, data: &[u8], status: u32, queues: &mut Queues) -> Result<(), Broken> {
    let last = chain.writable.len().checked_sub(1).ok_or(Broken)?;
    chain.writable.write(0, data, queues.dma())?;
    chain.writable.write(last, &[status as u8], queues.dma())?;
    queues.give_back(REQUESTS, chain, data.len() + 1)
}

impl Device for Block {
    const ID: u32 = virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
    const QUEUE_SIZES: &[u16] = &[QUEUE_SIZE];

    fn features(&self) -> u64 {
        1 << VIRTIO_BLK_F_SIZE_MAX
            | 1 << VIRTIO_BLK_F_SEG_MAX
            | 1 << VIRTIO_BLK_F_FLUSH
            | u64::from(self.config.read_only) << VIRTIO_BLK_F_RO
    }

    fn config(&self) -> Vec<u8> {
        let sectors = (self.config.size / SECTOR).to_le_bytes();
        [&sectors[..], &MAX_SEGMENT_SIZE.to_le_bytes(), &MAX_SEGMENTS.to_le_bytes()].concat()
    }

    fn notify(&mut self, _queue: usize, queues: &mut Queues) -> Result<(), Broken> {
        while let Some(tag) = self.free_tag()
            && let Some(chain) = queues.take(REQUESTS)?
        {
            self.start(tag, chain, queues)?;
        }
        Ok(())
    }

    fn input(&mut self, input: &Input, queues: &mut Queues) -> Result<(), Broken> {
        let Input::Disk(completion) = input else { return Ok(()) };
        self.finish(completion, queues)?;
        self.notify(REQUESTS, queues)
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
        InvalidState::unless(within_limits, "a disk request is too large")
    }
}

mirror! {
    struct InFlight = v1::InFlight { chain, expected, abandoned }
    struct Block = v1::Block { index, config, in_flight }
}
