//! What `relog exec` and init say to each other, through the recorder. Both sides compile this file.
//!
//! A message is one line, so that it can share the control port with signals and init's report:
//!
//! ```text
//! 0xff, then with newlines and backslashes escaped: session (4 bytes), kind, payload; newline
//! ```
//!
//! Each side sends more data only once what it sent has been [taken](Message::Taken). So a reader
//! that stalls holds up its own session alone, and nobody buffers more than a few messages.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

/// The most data in a message.
pub const CHUNK: usize = 16 << 10;
/// The longest encoded message, which the control port takes in one piece.
pub const LONGEST_LINE: usize = 60 << 10;

const MARK: u8 = 0xff;
const ESCAPE: u8 = b'\\';

/// One step in the life of a command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// To init: run these words on pipes, or a shell if there are none.
    Start(Vec<OsString>),
    /// To init: run a shell on a terminal with so many rows and columns.
    StartOnTerminal([u16; 2]),
    /// To init: standard input.
    Input(Vec<u8>),
    /// To init: there is no more of it.
    EndOfInput,
    /// To init: the client is gone.
    HangUp,
    /// From init: standard output.
    Stdout(Vec<u8>),
    /// From init: standard error.
    Stderr(Vec<u8>),
    /// From init, as its last: the status, and unless it is empty, why the command did not run.
    Exit(u8, String),
    /// Either way: the data of one message has been passed on.
    Taken,
}

impl Message {
    /// The line for this message in a session.
    pub fn encode(&self, session: u32) -> Vec<u8> {
        let terminated = |word: &OsString| [word.as_bytes(), b"\0"].concat();
        let (kind, payload) = match self {
            Self::Start(words) => (b's', words.iter().flat_map(terminated).collect()),
            Self::StartOnTerminal(window) => (b't', window.map(u16::to_le_bytes).concat()),
            Self::Input(bytes) => (b'0', bytes.clone()),
            Self::EndOfInput => (b'd', Vec::new()),
            Self::HangUp => (b'h', Vec::new()),
            Self::Stdout(bytes) => (b'1', bytes.clone()),
            Self::Stderr(bytes) => (b'2', bytes.clone()),
            Self::Exit(status, reason) => (b'x', [&[*status], reason.as_bytes()].concat()),
            Self::Taken => (b'a', Vec::new()),
        };
        let mut line = vec![MARK];
        for byte in session.to_le_bytes().into_iter().chain([kind]).chain(payload) {
            match byte {
                b'\n' => line.extend([ESCAPE, b'n']),
                ESCAPE => line.extend([ESCAPE, ESCAPE]),
                _ => line.push(byte),
            }
        }
        line.push(b'\n');
        line
    }

    fn decode(unescaped: &[u8]) -> Option<(u32, Self)> {
        let (session, rest) = unescaped.split_first_chunk()?;
        let message = match rest.split_first()? {
            (b's', words) => {
                let words = words.split_inclusive(|&byte| byte == 0);
                let word = |word: &[u8]| Some(OsStr::from_bytes(word.strip_suffix(b"\0")?).into());
                Self::Start(words.map(word).collect::<Option<_>>()?)
            }
            (b't', &[a, b, c, d]) => {
                Self::StartOnTerminal([[a, b], [c, d]].map(u16::from_le_bytes))
            }
            (b'0', bytes) => Self::Input(bytes.into()),
            (b'd', []) => Self::EndOfInput,
            (b'h', []) => Self::HangUp,
            (b'1', bytes) => Self::Stdout(bytes.into()),
            (b'2', bytes) => Self::Stderr(bytes.into()),
            (b'x', [status, text @ ..]) => {
                Self::Exit(*status, String::from_utf8_lossy(text).into())
            }
            (b'a', []) => Self::Taken,
            _ => return None,
        };
        Some((u32::from_le_bytes(*session), message))
    }
}

/// What a byte completed.
#[derive(Debug, PartialEq, Eq)]
pub enum Decoded {
    /// A message, with its session.
    Message(u32, Message),
    /// A line that is too long, or no message.
    Malformed,
    /// Nothing: it lies outside any message.
    Loose(u8),
}

/// Finds the messages in a stream of bytes, in bounded memory.
#[derive(Default)]
pub struct Decoder {
    /// The line so far, unescaped, once its mark has been seen.
    line: Option<Vec<u8>>,
    is_escaped: bool,
}

impl Decoder {
    /// Takes the next byte.
    pub fn push(&mut self, byte: u8) -> Option<Decoded> {
        let Some(line) = &mut self.line else {
            self.line = (byte == MARK).then(Vec::new);
            return (byte != MARK).then_some(Decoded::Loose(byte));
        };
        match (std::mem::take(&mut self.is_escaped), byte) {
            (_, b'\n') => {
                let line = self.line.take().filter(|line| line.len() < LONGEST_LINE);
                return Some(match line.and_then(|line| Message::decode(&line)) {
                    Some((session, message)) => Decoded::Message(session, message),
                    None => Decoded::Malformed,
                });
            }
            _ if line.len() == LONGEST_LINE => {}
            (false, ESCAPE) => self.is_escaped = true,
            (true, b'n') => line.push(b'\n'),
            _ => line.push(byte),
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8]) -> Vec<Decoded> {
        let mut decoder = Decoder::default();
        bytes.iter().filter_map(|&byte| decoder.push(byte)).collect()
    }

    #[test]
    fn a_message_is_one_line_whatever_it_holds() {
        let bytes: Vec<u8> = (0..=255).chain(*b"\\n\\\nexit 0\n").collect();
        let messages = [
            Message::Start(vec!["a\nb".into(), "".into()]),
            Message::Start(Vec::new()),
            Message::StartOnTerminal([10, 92]),
            Message::Input(bytes.clone()),
            Message::Stdout(bytes),
            Message::Exit(10, "why".into()),
            Message::Taken,
        ];
        for message in messages {
            let line = message.encode(0x5c0a_ff0a);
            assert_eq!(line.iter().position(|&byte| byte == b'\n'), Some(line.len() - 1));
            let expected = [Decoded::Message(0x5c0a_ff0a, message), Decoded::Loose(15)];
            assert_eq!(decode(&[line, vec![15]].concat()), expected);
        }
    }

    #[test]
    fn a_line_that_is_too_long_or_no_message_is_reported() {
        let long = Message::Stdout(vec![b'x'; LONGEST_LINE]).encode(1);
        for line in [&long[..], b"\xff\n", b"\xff1234?\n", b"\xff1234sno end\n"] {
            assert_eq!(decode(line), [Decoded::Malformed]);
        }
    }
}
