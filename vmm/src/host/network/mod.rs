//! The guest's private network, which leads to the host's sockets without privileges.
//!
//! ```text
//!                     +-- tcp (smoltcp) <--> a socket for each connection, published or allowed
//!  card <--> stack ---+-- udp           <--> a socket for each flow
//!                     +-- dhcp, dns     <--> the host's resolver
//! ```
//!
//! No packet of the guest leaves this process: only the bytes that it carries do, through an
//! ordinary socket. Every such socket is connected to an address that [`policy`] gave, and a name
//! is looked up only if the policy permits it.

mod allow;
mod connection;
mod dhcp;
mod dns;
mod notices;
mod packet;
mod policy;
mod poller;
mod resolver;
mod stack;
mod tcp;
mod udp;
mod wire;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::mpsc::{SyncSender, sync_channel};

use relog_devices::NetworkConfig;
use smoltcp::wire::EthernetAddress;

use super::inbox::Post;
use super::wakeup::Wakeup;
use super::{Error, Link, Publish, Worker};
pub use allow::Allow;
use policy::Policy;
use stack::Stack;
use tcp::Listener;
use wire::Wire;

const GUEST_MAC: [u8; 6] = [0x52, 0x54, 0x00, 0x12, 0x34, 0x56];
const OWN_MAC: EthernetAddress = EthernetAddress([0x52, 0x55, 0x0a, 0x00, 0x02, 0x02]);
/// The guest's router, which also stands for the host's loopback.
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);
const DNS_PORT: u16 = 53;
/// Jumbo frames, because the guest's kernel pays for every packet.
const MTU: u16 = 9000;
/// The most frames that wait for the stack.
const MAX_QUEUED_FRAMES: usize = 2048;
const LISTEN_BACKLOG: i32 = 4096;

/// The thread that runs the stack. It winds down when this is dropped.
pub(super) struct PrivateNetwork {
    frames: Option<SyncSender<Vec<u8>>>,
    wakeup: Wakeup,
    _thread: Worker,
}

impl PrivateNetwork {
    /// Starts the network of the guest's first card, which may hold `sockets` sockets at once.
    pub fn start(
        ports: &[Publish],
        allowed: &[Allow],
        sockets: usize,
        post: Post,
    ) -> Result<Self, Error> {
        let listeners = ports.iter().map(listen).collect::<Result<_, _>>()?;
        let mut policy = Policy::new(allowed, resolver::name_server());
        resolver::look_up_allowed(allowed, &mut policy)?;
        let (frames, from_guest) = sync_channel(MAX_QUEUED_FRAMES);
        let (wire, wakeup) = (Wire::new(from_guest, post), Wakeup::new()?);
        let stack = Stack::new(wire, listeners, policy, sockets, wakeup.clone())?;
        let thread = Worker::spawn("network", move || stack.run())?;
        Ok(Self { frames: Some(frames), wakeup, _thread: thread })
    }
}

impl Link for PrivateNetwork {
    fn config(&self) -> NetworkConfig {
        NetworkConfig { mac: GUEST_MAC, mtu: MTU, skip_checksums: true }
    }

    fn send(&self, frame: Vec<u8>) {
        if frame.len() <= wire::MAX_FRAME
            && self.frames.as_ref().is_some_and(|frames| frames.try_send(frame).is_ok())
        {
            self.wakeup.signal();
        }
    }
}

impl Drop for PrivateNetwork {
    fn drop(&mut self) {
        self.frames = None;
        self.wakeup.signal();
    }
}

fn listen(port: &Publish) -> Result<Listener, Error> {
    let bound = TcpListener::bind(port.host).and_then(|socket| {
        rustix::net::listen(&socket, LISTEN_BACKLOG)?;
        socket.set_nonblocking(true)?;
        Ok(Listener { socket, guest_port: port.guest_port })
    });
    bound.map_err(|cause| match cause.kind() {
        ErrorKind::AddrInUse => Error::PortInUse(port.host),
        _ => Error::Listen { address: port.host, cause },
    })
}
