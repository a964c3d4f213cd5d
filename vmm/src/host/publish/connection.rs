//! Relays one connection between a client's socket and a smoltcp socket that leads to the guest.
//!
//! Each direction ends by itself, and a reset at either end resets the other.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};

use rustix::event::{PollFd, PollFlags};
use smoltcp::socket::tcp::{RecvError, Socket, SocketBuffer, State};
use smoltcp::time::Duration;

const BUFFER_SIZE: usize = 64 << 10;
/// How long a client waits for a guest that does not answer, which may still be booting.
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
    client: TcpStream,
    /// What the guest sent and the client has yet to take.
    backlog: Vec<u8>,
    /// Whether the guest has ended its direction in good order.
    guest_finished: bool,
    /// Whether that end has been passed on to the client.
    shut_down: bool,
    client_failed: bool,
}

impl Connection {
    pub fn new(client: TcpStream) -> io::Result<Self> {
        client.set_nonblocking(true)?;
        client.set_nodelay(true)?;
        Ok(Self {
            client,
            backlog: Vec::new(),
            guest_finished: false,
            shut_down: false,
            client_failed: false,
        })
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Moves bytes both ways, and returns whether the connection is over.
    pub fn pump(&mut self, guest: &mut Socket) -> bool {
        if self.client_failed {
            // The stack has had a turn since the abort, in which it sent the reset.
            return true;
        }
        if guest.state() != State::SynSent {
            guest.set_timeout(None);
        }
        if self.pump_to_client(guest).and_then(|()| self.pump_to_guest(guest)).is_err() {
            self.client_failed = true;
            self.backlog.clear();
            guest.abort();
            return false;
        }
        !guest.is_open() && !self.has_backlog()
    }

    /// What to wait for on the client's socket, if anything.
    pub fn interest(&self, guest: &Socket) -> Option<PollFd<'_>> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, guest.can_send());
        flags.set(PollFlags::OUT, self.has_backlog());
        (!flags.is_empty()).then(|| PollFd::new(&self.client, flags))
    }

    fn pump_to_client(&mut self, guest: &mut Socket) -> io::Result<()> {
        loop {
            // A closed socket forgets its bytes after a while, so take them all then.
            if !self.has_backlog() || !guest.is_open() {
                self.collect(guest);
            }
            if !self.has_backlog() {
                break;
            }
            let Some(written) = unless_blocked(self.client.write(&self.backlog))? else { break };
            self.backlog.drain(..written);
        }
        if self.guest_finished && !self.has_backlog() && !self.shut_down {
            self.shut_down = true;
            self.client.shutdown(Shutdown::Write)?;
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
        while guest.can_send() {
            let read = guest.send(|room| {
                let read = self.client.read(room);
                (*read.as_ref().unwrap_or(&0), read)
            });
            match unless_blocked(read.map_err(io::Error::other)?)? {
                Some(0) => guest.close(),
                Some(_) => {}
                None => break,
            }
        }
        Ok(())
    }
}

impl Drop for Connection {
    /// Resets the client unless it got everything, so that it cannot take a part for the whole.
    fn drop(&mut self) {
        if !self.shut_down {
            let at_once = Some(std::time::Duration::ZERO);
            let _ = rustix::net::sockopt::set_socket_linger(&self.client, at_once);
        }
    }
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
