//! `relog slurm-task`: one task of the job array, on a node.

use std::{env, path::PathBuf};

use relog_analysis::segments::lacks_features;

use super::folder::Folder;
use crate::{
    error::{About, Result},
    input,
    sandbox::{Confined, Needs},
};

/// Replay some segments for --slurm
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    file: PathBuf,
    folder: PathBuf,
    task: usize,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).reads_programs().temporary_files().changes(&self.folder)
    }
}

pub fn run(Args { file, folder, task }: Args) -> Result {
    let node = env::var("SLURMD_NODENAME").unwrap_or_default();
    let folder = Folder(folder);
    let order = folder.read_order().about(&folder.0)?;
    let recording = input::open_to_examine(&file)?;
    let part = order.carry_out(&recording, task).inspect_err(|error| {
        if lacks_features(error) {
            _ = folder.write_refusal(task, &node, &error.to_string());
        }
    });
    let part = part.map_err(|error| format!("on node {node}: {error}")).about(&file)?;
    folder.write_part(task, &part).about(&folder.0)
}
