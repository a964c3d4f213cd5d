//! Forwards TCP ports to the guest without privileges.
//!
//! The guest's card is cabled to a TCP stack (smoltcp) in this process. For each client that
//! connects to a published port, the stack connects to the guest and relays the bytes. It listens
//! on nothing and routes nothing, so the guest cannot open a connection to anywhere.

mod connection;
mod stack;
mod wire;

use std::io::ErrorKind;
use std::net::TcpListener;
use std::sync::mpsc::{SyncSender, sync_channel};

use relog_devices::NetworkConfig;

use super::inbox::Post;
use super::wakeup::Wakeup;
use super::{Error, Link, Publish, Worker};
use stack::{Listener, Stack};
use wire::Wire;

const GUEST_MAC: [u8; 6] = [0x52, 0x54, 0x00, 0x12, 0x34, 0x56];
/// Jumbo frames, because the guest's kernel pays for every packet.
const MTU: u16 = 9000;
/// The most frames that wait for the stack.
const MAX_QUEUED_FRAMES: usize = 2048;
const LISTEN_BACKLOG: i32 = 4096;

/// The thread that runs the stack. It winds down when this is dropped.
pub(super) struct Publisher {
    frames: Option<SyncSender<Vec<u8>>>,
    wakeup: Wakeup,
    _thread: Worker,
}

impl Publisher {
    pub fn start(ports: &[Publish], network: u8, post: Post) -> Result<Self, Error> {
        let listeners = ports.iter().map(listen).collect::<Result<_, _>>()?;
        let (frames, from_guest) = sync_channel(MAX_QUEUED_FRAMES);
        let wakeup = Wakeup::new()?;
        let (wire, alarm) = (Wire::new(from_guest, network, post), wakeup.clone());
        let thread = Worker::spawn("publish", move || Stack::new(wire, listeners, alarm).run())?;
        Ok(Self { frames: Some(frames), wakeup, _thread: thread })
    }
}

impl Link for Publisher {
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

impl Drop for Publisher {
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
