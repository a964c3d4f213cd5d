//! The protocol's framing: a `Content-Length` header, an empty line, and that much JSON.

use std::io::{self, BufRead, ErrorKind, Read, Write};

use serde_json::Value;

const LONGEST_HEADER: u64 = 1024;
const LONGEST_MESSAGE: usize = 16 << 20;

/// The next message, unless the client has closed the stream.
pub fn read(input: &mut impl BufRead) -> io::Result<Option<Value>> {
    let invalid = |cause: &str| io::Error::new(ErrorKind::InvalidData, cause);
    let mut length = None;
    loop {
        let mut line = String::new();
        if input.take(LONGEST_HEADER).read_line(&mut line)? == 0 {
            return Ok(None);
        }
        match line.trim().split_once(':') {
            Some(("Content-Length", value)) => length = value.trim().parse().ok(),
            Some(_) => {}
            None if line.trim().is_empty() => break,
            None => return Err(invalid("a header has no colon")),
        }
    }
    let length = length.filter(|&length| length <= LONGEST_MESSAGE);
    let mut body =
        vec![0; length.ok_or_else(|| invalid("a message has no length, or is too long"))?];
    input.read_exact(&mut body)?;
    Ok(Some(serde_json::from_slice(&body)?))
}

/// Numbers the messages to the client.
pub struct Sender {
    pub output: Box<dyn Write>,
    pub sent: u64,
}

impl Sender {
    pub fn send(&mut self, mut message: Value) -> io::Result<()> {
        self.sent += 1;
        message["seq"] = self.sent.into();
        let body = message.to_string();
        write!(self.output, "Content-Length: {}\r\n\r\n{body}", body.len())?;
        self.output.flush()
    }
}
