//! Relays one connection between a smoltcp socket that leads to the guest and a socket of the host,
//! which leads to the *peer*.
//!
//! Each direction ends by itself, and a reset at either end resets the other.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};

use smoltcp::socket::tcp::{RecvError, Socket, SocketBuffer, State};
use smoltcp::time::Duration;

const BUFFER_SIZE: usize = 64 << 10;
/// How long a peer waits for a guest that does not answer, which may still be booting.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(120);

/// A socket that adds no delay of its own.
pub(super) fn guest_socket() -> Socket<'static> {
    let buffer = || SocketBuffer::new(vec![0; BUFFER_SIZE]);
    let mut socket = Socket::new(buffer(), buffer());
    socket.set_nagle_enabled(false);
    socket.set_ack_delay(None);
    socket.set_timeout(Some(CONNECT_TIMEOUT));
    socket
}

pub(super) struct Connection {
    peer: TcpStream,
    /// What the guest sent and the peer has yet to take.
    backlog: Vec<u8>,
    /// Whether the guest has ended its direction in good order.
    guest_finished: bool,
    /// Whether that end has been passed on to the peer.
    shut_down: bool,
    peer_failed: bool,
    /// Whether the peer had nothing to read, and has not stirred since.
    drained: bool,
    /// Whether the peer had no room to write, and has not stirred since.
    congested: bool,
}

impl Connection {
    pub fn new(peer: TcpStream) -> io::Result<Self> {
        peer.set_nonblocking(true)?;
        peer.set_nodelay(true)?;
        Ok(Self {
            peer,
            backlog: Vec::new(),
            guest_finished: false,
            shut_down: false,
            peer_failed: false,
            drained: false,
            congested: false,
        })
    }

    /// Notes that the peer's socket has stirred.
    pub fn wake(&mut self) {
        self.drained = false;
        self.congested = false;
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Moves bytes both ways, and returns whether the connection is over.
    pub fn pump(&mut self, guest: &mut Socket) -> bool {
        match guest.state() {
            // The stack has had a turn since the abort, in which it sent the reset.
            _ if self.peer_failed => return true,
            // The guest gave up during the handshake.
            State::Listen => return true,
            State::SynSent | State::SynReceived => {}
            _ => guest.set_timeout(None),
        }
        if self.pump_to_peer(guest).and_then(|()| self.pump_to_guest(guest)).is_err() {
            self.peer_failed = true;
            self.backlog.clear();
            guest.abort();
            return false;
        }
        !guest.is_open() && !self.has_backlog()
    }

    fn pump_to_peer(&mut self, guest: &mut Socket) -> io::Result<()> {
        loop {
            // A closed socket forgets its bytes after a while, so take them all then.
            if !self.has_backlog() || !guest.is_open() {
                self.collect(guest);
            }
            if !self.has_backlog() || self.congested {
                break;
            }
            match unless_blocked(self.peer.write(&self.backlog))? {
                Some(written) => drop(self.backlog.drain(..written)),
                None => self.congested = true,
            }
        }
        if self.guest_finished && !self.has_backlog() && !self.shut_down {
            self.shut_down = true;
            self.peer.shutdown(Shutdown::Write)?;
        }
        Ok(())
    }

    fn collect(&mut self, guest: &mut Socket) {
        loop {
            let taken = guest.recv(|bytes| {
                self.backlog.extend_from_slice(bytes);
                (bytes.len(), bytes.len())
            });
            self.guest_finished |= taken == Err(RecvError::Finished);
            if !matches!(taken, Ok(1..)) {
                return;
            }
        }
    }

    fn pump_to_guest(&mut self, guest: &mut Socket) -> io::Result<()> {
        while guest.can_send() && !self.drained {
            let read = guest.send(|room| {
                let read = self.peer.read(room);
                (*read.as_ref().unwrap_or(&0), read)
            });
            match unless_blocked(read.map_err(io::Error::other)?)? {
                Some(0) => guest.close(),
                Some(_) => {}
                None => self.drained = true,
            }
        }
        Ok(())
    }
}

impl Drop for Connection {
    /// Resets the peer unless it got everything, so that it cannot take a part for the whole.
    fn drop(&mut self) {
        if !self.shut_down {
            let at_once = Some(std::time::Duration::ZERO);
            let _ = rustix::net::sockopt::set_socket_linger(&self.peer, at_once);
        }
    }
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
