//! Prints results, and keeps the guest's text from acting on the terminal.

use std::io::{self, BufWriter, Write};

use crate::error::Result;

/// Text from a guest, on one line, with whatever is not printable as an escape sequence.
pub fn escape(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '"' | '\'' | '\\' => text.push(character),
                _ => text.extend(character.escape_debug()),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// Like [`escape`], but keeps line breaks.
pub fn escape_lines(text: &str) -> String {
    text.lines().map(escape).collect::<Vec<_>>().join("\n")
}

/// Guest nanoseconds as seconds, the unit of all JSON.
pub fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

/// Prints the result of `--json`.
pub fn print_json(value: &serde_json::Value) -> Result {
    Ok(writeln!(io::stdout(), "{value:#}")?)
}

/// Prints results as they come, as lines or as a JSON array, for lists that may not fit in memory.
pub struct Results {
    out: BufWriter<io::Stdout>,
    json: bool,
    is_empty: bool,
    status: io::Result<()>,
}

impl Results {
    pub fn new(json: bool) -> Self {
        Self { out: BufWriter::new(io::stdout()), json, is_empty: true, status: Ok(()) }
    }

    /// Prints one result, in whichever form is wanted.
    pub fn print(
        &mut self,
        line: impl FnOnce() -> String,
        json: impl FnOnce() -> serde_json::Value,
    ) {
        let separator = if self.is_empty { '[' } else { ',' };
        self.is_empty = false;
        if self.status.is_ok() {
            self.status = match self.json {
                true => write!(self.out, "{separator}\n{}", json()),
                false => writeln!(self.out, "{}", line()),
            };
        }
    }

    /// Ends the list, and reports the first failure to print.
    pub fn finish(mut self) -> Result {
        self.status?;
        if self.json {
            writeln!(self.out, "{}", if self.is_empty { "[]" } else { "\n]" })?;
        }
        Ok(self.out.flush()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_and_broken_text_are_escaped_and_letters_are_not() {
        assert_eq!(escape("né 'a' \"b\""), "né 'a' \"b\"");
        assert_eq!(escape("\x1b[2J\n\u{9b}\u{202e}"), r"\u{1b}[2J\n\u{9b}\u{202e}");
        assert_eq!(escape(b"a\xffb"), r"a\xffb");
        assert_eq!(escape_lines("a\x07\nb"), "a\\u{7}\nb");
    }
}
