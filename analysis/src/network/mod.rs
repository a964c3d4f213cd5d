//! A guest's connections and packets, on loopback and on the network alike.
//!
//! Packets are taken where the kernel hands them to a card and gets them from one, as `tcpdump`
//! would. `sighting` reads their headers, and `flows` puts them together into connections.

mod flows;
mod pcap;
mod sighting;

use relog_introspect::io::{Endpoints, Packet};
use relog_replay::{Replay, Timestamp};
use serde::{Deserialize, Serialize};

use crate::io::Actor;
pub(crate) use flows::{Flows, Payload};
pub use pcap::{PcapError, write_pcap};
pub(crate) use sighting::{Sighting, Sightings, part_of};

/// The guest's end of a TCP connection, or the UDP datagrams between two addresses. A connection
/// within the guest is two of these.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connection {
    /// Its number, from 1 in the order of their first packets.
    pub id: usize,
    /// Its protocol and addresses.
    pub endpoints: Endpoints,
    /// The first process to send or receive on it, or else the one that opened or accepted it.
    pub owner: Option<Actor>,
    /// Its first packet.
    pub start: Timestamp,
    /// The packet that closed its second direction, or reset it.
    pub end: Option<Timestamp>,
    /// The bytes that came in, without headers and repeats.
    pub received: u64,
    /// The bytes that went out.
    pub sent: u64,
    /// The number of the other end, if that is in the guest too.
    pub peer: Option<usize>,
}

/// The bytes of a packet, and how many of the leading ones the recording holds. The rest are zeros.
fn packet_bytes(replay: &Replay, packet: &Packet) -> (Vec<u8>, usize) {
    let mut bytes = vec![0; packet.pieces.iter().map(|piece| piece.length).sum()];
    let mut held = 0;
    for piece in &packet.pieces {
        let known = replay.known().prefix(piece.at, piece.length);
        let read = replay.cpu().ram().read(piece.at, &mut bytes[held..][..known]);
        held += read.map_or(0, |()| known);
        if read.is_none() || known < piece.length {
            break;
        }
    }
    (bytes, held)
}
