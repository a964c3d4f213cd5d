//! `relog redact`.

use std::{collections::BTreeMap, path::PathBuf};

use relog_recording::Level;
use relog_slicers::internal::redact::{
    self, Culprit, Limit, Linkage, Presence, RedactError, Report,
};
use serde_json::json;

use super::slice::SelectionArgs;
use crate::{
    error::{Error, Result},
    input,
    output::OutputArgs,
    sandbox::{Confined, Needs},
    secrets::{SearchArgs, SecretArgs, describe, searched_forms},
    stage::{self, Bars},
    text,
};

/// The most intervals that are listed without `--json`.
const LISTED: usize = 20;

/// Cut secrets, and all that is made from them, out of a recording
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    relog redact vm.rec -o clean.rec --string-file secrets.txt --preset shadow,pem\n  \
    relog redact vm.rec -o nginx.rec --string-file secrets.txt --process nginx --last 5s\n\n\
    The output is kept only if it replays and `relog audit` finds nothing in it.")]
pub struct Args {
    /// The recording
    file: PathBuf,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    selection: SelectionArgs,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Write the output even if a secret does not occur
    #[arg(long)]
    allow_missing: bool,
    /// Fail if less than this fraction of the instructions would remain
    #[arg(long, value_name = "FRACTION", value_parser = fraction, default_value_t = redact::Options::default().min_kept)]
    min_kept: f64,
    /// Also cut what uses a length or an address that depends on a secret, which can be most of a program
    #[arg(long)]
    follow_addresses: bool,
    #[command(flatten)]
    secrets: SecretArgs,
    #[command(flatten)]
    search: SearchArgs,
}

fn fraction(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number| (0.0..=1.0).contains(number))
        .ok_or("give a number from 0 to 1")
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file)
            .reads_all(self.secrets.files())
            .writes(&self.output)
            .keeps_answers()
    }
}

pub fn run(args: Args) -> Result {
    let secrets = args.secrets.read()?;
    let recording = input::open_whole(&args.file)?;
    let selection = args.selection.selection(&args.file, &recording)?;
    let inputs = args.secrets.files().iter().chain([&args.file]).map(PathBuf::as_path);
    let draft = args.output.create(&inputs.collect::<Vec<_>>())?;
    let mut options = args.search.options();
    (options.allow_missing, options.min_kept) = (args.allow_missing, args.min_kept);
    options.policy.follow_addresses = args.follow_addresses;

    let output = draft.file()?;
    let result =
        redact::redact(&recording, &output, &selection, &secrets, options, &mut Bars::default());
    let report = result.map_err(|error| match error {
        RedactError::Replay(error) => stage::explain(error, &args.file, &args.output.path),
        _ => Error::failure(format_args!("{}: {error}{}", args.file.display(), advice(&error))),
    })?;
    draft.commit()?;

    for (name, _) in report.secrets.iter().filter(|(_, presence)| *presence != Presence::Whole) {
        eprintln!("relog: not found: {}", text::escape(name));
    }
    if report.kept() < 0.5 {
        eprintln!("relog: the secrets reach most of the recording, so little of it remains");
    }
    for name in &report.in_snapshot {
        eprintln!(
            "relog: {} was already in memory when the recording began; what had been made of it \
             by then cannot be followed, and stays unless it is recognised",
            text::escape(name)
        );
    }
    for name in report.only_plain.iter().filter(|_| options.policy.linkage >= Linkage::Index) {
        eprintln!(
            "relog: {} has too few different letters and digits to be recognised when it is \
             escaped, reversed, in another case or spread out",
            text::escape(name)
        );
    }
    if recording.header().level == Level::Process {
        eprintln!(
            "relog: a slice does not show what passes through the kernel, so short or encoded pieces \
             can be missed; redacting the whole machine with --process is safer"
        );
    }
    if args.json {
        return text::print_json(&to_json(&report));
    }
    print(&args, &report);
    print_assurance(options.policy.linkage);
    Ok(())
}

fn advice(error: &RedactError) -> &'static str {
    match error {
        RedactError::NotFound(_) => {
            "; nothing was written. Check the spelling, or go on without it with --allow-missing"
        }
        RedactError::TooMuch { .. } => {
            "; nothing was written. Name a more specific secret, try --linkage data, or accept it \
             with --min-kept 0"
        }
        RedactError::Limit(Limit::Data | Limit::Passes) => {
            "; nothing was written. Use a more specific pattern, or mark less"
        }
        RedactError::Limit(Limit::Rounds) => {
            "; nothing was written. Name what it was made from too"
        }
        RedactError::Limit(Limit::Match) => {
            "; nothing was written. Name that secret with --string-file instead, or bound the pattern, as in {16,4000}"
        }
        RedactError::Limit(Limit::Streams) => "; nothing was written. Slice a shorter time first",
        RedactError::Leak(_) => "; --every-write may find where it comes from",
        _ => "",
    }
}

/// The instructions cut from each process, most first.
fn by_process(report: &Report) -> Vec<(Option<&Culprit>, u64)> {
    let mut totals = BTreeMap::new();
    for cut in &report.cuts {
        *totals.entry(cut.process.as_ref()).or_default() += cut.instructions;
    }
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by_key(|&(_, instructions)| std::cmp::Reverse(instructions));
    totals
}

fn print(args: &Args, report: &Report) {
    // Rounded down, so that no cut at all is the only way to 100%.
    let percent = (report.kept() * 1e6).floor() / 1e4;
    let (output, all) = (args.output.path.display(), report.instructions);
    println!("{output}: kept {percent:.4}% of {all} instructions");
    if report.cuts.is_empty() {
        return;
    }
    println!("\n{:>12}  cut from", "instructions");
    for (process, instructions) in by_process(report) {
        println!("{instructions:>12}  {}", describe(process));
    }
    println!("\n{:>12}  cut during", "instructions");
    for cut in report.cuts.iter().take(LISTED) {
        let [start, end] = [cut.time.start, cut.time.end].map(text::seconds);
        println!(
            "{:>12}  {start:.6}..{end:.6}  {}",
            cut.instructions,
            describe(cut.process.as_ref())
        );
    }
    if report.cuts.len() > LISTED {
        println!(
            "{:>12}  and {} more intervals, which --json lists",
            "",
            report.cuts.len() - LISTED
        );
    }
}

fn print_assurance(linkage: Linkage) {
    let (followed, unfollowed) = match linkage {
        Linkage::Copy => ("their copies", "what was computed from them"),
        Linkage::Data => ("what was copied or computed from them", "what was looked up by them"),
        Linkage::Index => (
            "what was copied, computed or looked up from them",
            "what a program rebuilt by branching on them",
        ),
        Linkage::Control => (
            "what was copied, computed, looked up or decided by them",
            "what shows from a path that was not taken",
        ),
    };
    println!(
        "\nRemoved: the secrets, and {followed}.\n\
         Checked: the file replays, and neither it nor its replay holds the secrets {}.\n\
         Not checked: {unfollowed}; other forms that came from outside, such as a hash or an \
         archive; their lengths and timing; secrets that you did not name.\n\
         Change the secrets anyway if you can.",
        searched_forms(linkage)
    );
}

fn to_json(report: &Report) -> serde_json::Value {
    let share = |process: Option<&Culprit>, instructions: u64| {
        let (pid, name) = process.map(|process| (process.pid, process.name.lossy())).unzip();
        json!({ "pid": pid, "name": name, "instructions": instructions })
    };
    let intervals = report.cuts.iter().map(|cut| {
        let mut interval = share(cut.process.as_ref(), cut.instructions);
        interval["start"] = text::seconds(cut.time.start).into();
        interval["end"] = text::seconds(cut.time.end).into();
        interval
    });
    let processes = by_process(report).into_iter().map(|(process, count)| share(process, count));
    let secrets = report.secrets.iter();
    let secrets = secrets
        .map(|(name, presence)| json!({ "secret": name, "found": *presence == Presence::Whole }));
    json!({
        "kept": report.kept(),
        "instructions": report.instructions,
        "instructions_cut": report.instructions_cut(),
        "secrets": secrets.collect::<Vec<_>>(),
        "in_snapshot": report.in_snapshot,
        "processes": processes.collect::<Vec<_>>(),
        "intervals": intervals.collect::<Vec<_>>(),
    })
}
