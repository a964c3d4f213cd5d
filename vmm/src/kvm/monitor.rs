//! The sandbox's own memory: ring-0 stubs that do nothing but exit, and room for page tables.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use kvm_bindings::{kvm_dtable, kvm_segment, kvm_sregs};
use relog_cpu::bits::{cr4, pte, vector};
use relog_cpu::{PAGE_SIZE, PhysAddr, System};
use vm_memory::{MmapRegion, VolatileMemory};

/// Where KVM has this memory: among the addresses that the guest leaves to devices.
pub(super) const BASE: u64 = 3 << 30;
pub(super) const SIZE: u64 = 24 << 20;
/// Where ring 0 sees it.
const HIGH: u64 = 0xffff_ffff_8000_0000;

// Offsets in it.
const ROOT: u64 = 0x0000;
const UPPER_TABLE: u64 = 0x1000;
const DIRECTORY: u64 = 0x2000;
const GDT: u64 = 0x3000;
const IDT: u64 = 0x4000;
const TSS: u64 = 0x5000;
const STUBS: u64 = 0x6000;
const STACK_TOP: u64 = 0x8000;
const LIST: u64 = 0x8000;
const TABLES: u64 = 0x10000;

const STUB_SIZE: u64 = 16;
/// The stubs are numbered by exception vector, and these follow.
pub(super) const SYSCALL_STUB: u8 = 32;
const REWRITE_STUB: u8 = 33;
pub(super) const LSTAR: u64 = stub_address(SYSCALL_STUB);
pub(super) const REWRITE: u64 = stub_address(REWRITE_STUB);
/// The most entries that one run of [`REWRITE`] takes.
pub(super) const LIST_LENGTH: usize = ((TABLES - LIST) / 8) as usize;
/// `l: pop rdi; add qword [rdi], 0; loop l; mov rax, cr3; mov cr3, rax; out 0, al`
const REWRITE_CODE: &[u8] = b"\x5f\x48\x83\x07\x00\xe2\xf9\x0f\x20\xd8\x0f\x22\xd8\xe6\x00\xf4";

const KERNEL_CS: u16 = 0x10;
pub(super) const USER_CS: u16 = 0x33;
pub(super) const USER_SS: u16 = 0x2b;
pub(super) const STAR: u64 = (USER_CS as u64 - 16) << 48 | (KERNEL_CS as u64) << 32;

const KERNEL_TABLE: u64 = pte::PRESENT | pte::WRITABLE | pte::ACCESSED;

const fn stub_address(stub: u8) -> u64 {
    HIGH + STUBS + stub as u64 * STUB_SIZE
}

/// The stub that holds an address, if one does.
pub(super) fn stub_at(rip: u64) -> Option<u8> {
    (stub_address(0)..REWRITE).contains(&rip).then(|| ((rip - stub_address(0)) / STUB_SIZE) as u8)
}

/// What the processor pushed on its way into a stub.
pub(super) struct Frame {
    pub(super) error: u32,
    pub(super) rip: u64,
    pub(super) rflags: u64,
    pub(super) rsp: u64,
}

pub(super) struct Monitor {
    region: MmapRegion,
    next_table: u64,
}

impl Monitor {
    pub(super) fn new() -> io::Result<Self> {
        let monitor = Self {
            region: MmapRegion::new(SIZE as usize).map_err(io::Error::other)?,
            next_table: TABLES,
        };
        let put = |offset: u64, value: u64| monitor.write(PhysAddr(BASE + offset), value);
        put(ROOT + 511 * 8, (BASE + UPPER_TABLE) | KERNEL_TABLE);
        put(UPPER_TABLE + 510 * 8, (BASE + DIRECTORY) | KERNEL_TABLE);
        for page in 0..SIZE >> 21 {
            put(
                DIRECTORY + 8 * page,
                (BASE + (page << 21)) | KERNEL_TABLE | pte::DIRTY | pte::LARGE,
            );
        }
        let descriptors = [
            (KERNEL_CS, 0x00af_9b00),
            (KERNEL_CS + 8, 0x00cf_9300),
            (USER_SS, 0x00cf_f300),
            (USER_CS, 0x00af_fb00),
        ];
        for (selector, kind) in descriptors {
            put(GDT + u64::from(selector & !7), kind << 32 | 0xffff);
        }
        for stub in 0..=SYSCALL_STUB {
            let (address, gate) = (stub_address(stub), IDT + 16 * u64::from(stub));
            // `out 0, al; hlt`
            put(address - HIGH, 0xf4_00e6);
            let kind = if stub == vector::BREAKPOINT { 0xee } else { 0x8e };
            put(
                gate,
                address & 0xffff
                    | u64::from(KERNEL_CS) << 16
                    | kind << 40
                    | (address >> 16 & 0xffff) << 48,
            );
            put(gate + 8, address >> 32);
        }
        for (word, code) in (0..).zip(REWRITE_CODE.as_chunks().0) {
            put(REWRITE - HIGH + 8 * word, u64::from_le_bytes(*code));
        }
        // The ring-0 stack at byte 4, and at byte 0x66 an I/O bitmap that lies past the limit.
        put(TSS, (HIGH + STACK_TOP) << 32);
        put(TSS + 8, (HIGH + STACK_TOP) >> 32);
        put(TSS + 0x60, 0x68 << 48);
        Ok(monitor)
    }

    pub(super) fn host_address(&self) -> u64 {
        self.region.as_ptr() as u64
    }

    fn word(&self, at: PhysAddr) -> &AtomicU64 {
        self.region
            .get_atomic_ref((at.0 - BASE) as usize)
            .expect("the monitor's addresses are its own")
    }

    pub(super) fn read(&self, at: PhysAddr) -> u64 {
        self.word(at).load(Relaxed)
    }

    pub(super) fn write(&self, at: PhysAddr, value: u64) {
        self.word(at).store(value, Relaxed);
    }

    /// The number of page tables that can still be made.
    pub(super) fn free_tables(&self) -> u64 {
        (SIZE - self.next_table) / PAGE_SIZE as u64
    }

    /// An empty page table. KVM remembers what a page held as one, so none is used twice.
    pub(super) fn new_table(&mut self) -> PhysAddr {
        self.next_table += PAGE_SIZE as u64;
        PhysAddr(BASE + self.next_table - PAGE_SIZE as u64)
    }

    /// A top page table that maps only the monitor.
    pub(super) fn new_root(&mut self) -> PhysAddr {
        let root = self.new_table();
        self.write(root + 511 * 8, (BASE + UPPER_TABLE) | KERNEL_TABLE);
        root
    }

    /// Lists entries for [`REWRITE`], and returns its stack pointer.
    pub(super) fn list(&self, entries: &[PhysAddr]) -> u64 {
        for (index, entry) in (0..).zip(entries) {
            self.write(PhysAddr(BASE + LIST + 8 * index), entry.0 - BASE + HIGH);
        }
        HIGH + LIST
    }

    pub(super) fn frame(&self) -> Frame {
        let [error, rip, _, rflags, rsp] =
            [6, 5, 4, 3, 2].map(|depth| self.read(PhysAddr(BASE + STACK_TOP - 8 * depth)));
        Frame { error: error as u32, rip, rflags, rsp }
    }
}

/// The system registers for ring 0 or ring 3, on top of those of a fresh vCPU.
pub(super) fn system_registers(fresh: kvm_sregs, user: bool) -> kvm_sregs {
    let (cs, ss) = if user { (USER_CS, USER_SS) } else { (KERNEL_CS, KERNEL_CS + 8) };
    let flat = kvm_segment {
        limit: !0,
        present: 1,
        dpl: (cs & 3) as u8,
        s: 1,
        g: 1,
        ..Default::default()
    };
    let null = kvm_segment { unusable: 1, ..Default::default() };
    let table = |offset, limit| kvm_dtable { base: HIGH + offset, limit, ..Default::default() };
    let guest = System::user(PhysAddr(BASE + ROOT));
    kvm_sregs {
        cs: kvm_segment { selector: cs, type_: 11, l: 1, ..flat },
        ss: kvm_segment { selector: ss, type_: 3, db: 1, ..flat },
        ds: null,
        es: null,
        fs: null,
        gs: null,
        tr: kvm_segment {
            base: HIGH + TSS,
            limit: 0x67,
            selector: 0x40,
            type_: 11,
            present: 1,
            ..Default::default()
        },
        gdt: table(GDT, 127),
        idt: table(IDT, 511),
        cr0: guest.cr0,
        cr3: guest.cr3,
        cr4: guest.cr4 | cr4::TSD,
        efer: guest.efer,
        ..fresh
    }
}
