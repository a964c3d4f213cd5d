//! What the user calls secret.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use regex::bytes::{Regex, RegexBuilder};
use relog_cpu::PAGE_SIZE;

use super::Preset;

/// The fewest bytes that a secret can have. Any shorter string is all over a guest's memory.
pub(crate) const SHORTEST: usize = 4;
const LARGEST_FILE: u64 = 1 << 20;

/// Why a secret cannot be used. No message repeats the secret.
#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    /// The text is empty.
    #[error("{0} is empty; is a shell variable unset?")]
    Empty(String),
    /// The text is too short to tell from chance.
    #[error(
        "{0} is shorter than {SHORTEST} bytes and would match all over memory by chance; \
         add the text around it"
    )]
    Short(String),
    /// The pattern can match something too short.
    #[error(
        "{0} can match fewer than {SHORTEST} bytes, and so all over memory by chance; \
         give it a least length, as in {{16,}}"
    )]
    ShortPattern(String),
    /// The pattern is no regular expression.
    #[error("{name} is not a valid regular expression: {reason}")]
    Pattern {
        /// Which pattern.
        name: String,
        /// What is wrong with it, and where.
        reason: String,
    },
    /// The secrets file cannot be read.
    #[error("cannot read the secrets file {}: {source}", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// The system's answer.
        source: std::io::Error,
    },
    /// The secrets file is not a list of secrets.
    #[error("the secrets file {} {problem}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: &'static str,
    },
}

#[derive(Clone)]
pub(crate) enum Form {
    Text(Vec<u8>),
    Pattern {
        regex: Regex,
        /// The longest match that is looked for.
        reach: usize,
    },
    /// What the guest marks.
    Marked,
}

#[derive(Clone)]
pub(crate) struct Secret {
    /// How messages refer to it.
    pub name: String,
    pub form: Form,
    /// Whether it is a sign of a mistake if it never occurs. A preset is only a precaution.
    pub expected: bool,
}

/// The secrets to look for.
#[derive(Clone, Default)]
pub struct Secrets {
    pub(crate) list: Vec<Secret>,
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.list.iter().map(|secret| &secret.name)).finish()
    }
}

impl Secrets {
    /// Adds a string of bytes. Messages call it `name`.
    pub fn add_text(&mut self, name: String, text: &[u8]) -> Result<(), SecretError> {
        match text.len() {
            0 => return Err(SecretError::Empty(name)),
            1..SHORTEST => return Err(SecretError::Short(name)),
            _ => self.list.push(Secret { name, form: Form::Text(text.to_vec()), expected: true }),
        }
        Ok(())
    }

    /// Adds each line of a file, less the white space around it. Blank lines are skipped.
    pub fn add_file(&mut self, path: &Path) -> Result<(), SecretError> {
        let refuse = |problem| SecretError::File { path: path.into(), problem };
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
            .map_err(|source| SecretError::Unreadable { path: path.into(), source })?;
        if bytes.len() as u64 > LARGEST_FILE {
            return Err(refuse("is larger than 1 MiB"));
        }
        let text = decode(bytes).map_err(refuse)?;
        let before = self.list.len();
        for (index, line) in lines(&text).enumerate().filter(|(_, line)| !line.is_empty()) {
            self.add_text(format!("line {} of {}", index + 1, path.display()), line)?;
        }
        if self.list.len() == before { Err(refuse("holds no secret")) } else { Ok(()) }
    }

    /// Adds whatever a regular expression matches, or only its group named `secret` if it has one.
    pub fn add_pattern(&mut self, name: String, pattern: &str) -> Result<(), SecretError> {
        let form = compile(&name, pattern)?;
        self.list.push(Secret { name, form, expected: true });
        Ok(())
    }

    /// Adds a ready-made pattern.
    pub fn add_preset(&mut self, preset: Preset) -> Result<(), SecretError> {
        let name = format!("--preset {preset}");
        let form = compile(&name, preset.pattern())?;
        self.list.push(Secret { name, form, expected: false });
        Ok(())
    }

    /// Adds what the guest marks with `relog_taint`, and trusts its `relog_untaint`.
    pub fn add_marked(&mut self) {
        if self.marked().is_none() {
            self.list.push(Secret { name: "--tainted".into(), form: Form::Marked, expected: true });
        }
    }

    /// The number of the secret that stands for the guest's marks.
    pub(crate) fn marked(&self) -> Option<usize> {
        self.list.iter().position(|secret| matches!(secret.form, Form::Marked))
    }
}

/// The file's text without its byte order mark, in UTF-8 if it was in UTF-16.
fn decode(bytes: Vec<u8>) -> Result<Vec<u8>, &'static str> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let text = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>());
        text.ok().filter(|_| odd.is_empty()).map(String::into_bytes).ok_or("is not valid UTF-16")
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        [0xef, 0xbb, 0xbf, rest @ ..] => rest.to_vec(),
        _ => bytes,
    };
    if text.contains(&0) {
        Err("is not text; save it as UTF-8, one secret a line")
    } else {
        Ok(text)
    }
}

/// Splits at LF, CRLF and CR, and trims each line.
fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    const CTRL_Z: &[u8] = b"\x1a";
    let lines = text.strip_suffix(CTRL_Z).unwrap_or(text).split(|&byte| byte == b'\n');
    let lines = lines.flat_map(|line| line.trim_ascii_end().split(|&byte| byte == b'\r'));
    lines.map(<[u8]>::trim_ascii)
}

fn compile(name: &str, pattern: &str) -> Result<Form, SecretError> {
    let invalid = |reason| SecretError::Pattern { name: name.into(), reason };
    let at = |problem: &dyn fmt::Display, span: &regex_syntax::ast::Span| {
        invalid(format!("{problem}, at character {}", span.start.column))
    };
    if pattern.is_empty() {
        return Err(SecretError::Empty(name.into()));
    }
    // The parser's own messages quote the pattern, which may hold part of a secret.
    let mut parser = regex_syntax::ParserBuilder::new().unicode(false).utf8(false).build();
    let syntax = parser.parse(pattern).map_err(|error| match &error {
        regex_syntax::Error::Parse(error) => at(error.kind(), error.span()),
        regex_syntax::Error::Translate(error) => at(error.kind(), error.span()),
        _ => invalid("it cannot be parsed".into()),
    })?;
    let properties = syntax.properties();
    if properties.minimum_len().is_some_and(|length| length < SHORTEST) {
        return Err(SecretError::ShortPattern(name.into()));
    }
    if properties.look_set().contains_anchor() {
        return Err(invalid("^ and $ mean nothing in memory; leave them out".into()));
    }
    let regex = RegexBuilder::new(pattern).unicode(false).build();
    let regex = regex.map_err(|_| invalid("it is too large".into()))?;
    Ok(Form::Pattern { regex, reach: properties.maximum_len().unwrap_or(PAGE_SIZE).min(PAGE_SIZE) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(file: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        let mut saved = tempfile::NamedTempFile::new().unwrap();
        std::io::Write::write_all(&mut saved, file).unwrap();
        let mut secrets = Secrets::default();
        secrets.add_file(saved.path()).map_err(|error| error.to_string())?;
        let text = |secret: Secret| match secret.form {
            Form::Text(text) => text,
            _ => panic!("a line is not text"),
        };
        Ok(secrets.list.into_iter().map(text).collect())
    }

    #[test]
    fn an_untidy_file_reads_like_a_clean_one() {
        let text = "\u{feff}one secret\r\nzwölf\r\n";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let plain = ["one secret\nzwölf", "one secret\rzwölf\r", "\n one secret\t\n \r\nzwölf\n\n"];
        for file in plain.map(str::as_bytes).into_iter().chain([text.as_bytes(), &little, &big]) {
            assert_eq!(texts(file).unwrap(), ["one secret".as_bytes(), "zwölf".as_bytes()]);
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_its_cause() {
        assert!(texts(b"\r\n\n").unwrap_err().contains("holds no secret"));
        assert!(texts(b"long enough\r\n\r\nabc\r\n").unwrap_err().starts_with("line 3 of "));
        assert!(texts(b"a\0b\0c\0d\0").unwrap_err().contains("is not text"));
    }

    #[test]
    fn a_bad_pattern_is_refused_without_being_quoted() {
        for (pattern, cause) in [
            ("hunter2(", "unclosed group, at character 8"),
            ("hunter2|x", "fewer than 4 bytes"),
            ("^hunter2$", "mean nothing in memory"),
            ("", "is empty"),
        ] {
            let error = Secrets::default().add_pattern("it".into(), pattern).unwrap_err();
            let message = error.to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
