//! `relog profile`.

use std::{
    ffi::OsStr,
    io::BufWriter,
    ops::Range,
    path::{self, Path, PathBuf},
};

use relog_analysis::profile::{Profile, Sampling};
use relog_introspect::Selector;
use relog_recording::{Origin, Reader};
use relog_replay::{Moment, opening_time, segment};

use crate::{
    error::{About, Error, Result},
    input::{self, Course},
    jobs::{Jobs, JobsArgs},
    output::OutputArgs,
    processes,
    progress::Progress,
    sandbox::{Confined, Needs},
    text, units,
};

const EXAMPLES: &str = "Examples:
  relog profile vm.rec -o flames.svg
  relog profile vm.rec --process nginx --time 4..5 -o nginx.folded
  relog profile vm.rec -o trace.pftrace";

/// Show where the CPU time went: a flame graph (.svg), folded stacks (.folded) or a Perfetto trace (.pftrace)
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The recording
    file: PathBuf,
    #[command(flatten)]
    output: OutputArgs,
    /// Only this process: a pid, or a name for all that have it; may be repeated
    #[arg(long, value_name = "P")]
    process: Vec<Selector>,
    /// Only this range, such as 1.5..2, 90s.., 16:37:13..16:37:15 or @81234..@90000
    #[arg(long, value_name = "RANGE", value_parser = units::range)]
    time: Option<Range<units::When>>,
    /// A folder with the guest's programs and libraries, if this host has other builds
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
    #[command(flatten)]
    jobs: JobsArgs,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    FlameGraph,
    Folded,
    Perfetto,
}

impl Format {
    fn of(path: &Path) -> Result<Self> {
        match path.extension().and_then(OsStr::to_str) {
            Some("svg") => Ok(Self::FlameGraph),
            Some("folded") => Ok(Self::Folded),
            Some("pftrace") => Ok(Self::Perfetto),
            _ => Err("a profile's name ends in .svg, .folded or .pftrace").usage_about(path),
        }
    }
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).reads_programs().keeps_answers().writes(&self.output)
    }
}

pub fn run(args: Args) -> Result {
    let (file, out) = (&args.file, &args.output.path);
    let format = Format::of(out)?;
    let jobs = args.jobs.start_and_confine(file, args.needs())?;
    let recording = input::open(file)?;
    let draft = args.output.create(&[file])?;
    let sampling = choose(&args, &recording, &jobs)?;

    let mut output = BufWriter::new(draft.file()?);
    let bar = Progress::new("sampling", sampling.times.clone());
    let profile = jobs.run(file, bar, |workers| match format {
        Format::Perfetto => Profile::with_trace(&recording, &sampling, workers, &mut output),
        Format::FlameGraph | Format::Folded => Profile::of(&recording, &sampling, workers).map(Ok),
    });
    let profile = profile?.about(out)?;
    profile.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let course = Course::after(file, &profile.divergences);
    if !profile.tree.has_time() {
        let file = file.display();
        return Err(Error::failure(format_args!("{file}: too little ran there to take a sample")));
    }
    let title = text::escape(file.file_name().unwrap_or_default().as_encoded_bytes());
    match format {
        Format::FlameGraph => profile.tree.write_flame_graph(&title, output).about(out)?,
        Format::Folded => profile.tree.write_folded(output).about(out)?,
        Format::Perfetto => {}
    }
    draft.commit().and(course.result())
}

/// The sampling of a whole recording.
pub(super) fn of_everything(recording: &Reader, sysroot: Option<&Path>) -> Result<Sampling> {
    if let Some(sysroot) = sysroot.filter(|sysroot| !sysroot.is_dir()) {
        return Err("--sysroot takes a folder").usage_about(sysroot);
    }
    Ok(Sampling {
        processes: None,
        range: Moment::START..Moment::END,
        times: recording.summary().extent(),
        sysroot: sysroot.map(path::absolute).transpose()?,
    })
}

fn choose(args: &Args, recording: &Reader, jobs: &Jobs) -> Result<Sampling> {
    let file = &args.file;
    let mut sampling = of_everything(recording, args.sysroot.as_deref())?;
    let narrow = |times: &mut Range<u64>, to: Range<u64>| {
        *times = times.start.max(to.start)..times.end.min(to.end);
    };
    if args.time.is_some() {
        sampling.range = input::range(file, recording, args.time.as_ref())?;
        narrow(&mut sampling.times, times_around(&sampling.range, recording).about(file)?);
    }
    if !args.process.is_empty() {
        let (chosen, lives) = processes::choose(file, recording, jobs, &args.process)?;
        narrow(&mut sampling.times, lives);
        sampling.processes = Some(chosen);
    }
    Ok(sampling)
}

/// Times that take in a range. Without a replay, a position is known only to lie in its segment.
fn times_around(range: &Range<Moment>, recording: &Reader) -> relog_replay::Result<Range<u64>> {
    let end = match (range.end, opening_time(recording, range.end)?) {
        (Moment::Time(_), time) => time,
        (Moment::Position(_), _) if recording.header().origin == Origin::Excerpt => u64::MAX,
        (Moment::Position(_), time) => {
            let next = recording.states().get(segment::at_time(recording, time) + 1);
            next.map_or(u64::MAX, |state| state.time)
        }
    };
    Ok(opening_time(recording, range.start)?..end)
}
