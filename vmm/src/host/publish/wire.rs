//! The cable between the stack and the guest's card, as a smoltcp device.

use std::sync::mpsc::{Receiver, TryRecvError};

use relog_devices::Input;
use smoltcp::phy::{Checksum, Device, DeviceCapabilities, RxToken, TxToken};
use smoltcp::time::Instant;

use crate::host::inbox::Post;

/// The MTU and an Ethernet header.
pub(super) const MAX_FRAME: usize = super::MTU as usize + 14;

pub(super) struct Wire {
    from_guest: Receiver<Vec<u8>>,
    to_guest: ToGuest,
    /// Whether the guest is gone and its last frame has been received.
    pub unplugged: bool,
}

pub(super) struct ToGuest {
    network: u8,
    post: Post,
}

pub(super) struct Received(Vec<u8>);

impl Wire {
    pub fn new(from_guest: Receiver<Vec<u8>>, network: u8, post: Post) -> Self {
        Self { from_guest, to_guest: ToGuest { network, post }, unplugged: false }
    }
}

impl Device for Wire {
    type RxToken<'a> = Received;
    type TxToken<'a> = &'a ToGuest;

    fn receive(&mut self, _: Instant) -> Option<(Received, &ToGuest)> {
        let frame = self.from_guest.try_recv();
        self.unplugged = frame == Err(TryRecvError::Disconnected);
        Some((Received(frame.ok()?), &self.to_guest))
    }

    fn transmit(&mut self, _: Instant) -> Option<&ToGuest> {
        Some(&self.to_guest)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = MAX_FRAME;
        // The guest leaves its checksums unfinished, since nothing here can damage a frame.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

impl RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl TxToken for &ToGuest {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let mut bytes = vec![0; length];
        let result = fill(&mut bytes);
        self.post.send(Input::Frame { network: self.network, bytes });
        result
    }
}
