//! Text that came from a guest.

use std::borrow::Cow;
use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

/// A name, path or argument from a guest: any bytes at all.
///
/// `Display` escapes control characters and invalid UTF-8, so the text cannot drive a terminal or
/// forge a line of a table.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Text(pub Vec<u8>);

impl Text {
    /// The bytes before the first NUL.
    pub(crate) fn until_nul(bytes: &[u8]) -> Self {
        Self(bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())].to_vec())
    }

    /// The text with invalid UTF-8 replaced, for formats that do their own escaping.
    pub fn lossy(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.0)
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        Self(text.as_bytes().to_vec())
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain =
            |text: &&str| text.bytes().all(|it| matches!(it, b' '..=b'~') && it != b'\\');
        if let Some(text) = str::from_utf8(&self.0).ok().filter(is_plain) {
            return f.pad(text);
        }
        let mut shown = String::new();
        for chunk in self.0.utf8_chunks() {
            for character in chunk.valid().chars() {
                match character {
                    '"' | '\'' => shown.push(character),
                    _ => shown.extend(character.escape_debug()),
                }
            }
            for byte in chunk.invalid() {
                write!(shown, "\\x{byte:02x}")?;
            }
        }
        f.pad(&shown)
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn display_escapes_what_a_terminal_would_act_on() {
        let text = Text(b"caf\xc3\xa9 'x'\n\x1b[2J\xff\xe2\x80\xae".to_vec());
        assert_eq!(text.to_string(), r"café 'x'\n\u{1b}[2J\xff\u{202e}");
    }
}
