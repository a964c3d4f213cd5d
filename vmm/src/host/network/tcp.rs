//! The guest's TCP connections, each of which ends in smoltcp and goes on in a socket of the host.
//!
//! When the guest opens one, its first segment is held until the host's socket has connected or
//! failed. So `connect` in the guest tells the truth: smoltcp accepts the segment if it has been
//! given a socket for it, and answers with a reset if not.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::socket::tcp::Socket;
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::IpCidr;

use super::connection::{self, Connection};
use super::notices::Notices;
use super::poller::Poller;
use super::wire::Wire;
use super::{GATEWAY, GUEST_ADDRESS, NETMASK, OWN_MAC};

const FIRST_SOURCE_PORT: u16 = 1024;
/// Well below the number of source ports, so that a free one is always near.
const MAX_CONNECTIONS: usize = 32 << 10;
/// How long to leave clients waiting after the host refused to accept one.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The guest's end of a connection, and the other end as the guest knows it.
pub(super) type Ends = (SocketAddrV4, SocketAddrV4);

pub(super) struct Listener {
    pub socket: TcpListener,
    pub guest_port: u16,
}

struct Relay {
    ends: Ends,
    connection: Connection,
    handle: SocketHandle,
}

/// A connection that the guest waits for.
struct Attempt {
    ends: Ends,
    stream: TcpStream,
    first_segment: Vec<u8>,
}

pub(super) struct Tcp {
    interface: Interface,
    sockets: SocketSet<'static>,
    listeners: Vec<Listener>,
    relays: HashMap<RawFd, Relay>,
    attempts: HashMap<RawFd, Attempt>,
    /// The ends of `relays` and of `attempts`.
    in_use: HashSet<Ends>,
    max_connections: usize,
    last_source_port: u16,
    accept_from: Instant,
    started: std::time::Instant,
}

impl Tcp {
    pub fn new(wire: &mut Wire, listeners: Vec<Listener>, max_connections: usize) -> Self {
        let mut config = Config::new(OWN_MAC.into());
        config.random_seed = fastrand::u64(..);
        let mut interface = Interface::new(config, wire, Instant::ZERO);
        let network = IpCidr::new(GATEWAY.into(), NETMASK.to_bits().count_ones() as u8);
        interface.update_ip_addrs(|addresses| addresses.extend([network]));
        interface.set_any_ip(true);
        Self {
            interface,
            sockets: SocketSet::new(Vec::new()),
            listeners,
            relays: HashMap::new(),
            attempts: HashMap::new(),
            in_use: HashSet::new(),
            max_connections: max_connections.min(MAX_CONNECTIONS),
            last_source_port: u16::MAX,
            accept_from: Instant::ZERO,
            started: std::time::Instant::now(),
        }
    }

    /// Time on a clock that never jumps.
    fn now(&self) -> Instant {
        Instant::ZERO + self.started.elapsed().into()
    }

    /// How soon [`turn`](Self::turn) has work even if nothing arrives.
    pub fn delay(&mut self) -> Option<std::time::Duration> {
        let now = self.now();
        let pause = Some(self.accept_from).filter(|&end| end > now);
        let deadline = self.interface.poll_at(now, &self.sockets).into_iter().chain(pause).min()?;
        Some((deadline.max(now) - now).into())
    }

    pub fn knows(&self, ends: &Ends) -> bool {
        self.in_use.contains(ends)
    }

    /// Whether a socket of the host has yet to take something that the guest sent.
    pub fn has_backlog(&self) -> bool {
        self.relays.values().any(|relay| relay.connection.has_backlog())
    }

    pub fn stop_listening(&mut self) {
        self.listeners.clear();
    }

    /// Gives smoltcp a frame of the guest.
    pub fn receive(&mut self, frame: Vec<u8>, wire: &mut Wire) {
        wire.for_tcp = Some(frame);
        self.interface.poll_ingress_single(self.now(), wire, &mut self.sockets);
    }

    /// Takes a first segment that the guest has sent again, unless the first copy is still held.
    pub fn receive_repeat(&mut self, ends: Ends, frame: Vec<u8>, wire: &mut Wire) {
        if self.attempts.values().all(|attempt| attempt.ends != ends) {
            self.receive(frame, wire);
        }
    }

    /// Starts to connect to `target` for the guest, or else refuses the guest.
    pub fn open(
        &mut self,
        ends: Ends,
        first_segment: Vec<u8>,
        target: SocketAddr,
        wire: &mut Wire,
        poller: &Poller,
        notices: &mut Notices,
    ) {
        if self.has_room(notices)
            && let Ok(stream) = start_connecting(target)
            && poller.watch_changes(&stream).is_ok()
        {
            self.in_use.insert(ends);
            self.attempts.insert(stream.as_raw_fd(), Attempt { ends, stream, first_segment });
        } else {
            self.receive(first_segment, wire);
        }
    }

    /// Notes that `socket` has stirred, if it is one of these.
    pub fn notice(&mut self, socket: RawFd, wire: &mut Wire) {
        if let Some(relay) = self.relays.get_mut(&socket) {
            relay.connection.wake();
        } else if let Some(Attempt { ends, stream, first_segment }) = self.attempts.remove(&socket)
        {
            self.in_use.remove(&ends);
            let mut guest = connection::guest_socket();
            if stream.peer_addr().is_ok() && guest.listen(ends.1).is_ok() {
                self.add_relay(ends, stream, guest);
            }
            self.receive(first_segment, wire);
        }
    }

    /// Moves everything that can move without waiting.
    pub fn turn(&mut self, wire: &mut Wire, poller: &Poller, notices: &mut Notices) {
        let now = self.now();
        while self.interface.poll_egress(now, wire, &mut self.sockets) != PollResult::None {}
        self.relays.retain(|_, relay| {
            let over = relay.connection.pump(self.sockets.get_mut(relay.handle));
            if over {
                self.sockets.remove(relay.handle);
                self.in_use.remove(&relay.ends);
            }
            !over
        });
        self.accept(poller, notices);
    }

    fn has_room(&self, notices: &mut Notices) -> bool {
        let most = self.max_connections;
        let is_full = self.in_use.len() >= most;
        if is_full {
            let remedy = if most < MAX_CONNECTIONS { "; ulimit -Hn sets that limit" } else { "" };
            notices.give(format!("the guest has {most} connections and can have no more{remedy}"));
        }
        !is_full
    }

    /// Clients that there is no room for wait in the listening socket's backlog.
    fn accept(&mut self, poller: &Poller, notices: &mut Notices) {
        for index in 0..self.listeners.len() {
            while self.has_room(notices) && self.now() >= self.accept_from {
                let Listener { ref socket, guest_port } = self.listeners[index];
                match socket.accept() {
                    Ok((client, _)) => self.connect_to_guest(client, guest_port, poller),
                    Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                    Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
                    Err(_) => self.accept_from = self.now() + ACCEPT_PAUSE,
                }
            }
        }
    }

    /// Opens a connection to the guest for `client`, or else drops the client.
    fn connect_to_guest(&mut self, client: TcpStream, guest_port: u16, poller: &Poller) {
        let ends = self.free_ends(SocketAddrV4::new(GUEST_ADDRESS, guest_port));
        let mut guest = connection::guest_socket();
        if guest.connect(self.interface.context(), ends.0, ends.1).is_ok()
            && poller.watch_changes(&client).is_ok()
        {
            self.add_relay(ends, client, guest);
        }
    }

    /// Ports are used in turn, so that the guest has forgotten one before it comes round again.
    fn free_ends(&mut self, guest: SocketAddrV4) -> Ends {
        loop {
            let port = self.last_source_port.checked_add(1).unwrap_or(FIRST_SOURCE_PORT);
            self.last_source_port = port;
            let ends = (guest, SocketAddrV4::new(GATEWAY, port));
            if !self.knows(&ends) {
                return ends;
            }
        }
    }

    fn add_relay(&mut self, ends: Ends, stream: TcpStream, guest: Socket<'static>) {
        let key = stream.as_raw_fd();
        if let Ok(connection) = Connection::new(stream) {
            self.in_use.insert(ends);
            self.relays.insert(key, Relay { ends, connection, handle: self.sockets.add(guest) });
        }
    }
}

fn start_connecting(target: SocketAddr) -> io::Result<TcpStream> {
    let family = if target.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    match rustix::net::connect(&socket, &target) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(cause) => Err(cause.into()),
    }
}
