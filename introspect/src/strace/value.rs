//! A decoded argument, and how it is written as text and as JSON.

use std::fmt::{self, Write};

use serde::ser::{Serialize, Serializer};

/// A decoded argument or result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    /// A count, descriptor or id.
    Number(i64),
    /// Something with a name or notation of its own: constants, flags, addresses.
    Symbol(String),
    /// A pointer to memory that the recording does not hold.
    Unreadable(u64),
    /// A path or a buffer.
    Bytes {
        /// Its first bytes.
        bytes: Vec<u8>,
        /// Whether there were more.
        cut: bool,
    },
    /// An array.
    List(Vec<Value>),
    /// The interesting fields of a struct.
    Struct(Vec<(&'static str, Value)>),
}

impl Value {
    pub(super) fn symbol(text: impl fmt::Display) -> Self {
        Self::Symbol(text.to_string())
    }

    pub(super) fn pointer(address: u64) -> Self {
        if address == 0 { Self::symbol("NULL") } else { Self::Symbol(format!("{address:#x}")) }
    }
}

/// Writes `items` with commas between them.
pub(super) fn write_list<T: fmt::Display>(
    f: &mut fmt::Formatter<'_>,
    items: impl IntoIterator<Item = T>,
) -> fmt::Result {
    let mut separator = "";
    items
        .into_iter()
        .try_for_each(|item| write!(f, "{}{item}", std::mem::replace(&mut separator, ", ")))
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Symbol(symbol) => f.write_str(symbol),
            Self::Unreadable(address) => write!(f, "{address:#x}"),
            Self::Bytes { bytes, cut } => {
                f.write_char('"')?;
                for &byte in bytes {
                    match byte {
                        b'\'' => f.write_char('\'')?,
                        _ => write!(f, "{}", byte.escape_ascii())?,
                    }
                }
                f.write_str(if *cut { "\"..." } else { "\"" })
            }
            Self::List(items) => {
                f.write_char('[')?;
                write_list(f, items)?;
                f.write_char(']')
            }
            Self::Struct(fields) => {
                f.write_char('{')?;
                write_list(f, fields.iter().map(|(name, value)| format!("{name}={value}")))?;
                f.write_char('}')
            }
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Number(number) => serializer.serialize_i64(*number),
            Self::Symbol(_) | Self::Unreadable(_) => serializer.collect_str(self),
            Self::Bytes { bytes, .. } => serializer.serialize_str(&String::from_utf8_lossy(bytes)),
            Self::List(items) => serializer.collect_seq(items),
            Self::Struct(fields) => {
                serializer.collect_map(fields.iter().map(|(name, value)| (name, value)))
            }
        }
    }
}
