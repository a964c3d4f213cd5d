//! The relogger's promises, under random keeps, skips and cuts at random stops and counts.
//!
//! `RELOG_SEED` and `RELOG_ROUNDS` choose other and more cases.

use fastrand::Rng;
use relog_cpu::{Access, Frame, Observer, Ram, Registers, Verdict};
use relog_replay::Moment;
use relog_slicers::internal::{Filter, Granularity, Options, Relogger, Scope};

use super::*;

/// What slices/canaries.c writes beside its counters. No instruction reads it, so only the storing
/// of what a gap wrote can bring it into a file.
const CANARY: &str = "bdfhjlnprtvxzbdfhjlnprtv";

/// Like `relog slice`, stores only the bytes that are read of a page that a gap wrote.
struct OnlyWhatIsRead;

impl Observer for OnlyWhatIsRead {
    fn access(&mut self, _: &Ram, _: &Access) -> Verdict {
        Verdict::Cache
    }
}

impl Filter for OnlyWhatIsRead {
    fn granularity(&self, _: Frame, written_in_gap: bool) -> Granularity {
        if written_in_gap { Granularity::Bytes } else { Granularity::Page }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Decision {
    Keep,
    Skip,
    Cut,
}

/// What the output should be, worked out from the decisions alone.
#[derive(Default)]
struct Expected {
    kept: u64,
    gaps: u64,
    /// The input's registers after some kept instructions, by the count that those have in the output.
    registers: Vec<(u64, Registers)>,
}

/// How many of the instructions that run next the output repeats, if they are to be kept.
fn most_kept(replay: &Replay, scope: &Scope) -> u64 {
    let is_chosen = |process| match scope {
        Scope::Processes(processes) => processes.contains(&process),
        _ => true,
    };
    match replay.running() {
        _ if *scope == Scope::Machine => u64::MAX,
        // Of the kernel, a process slice has only the entry.
        Some(on) if is_chosen(on.process) && replay.entering().is_some() => 1,
        Some(on) if is_chosen(on.process) => u64::MAX,
        _ => 0,
    }
}

/// Relogs the life of `canaries` with random gaps, checks the output, and returns it.
fn relog_at_random(input: &Path, scope: &Scope, seed: u64, filter: &mut dyn Filter) -> PathBuf {
    let (mut random, canaries) = (Rng::with_seed(seed), process("canaries"));
    let mut replay = Replay::at(&open(input), Moment::Time(canaries.start)).unwrap();
    replay.stop_at_time(canaries.end);
    let (first, path) = (replay.count(), scratch("random").join("out.rec"));
    let mut options = Options::like(&replay, "random");
    options.scope = scope.clone();
    let mut relogger = Relogger::new(&replay, File::create(&path).unwrap(), options).unwrap();

    let (mut expected, mut state) = (Expected::default(), Decision::Keep);
    relogger.keep();
    loop {
        let (start, most) = (replay.count(), most_kept(&replay, scope));
        let longest = 1 << random.u32(..12);
        let stop = relogger.run(&mut replay, start + random.u64(..=longest), filter).unwrap();
        let ran = replay.count() - start;
        if state == Decision::Keep {
            expected.kept += ran.min(most);
            if stop == Stop::Limit && ran > 0 && most == u64::MAX {
                let registers = replay.cpu().registers().clone();
                expected.registers.push((expected.kept + expected.gaps, registers));
            }
        }
        if matches!(stop, Stop::Time | Stop::End) {
            break;
        }

        let decision = match random.u8(..20) {
            0 => Decision::Cut,
            1..7 => Decision::Skip,
            _ => Decision::Keep,
        };
        match decision {
            Decision::Keep => relogger.keep(),
            Decision::Skip => relogger.skip(&mut replay, filter).unwrap(),
            Decision::Cut => relogger.cut(&mut replay, filter).unwrap(),
        }
        // A skip is a gap from its start, and a cut once something follows it.
        if let (Decision::Keep, Decision::Skip) | (Decision::Cut, Decision::Keep) =
            (state, decision)
        {
            expected.gaps += 1;
        }
        if (state, decision) != (Decision::Cut, Decision::Skip) {
            state = decision;
        }
    }

    let totals = relogger.finish(&mut replay, filter).unwrap();
    assert_eq!((totals.kept, totals.gaps), (expected.kept, expected.gaps));
    assert_eq!(totals.kept + totals.cut, replay.count() - first);
    check_replay(&path, &expected);
    path
}

fn check_replay(output: &Path, expected: &Expected) {
    let instructions = relog_replay::verify(&open(output), &mut |_| {}).unwrap();
    assert_eq!(instructions, expected.kept + expected.gaps);
    assert!(expected.gaps > 50 && expected.registers.len() > 100, "the case is too small");
    let mut replay = Replay::open(&open(output), 0).unwrap();
    for (count, registers) in &expected.registers {
        while !matches!(replay.run(*count, &mut Unobserved).unwrap(), Stop::Limit | Stop::End) {}
        assert_eq!(replay.count(), *count);
        let differences = registers.differences(replay.cpu().registers());
        assert!(differences.is_empty(), "after {count} instructions: {differences:?}");
    }
}

fn check_random_gaps(inputs: &[&Path], scope: &Scope) {
    let first = setting("RELOG_SEED", 1);
    for input in inputs {
        for seed in first..first + setting("RELOG_ROUNDS", 2) {
            println!("seed {seed} on {}", input.display());
            assert!(!stores(&relog_at_random(input, scope, seed, &mut OnlyWhatIsRead), CANARY));
        }
        // The search would find it: whole pages bring it along.
        assert!(stores(&relog_at_random(input, scope, first, &mut Unobserved), CANARY));
    }
}

static MACHINE: LazyLock<PathBuf> = LazyLock::new(|| {
    let (start, end) = (process("canaries").start, process("canaries").end.unwrap());
    RECORDING.stage(&["slice", &format!("--time={}..{}", Seconds(start), Seconds(end))])
});

#[test]
fn a_machine_with_random_gaps_is_exact_and_holds_nothing_unread_of_them() {
    check_random_gaps(&[&RECORDING.path, &MACHINE], &Scope::Machine);
}

#[test]
fn a_process_with_random_gaps_is_exact_and_holds_nothing_unread_of_them() {
    let alone = Scope::Processes([process("canaries").id].into());
    check_random_gaps(&[&RECORDING.path, &MACHINE], &alone);
    let slice = stage(&MACHINE, &["slice", "--process", "canaries"]);
    check_random_gaps(&[&slice], &Scope::AllProcesses);
}
