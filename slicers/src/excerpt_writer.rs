//! Puts an excerpt's records into chunks.
//!
//! A page that has not changed since a kept interval began belongs in the interval's *opening*,
//! its snapshot or stitch, though the need for it shows only later. So the opening goes to the file
//! as it grows, while the interval's events wait in memory. When they outgrow their room the
//! opening is sealed, and from then on pages are stored where they are needed. A *prompt* writer has
//! no such room, so that its file can be replayed while it grows, and compresses on another thread.

use std::fs::File;
use std::mem;
use std::ops::Range;

use relog_cpu::{Frame, Page};
use relog_recording::wire::v2::{Field, OPTIONAL, ScriptSource};
use relog_recording::{Effort, Header, Kind, Level, Summary, Writer, encode, encoded};
use relog_replay::Instant;
use relog_replay::excerpt::{Edit, MemorySum, Record, Start};

use crate::chunk_sink::ChunkSink;
use crate::error::{Error, Result};
use crate::revelations::{Revelation, Revelations, frames_of};

/// A chunk ends with the first record past this size.
const CHUNK_BYTES: usize = 2 << 20;
/// That of a prompt writer also ends after this many instructions.
const PROMPT_INSTRUCTIONS: u64 = 1 << 25;

/// Where a record belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum When {
    /// Before the first instruction of the present interval.
    Opening,
    /// At the present instant.
    Now,
}

/// It cannot fail in the middle of an access, so it keeps the first error for [`Self::status`].
pub(crate) struct ExcerptWriter {
    file: ChunkSink,
    /// The instant of the next record.
    pub now: Instant,
    /// The instant that the records so far lead to.
    written: Instant,
    events: Vec<u8>,
    records: u64,
    /// Patches that belong at the instant that is `written`, and wait for others to join them.
    revelations: Revelations,
    opening: Option<Opening>,
    /// How many chunks of events may wait for an opening.
    room: usize,
    /// For a prompt writer, the count at which the present chunk of events is due.
    due: Option<u64>,
    error: Option<relog_recording::Error>,
}

struct Opening {
    time: u64,
    records: Vec<u8>,
    /// Chunks of events, with their times.
    waiting: Vec<(u64, Vec<u8>)>,
    /// What the opening's late additions add to the fingerprint of memory.
    bias: MemorySum,
}

impl ExcerptWriter {
    pub fn new(output: File, header: &Header, is_prompt: bool) -> Result<Self> {
        let room = match header.level {
            _ if is_prompt => CHUNK_BYTES,
            Level::Machine => 128 << 20,
            Level::Process => 16 << 20,
        };
        let file = Writer::new(output, header, Effort::Small).map_err(Error::Output)?;
        Ok(Self {
            file: match is_prompt {
                true => ChunkSink::threaded(file).map_err(Error::Output)?,
                false => ChunkSink::Direct(Box::new(file)),
            },
            now: Instant::default(),
            written: Instant::default(),
            events: Vec::new(),
            records: 0,
            revelations: Revelations::default(),
            opening: None,
            room: room / CHUNK_BYTES,
            due: is_prompt.then_some(PROMPT_INSTRUCTIONS),
            error: None,
        })
    }

    pub fn start(&mut self, start: Start) {
        self.now.time = start.time;
        self.written = self.now;
        let result = self.file.append(Kind::State, start.time, encoded(&start));
        self.note(result);
    }

    /// Begins a snapshot or a stitch.
    pub fn open(&mut self) {
        self.write_revelations();
        self.seal();
        self.end_chunk();
        let (records, waiting, bias) = Default::default();
        self.opening = Some(Opening { time: self.now.time, records, waiting, bias });
    }

    pub fn is_open(&self) -> bool {
        self.opening.is_some()
    }

    /// The instant of the last record.
    pub fn written(&self) -> Instant {
        self.written
    }

    /// The number of records so far, not counting openings.
    pub fn records(&self) -> u64 {
        self.records
    }

    /// Adds a change in a frame's hash to the bias of an open opening.
    pub fn add_bias(&mut self, frame: Frame, change: u64) {
        if let Some(opening) = &mut self.opening {
            opening.bias.add(frame, change);
        }
    }

    pub fn edit(&mut self, when: When, edit: Edit) {
        let (When::Opening, Some(opening)) = (when, &mut self.opening) else {
            return self.push(&Record::Edit(edit));
        };
        let mut result = encode(&Record::Edit(edit), &mut opening.records);
        if result.is_ok() && opening.records.len() >= CHUNK_BYTES {
            result = self.file.append(Kind::Memory, opening.time, mem::take(&mut opening.records));
        }
        self.note(result);
    }

    /// Patches a `range` of a frame that the player does not know with that of `page`, now.
    pub fn reveal(&mut self, frame: Frame, page: &Page, range: Range<usize>) {
        self.catch_up();
        self.revelations.add(frame, page, range);
        if self.revelations.is_full() {
            self.write_revelations();
        }
    }

    fn write_revelations(&mut self) {
        while let Some(revelation) = self.revelations.take_first() {
            self.write_revelation(revelation);
        }
    }

    fn write_revelation(&mut self, revelation: Revelation) {
        revelation.patches().for_each(|patch| self.append(&Record::Edit(patch)));
        self.revelations.recycle(revelation);
        if self.events.len() >= CHUNK_BYTES {
            self.end_chunk();
        }
    }

    pub fn push(&mut self, record: &Record) {
        self.catch_up();
        if let Record::Edit(edit) = record {
            for frame in frames_of(edit).into_iter().flatten() {
                self.revelations.take(frame).into_iter().for_each(|it| self.write_revelation(it));
            }
        } else {
            self.write_revelations();
        }
        self.append(record);
        self.written.count += u64::from(record.counts());
        if let Record::Gap { nanos } = record {
            self.written.time += nanos;
        }
        self.now = self.written;
        if self.events.len() >= CHUNK_BYTES || self.due.is_some_and(|due| due <= self.now.count) {
            self.end_chunk();
        }
        if self.opening.as_ref().is_some_and(|opening| opening.waiting.len() >= self.room) {
            self.seal();
        }
    }

    /// Stores the text of a script.
    pub fn push_source(&mut self, source: &ScriptSource) {
        self.events.push(OPTIONAL);
        let field = Field { tag: ScriptSource::TAG, value: &encoded(source) };
        let result = encode(&field, &mut self.events);
        self.note(result);
        if self.events.len() >= CHUNK_BYTES {
            self.end_chunk();
        }
    }

    /// Writes how far the present instant is from the last record.
    pub fn catch_up(&mut self) {
        self.now.time = self.now.time.max(self.written.time);
        if self.now != self.written {
            self.write_revelations();
            let instructions = self.now.count - self.written.count;
            self.append(&Record::Advance {
                instructions,
                nanos: self.now.time - self.written.time,
            });
            self.written = self.now;
        }
    }

    fn append(&mut self, record: &Record) {
        self.records += 1;
        let result = encode(record, &mut self.events);
        self.note(result);
    }

    fn end_chunk(&mut self) {
        let (time, events) = (self.written.time, mem::take(&mut self.events));
        self.due = self.due.map(|_| self.written.count + PROMPT_INSTRUCTIONS);
        match &mut self.opening {
            _ if events.is_empty() => {}
            Some(opening) => opening.waiting.push((time, events)),
            None => {
                let result = self.file.append(Kind::Events, time, events);
                self.note(result);
            }
        }
    }

    /// Ends the opening, and writes the events that waited for it.
    fn seal(&mut self) {
        let Some(Opening { time, mut records, waiting, bias }) = self.opening.take() else {
            return;
        };
        let result = encode(&Record::Bias(Box::new(bias)), &mut records)
            .and_then(|()| self.file.append(Kind::Memory, time, records))
            .and_then(|()| {
                waiting
                    .into_iter()
                    .try_for_each(|(time, events)| self.file.append(Kind::Events, time, events))
            });
        self.note(result);
    }

    pub fn note<T>(&mut self, result: relog_recording::Result<T>) {
        if let (Err(error), None) = (result, &self.error) {
            self.error = Some(error);
        }
    }

    /// Fails if anything could not be written.
    pub fn status(&mut self) -> Result<()> {
        self.error.take().map(Error::Output).map_or(Ok(()), Err)
    }

    pub fn finish(mut self, summary: &Summary) -> Result<()> {
        self.write_revelations();
        self.seal();
        self.end_chunk();
        self.status()?;
        self.file.finish(summary).map_err(Error::Output)
    }
}
