//! The addresses of sockets, and the bytes of packets.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use relog_cpu::VirtAddr;
use serde::{Deserialize, Serialize};

use super::{File, IoView, Piece};
use crate::kernel::field;

/// A fragment of a packet is a pointer to a page, a length and an offset.
const FRAGMENT_SIZE: u32 = 16;
/// No packet has more bytes, and no list more packets.
const LONGEST: usize = 1 << 20;
const MOST_LISTED: usize = 4096;

/// A transport protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        })
    }
}

/// The addresses of a socket. A port is zero until it is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Endpoints {
    /// Its protocol.
    pub protocol: Protocol,
    /// Its own address.
    pub local: SocketAddr,
    /// The other end's.
    pub remote: SocketAddr,
}

impl fmt::Display for Endpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { protocol, local, remote } = self;
        match remote.port() {
            0 => write!(f, "{protocol}:[{local}]"),
            _ => write!(f, "{protocol}:[{local}->{remote}]"),
        }
    }
}

/// An Ethernet frame in the kernel's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    /// Its bytes, in order.
    pub pieces: Vec<Piece>,
    /// Whether it is on the loopback device, where each packet is sent and then received.
    pub is_loopback: bool,
}

impl IoView<'_> {
    /// The addresses of an open file, if that is a TCP or UDP socket.
    pub fn endpoints(&self, file: File) -> Option<Endpoints> {
        self.sock_endpoints(self.sock(file)?)
    }

    /// The addresses of the socket that [`Accepts`](super::KernelCall::Accepts) has returned.
    pub fn accepted(&self, result: i64) -> Option<Endpoints> {
        self.sock_endpoints(result as u64)
    }

    pub(super) fn sock_endpoints(&self, sock: u64) -> Option<Endpoints> {
        let (kernel, at) = (&self.kernel, self.at);
        let v4 = |offset| kernel.array::<4>(sock, offset).map(IpAddr::from);
        let v6 =
            |offset| kernel.array::<16>(sock, offset).map(|it| IpAddr::from(it).to_canonical());
        let (local, remote) = match self.u16(sock, at.sock_family)?.into() {
            libc::AF_INET => (v4(at.sock_local)?, v4(at.sock_remote)?),
            libc::AF_INET6 => (v6(at.sock_local_6)?, v6(at.sock_remote_6)?),
            _ => return None,
        };
        let protocol = match self.u16(sock, at.sock_protocol)?.into() {
            libc::IPPROTO_TCP => Protocol::Tcp,
            libc::IPPROTO_UDP => Protocol::Udp,
            _ => return None,
        };
        let local = SocketAddr::new(local, self.u16(sock, at.sock_local_port)?);
        let remote = SocketAddr::new(remote, self.u16(sock, at.sock_remote_port)?.swap_bytes());
        Some(Endpoints { protocol, local, remote })
    }

    /// The sequence number of the next byte that a read from a TCP socket will get.
    pub fn next_to_read(&self, file: File) -> Option<u32> {
        self.kernel.u32(self.sock(file)?, self.at.tcp_next_read)
    }

    /// A `struct sk_buff` whose data starts at the link's header, if the card's link is Ethernet.
    pub(super) fn packet(&self, buffer: u64, card: u64) -> Option<Packet> {
        let is_loopback = match self.u16(card, self.at.card_kind)? {
            libc::ARPHRD_ETHER => false,
            libc::ARPHRD_LOOPBACK => true,
            _ => return None,
        };
        let mut pieces = Vec::new();
        let appended = self.add_own_pieces(buffer, &mut pieces)?;
        for buffer in self.packet_list(appended) {
            self.add_own_pieces(buffer, &mut pieces)?;
        }
        Some(Packet { pieces, is_loopback })
    }

    pub(super) fn packet_list(&self, first: u64) -> impl Iterator<Item = u64> {
        let first = Some(first).filter(|&first| first != 0);
        let next = |&buffer: &u64| self.kernel.pointer(buffer, self.at.packet_next);
        std::iter::successors(first, next).take(MOST_LISTED)
    }

    /// Adds a buffer's own bytes and its fragments. Returns the list of buffers that follow them.
    fn add_own_pieces(&self, buffer: u64, pieces: &mut Vec<Piece>) -> Option<u64> {
        let (kernel, at) = (&self.kernel, self.at);
        let mut add = |start, length: u32| {
            let total = pieces.iter().map(|piece| piece.length).sum::<usize>() + length as usize;
            (total <= LONGEST).then(|| pieces.extend(Piece::split(start, length as usize)))
        };
        let paged = kernel.u32(buffer, at.packet_paged_length)?;
        let data = kernel.translate(VirtAddr(kernel.u64(buffer, at.packet_data)?))?;
        add(data, kernel.u32(buffer, at.packet_length)?.checked_sub(paged)?)?;

        let tail = field(kernel.u64(buffer, at.packet_head)?, kernel.u32(buffer, at.packet_end)?);
        for number in 0..self.u8(tail, at.tail_fragment_count)? {
            let fragment = field(field(tail, at.tail_fragments), FRAGMENT_SIZE * u32::from(number));
            let page = kernel.frame_of(kernel.u64(fragment, 0)?)?.address();
            add(page + kernel.u32(fragment, 12)?.into(), kernel.u32(fragment, 8)?)?;
        }
        kernel.u64(tail, at.tail_packets)
    }
}
