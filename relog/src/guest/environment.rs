//! `--env` and `--env-file`, which follow the rules of `docker run`.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
    path::Path,
};

use crate::{
    error::{About, Result},
    text,
};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Checks `NAME[=VALUE]`. A bare name gets the host's value, and stays bare if there is none.
pub fn variable(mut text: OsString) -> std::result::Result<OsString, String> {
    let name = text.as_bytes().split(|&byte| byte == b'=').next().unwrap_or_default();
    if name.is_empty() || name.iter().any(u8::is_ascii_whitespace) {
        return Err("a variable looks like NAME=VALUE or NAME, with no space in its name".into());
    }
    if name.len() == text.len()
        && let Some(value) = env::var_os(&text)
    {
        text.push("=");
        text.push(value);
    }
    Ok(text)
}

/// The variables in a file, one on each line.
pub fn read(file: &Path) -> Result<Vec<OsString>> {
    let variables = parse(&fs::read(file).about(file)?).about(file)?;
    for (name, kept) in variables.iter().filter_map(|it| surprise(it.as_bytes())) {
        let (file, name) = (file.display(), text::escape(name));
        tracing::warn!("{file}: the value of {name} keeps {kept}, as in docker run --env-file");
    }
    Ok(variables)
}

/// The name of a variable, and the part of its value that a shell or Compose would drop.
fn surprise(variable: &[u8]) -> Option<(&[u8], &'static str)> {
    let (name, value) = variable.split_at(variable.iter().position(|&byte| byte == b'=')?);
    match value[1..].trim_ascii() {
        [b'"', .., b'"'] | [b'\'', .., b'\''] => Some((name, "its quotes")),
        _ if value.windows(2).any(|pair| pair == b" #") => Some((name, "the # and what follows")),
        _ => None,
    }
}

fn parse(text: &[u8]) -> std::result::Result<Vec<OsString>, String> {
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    let mut variables = Vec::new();
    for (number, line) in (1..).zip(text.split(|&byte| byte == b'\n')) {
        let line = line.strip_suffix(b"\r").unwrap_or(line).trim_ascii_start();
        // Messages never quote the line, which may hold a password.
        if line.contains(&0) || line.contains(&b'\r') {
            return Err(format!(
                "line {number} has a NUL or a lone carriage return; save it as UTF-8, with LF or CRLF"
            ));
        }
        if !line.is_empty() && !line.starts_with(b"#") {
            let checked = variable(OsStr::from_bytes(line).into());
            variables.push(checked.map_err(|hint| format!("line {number}: {hint}"))?);
        }
    }
    Ok(variables)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_untidy_file_reads_like_a_clean_one() {
        let clean = ["A=1", "B= 'two' # words=", "C="].map(OsString::from).to_vec();
        for text in [
            "A=1\nB= 'two' # words=\nC=\n",
            "\u{feff}A=1\r\nB= 'two' # words=\r\nC=",
            "\u{feff}# about\r\n\r\n  A=1\n \t\n  # B=0\nB= 'two' # words=\nC=\r\n\n",
        ] {
            assert_eq!(parse(text.as_bytes()), Ok(clean.clone()), "{text:?}");
        }
    }

    #[test]
    fn quotes_and_comments_within_a_value_are_pointed_out() {
        let is_surprising = |line: &str| surprise(line.as_bytes()).is_some();
        assert_eq!(["A=\"1\"", "A='1'", "A=1 # one"].map(is_surprising), [true; 3]);
        assert_eq!(["A", "A=", "A='", "A=#fff", "A=it's"].map(is_surprising), [false; 5]);
    }

    #[test]
    fn a_line_that_would_be_misread_is_named() {
        for text in ["A=1\nexport B=2", "\nB = 2", "\n=2", "\nA=1\rB=2", "\nB\0=\x002\0"] {
            assert!(parse(text.as_bytes()).unwrap_err().starts_with("line 2"), "{text:?}");
        }
    }
}
