//! The headers of an ELF file on this host.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use object::read::elf::{ElfFile64, FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache, elf};

/// A program header.
#[derive(Clone, Copy, Debug)]
pub(super) struct Segment {
    pub address: u64,
    pub offset: u64,
    pub file_size: u64,
    pub memory_size: u64,
    pub alignment: u64,
    pub writable: bool,
    pub executable: bool,
}

impl Segment {
    /// The addresses whose bytes the file holds, before relocation.
    pub fn stored(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.file_size)
    }
}

/// An open x86-64 program or shared library.
#[derive(Debug)]
pub(super) struct Elf {
    pub path: PathBuf,
    /// Empty if the file has none.
    pub build_id: Vec<u8>,
    pub loads: Vec<Segment>,
    pub dynamic: Option<Segment>,
    pub tls: Option<Segment>,
    file: File,
}

/// An ELF file whose tables are read on demand.
pub(super) type Tables<'a> = ElfFile64<'a, LE, &'a ReadCache<&'a File>>;

impl Elf {
    /// Opens `path`, unless it is missing or is anything but a 64-bit ELF file.
    pub fn open(path: &Path) -> Option<Self> {
        // A recording chooses the path, and merely opening a device or a pipe can have effects.
        let path = path.canonicalize().ok().filter(|path| path.is_file())?;
        let file = File::open(&path).ok()?;
        let data = &ReadCache::new(&file);
        let headers = elf::FileHeader64::<LE>::parse(data).ok()?.program_headers(LE, data).ok()?;
        let segments = |kind| {
            headers.iter().filter(move |header| header.p_type(LE) == kind).map(|header| Segment {
                address: header.p_vaddr(LE),
                offset: header.p_offset(LE),
                file_size: header.p_filesz(LE),
                memory_size: header.p_memsz(LE),
                alignment: header.p_align(LE).max(1),
                writable: header.p_flags(LE).contains(elf::PF_W),
                executable: header.p_flags(LE).contains(elf::PF_X),
            })
        };
        let build_id = (headers.iter())
            .filter_map(|header| header.notes(LE, data).ok()?)
            .flat_map(|notes| notes.map_while(Result::ok))
            .find(|note| {
                note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID
            })
            .map_or_else(Vec::new, |note| note.desc().to_vec());
        let loads = segments(elf::PT_LOAD).collect();
        let (dynamic, tls) = (segments(elf::PT_DYNAMIC).next(), segments(elf::PT_TLS).next());
        Some(Self { path, build_id, loads, dynamic, tls, file })
    }

    /// Lends the file's sections, symbols and relocations to `read`.
    pub fn with_tables<T>(&self, read: impl FnOnce(&Tables<'_>) -> Option<T>) -> Option<T> {
        read(&Tables::parse(&ReadCache::new(&self.file)).ok()?)
    }

    /// Reads bytes from `offset`, and returns how many the file had.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> usize {
        self.file.read_at(bytes, offset).unwrap_or(0)
    }
}
