//! `relog cat`.

use std::{
    ffi::OsString,
    io::{self, Write},
    ops::Range,
    os::unix::ffi::OsStringExt,
    path::PathBuf,
};

use relog_analysis::{files::recall, io::ranges_text};
use relog_introspect::Text;

use crate::{
    error::{About, Result},
    input,
    progress::Progress,
    sandbox::{Confined, Needs},
    units,
};

/// Print what a file of the guest held, even if it was overwritten or deleted
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  relog cat vm.rec /tmp/report\n  \
                        relog cat vm.rec /etc/app.conf --at 16:37:13 >app.conf")]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// The file's path in the guest
    path: OsString,
    /// A time, a clock time, or a position such as `relog files` prints [default: its last version]
    #[arg(long, value_name = "TIME", value_parser = units::when)]
    at: Option<units::When>,
    /// Only these bytes, such as 0..100 or 4096..
    #[arg(long, value_name = "A..B", value_parser = units::bytes)]
    bytes: Option<Range<u64>>,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).temporary_files()
    }
}

pub fn run(args: Args) -> Result {
    let (file, path) = (&args.file, Text(args.path.into_vec()));
    let recording = input::open(file)?;
    let at = args.at.map(|when| when.within(&recording)).transpose().usage_about(file)?;
    let progress = Progress::over("following files", &recording);
    let contents = recall(&recording, &path, at, &mut |time| progress.set(time)).about(file)?;
    drop(progress);

    let size = contents.size();
    let bytes = match args.bytes {
        Some(bytes) if bytes.start >= size => {
            return Err(format!("{path} has only the bytes 0..{size}")).about(file);
        }
        Some(bytes) => bytes.start..bytes.end.min(size),
        None => 0..size,
    };
    let missing = contents.missing(&bytes);
    if !missing.is_empty() {
        return Err(format!(
            "it does not hold the bytes {} of the {size} in {path}, as the guest neither read nor \
             wrote them; --bytes prints the others",
            ranges_text(&missing)
        ))
        .about(file);
    }
    let mut out = io::stdout().lock();
    contents.copy(&bytes, &mut out)?;
    Ok(out.flush()?)
}
