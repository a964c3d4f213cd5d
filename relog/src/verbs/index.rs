//! `relog index`.

use std::path::PathBuf;

use relog_analysis::{IndexError, build_index};

use crate::{
    error::{About, Result},
    input,
    jobs::JobsArgs,
    output::OutputArgs,
    progress::Progress,
    sandbox::{Confined, Needs},
};

/// Index a process slice's history of writes and calls, for `relog query`
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relog index crash.rec -o crash.db")]
pub struct Args {
    /// The process slice
    file: PathBuf,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    jobs: JobsArgs,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).temporary_files().writes(&self.output)
    }
}

pub fn run(args: Args) -> Result {
    let file = &args.file;
    let jobs = args.jobs.start_and_confine(file, args.needs())?;
    let recording = input::open(file)?;
    let draft = args.output.create(&[file])?;
    let progress = Progress::over("indexing", &recording);
    let built =
        build_index(&recording, file, draft.path(), jobs.workers(&|length| progress.add(length)));
    let writing = matches!(built, Err(IndexError::Database(_) | IndexError::Io(_)));
    built.about(if writing { &args.output.path } else { file })?;
    draft.commit()
}
