//! Opens the recording that a verb reads.

use std::path::Path;

use relog_recording::Reader;

use crate::error::{About, Result};

/// Opens a recording, and warns if it was cut short.
pub fn open(file: &Path) -> Result<Reader> {
    let reader = Reader::open(file).about(file)?;
    if !reader.is_complete() {
        tracing::warn!("{} was cut short; using it up to its last whole chunk", file.display());
    }
    Ok(reader)
}
