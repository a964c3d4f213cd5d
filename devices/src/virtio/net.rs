//! The network card (virtio 1.2, section 5.1).

use relog_recording::mirror;
use relog_recording::wire::v1;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF,
    VIRTIO_NET_F_MTU, VIRTIO_NET_HDR_F_DATA_VALID,
};

use super::{Broken, Device, Queues};
use crate::{Input, InvalidState, NetworkConfig, Output};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const HEADER_SIZE: usize = 12;
const HEADER_BUFFER_COUNT: usize = 10;
/// The longest frame that any MTU allows, with its Ethernet header and a VLAN tag.
const MAX_FRAME: usize = u16::MAX as usize + 18;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Net {
    index: u8,
    config: NetworkConfig,
    /// A frame that arrived when the driver had too few buffers for it.
    waiting: Option<Vec<u8>>,
}

impl Net {
    pub fn new(index: u8, config: NetworkConfig) -> Self {
        Self { index, config, waiting: None }
    }

    pub fn has_room(&self) -> bool {
        self.waiting.is_none()
    }

    /// Gives `frame` to the driver. Returns false if it has to wait for more buffers.
    fn receive(frame: &[u8], queues: &mut Queues) -> Result<bool, Broken> {
        let mut chains = Vec::new();
        let mut room = 0;
        while room < HEADER_SIZE + frame.len() {
            if !chains.is_empty() && !queues.has_feature(VIRTIO_NET_F_MRG_RXBUF) {
                // Too long for this driver: drop it.
                return queues.put_back(RECEIVE, 1).map(|()| true);
            }
            let Some(chain) = queues.take(RECEIVE)? else {
                return queues.put_back(RECEIVE, chains.len()).map(|()| false);
            };
            room += chain.writable.len();
            chains.push(chain);
        }

        let mut header = [0; HEADER_SIZE];
        if queues.has_feature(VIRTIO_NET_F_GUEST_CSUM) {
            header[0] = VIRTIO_NET_HDR_F_DATA_VALID as u8;
        }
        header[HEADER_BUFFER_COUNT..].copy_from_slice(&(chains.len() as u16).to_le_bytes());
        let packet = [&header, frame].concat();
        let mut written = 0;
        for chain in &chains {
            written += queues.fill(RECEIVE, chain, &packet[written..])?;
        }
        Ok(true)
    }

    fn transmit(&self, queues: &mut Queues) -> Result<(), Broken> {
        while let Some(chain) = queues.take(TRANSMIT)? {
            if chain.readable.len() <= HEADER_SIZE + MAX_FRAME {
                let bytes = chain.readable.read_from(HEADER_SIZE, queues.dma())?;
                queues.emit(Output::Frame { network: self.index, bytes });
            }
            queues.give_back(TRANSMIT, &chain, 0)?;
        }
        Ok(())
    }
}

impl Device for Net {
    const ID: u32 = virtio_bindings::virtio_ids::VIRTIO_ID_NET;
    const QUEUE_SIZES: &[u16] = &[256, 256];

    fn features(&self) -> u64 {
        let skip_checksums = u64::from(self.config.skip_checksums);
        1 << VIRTIO_NET_F_MAC
            | 1 << VIRTIO_NET_F_MTU
            | 1 << VIRTIO_NET_F_MRG_RXBUF
            | skip_checksums << VIRTIO_NET_F_CSUM
            | skip_checksums << VIRTIO_NET_F_GUEST_CSUM
    }

    fn config(&self) -> Vec<u8> {
        // The link status and the number of queue pairs lie between the two, and are not offered.
        [&self.config.mac[..], &[0; 4], &self.config.mtu.to_le_bytes()].concat()
    }

    fn notify(&mut self, queue: usize, queues: &mut Queues) -> Result<(), Broken> {
        if queue == TRANSMIT {
            return self.transmit(queues);
        }
        if let Some(frame) = &self.waiting
            && Self::receive(frame, queues)?
        {
            self.waiting = None;
        }
        Ok(())
    }

    fn input(&mut self, input: &Input, queues: &mut Queues) -> Result<(), Broken> {
        if let Input::Frame { bytes, .. } = input
            && self.has_room()
            && bytes.len() <= MAX_FRAME
            && !Self::receive(bytes, queues)?
        {
            self.waiting = Some(bytes.clone());
        }
        Ok(())
    }

    /// A waiting frame is kept for the next driver.
    fn reset(&mut self) {}

    fn validate(&self) -> Result<(), InvalidState> {
        let fits = self.waiting.as_ref().is_none_or(|frame| frame.len() <= MAX_FRAME);
        InvalidState::unless(fits, "a network frame is too long")
    }
}

mirror! {
    struct Net = v1::Net { index, config, waiting }
}
