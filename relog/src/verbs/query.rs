//! `relog query`.

use std::{fmt::Write, path::PathBuf};

use relog_analysis::{Action, Answer, Index, Target};
use relog_introspect::symbols::{Files, Location, Warning};
use relog_replay::Moment;
use serde_json::{Value, json};

use crate::{
    error::{About, Result},
    sandbox::{self, Confined, Needs},
    text::{Results, escape, seconds},
    units,
};

/// Longer values are cut in text, though not in JSON.
const SHOWN_BYTES: usize = 64;

/// Ask an index who wrote some memory, or who called a function
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  relog query crash.db last-write session+8:4\n  \
                        relog query crash.db writes 0x7ffc1000:8 --before 1.5s\n  \
                        relog query crash.db calls parse_header --json")]
pub struct Args {
    /// The file that `relog index` wrote
    #[arg(value_name = "DB")]
    file: PathBuf,
    /// What to ask
    question: Question,
    /// A symbol or a hexadecimal address, with an optional +OFFSET and :LENGTH
    target: Target,
    /// Only what happened before this time, or before a position such as @81234
    #[arg(long, value_name = "TIME", value_parser = units::moment)]
    before: Option<Moment>,
    /// A folder with the guest's programs and libraries, if this host has other builds
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
    /// Print an array of objects
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Question {
    /// The last write to any of the target's bytes
    LastWrite,
    /// All writes to them
    Writes,
    /// All calls of the function
    Calls,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).reads_programs().temporary_files()
    }
}

pub fn run(args: Args) -> Result {
    let files = Files::new(args.sysroot.clone());
    sandbox::enter(args.needs())?;
    let mut index = Index::open(&args.file, files).about(&args.file)?;
    let (mut results, mut all_located) = (Results::new(args.json), true);
    let asked = ask(&mut index, &args, &mut |answer| {
        all_located &= answer.location.line.is_some();
        results.print(|| to_text(&answer), || to_json(&answer));
    });
    // Most slices begin as a shell that is about to exec, and nobody misses its symbols.
    let lacking = asked.is_err() || !all_located;
    for warning in index.take_warnings() {
        if lacking || !matches!(warning, Warning::Missing { .. }) {
            tracing::warn!("{warning}");
        }
    }
    asked?;
    results.finish()
}

fn ask(index: &mut Index, args: &Args, report: &mut dyn FnMut(Answer)) -> Result {
    let (Args { file, target, .. }, before) = (args, args.before.unwrap_or(Moment::END));
    match args.question {
        Question::Writes => index.writes(target, before, report).about(file),
        Question::Calls => index.calls(target, before, report).about(file),
        Question::LastWrite => match index.last_write(target, before).about(file)? {
            None if !args.json => Err("nothing in the slice wrote there").about(file),
            answer => {
                answer.into_iter().for_each(report);
                Ok(())
            }
        },
    }
}

/// Bytes that fit a register as a little-endian number, and others as a string.
fn value(bytes: &[u8]) -> String {
    match bytes.len() {
        1 | 2 | 4 | 8 => {
            format!("{:#x}", bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
        }
        ..=SHOWN_BYTES => format!("\"{}\"", bytes.escape_ascii()),
        _ => format!("\"{}\"...", bytes[..SHOWN_BYTES].escape_ascii()),
    }
}

fn to_text(answer: &Answer) -> String {
    let Answer { position, thread, pc, location: Location { function, file, line }, .. } = answer;
    let mut text = format!("{position}  {:.6}  thread {thread}  ", seconds(answer.time));
    text += &match &answer.action {
        Action::Write { address, value: bytes, outside } => {
            let who = if *outside { "kernel wrote" } else { "wrote" };
            format!("{who} {address:#x}:{} = {}", bytes.len(), value(bytes))
        }
        Action::Call { arguments: [first, second, third, ..] } => {
            format!("called({first:#x}, {second:#x}, {third:#x})")
        }
    };
    _ = match (function, &answer.code) {
        (Some(function), _) => write!(text, "  in {}", escape(function)),
        (None, Some((path, offset))) => write!(text, "  in {path}+{offset:#x}"),
        (None, None) => write!(text, "  in {pc:#x}"),
    };
    if let (Some(file), Some(line)) = (file, line) {
        _ = write!(text, " at {}:{line}", escape(file));
    }
    if let Some(via) = &answer.via {
        _ = write!(text, " via {}", escape(via));
    }
    text
}

fn to_json(answer: &Answer) -> Value {
    let hex = |number: &u64| format!("{number:#x}");
    let mut object = json!({
        "position": answer.position.to_string(),
        "time": seconds(answer.time),
        "pid": answer.pid,
        "tid": answer.thread.0,
        "pc": hex(&answer.pc),
        "function": answer.location.function,
        "file": answer.location.file,
        "line": answer.location.line,
        "via": answer.via,
        "module": answer.code.as_ref().map(|(path, _)| path.lossy()),
        "offset": answer.code.as_ref().map(|(_, offset)| hex(offset)),
    });
    match &answer.action {
        Action::Write { address, value: bytes, outside } => {
            object["address"] = hex(address).into();
            object["value"] = value(bytes).into();
            object["bytes"] = data_encoding::HEXLOWER.encode(bytes).into();
            object["kernel"] = (*outside).into();
        }
        Action::Call { arguments } => object["arguments"] = arguments.iter().map(hex).collect(),
    }
    object
}
