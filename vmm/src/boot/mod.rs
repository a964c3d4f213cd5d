//! Does the work of firmware and a boot loader: prepares RAM and the CPU for Linux's 64-bit entry.
//!
//! ```text
//! 0x01000  descriptor table    0x07000  boot parameters    0x0e0000  ACPI tables
//! 0x02000  page tables         0x20000  command line       1 MiB up  the kernel, where it asks
//! ```
//!
//! The vCPUs' [save areas](relog_cpu::SaveArea) lie below the ACPI tables. The initramfs goes at the top of the RAM below 4 GiB.

mod acpi;
mod kernel;
#[cfg(test)]
mod tests;

use std::ops::Range;

use linux_loader::bootparam::{boot_e820_entry, boot_params};
use relog_cpu::bits::pte;
use relog_cpu::{PAGE_SIZE, PhysAddr, Seat, State, System, Table, gpr};
use relog_devices::{BoardConfig, Dma};
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use kernel::Kernel;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

const GDT_ADDRESS: u64 = 0x1000;
const PAGE_TABLES_ADDRESS: u64 = 0x2000;
const PARAMETERS_ADDRESS: u64 = 0x7000;
const CMDLINE_ADDRESS: u64 = 0x2_0000;
/// What a PC reserves for its video memory and firmware.
const FIRMWARE: Range<u64> = 0x9_f000..MIB;
const ACPI_ADDRESS: u64 = 0xe_0000;
/// Where the kernel may ask to be. The boot page tables map up to its end.
const KERNEL_SPACE: Range<u64> = MIB..GIB;

/// The kernel's limit, without the terminating zero.
const MAX_CMDLINE: usize = 2047;
/// What the kernel needs to reach its first process, beyond its image and its files.
const WORKING_MEMORY: u64 = 16 * MIB;

/// The boot protocol wants flat code and data segments at selectors 0x10 and 0x18.
const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
const BOOT_FLAG: u16 = 0xaa55;
const PROTOCOL_VERSION: u16 = 0x020f;
const LOADER_UNREGISTERED: u8 = 0xff;

/// What to boot.
#[derive(Clone, Copy, Debug)]
pub struct BootImage<'a> {
    /// The kernel as an ELF file (`vmlinux`).
    pub kernel: &'a [u8],
    /// The initramfs, or nothing.
    pub initrd: &'a [u8],
    /// The kernel's command line.
    pub cmdline: &'a str,
}

/// Why a guest cannot be booted.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The kernel is some other kind of file, or damaged.
    #[error("the kernel is not an x86-64 Linux kernel: {0}")]
    WrongKernel(&'static str),
    /// The kernel and the initramfs would not fit.
    #[error(
        "{} MiB of memory is too little for this kernel and its files; pass --memory {}M or more",
        given / MIB,
        needed.div_ceil(MIB)
    )]
    TooLittleMemory {
        /// The size of RAM, in bytes.
        given: u64,
        /// The least that may do, in bytes.
        needed: u64,
    },
    /// The initramfs does not fit below 4 GiB, however large RAM is.
    #[error("the initramfs is too large ({} MiB); put the files on a disk instead", .0 / MIB)]
    InitrdTooLarge(u64),
    /// The command line is too long, or holds a zero byte.
    #[error("the kernel's command line must be text of at most {MAX_CMDLINE} bytes")]
    Cmdline,
}

/// Fills fresh RAM for the board that `config` describes, and returns the CPU's first state.
pub fn load(image: &BootImage, config: &BoardConfig, ram: &mut dyn Dma) -> Result<State, Error> {
    if image.cmdline.len() > MAX_CMDLINE || image.cmdline.contains('\0') {
        return Err(Error::Cmdline);
    }
    let kernel = Kernel::parse(image.kernel)?;
    let regions: Vec<_> = ram
        .memory()
        .iter()
        .map(|region| region.start_addr().0..region.start_addr().0 + region.len())
        .collect();
    let initrd = place_initrd(image.initrd.len() as u64, kernel.end(), &regions)?;

    kernel.load(ram)?;
    let mut write = |address, bytes: &[u8]| {
        if !bytes.is_empty() {
            ram.will_write(PhysAddr(address), bytes.len() as u64);
            ram.memory().write_slice(bytes, GuestAddress(address)).expect("RAM's size was checked");
        }
    };
    write(initrd.start, image.initrd);
    write(CMDLINE_ADDRESS, image.cmdline.as_bytes());
    write(ACPI_ADDRESS, &acpi::tables(config, ACPI_ADDRESS));
    write(PARAMETERS_ADDRESS, parameters(initrd, &regions).as_slice());
    write(GDT_ADDRESS, bytemuck::bytes_of(&GDT));
    write(PAGE_TABLES_ADDRESS, bytemuck::cast_slice(&page_tables()));

    let mut state =
        State { system: System::kernel(PhysAddr(PAGE_TABLES_ADDRESS)), ..State::default() };
    state.system.gdt = Table { base: GDT_ADDRESS, limit: size_of_val(&GDT) as u32 - 1 };
    state.system.set_seat(Seat { number: 0, count: config.cpus() });
    state.registers.rip = kernel.entry();
    state.registers.gpr[gpr::RSI] = PARAMETERS_ADDRESS;
    state.registers.gpr[gpr::RSP] = CMDLINE_ADDRESS;
    Ok(state)
}

/// Checks that there is enough memory, and chooses the place of an initramfs of `size` bytes.
fn place_initrd(size: u64, kernel_end: u64, regions: &[Range<u64>]) -> Result<Range<u64>, Error> {
    let given = regions.iter().map(|region| region.end - region.start).sum();
    // The kernel unpacks the archive into a file system that may take half of the free memory.
    let needed = kernel_end + 3 * size + WORKING_MEMORY;
    if given < needed {
        return Err(Error::TooLittleMemory { given, needed });
    }
    let start = regions[0].end.saturating_sub(size.next_multiple_of(PAGE_SIZE as u64));
    if start < kernel_end { Err(Error::InitrdTooLarge(size)) } else { Ok(start..start + size) }
}

/// The "zero page" of Linux's boot protocol.
fn parameters(initrd: Range<u64>, regions: &[Range<u64>]) -> boot_params {
    let mut parameters = boot_params { acpi_rsdp_addr: ACPI_ADDRESS, ..Default::default() };
    let header = &mut parameters.hdr;
    header.boot_flag = BOOT_FLAG;
    header.header = u32::from_le_bytes(*b"HdrS");
    header.version = PROTOCOL_VERSION;
    header.type_of_loader = LOADER_UNREGISTERED;
    header.cmd_line_ptr = CMDLINE_ADDRESS as u32;
    header.cmdline_size = MAX_CMDLINE as u32;
    if !initrd.is_empty() {
        header.ramdisk_image = initrd.start as u32;
        header.ramdisk_size = (initrd.end - initrd.start) as u32;
    }

    let usable =
        regions.iter().map(|region| (region.start.max(FIRMWARE.end)..region.end, E820_RAM));
    let map = [(0..FIRMWARE.start, E820_RAM), (FIRMWARE, E820_RESERVED)].into_iter().chain(usable);
    for (index, (range, kind)) in map.enumerate() {
        parameters.e820_table[index] =
            boot_e820_entry { addr: range.start, size: range.end - range.start, r#type: kind };
        parameters.e820_entries += 1;
    }
    parameters
}

/// Three levels of page tables that map the first gigabyte to itself.
fn page_tables() -> [[u64; 512]; 3] {
    let rights = pte::PRESENT | pte::WRITABLE;
    let mut tables = [[0; 512]; 3];
    tables[0][0] = (PAGE_TABLES_ADDRESS + PAGE_SIZE as u64) | rights;
    tables[1][0] = (PAGE_TABLES_ADDRESS + 2 * PAGE_SIZE as u64) | rights;
    tables[2] = std::array::from_fn(|index| (index as u64 * 2 * MIB) | rights | pte::LARGE);
    tables
}
