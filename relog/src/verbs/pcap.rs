//! `relog pcap`.

use std::{io::BufWriter, path::PathBuf};

use relog_analysis::network::{PcapError, write_pcap};

use crate::{
    error::{About, Result},
    input,
    output::OutputArgs,
    progress::Progress,
    sandbox::{Confined, Needs},
    unseen,
};

/// Write the packets that the guest sent and received, for Wireshark or tcpdump
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  relog pcap vm.rec -o vm.pcap && tshark -r vm.pcap -Y http")]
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

pub fn run(args: Args) -> Result {
    let file = &args.file;
    let recording = input::open(file)?;
    let draft = args.output.create(&[file])?;
    let progress = Progress::over("following packets", &recording);
    let written =
        write_pcap(&recording, &mut BufWriter::new(draft.file()?), &mut |time| progress.set(time));
    drop(progress);
    match written {
        Ok(missed) => unseen::warn(file, &missed),
        Err(PcapError::Input(error)) => return Err(error).about(file),
        Err(PcapError::Output(error)) => return Err(error).about(&args.output.path),
    }
    if recording.header().started.is_none() {
        tracing::warn!("{} has no clock times, so its packets' count from 1970", file.display());
    }
    draft.commit()
}
