//! What the page is told. `page/data.js` is the other side of these types.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use relog_introspect::{ExitStatus, ProcessId, Selector, Text};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::Page;
use super::entries::{Entries, Entry, Pids};
use super::flames::Flames;
use crate::overview::{Life, ThreadLife};

/// How much of each thing the page holds.
pub(super) struct Limits {
    pub processes: usize,
    /// Of each process.
    pub threads: usize,
    pub command_chars: usize,
    /// Of each kind.
    pub entries: usize,
    pub frames: usize,
    /// How many steps of CPU time become one.
    pub coarseness: u32,
}

impl Limits {
    /// Each halves the last. Processes give way late, and in the end nothing is left.
    pub fn ever_tighter() -> impl Iterator<Item = Self> {
        (0..24u32).map(|halvings| Self {
            processes: 40_000 >> halvings.saturating_sub(3),
            threads: 1000 >> halvings,
            command_chars: 1000 >> halvings.min(4),
            entries: 12_000 >> halvings,
            frames: 30_000 >> halvings,
            coarseness: 1 << halvings,
        })
    }
}

/// Pairs of a step's number and its microseconds, in one flat list.
type Activity = Vec<u64>;

#[derive(Serialize)]
pub(super) struct Data {
    name: String,
    path: String,
    level: String,
    command: String,
    stages: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    started: Option<f64>,
    start: f64,
    end: f64,
    step: f64,
    gaps: Vec<[f64; 2]>,
    cuts: Vec<f64>,
    activity: Activity,
    processes: Vec<Process>,
    lines: Vec<Entry>,
    signals: Vec<Entry>,
    files: Vec<Entry>,
    connections: Vec<Entry>,
    profile: Flames,
    omissions: Vec<String>,
}

#[derive(Serialize)]
struct Process {
    pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    selector: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<usize>,
    name: String,
    command: String,
    start: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    end: Option<f64>,
    cpu: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    crashed: bool,
    activity: Activity,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    threads: Vec<Thread>,
}

#[derive(Serialize)]
struct Thread {
    tid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    start: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    end: Option<f64>,
    activity: Activity,
}

/// To the microsecond, which keeps the digits few.
pub(super) fn seconds(nanoseconds: u64) -> f64 {
    (nanoseconds / 1000) as f64 / 1e6
}

/// Text that is cut to a number of characters.
pub(super) fn shortened(mut text: String, most: usize) -> String {
    if let Some((cut, _)) = text.char_indices().nth(most) {
        text.replace_range(cut.., "…");
    }
    text
}

/// Keeps the last `most` items, and says so if there were more.
pub(super) fn keep_last<T>(
    mut items: Vec<T>,
    most: usize,
    what: &str,
    omissions: &mut Vec<String>,
) -> Vec<T> {
    let excess = items.len().saturating_sub(most);
    if excess > 0 {
        omissions.push(format!("The first {excess} of {} {what} are left out.", items.len()));
    }
    items.split_off(excess)
}

impl Data {
    pub fn new(page: &Page, limits: &Limits) -> Self {
        let Page { path, recording, overview, io, profile, .. } = page;
        let (header, Range { start, end }) = (recording.header(), recording.summary().extent());
        let mut omissions = page.omissions.to_vec();
        let lives = most_notable(&overview.processes, limits.processes, &mut omissions);
        let index = lives.iter().enumerate().map(|(index, life)| (life.id, index)).collect();
        let processes = processes(&overview.processes, &lives, &index, limits, &mut omissions);

        let mut entries =
            Entries { index: &index, most: limits.entries, omissions: &mut omissions };
        let (lines, signals) = (entries.lines(&overview.lines), entries.signals(&lives));
        let pids = Pids::new(&overview.processes);
        let files = entries.files(&io.files, &pids);
        let connections = entries.connections(&io.connections, &pids);
        let (cuts, gaps) = overview.gaps.iter().partition(|gap| gap.is_empty());
        let gaps = keep_last(gaps, limits.entries, "gaps", &mut omissions);
        let cuts = keep_last(cuts, limits.entries, "cuts", &mut omissions);
        let flames = Flames::new(&profile.tree, limits.frames, &mut omissions);

        let text = |bytes: &[u8]| shortened(Text(bytes.to_vec()).to_string(), 1000);
        let command: Vec<_> = header.command.iter().cloned().map(Text).collect();
        let threads = overview.processes.iter().flat_map(|life| &life.threads);
        let warnings = overview.divergences.iter().chain(&profile.warnings).cloned().collect();
        let warnings = keep_last(warnings, limits.entries.min(100), "warnings", &mut omissions);
        omissions.extend(warnings.into_iter().map(|warning| shortened(warning, 1000)));
        Self {
            name: text(path.file_name().unwrap_or_default().as_encoded_bytes()),
            path: path.display().to_string(),
            level: header.level.to_string(),
            command: command_line(&command, 1000),
            stages: header.stages.iter().map(|stage| text(stage.as_bytes())).take(100).collect(),
            started: header.started.map(|started| started as f64 / 1e6),
            start: seconds(start),
            end: seconds(end),
            step: overview.step as f64 * f64::from(limits.coarseness) / 1e9,
            gaps: gaps.iter().map(|gap| [gap.start, gap.end].map(seconds)).collect(),
            cuts: cuts.iter().map(|cut| seconds(cut.start)).collect(),
            activity: activity(threads, limits),
            processes,
            lines,
            signals,
            files,
            connections,
            profile: flames,
            omissions,
        }
    }
}

/// Those that crashed, failed or used the most CPU time, oldest first.
fn most_notable<'a>(all: &'a [Life], most: usize, omissions: &mut Vec<String>) -> Vec<&'a Life> {
    let mut lives: Vec<_> = all.iter().collect();
    if lives.len() > most {
        let has_failed = |life: &Life| life.status.is_some_and(|it| it != ExitStatus::Code(0));
        lives.sort_by_key(|life| Reverse((has_crashed(life), has_failed(life), life.cpu_time)));
        lives.truncate(most);
        omissions.push(format!(
            "{} of {} processes are left out, first those that succeeded with the least CPU time. \
             relog ps lists them all.",
            all.len() - most,
            all.len()
        ));
    }
    lives.sort_by_key(|life| (life.id.birth, life.id.pid));
    lives
}

fn has_crashed(life: &Life) -> bool {
    life.status.is_some_and(ExitStatus::is_crash)
}

fn processes(
    all: &[Life],
    lives: &[&Life],
    index: &FxHashMap<ProcessId, usize>,
    limits: &Limits,
    omissions: &mut Vec<String>,
) -> Vec<Process> {
    let mut uses: FxHashMap<u32, usize> = FxHashMap::default();
    all.iter().for_each(|life| *uses.entry(life.id.pid).or_default() += 1);
    let process = |(own, life): (usize, &&Life)| {
        let (pid, threads) = (life.id.pid, &life.threads);
        let listed = threads.iter().take(if threads.len() > 1 { limits.threads } else { 0 });
        Process {
            pid,
            selector: (uses[&pid] > 1).then(|| Selector::PidAt(pid, life.start).to_string()),
            // A parent counts only if it is older, so even a forged table is a tree.
            parent: life.parent.and_then(|id| index.get(&id).copied()).filter(|&it| it < own),
            name: shortened(life.name.to_string(), 64),
            command: command_line(&life.program.argv, limits.command_chars),
            start: seconds(life.start),
            end: life.end.map(|end| seconds(end.time)),
            cpu: seconds(life.cpu_time),
            status: life.status.map(|status| status.to_string()),
            crashed: has_crashed(life),
            activity: activity(threads, limits),
            threads: listed.map(|thread| Thread::new(thread, limits)).collect(),
        }
    };
    let processes: Vec<_> = lives.iter().enumerate().map(process).collect();

    let cut = processes.iter().filter(|process| process.command.ends_with('…')).count();
    if cut > 0 {
        let most = limits.command_chars;
        omissions.push(format!(
            "{cut} command lines are cut to {most} characters. relog ps --json has them whole."
        ));
    }
    let crowded = lives.iter().filter(|life| life.threads.len() > limits.threads.max(1)).count();
    if crowded > 0 {
        omissions
            .push(format!("{crowded} processes show only their first {} threads.", limits.threads));
    }
    processes
}

impl Thread {
    fn new(thread: &ThreadLife, limits: &Limits) -> Self {
        Self {
            tid: thread.id.0,
            name: thread.name.as_ref().map(|name| shortened(name.to_string(), 64)),
            start: seconds(thread.start),
            end: thread.end.map(seconds),
            activity: activity([thread], limits),
        }
    }
}

fn activity<'a>(threads: impl IntoIterator<Item = &'a ThreadLife>, limits: &Limits) -> Activity {
    let mut steps = BTreeMap::<u32, u64>::new();
    for &(step, time) in threads.into_iter().flat_map(|thread| &thread.activity) {
        let sum = steps.entry(step / limits.coarseness).or_default();
        *sum = sum.saturating_add(time);
    }
    steps.into_iter().flat_map(|(step, time)| [step.into(), time.div_ceil(1000)]).collect()
}

fn command_line(argv: &[Text], most: usize) -> String {
    let quoted = |argument: &Text| {
        let start = Text(argument.0.iter().take(4 * most + 4).copied().collect());
        let needs_quotes = argument.0.is_empty() || argument.0.contains(&b' ');
        if needs_quotes { format!("'{start}'") } else { start.to_string() }
    };
    shortened(argv.iter().take(most).map(quoted).collect::<Vec<_>>().join(" "), most)
}
