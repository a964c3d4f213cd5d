//! Virtio 1.2 devices.
//!
//! A [`Transport`] holds the registers around a [`Device`], which the guest reaches by [`mmio`] or
//! by [`pci`]. The device knows neither. It takes [`Chain`]s of buffers from its
//! [`Queues`], and gives them back when it is done. A driver that breaks the rules of a queue leaves
//! the device [`Broken`] until it resets it.

mod block;
mod chain;
mod console;
pub(crate) mod mmio;
mod net;
pub(crate) mod pci;
mod queue;
mod rng;
mod transport;
mod volume;

use std::collections::VecDeque;

pub(crate) use block::Block;
pub(crate) use console::Console;
pub(crate) use net::Net;
pub(crate) use rng::Rng;
pub(crate) use transport::{Transport, Virtio};
pub(crate) use volume::Volume;

use crate::{Dma, Input, InvalidState, Output};
use chain::Chain;
use queue::Queues;

/// The driver did something that the device cannot recover from.
#[derive(Debug)]
pub(crate) struct Broken;

/// What a device is connected to for the length of one call.
pub(crate) struct Bus<'a> {
    pub dma: &'a mut dyn Dma,
    pub outputs: &'a mut VecDeque<Output>,
    /// Whether the device raised its interrupt.
    pub interrupt: bool,
}

/// What one kind of virtio device adds to the transport.
pub(crate) trait Device {
    /// The number of its kind.
    const ID: u32;
    /// The largest size of each of its queues.
    const QUEUE_SIZES: &[u16];

    /// The feature bits of its kind that it offers.
    fn features(&self) -> u64;

    /// The contents of its configuration space.
    fn config(&self) -> Vec<u8>;

    /// The driver added buffers to `queue`.
    fn notify(&mut self, queue: usize, queues: &mut Queues) -> Result<(), Broken>;

    /// The outside world acts. Inputs for other kinds of device are ignored.
    fn input(&mut self, input: &Input, queues: &mut Queues) -> Result<(), Broken>;

    /// Sends what it was holding back, since the queues are about to go away.
    fn drain(&mut self, _queues: &mut Queues) -> Result<(), Broken> {
        Ok(())
    }

    /// The chains that it has taken and not given back.
    fn held_chains(&self) -> Vec<&Chain> {
        Vec::new()
    }

    /// Forgets the driver.
    fn reset(&mut self);

    /// Checks a restored device.
    fn validate(&self) -> Result<(), InvalidState> {
        Ok(())
    }
}
