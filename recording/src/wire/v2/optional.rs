//! What a reader may skip. Nothing that replay depends on may be stored this way.

use serde::{Deserialize, Serialize};

use crate::{Result, take};

/// A tagged value, which a reader that does not know the tag passes over.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Field<'a> {
    /// Says what the value is.
    pub tag: u32,
    /// The encoded value.
    #[serde(with = "serde_bytes")]
    pub value: &'a [u8],
}

/// In the place of an event or a record, this byte announces a [`Field`]. No vCPU and no kind of
/// record has this number.
pub const OPTIONAL: u8 = 127;

/// Moves `payload` past the fields that come before its next event or record.
#[inline]
pub fn skip_optional(payload: &mut &[u8]) -> Result<()> {
    while let [OPTIONAL, rest @ ..] = *payload {
        *payload = rest;
        take::<Field>(payload)?;
    }
    Ok(())
}
