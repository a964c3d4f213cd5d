//! What the devices of each machine model answer, and how the format stores them, never changes.

use std::fmt::Write;

use relog_cpu::{PhysAddr, Target};
use relog_devices::{
    Board, BoardConfig, BoardState, ConsolePort, DiskCompletion, Input, VirtioBus, layout,
};
use relog_recording::wire::{FromWire, v1, v2};
use relog_recording::{decode, encoded};

use crate::driver::{BUFFERS, CONSOLE, DISK, Driver, NET, RNG, VOLUME, config, mmio};
use crate::{CONTROL_TRANSMIT, DATA, READ, STDIN_RECEIVE, STDOUT_TRANSMIT, WRITE, request_sector};

const PINNED: &str = include_str!("../../../tests/recordings/v1/devices.txt");
const PINNED_STATE: &[u8] = include_bytes!("../../../tests/recordings/v1/devices.state");
const PINNED_2: &str = include_str!("../../../tests/recordings/v2/devices.txt");
const PINNED_STATE_2: &[u8] = include_bytes!("../../../tests/recordings/v2/devices.state");
const NOW: u64 = 5000;

fn port(port: u16) -> Target {
    Target::Port { port, size: 1 }
}

fn ioapic(offset: u64) -> Target {
    Target::Mmio { address: PhysAddr(u64::from(layout::IOAPIC_ADDRESS) + offset), size: 4 }
}

/// Uses every device, and leaves work pending in each, and every kind of output.
fn script() -> Driver {
    script_on(Driver::with(&BoardConfig { volumes: 0, ..config() }))
}

/// The same with what model 2 adds.
fn script_2() -> Driver {
    let config = BoardConfig { other_cpus: 2, virtio_bus: VirtioBus::Pci, ..config() };
    let mut driver = script_on(Driver::with(&config));
    driver.offer(VOLUME, 1, &[(DATA + 0x400, 3, false), (DATA + 0x500, 4, true)]);
    driver.input(&Input::PowerButton);
    for start_up in [0x4500, 0x4608] {
        driver.write(Target::Msr(0x830), 1 << 32 | start_up, 0);
    }
    driver
}

fn script_on(mut driver: Driver) -> Driver {
    let apic = [(0x80f, 0x1ff), (0x808, 0x10), (0x832, 0x2_00ec), (0x83e, 3), (0x838, 900)];
    for (msr, value) in apic.into_iter().chain([(0x830, 0x51)]) {
        driver.write(Target::Msr(msr), value, 7);
    }
    assert_eq!(driver.board.acknowledge(), Some(0x51));
    for pin in [4, 5, 8] {
        driver.write(ioapic(0), 0x10 + 2 * pin, 0);
        driver.write(ioapic(0x10), 0x60 + pin, 0);
    }
    for (offset, value) in [(3, 0x83), (0, 2), (1, 1), (3, 3), (1, 1), (7, 0x5a), (0, 0x21)] {
        driver.write(port(layout::SERIAL_PORT + offset), value, 0);
    }
    driver.input(&Input::Serial(b"keys".into()));
    driver.input(&Input::WallClock(1_709_164_798_000_000_000));
    driver.write(port(layout::RTC_PORT), 9, 0);

    // The driver is ready, and opens standard input.
    for message in [[0, 0, 0, 0, 0, 0, 1, 0], [1, 0, 0, 0, 6, 0, 1, 0]] {
        driver.poke(BUFFERS, &message);
        driver.offer(CONSOLE, CONTROL_TRANSMIT, &[(BUFFERS, 8, false)]);
    }
    driver.offer(CONSOLE, STDIN_RECEIVE, &[(DATA, 4, true)]);
    driver.input(&Input::Console { port: ConsolePort::Stdin, bytes: b"typed text".into() });
    driver.input(&Input::ConsoleClosed(ConsolePort::Stdin));
    driver.offer(CONSOLE, STDOUT_TRANSMIT, &[(DATA, 4, false)]);
    driver.input(&Input::ConsoleCredit(3));

    driver.offer(RNG, 0, &[(DATA + 0x300, 8, true)]);
    driver.input(&Input::Entropy(vec![0xe7; 8]));
    driver.offer(RNG, 0, &[(DATA + 0x308, 8, true)]);

    driver.offer(NET, 0, &[(DATA + 0x400, 64, true)]);
    driver.input(&Input::Frame { network: 0, bytes: vec![6; 20] });
    driver.input(&Input::Frame { network: 0, bytes: vec![7; 30] });
    driver.offer(NET, 1, &[(DATA + 0x400, 32, false)]);

    request_sector(&mut driver, DISK, WRITE, 2);
    driver.input(&Input::Disk(DiskCompletion { disk: 0, tag: 0, ok: true, data: Vec::new() }));
    request_sector(&mut driver, DISK, READ, 3);
    driver.write(port(layout::RESET_PORT), layout::RESET_VALUE.into(), 0);
    driver.write(port(layout::SLEEP_PORT), 0x34, 0);
    driver
}

/// All that the guest can then see: every register and every line of RAM that is not zero.
fn transcript(driver: &mut Driver) -> String {
    let mut text = String::new();
    driver.input(&Input::Disk(DiskCompletion { disk: 0, tag: 0, ok: true, data: vec![9; 512] }));
    let mut note = |name: String, value: u64| {
        if value != 0 {
            writeln!(text, "{name} {value:#x}").unwrap();
        }
    };
    for msr in [0x1b, 0x6e0].into_iter().chain(0x800..0x840) {
        note(format!("msr {msr:#x}"), driver.board.read(Target::Msr(msr), NOW));
    }
    for register in 0..0x42 {
        driver.write(ioapic(0), register, NOW);
        note(format!("ioapic {register:#x}"), driver.board.read(ioapic(0x10), NOW));
    }
    for offset in (0..8).rev() {
        note(
            format!("serial {offset}"),
            driver.board.read(port(layout::SERIAL_PORT + offset), NOW),
        );
    }
    for register in 0..0x40 {
        driver.write(port(layout::RTC_PORT), register, NOW);
        note(format!("rtc {register:#x}"), driver.board.read(port(layout::RTC_PORT + 1), NOW));
    }
    for slot in 0..VOLUME {
        for offset in (0..0x120).step_by(4) {
            note(format!("virtio {slot} {offset:#x}"), driver.board.read(mmio(slot, offset), NOW));
        }
    }
    note("interrupt".into(), driver.board.acknowledge().map_or(0, u64::from));
    note("deadline".into(), driver.board.deadline().unwrap_or(0));
    for (line, bytes) in driver.ram().as_chunks::<8>().0.iter().enumerate() {
        note(format!("ram {:#x}", 8 * line), u64::from_le_bytes(*bytes));
    }
    text
}

#[test]
fn a_scripted_driver_sees_what_it_always_did() {
    assert_eq!(transcript(&mut script()), PINNED);
}

#[test]
fn the_state_of_version_1_is_encoded_and_understood_as_it_always_was() {
    let mut driver = script();
    let stored: v1::Board = decode(PINNED_STATE).unwrap();
    assert_eq!(encoded(&stored), PINNED_STATE);
    let restored = Board::restore_model_1(BoardState::from_wire(v2::Board::from(stored))).unwrap();
    assert_eq!(restored.state(), driver.board.state());
    driver.board = restored;
    assert_eq!(transcript(&mut driver), PINNED);
}

/// The transcript, with the PCI bus and the volume.
fn transcript_2(driver: &mut Driver) -> String {
    let mut text = transcript(driver);
    let pci = |offset| Target::Port { port: layout::PCI_ADDRESS_PORT + offset, size: 4 };
    for register in (0..8 << 11).step_by(4).filter(|register| register & 0x700 == 0) {
        driver.write(pci(0), 1 << 31 | register, NOW);
        if let value @ 1..0xffff_ffff = driver.board.read(pci(4), NOW) {
            writeln!(text, "pci {register:#x} {value:#x}").unwrap();
        }
    }
    for offset in (0..0x130).step_by(4) {
        if let value @ 1.. = driver.board.read(mmio(VOLUME, offset), NOW) {
            writeln!(text, "volume {offset:#x} {value:#x}").unwrap();
        }
    }
    text
}

#[test]
fn model_2_and_its_state_in_version_2_stay_as_they_are() {
    let mut driver = script_2();
    assert_eq!(crate::scenario::save(&driver.board), PINNED_STATE_2);
    assert_eq!(transcript_2(&mut script_2()), PINNED_2);
    driver.board = crate::scenario::restore(PINNED_STATE_2).unwrap();
    assert_eq!(transcript_2(&mut driver), PINNED_2);
}
