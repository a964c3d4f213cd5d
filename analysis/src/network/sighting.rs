//! What the kernel's hooks show of the network, as plain data that a segment can hand on.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use relog_introspect::io::{Direction, Endpoints, KernelCall, Packet, Piece, Protocol};
use relog_replay::{Stop, Timestamp};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::packet_bytes;
use crate::io::{Actor, Seen, Watch};

/// Packets are joined up to this length, so that their sequence numbers stay comparable.
const LONGEST_JOINED: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
pub(crate) enum Sighting {
    Packet(Headers),
    /// A process sends or receives on a socket.
    Use(Endpoints, Actor),
    /// A process has accepted a connection.
    Accept(Endpoints, Actor),
    Gap,
}

/// What the headers of a TCP or UDP packet say.
#[derive(Serialize, Deserialize)]
pub(crate) struct Headers {
    pub at: Timestamp,
    pub endpoints: Endpoints,
    pub direction: Direction,
    /// `None` is UDP.
    pub tcp: Option<Tcp>,
    /// Of the payload.
    pub length: u64,
    /// Who sends it, if it may be the first of a connection.
    pub opener: Option<Actor>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Tcp {
    /// The number of the payload's first byte.
    pub sequence: u32,
    pub acknowledged: Option<u32>,
    pub syn: bool,
    pub fin: bool,
    pub rst: bool,
}

impl Sighting {
    /// What a stop shows, each with the place of its payload in RAM.
    pub fn all(watch: &Watch, seen: &Seen) -> Vec<(Self, Vec<Piece>)> {
        let packet = |direction, packet| {
            Headers::of(watch, direction, packet).map(|(it, pieces)| (Self::Packet(it), pieces))
        };
        let view = watch.view();
        let by_actor = |kind: fn(Endpoints, Actor) -> Self, endpoints: Option<Endpoints>| {
            Some((kind(endpoints?, view.actor()?), Vec::new()))
        };
        let one = match *seen {
            Seen::Call(KernelCall::Transmits(ref packets)) => {
                return packets.iter().filter_map(|it| packet(Direction::Out, it)).collect();
            }
            Seen::Call(KernelCall::Receives(ref it)) => packet(Direction::In, it),
            Seen::Call(KernelCall::UsesSocket(endpoints)) => by_actor(Self::Use, Some(endpoints)),
            Seen::Call(KernelCall::Uses(file)) => by_actor(Self::Use, view.endpoints(file)),
            Seen::Return(KernelCall::Accepts, it) => by_actor(Self::Accept, view.accepted(it)),
            Seen::Stop(Stop::Gap(_)) => Some((Self::Gap, Vec::new())),
            _ => None,
        };
        one.into_iter().collect()
    }
}

impl Headers {
    fn of(watch: &Watch, direction: Direction, packet: &Packet) -> Option<(Self, Vec<Piece>)> {
        let (bytes, _) = packet_bytes(&watch.replay, packet);
        let sliced = SlicedPacket::from_ethernet(&bytes).ok()?;
        let endpoints = endpoints(&sliced, direction)?;
        let (tcp, payload) = match sliced.transport.as_ref()? {
            TransportSlice::Tcp(segment) => {
                let tcp = Tcp {
                    // A SYN takes a number of its own.
                    sequence: segment.sequence_number().wrapping_add(segment.syn().into()),
                    acknowledged: segment.ack().then(|| segment.acknowledgment_number()),
                    syn: segment.syn(),
                    fin: segment.fin(),
                    rst: segment.rst(),
                };
                (Some(tcp), segment.payload())
            }
            TransportSlice::Udp(datagram) => (None, datagram.payload()),
            _ => return None,
        };
        let may_open = tcp.is_none_or(|tcp| tcp.syn && tcp.acknowledged.is_none());
        let opener = (may_open && direction == Direction::Out).then(|| watch.view().actor());
        let headers = Self {
            at: watch.replay.now(),
            endpoints,
            direction,
            tcp,
            length: payload.len() as u64,
            opener: opener.flatten(),
        };
        let start = payload.as_ptr().addr().saturating_sub(bytes.as_ptr().addr());
        Some((headers, part_of(&packet.pieces, start..start + payload.len())))
    }

    /// Whether it neither opens nor closes anything.
    fn is_plain(&self) -> bool {
        self.tcp.is_none_or(|tcp| tcp.acknowledged.is_some() && !(tcp.syn || tcp.fin || tcp.rst))
    }

    /// Makes the payload of a later plain packet part of this one's, if it goes on where that ends.
    fn absorb(&mut self, later: &Self) -> bool {
        let end = self.tcp.map(|tcp| tcp.sequence.wrapping_add(self.length as u32));
        let goes_on = later.length == 0 || end == later.tcp.map(|tcp| tcp.sequence);
        let fits = goes_on && self.length + later.length <= LONGEST_JOINED;
        if fits {
            self.length += later.length;
        }
        fits
    }
}

/// The sightings of a segment, without those that add nothing but bytes to a connection.
#[derive(Default)]
pub(crate) struct Sightings {
    pub list: Vec<Sighting>,
    /// Where the last plain packet with a payload is in the list, since one that was not plain.
    growing: FxHashMap<(Endpoints, Direction), usize>,
    /// Whether a socket has been used since the last of its packets in the list.
    is_used: FxHashMap<Endpoints, bool>,
}

impl Sightings {
    pub fn add(&mut self, sighting: Sighting) {
        match &sighting {
            Sighting::Packet(packet) if self.join(packet) => return,
            Sighting::Packet(packet) => self.note_packet(packet),
            &Sighting::Use(endpoints, _) => {
                if self.is_used.insert(endpoints, true) == Some(true) {
                    return;
                }
            }
            Sighting::Accept(..) => {}
            Sighting::Gap => (self.growing, self.is_used) = Default::default(),
        }
        self.list.push(sighting);
    }

    fn join(&mut self, packet: &Headers) -> bool {
        let place = self.growing.get(&(packet.endpoints, packet.direction));
        match place.filter(|_| packet.is_plain()).map(|&place| &mut self.list[place]) {
            Some(Sighting::Packet(earlier)) => earlier.absorb(packet),
            // The other direction has said all that a bare acknowledgment does.
            _ => {
                let is_bare = packet.tcp.is_some() && packet.is_plain() && packet.length == 0;
                is_bare && BOTH.iter().any(|&it| self.growing.contains_key(&(packet.endpoints, it)))
            }
        }
    }

    fn note_packet(&mut self, packet: &Headers) {
        self.is_used.insert(packet.endpoints, false);
        if !packet.is_plain() {
            BOTH.iter().for_each(|&it| _ = self.growing.remove(&(packet.endpoints, it)));
        } else if packet.length > 0 {
            self.growing.insert((packet.endpoints, packet.direction), self.list.len());
        }
    }
}

const BOTH: [Direction; 2] = [Direction::In, Direction::Out];

/// The addresses of a TCP or UDP packet, as the guest's socket has them.
fn endpoints(packet: &SlicedPacket, direction: Direction) -> Option<Endpoints> {
    let (from, to): (IpAddr, IpAddr) = match packet.net.as_ref()? {
        NetSlice::Ipv4(ip) => (ip.header().source().into(), ip.header().destination().into()),
        NetSlice::Ipv6(ip) => (ip.header().source().into(), ip.header().destination().into()),
        NetSlice::Arp(_) => return None,
    };
    let (protocol, from_port, to_port) = match packet.transport.as_ref()? {
        TransportSlice::Tcp(tcp) => (Protocol::Tcp, tcp.source_port(), tcp.destination_port()),
        TransportSlice::Udp(udp) => (Protocol::Udp, udp.source_port(), udp.destination_port()),
        _ => return None,
    };
    let (from, to) = (SocketAddr::new(from, from_port), SocketAddr::new(to, to_port));
    Some(match direction {
        Direction::In => Endpoints { protocol, local: to, remote: from },
        Direction::Out => Endpoints { protocol, local: from, remote: to },
    })
}

/// The pieces that hold these `bytes` of what `pieces` hold.
pub(crate) fn part_of(pieces: &[Piece], bytes: Range<usize>) -> Vec<Piece> {
    let mut start = 0;
    let clip = |piece: &Piece| {
        let own = start..start + piece.length;
        start = own.end;
        let part = own.start.max(bytes.start)..own.end.min(bytes.end);
        (!part.is_empty())
            .then(|| Piece { at: piece.at + (part.start - own.start) as u64, length: part.len() })
    };
    pieces.iter().filter_map(clip).collect()
}
