//! The payload of an events chunk.
//!
//! It holds the entry flags, then each event as the ticks since the one before, its progress and
//! its action. The data of a disk read is taken out of the action, and follows it as a length and
//! the place of each block.

use std::io::Write;
use std::mem;

use relog_cpu::PAGE_SIZE;
use relog_devices::Input;
use relog_recording::{Chunk, Error, Kind, Reader, Result, Writer, encode, encoded_size, take};

use super::content::{self, Deltas, Place, Store};
use crate::event::{Action, Batch, Event, Position};

/// The most memory that a decoded batch may take.
const MOST_BYTES: u64 = 64 << 20;

/// About how much memory an event takes.
pub fn weight(event: &Event) -> usize {
    size_of::<Event>() + encoded_size(event)
}

fn disk_data(action: &mut Action) -> Option<&mut Vec<u8>> {
    match action {
        Action::Input(Input::Disk(completion)) => Some(&mut completion.data),
        _ => None,
    }
}

pub fn write(file: &mut Writer<impl Write>, store: &mut Store, batch: Batch) -> Result<()> {
    let mut payload = Vec::new();
    encode(serde_bytes::Bytes::new(&batch.entry_flags), &mut payload)?;
    let (mut ticks, mut places) = (0, Deltas::default());
    for Event { position, mut action } in batch.events {
        let elapsed = position.ticks.wrapping_sub(mem::replace(&mut ticks, position.ticks));
        let data = disk_data(&mut action).map(mem::take);
        encode(&(elapsed, &position.progress, &action), &mut payload)?;
        let Some(data) = data else { continue };
        encode(&data.len(), &mut payload)?;
        for block in data.chunks(PAGE_SIZE) {
            let mut padded = [0; PAGE_SIZE];
            padded[..block.len()].copy_from_slice(block);
            places.put(store.put(file, Kind::Data, &padded)?.0, &mut payload)?;
        }
    }
    store.flush(file)?;
    file.append(Kind::Events, batch.time, &payload).map(drop)
}

pub fn read(file: &Reader, chunk: &Chunk) -> Result<Batch> {
    let payload = file.read(chunk)?;
    let rest = &mut &payload[..];
    let entry_flags = take::<&[u8]>(rest)?.to_vec();
    let (mut ticks, mut places, mut bytes) = (0_u64, Deltas::default(), 0_u64);
    let mut charge = |more: usize| {
        bytes = bytes.saturating_add(more as u64);
        Error::check_limit("the size of a batch of events in bytes", bytes, MOST_BYTES)
    };
    let (mut events, mut blocks) = (Vec::new(), Vec::new());
    while !rest.is_empty() {
        let (elapsed, progress, action) = take(rest)?;
        ticks = ticks.checked_add(elapsed).ok_or_else(|| Error::malformed("ticks overflow"))?;
        let mut event = Event { position: Position { ticks, progress }, action };
        charge(weight(&event))?;
        if let Some(data) = disk_data(&mut event.action) {
            let length = take(rest)?;
            charge(length)?;
            *data = vec![0; length];
            for start in (0..length).step_by(PAGE_SIZE) {
                blocks.push((Place(places.take(rest)?), (events.len(), start)));
            }
        }
        events.push(event);
    }
    content::fetch(file, blocks, |(event, start), block| {
        if let Some(data) = disk_data(&mut events[event].action) {
            let length = PAGE_SIZE.min(data.len() - start);
            data[start..][..length].copy_from_slice(&block[..length]);
        }
        Ok(())
    })?;
    Ok(Batch { time: chunk.time, events, entry_flags })
}
