//! Puts packets together into connections, and finds where each payload lies in its stream.
//!
//! A TCP connection begins with a SYN that the guest sends, be it the first or the answer, so a
//! knock at a closed port is none. One that was open already begins with its first payload.

use relog_introspect::io::{Direction, Endpoints, Piece, Protocol};
use rustc_hash::FxHashMap;

use super::Connection;
use super::sighting::{Headers, Sighting, Tcp, part_of};
use crate::io::{Actor, Seen, Watch};

/// Some bytes of one direction of a connection, as a packet carries them.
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
        let payload = |(sighting, pieces): (Sighting, Vec<Piece>)| {
            let Sighting::Packet(packet) = sighting else {
                self.add(sighting);
                return None;
            };
            let (place, offset) = self.add_packet(&packet)?;
            // Bytes from before the first that was seen belong to no offset.
            let pieces = part_of(&pieces, (-offset).max(0) as usize..packet.length as usize);
            let (direction, offset) = (packet.direction, offset.max(0) as u64);
            (!pieces.is_empty()).then(|| Payload {
                connection: place + 1,
                direction,
                offset,
                pieces,
            })
        };
        Sighting::all(watch, seen).into_iter().filter_map(payload).collect()
    }

    pub fn add(&mut self, sighting: Sighting) {
        match sighting {
            Sighting::Packet(packet) => _ = self.add_packet(&packet),
            Sighting::Use(endpoints, user) => self.note_user(endpoints, user),
            Sighting::Accept(endpoints, opener) => {
                if let Some(&place) = self.current.get(&endpoints) {
                    self.flows[place].opener = Some(opener);
                }
            }
            Sighting::Gap => self.current.clear(),
        }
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

    /// The id of the newest connection with these addresses.
    pub fn find(&self, endpoints: &Endpoints) -> Option<usize> {
        self.current.get(endpoints).map(|place| place + 1)
    }

    /// A connection, without its lengths.
    pub fn get(&self, id: usize) -> &Connection {
        &self.flows[id - 1].connection
    }

    /// Where the byte with this sequence number lies in what a TCP connection has received.
    pub fn received_offset(&self, id: usize, sequence: u32) -> Option<u64> {
        self.flows[id - 1].incoming.offset(sequence)?.try_into().ok()
    }

    fn note_user(&mut self, endpoints: Endpoints, user: Actor) {
        match (self.current.get(&endpoints), endpoints.protocol) {
            (Some(&place), _) => _ = self.flows[place].connection.owner.get_or_insert(user),
            (None, Protocol::Udp) => {
                self.port_users.entry(endpoints.local.port()).or_insert(user);
            }
            (None, Protocol::Tcp) => _ = self.early_users.entry(endpoints).or_insert(user),
        }
    }

    /// Returns the place of the packet's flow, and the offset of its payload.
    fn add_packet(&mut self, packet: &Headers) -> Option<(usize, i64)> {
        let (place, offset) = match packet.tcp {
            Some(tcp) => self.add_segment(packet, tcp)?,
            None => {
                let known = self.current.get(&packet.endpoints).copied();
                let place = known.unwrap_or_else(|| self.begin(packet));
                (place, self.flows[place].streams(packet.direction).0.length as i64)
            }
        };
        if packet.length > 0 {
            let (stream, _) = self.flows[place].streams(packet.direction);
            stream.length = stream.length.max(packet.length.saturating_add_signed(offset));
        }
        Some((place, offset))
    }

    fn add_segment(&mut self, packet: &Headers, tcp: Tcp) -> Option<(usize, i64)> {
        let known = self.current.get(&packet.endpoints).copied();
        let place = match (tcp.syn, packet.direction, known) {
            (true, Direction::Out, Some(place))
                if self.flows[place].outgoing.first == Some(tcp.sequence) =>
            {
                place
            }
            (true, Direction::Out, _) => {
                self.early_users.remove(&packet.endpoints);
                self.begin(packet)
            }
            (true, Direction::In, _) if tcp.acknowledged.is_none() => return None,
            (_, _, Some(place)) => place,
            (false, _, None) if packet.length > 0 => self.begin(packet),
            (_, _, None) => return None,
        };
        let flow = &mut self.flows[place];
        let (stream, opposite) = flow.streams(packet.direction);
        opposite.first = opposite.first.or(tcp.acknowledged.filter(|_| !tcp.rst));
        stream.first.get_or_insert(tcp.sequence);
        stream.is_closed |= tcp.fin;
        let offset = stream.offset(tcp.sequence)?;
        if tcp.rst || stream.is_closed && opposite.is_closed {
            flow.connection.end.get_or_insert(packet.at);
        }
        Some((place, offset))
    }

    fn begin(&mut self, packet: &Headers) -> usize {
        let endpoints = packet.endpoints;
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
            start: packet.at,
            end: None,
            received: 0,
            sent: 0,
            peer: peer.map(|peer| peer + 1),
        };
        self.flows.push(Flow {
            connection,
            incoming: Stream::default(),
            outgoing: Stream::default(),
            opener: packet.opener.clone(),
        });
        self.current.insert(endpoints, place);
        place
    }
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
