//! A program or library at its place in a process.

use std::path::Path;
use std::rc::Rc;

use crate::{Mapping, Program};
use object::elf::{DT_DEBUG, DT_NULL};
use relog_cpu::VirtAddr;

use super::elf::Elf;

/// A file on this host, and where a process has loaded it.
#[derive(Clone, Debug)]
pub struct Module {
    pub(super) elf: Rc<Elf>,
    /// What was added to the file's addresses.
    pub bias: u64,
    /// Whether it is the program rather than a library.
    pub is_program: bool,
}

impl PartialEq for Module {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.elf, &other.elf) && self.bias == other.bias
    }
}

impl Module {
    /// Places `elf` by one of its executable mappings.
    pub(super) fn new(elf: Rc<Elf>, mapping: &Mapping, program: &Program) -> Option<Self> {
        let code = elf.loads.iter().find(|load| {
            let stored = VirtAddr(load.offset).page().0..load.offset.saturating_add(load.file_size);
            load.executable && stored.contains(&mapping.offset)
        })?;
        let unbiased = code.address.wrapping_sub(code.offset).wrapping_add(mapping.offset);
        let bias = mapping.range.start.wrapping_sub(unbiased);
        let mut module = Self { elf, bias, is_program: false };
        module.is_program = match program.auxv.iter().find(|(key, _)| *key == libc::AT_ENTRY) {
            Some(&(_, entry)) => module.contains(entry),
            None => mapping.path == program.path,
        };
        Some(module)
    }

    /// The file on this host.
    pub fn path(&self) -> &Path {
        &self.elf.path
    }

    /// Whether the process's `address` lies in one of the module's segments.
    pub fn contains(&self, address: u64) -> bool {
        let address = address.wrapping_sub(self.bias);
        self.elf.loads.iter().any(|load| address.wrapping_sub(load.address) < load.memory_size)
    }

    /// The address of the dynamic section in the process, or zero.
    pub fn dynamic(&self) -> u64 {
        self.elf.dynamic.map_or(0, |dynamic| dynamic.address.wrapping_add(self.bias))
    }

    /// Where the loader tells debuggers of its list of libraries: the value of the `DT_DEBUG` entry.
    pub fn debug_slot(&self) -> Option<u64> {
        const ENTRY: usize = 16;
        const MAX_ENTRIES: usize = 1024;
        let mut entries = [[0; ENTRY]; MAX_ENTRIES];
        self.elf.read(self.elf.dynamic?.offset, entries.as_flattened_mut());
        let mut tags = entries
            .map(|entry| u128::from_le_bytes(entry) as i64)
            .into_iter()
            .take_while(|&tag| tag != DT_NULL.0);
        let index = tags.position(|tag| tag == DT_DEBUG.0)?;
        Some(self.dynamic().wrapping_add((ENTRY * index + 8) as u64))
    }

    /// Reads code or constants from the file, and returns how many leading bytes it has.
    pub fn read_constant(&self, at: VirtAddr, bytes: &mut [u8]) -> usize {
        let address = at.0.wrapping_sub(self.bias);
        let mut constant = self.elf.loads.iter().filter(|load| !load.writable);
        let Some(load) = constant.find(|load| load.stored().contains(&address)) else { return 0 };
        let length = bytes.len().min((load.stored().end - address) as usize);
        self.elf.read(load.offset.wrapping_add(address - load.address), &mut bytes[..length])
    }
}
