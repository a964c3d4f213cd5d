//! The payload of an events chunk.
//!
//! It holds the entry flags, then the events.
//! The data of a read from a disk or a volume is taken out of the action, and follows it as a length and
//! the id of each block.

use std::io::Write;
use std::mem;

use relog_cpu::PAGE_SIZE;
use relog_devices::Input;
use relog_recording::wire::{v1, v2};
use relog_recording::{Chunk, Error, Kind, Reader, Result, Version, Writer, encode, take};

use super::content::{self, Deltas, PieceId, Store};
use crate::event::{Action, Batch, Event, Landmark, Progress, Scope};

/// The most memory that a decoded batch may take.
const MOST_BYTES: u64 = 64 << 20;

/// About how much memory an event takes.
pub fn memory_bytes(event: &Event) -> usize {
    let point = match &event.point.progress {
        Progress::Landmark(landmark) => match &landmark.scope {
            Scope::AllBut(excluded) => size_of::<Landmark>() + size_of_val(&**excluded),
            Scope::Registers => size_of::<Landmark>(),
        },
        Progress::Kernel | Progress::Read | Progress::Count(_) => 0,
    };
    let action = match &event.action {
        Action::Input(Input::Volume(reply)) => reply.head.len() + reply.data.len(),
        Action::Input(input) => input.data().len(),
        Action::Check(check) => {
            let system = check.system.as_ref().map_or(0, |system| size_of_val(&*system.buckets));
            size_of_val(&*check.pages) + system
        }
        Action::Clock(_)
        | Action::Random(_)
        | Action::Switch(_)
        | Action::Start(_)
        | Action::Defer
        | Action::Retarget(..) => 0,
    };
    size_of::<Event>() + point + action
}

fn disk_data(action: &mut Action) -> Option<&mut Vec<u8>> {
    match action {
        Action::Input(Input::Disk(completion)) => Some(&mut completion.data),
        Action::Input(Input::Volume(reply)) => Some(&mut reply.data),
        _ => None,
    }
}

pub(super) fn write(file: &mut Writer<impl Write>, store: &mut Store, batch: Batch) -> Result<()> {
    let mut payload = Vec::new();
    encode(serde_bytes::Bytes::new(&batch.entry_flags), &mut payload)?;
    let (mut ticks, mut ids) = (0, Deltas::default());
    for mut event in batch.events {
        let data = disk_data(&mut event.action).map(mem::take);
        encode(&event.to_wire_after(ticks), &mut payload)?;
        ticks = event.point.ticks;
        let Some(data) = data else { continue };
        encode(&data.len(), &mut payload)?;
        for block in data.chunks(PAGE_SIZE) {
            let mut padded = [0; PAGE_SIZE];
            padded[..block.len()].copy_from_slice(block);
            ids.put(store.put(file, Kind::Data, &padded)?.0, &mut payload)?;
        }
    }
    store.flush(file)?;
    file.append(Kind::Events, batch.time, &payload).map(drop)
}

/// Takes the next event from the rest of a payload.
#[inline]
fn next_event(version: Version, rest: &mut &[u8]) -> Result<Option<v2::Event>> {
    if version >= Version::V2 {
        v2::skip_optional(rest)?;
    }
    match version {
        _ if rest.is_empty() => Ok(None),
        Version::V1 => Ok(Some(take::<v1::Event>(rest)?.into())),
        Version::V2 => take(rest).map(Some),
    }
}

pub(super) fn read(file: &Reader, chunk: &Chunk) -> Result<Batch> {
    let payload = file.read(chunk)?;
    let rest = &mut &payload[..];
    let entry_flags = take::<&[u8]>(rest)?.to_vec();
    let (mut ticks, mut ids, mut bytes) = (0_u64, Deltas::default(), 0_u64);
    let mut charge = |more: usize| {
        bytes = bytes.saturating_add(more as u64);
        Error::check_limit("the size of a batch of events in bytes", bytes, MOST_BYTES)
    };
    let (mut events, mut blocks) = (Vec::new(), Vec::new());
    let version = file.version();
    while let Some(stored) = next_event(version, rest)? {
        let mut event = Event::from_wire_after(ticks, stored)?;
        ticks = event.point.ticks;
        charge(memory_bytes(&event))?;
        if let Some(data) = disk_data(&mut event.action) {
            let length = take(rest)?;
            charge(length)?;
            *data = vec![0; length];
            for start in (0..length).step_by(PAGE_SIZE) {
                blocks.push((PieceId(ids.take(rest)?), (events.len(), start)));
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
