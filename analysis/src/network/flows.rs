//! Puts packets together into connections, and finds where each payload lies in its stream.
//!
//! A TCP connection begins with a SYN that the guest sends, be it the first or the answer, so a
//! knock at a closed port is none. One that was open already begins with its first payload.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use etherparse::{NetSlice, SlicedPacket, TcpSlice, TransportSlice};
use relog_introspect::io::{Direction, Endpoints, KernelCall, Packet, Piece, Protocol};
use relog_replay::Stop;
use rustc_hash::FxHashMap;

use super::{Connection, packet_bytes};
use crate::io::{Actor, Seen, Watch};

/// Some bytes of one direction of a connection, as a packet carries them.
#[expect(dead_code, reason = "only lineage looks at payloads")]
pub(crate) struct Payload {
    pub connection: usize,
    pub direction: Direction,
    /// Where in the stream they start.
    pub offset: u64,
    pub pieces: Vec<Piece>,
}

/// One direction of a connection.
#[derive(Default)]
struct Stream {
    /// The sequence number of its first byte.
    first: Option<u32>,
    length: u64,
    is_closed: bool,
}

impl Stream {
    /// Sequence numbers wrap, so this is the offset nearest to the end. It is negative for a byte
    /// from before the first that was seen.
    fn offset(&self, sequence: u32) -> Option<i64> {
        let end = self.first?.wrapping_add(self.length as u32);
        Some(self.length as i64 + i64::from(sequence.wrapping_sub(end) as i32))
    }
}

struct Flow {
    connection: Connection,
    incoming: Stream,
    outgoing: Stream,
    opener: Option<Actor>,
}

impl Flow {
    fn streams(&mut self, direction: Direction) -> (&mut Stream, &mut Stream) {
        match direction {
            Direction::In => (&mut self.incoming, &mut self.outgoing),
            Direction::Out => (&mut self.outgoing, &mut self.incoming),
        }
    }
}

#[derive(Default)]
pub(crate) struct Flows {
    /// Each lies one before its id.
    flows: Vec<Flow>,
    /// The newest with these addresses, since the last gap.
    current: FxHashMap<Endpoints, usize>,
    /// Who has used a socket before its first packet was seen.
    early_users: FxHashMap<Endpoints, Actor>,
    /// Who first used each UDP port. Such a socket may have no other address.
    port_users: FxHashMap<u16, Actor>,
}

impl Flows {
    /// Takes in what the kernel does, and returns the payloads of its packets.
    pub fn see(&mut self, watch: &Watch, seen: &Seen) -> Vec<Payload> {
        match *seen {
            Seen::Call(KernelCall::Receives(ref packet)) => {
                return self.add_packet(watch, Direction::In, packet).into_iter().collect();
            }
            Seen::Call(KernelCall::Transmits(ref packets)) => {
                let add = |packet| self.add_packet(watch, Direction::Out, packet);
                return packets.iter().filter_map(add).collect();
            }
            Seen::Call(KernelCall::UsesSocket(endpoints)) => {
                _ = self.note_user(watch, Some(endpoints));
            }
            Seen::Call(KernelCall::Uses(file)) => {
                _ = self.note_user(watch, watch.view().endpoints(file));
            }
            Seen::Return(KernelCall::Accepts, result) => {
                let endpoints = watch.view().accepted(result);
                if let Some(&place) = endpoints.and_then(|endpoints| self.current.get(&endpoints)) {
                    self.flows[place].opener = watch.view().actor();
                }
            }
            Seen::Stop(Stop::Gap(_)) => self.current.clear(),
            _ => {}
        }
        Vec::new()
    }

    /// The connections so far.
    pub fn connections(&self) -> Vec<Connection> {
        let complete = |flow: &Flow| {
            let Connection { endpoints, ref owner, .. } = flow.connection;
            let port_user = self.port_users.get(&endpoints.local.port());
            let port_user = port_user.filter(|_| endpoints.protocol == Protocol::Udp);
            Connection {
                owner: owner.as_ref().or(flow.opener.as_ref()).or(port_user).cloned(),
                received: flow.incoming.length,
                sent: flow.outgoing.length,
                ..flow.connection.clone()
            }
        };
        self.flows.iter().map(complete).collect()
    }

    fn note_user(&mut self, watch: &Watch, endpoints: Option<Endpoints>) -> Option<()> {
        let (endpoints, user) = (endpoints?, watch.view().actor()?);
        match (self.current.get(&endpoints), endpoints.protocol) {
            (Some(&place), _) => _ = self.flows[place].connection.owner.get_or_insert(user),
            (None, Protocol::Udp) => {
                self.port_users.entry(endpoints.local.port()).or_insert(user);
            }
            (None, Protocol::Tcp) => _ = self.early_users.entry(endpoints).or_insert(user),
        }
        Some(())
    }

    fn add_packet(
        &mut self,
        watch: &Watch,
        direction: Direction,
        packet: &Packet,
    ) -> Option<Payload> {
        let (bytes, _) = packet_bytes(&watch.replay, packet);
        let sliced = SlicedPacket::from_ethernet(&bytes).ok()?;
        let endpoints = endpoints(&sliced, direction)?;
        let (place, offset, payload) = match &sliced.transport? {
            TransportSlice::Tcp(segment) => {
                let (place, offset) = self.add_segment(watch, endpoints, direction, segment)?;
                (place, offset, segment.payload())
            }
            TransportSlice::Udp(datagram) => {
                let known = self.current.get(&endpoints).copied();
                let opener = || watch.view().actor().filter(|_| direction == Direction::Out);
                let place = known.unwrap_or_else(|| self.begin(watch, endpoints, opener()));
                (place, self.flows[place].streams(direction).0.length as i64, datagram.payload())
            }
            _ => return None,
        };
        let payload = payload.get((-offset).max(0) as usize..).filter(|rest| !rest.is_empty())?;
        let (offset, (stream, _)) = (offset.max(0) as u64, self.flows[place].streams(direction));
        stream.length = stream.length.max(offset + payload.len() as u64);
        let start = payload.as_ptr().addr() - bytes.as_ptr().addr();
        let pieces = part_of(&packet.pieces, start..start + payload.len());
        Some(Payload { connection: place + 1, direction, offset, pieces })
    }

    /// Returns the place of the segment's flow, and the offset of its payload.
    fn add_segment(
        &mut self,
        watch: &Watch,
        endpoints: Endpoints,
        direction: Direction,
        segment: &TcpSlice,
    ) -> Option<(usize, i64)> {
        // A SYN takes a number of its own.
        let sequence = segment.sequence_number().wrapping_add(segment.syn().into());
        let known = self.current.get(&endpoints).copied();
        let place = match (segment.syn(), direction, known) {
            (true, Direction::Out, Some(place))
                if self.flows[place].outgoing.first == Some(sequence) =>
            {
                place
            }
            (true, Direction::Out, _) => {
                self.early_users.remove(&endpoints);
                self.begin(watch, endpoints, watch.view().actor().filter(|_| !segment.ack()))
            }
            (true, Direction::In, _) if !segment.ack() => return None,
            (_, _, Some(place)) => place,
            (false, _, None) if !segment.payload().is_empty() => self.begin(watch, endpoints, None),
            (_, _, None) => return None,
        };
        let flow = &mut self.flows[place];
        let (stream, opposite) = flow.streams(direction);
        if segment.ack() && !segment.rst() {
            opposite.first.get_or_insert(segment.acknowledgment_number());
        }
        stream.first.get_or_insert(sequence);
        stream.is_closed |= segment.fin();
        let offset = stream.offset(sequence)?;
        if segment.rst() || stream.is_closed && opposite.is_closed {
            flow.connection.end.get_or_insert(watch.replay.now());
        }
        Some((place, offset))
    }

    fn begin(&mut self, watch: &Watch, endpoints: Endpoints, opener: Option<Actor>) -> usize {
        let place = self.flows.len();
        let reversed = Endpoints { local: endpoints.remote, remote: endpoints.local, ..endpoints };
        let is_free = |&other: &usize| {
            let Connection { peer, end, .. } = self.flows[other].connection;
            peer.is_none() && end.is_none()
        };
        let peer = self.current.get(&reversed).copied().filter(is_free);
        if let Some(peer) = peer {
            self.flows[peer].connection.peer = Some(place + 1);
        }
        let connection = Connection {
            id: place + 1,
            endpoints,
            owner: self.early_users.remove(&endpoints),
            start: watch.replay.now(),
            end: None,
            received: 0,
            sent: 0,
            peer: peer.map(|peer| peer + 1),
        };
        self.flows.push(Flow {
            connection,
            incoming: Stream::default(),
            outgoing: Stream::default(),
            opener,
        });
        self.current.insert(endpoints, place);
        place
    }
}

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
fn part_of(pieces: &[Piece], bytes: Range<usize>) -> Vec<Piece> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_go_on_where_sequence_numbers_wrap() {
        let stream = Stream { first: Some(u32::MAX - 9), length: (1 << 32) + 5, is_closed: false };
        assert_eq!(stream.offset(u32::MAX - 9), Some(1 << 32));
        assert_eq!(stream.offset(10), Some((1 << 32) + 20));
        assert_eq!(Stream { length: 0, ..stream }.offset(u32::MAX - 10), Some(-1));
    }
}
