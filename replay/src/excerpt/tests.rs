//! The player on excerpts that are put together record by record, whole and damaged.

use relog_cpu::{Frame, Profile, RegisterSet, Registers, Trap, Unobserved, VirtAddr, gpr};
use relog_introspect::{Change, ProcessEvent, ProcessId, SpaceId, Tid};
use relog_recording::wire::v2;
use relog_recording::{Effort, Header, Kind, Level, Origin, Reader, Summary, Writer, encode};

use super::{Check, Edit, FIRST_DATA_FRAME, MemorySum, Record, RegisterCheck, Start};
use crate::registers::Delta;
use crate::{Error, Replay, Stop, Stream, verify};

const CODE: VirtAddr = VirtAddr(0x40_0000);
/// `mov ecx, 10; again: add rbx, rcx; dec ecx; jnz again; syscall`, and then some text.
const PROGRAM: &[u8] = b"\xb9\x0a\0\0\0\x48\x01\xcb\xff\xc9\x75\xf9\x0f\x05hi";
const SYSCALL_OFFSET: u64 = 12;
const INSTRUCTIONS: u64 = 31;

/// A process that adds up to 55, of which the recording claims that it came to `sum`.
fn payload(sum: u64, instructions: u64) -> Vec<u8> {
    let (process, space, thread) = (ProcessId { pid: 7, birth: 0 }, SpaceId(1), Tid(7));
    let event = |change| Record::Process(ProcessEvent { process, change });
    let (name, program, threads) = ("adder".into(), Box::default(), vec![thread]);
    let (frame, none) = (FIRST_DATA_FRAME, RegisterSet::EMPTY);
    let first = Registers { rip: CODE.0, ..Registers::default() };
    let mut last = Registers { rip: CODE.0 + SYSCALL_OFFSET, ..Registers::default() };
    last.gpr[gpr::RBX] = sum;
    let mut page = [0; 4096];
    page[..PROGRAM.len()].copy_from_slice(PROGRAM);
    let mut memory = MemorySum::default();
    memory.add(frame, relog_cpu::page_fingerprint(frame, &page));
    let check = |registers| Record::Check(Box::new(Check { memory, registers }));
    let records = [
        event(Change::Started { parent: None, name, program, threads, since: None }),
        Record::Edit(Edit::Page { frame, bytes: PROGRAM }),
        Record::Edit(Edit::Map { space, page: CODE, frame: Some(frame) }),
        Record::Stitched { in_thread: false },
        event(Change::Running { thread, space }),
        Record::Resume(Delta::new(&Registers::default(), none, &first, none)),
        Record::Advance { instructions: 1, nanos: 0 },
        check(None),
        Record::Advance { instructions: instructions - 1, nanos: 500 },
        check(Some(RegisterCheck::new(&last, none))),
        Record::Enter { trap: Trap::Syscall, flags: 0, raised: true },
        Record::Edit(Edit::Forget { frame, offset: 15, length: 1 }),
        Record::Output { stream: Stream::Stdout, ranges: vec![(frame.address() + 14, 2)] },
        Record::Gap { nanos: 100 },
        Record::Edit(Edit::Copy { from: frame, to: Frame(frame.0 + 1) }),
        Record::Transfer { from: frame.address() + 2, to: frame.address() + 4100, length: 9 },
        Record::Edit(Edit::Hide(frame)),
        Record::Edit(Edit::Drop(space)),
        Record::Stitched { in_thread: false },
    ];
    let mut payload = Vec::new();
    records.iter().for_each(|record| encode(record, &mut payload).unwrap());
    payload
}

fn excerpt(level: Level, payload: &[u8]) -> Reader {
    let header = Header::new(level, Origin::Excerpt);
    let mut writer = Writer::new(Vec::new(), &header, Effort::Fast).unwrap();
    let ram_size = FIRST_DATA_FRAME.address().0 + (1 << 20);
    let start = Start { profile: Profile::host(), ram_size, time: 1000 };
    writer.append_value(Kind::State, 1000, &start).unwrap();
    writer.append(Kind::Events, 1600, payload).unwrap();
    Reader::from_bytes(writer.finish(&Summary::default()).unwrap()).unwrap()
}

/// Every stop but the limits, with its count, when running `stride` instructions at a time.
fn stops(replay: &mut Replay, stride: u64) -> Vec<(u64, Stop)> {
    let mut stops = Vec::new();
    while stops.last().is_none_or(|(_, stop)| *stop != Stop::End) {
        match replay.run(replay.count() + stride, &mut Unobserved).unwrap() {
            Stop::Limit => {}
            stop => stops.push((replay.count(), stop)),
        }
    }
    stops
}

#[test]
fn stops_do_not_depend_on_limits() {
    let recording = excerpt(Level::Process, &payload(55, INSTRUCTIONS));
    let all = [1, 7, 1000].map(|stride| stops(&mut Replay::plain(&recording).unwrap(), stride));
    assert!(all[0] == all[1] && all[0] == all[2], "{all:#?}");
    assert!(all[0].contains(&(INSTRUCTIONS, Stop::Entering(Trap::Syscall))));
    assert!(all[0].contains(&(INSTRUCTIONS + 1, Stop::Gap(1500..1600))));
    assert!(all[0].iter().any(|(_, stop)| matches!(stop, Stop::Output(out) if out.bytes == b"h*")));
}

#[test]
fn a_divergence_names_its_place_its_register_and_its_process() {
    let message = |sum, instructions| {
        let recording = excerpt(Level::Process, &payload(sum, instructions));
        verify(&recording, &mut |_| {}).unwrap_err().to_string()
    };
    assert_eq!(
        message(56, INSTRUCTIONS),
        "the replay diverged at position 31 (time 0.000001), with rip 0x40000c: there is a \
         difference in rbx; it last matched at position 1 (time 0.000001); \
         the process was 7 (adder)"
    );
    assert!(message(55, INSTRUCTIONS + 5).contains("rip 0x40000c: a system call is not in the"));
}

#[test]
fn damaged_records_fail_or_replay_but_never_panic() {
    let (mut random, mut failures) = (fastrand::Rng::with_seed(3), 0);
    for round in 0..600 {
        let mut payload = payload(55, INSTRUCTIONS);
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..payload.len());
            match random.u8(..4) {
                0 => payload.insert(at, 0xff),
                1 => payload[at] = random.u8(..16),
                _ => payload[at] = random.u8(..),
            }
        }
        let level = if round % 8 == 0 { Level::Machine } else { Level::Process };
        let replayed = Replay::plain(&excerpt(level, &payload)).and_then(|mut replay| {
            while !matches!(replay.run(100_000, &mut Unobserved)?, Stop::End | Stop::Limit) {}
            Ok::<_, Error>(())
        });
        failures += usize::from(replayed.is_err());
    }
    assert!(failures > 400, "only {failures} were noticed");
}

#[test]
fn checkpoints_and_optional_records_are_passed_over() {
    let payload = payload(55, INSTRUCTIONS);
    let plain = excerpt(Level::Process, &payload);
    let mut rest = &payload[..];
    let mut writer = Writer::like(Vec::new(), &plain, Effort::Fast).unwrap();
    writer.append(Kind::State, 1000, &plain.payloads().nth(1).unwrap().unwrap()).unwrap();
    // Each record gets a chunk of its own, an optional record on both sides, and a checkpoint.
    while !rest.is_empty() {
        let record: v2::Record = relog_recording::take(&mut rest).unwrap();
        let optional = (v2::OPTIONAL, v2::Field { tag: 999, value: b"later" });
        writer.append_value(Kind::Events, 1000, &(&optional, record, &optional)).unwrap();
        let snapshot = vec![writer.append(Kind::Data, 1000, &payload).unwrap().0];
        let checkpoint = v2::ExcerptCheckpoint { count: 0, time: 1000, snapshot };
        writer.append_value(Kind::State, 1000, &checkpoint).unwrap();
    }
    let padded = Reader::from_bytes(writer.finish(&Summary::default()).unwrap()).unwrap();
    let [plain, padded] = [plain, padded].map(|file| stops(&mut Replay::plain(&file).unwrap(), 7));
    assert_eq!(plain, padded);
}
