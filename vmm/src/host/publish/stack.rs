//! The loop that accepts clients, runs smoltcp and relays every connection.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp;
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{EthernetAddress, IpCidr};

use super::connection::{self, Connection};
use super::wire::Wire;
use crate::host::wakeup::Wakeup;

const OWN_MAC: [u8; 6] = [0x52, 0x55, 0x0a, 0x00, 0x02, 0x02];
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const PREFIX_LENGTH: u8 = 24;
const FIRST_SOURCE_PORT: u16 = 1024;
/// Further clients wait in the listening socket's backlog.
const MAX_CONNECTIONS: usize = 512;
/// How long clients get to take what the guest sent before it stopped.
const WIND_DOWN: Duration = Duration::from_secs(1);
/// How long to leave clients waiting after the host refused to accept one.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Listener {
    pub socket: TcpListener,
    pub guest_port: u16,
}

struct Relay {
    connection: Connection,
    handle: SocketHandle,
    source_port: u16,
}

pub(super) struct Stack {
    wire: Wire,
    wakeup: Wakeup,
    interface: Interface,
    sockets: SocketSet<'static>,
    listeners: Vec<Listener>,
    relays: Vec<Relay>,
    last_source_port: u16,
    accept_from: Instant,
    started: std::time::Instant,
}

impl Stack {
    pub fn new(mut wire: Wire, listeners: Vec<Listener>, wakeup: Wakeup) -> Self {
        let mut config = Config::new(EthernetAddress(OWN_MAC).into());
        config.random_seed = fastrand::u64(..);
        let mut interface = Interface::new(config, &mut wire, Instant::ZERO);
        interface.update_ip_addrs(|addresses| {
            addresses.extend([IpCidr::new(OWN_ADDRESS.into(), PREFIX_LENGTH)]);
        });
        Self {
            wire,
            wakeup,
            interface,
            sockets: SocketSet::new(Vec::new()),
            listeners,
            relays: Vec::new(),
            last_source_port: u16::MAX,
            accept_from: Instant::ZERO,
            started: std::time::Instant::now(),
        }
    }

    pub fn run(mut self) {
        loop {
            self.turn();
            if self.wire.unplugged {
                break;
            }
            let now = self.now();
            let timer = self.interface.poll_at(now, &self.sockets);
            let pause = Some(self.accept_from).filter(|&end| end > now);
            self.wait(timer.into_iter().chain(pause).min());
        }
        self.listeners.clear();
        let end = self.now() + WIND_DOWN;
        loop {
            self.turn();
            if self.now() >= end || !self.relays.iter().any(|relay| relay.connection.has_backlog())
            {
                break;
            }
            self.wait(Some(end));
        }
    }

    /// Time on a clock that never jumps.
    fn now(&self) -> Instant {
        Instant::ZERO + self.started.elapsed().into()
    }

    /// Moves everything that can move without waiting.
    fn turn(&mut self) {
        self.wakeup.clear();
        self.interface.poll(self.now(), &mut self.wire, &mut self.sockets);
        self.relays.retain_mut(|relay| {
            let over = relay.connection.pump(self.sockets.get_mut(relay.handle));
            if over {
                self.sockets.remove(relay.handle);
            }
            !over
        });
        self.accept();
    }

    fn is_accepting(&self) -> bool {
        self.relays.len() < MAX_CONNECTIONS && self.now() >= self.accept_from
    }

    fn accept(&mut self) {
        for index in 0..self.listeners.len() {
            while self.is_accepting() {
                let Listener { ref socket, guest_port } = self.listeners[index];
                match socket.accept() {
                    Ok((client, _)) => self.connect(client, guest_port),
                    Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                    Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
                    Err(_) => self.accept_from = self.now() + ACCEPT_PAUSE,
                }
            }
        }
    }

    /// Opens a connection to the guest for `client`, or else drops the client.
    fn connect(&mut self, client: TcpStream, guest_port: u16) {
        let source_port = self.free_source_port();
        let mut socket = connection::guest_socket();
        if socket
            .connect(self.interface.context(), (GUEST_ADDRESS, guest_port), source_port)
            .is_ok()
            && let Ok(connection) = Connection::new(client)
        {
            self.relays.push(Relay { connection, handle: self.sockets.add(socket), source_port });
        }
    }

    /// Ports are used in turn, so that the guest has forgotten one before it comes round again.
    fn free_source_port(&mut self) -> u16 {
        loop {
            let port = self.last_source_port.checked_add(1).unwrap_or(FIRST_SOURCE_PORT);
            self.last_source_port = port;
            if self.relays.iter().all(|relay| relay.source_port != port) {
                return port;
            }
        }
    }

    /// Sleeps until a frame, a client or `deadline` arrives.
    fn wait(&self, deadline: Option<Instant>) {
        let mut waits = vec![PollFd::new(&self.wakeup, PollFlags::IN)];
        if self.is_accepting() {
            let sockets = self.listeners.iter().map(|listener| &listener.socket);
            waits.extend(sockets.map(|socket| PollFd::new(socket, PollFlags::IN)));
        }
        waits.extend(self.relays.iter().filter_map(|relay| {
            relay.connection.interest(self.sockets.get::<tcp::Socket>(relay.handle))
        }));
        let now = self.now();
        let timeout = deadline.and_then(|deadline| {
            Timespec::try_from(std::time::Duration::from(deadline.max(now) - now)).ok()
        });
        // If this is interrupted, the caller takes a turn early.
        let _ = poll(&mut waits, timeout.as_ref());
    }
}
