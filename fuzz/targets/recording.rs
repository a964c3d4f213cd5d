//! The committed recordings with changes to their payloads and valid checksums, replayed for a while.

#![no_main]

use libfuzzer_sys::fuzz_target;
use relog_cpu::Unobserved;
use relog_recording::{Effort, Reader, Writer};
use relog_replay::{Replay, Stop};

const RECORDINGS: [&[u8]; 9] = [
    include_bytes!("../../tests/recordings/original.rec"),
    include_bytes!("../../tests/recordings/machine.rec"),
    include_bytes!("../../tests/recordings/process.rec"),
    include_bytes!("../../tests/recordings/v2/original.rec"),
    include_bytes!("../../tests/recordings/v2/pair.rec"),
    include_bytes!("../../tests/recordings/v2/jit.rec"),
    include_bytes!("../../tests/recordings/v2/machine.rec"),
    include_bytes!("../../tests/recordings/v2/redacted.rec"),
    include_bytes!("../../tests/recordings/v2/process.rec"),
];
const INSTRUCTIONS: u64 = 4_000_000;
const STOPS: usize = 10_000;

/// In a chunk, at an offset, replaces one byte with the first few of these.
type Edit = (u8, u16, u8, [u8; 10]);

fn forge(original: &Reader, edits: &[Edit]) -> Reader {
    let chunks: Vec<_> = original.chunks().map(Result::unwrap).collect();
    let mut copy = Writer::like(Vec::new(), original, Effort::Fast).unwrap();
    for (number, chunk) in chunks.iter().enumerate() {
        let mut payload = original.read(chunk).unwrap();
        for &(victim, at, length, bytes) in edits {
            if usize::from(victim) % chunks.len() == number && !payload.is_empty() {
                let at = usize::from(at) % payload.len();
                let length = if length < 128 { 1 } else { usize::from(length) % 11 };
                payload.splice(at..=at, bytes.into_iter().take(length));
            }
        }
        copy.append(chunk.kind, chunk.time, &payload).unwrap();
    }
    Reader::from_bytes(copy.finish(original.summary()).unwrap()).unwrap()
}

fuzz_target!(|input: (u8, u8, Vec<Edit>)| {
    let (which, milliseconds, edits) = input;
    let original =
        Reader::from_bytes(RECORDINGS[usize::from(which) % RECORDINGS.len()].to_vec()).unwrap();
    let from = u64::from(milliseconds) * 1_000_000;
    let Ok(mut replay) = Replay::open(&forge(&original, &edits), from) else { return };
    let limit = replay.count().saturating_add(INSTRUCTIONS);
    for _ in 0..STOPS {
        if matches!(replay.run(limit, &mut Unobserved), Err(_) | Ok(Stop::Limit | Stop::End)) {
            break;
        }
    }
});
