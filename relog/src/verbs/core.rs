//! `relog core`.

use std::{io::BufWriter, path::PathBuf};

use relog_debugger::{Core, CoreError, Files};
use relog_introspect::Selector;
use relog_replay::Moment;

use crate::{
    error::{About, Error, Result},
    input,
    output::OutputArgs,
    processes,
    progress::Progress,
    sandbox::{self, Confined, Needs},
    text::seconds,
    units,
};

/// Write an ELF core file of a process, at its end or at any time
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  relog core crash.rec -o core && gdb ./server core\n  \
                        relog core vm.rec -o core --process 412 --at 90s")]
pub struct Args {
    /// The recording
    file: PathBuf,
    #[command(flatten)]
    output: OutputArgs,
    /// A pid or a name [default: the only process, or the only one that crashed]
    #[arg(long, value_name = "P")]
    process: Option<Selector>,
    /// A time since the start of the original recording, a clock time such as 16:37:13.4, or a position such as @81234 [default: the process's end]
    #[arg(long, value_name = "TIME", value_parser = units::when)]
    at: Option<units::When>,
    /// A folder with the guest's programs and libraries, if this host has other builds
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).reads_programs().writes(&self.output)
    }
}

pub fn run(args: Args) -> Result {
    let (file, files) = (&args.file, Files::new(args.sysroot.clone()));
    sandbox::enter(args.needs())?;
    let recording = input::open(file)?;
    let mut files = files.with_root_of(recording.header());
    let at = args.at.map(|when| when.within(&recording)).transpose().usage_about(file)?;
    let draft = args.output.create(&[file])?;
    let progress = Progress::over("replaying", &recording);
    let core = match at {
        Some(moment) => Core::at(&recording, args.process.as_ref(), moment),
        None => Core::at_end(&recording, args.process.as_ref(), &mut |time| progress.set(time)),
    };
    let core = match core {
        Err(CoreError::Select(error)) => {
            let when = match at {
                Some(Moment::Time(time)) => format!(" at {} s", seconds(time)),
                Some(Moment::Position(position)) => format!(" at {position}"),
                None => String::new(),
            };
            return Err(processes::select_error(file, format_args!("{error}{when}")));
        }
        Err(error @ CoreError::Unchosen(_)) => {
            let file = file.display();
            return Err(Error::usage(format_args!(
                "{file} {error}; they are listed by: relog ps {file}"
            )));
        }
        core => core.about(file)?,
    };
    core.write(&mut files, BufWriter::new(draft.file()?)).about(&args.output.path)?;
    draft.commit()
}
