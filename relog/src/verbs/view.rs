//! `relog view`.

use std::{
    io::Write,
    path::{self, Path, PathBuf},
    process::{ChildStdin, Command, Stdio},
};

use relog_analysis::{
    files::join_writes,
    io::{IoHistory, Topic},
    profile::Profile,
    view::Page,
};
use relog_replay::require_processes;

use crate::{
    error::{About, Result},
    input::{self, Course},
    io_history,
    jobs::JobsArgs,
    output::OutputArgs,
    processes,
    progress::Progress,
    sandbox::Needs,
};

/// Opens the page that is its argument, once it is sent a line.
const OPENER: &str = r#"read -r _ || exit
${BROWSER:-xdg-open} "$0" >/dev/null 2>&1 || echo "relog: no browser could be started; open $0 in one" >&2"#;

/// Write one HTML page with a timeline of a recording's processes, output, files, connections and CPU time
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  relog view vm.rec\n  relog view vm.rec -o vm.html")]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// The page to write [default: a temporary one, which is opened in a browser]
    #[arg(short, long, value_name = "PAGE")]
    output: Option<PathBuf>,
    /// Replace the page if it exists
    #[arg(long)]
    force: bool,
    /// A folder with the guest's programs and libraries, if this host has other builds
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
    #[command(flatten)]
    jobs: JobsArgs,
}

pub fn run(args: Args) -> Result {
    let file = &args.file;
    let path = args.output.clone().map_or_else(unused_name, Ok)?;
    let opener = args.output.is_none().then(|| start_opener(&path)).transpose()?.flatten();
    let output = OutputArgs { path: path.clone(), force: args.force };
    let needs = Needs::of_reader(file).reads_programs().keeps_answers().writes(&output);
    let jobs = args.jobs.start_and_confine(file, needs)?;
    let recording = input::open(file)?;
    let sampling = super::profile::of_everything(&recording, args.sysroot.as_deref())?;
    let draft = output.create(&[file])?;

    let overview = processes::overview(file, &recording, &jobs)?;
    let course = Course::after(file, &overview.divergences);
    let bar = Progress::over("sampling", &recording);
    let profile = jobs.run(file, bar, |workers| Profile::of(&recording, &sampling, workers))?;
    let mut omissions = Vec::new();
    if let Err(error) = require_processes(&recording) {
        omissions.push(format!("Of this recording, {error}."));
    }
    let mut io = io_history::find(file, &recording, &jobs, Topic::Both)?.unwrap_or_else(|error| {
        omissions.push(format!("Of this recording, {error}."));
        IoHistory::default()
    });
    join_writes(&mut io.files);
    if io.unseen.memory {
        omissions.push(
            "Parts of the kernel's memory are missing, so files and connections may be.".into(),
        );
    }
    if !recording.is_complete() {
        omissions.push("The recording was cut short, or was still being written.".into());
    }
    if !recording.damage().is_empty() {
        omissions.push("The recording is damaged. relog verify lists what that costs.".into());
    }

    let page = Page {
        path: &path::absolute(file)?,
        recording: &recording,
        overview: &overview,
        io: &io,
        profile: &profile,
        omissions: &omissions,
    };
    draft.file()?.write_all(page.html().as_bytes()).about(&path)?;
    draft.commit()?;
    if let Some(mut opener) = opener {
        println!("{}", path.display());
        writeln!(opener)?;
    }
    course.result()
}

/// A name in the folder for temporary files. The page never replaces a file that has taken it.
fn unused_name() -> Result<PathBuf> {
    let file = tempfile::Builder::new().prefix("relog-").suffix(".html").tempfile()?;
    Ok(file.path().into())
}

/// No program can be started in the sandbox, so this one waits outside it.
fn start_opener(page: &Path) -> Result<Option<ChildStdin>> {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", OPENER]).arg(page).stdin(Stdio::piped()).stdout(Stdio::null());
    Ok(shell.spawn()?.stdin)
}
