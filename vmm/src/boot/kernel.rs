//! Checks the kernel's ELF file and has linux-loader copy it into RAM.

use std::io::Cursor;

use linux_loader::elf::{
    EI_CLASS, ELFCLASS64, EM_X86_64, ET_EXEC, Elf64_Ehdr, Elf64_Phdr, PT_LOAD,
};
use linux_loader::loader::{Elf, KernelLoader};
use relog_cpu::PhysAddr;
use relog_devices::Dma;
use vm_memory::{ByteValued, GuestAddress};

use super::{Error, KERNEL_SPACE};

/// Linux has about five.
const MAX_SEGMENTS: u16 = 64;
const DAMAGED: Error = Error::WrongKernel("the file is cut short or damaged");
const PROGRAM: Error = Error::WrongKernel("it is an ordinary program or library");

/// A kernel whose segments lie within its file and within [`KERNEL_SPACE`].
pub(super) struct Kernel<'a> {
    file: &'a [u8],
    entry: u64,
    segments: Vec<Elf64_Phdr>,
}

impl<'a> Kernel<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, Error> {
        if !file.starts_with(b"\x7fELF") {
            return Err(Error::WrongKernel("it is not an ELF file"));
        }
        let header: Elf64_Ehdr = read(file, 0)?;
        if header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != EM_X86_64 {
            return Err(Error::WrongKernel("it was built for another processor"));
        }
        if header.e_type != ET_EXEC {
            return Err(PROGRAM);
        }
        if header.e_phnum > MAX_SEGMENTS {
            return Err(DAMAGED);
        }
        let mut segments = Vec::new();
        for index in 0..u64::from(header.e_phnum) {
            let offset = header.e_phoff.saturating_add(index * size_of::<Elf64_Phdr>() as u64);
            let segment: Elf64_Phdr = read(file, offset)?;
            if segment.p_type == PT_LOAD {
                check_segment(&segment, file)?;
                segments.push(segment);
            }
        }
        // A kernel is linked for the upper half of the address space, but entered physically.
        let holds_entry = |segment: &Elf64_Phdr| {
            (segment.p_paddr..segment.p_paddr + segment.p_filesz).contains(&header.e_entry)
                && segment.p_vaddr != segment.p_paddr
        };
        if !segments.iter().any(holds_entry) {
            return Err(PROGRAM);
        }
        Ok(Self { file, entry: header.e_entry, segments })
    }

    /// The physical address of the first instruction.
    pub fn entry(&self) -> u64 {
        self.entry
    }

    /// The first physical address above the kernel.
    pub fn end(&self) -> u64 {
        self.segments.iter().map(|segment| segment.p_paddr + segment.p_memsz).max().unwrap_or(0)
    }

    /// Copies the kernel into RAM, which must reach to its [`end`](Self::end).
    pub fn load(&self, ram: &mut dyn Dma) -> Result<(), Error> {
        for segment in self.segments.iter().filter(|segment| segment.p_filesz > 0) {
            ram.will_write(PhysAddr(segment.p_paddr), segment.p_filesz);
        }
        // Given an offset, the loader does not look for a Xen entry point, which we would not use.
        Elf::load(ram.memory(), Some(GuestAddress(0)), &mut Cursor::new(self.file), None)
            .map(drop)
            .map_err(|_| DAMAGED)
    }
}

fn check_segment(segment: &Elf64_Phdr, file: &[u8]) -> Result<(), Error> {
    if segment.p_filesz > segment.p_memsz
        || segment.p_offset.saturating_add(segment.p_filesz) > file.len() as u64
    {
        return Err(DAMAGED);
    }
    let end = segment.p_paddr.saturating_add(segment.p_memsz);
    if segment.p_paddr < KERNEL_SPACE.start || end > KERNEL_SPACE.end {
        return Err(Error::WrongKernel("it asks to be loaded below 1 MiB or above 1 GiB"));
    }
    Ok(())
}

fn read<T: ByteValued + Default>(file: &[u8], offset: u64) -> Result<T, Error> {
    let bytes = file.get(offset as usize..).and_then(|rest| rest.get(..size_of::<T>()));
    let mut value = T::default();
    value.as_mut_slice().copy_from_slice(bytes.ok_or(DAMAGED)?);
    Ok(value)
}
