//! `relog stack`.

use std::path::PathBuf;

use relog_debugger::{Core, CoreError};
use relog_introspect::{ProcessId, Selector, scripts::Stacks};
use relog_replay::Replay;
use serde_json::json;

use crate::{
    error::{About, Error, Result},
    frames::{self, SysrootArgs},
    input, processes,
    progress::Progress,
    sandbox::{self, Confined, Needs},
    text::Results,
    units,
};

/// Print the stack of each thread of a process, with Python, Perl and native frames
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  relog stack crash.rec\n  relog stack vm.rec --process 412 --at 90s"
)]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// A pid or a name [default: the only process, or the only one that crashed]
    #[arg(long, value_name = "P")]
    process: Option<Selector>,
    /// A time, a clock time such as 16:37:13.4, or a position such as @81234 [default: the process's end]
    #[arg(long, value_name = "TIME", value_parser = units::when)]
    at: Option<units::When>,
    #[command(flatten)]
    sysroot: SysrootArgs,
    /// Print an array of objects
    #[arg(long)]
    json: bool,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).reads_programs()
    }
}

pub fn run(args: Args) -> Result {
    let (file, stacks) = (&args.file, args.sysroot.stacks()?);
    sandbox::enter(args.needs())?;
    let recording = input::open(file)?;
    let mut stacks = stacks.with_root_of(recording.header());
    let at = args.at.map(|when| when.within(&recording)).transpose().usage_about(file)?;
    let progress = Progress::over("replaying", &recording);
    let state = match at {
        Some(moment) => Core::at(&recording, args.process.as_ref(), moment),
        None => Core::at_end(&recording, args.process.as_ref(), &mut |time| progress.set(time)),
    };
    drop(progress);
    let state = match state {
        Err(CoreError::Select(error)) => return Err(processes::select_error(file, error)),
        Err(error @ CoreError::Unchosen(_)) => {
            let file = file.display();
            return Err(Error::usage(format_args!(
                "{file} {error}; they are listed by: relog ps {file}"
            )));
        }
        state => state.about(file)?,
    };
    print(&mut stacks, state.replay(), state.process(), args.json)
}

fn print(stacks: &mut Stacks, replay: &Replay, id: ProcessId, json: bool) -> Result {
    let mut results = Results::new(json);
    for process in replay.processes().get(id).iter() {
        for &thread in &process.threads {
            let (frames, name) =
                (frames::read(stacks, replay, id, thread), process.thread_name(thread));
            results.print(
                || format!("thread {thread} ({name}){}", frames::to_text(&frames)),
                || json!({ "pid": id.pid, "tid": thread.0, "frames": frames::to_json(&frames) }),
            );
        }
    }
    results.finish()
}
