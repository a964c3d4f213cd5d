//! Turns the messages of the vCPU's thread into a recording.

use std::io::Write;

use relog_recording::{Effort, Error, Header, Kind, Result, Summary, Writer, encode};

use super::content::Store;
use super::page_map::PageMap;
use super::{EngineTime, Message, STATE_BYTES, batch, nanos};

pub struct Encoder<W> {
    file: Writer<W>,
    store: Store,
    map: PageMap,
    /// The time of the first checkpoint.
    start: Option<u64>,
    engines: EngineTime,
}

impl<W: Write> Encoder<W> {
    pub fn new(output: W, header: &Header) -> Result<Self> {
        Ok(Self {
            file: Writer::new(output, header, Effort::Fast)?,
            store: Store::new(),
            map: PageMap::default(),
            start: None,
            engines: EngineTime::default(),
        })
    }

    pub fn write(&mut self, message: Message) -> Result<()> {
        match message {
            Message::Pages(pages) => {
                for (frame, page) in &pages {
                    self.map.set(*frame, self.store.put(&mut self.file, Kind::Memory, page)?);
                }
            }
            Message::Checkpoint(state) => {
                self.store.flush(&mut self.file)?;
                let mut payload = Vec::new();
                encode(&state, &mut payload)?;
                self.map.write(&mut self.file, &mut payload)?;
                let bytes = payload.len() as u64;
                Error::check_limit("the size of the devices' state", bytes, STATE_BYTES as u64)?;
                self.file.append(Kind::State, state.time(), &payload)?;
                self.start.get_or_insert(state.time());
            }
            Message::Batch(events, engines) => {
                batch::write(&mut self.file, &mut self.store, events)?;
                self.engines = engines;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let summary = Summary {
            intervals: self.start.map(|start| start..self.file.time()).into_iter().collect(),
            kvm_nanos: nanos(self.engines.kvm),
            translator_nanos: nanos(self.engines.translator),
        };
        self.file.finish(&summary).map(drop)
    }
}
