//! `relog prune`.

use std::path::PathBuf;

use crate::{
    error::Result,
    input,
    output::OutputArgs,
    sandbox::{Confined, Needs},
    stage::{Bars, explain},
};

/// Drop the memory that a recording does not go on to use
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relog prune five-seconds.rec -o small.rec")]
pub struct Args {
    /// The recording
    file: PathBuf,
    #[command(flatten)]
    output: OutputArgs,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).writes(&self.output)
    }
}

pub fn run(Args { file, output }: Args) -> Result {
    let recording = input::open(&file)?;
    let draft = output.create(&[&file])?;
    relog_slicers::internal::prune(&recording, &draft.file()?, &mut Bars::default())
        .map_err(|error| explain(error, &file, &output.path))?;
    draft.commit()
}
