//! Seeded property tests of the container.

use fastrand::Rng;

use crate::chunk::FRAME_BYTES;
use crate::index::Index;
use crate::version::PRELUDE_BYTES;
use crate::*;

type Contents = Vec<(Kind, u64, Vec<u8>)>;

fn header() -> Header {
    Header {
        host_cpu: "a CPU".into(),
        cpu_profile: vec![1, 2, 3],
        kernel_btf: vec![4],
        started: Some(5),
        command: vec![b"echo".into(), Vec::new(), vec![0xff]],
        stages: vec!["prune".into()],
        ..Header::new(Level::Machine, Origin::Original)
    }
}

fn random_contents(rng: &mut Rng) -> Contents {
    let mut time = rng.u64(..1000);
    let kinds = [Kind::State, Kind::Memory, Kind::Map, Kind::Events, Kind::Data];
    let chunk = |_| {
        time += rng.u64(..1000);
        let largest_byte = if rng.bool() { 1 } else { 255 };
        let payload = (0..rng.usize(..200)).map(|_| rng.u8(..=largest_byte)).collect();
        (kinds[rng.usize(..kinds.len())], time, payload)
    };
    (0..8).map(chunk).collect()
}

/// The file, and the offset at which each of the chunks ends.
fn write(contents: &Contents) -> (Vec<u8>, Vec<u64>) {
    let mut writer = Writer::new(Vec::new(), &header(), Effort::Fast).unwrap();
    let mut ends = Vec::new();
    for (kind, time, payload) in contents {
        writer.append(*kind, *time, payload).unwrap();
        ends.push(writer.position().0);
    }
    let mut costs = crate::Costs::default();
    costs.spend(crate::Activity::Checks, 6);
    costs.keep_out(b"name".into(), crate::Obstacle::Code, 7);
    let summary = Summary {
        intervals: vec![1..5, 7..9],
        kvm_nanos: 3,
        translator_nanos: 4,
        kvm_entries: Some(5),
        landmarks: Some(0),
        costs: Some(costs),
    };
    (writer.finish(&summary).unwrap(), ends)
}

fn read(reader: &Reader) -> Result<Contents> {
    let contents = |chunk: Chunk| Ok((chunk.kind, chunk.time, reader.read(&chunk)?));
    reader.chunks().map(|chunk| contents(chunk?)).collect()
}

fn open_and_check(file: Vec<u8>) -> Result<()> {
    Reader::from_bytes(file)?.check()
}

/// A header and one chunk with valid checksums, which claims to decompress to `length` bytes.
fn forge(stored: &[u8], length: usize) -> Vec<u8> {
    let mut file = Vec::new();
    let id = Writer::new(&mut file, &header(), Effort::Fast).unwrap().position();
    file.extend(Chunk::new(id, Kind::Events, 0, stored, length).to_bytes());
    file.extend(stored);
    file
}

#[test]
fn what_is_written_is_read() {
    for seed in 0..50 {
        let contents = random_contents(&mut Rng::with_seed(seed));
        let reader = Reader::from_bytes(write(&contents).0).unwrap();
        reader.check().unwrap();
        assert!(reader.is_complete());
        assert_eq!(reader.header(), &header());
        assert_eq!(reader.summary().duration(), 6);
        assert_eq!((reader.summary().kvm_entries, reader.summary().landmarks), (Some(5), Some(0)));
        assert_eq!(read(&reader).unwrap(), contents);
        assert_eq!(reader.payloads().count(), contents.len() + 3);
    }
}

#[test]
fn a_file_cut_anywhere_reads_up_to_its_last_whole_chunk() {
    for seed in 0..4 {
        let contents = random_contents(&mut Rng::with_seed(seed));
        let (file, ends) = write(&contents);
        let body = Reader::from_bytes(file.clone()).unwrap().chunks().next().unwrap().unwrap().id;
        for length in 0..file.len() {
            let opened = Reader::from_bytes(file[..length].to_vec());
            if (length as u64) < body.0 {
                assert!(matches!(opened, Err(Error::NotARecording | Error::CutShort(_))));
                continue;
            }
            let reader = opened.unwrap();
            let whole = ends.partition_point(|&end| end <= length as u64);
            reader.check().unwrap();
            assert!(!reader.is_complete());
            assert_eq!(read(&reader).unwrap(), contents[..whole]);
        }
    }
}

#[test]
fn every_flipped_bit_is_reported_in_whole_and_cut_files() {
    for seed in 0..2 {
        let (whole, ends) = write(&random_contents(&mut Rng::with_seed(seed)));
        for file in [&whole[..], &whole[..ends[5] as usize]] {
            for bit in 0..file.len() * 8 {
                let mut damaged = file.to_vec();
                damaged[bit / 8] ^= 1 << (bit % 8);
                match open_and_check(damaged) {
                    Err(Error::Damaged { .. }) => {}
                    Err(Error::NotARecording | Error::NewerVersion(_))
                        if bit / 8 < PRELUDE_BYTES => {}
                    other => panic!("seed {seed}, bit {bit}: {other:?}"),
                }
            }
        }
    }
}

#[test]
fn removed_and_appended_bytes_are_reported() {
    let (file, ends) = write(&random_contents(&mut Rng::with_seed(0)));
    let without_a_chunk = [&file[..ends[2] as usize], &file[ends[3] as usize..]].concat();
    assert!(matches!(open_and_check(without_a_chunk), Err(Error::Damaged { .. })));
    assert!(matches!(open_and_check([&file, &b"x"[..]].concat()), Err(Error::Damaged { .. })));
}

#[test]
fn a_newer_version_is_refused_before_anything_is_decoded() {
    let error = open_and_check(b"\x89RELOG\r\n\x03\0\0\0anything".to_vec()).unwrap_err();
    assert!(error.to_string().contains("format version 3"), "{error}");
}

#[test]
fn sizes_and_decompression_are_bounded() {
    let bomb = zstd::bulk::compress(&vec![0; limits::CHUNK_BYTES + 1], 1).unwrap();
    let honest = open_and_check(forge(&bomb, limits::CHUNK_BYTES + 1));
    assert!(matches!(honest, Err(Error::OverLimit { .. })));
    let lying = Reader::from_bytes(forge(&bomb, 100_000)).unwrap();
    assert!(matches!(read(&lying), Err(Error::Damaged { .. })));
}

#[test]
fn nonsense_with_valid_checksums_never_panics() {
    let (file, _) = write(&random_contents(&mut Rng::with_seed(0)));
    let payloads: Vec<_> = Reader::from_bytes(file).unwrap().payloads().flatten().collect();
    let mut refused = 0;
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let mut file = Version::LATEST.prelude();
        let summary = &payloads[payloads.len() - 2];
        let mut last = 0;
        for (kind, payload) in [(Kind::Header, &payloads[0]), (Kind::Summary, summary)] {
            let mut payload = payload.clone();
            let at = rng.usize(..payload.len());
            payload[at] = rng.u8(..);
            last = file.len() as u64;
            file.extend(Chunk::new(ChunkId(last), kind, 0, &payload, payload.len()).to_bytes());
            file.extend(payload);
        }
        let pointer = if rng.bool() { last } else { rng.u64(..) }.to_le_bytes();
        file.extend(Chunk::new(ChunkId(file.len() as u64), Kind::End, 0, &pointer, 8).to_bytes());
        file.extend(pointer);
        refused += usize::from(open_and_check(file).is_err());
    }
    assert_eq!(refused, 2000, "each summary describes a body that is not there");
}

#[test]
fn the_state_before_a_time_is_found() {
    let contents = [10, 20, 30].map(|time| (Kind::State, time, Vec::new())).to_vec();
    let reader = Reader::from_bytes(write(&contents).0).unwrap();
    let found = [0, 10, 19, 20, 99].map(|time| reader.state_before(time).unwrap().time);
    assert_eq!(found, [10, 10, 10, 20, 30]);
    assert_eq!(reader.usage().snapshot, 3 * FRAME_BYTES as u64);
}

#[test]
fn the_index_stays_bounded_and_keeps_both_ends() {
    let mut index = Index::default();
    let last = 2 * limits::INDEX_ENTRIES as u64;
    for time in 0..=last {
        index.add(&Chunk::new(ChunkId(time), Kind::State, time, &[], 0)).unwrap();
    }
    assert!(index.states.len() <= limits::INDEX_ENTRIES);
    assert_eq!((index.states[0].time, index.states.last().unwrap().time), (0, last));
}

#[test]
fn unknown_fields_are_skipped_and_unknown_models_named() {
    let unknown = encoded(&wire::v2::Field { tag: 999, value: b"from a later relog" });
    let mut payload = [header().encode().unwrap(), unknown.clone()].concat();
    assert_eq!(Header::decode(Version::V2, &payload).unwrap(), header());
    // The model follows the level and the origin.
    payload[2] = 9;
    assert!(matches!(Header::decode(Version::V2, &payload), Err(Error::UnknownModel(9))));

    let summary = Summary { landmarks: Some(3), ..Summary::default() };
    let payload = [summary.encode(Version::V2, &Index::default()).unwrap(), unknown].concat();
    assert_eq!(Summary::decode(Version::V2, &payload).unwrap().0, summary);
}

#[test]
fn a_follower_gets_each_chunk_as_it_comes_and_an_error_unless_the_writer_finishes() {
    use std::io::Write;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};

    let contents = random_contents(&mut Rng::with_seed(9));
    let (bytes, ends) = write(&contents);
    for length in [bytes.len(), ends[5] as usize] {
        let (mut file, may_grow) = (tempfile::tempfile().unwrap(), Arc::new(AtomicBool::new(true)));
        let (own, flag) = (file.try_clone().unwrap(), may_grow.clone());
        let follower = std::thread::spawn(|| read(&Reader::follow(own, flag)?));
        for piece in bytes[..length].chunks(50) {
            file.write_all(piece).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        may_grow.store(false, Ordering::Release);
        let expected = (length == bytes.len()).then(|| contents.clone());
        assert_eq!(follower.join().unwrap().ok(), expected);
    }
}
