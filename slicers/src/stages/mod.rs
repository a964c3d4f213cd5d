//! The stages `slice` and `prune`. Each tells the relogger what to keep, and verifies the result.

mod each;
mod selection;
mod slice;
mod survey;
mod window;

use std::fs::File;
use std::io::Seek;
use std::ops::Range;

use relog_cpu::Unobserved;
use relog_recording::Reader;
use relog_replay::{Replay, Stop, verify};

use crate::error::{Error, Result};
use crate::relogger::{Options, Relogger};
pub use each::{Outputs, slice_each};
pub use selection::{Selection, TimeSelection};
pub use slice::slice;
pub(crate) use survey::{Plan, Survey};
pub(crate) use window::Window;

/// A pass over a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Finding out which processes are meant.
    Surveying,
    /// Writing the output.
    Writing,
    /// Replaying the output.
    Verifying,
    /// Finding secrets, and writing the output without them.
    Redacting,
    /// Finding where a secret came from.
    Tracing,
    /// Searching a recording for secrets.
    Auditing,
}

/// Is told how far a stage has come. `()` ignores it.
pub trait ProgressSink {
    /// A pass begins, which will cover at most these guest times.
    fn begin(&mut self, _: Task, _times: Range<u64>) {}

    /// The pass has come to this guest time.
    fn advance(&mut self, _time: u64) {}
}

impl ProgressSink for () {}

/// Writes all of a recording to the empty file `output`, with only the memory that it uses.
pub fn prune(input: &Reader, output: &File, progress: &mut dyn ProgressSink) -> Result<()> {
    let mut replay = Replay::open(input, 0)?;
    let options = Options { context: true, scripts: true, ..Options::like(&replay, "prune") };
    let mut relogger = Relogger::new(&replay, duplicate(output)?, options)?;
    progress.begin(Task::Writing, input.summary().extent());
    relogger.keep();
    while relogger.run(&mut replay, u64::MAX, &mut Unobserved)? != Stop::End {
        progress.advance(replay.time());
    }
    relogger.finish(&mut replay, &mut Unobserved)?;
    drop(replay);
    verify_output(output, progress)
}

fn verify_output(output: &File, progress: &mut dyn ProgressSink) -> Result<()> {
    let recording = read_back(output)?;
    progress.begin(Task::Verifying, recording.summary().extent());
    let verified = verify(&recording, &mut |time| progress.advance(time));
    verified.map(drop).map_err(|error| Error::Unverified(Box::new(error)))
}

pub(crate) fn duplicate(output: &File) -> Result<File> {
    output.try_clone().map_err(Error::output)
}

/// Empties an output that an earlier pass may have written, and returns a handle to write with.
pub(crate) fn start_over(mut output: &File) -> Result<File> {
    output.set_len(0).and_then(|()| output.rewind()).map_err(Error::output)?;
    duplicate(output)
}

/// Opens what a stage has written.
pub(crate) fn read_back(output: &File) -> Result<Reader> {
    Reader::from_file(duplicate(output)?).map_err(Error::Output)
}
