//! `relog slice`.

use std::{
    collections::{HashMap, HashSet},
    fs::{DirBuilder, File},
    io,
    ops::Range,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use relog_introspect::{Process, ProcessId, Selector};
use relog_recording::{Origin, Reader};
use relog_replay::{Seconds, excerpt::add_checkpoints};
use relog_slicers::internal::{Outputs, Selection, TimeSelection};

use crate::{
    error::{About, Error, Result},
    input,
    jobs::JobsArgs,
    output::{Draft, Finished, OutputArgs},
    processes,
    progress::Progress,
    sandbox::{Confined, Needs},
    stage::{Bars, explain},
    units,
};

const EXAMPLES: &str = "Examples:
  relog slice vm.rec --process xz -o xz.rec
  relog slice vm.rec --process 412 --last 1s -o crash.rec
  relog slice vm.rec --time 2..3 --time 8..9.5 -o two.rec
  relog slice vm.rec --process make --children --each -o slices";

/// Keep some of a recording's processes or times
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true).args(["processes", "ranges", "last", "each"]))]
pub struct Args {
    /// The recording
    file: PathBuf,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    selection: SelectionArgs,
    /// Write a slice for each process into the folder OUT; without --process, for all
    #[arg(long)]
    each: bool,
    /// After a gap, store whole pages: much faster, but data of the gap may come along
    #[arg(long)]
    whole_pages: bool,
    /// Store checkpoints this often, so that the slice replays on many cores; takes one more replay
    #[arg(long, value_name = "TIME", value_parser = units::duration, conflicts_with = "each")]
    checkpoint_every: Option<u64>,
    #[command(flatten)]
    jobs: JobsArgs,
}

/// The options that say what to keep, which `redact` has too.
#[derive(clap::Args)]
pub struct SelectionArgs {
    /// Keep this process, by pid or by its last name; may be repeated
    #[arg(long = "process", value_name = "P")]
    processes: Vec<Selector>,
    /// Keep the descendants of those processes too
    #[arg(long, requires = "processes")]
    children: bool,
    /// Keep this range of time, such as 1.5..2s, 16:37:13..16:37:15 or @81234..@90000; may be repeated
    #[arg(long = "time", value_name = "RANGE", value_parser = units::range)]
    ranges: Vec<Range<units::When>>,
    /// Keep this much before the end of the processes, or else of the recording
    #[arg(long, value_name = "TIME", value_parser = units::duration, conflicts_with = "ranges")]
    last: Option<u64>,
}

impl SelectionArgs {
    pub fn selection(&self, file: &Path, recording: &Reader) -> Result<Selection> {
        let place = |range| units::range_within(range, recording).usage_about(file);
        let ranges = self.ranges.iter().map(place).collect::<Result<Vec<_>>>()?;
        let span = match self.last {
            Some(length) => TimeSelection::Last(length),
            None if ranges.is_empty() => TimeSelection::All,
            None => TimeSelection::Ranges(ranges),
        };
        let (processes, children) = (self.processes.clone(), self.children);
        let known = if processes.is_empty() { None } else { processes::cached(recording) };
        Ok(Selection { processes, children, span, whole_pages: false, known })
    }
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        let needs = Needs::of_reader(&self.file).keeps_answers();
        if self.each { needs.fills(&self.output.path) } else { needs.writes(&self.output) }
    }
}

pub fn run(args: Args) -> Result {
    let jobs = args.jobs.start_and_confine(&args.file, args.needs())?;
    let Args { file, output, selection, each, whole_pages, checkpoint_every, .. } = args;
    let recording = input::open(&file)?;
    let mut selection = Selection { whole_pages, ..selection.selection(&file, &recording)? };
    if !each {
        output.check(&[&file])?;
    }
    if needs_whole_search(&recording, &selection) && jobs.split(&recording) {
        selection.known = processes::table(&file, &recording, &jobs)?;
    }
    if each {
        return slice_each(&file, &recording, &selection, &output);
    }
    let draft = output.create(&[&file])?;
    relog_slicers::internal::slice(&recording, &selection, &draft.file()?, &mut Bars::default())
        .map_err(|error| explain(error, &file, &output.path))?;
    match checkpoint_every {
        Some(period) => with_checkpoints(draft, period, &output)?.commit(),
        None => draft.commit(),
    }
}

fn with_checkpoints(plain: Draft, period: u64, output: &OutputArgs) -> Result<Draft> {
    let (slice, draft) = (Reader::open(plain.path()).about(&output.path)?, output.create(&[])?);
    let bar = Progress::over("adding checkpoints", &slice);
    add_checkpoints(&slice, period, draft.file()?, &mut |time| bar.set(time))
        .about(&output.path)?;
    Ok(draft)
}

/// Whether the stage would replay all of its input, on one core, to know which processes are meant.
fn needs_whole_search(recording: &Reader, selection: &Selection) -> bool {
    let Selection { processes, span, known, .. } = selection;
    let is_original = recording.header().origin == Origin::Original;
    is_original && !processes.is_empty() && *span == TimeSelection::All && known.is_none()
}

/// No slice gets its name until all are whole.
fn slice_each(file: &Path, input: &Reader, selection: &Selection, folder: &OutputArgs) -> Result {
    // The sandbox has tried to make it, so this finds out why it could not.
    if !folder.path.is_dir() {
        DirBuilder::new().mode(0o700).create(&folder.path).about(&folder.path)?;
    }
    let (drafts, finished, names, refusal) = Default::default();
    let mut slices = Slices { input: file, folder, drafts, finished, names, refusal };
    let sliced =
        relog_slicers::internal::slice_each(input, selection, &mut slices, &mut Bars::default());
    if let Err(error) = sliced {
        return Err(slices.refusal.take().unwrap_or_else(|| explain(error, file, &folder.path)));
    }
    let paths = slices.finished.into_iter().map(Finished::commit).collect::<Result<Vec<_>>>()?;
    paths.iter().for_each(|path| println!("{}", path.display()));
    Ok(())
}

struct Slices<'a> {
    input: &'a Path,
    folder: &'a OutputArgs,
    drafts: HashMap<ProcessId, Draft>,
    finished: Vec<Finished>,
    names: HashSet<String>,
    /// Why a file could not be provided.
    refusal: Option<Error>,
}

impl Slices<'_> {
    fn output(&self, name: &str) -> OutputArgs {
        OutputArgs { path: self.folder.path.join(name), force: self.folder.force }
    }

    fn refuse(&mut self, error: Error) -> io::Error {
        self.refusal = Some(error);
        io::ErrorKind::Other.into()
    }
}

impl Outputs for Slices<'_> {
    fn create(&mut self, process: &Process) -> io::Result<File> {
        let opened = self.output(".unnamed").create(&[]).and_then(|new| Ok((new.file()?, new)));
        let (file, draft) = opened.map_err(|error| self.refuse(error))?;
        self.drafts.insert(process.id, draft);
        Ok(file)
    }

    fn finish(&mut self, process: &Process) -> io::Result<()> {
        let Some(draft) = self.drafts.remove(&process.id) else { return Ok(()) };
        let mut name = format!("{}-{}.rec", file_name(&process.name.0), process.id.pid);
        let is_new = self.names.insert(name.clone());
        if !is_new {
            name.insert_str(name.len() - ".rec".len(), &format!("@{}", Seconds(process.start)));
        }
        let output = self.output(&name);
        let finished = output.check(&[self.input]).and_then(|()| draft.close_as(output));
        let finished = finished.map_err(|error| self.refuse(error))?;
        self.finished.push(finished);
        Ok(())
    }
}

/// A guest chooses its processes' names, so only plain characters are kept.
fn file_name(name: &[u8]) -> String {
    let plain = |(index, &byte): (usize, &u8)| match byte {
        b'.' | b'-' | b'+' if index > 0 => char::from(byte),
        _ if byte.is_ascii_alphanumeric() => char::from(byte),
        _ => '_',
    };
    let name: String = name.iter().take(64).enumerate().map(plain).collect();
    if name.is_empty() { "_".into() } else { name }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_process_name_cannot_leave_the_folder_or_hide() {
        assert_eq!(super::file_name(b"../a.b-c\n"), "_._a.b-c_");
    }
}
