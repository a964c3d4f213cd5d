//! The board as a driver sees it.

mod driver;
mod models;
mod pci;
mod scenario;

use relog_cpu::{PhysAddr, Target};
use relog_devices::{
    Board, ConsolePort, DiskCompletion, DiskOperation, DiskRequest, Input, Output, VolumeReply,
    VolumeRequest, layout,
};
use virtio_bindings::virtio_mmio as register;

use driver::{
    BUFFERS, CONSOLE, DISK, DISK_SIZE, Driver, NET, RAM_SIZE, READ_ONLY_DISK, RNG, VOLUME, rings,
};

const DATA: u64 = BUFFERS + 0x1000;
const STATUS: u64 = BUFFERS + 0x100;
const READ: u64 = 0;
const WRITE: u64 = 1;
const IO_ERROR: u8 = 1;
const CONTROL_RECEIVE: usize = 2;
const CONTROL_TRANSMIT: usize = 3;
const STDIN_RECEIVE: usize = 4;
const STDOUT_TRANSMIT: usize = 7;

/// The number of chains that a queue has given back.
fn used(driver: &Driver, slot: usize, queue: usize) -> u16 {
    u16::from_le_bytes(driver.peek(rings(slot, queue)[2] + 2))
}

fn request_sector(driver: &mut Driver, slot: usize, kind: u64, sector: u64) {
    driver.poke(BUFFERS, [kind, sector].map(u64::to_le_bytes).as_flattened());
    driver.poke(STATUS, &[0xff]);
    driver.offer(slot, 0, &[(BUFFERS, 16, false), (DATA, 512, kind == READ), (STATUS, 1, true)]);
}

fn sector_of(byte: u8) -> Input {
    Input::Disk(DiskCompletion { disk: 0, tag: 0, ok: true, data: vec![byte; 512] })
}

#[test]
fn a_read_in_flight_survives_a_restore_and_interrupts() {
    let mut driver = Driver::new();
    let ioapic = |offset| Target::Mmio {
        address: PhysAddr(u64::from(layout::IOAPIC_ADDRESS) + offset),
        size: 4,
    };
    driver.write(Target::Msr(0x80f), 0x1ff, 0);
    driver.write(ioapic(0), 0x10 + 2 * (5 + DISK as u64), 0);
    driver.write(ioapic(0x10), 0x41, 0);

    request_sector(&mut driver, DISK, READ, 3);
    let operation = DiskOperation::Read { offset: 1536, length: 512 };
    assert_eq!(driver.outputs(), [Output::Disk(DiskRequest { disk: 0, tag: 0, operation })]);
    assert!(!driver.board.interrupt_pending());
    driver.board = Board::restore(driver.board.state()).unwrap();
    driver.input(&sector_of(9));
    assert_eq!((driver.peek(DATA), driver.peek(STATUS)), ([9; 512], [0]));
    assert_eq!(driver.board.acknowledge(), Some(0x41));
}

#[test]
fn an_answer_that_comes_after_a_reset_is_dropped() {
    let mut driver = Driver::new();
    request_sector(&mut driver, DISK, READ, 0);
    driver.set_up(DISK, u32::MAX);
    driver.input(&sector_of(9));
    assert_eq!((driver.peek(DATA), used(&driver, DISK, 0)), ([0; 512], 0));
}

#[test]
fn a_request_to_a_volume_survives_a_restore_but_not_a_reset() {
    let mut driver = Driver::new();
    let reply = |byte| VolumeReply { volume: 0, tag: 0, head: vec![1], data: vec![byte; 3] };
    let chain = [(BUFFERS, 3, false), (DATA, 4, true)];
    driver.poke(BUFFERS, b"ask");
    driver.offer(VOLUME, 1, &chain);
    let request = VolumeRequest { volume: 0, tag: 0, message: b"ask".into() };
    assert_eq!(driver.outputs(), [Output::Volume(request)]);
    assert!(Board::restore_model_1(driver.board.state()).is_err());
    driver.board = scenario::restore(&scenario::save(&driver.board)).unwrap();
    driver.input(&Input::Volume(reply(2)));
    assert_eq!((driver.peek(DATA), used(&driver, VOLUME, 1)), ([1, 2, 2, 2], 1));

    driver.offer(VOLUME, 1, &chain);
    driver.set_up(VOLUME, u32::MAX);
    driver.input(&Input::Volume(reply(3)));
    assert_eq!((driver.peek(DATA), used(&driver, VOLUME, 1)), ([1, 2, 2, 2], 0));
}

#[test]
fn impossible_disk_requests_fail_without_reaching_the_host() {
    let requests =
        [(DISK, READ, DISK_SIZE / 512), (DISK, WRITE, 1 << 55), (READ_ONLY_DISK, WRITE, 0)];
    for (slot, kind, sector) in requests {
        let mut driver = Driver::new();
        request_sector(&mut driver, slot, kind, sector);
        assert_eq!((driver.outputs(), driver.peek(STATUS)), (vec![], [IO_ERROR]));
        assert!(!driver.is_broken(slot));
    }
}

#[test]
fn malformed_queues_break_the_device_until_it_is_reset() {
    let [descriptors, available, _] = rings(RNG, 0);
    let notify = |driver: &mut Driver, count: u16| {
        driver.poke(available + 2, &count.to_le_bytes());
        driver.set(RNG, register::VIRTIO_MMIO_QUEUE_NOTIFY, 0);
    };
    let mistakes: [&dyn Fn(&mut Driver); 6] = [
        &|driver| driver.offer(RNG, 0, &[(RAM_SIZE - 8, 9, true)]),
        &|driver| driver.offer(RNG, 0, &[(u64::MAX, 2, true)]),
        &|driver| driver.offer(RNG, 0, &[(DATA, u32::MAX, true)]),
        // A descriptor that is its own successor.
        &|driver| {
            driver.poke(descriptors + 12, &[1, 0, 0, 0]);
            notify(driver, 1);
        },
        // More chains than the queue holds.
        &|driver| notify(driver, 1000),
        &|driver| {
            driver.set(RNG, register::VIRTIO_MMIO_QUEUE_USED_HIGH, 1);
            notify(driver, 0);
        },
    ];
    for mistake in mistakes {
        let mut driver = Driver::new();
        mistake(&mut driver);
        assert!(driver.is_broken(RNG) && driver.outputs().is_empty());
        driver.set_up(RNG, u32::MAX);
        driver.offer(RNG, 0, &[(DATA, 8, true)]);
        assert_eq!(driver.outputs(), [Output::EntropyRequest(8)]);
    }
}

#[test]
fn a_frame_waits_until_there_are_buffers_for_all_of_it() {
    let mut driver = Driver::new();
    let frame = Input::Frame { network: 0, bytes: vec![7; 100] };
    driver.offer(NET, 0, &[(DATA, 64, true)]);
    driver.input(&frame);
    assert!(used(&driver, NET, 0) == 0 && !driver.board.has_room_for(&frame));
    driver.offer(NET, 0, &[(DATA + 64, 64, true)]);
    assert!(used(&driver, NET, 0) == 2 && driver.board.has_room_for(&frame));
    assert_eq!((driver.peek(DATA + 10), driver.peek(DATA + 12)), ([2, 0], [7; 100]));
}

#[test]
fn the_driver_is_interrupted_only_when_it_asked_to_be() {
    let mut driver = Driver::new();
    let interrupts = [0; 3].map(|_| {
        driver.set(NET, register::VIRTIO_MMIO_INTERRUPT_ACK, 1);
        driver.offer(NET, 1, &[(DATA, 64, false)]);
        driver.get(NET, register::VIRTIO_MMIO_INTERRUPT_STATUS)
    });
    // The driver's event index stays at zero.
    assert_eq!(interrupts, [1, 0, 0]);
}

#[test]
fn input_and_its_end_wait_until_the_port_is_open() {
    let mut driver = Driver::new();
    driver.offer(CONSOLE, CONTROL_RECEIVE, &[(STATUS, 64, true)]);
    driver.offer(CONSOLE, STDIN_RECEIVE, &[(DATA, 4, true)]);
    driver.input(&Input::Console { port: ConsolePort::Stdin, bytes: b"typed".into() });
    driver.input(&Input::ConsoleClosed(ConsolePort::Stdin));
    assert_eq!(used(&driver, CONSOLE, STDIN_RECEIVE), 0);
    driver.poke(BUFFERS, &[1, 0, 0, 0, 6, 0, 1, 0]);
    driver.offer(CONSOLE, CONTROL_TRANSMIT, &[(BUFFERS, 8, false)]);
    assert_eq!(used(&driver, CONSOLE, CONTROL_RECEIVE), 0);
    driver.offer(CONSOLE, STDIN_RECEIVE, &[(DATA + 4, 4, true)]);
    assert_eq!((driver.peek(DATA), driver.peek(STATUS)), (*b"typed", [1, 0, 0, 0, 6, 0, 0, 0]));
}

#[test]
fn output_waits_for_credit_but_is_not_lost_at_power_off() {
    let mut driver = Driver::new();
    for _ in 0..35 {
        driver.offer(CONSOLE, STDOUT_TRANSMIT, &[(BUFFERS, 32 << 10, false)]);
    }
    assert_eq!(driver.outputs().len(), 32);
    driver.input(&Input::ConsoleCredit(1));
    assert_eq!(driver.outputs().len(), 1);
    driver.write(Target::Port { port: layout::SLEEP_PORT, size: 1 }, 0x34, 0);
    let outputs = driver.outputs();
    assert!(matches!(outputs[..], [Output::Console(_), Output::Console(_), Output::PowerOff]));
}

#[test]
fn absent_devices_read_as_nothing() {
    let mut board = Driver::new().board;
    assert_eq!(board.read(Target::Port { port: 0xcfc, size: 2 }, 0), 0xffff);
    assert_eq!(board.read(Target::Mmio { address: PhysAddr(1 << 40), size: 8 }, 0), u64::MAX);
    assert_eq!(board.read(Target::Msr(0x1234), 0), 0);
}

#[test]
fn random_drivers_and_hosts_do_no_harm() {
    let (mut outputs, mut broken_devices) = (0, 0);
    for seed in 0..300 {
        let mut bytes = [0; 1000];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        let reached = scenario::exercise(&bytes);
        outputs += reached.outputs;
        broken_devices += reached.broken_devices;
    }
    assert!(outputs > 1000 && broken_devices > 100, "{outputs}, {broken_devices}");
}
