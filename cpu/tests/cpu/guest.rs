//! A small address space on a [`Cpu`].

use relog_cpu::bits::pte;
use relog_cpu::{Cpu, Frame, PhysAddr, Profile, System, VirtAddr};

pub const CODE: u64 = 0x3000_0000;
pub const DATA: u64 = 0x2000_0000;
pub const READ_ONLY: u64 = pte::PRESENT | pte::USER | pte::NO_EXECUTE;
pub const WRITABLE: u64 = READ_ONLY | pte::WRITABLE;
pub const EXECUTABLE: u64 = pte::PRESENT | pte::USER;
pub const ROOT: PhysAddr = PhysAddr(0x1000);

pub struct Guest {
    pub cpu: Cpu,
    next_table: Frame,
}

impl Guest {
    /// Frames below 32 are kept for page tables.
    pub fn new() -> Self {
        let mut cpu = Cpu::new(Profile::host(), 1 << 20).unwrap();
        cpu.set_system(System::user(ROOT));
        Self { cpu, next_table: Frame(2) }
    }

    /// Maps a page, and returns where its entry is.
    pub fn map(&mut self, address: u64, frame: Frame, rights: u64) -> PhysAddr {
        let mut table = ROOT;
        for shift in [39, 30, 21] {
            let at = table + (address >> shift & 511) * 8;
            if self.cpu.ram().word(at) == Some(0) {
                self.set_word(
                    at,
                    self.next_table.address().0 | pte::PRESENT | pte::USER | pte::WRITABLE,
                );
                self.next_table.0 += 1;
            }
            table = PhysAddr(self.cpu.ram().word(at).unwrap() & pte::ADDRESS);
        }
        let at = table + (address >> 12 & 511) * 8;
        self.set_word(at, frame.address().0 | rights);
        at
    }

    pub fn set_word(&mut self, at: PhysAddr, value: u64) {
        self.cpu.memory_mut().write(at, &value.to_le_bytes()).unwrap();
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        for (at, range) in VirtAddr(address).pieces(bytes.len()) {
            let phys = self.cpu.translate(at).unwrap().phys;
            self.cpu.memory_mut().write(phys, &bytes[range]).unwrap();
        }
    }
}
