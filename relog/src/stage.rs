//! What the verbs that are stages have in common.

use std::{ops::Range, path::Path};

use relog_slicers::internal::Task;

use crate::{error::Error, processes::select_error, progress::Progress};

/// A progress bar for each of a stage's passes.
#[derive(Default)]
pub struct Bars(Option<Progress>);

impl relog_slicers::internal::ProgressSink for Bars {
    fn begin(&mut self, task: Task, times: Range<u64>) {
        let label = match task {
            Task::Surveying => "finding processes",
            Task::Writing => "writing",
            Task::Verifying => "verifying",
            Task::Redacting => "redacting",
            Task::Tracing => "tracing secrets back",
            Task::Auditing => "auditing",
        };
        // The old bar must clear its line before the new one draws there.
        self.0 = None;
        self.0 = Some(Progress::new(label, times));
    }

    fn advance(&mut self, time: u64) {
        self.0.iter().for_each(|bar| bar.set(time));
    }
}

/// Names the file that a stage's error is about.
pub fn explain(error: relog_slicers::internal::Error, input: &Path, output: &Path) -> Error {
    let file = if error.is_about_output() { output } else { input }.display();
    match error {
        relog_slicers::internal::Error::Select(error) => select_error(input, error),
        relog_slicers::internal::Error::Replay(relog_replay::Error::EmptyRange { .. }) => {
            Error::usage(format_args!("{file}: {error}"))
        }
        _ => Error::failure(format_args!("{file}: {error}")),
    }
}
