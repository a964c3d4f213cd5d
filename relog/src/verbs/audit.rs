//! `relog audit`.

use std::path::PathBuf;

use relog_analysis::is_clean;
use relog_slicers::internal::redact::{self, Finding};
use serde_json::json;

use crate::{
    error::{About, Error, FAILURE, Result},
    input,
    jobs::CountArgs,
    progress::Progress,
    sandbox::{Confined, Needs},
    secrets::{SearchArgs, SecretArgs, describe, searched_forms},
    stage::Bars,
    text,
};

/// Search a recording and its replay for secrets; the status is 1 if any is found
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relog audit clean.rec --string-file secrets.txt --preset pem")]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    secrets: SecretArgs,
    #[command(flatten)]
    search: SearchArgs,
    #[command(flatten)]
    jobs: CountArgs,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).reads_all(self.secrets.files())
    }
}

pub fn run(args: Args) -> Result {
    let secrets = args.secrets.read()?;
    let recording = input::open_whole(&args.file)?;
    let options = args.search.options();
    let jobs = args.jobs.threads();
    let is_clean = jobs.split(&recording) && {
        let bar = Progress::over("auditing", &recording);
        is_clean(&recording, &secrets, &options, jobs.workers(&|length| bar.add(length)))
    };
    let findings = match is_clean {
        true => Vec::new(),
        false => {
            redact::audit(&recording, &secrets, &options, &mut Bars::default()).about(&args.file)?
        }
    };

    if args.json {
        let findings: Vec<_> = findings.iter().map(to_json).collect();
        text::print_json(&json!({ "clean": findings.is_empty(), "findings": findings }))?;
    } else if findings.is_empty() {
        println!("{}: clean, nothing found", args.file.display());
        println!(
            "Checked: the file and its replay, for the secrets {}.\n\
             Not checked: anything else that was made from them, such as a hash or an archive.",
            searched_forms(options.policy.linkage)
        );
    } else {
        findings.iter().for_each(print);
    }
    if findings.is_empty() { Ok(()) } else { Err(Error::silent(FAILURE)) }
}

fn print(finding: &Finding) {
    let Finding { secret, place, length, times, .. } = finding;
    let when = finding.time.map_or(String::new(), |time| {
        format!(" at {:.6} s in {}", text::seconds(time), describe(finding.process.as_ref()))
    });
    let often = if *times == 1 { String::new() } else { format!(", seen {times} times") };
    println!("{}: {length} bytes in {place}{when}{often}", text::escape(secret));
}

fn to_json(finding: &Finding) -> serde_json::Value {
    json!({
        "secret": finding.secret,
        "time": finding.time.map(text::seconds),
        "place": finding.place.to_string(),
        "pid": finding.process.as_ref().map(|process| process.pid),
        "name": finding.process.as_ref().map(|process| process.name.lossy()),
        "bytes": finding.length,
        "times": finding.times,
    })
}
