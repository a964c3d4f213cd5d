//! How values become payloads: serde over postcard, with bounds for untrusted input.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error as _, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Error, Result};

/// Appends `value` to `payload`.
pub fn encode<T: Serialize + ?Sized>(value: &T, payload: &mut Vec<u8>) -> Result<()> {
    postcard::to_io(value, payload).map(drop).map_err(Error::malformed)
}

/// The encoding of a wire type.
pub fn encoded<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    postcard::to_stdvec(value).expect("a wire type can be written to a vector")
}

/// Decodes a payload that holds exactly one value.
pub fn decode<'a, T: Deserialize<'a>>(mut payload: &'a [u8]) -> Result<T> {
    let value = take(&mut payload)?;
    match payload.len() {
        0 => Ok(value),
        extra => Err(Error::Malformed(format!("{extra} stray bytes follow a value"))),
    }
}

/// Decodes the next value of a payload that holds many, and moves `payload` past it.
///
/// Prefer this to decoding a `Vec`: one byte of payload can stand for a large element.
#[inline]
pub fn take<'a, T: Deserialize<'a>>(payload: &mut &'a [u8]) -> Result<T> {
    let (value, rest) = postcard::take_from_bytes(payload).map_err(|error| match error {
        postcard::Error::DeserializeUnexpectedEnd => Error::malformed("a value ends early"),
        postcard::Error::SerdeDeCustom => Error::malformed("a value or count is over its limit"),
        _ => Error::malformed("a value is badly encoded"),
    })?;
    *payload = rest;
    Ok(value)
}

/// Deserialises a `Vec` of at most `LIMIT` elements.
///
/// ```
/// #[derive(serde::Deserialize)]
/// struct Names(#[serde(deserialize_with = "relog_recording::at_most::<2, _, _>")] Vec<String>);
///
/// assert!(relog_recording::decode::<Names>(&[2, 0, 0]).is_ok());
/// assert!(relog_recording::decode::<Names>(&[3, 0, 0, 0]).is_err());
/// ```
pub fn at_most<'de, const LIMIT: usize, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> std::result::Result<Vec<T>, D::Error> {
    deserializer.deserialize_seq(AtMost { limit: LIMIT, element: PhantomData })
}

struct AtMost<T> {
    limit: usize,
    element: PhantomData<T>,
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for AtMost<T> {
    type Value = Vec<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "at most {} elements", self.limit)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> std::result::Result<Vec<T>, A::Error> {
        let mut elements = Vec::new();
        while let Some(element) = items.next_element()? {
            if elements.len() == self.limit {
                return Err(A::Error::invalid_length(self.limit + 1, &self));
            }
            elements.push(element);
        }
        Ok(elements)
    }
}
