//! Reads the processes of an excerpt without running it.

use relog_introspect::ProcessTable;
use relog_recording::{Origin, Reader};

use super::cursor::Cursor;
use super::{Record, Start};
use crate::{Error, Result, Sources};

/// The process table at the end of an excerpt. Nothing is replayed, so nothing is checked.
pub fn survey(recording: &Reader) -> Result<ProcessTable> {
    if recording.header().origin != Origin::Excerpt {
        return Err(Error::malformed("it does not start as an excerpt does"));
    }
    let (Start { mut time, .. }, chunks) = Start::of(recording)?;
    let (mut cursor, mut table) = (Cursor::new(recording.clone(), chunks), ProcessTable::default());
    while let Some(upcoming) = cursor.peek()? {
        let (record, length) = upcoming.decode()?;
        cursor.skip(length);
        match record {
            Record::Advance { nanos, .. } | Record::Gap { nanos } => {
                time = time.saturating_add(nanos)
            }
            Record::Process(event) => table.apply(time, &event),
            _ => {}
        }
    }
    Ok(table)
}

/// The scripts whose text an excerpt stores.
pub(crate) fn stored_sources(recording: &Reader) -> Result<Sources> {
    let mut chunks = recording.chunks();
    chunks.next().transpose()?;
    let mut cursor = Cursor::new(recording.clone(), chunks);
    cursor.sources = Some(Sources::new());
    while let Some(upcoming) = cursor.peek()? {
        cursor.skip(upcoming.decode()?.1);
    }
    Ok(cursor.sources.unwrap_or_default())
}
