//! Uses every supported item of `relog_slicers` as a program written for the first release could.
//!
//! If this file stops compiling or passing, such programs have been broken. Add to it, but do not
//! change what is here.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;

use relog_slicers::{
    Error, Options, Process, ProcessId, ProcessTable, Reader, Relogger, Replay, Result,
    RunningThread, Scope, Selector, Stop, Totals, Unobserved, verify,
};
use relog_tests::scratch;

use super::{PROCESSES, RECORDING, process, replayed};

fn name_of(stop: &Stop) -> &'static str {
    match stop {
        Stop::Limit => "limit",
        Stop::Time => "time",
        Stop::Breakpoint | Stop::Stopped | Stop::Guarded => "unasked",
        Stop::Entering(_) => "entering",
        Stop::Returned => "returned",
        Stop::Supplied(_, _) => "supplied",
        Stop::Input => "input",
        Stop::Output(_) => "output",
        Stop::Process(_) => "process",
        Stop::Gap(_) => "gap",
        Stop::Stitched => "stitched",
        Stop::End => "end",
        _ => "unknown",
    }
}

/// Runs to the end, and returns the kinds of stop on the way.
fn run_out(replay: &mut Replay) -> Result<BTreeSet<&'static str>> {
    let mut seen = BTreeSet::new();
    while !seen.contains("end") {
        seen.insert(name_of(&replay.run(u64::MAX, &mut Unobserved)?));
    }
    Ok(seen)
}

#[test]
fn a_replay_reports_its_stops_and_its_processes() -> Result<()> {
    let start = process("copies").start;
    let recording: Reader = Reader::open(&RECORDING.path)?;
    let mut replay = Replay::open(&recording.clone(), start - 1)?;
    replay.require_processes()?;
    assert!(replay.count() == 0 && replay.time() <= start);
    while replay.run(1000, &mut Unobserved)? != Stop::Limit {}
    assert_eq!(replay.count(), 1000);

    let end: u64 = process("copies").end.unwrap() + 1;
    replay.stop_at_time(Some(end));
    let (mut seen, mut ran) = (BTreeSet::new(), HashSet::<ProcessId>::new());
    while !seen.contains("time") {
        seen.insert(name_of(&replay.run(u64::MAX, &mut Unobserved)?.clone()));
        let running: Option<RunningThread> = replay.running();
        ran.extend(running.map(|on| on.process));
    }
    assert_eq!(replay.time(), end);
    assert!(seen.is_superset(&["entering", "returned", "output", "process"].into()), "{seen:?}");
    assert!(seen.is_disjoint(&["unasked", "unknown", "gap"].into()), "{seen:?}");

    let table: ProcessTable = replay.processes().clone();
    let all: &[Process] = table.processes();
    let by_name: Selector = "copies".parse().unwrap();
    let [parent, child] = all.iter().filter(|one| by_name.fits(one)).collect::<Vec<_>>()[..] else {
        panic!("{all:?}");
    };
    assert_eq!((parent.start, parent.end), (start, Some(end - 1)));
    assert_eq!(child.parent.and_then(|id| table.get(id)), Some(parent));
    assert!(ran.contains(&parent.id) && ran.contains(&child.id));
    let pid: u32 = child.id.pid;
    let by_pid = pid.to_string().parse::<Selector>().unwrap();
    assert!(by_pid.fits(child) && !by_pid.fits(parent) && by_pid.to_string() == pid.to_string());
    for Process { id, start, end: ended, .. } in all.iter().filter(|one| one.start >= start) {
        let same = PROCESSES.processes().iter().find(|one| one.id.pid == id.pid).unwrap();
        assert_eq!((*start, *ended), (same.start, same.end.filter(|&time| time < end)));
    }
    Ok(())
}

#[test]
fn a_stage_keeps_skips_and_cuts() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let input = Reader::open(RECORDING.stage(&["slice", "--process", "copies"]))?;
    let mut survey = Replay::open(&input, 0)?;
    run_out(&mut survey)?;
    let parent = survey.processes().processes()[0].id;

    let mut replay = Replay::open(&input, 0)?;
    let (folder, mut options) = (scratch("api"), Options::like(&replay, "mine"));
    assert_eq!(options.scope, Scope::AllProcesses);
    options.scope = Scope::Machine;
    let refusal = Relogger::new(&replay, File::create(folder.join("none.rec"))?, options.clone());
    assert!(refusal.err().unwrap().to_string().contains("holds no machine"));

    options.scope = Scope::Processes(BTreeSet::from([parent]));
    let path = folder.join("out.rec");
    let mut relogger = Relogger::new(&replay, File::create(&path)?, options)?;
    let filter = &mut Unobserved;
    for (index, limit) in [1000, 2000, 3000, 4000, 5000].into_iter().enumerate() {
        match index {
            1 => relogger.skip(&mut replay, filter)?,
            3 => relogger.cut(&mut replay, filter)?,
            _ => relogger.keep(),
        }
        while relogger.run(&mut replay, limit, filter)? != Stop::Limit {}
    }
    while relogger.run(&mut replay, u64::MAX, filter)? != Stop::End {}
    let totals: Totals = relogger.finish(&mut replay, filter)?;
    let Totals { kept, cut, gaps, .. } = totals;
    assert!(totals != Totals::default() && cut > 2000, "{totals:?}");
    assert_eq!((kept + cut, gaps), (replay.count(), 2));

    let (output, mut latest) = (Reader::open(&path)?, 0);
    assert_eq!(verify(&output, &mut |time| latest = time)?, kept + gaps);
    assert!(latest > process("copies").start);
    assert!(run_out(&mut Replay::open(&output, 0)?)?.is_superset(&["gap", "stitched"].into()));
    let printed = replayed(&path);
    assert!(printed.contains("parent") && !printed.contains("child"), "{printed}");
    Ok(())
}

#[test]
fn an_error_is_a_standard_one_and_the_types_can_cross_threads() {
    fn open(path: &str) -> Result<Reader> {
        Reader::open(path)
    }
    fn is_shareable<T: Send + Sync + Clone>() {}

    let error: Error = open("/").err().unwrap();
    let boxed: Box<dyn std::error::Error + Send + Sync> = error.into();
    assert_eq!(boxed.to_string(), relog_recording::Error::NotAFile.to_string());
    is_shareable::<(Reader, Stop, Options, Scope, Totals, Unobserved)>();
    is_shareable::<(ProcessTable, Process, ProcessId, RunningThread, Selector)>();
}
