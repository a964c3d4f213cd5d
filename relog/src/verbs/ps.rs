//! `relog ps`.

use std::{collections::HashMap, path::PathBuf};

use relog_analysis::overview::Life;
use relog_introspect::{ExitStatus, ProcessId, Selector, Text, signal_name};
use serde_json::{Value, json};

use crate::{
    clock::Clock,
    error::{About, Result},
    input,
    jobs::JobsArgs,
    processes,
    sandbox::{Confined, Needs},
    text::{print_json, seconds},
};

/// Deeper generations are not indented further.
const MAX_DEPTH: usize = 24;
/// Longer command lines are cut in the table, though not in JSON.
const MAX_COMMAND: usize = 200;

/// List the processes of a recording as a tree, with their times and exit statuses
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  relog ps vm.rec\n  relog ps vm.rec --json")]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// Start each row with the positions of the start and the end
    #[arg(long)]
    positions: bool,
    /// Print the start and the end as clock times, in UTC
    #[arg(long)]
    clock: bool,
    /// Print an array of objects
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    jobs: JobsArgs,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).keeps_answers()
    }
}

pub fn run(args: Args) -> Result {
    let jobs = args.jobs.start_and_confine(&args.file, args.needs())?;
    let recording = input::open(&args.file)?;
    let clock = args.clock.then(|| Clock::of(&recording)).transpose().usage_about(&args.file)?;
    let (overview, course) = processes::scan(&args.file, &recording, &jobs)?;
    let mut processes: Vec<&Life> = overview.processes.iter().collect();
    processes.sort_by_key(|process| (process.id.birth, process.id.pid));
    if args.json {
        let objects = processes.into_iter().map(|process| to_json(process, clock.as_ref()));
        print_json(&objects.collect())?;
        return course.result();
    }
    let tree = tree(&processes);
    let mut lines = table_lines(&tree, clock.as_ref());
    if args.positions {
        prefix_positions(&mut lines, &tree);
    }
    println!("{}", lines.join("\n"));
    course.result()
}

fn to_json(process: &Life, clock: Option<&Clock>) -> Value {
    let signal = match process.status {
        Some(ExitStatus::Killed(signal)) => Some(signal_name(signal.into())),
        _ => None,
    };
    let mut object = json!({
        "pid": process.id.pid,
        "ppid": process.parent.map_or(0, |parent| parent.pid),
        "name": process.name.lossy(),
        "argv": process.program.arguments().iter().map(Text::lossy).collect::<Vec<_>>(),
        "title": process.title().as_ref().map(Text::lossy),
        "path": process.program.path.lossy(),
        "start": seconds(process.start),
        "end": process.end.map(|end| seconds(end.time)),
        "position": process.position.to_string(),
        "end_position": process.end.map(|end| end.position.to_string()),
        "cpu": seconds(process.cpu_time),
        "status": process.status.map(ExitStatus::shell_code),
        "signal": signal,
    });
    if let Some(clock) = clock {
        object["clock"] = clock.dated(process.start).into();
        object["end_clock"] = process.end.map(|end| clock.dated(end.time)).into();
    }
    object
}

/// Puts each process under its parent, and draws the branches that lead to it.
fn tree<'a>(oldest_first: &[&'a Life]) -> Vec<(String, &'a Life)> {
    // A parent counts only if it is older, so even a forged table is a tree.
    let mut children: HashMap<Option<ProcessId>, Vec<&Life>> = HashMap::new();
    for &process in oldest_first {
        let parent = process.parent.filter(|&parent| children.contains_key(&Some(parent)));
        children.entry(parent).or_default().push(process);
        children.insert(Some(process.id), Vec::new());
    }

    let roots = children.remove(&None).unwrap_or_default();
    let mut stack: Vec<_> = roots.into_iter().rev().map(|root| (root, String::new(), "")).collect();
    let mut rows = Vec::new();
    while let Some((process, mut indent, branch)) = stack.pop() {
        rows.push((format!("{indent}{branch}"), process));
        if !branch.is_empty() && indent.chars().count() < 3 * MAX_DEPTH {
            indent += if branch == "├─ " { "│  " } else { "   " };
        }
        let branches = std::iter::once("└─ ").chain(std::iter::repeat("├─ "));
        let youngest_first = children[&Some(process.id)].iter().rev().zip(branches);
        stack.extend(youngest_first.map(|(&child, branch)| (child, indent.clone(), branch)));
    }
    rows
}

/// The heading, and a line for each process.
fn table_lines(tree: &[(String, &Life)], clock: Option<&Clock>) -> Vec<String> {
    let length = |time: u64| format!("{:.3}", seconds(time));
    let time = |time| clock.map_or_else(|| length(time), |clock| clock.time_of_day(time, 3));
    let unknown = || "-".to_owned();
    let mut uses: HashMap<u32, usize> = HashMap::new();
    tree.iter().for_each(|(_, process)| *uses.entry(process.id.pid).or_default() += 1);

    let mut rows =
        vec![["PID", "START", "END", "CPU", "STATUS", "NAME", "COMMAND"].map(String::from)];
    rows.extend(tree.iter().map(|(branches, process)| {
        let pid = process.id.pid;
        [
            if uses[&pid] > 1 { Selector::PidAt(pid, process.start) } else { Selector::Pid(pid) }
                .to_string(),
            time(process.start),
            process.end.map_or_else(unknown, |end| time(end.time)),
            length(process.cpu_time),
            process.status.map_or_else(unknown, |status| status.to_string()),
            format!("{branches}{}", process.name),
            command_line(process),
        ]
    }));
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let [a, b, c, d, e, f] = std::array::from_fn(width);
    let line = |[pid, start, end, cpu, status, name, command]: &[String; 7]| {
        format!("{pid:>a$}  {start:>b$}  {end:>c$}  {cpu:>d$}  {status:>e$}  {name:<f$}  {command}")
    };
    rows.iter().map(line).collect()
}

/// Puts two more columns before the table's lines.
fn prefix_positions(lines: &mut [String], tree: &[(String, &Life)]) {
    let mut cells = vec![["FROM", "TO"].map(String::from)];
    cells.extend(tree.iter().map(|(_, process)| {
        [
            process.position.to_string(),
            process.end.map_or("-".into(), |end| end.position.to_string()),
        ]
    }));
    let width = cells.iter().flatten().map(String::len).max().unwrap_or(0);
    for (line, [from, to]) in lines.iter_mut().zip(cells) {
        line.insert_str(0, &format!("{from:>width$}  {to:>width$}  "));
    }
}

fn command_line(process: &Life) -> String {
    let quoted = |argument: &Text| match argument.0.is_empty() || argument.0.contains(&b' ') {
        true => format!("'{argument}'"),
        false => argument.to_string(),
    };
    let mut line = match process.title() {
        Some(title) => title.to_string(),
        None => process.program.argv.iter().map(quoted).collect::<Vec<_>>().join(" "),
    };
    if let Some((cut, _)) = line.char_indices().nth(MAX_COMMAND) {
        line.replace_range(cut.., "...");
    }
    line
}
