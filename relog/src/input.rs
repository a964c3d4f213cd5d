//! Opens the recording that a verb reads.

use std::path::Path;

use relog_recording::Reader;

use crate::error::{About, Result};

/// Opens a recording, and warns if it was cut short or comes from another vendor's CPU.
pub fn open(file: &Path) -> Result<Reader> {
    let reader = Reader::open(file).about(file)?;
    if !reader.is_complete() {
        tracing::warn!("{} was cut short; using it up to its last whole chunk", file.display());
    }
    if !reader.header().host_cpu.starts_with(&relog_cpu::host_vendor()) {
        tracing::warn!(
            "{} was recorded on another vendor's CPU ({}); its replay diverges if the guest used a \
             result that the manuals leave open",
            file.display(),
            crate::text::escape(&reader.header().host_cpu),
        );
    }
    Ok(reader)
}
