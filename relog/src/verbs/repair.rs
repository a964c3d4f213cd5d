//! `relog repair`.

use std::path::{Path, PathBuf};

use relog_recording::Reader;
use relog_replay::Report;
use relog_vmm::log::{RecoveryError, recover};

use super::verify::print_faults;
use crate::{
    error::{About, Result},
    input,
    output::{Draft, OutputArgs},
    progress::Progress,
    sandbox::{Confined, Needs},
    window_folder::{WindowFolder, mention},
};

/// Write out every part of a damaged recording that still replays, or a dead flight recorder's window
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  relog repair vm.rec -o whole.rec\n  relog repair vm.rec.window -o last.rec"
)]
pub struct Args {
    /// The recording, or the folder that a flight recorder left
    file: PathBuf,
    #[command(flatten)]
    output: OutputArgs,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).reads_all(WindowFolder::find(&self.file)).writes(&self.output)
    }
}

pub fn run(Args { file, output }: Args) -> Result {
    let file = source(file);
    let draft = output.create(&[&file])?;
    let recording =
        if file.is_dir() { read_window(&file, &output)? } else { input::open_to_examine(&file)? };
    let report = write(&recording, &file, &draft, &output.path)?;
    print_faults(&file, &report);

    let repaired = Reader::from_file(draft.file()?).about(&output.path)?;
    let progress = Progress::over("verifying", &repaired);
    relog_replay::verify(&repaired, &mut |time| progress.set(time)).about(&output.path)?;
    draft.commit()
}

/// The file, or else the window of a flight recorder that died before it could write that.
fn source(file: PathBuf) -> PathBuf {
    match WindowFolder::find(&file) {
        Some(folder) if file.exists() => mention(&folder),
        Some(folder) => {
            eprintln!("relog: there is no {}; using {}", file.display(), folder.display());
            return folder;
        }
        None => {}
    }
    file
}

/// The window as a recording that has yet to be checked, in a nameless file beside the output.
fn read_window(folder: &Path, output: &OutputArgs) -> Result<Reader> {
    let file = tempfile::tempfile_in(output.drafts_folder()).about(&output.path)?;
    match recover(folder, &file) {
        Ok(()) => Reader::from_file(file).about(folder),
        Err(RecoveryError::Folder(error)) => Err(error).about(folder),
        Err(RecoveryError::Output(error)) => Err(error).about(&output.path),
    }
}

fn write(recording: &Reader, input: &Path, draft: &Draft, output: &Path) -> Result<Report> {
    let progress = Progress::over("repairing", recording);
    match relog_replay::repair(recording, draft.file()?, &mut |time| progress.set(time)) {
        Err(relog_replay::Error::Output(error)) => Err(error).about(output),
        other => other.about(input),
    }
}
