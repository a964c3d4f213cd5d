//! A board with a little RAM and a minimal virtio driver. It checks every call against the
//! contract of [`Dma`].

use relog_cpu::{DmaMemory, PhysAddr, Target};
use relog_devices::{Board, BoardConfig, DiskConfig, Dma, Input, NetworkConfig, Output, layout};
use virtio_bindings::virtio_mmio as register;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use vm_memory::{Bytes, GuestAddress};

pub const RAM_SIZE: u64 = 0x1_0000;
/// The rings lie below this address, and buffers above.
pub const BUFFERS: u64 = 0x8000;
pub const DISK_SIZE: u64 = 0x1_0000;

pub const CONSOLE: usize = 0;
pub const RNG: usize = 1;
pub const NET: usize = 2;
pub const DISK: usize = 3;
pub const READ_ONLY_DISK: usize = 4;
/// The first slot that machine model 1 lacks.
pub const VOLUME: usize = 5;
/// The number of queues of each device.
pub const QUEUES: [usize; 6] = [12, 1, 2, 1, 1, 2];

const QUEUE_SIZE: u32 = 8;
const STATUS_FEATURES_OK: u32 = 0xb;
const STATUS_DRIVER_OK: u32 = 0xf;
const STATUS_NEEDS_RESET: u32 = 0x40;

/// One buffer of a chain: its address, its length, and whether the device may write it.
pub type Buffer = (u64, u32, bool);

struct Ram {
    memory: DmaMemory,
    /// The contents before the current call, of the bytes that it has not announced.
    before: Vec<u8>,
    announced: Vec<bool>,
}

impl Ram {
    fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; RAM_SIZE as usize];
        self.memory.read_slice(&mut bytes, GuestAddress(0)).unwrap();
        bytes
    }
}

impl Dma for Ram {
    fn memory(&self) -> &DmaMemory {
        &self.memory
    }

    fn will_write(&mut self, at: PhysAddr, length: u64) {
        assert!(length > 0 && at.0 + length <= RAM_SIZE, "a write outside RAM");
        for address in at.0 as usize..(at.0 + length) as usize {
            let now: u8 = self.memory.read_obj(GuestAddress(address as u64)).unwrap();
            assert!(self.announced[address] || now == self.before[address], "announced too late");
            self.announced[address] = true;
        }
    }
}

pub struct Driver {
    pub board: Board,
    ram: Ram,
    /// The size and the next free descriptor of each queue of each device.
    queues: [[(u16, u16); 12]; QUEUES.len()],
}

pub fn config() -> BoardConfig {
    BoardConfig {
        disks: [false, true].map(|read_only| DiskConfig { size: DISK_SIZE, read_only }).into(),
        volumes: 1,
        networks: vec![NetworkConfig { mac: [2; 6], mtu: 1500, skip_checksums: true }],
        ..BoardConfig::default()
    }
}

pub fn mmio(slot: usize, offset: u32) -> Target {
    let window = layout::virtio_slots(&config()).nth(slot).unwrap().address;
    Target::Mmio { address: PhysAddr((window + offset).into()), size: 4 }
}

/// The addresses of a queue's descriptors, available ring and used ring.
pub fn rings(slot: usize, queue: usize) -> [u64; 3] {
    let start = 0x400 + 0x200 * (QUEUES[..slot].iter().sum::<usize>() + queue) as u64;
    [start, start + 0x80, start + 0x100]
}

impl Driver {
    /// A board on which every virtio device is set up with all its features.
    pub fn new() -> Self {
        Self::with(&config())
    }

    pub fn with(config: &BoardConfig) -> Self {
        let memory = DmaMemory::from_ranges(&[(GuestAddress(0), RAM_SIZE as usize)]).unwrap();
        let ram = Ram { memory, before: Vec::new(), announced: Vec::new() };
        let mut driver = Self { board: Board::new(config), ram, queues: Default::default() };
        (0..layout::virtio_slots(config).count()).for_each(|slot| driver.set_up(slot, u32::MAX));
        driver
    }

    /// Resets a device and sets it up, with those of its first 32 features that are in `features`.
    pub fn set_up(&mut self, slot: usize, features: u32) {
        self.set(slot, register::VIRTIO_MMIO_STATUS, 0);
        // Nothing reaches RAM before the driver is ready, so these calls need no checking.
        let (board, ram) = (&mut self.board, &mut self.ram);
        let offered = board.read(mmio(slot, register::VIRTIO_MMIO_DEVICE_FEATURES), 0);
        let mut set = |offset, value: u64| board.write(mmio(slot, offset), value, 0, ram);
        set(register::VIRTIO_MMIO_DRIVER_FEATURES, offered & u64::from(features));
        set(register::VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
        set(register::VIRTIO_MMIO_DRIVER_FEATURES, 1);
        set(register::VIRTIO_MMIO_STATUS, STATUS_FEATURES_OK.into());
        for queue in 0..QUEUES[slot] {
            let [descriptors, available, used] = rings(slot, queue);
            ram.memory.write_slice(&[0; 0x200], GuestAddress(descriptors)).unwrap();
            board.write(mmio(slot, register::VIRTIO_MMIO_QUEUE_SEL), queue as u64, 0, ram);
            let most = board.read(mmio(slot, register::VIRTIO_MMIO_QUEUE_NUM_MAX), 0);
            let size = most.clamp(1, QUEUE_SIZE.into());
            self.queues[slot][queue] = (size as u16, 0);
            let mut set = |offset, value| board.write(mmio(slot, offset), value, 0, ram);
            set(register::VIRTIO_MMIO_QUEUE_NUM, size);
            set(register::VIRTIO_MMIO_QUEUE_DESC_LOW, descriptors);
            set(register::VIRTIO_MMIO_QUEUE_AVAIL_LOW, available);
            set(register::VIRTIO_MMIO_QUEUE_USED_LOW, used);
            set(register::VIRTIO_MMIO_QUEUE_READY, 1);
        }
        self.set(slot, register::VIRTIO_MMIO_STATUS, STATUS_DRIVER_OK);
    }

    /// Adds a chain to a queue and notifies the device.
    pub fn offer(&mut self, slot: usize, queue: usize, buffers: &[Buffer]) {
        let [descriptors, available, _] = rings(slot, queue);
        let (size, head) = self.queues[slot][queue];
        let mut index = head;
        for (position, &(address, length, writable)) in buffers.iter().enumerate() {
            let next = (index + 1) % size;
            let flags = u32::from(writable) * VRING_DESC_F_WRITE
                + u32::from(position + 1 < buffers.len()) * VRING_DESC_F_NEXT;
            let rest = u64::from(length) | u64::from(flags) << 32 | u64::from(next) << 48;
            let descriptor = u128::from(address) | u128::from(rest) << 64;
            self.poke(descriptors + 16 * u64::from(index), &descriptor.to_le_bytes());
            index = next;
        }
        self.queues[slot][queue].1 = index;
        let count = u16::from_le_bytes(self.peek(available + 2));
        self.poke(available + 4 + 2 * u64::from(count % size), &head.to_le_bytes());
        self.poke(available + 2, &count.wrapping_add(1).to_le_bytes());
        self.set(slot, register::VIRTIO_MMIO_QUEUE_NOTIFY, queue as u32);
    }

    pub fn is_broken(&mut self, slot: usize) -> bool {
        self.get(slot, register::VIRTIO_MMIO_STATUS) & STATUS_NEEDS_RESET != 0
    }

    pub fn get(&mut self, slot: usize, offset: u32) -> u32 {
        self.board.read(mmio(slot, offset), 0) as u32
    }

    pub fn set(&mut self, slot: usize, offset: u32, value: u32) {
        self.write(mmio(slot, offset), value.into(), 0);
    }

    pub fn write(&mut self, target: Target, value: u64, now: u64) {
        self.checked(|board, ram| board.write(target, value, now, ram));
    }

    pub fn input(&mut self, input: &Input) {
        self.checked(|board, ram| board.input(input, 0, ram));
    }

    pub fn outputs(&mut self) -> Vec<Output> {
        std::iter::from_fn(|| self.board.take_output()).collect()
    }

    /// Writes to RAM, unless that is outside it.
    pub fn poke(&mut self, address: u64, bytes: &[u8]) {
        let _ = self.ram.memory.write_slice(bytes, GuestAddress(address));
    }

    pub fn peek<const N: usize>(&self, address: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.ram.memory.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    pub fn ram(&self) -> Vec<u8> {
        self.ram.contents()
    }

    fn checked(&mut self, call: impl FnOnce(&mut Board, &mut Ram)) {
        self.ram.before = self.ram.contents();
        self.ram.announced = vec![false; RAM_SIZE as usize];
        call(&mut self.board, &mut self.ram);
        let after = self.ram.contents();
        let pieces = after.chunks(256).zip(self.ram.before.chunks(256));
        for ((after, before), announced) in pieces.zip(self.ram.announced.chunks(256)) {
            let covered = |index: usize| announced[index] || after[index] == before[index];
            assert!(after == before || (0..256).all(covered), "an unannounced write");
        }
    }
}
