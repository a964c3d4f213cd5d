//! Relays datagrams. Each flow has a connected socket, so only its remote end can answer.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use super::notices::Notices;
use super::packet::{Flow, MAX_DATAGRAM};
use super::poller::Poller;
use super::wire::Wire;

/// A flow that has been silent for this long has most likely ended.
const IDLE: Duration = Duration::from_secs(120);
/// The most datagrams that one flow brings in one turn, so that a flood holds up nothing else.
const DATAGRAMS_A_TURN: usize = 64;

struct Relay {
    flow: Flow,
    socket: UdpSocket,
    last_used: Instant,
}

pub(super) struct Udp {
    relays: HashMap<RawFd, Relay>,
    flows: HashMap<Flow, RawFd>,
    max_flows: usize,
    buffer: Vec<u8>,
}

impl Udp {
    pub fn new(max_flows: usize) -> Self {
        let buffer = vec![0; MAX_DATAGRAM];
        Self { relays: HashMap::new(), flows: HashMap::new(), max_flows, buffer }
    }

    pub fn knows(&self, flow: &Flow) -> bool {
        self.flows.contains_key(flow)
    }

    /// Makes `flow` lead to `target`.
    pub fn open(
        &mut self,
        flow: Flow,
        target: SocketAddr,
        poller: &Poller,
        notices: &mut Notices,
    ) -> io::Result<()> {
        if self.relays.len() >= self.max_flows {
            self.forget_oldest(notices);
        }
        let any: IpAddr = match target {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(target)?;
        socket.set_nonblocking(true)?;
        poller.watch_input(&socket)?;
        self.flows.insert(flow, socket.as_raw_fd());
        self.relays.insert(socket.as_raw_fd(), Relay { flow, socket, last_used: Instant::now() });
        Ok(())
    }

    /// Nothing marks the end of a flow, so each is kept until its place is needed.
    fn forget_oldest(&mut self, notices: &mut Notices) {
        let oldest = self.relays.iter().min_by_key(|(_, relay)| relay.last_used);
        let Some((&key, relay)) = oldest else { return };
        if relay.last_used.elapsed() < IDLE {
            let most = self.max_flows;
            notices.give(format!("the guest has {most} UDP flows; each new one ends the oldest"));
        }
        self.flows.remove(&relay.flow);
        self.relays.remove(&key);
    }

    /// Sends a datagram of the guest, which is refused unless its flow is open.
    pub fn send(&mut self, flow: Flow, payload: &[u8], wire: &Wire) {
        let Some(relay) = self.flows.get(&flow).and_then(|key| self.relays.get_mut(key)) else {
            return wire.send(flow.port_unreachable());
        };
        relay.last_used = Instant::now();
        // A full buffer loses the datagram, as a congested network would.
        if relay.socket.send(payload).is_err_and(|cause| cause.kind() != ErrorKind::WouldBlock) {
            wire.send(flow.port_unreachable());
        }
    }

    /// Gives the guest what has arrived on `socket`, if that is one of these.
    pub fn receive(&mut self, socket: RawFd, wire: &Wire) {
        let Some(relay) = self.relays.get_mut(&socket) else { return };
        relay.last_used = Instant::now();
        for _ in 0..DATAGRAMS_A_TURN {
            match relay.socket.recv(&mut self.buffer) {
                Ok(length) => wire.send(relay.flow.datagram(&self.buffer[..length])),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return,
                Err(_) => wire.send(relay.flow.port_unreachable()),
            }
        }
    }
}
