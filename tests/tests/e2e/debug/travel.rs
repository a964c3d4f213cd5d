//! Moves at random through recordings, and compares with one plain replay of each.

use std::{collections::BTreeMap, path::Path};

use relog_cpu::{Unobserved, VirtAddr, gpr, page_fingerprint};
use relog_debugger::{Plan, Reason, Session, Watchpoint};
use relog_recording::Reader;
use relog_replay::{Replay, Stop};

use super::{PRUNED, STITCHED, TOUR};

/// Small enough that checkpoints have to be given up.
const BUDGET: usize = 12 << 20;

/// The registers, the time and the RAM.
fn state(replay: &Replay) -> (u64, u64, u64, u64) {
    let cpu = replay.cpu();
    let hash = |&frame| page_fingerprint(frame, cpu.ram().page(frame).unwrap());
    let memory = cpu.memory().written().iter().map(hash).fold(0, u64::wrapping_add);
    (cpu.registers().fingerprint(), cpu.registers().rflags, replay.time(), memory)
}

/// The counts at which something happens: traps, signals, stitches, and `rep` and rewritten code.
fn eventful_counts(recording: &Reader) -> Vec<u64> {
    let (mut replay, mut counts) = (Replay::open(recording, 0).unwrap(), Vec::new());
    loop {
        match replay.run(u64::MAX, &mut Unobserved).unwrap() {
            Stop::End => return counts,
            // Stitches and signals are few, and should be visited as often as the rest.
            Stop::Gap(_) => counts.extend([replay.count(); 30]),
            _ => counts.push(replay.count()),
        }
    }
}

/// Makes `moves` random moves, and returns the state at each count that they stopped at.
fn wander(recording: &Reader, seed: u64, moves: usize) -> BTreeMap<u64, (u64, u64, u64, u64)> {
    let (mut random, counts) = (fastrand::Rng::with_seed(seed), eventful_counts(recording));
    let mut session = Session::open(recording, None, BUDGET).unwrap();
    let mut seen = BTreeMap::new();
    for _ in 0..moves {
        let (thread, from) = (session.current_thread(), session.replay().count());
        let step = Plan { step: Some((thread, 0..0)), only: None };
        match random.u8(..16) {
            0..3 => {
                let near = counts[random.usize(..counts.len())] + random.u64(..40);
                session.go_to(near.saturating_sub(20)).unwrap();
            }
            3..7 => drop(session.forward(&step, &mut ()).unwrap()),
            7..11 => drop(session.step_back(thread).unwrap()),
            11 => {
                let registers = session.registers(thread).unwrap();
                let address = VirtAddr(registers.gpr[random.choice([gpr::RSP, gpr::RDI]).unwrap()]);
                let watchpoint =
                    Watchpoint { address, length: 8, reads: random.bool(), writes: true };
                session.watchpoints = Vec::from_iter(random.bool().then_some(watchpoint));
                session.breakpoints = [VirtAddr(registers.rip)].into();
            }
            12..14 => {
                session.forward(&Plan::default(), &mut ()).unwrap();
                assert!(session.replay().count() >= from, "seed {seed}");
            }
            _ => {
                session.continue_back(&mut ()).unwrap();
                assert!(session.replay().count() <= from, "seed {seed}");
            }
        }
        // A stop for an event lies before its count's state, or has adopted a trap's flags.
        let count = session.replay().count();
        session.go_to(count).unwrap();
        let (count, now) = (session.replay().count(), state(session.replay()));
        assert_eq!(*seen.entry(count).or_insert(now), now, "seed {seed}, position {count}");
        let usage = session.usage();
        assert!(usage.bytes <= BUDGET || usage.checkpoints <= 3, "{usage:?}");
    }
    seen
}

fn assert_states_agree(file: &Path, seeds: std::ops::Range<u64>, moves: usize) {
    let recording = Reader::open(file).unwrap();
    for seed in seeds {
        let seen = wander(&recording, seed, moves);
        assert!(seen.len() > moves / 4, "seed {seed} hardly moved");
        let mut plain = Replay::open(&recording, 0).unwrap();
        for (count, found) in seen {
            while !matches!(plain.run(count, &mut Unobserved).unwrap(), Stop::Limit | Stop::End) {}
            assert_eq!(found, state(&plain), "seed {seed}, position {count}");
        }
    }
}

#[test]
fn a_process_has_one_state_at_each_position() {
    assert_states_agree(&TOUR, 0..3, 400);
    assert_states_agree(&STITCHED, 3..6, 400);
}

#[test]
fn a_machine_has_one_state_at_each_position() {
    assert_states_agree(&PRUNED, 0..1, 300);
    assert_states_agree(&crate::format::TINY.path, 1..2, 100);
}

/// Every stop on the way in one direction: its count and its reason.
fn stops(session: &mut Session, forwards: bool) -> Vec<(u64, Reason)> {
    let mut stops = Vec::new();
    loop {
        let halt = match forwards {
            true => session.forward(&Plan::default(), &mut ()),
            false => session.continue_back(&mut ()),
        };
        match halt.unwrap().reason {
            Reason::Begin | Reason::End(_) => return stops,
            Reason::Loaded => {}
            reason => stops.push((session.replay().count(), reason)),
        }
    }
}

#[test]
fn a_run_backwards_makes_the_stops_of_a_run_forwards() {
    let recording = Reader::open(&*TOUR).unwrap();
    let (mut random, counts) = (fastrand::Rng::with_seed(1), eventful_counts(&recording));
    let mut session = Session::open(&recording, None, BUDGET).unwrap();
    for _ in 0..4 {
        session.go_to(counts[random.usize(..counts.len())] + 1).unwrap();
        session.breakpoints.insert(VirtAddr(session.replay().cpu().registers().rip));
    }
    session.go_to(0).unwrap();
    let forwards = stops(&mut session, true);
    let mut backwards = stops(&mut session, false);
    backwards.reverse();
    assert!(forwards.len() >= 14, "{forwards:?}");
    assert_eq!(forwards, backwards);
}

#[test]
fn steps_back_retrace_steps_forwards() {
    let mut session = Session::open(&Reader::open(&*TOUR).unwrap(), None, BUDGET).unwrap();
    while !matches!(session.forward(&Plan::default(), &mut ()).unwrap().reason, Reason::Signal(_)) {
    }
    let thread = session.current_thread();
    session.step_back(thread).unwrap();
    // A whole round: the signal, the `rep`, the rewritten code and the system calls.
    let mut trail = Vec::new();
    for _ in 0..1500 {
        trail.push(session.registers(thread).unwrap().fingerprint());
        let plan = Plan { step: Some((thread, 0..0)), only: None };
        while session.forward(&plan, &mut ()).unwrap().reason != Reason::Stepped {}
    }
    while let Some(registers) = trail.pop() {
        assert_eq!(session.step_back(thread).unwrap().reason, Reason::Stepped);
        assert_eq!(session.registers(thread).unwrap().fingerprint(), registers, "{}", trail.len());
    }
}
