//! The cable between the stack and the guest's card, also as a smoltcp device.

use std::sync::mpsc::{Receiver, TryRecvError};

use relog_devices::Input;
use smoltcp::phy::{Checksum, Device, DeviceCapabilities, RxToken, TxToken};
use smoltcp::time::Instant;

use crate::host::inbox::Post;

/// The MTU and an Ethernet header.
pub(super) const MAX_FRAME: usize = super::MTU as usize + 14;

pub(super) struct Wire {
    from_guest: Receiver<Vec<u8>>,
    to_guest: Post,
    /// The frame that smoltcp receives next. It gets only those that the stack has looked at.
    pub for_tcp: Option<Vec<u8>>,
    /// Whether the guest is gone and its last frame has been taken.
    pub unplugged: bool,
}

pub(super) struct Received(Vec<u8>);

impl Wire {
    pub fn new(from_guest: Receiver<Vec<u8>>, to_guest: Post) -> Self {
        Self { from_guest, to_guest, for_tcp: None, unplugged: false }
    }

    /// The next frame that the guest has sent.
    pub fn take(&mut self) -> Option<Vec<u8>> {
        let frame = self.from_guest.try_recv();
        self.unplugged = frame == Err(TryRecvError::Disconnected);
        frame.ok()
    }

    /// Sends the guest a frame, waiting while it is far behind.
    pub fn send(&self, bytes: Vec<u8>) {
        self.to_guest.send(Input::Frame { network: 0, bytes });
    }
}

impl Device for Wire {
    type RxToken<'a> = Received;
    type TxToken<'a> = &'a Wire;

    fn receive(&mut self, _: Instant) -> Option<(Received, &Wire)> {
        Some((Received(self.for_tcp.take()?), self))
    }

    fn transmit(&mut self, _: Instant) -> Option<&Wire> {
        Some(self)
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

impl TxToken for &Wire {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let mut bytes = vec![0; length];
        let result = fill(&mut bytes);
        self.send(bytes);
        result
    }
}
