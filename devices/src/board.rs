//! The board: decodes addresses, routes inputs, and wires the devices' interrupts.

use std::collections::VecDeque;

use relog_cpu::Target;
use relog_recording::mirror;
use relog_recording::wire::v2;

use crate::ioapic::IoApic;
use crate::layout::{
    CONSOLE_SLOT, FIRST_NETWORK_SLOT, IOAPIC_ADDRESS, PCI_ADDRESS_PORT, PCI_PORTS,
    POWER_BUTTON_PIN, RESET_PORT, RESET_VALUE, RNG_SLOT, RTC_PORT, SERIAL_PIN, SERIAL_PORT,
    SERIAL_PORTS, SLEEP_PORT, SLEEP_TYPE_OFF, VirtioSlot, virtio_slots,
};
use crate::pci::PciBus;
use crate::rtc::Rtc;
use crate::serial::Serial;
use crate::virtio::{Block, Bus, Console, Net, Rng, Transport, Virtio, Volume, mmio, pci};
use crate::{BoardConfig, Dma, Input, InvalidState, Output, PhysRange, Processors, VirtioBus};

const RTC_DATA_PORT: u16 = RTC_PORT + 1;
const SERIAL_LAST_PORT: u16 = SERIAL_PORT + SERIAL_PORTS as u16 - 1;
const PCI_LAST_PORT: u16 = PCI_ADDRESS_PORT + PCI_PORTS as u16 - 1;
const IOAPIC_START: u64 = IOAPIC_ADDRESS as u64;
const IOAPIC_END: u64 = IOAPIC_START + 0x1000;
const SLEEP_ENABLE: u8 = 1 << 5;
const SLEEP_OFF: u8 = SLEEP_ENABLE | SLEEP_TYPE_OFF << 2;
/// There is no keyboard controller, but kernels still use its command to reset the machine.
const KEYBOARD_COMMAND_PORT: u16 = 0x64;
const KEYBOARD_RESET: u8 = 0xfe;

/// Everything about a board, requests in flight included. Untrusted until [`Board::restore`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BoardState {
    processors: Processors,
    ioapic: IoApic,
    serial: Serial,
    rtc: Rtc,
    console: Transport<Console>,
    rng: Transport<Rng>,
    networks: Vec<Transport<Net>>,
    disks: Vec<Transport<Block>>,
    volumes: Vec<Transport<Volume>>,
    outputs: VecDeque<Output>,
    /// If there is a PCI bus, all virtio devices are on it.
    pci: Option<PciBus>,
}

/// All of a machine's devices. In every method, `now` is the guest's time in nanoseconds.
#[derive(Clone, Debug)]
pub struct Board(BoardState);

impl Board {
    /// A board as it is at power-on.
    ///
    /// # Panics
    ///
    /// If `config` has more disks, volumes or network cards than a board holds.
    pub fn new(config: &BoardConfig) -> Self {
        assert!(config.disks.len() + usize::from(config.volumes) <= BoardConfig::MAX_DISKS);
        assert!(config.networks.len() <= BoardConfig::MAX_NETWORKS);
        let mut rtc = Rtc::default();
        rtc.set(config.wall_clock, 0);
        let networks = (0..).zip(&config.networks).map(|(index, &net)| Net::new(index, net));
        let disks = (0..).zip(&config.disks).map(|(index, &disk)| Block::new(index, disk));
        Self(BoardState {
            processors: Processors::new(config.cpus()),
            ioapic: IoApic::default(),
            serial: Serial::new(config.serial_is_terminal),
            rtc,
            console: Transport::new(Console::default()),
            rng: Transport::new(Rng::default()),
            networks: networks.map(Transport::new).collect(),
            disks: disks.map(Transport::new).collect(),
            volumes: (0..config.volumes).map(Volume::new).map(Transport::new).collect(),
            outputs: VecDeque::new(),
            pci: (config.virtio_bus == VirtioBus::Pci).then(|| PciBus::new(virtio_slots(config))),
        })
    }

    /// Saves the board.
    pub fn state(&self) -> BoardState {
        self.0.clone()
    }

    /// The wall-clock time at guest time zero, in nanoseconds since 1970.
    pub fn wall_clock(&self) -> u64 {
        self.0.rtc.origin()
    }

    /// Checks a saved state and makes a board of it.
    pub fn restore(state: BoardState) -> Result<Self, InvalidState> {
        let stores = state.disks.len() + state.volumes.len();
        InvalidState::unless(stores <= BoardConfig::MAX_DISKS, "too many disks and volumes")?;
        let networks = state.networks.len();
        InvalidState::unless(networks <= BoardConfig::MAX_NETWORKS, "too many network cards")?;
        let is_whole = |bus: &PciBus| bus.slots() == state.virtio_slots();
        InvalidState::unless(state.pci.as_ref().is_none_or(is_whole), "PCI has other devices")?;
        state.processors.validate()?;
        state.serial.validate()?;
        state.console.validate()?;
        state.rng.validate()?;
        state.networks.iter().try_for_each(Transport::validate)?;
        state.disks.iter().try_for_each(Transport::validate)?;
        state.volumes.iter().try_for_each(Transport::validate)?;
        Ok(Self(state))
    }

    /// Like [`restore`](Self::restore), for the board of machine model 1.
    pub fn restore_model_1(state: BoardState) -> Result<Self, InvalidState> {
        InvalidState::unless(state.processors.count() == 1, "machine model 1 has one vCPU")?;
        InvalidState::unless(state.pci.is_none(), "machine model 1 has no PCI bus")?;
        InvalidState::unless(state.volumes.is_empty(), "machine model 1 has no volumes")?;
        Self::restore(state)
    }

    /// Answers a read of a port, an MMIO address or an MSR. Where there is no device, ports and
    /// MMIO read as all ones, which ends a probe at once, and MSRs as zero.
    pub fn read(&mut self, target: Target, now: u64) -> u64 {
        let (value, size) = match target {
            Target::Port { port: port @ PCI_ADDRESS_PORT..=PCI_LAST_PORT, size } => {
                (self.read_pci(port, size), size)
            }
            Target::Port { port, size } => (self.read_port(port, now), size),
            Target::Mmio { address, size } => (self.read_mmio(address.0), size),
            Target::Msr(msr) => {
                self.advance(now);
                return self.0.processors.apic().read(self.0.processors.running(), msr, now);
            }
        };
        value.unwrap_or(u64::MAX) & mask(size)
    }

    /// Performs a write to a port, an MMIO address or an MSR. Where there is no device, nothing
    /// happens.
    pub fn write(&mut self, target: Target, value: u64, now: u64, dma: &mut dyn Dma) {
        match target {
            Target::Port { port: port @ PCI_ADDRESS_PORT..=PCI_LAST_PORT, size } => {
                if let Some(bus) = &mut self.0.pci {
                    bus.write(port, size, value as u32);
                }
            }
            Target::Port { port, .. } => self.write_port(port, value as u8, dma),
            Target::Mmio { address, size } => self.write_mmio(address.0, size, value as u32, dma),
            Target::Msr(msr) => self.0.processors.write(msr, value, now),
        }
    }

    /// Whether [`input`](Self::input) would take all of `input` now. Room appears only through
    /// [`read`](Self::read) and [`write`](Self::write).
    pub fn has_room_for(&self, input: &Input) -> bool {
        match input {
            Input::Serial(bytes) => self.0.serial.has_room_for(bytes),
            Input::Console { port, bytes } => self.0.console.device().has_room_for(*port, bytes),
            Input::Frame { network, .. } => {
                self.0.networks.get(usize::from(*network)).is_none_or(|net| net.device().has_room())
            }
            _ => true,
        }
    }

    /// Lets the outside world act on the board.
    pub fn input(&mut self, input: &Input, now: u64, dma: &mut dyn Dma) {
        let board = &mut self.0;
        let slot = match input {
            Input::Serial(bytes) => {
                if board.serial.receive(bytes) {
                    board.ioapic.pulse(SERIAL_PIN, &mut board.processors);
                }
                return;
            }
            Input::WallClock(time) => return board.rtc.set(*time, now),
            Input::PowerButton => {
                return board.ioapic.pulse(POWER_BUTTON_PIN, &mut board.processors);
            }
            Input::Console { .. } | Input::ConsoleClosed(_) | Input::ConsoleCredit(_) => {
                CONSOLE_SLOT
            }
            Input::Entropy(_) => RNG_SLOT,
            Input::Frame { network, .. } => FIRST_NETWORK_SLOT + usize::from(*network),
            Input::Disk(done) => FIRST_NETWORK_SLOT + board.networks.len() + usize::from(done.disk),
            Input::Volume(reply) => board.first_volume_slot() + usize::from(reply.volume),
        };
        self.drive(slot, dma, |device, bus| device.input(input, bus));
    }

    /// The RAM that the next input, or write to a device, may read or write.
    pub fn reach(&self, dma: &dyn Dma) -> Vec<PhysRange> {
        let BoardState { console, rng, networks, disks, volumes, .. } = &self.0;
        let mut reach = Vec::new();
        let mut list = |device: &dyn Virtio| device.list_reach(dma.memory(), &mut reach);
        list(console);
        list(rng);
        networks.iter().for_each(|device| list(device));
        disks.iter().for_each(|device| list(device));
        volumes.iter().for_each(|device| list(device));
        reach
    }

    /// The oldest output that has not been taken yet.
    #[inline]
    pub fn take_output(&mut self) -> Option<Output> {
        self.0.outputs.pop_front()
    }

    /// The time at which [`advance`](Self::advance) next has something to do. It may have passed.
    #[inline]
    pub fn deadline(&self) -> Option<u64> {
        self.0.processors.deadline()
    }

    /// Lets timers expire.
    pub fn advance(&mut self, now: u64) {
        self.0.processors.advance(now);
    }

    /// The vCPUs.
    #[inline]
    pub fn processors(&self) -> &Processors {
        &self.0.processors
    }

    /// The same, to pass the turn on.
    pub fn processors_mut(&mut self) -> &mut Processors {
        &mut self.0.processors
    }

    /// Whether an interrupt waits for the running vCPU.
    #[inline]
    pub fn interrupt_pending(&self) -> bool {
        self.0.processors.apic().pending().is_some()
    }

    /// Hands the CPU the vector of the pending interrupt, which it must then deliver.
    pub fn acknowledge(&mut self) -> Option<u8> {
        self.0.processors.apic_mut().acknowledge()
    }

    fn read_port(&mut self, port: u16, now: u64) -> Option<u64> {
        let byte = match port {
            SERIAL_PORT..=SERIAL_LAST_PORT => self.0.serial.read((port - SERIAL_PORT) as u8),
            RTC_DATA_PORT => self.0.rtc.read(now),
            SLEEP_PORT => 0,
            _ => return None,
        };
        Some(byte.into())
    }

    fn write_port(&mut self, port: u16, value: u8, dma: &mut dyn Dma) {
        let board = &mut self.0;
        match (port, value) {
            (SERIAL_PORT..=SERIAL_LAST_PORT, _) => {
                let offset = (port - SERIAL_PORT) as u8;
                if board.serial.write(offset, value, &mut board.outputs) {
                    board.ioapic.pulse(SERIAL_PIN, &mut board.processors);
                }
            }
            (RTC_PORT, _) => board.rtc.select(value),
            (SLEEP_PORT, SLEEP_OFF) => self.stop(Output::PowerOff, dma),
            (RESET_PORT, RESET_VALUE) | (KEYBOARD_COMMAND_PORT, KEYBOARD_RESET) => {
                self.stop(Output::Reset, dma);
            }
            _ => {}
        }
    }

    fn read_pci(&mut self, port: u16, size: u8) -> Option<u64> {
        let slot = self.0.pci.as_ref()?.selected_slot();
        let identity = slot.and_then(|slot| Some(pci::identity(self.0.virtio(slot)?.0)));
        self.0.pci.as_ref()?.read(port, size, identity.as_ref()).map(u64::from)
    }

    fn read_mmio(&mut self, address: u64) -> Option<u64> {
        if let IOAPIC_START..IOAPIC_END = address {
            return Some(self.0.ioapic.read(address - IOAPIC_START).into());
        }
        if let Some(bus) = &self.0.pci {
            let (slot, offset) = bus.decode(address)?;
            return Some(pci::read(self.0.virtio(slot)?.0, offset));
        }
        let (slot, offset) = VirtioSlot::decode(address)?;
        Some(mmio::read(self.0.virtio(slot)?.0, offset))
    }

    fn write_mmio(&mut self, address: u64, size: u8, value: u32, dma: &mut dyn Dma) {
        if let IOAPIC_START..IOAPIC_END = address {
            self.0.ioapic.write(address - IOAPIC_START, value, &mut self.0.processors);
        } else if let Some(bus) = &self.0.pci {
            let Some((slot, offset)) = bus.decode(address) else { return };
            let value = value & mask(size) as u32;
            self.drive(slot, dma, |device, bus| pci::write(device, offset, value, bus));
        } else if let Some((slot, offset)) = VirtioSlot::decode(address) {
            self.drive(slot, dma, |device, bus| mmio::write(device, offset, value, bus));
        }
    }

    /// Reports that the machine stops, after the console output that still waited for credit.
    fn stop(&mut self, how: Output, dma: &mut dyn Dma) {
        self.drive(CONSOLE_SLOT, dma, |device, bus| device.drain(bus));
        self.0.outputs.push_back(how);
    }

    /// Lets `action` work on the virtio device in `slot`, if any, and delivers its interrupt.
    fn drive(
        &mut self,
        slot: usize,
        dma: &mut dyn Dma,
        action: impl FnOnce(&mut dyn Virtio, &mut Bus),
    ) {
        let Some((device, outputs)) = self.0.virtio(slot) else { return };
        let mut bus = Bus { dma, outputs, interrupt: false };
        action(device, &mut bus);
        if bus.interrupt {
            self.0.ioapic.pulse(VirtioSlot::nth(slot).pin, &mut self.0.processors);
        }
    }
}

/// The bits of an access of `size` bytes.
fn mask(size: u8) -> u64 {
    u64::MAX >> (64 - 8 * u32::from(size.clamp(1, 8)))
}

impl BoardState {
    /// The number of vCPUs.
    pub fn cpus(&self) -> u8 {
        self.processors.count()
    }

    fn virtio_slots(&self) -> usize {
        self.first_volume_slot() + self.volumes.len()
    }

    fn first_volume_slot(&self) -> usize {
        FIRST_NETWORK_SLOT + self.networks.len() + self.disks.len()
    }

    /// The virtio device in `slot`, and the place for its outputs.
    fn virtio(&mut self, slot: usize) -> Option<(&mut dyn Virtio, &mut VecDeque<Output>)> {
        let first_disk_slot = FIRST_NETWORK_SLOT + self.networks.len();
        let first_volume_slot = self.first_volume_slot();
        let device: &mut dyn Virtio = match slot {
            CONSOLE_SLOT => &mut self.console,
            RNG_SLOT => &mut self.rng,
            _ if slot < first_disk_slot => &mut self.networks[slot - FIRST_NETWORK_SLOT],
            _ if slot < first_volume_slot => &mut self.disks[slot - first_disk_slot],
            _ => self.volumes.get_mut(slot - first_volume_slot)?,
        };
        Some((device, &mut self.outputs))
    }
}

mirror! {
    struct BoardState = v2::Board {
        processors, ioapic, serial, rtc, console, rng, networks, disks, volumes, outputs, pci,
    }
}
