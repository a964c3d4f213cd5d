//! Writing packets in libpcap's file format.

use std::io::{self, Write};

use relog_cpu::Unobserved;
use relog_introspect::io::{Hook, KernelCall, Packet};
use relog_recording::Reader;
use relog_replay::{Replay, Stop};

use super::packet_bytes;
use crate::io::{IoError, Progress, Seen, Unseen, Watch};

const MAGIC_OF_NANOSECONDS: u32 = 0xa1b2_3c4d;
/// Version 2.4, as two halves of a word.
const VERSION: u32 = 4 << 16 | 2;
/// Readers refuse longer packets.
const LONGEST: u32 = 256 << 10;
const ETHERNET: u32 = 1;
const SECOND: u64 = 1_000_000_000;

/// Why the packets were not written.
#[derive(Debug, thiserror::Error)]
pub enum PcapError {
    /// The replay failed, or shows no packets.
    #[error(transparent)]
    Input(#[from] IoError),
    /// The output failed.
    #[error(transparent)]
    Output(#[from] io::Error),
}

/// Writes every packet that the guest sent or received. Their times count from the recording's
/// start, or from 1970 if it has no clock times.
pub fn write_pcap(
    recording: &Reader,
    out: &mut dyn Write,
    progress: Progress,
) -> Result<Unseen, PcapError> {
    let replay = Replay::open(recording, 0).map_err(IoError::from)?;
    let mut watch = Watch::new(replay, |hook| matches!(hook, Hook::Receive | Hook::Transmit))?;
    write_words(out, &[MAGIC_OF_NANOSECONDS, VERSION, 0, 0, LONGEST, ETHERNET])?;
    loop {
        match watch.next(&mut Unobserved).map_err(IoError::from)? {
            Seen::Call(KernelCall::Receives(packet)) => write_packet(out, &watch.replay, &packet)?,
            Seen::Call(KernelCall::Transmits(packets)) => {
                for packet in packets.iter().filter(|packet| !packet.is_loopback) {
                    write_packet(out, &watch.replay, packet)?;
                }
            }
            Seen::Stop(Stop::End) => break,
            _ => progress(watch.replay.time()),
        }
    }
    out.flush()?;
    Ok(watch.unseen())
}

fn write_packet(out: &mut dyn Write, replay: &Replay, packet: &Packet) -> io::Result<()> {
    let time = replay.recording().header().started.unwrap_or(0).saturating_add(replay.time());
    let (bytes, held) = packet_bytes(replay, packet);
    let held = LONGEST.min(held as u32);
    write_words(out, &[(time / SECOND) as u32, (time % SECOND) as u32, held, bytes.len() as u32])?;
    out.write_all(&bytes[..held as usize])
}

fn write_words(out: &mut dyn Write, words: &[u32]) -> io::Result<()> {
    words.iter().try_for_each(|word| out.write_all(&word.to_le_bytes()))
}
