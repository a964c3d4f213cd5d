//! Samples as a Perfetto trace: a track for each thread, on which each frame is a slice for as long
//! as consecutive samples have it. The messages are the parts of `perfetto.protos` that this needs.

use std::io::{self, Write};

use prost::Message;
use relog_introspect::Tid;
use rustc_hash::FxHashMap;

use super::scales::Sample;
use super::{NodeId, Tree};

const SLICE_BEGIN: i32 = 1;
const SLICE_END: i32 = 2;
/// A thread that has no sample for this much longer than its last one's weight was not running.
const PAUSE: u64 = 1_000_000;

/// A file of several of these is one, with all their packets.
#[derive(Message)]
struct Packets {
    #[prost(message, repeated, tag = 1)]
    packet: Vec<TracePacket>,
}

#[derive(Message)]
struct TracePacket {
    #[prost(uint64, optional, tag = 8)]
    timestamp: Option<u64>,
    #[prost(uint32, tag = 10)]
    trusted_packet_sequence_id: u32,
    #[prost(message, optional, tag = 11)]
    track_event: Option<TrackEvent>,
    #[prost(message, optional, tag = 60)]
    track_descriptor: Option<TrackDescriptor>,
}

#[derive(Message)]
struct TrackEvent {
    #[prost(int32, tag = 9)]
    r#type: i32,
    #[prost(uint64, tag = 11)]
    track_uuid: u64,
    #[prost(string, optional, tag = 23)]
    name: Option<String>,
}

#[derive(Message)]
struct TrackDescriptor {
    #[prost(uint64, tag = 1)]
    uuid: u64,
    #[prost(message, optional, tag = 3)]
    process: Option<ProcessDescriptor>,
    #[prost(message, optional, tag = 4)]
    thread: Option<ThreadDescriptor>,
}

#[derive(Message)]
struct ProcessDescriptor {
    #[prost(int32, required, tag = 1)]
    pid: i32,
    #[prost(string, tag = 6)]
    process_name: String,
}

#[derive(Message)]
struct ThreadDescriptor {
    #[prost(int32, required, tag = 1)]
    pid: i32,
    #[prost(int32, required, tag = 2)]
    tid: i32,
    #[prost(string, tag = 5)]
    thread_name: String,
}

pub(super) struct Trace<W> {
    output: W,
    packets: Vec<TracePacket>,
    tracks: FxHashMap<(u32, Tid), Track>,
}

#[derive(Clone, Default)]
struct Track {
    uuid: u64,
    name: String,
    /// Where its last sample ends.
    end: u64,
}

impl<W: Write> Trace<W> {
    pub fn new(output: W) -> Self {
        Self { output, packets: Vec::new(), tracks: FxHashMap::default() }
    }

    /// Writes the samples of a segment.
    pub fn add(&mut self, tree: &Tree, samples: &[Sample]) -> io::Result<()> {
        for turn in samples.chunk_by(|a, b| (a.pid, a.thread) == (b.pid, b.thread)) {
            self.add_turn(tree, turn);
            let packet = std::mem::take(&mut self.packets);
            self.output.write_all(&Packets { packet }.encode_to_vec())?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.output.flush()
    }

    /// Takes consecutive samples of one thread.
    fn add_turn(&mut self, tree: &Tree, samples: &[Sample]) {
        let key = (samples[0].pid, samples[0].thread);
        // The odd number is the process's.
        let uuid = 2 * self.tracks.len() as u64 + 2;
        let mut track =
            self.tracks.get(&key).cloned().unwrap_or(Track { uuid, ..Track::default() });
        let mut open: Vec<NodeId> = Vec::new();
        for sample in samples {
            let path = tree.path(sample.stack);
            let name = &tree.nodes()[path[0].0].name;
            if track.name != *name || track.end == 0 {
                track.name.clone_from(name);
                self.describe(key, &track);
            }
            if sample.time > track.end.saturating_add(PAUSE) {
                open.drain(..).for_each(|_| self.mark(&track, SLICE_END, None));
            }
            track.end = track.end.max(sample.time);
            let common = open.iter().zip(&path).take_while(|(old, new)| old == new).count();
            open.drain(common..).for_each(|_| self.mark(&track, SLICE_END, None));
            for frame in &path[common..] {
                self.mark(&track, SLICE_BEGIN, Some(tree.nodes()[frame.0].name.clone()));
            }
            open = path;
            track.end = track.end.saturating_add(sample.weight);
        }
        open.drain(..).for_each(|_| self.mark(&track, SLICE_END, None));
        self.tracks.insert(key, track);
    }

    fn describe(&mut self, (pid, Tid(tid)): (u32, Tid), track: &Track) {
        // A thread of the kernel is a process of its own.
        let (pid, tid) = ((if pid == 0 { tid } else { pid }).cast_signed(), tid.cast_signed());
        let process = Some(ProcessDescriptor { pid, process_name: track.name.clone() });
        let thread = Some(ThreadDescriptor { pid, tid, thread_name: track.name.clone() });
        let descriptors = [
            TrackDescriptor { uuid: track.uuid - 1, process, thread: None },
            TrackDescriptor { uuid: track.uuid, process: None, thread },
        ];
        let packet = |descriptor| TracePacket { track_descriptor: Some(descriptor), ..packet() };
        self.packets.extend(descriptors.map(packet));
    }

    fn mark(&mut self, track: &Track, r#type: i32, name: Option<String>) {
        let track_event = Some(TrackEvent { r#type, track_uuid: track.uuid, name });
        self.packets.push(TracePacket { timestamp: Some(track.end), track_event, ..packet() });
    }
}

fn packet() -> TracePacket {
    TracePacket { trusted_packet_sequence_id: 1, ..TracePacket::default() }
}
