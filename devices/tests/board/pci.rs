//! The PCI bus. That Linux can drive its devices is tested end to end.

use relog_cpu::{PhysAddr, Target};
use relog_devices::{Board, BoardConfig, VirtioBus, layout};

use crate::driver::{DISK, DISK_SIZE, Driver, QUEUES, config};
use crate::scenario::{restore, save};

const ADDRESS: Target = Target::Port { port: layout::PCI_ADDRESS_PORT, size: 4 };
const DATA: Target = Target::Port { port: layout::PCI_ADDRESS_PORT + 4, size: 4 };

fn on_pci() -> Driver {
    let mut driver = Driver::new();
    driver.board = Board::new(&BoardConfig { virtio_bus: VirtioBus::Pci, ..config() });
    driver
}

fn select(driver: &mut Driver, device: usize, register: u64) {
    driver.write(ADDRESS, 1 << 31 | (device as u64) << 11 | register, 0);
}

#[test]
fn model_1_has_no_bus() {
    let mut driver = Driver::new();
    select(&mut driver, 0, 0);
    assert_eq!([ADDRESS, DATA].map(|port| driver.board.read(port, 0)), [0xffff_ffff; 2]);
    assert!(Board::restore_model_1(on_pci().board.state()).is_err());
}

#[test]
fn a_window_tells_its_size_and_stays_where_it_is_put() {
    let mut driver = on_pci();
    select(&mut driver, DISK + 1, 0);
    assert_eq!(driver.board.read(DATA, 0), 0x1042_1af4);
    select(&mut driver, DISK + 1, 0x10);
    let first = driver.board.read(DATA, 0);
    driver.write(DATA, 0xffff_ffff, 0);
    assert_eq!(driver.board.read(DATA, 0), 0xffff_f000);
    driver.write(DATA, 0xd800_0000, 0);

    let mut board = restore(&save(&driver.board)).unwrap();
    let sectors = |window: u64| Target::Mmio { address: PhysAddr(window + 0x100), size: 4 };
    assert_eq!(board.read(sectors(0xd800_0000), 0), DISK_SIZE / 512);
    assert_eq!(board.read(sectors(first), 0), 0xffff_ffff);
}

#[test]
fn a_careless_driver_sees_the_same_after_every_restore() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut plain, mut restored) = (on_pci(), on_pci());
    for _ in 0..3000 {
        let (size, device) = (1 << random.u8(..3), random.usize(..QUEUES.len() + 2));
        let window = u64::from(*layout::PCI_MEMORY.start()) + 0x1000 * device as u64;
        let offset = [random.u64(..0x38), 0x80, 0xc0, random.u64(..0x1000)][random.usize(..4)];
        let target = match random.u8(..8) {
            0 => Target::Port { port: layout::PCI_ADDRESS_PORT + random.u16(..8), size },
            _ => Target::Mmio { address: PhysAddr(window + offset), size },
        };
        let (register, value) = (random.u64(..0x100), random.u64(..) >> random.u8(..64));
        let [seen, seen_again] = [&mut plain, &mut restored].map(|driver| {
            select(driver, device, register);
            driver.write(target, value, 0);
            driver.board.read(target, 0)
        });
        assert_eq!(seen, seen_again);
        restored.board = restore(&save(&restored.board)).unwrap();
    }
}
