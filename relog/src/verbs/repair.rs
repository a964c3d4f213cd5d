//! `relog repair`.

use std::path::{Path, PathBuf};

use relog_introspect::KernelInfo;
use relog_recording::{Origin, Reader};
use relog_replay::Report;
use relog_vmm::log::{RecoveryError, recover};

use super::verify::print_faults;
use crate::{
    error::{About, Result},
    input,
    kernel_info::KernelInfoArgs,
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
    #[command(flatten)]
    kernel_info: KernelInfoArgs,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        let needs = Needs::of_reader(&self.file).reads_all(WindowFolder::find(&self.file));
        needs.reads_all(&self.kernel_info.files).writes(&self.output)
    }
}

pub fn run(Args { file, output, kernel_info }: Args) -> Result {
    let file = source(file);
    let inputs: Vec<_> = kernel_info.files.iter().chain([&file]).map(PathBuf::as_path).collect();
    let draft = output.create(&inputs)?;
    let mut recording =
        if file.is_dir() { read_window(&file, &output)? } else { input::open_to_examine(&file)? };
    if !kernel_info.files.is_empty() {
        let header = recording.header_mut().filter(|header| header.origin == Origin::Original);
        let header = header
            .ok_or("--kernel-info needs the original that this was made from")
            .usage_about(&file)?;
        kernel_info.read()?.describe(KernelInfo::of_recording(header), header)?;
    }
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
