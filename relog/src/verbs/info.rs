//! `relog info`.

use std::{
    io::{self, Write},
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use indicatif::HumanBytes;
use relog_introspect::Text;
use relog_recording::{Origin, Reader};
use serde_json::{Value, json};

use crate::{
    costs,
    error::Result,
    input,
    sandbox::{Confined, Needs},
    text::{escape, print_json, seconds},
};

/// Describe a recording: what it covers, how it was made and where its bytes go
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relog info vm.rec\n  relog info vm.rec --json | jq .duration")]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file)
    }
}

pub fn run(args: Args) -> Result {
    let recording = input::open_to_describe(&args.file)?;
    if args.json {
        return print_json(&to_json(&recording));
    }
    let mut output = io::stdout().lock();
    for (name, lines) in rows(&recording) {
        for (number, line) in lines.iter().enumerate() {
            writeln!(output, "{:<13}{line}", if number == 0 { name } else { "" })?;
        }
    }
    Ok(())
}

fn is_original(recording: &Reader) -> bool {
    recording.header().origin == Origin::Original
}

/// The seconds in KVM and in the translator, which only the recorder knows, and only at the end.
fn engine_seconds(recording: &Reader) -> Option<[f64; 2]> {
    let summary = recording.summary();
    let known = (summary.kvm_nanos, summary.translator_nanos) != (0, 0);
    known.then(|| [summary.kvm_nanos, summary.translator_nanos].map(seconds))
}

/// The clock time at guest time zero, as in RFC 3339.
fn started(recording: &Reader) -> Option<String> {
    let time = UNIX_EPOCH + Duration::from_nanos(recording.header().started?);
    Some(humantime::format_rfc3339_millis(time).to_string())
}

/// The words of the guest's command, if the file has them.
fn command(recording: &Reader) -> Option<Vec<Text>> {
    let words = &recording.header().command;
    (!words.is_empty()).then(|| words.iter().cloned().map(Text).collect())
}

/// The times of the checkpoints after the snapshot.
fn checkpoints(recording: &Reader) -> Vec<f64> {
    recording.states().iter().skip(1).map(|state| seconds(state.time)).collect()
}

/// The parts that add up to the file.
fn parts(recording: &Reader) -> [(&'static str, u64); 5] {
    let usage = recording.usage();
    let body = usage.snapshot + usage.later_state + usage.events + usage.data;
    [
        ("snapshot", usage.snapshot),
        (if is_original(recording) { "checkpoints" } else { "stitches" }, usage.later_state),
        ("events", usage.events),
        ("data", usage.data),
        ("other", recording.file_bytes() - body),
    ]
}

fn to_json(recording: &Reader) -> Value {
    let (header, summary, usage) = (recording.header(), recording.summary(), recording.usage());
    let intervals = summary.intervals.iter().map(|kept| [kept.start, kept.end].map(seconds));
    let command = command(recording);
    let mut info = json!({
        "format_version": recording.version() as u32,
        "level": header.level.to_string(),
        "original": is_original(recording),
        "complete": recording.is_complete(),
        "duration": seconds(summary.duration()),
        "intervals": intervals.collect::<Vec<_>>(),
        "stages": header.stages,
        "cpus": header.cpus,
        "started": started(recording),
        "command": command.map(|words| words.iter().map(Text::lossy).collect::<Value>()),
        "host_cpu": header.host_cpu,
        "file_bytes": recording.file_bytes(),
        "checkpoints": checkpoints(recording),
        "snapshot_bytes": usage.snapshot,
        "log_bytes": usage.events + usage.data,
        "bytes": Value::from_iter(parts(recording)),
    });
    if is_original(recording) {
        let engines = engine_seconds(recording);
        info["kvm_seconds"] = json!(engines.map(|[kvm, _]| kvm));
        info["translator_seconds"] = json!(engines.map(|[_, translator]| translator));
        info["kvm_entries"] = json!(summary.kvm_entries);
        info["landmarks"] = json!(summary.landmarks);
        info["time"] = json!(summary.costs.as_ref().map(costs::time_as_json));
        info["kept_out"] = json!(summary.costs.as_ref().map(costs::kept_out_as_json));
    }
    info
}

/// A name and its lines, of which there may be none.
fn rows(recording: &Reader) -> [(&'static str, Vec<String>); 16] {
    let (header, summary, size) = (recording.header(), recording.summary(), recording.file_bytes());
    let origin = if is_original(recording) { "original" } else { "excerpt" };
    let state = if recording.is_complete() {
        "complete"
    } else {
        "incomplete: cut short, and replays up to its last whole chunk"
    };
    let kept = summary.intervals.iter().map(|kept| [kept.start, kept.end].map(seconds));
    let engines = engine_seconds(recording)
        .map(|[kvm, translator]| format!("{kvm:.3} s in KVM, {translator:.3} s in the translator"));
    let command = command(recording)
        .map(|words| words.iter().map(Text::to_string).collect::<Vec<_>>().join(" "));
    let count = checkpoints(recording).len();
    let count = (is_original(recording) || count > 0).then(|| count.to_string());
    let parts =
        parts(recording).into_iter().filter(|&(_, bytes)| bytes > 0).map(|(name, bytes)| {
            let percent = 100.0 * bytes as f64 / size as f64;
            format!("{name:<12}{:>11}{percent:>7.1}%", HumanBytes(bytes).to_string())
        });
    [
        ("format", vec![format!("version {}", recording.version())]),
        ("level", vec![format!("{} ({origin})", header.level)]),
        ("state", vec![state.into()]),
        ("recorded on", vec![escape(&header.host_cpu)]),
        ("started", started(recording).into_iter().collect()),
        ("command", command.into_iter().collect()),
        ("duration", vec![format!("{:.3} s", seconds(summary.duration()))]),
        ("kept", kept.map(|[start, end]| format!("{start:.6}..{end:.6}")).collect()),
        ("engines", engines.into_iter().collect()),
        ("time", summary.costs.iter().flat_map(costs::time_as_lines).collect()),
        ("kept out", summary.costs.iter().flat_map(costs::kept_out_as_lines).collect()),
        ("KVM entries", summary.kvm_entries.iter().map(u64::to_string).collect()),
        ("landmarks", summary.landmarks.iter().map(u64::to_string).collect()),
        ("checkpoints", count.into_iter().collect()),
        ("stages", header.stages.iter().map(escape).collect()),
        ("size", [HumanBytes(size).to_string()].into_iter().chain(parts).collect()),
    ]
}
