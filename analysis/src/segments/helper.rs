//! Lets another process of this host play a job's segments.
//!
//! A replay keeps changing its host's mappings. Replays in one process share the limit on those and
//! the lock around them, and each change interrupts all the others. So a job hands its segments to a
//! *helper* if it can.
//!
//! ```text
//! job       question  segment                    segment                    none
//! helper                      progress.. outcome         progress.. outcome
//! ```
//!
//! A helper that meets an error or damage just ends. Its job then plays on by itself, so that all
//! that goes wrong is met in the process that reports it.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use relog_recording::{Reader, decode, encoded};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::question::{Answerer, Question};
use super::{Analysis, Outcome, Work};
use crate::digest;

/// A question, and the [`digest`] by which a helper knows that it has the same file and build.
type Greeting = (Question, String);

#[derive(Serialize, Deserialize)]
enum Reply<P> {
    Progress(u64),
    Done(Outcome<P>),
}

/// A job's end of the line to its helper, while that is on one question.
pub(super) struct Helper<'a>(&'a UnixStream);

impl<'a> Helper<'a> {
    /// Tells it the question, unless that or the file must stay in this process.
    pub fn greet<A: Analysis>(line: &'a UnixStream, work: Work<A>) -> Option<Self> {
        // A helper would see more of a file that still grows.
        let question = work.analysis.question().filter(|_| work.recording.is_complete())?;
        let greeting: Greeting = (question, digest(work.recording, &())?);
        send(line, &greeting).ok().map(|()| Self(line))
    }

    pub fn play<A: Analysis>(&self, work: Work<A>, segment: usize) -> io::Result<Outcome<A::Part>> {
        send(self.0, &Some(segment))?;
        loop {
            match receive(self.0)? {
                Reply::Progress(length) => (work.progress)(length),
                Reply::Done(outcome) => return Ok(outcome),
            }
        }
    }
}

impl Drop for Helper<'_> {
    fn drop(&mut self) {
        _ = send(self.0, &None::<usize>);
    }
}

/// Makes this process a helper, until the line closes or anything fails. It opens the recording only
/// if it is asked something.
pub fn help(
    line: &UnixStream,
    open: impl FnOnce() -> relog_recording::Result<Reader>,
) -> io::Result<()> {
    let mut greeting: Greeting = receive(line)?;
    let recording = &open().map_err(io::Error::other)?;
    loop {
        let (question, theirs) = greeting;
        if digest(recording, &()) != Some(theirs) {
            return Err(io::Error::other("the file or relog has changed"));
        }
        question.put_to(Service { line, recording })?;
        greeting = receive(line)?;
    }
}

struct Service<'a> {
    line: &'a UnixStream,
    recording: &'a Reader,
}

impl Answerer for Service<'_> {
    type Output = io::Result<()>;

    fn answer<A: Analysis>(self, analysis: &A) -> io::Result<()> {
        let Self { line, recording } = self;
        let progress = &|length| _ = send(line, &Reply::<A::Part>::Progress(length));
        let (work, mut cursor) = (Work { recording, analysis, progress }, None);
        while let Some(segment) = receive(line)? {
            let outcome = work.carry_out(&mut cursor, segment).map_err(io::Error::other)?;
            if !recording.damage().is_empty() {
                return Err(io::Error::other("the file is damaged"));
            }
            send(line, &Reply::Done(outcome))?;
            tracing::debug!(segment, "a helper has delivered");
        }
        Ok(())
    }
}

fn send(mut line: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let bytes = encoded(message);
    line.write_all(&(bytes.len() as u64).to_le_bytes())?;
    line.write_all(&bytes)
}

fn receive<T: DeserializeOwned>(mut line: &UnixStream) -> io::Result<T> {
    let (mut length, mut bytes) = ([0; 8], Vec::new());
    line.read_exact(&mut length)?;
    line.take(u64::from_le_bytes(length)).read_to_end(&mut bytes)?;
    decode(&bytes).map_err(io::Error::other)
}
