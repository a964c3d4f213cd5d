//! Stages in random order with random cuts, compared with the original at the end of each interval.
//!
//! `RELOG_SEED` and `RELOG_ROUNDS` choose other and more chains.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use fastrand::Rng;
use relog_cpu::{Access, Frame, Observer, Ram, Registers, Trap, Verdict};
use relog_introspect::{Change, Selector, Tid};
use relog_recording::Level;
use relog_replay::{Moment, time::moments};
use relog_slicers::internal::{
    Error, Filter, Granularity, Options, Relogger, Selection, TimeSelection,
};

use super::*;

const MILLISECOND: u64 = 1_000_000;
const CHAINS: [&[Step]; 4] = [
    &[Step::Times, Step::Times, Step::Process],
    &[Step::Times, Step::Prune, Step::Process, Step::Times],
    &[Step::Process, Step::Times, Step::Prune],
    &[Step::Times, Step::Process, Step::Prune, Step::Process],
];

#[derive(Clone, Copy, Debug)]
enum Step {
    Times,
    Process,
    Prune,
}

/// Where a cut can land.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Spot {
    SystemCall,
    SignalHandler,
    Sleep,
    DiskRequest,
    NetworkRequest,
}

/// The times at which a cut lands on each kind of spot.
fn spots() -> BTreeMap<Spot, Vec<u64>> {
    let mut spots = BTreeMap::<_, Vec<_>>::new();
    let lifetime = |name| process(name).start..process(name).end.unwrap();
    let mut replay = Replay::open(&open(&RECORDING.path), process("mkswap").start).unwrap();
    let (mut in_call, mut signalled, mut before) = (false, false, replay.time());
    loop {
        let stop = replay.run(u64::MAX, &mut Unobserved).unwrap();
        let (now, arrived) = (replay.time(), !replay.injected().is_empty());
        let spot = match stop {
            Stop::End => return spots,
            Stop::Returned if signalled => Some(Spot::SignalHandler),
            Stop::Entering(Trap::Interrupt(_)) if now - before > MILLISECOND => {
                replay.running().is_none().then_some(Spot::Sleep)
            }
            Stop::Entering(_) if in_call && replay.running().is_none() => Some(Spot::SystemCall),
            // The cut comes before the answer, while the request is in flight.
            Stop::Input if arrived && lifetime("dd").contains(&now) => Some(Spot::DiskRequest),
            Stop::Input if arrived && lifetime("echo_server").contains(&now) => {
                Some(Spot::NetworkRequest)
            }
            _ => None,
        };
        if let Some(spot) = spot.filter(|_| now > process("uring").start) {
            spots.entry(spot).or_default().push(now);
        }
        match stop {
            Stop::Entering(trap) => in_call |= trap == Trap::Syscall,
            Stop::Returned => (in_call, signalled) = (false, false),
            Stop::Process(event) => signalled |= matches!(event.change, Change::Signal(_)),
            _ => {}
        }
        before = now;
    }
}

/// A few ranges around `time`, one of which ends there and one of which may start there.
fn ranges_around(random: &mut Rng, time: u64, kept: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut length = || random.u64(1000..15 * MILLISECOND);
    let (before, gap, after) = (length(), length(), length());
    let ranges = match random.bool() {
        true => [time - before..time, time + gap..time + gap + after],
        false => [time - gap - before..time - gap, time..time + after],
    };
    let clip = |range: Range<u64>| {
        kept.iter().map(move |kept| range.start.max(kept.start)..range.end.min(kept.end))
    };
    ranges.into_iter().flat_map(clip).filter(|range| !range.is_empty()).collect()
}

/// Runs a stage, which verifies its output. Returns `None` if there was nothing to keep.
fn run_step(random: &mut Rng, input: &Reader, step: Step, spot: Option<u64>) -> Option<PathBuf> {
    let kept = &input.summary().intervals;
    let interval = random.choice(kept).unwrap();
    let time = spot.unwrap_or_else(|| random.u64(interval.start..=interval.end));
    let mut selection = Selection { whole_pages: random.u8(..4) == 0, ..Selection::default() };
    if spot.is_some() || matches!(step, Step::Times) {
        selection.span =
            TimeSelection::Ranges(ranges_around(random, time, kept).iter().map(moments).collect());
    }
    if let Step::Process = step {
        let mut replay = Replay::at(input, Moment::Time(time)).unwrap();
        while replay.running().is_none() {
            if replay.run(u64::MAX, &mut Unobserved).unwrap() == Stop::End {
                break;
            }
        }
        let process = replay.processes().get(replay.processes().running()?.process)?;
        selection.processes = vec![Selector::PidAt(process.id.pid, process.start)];
    }
    let path = scratch("chain").join("out.rec");
    let file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
    println!("  {step:?}: {selection} -o {}", path.display());
    let result = match step {
        Step::Prune => relog_slicers::internal::prune(input, &file, &mut ()),
        _ if selection.span == TimeSelection::Ranges(Vec::new()) => return None,
        _ => relog_slicers::internal::slice(input, &selection, &file, &mut ()),
    };
    match result {
        Err(Error::NeverRan { .. }) => None,
        result => result.map(|()| Some(path)).unwrap_or_else(|error| panic!("{error}")),
    }
}

/// The registers that an output has at the end of an interval: the processor's, or a thread's.
struct Ending {
    file: PathBuf,
    time: u64,
    thread: Option<Tid>,
    registers: Registers,
}

fn endings(file: &Path) -> Vec<Ending> {
    let mut replay = Replay::open(&open(file), 0).unwrap();
    let (mut endings, mut ran) = (Vec::new(), BTreeSet::new());
    loop {
        let stop = replay.run(u64::MAX, &mut Unobserved).unwrap();
        ran.extend(replay.running().map(|running| running.thread));
        if let Stop::Gap(_) | Stop::End = stop {
            let time = replay.time();
            let mut add = |thread, registers: &Registers| {
                let (file, registers) = (file.into(), registers.clone());
                endings.push(Ending { file, time, thread, registers });
            };
            if replay.level() == Level::Machine {
                add(None, replay.cpu().registers());
            }
            for thread in std::mem::take(&mut ran) {
                replay.registers(thread).into_iter().for_each(|found| add(Some(thread), found));
            }
        }
        if stop == Stop::End {
            return endings;
        }
    }
}

#[test]
fn chained_stages_end_each_interval_as_the_original_does() {
    let (seed, rounds) = (setting("RELOG_SEED", 1), setting("RELOG_ROUNDS", 8) as usize);
    let (mut random, spots, mut expected) = (Rng::with_seed(seed), spots(), Vec::new());
    assert_eq!(spots.len(), 5, "the recording has only {:?}", spots.keys());
    for (round, (spot, times)) in spots.iter().cycle().take(rounds).enumerate() {
        println!("round {round} of seed {seed} cuts in a {spot:?}");
        let (mut file, mut time) = (RECORDING.path.clone(), random.choice(times).copied());
        for &step in CHAINS[round % CHAINS.len()] {
            let Some(output) = run_step(&mut random, &open(&file), step, time.take()) else {
                break;
            };
            expected.extend(endings(&output));
            file = output;
        }
    }

    expected.sort_by_key(|ending| ending.time);
    let mut original = Replay::open(&open(&RECORDING.path), process("mkswap").start).unwrap();
    let mut compared = 0;
    for Ending { file, time, thread, registers } in expected {
        original.stop_at_time(Some(time));
        while !matches!(original.run(u64::MAX, &mut Unobserved).unwrap(), Stop::Time | Stop::End) {}
        let found = thread.map_or(Some(original.cpu().registers()), |tid| original.registers(tid));
        // A thread that ended is forgotten once another runs, which a process slice does not see.
        let Some(found) = found else { continue };
        let differences = registers.differences(found);
        assert!(differences.is_empty(), "{file:?} at {time}, {thread:?}: {differences:?}");
        compared += 1;
    }
    assert!(compared >= 2 * rounds, "only {compared} comparisons");
}

/// Stores only the bytes that are read.
struct Sparing;

impl Observer for Sparing {
    fn access(&mut self, _: &Ram, _: &Access) -> Verdict {
        Verdict::Cache
    }
}

impl Filter for Sparing {
    fn granularity(&self, _: Frame, _: bool) -> Granularity {
        Granularity::Bytes
    }
}

#[test]
fn thousands_of_gaps_at_exact_counts_replay_and_can_be_sliced() {
    let mut random = Rng::with_seed(setting("RELOG_SEED", 1));
    let (start, end) = (process("remap").start, process("mapped_file").end.unwrap());
    let times = format!("--time={}..{}", Seconds(start), Seconds(end));
    let machine = stage(&AFTER_BOOT, &["slice", &times]);
    for input in [stage(&machine, &["slice", "--process", "copies"]), machine] {
        let filters: [&mut dyn Filter; 2] = [&mut Unobserved, &mut Sparing];
        for filter in filters {
            let path = scratch("gaps").join("out.rec");
            let mut replay = Replay::open(&open(&input), 0).unwrap();
            let options = Options::like(&replay, "gaps");
            let mut relogger =
                Relogger::new(&replay, File::create(&path).unwrap(), options).unwrap();
            relogger.keep();
            loop {
                let limit = replay.count() + (1 << random.u32(..15));
                match (relogger.run(&mut replay, limit, filter).unwrap(), random.u8(..200)) {
                    (Stop::End, _) => break,
                    (_, 0) => relogger.cut(&mut replay, filter).unwrap(),
                    (_, 1..80) => relogger.skip(&mut replay, filter).unwrap(),
                    _ => relogger.keep(),
                }
            }
            let totals = relogger.finish(&mut replay, filter).unwrap();
            assert!(totals.gaps > 300 && totals.kept + totals.cut == replay.count(), "{totals:?}");
            let instructions = relog_replay::verify(&open(&path), &mut |_| {}).unwrap();
            assert_eq!(instructions, totals.kept + totals.gaps);
            stage(&stage(&path, &["prune"]), &["slice", "--process", "copies"]);
        }
    }
}

#[test]
fn an_interval_that_ends_just_after_a_change_of_page_tables_replays() {
    let (input, start) = (open(&AFTER_BOOT), process("remap").start);
    let mut scout = Replay::open(&input, start).unwrap();
    let mut first = None;
    let after_change = loop {
        assert!(!matches!(scout.run(scout.count() + 4, &mut Unobserved).unwrap(), Stop::End));
        let tables = scout.cpu().system().page_tables();
        if scout.time() > start && *first.get_or_insert(tables) != tables {
            break scout.count() + 1;
        }
    };

    let (path, mut replay) =
        (scratch("tables").join("out.rec"), Replay::open(&input, start).unwrap());
    let options = Options::like(&replay, "tables");
    let mut relogger = Relogger::new(&replay, File::create(&path).unwrap(), options).unwrap();
    for end in [after_change - 20, after_change] {
        while replay.count() < end {
            relogger.run(&mut replay, end, &mut Unobserved).unwrap();
        }
        relogger.keep();
    }
    relogger.finish(&mut replay, &mut Unobserved).unwrap();
    assert_eq!(relog_replay::verify(&open(&path), &mut |_| {}).unwrap(), 20);
}
