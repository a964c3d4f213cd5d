use linux_loader::elf::{EM_X86_64, ET_EXEC, Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use relog_cpu::DmaMemory;

use super::*;

const CODE: &[u8] = b"\xf4\xeb\xfd";
const ENTRY: u64 = 16 * MIB;

struct TestRam(DmaMemory);

impl Dma for TestRam {
    fn memory(&self) -> &DmaMemory {
        &self.0
    }

    fn will_write(&mut self, at: PhysAddr, length: u64) {
        assert!(self.0.check_range(GuestAddress(at.0), length as usize));
    }
}

fn ram(regions: &[(u64, u64)]) -> TestRam {
    let ranges: Vec<_> =
        regions.iter().map(|&(at, size)| (GuestAddress(at), size as usize)).collect();
    TestRam(DmaMemory::from_ranges(&ranges).unwrap())
}

fn tiny_kernel() -> Vec<u8> {
    let header = Elf64_Ehdr {
        e_ident: *b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
        e_type: ET_EXEC,
        e_machine: EM_X86_64,
        e_entry: ENTRY,
        e_phoff: 64,
        e_phentsize: 56,
        e_phnum: 1,
        ..Default::default()
    };
    let segment = Elf64_Phdr {
        p_type: PT_LOAD,
        p_offset: 120,
        p_vaddr: 0xffff_ffff_8100_0000,
        p_paddr: ENTRY,
        p_filesz: CODE.len() as u64,
        p_memsz: MIB,
        ..Default::default()
    };
    [header.as_slice(), segment.as_slice(), CODE].concat()
}

fn boot(kernel: &[u8], ram: &mut TestRam) -> Result<State, Error> {
    load(&BootImage { kernel, initrd: b"files", cmdline: "quiet" }, &BoardConfig::default(), ram)
}

#[test]
fn a_large_guest_finds_its_kernel_files_and_memory() {
    let mut ram = ram(&[(0, 3 * GIB), (4 * GIB, 13 * GIB)]);
    let state = boot(&tiny_kernel(), &mut ram).unwrap();
    let holds = |address: u64, expected: &[u8]| {
        let mut found = vec![0; expected.len()];
        ram.0.read_slice(&mut found, GuestAddress(address)).unwrap();
        assert_eq!(found, expected);
    };
    let zero_page: boot_params =
        ram.0.read_obj(GuestAddress(state.registers.gpr[gpr::RSI])).unwrap();
    holds(state.registers.rip, CODE);
    holds(zero_page.hdr.ramdisk_image.into(), b"files");
    holds(zero_page.hdr.cmd_line_ptr.into(), b"quiet\0");
    holds(zero_page.acpi_rsdp_addr, b"RSD PTR ");
    let usable = zero_page.e820_table.into_iter().filter(|entry| entry.r#type == E820_RAM);
    let total: u64 = usable.map(|entry| entry.size).sum();
    assert_eq!(total, 16 * GIB - (FIRMWARE.end - FIRMWARE.start));
}

#[test]
fn too_little_memory_says_how_much_would_do() {
    let error = boot(&tiny_kernel(), &mut ram(&[(0, 8 * MIB)])).unwrap_err();
    assert!(error.to_string().contains("--memory 34M"), "{error}");
    assert!(boot(&tiny_kernel(), &mut ram(&[(0, 34 * MIB)])).is_ok());
}

#[test]
fn other_files_are_refused() {
    let program = std::fs::read("/bin/sh").unwrap();
    for file in [&b""[..], b"text", &program, &tiny_kernel()[..121]] {
        assert!(matches!(boot(file, &mut ram(&[(0, 64 * MIB)])), Err(Error::WrongKernel(_))));
    }
}

#[test]
fn a_damaged_kernel_loads_or_is_refused() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut ram = ram(&[(0, 64 * MIB)]);
    let loaded = (0..3000).filter(|_| {
        let mut kernel = tiny_kernel();
        for _ in 0..random.usize(1..4) {
            kernel[random.usize(..120)] = random.choice([0, 1, 0x7f, 0xff]).unwrap();
        }
        boot(&kernel, &mut ram).is_ok()
    });
    assert!((100..2900).contains(&loaded.count()));
}
