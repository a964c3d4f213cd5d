//! Turns the messages of the vCPU's thread into a recording.

use std::io::Write;

use relog_machine::event::{Event, Progress};
use relog_machine::log::LogWriter;
use relog_recording::{Activity, Costs, Header, Result, Summary};

use super::Message;

pub struct Encoder<W> {
    file: LogWriter<W>,
    /// The time of the first checkpoint.
    start: Option<u64>,
    costs: Costs,
    landmarks: u64,
}

impl<W: Write> Encoder<W> {
    pub fn new(output: W, header: &Header) -> Result<Self> {
        let file = LogWriter::new(output, header)?;
        Ok(Self { file, start: None, costs: Costs::default(), landmarks: 0 })
    }

    pub fn write(&mut self, message: Message) -> Result<()> {
        match message {
            Message::Pages(pages) => {
                pages.iter().try_for_each(|(frame, page)| self.file.page(*frame, page))?;
            }
            Message::Checkpoint(state) => {
                self.file.checkpoint(&state)?;
                self.start.get_or_insert(state.time());
            }
            Message::Batch(batch, costs) => {
                let at_landmark =
                    |event: &&Event| matches!(event.point.progress, Progress::Landmark(_));
                self.landmarks += batch.events.iter().filter(at_landmark).count() as u64;
                self.file.batch(batch)?;
                self.add_costs(&costs);
            }
        }
        Ok(())
    }

    pub fn add_costs(&mut self, costs: &Costs) {
        self.costs.add(costs);
    }

    pub fn finish(self) -> Result<()> {
        let kvm_nanos = self.costs.spent(Activity::Kvm);
        let summary = Summary {
            intervals: self.start.map(|start| start..self.file.time()).into_iter().collect(),
            kvm_nanos,
            translator_nanos: self.costs.total() - kvm_nanos,
            kvm_entries: Some(self.costs.kvm_entries),
            landmarks: Some(self.landmarks),
            costs: Some(self.costs),
        };
        self.file.finish(&summary)
    }
}
