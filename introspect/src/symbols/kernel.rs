//! An ELF file made of a kernel's symbols, because gdb takes symbols in no other form.

use crate::Symbols;
use object::elf::{self, SectionHeader64, Sym64};
use object::{LittleEndian as LE, U16, U32, U64, bytes_of, bytes_of_slice};

use crate::elf::{Header, add_note, file_header};

const TEXT: u16 = 1;
const DATA: u16 = 2;
const STRINGS: u16 = 4;

/// A table of names, which each start at the offset that `add` gives.
struct Strings(Vec<u8>);

impl Strings {
    fn add(&mut self, name: &str) -> U32<LE> {
        let offset = self.0.len() as u32;
        self.0.extend(name.bytes().chain([0]));
        U32::new(LE, offset)
    }
}

/// An executable with no contents: sections that span the symbols, a table of them, and the build
/// id, by which gdb finds the kernel's full debug information where that is installed.
pub fn kernel_elf(kernel: &Symbols) -> Vec<u8> {
    // Per-CPU variables have offsets for addresses, which would only mislabel null pointers.
    let symbols: Vec<_> = kernel.iter().filter(|symbol| symbol.address >> 63 != 0).collect();
    let code = || symbols.iter().filter(|symbol| symbol.is_function).map(|symbol| symbol.address);
    let text = code().min().unwrap_or(0)..code().max().unwrap_or(0).saturating_add(1);
    let end = symbols.iter().map(|symbol| symbol.address).fold(text.end, u64::max);

    let mut strings = Strings(vec![0]);
    let mut table = vec![Sym64::<LE>::default()];
    table.extend(symbols.iter().map(|symbol| {
        let kind = if symbol.is_function { elf::STT_FUNC } else { elf::STT_OBJECT };
        let section = if symbol.address < text.end { TEXT } else { DATA };
        Sym64 {
            st_name: strings.add(symbol.name),
            st_info: elf::SymbolInfo::new(elf::STB_GLOBAL, kind),
            st_shndx: U16::new(LE, elf::SymbolSection(section)),
            st_value: U64::new(LE, symbol.address),
            ..Sym64::default()
        }
    }));
    let table = bytes_of_slice(&table);

    let names = ["", ".text", ".data", ".symtab", ".strtab", ".note.gnu.build-id"];
    let names = names.map(|name| strings.add(name));
    let mut note = Vec::new();
    if !kernel.build_id().is_empty() {
        add_note(&mut note, "GNU", elf::NT_GNU_BUILD_ID, kernel.build_id());
    }
    let note_at = size_of::<Header>() + names.len() * size_of::<SectionHeader64<LE>>();
    let table_at = note_at + note.len();
    let section = |index: usize, kind, flags, address, offset: usize, size| SectionHeader64 {
        sh_name: names[index],
        sh_type: U32::new(LE, kind),
        sh_flags: U64::new(LE, flags),
        sh_addr: U64::new(LE, address),
        sh_offset: U64::new(LE, offset as u64),
        sh_size: U64::new(LE, size),
        sh_link: U32::new(LE, 0),
        sh_info: U32::new(LE, 0),
        sh_addralign: U64::new(LE, 0),
        sh_entsize: U64::new(LE, 0),
    };
    let (none, runs) = (elf::SectionFlags(0), elf::SHF_ALLOC | elf::SHF_EXECINSTR);
    let sections = [
        section(0, elf::SHT_NULL, none, 0, 0, 0),
        section(1, elf::SHT_NOBITS, runs, text.start, 0, text.end - text.start),
        section(2, elf::SHT_NOBITS, elf::SHF_ALLOC | elf::SHF_WRITE, text.end, 0, end - text.end),
        SectionHeader64 {
            sh_link: U32::new(LE, STRINGS.into()),
            // The index of the first global symbol.
            sh_info: U32::new(LE, 1),
            sh_entsize: U64::new(LE, size_of::<Sym64<LE>>() as u64),
            ..section(3, elf::SHT_SYMTAB, none, 0, table_at, table.len() as u64)
        },
        section(4, elf::SHT_STRTAB, none, 0, table_at + table.len(), strings.0.len() as u64),
        section(5, elf::SHT_NOTE, none, 0, note_at, note.len() as u64),
    ];
    let header = header(sections.len() as u16);
    [bytes_of(&header), bytes_of_slice(&sections), &note, table, &strings.0].concat()
}

fn header(sections: u16) -> Header {
    let mut header = file_header(elf::ET_EXEC);
    header.e_shoff.set(LE, size_of::<Header>() as u64);
    header.e_shentsize.set(LE, size_of::<SectionHeader64<LE>>() as u16);
    header.e_shnum.set(LE, sections);
    header.e_shstrndx.set(LE, elf::SymbolSection(STRINGS));
    header
}
