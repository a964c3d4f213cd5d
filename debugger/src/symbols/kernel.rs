//! An ELF file made of a kernel's symbols, because gdb takes symbols in no other form.

use object::elf::{self, FileHeader64, SectionHeader64, Sym64};
use object::{LittleEndian as LE, U16, U32, U64, bytes_of, bytes_of_slice};
use relog_introspect::Symbols;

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
pub(crate) fn kernel_elf(kernel: &Symbols) -> Vec<u8> {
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
    let note = build_id_note(kernel.build_id());
    let note_at = size_of::<FileHeader64<LE>>() + names.len() * size_of::<SectionHeader64<LE>>();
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

fn build_id_note(build_id: &[u8]) -> Vec<u8> {
    let words = [4, build_id.len() as u32, elf::NT_GNU_BUILD_ID.0].map(u32::to_le_bytes);
    let mut note = [words.as_flattened(), b"GNU\0", build_id].concat();
    note.resize(if build_id.is_empty() { 0 } else { note.len().next_multiple_of(4) }, 0);
    note
}

fn header(sections: u16) -> FileHeader64<LE> {
    let size = size_of::<FileHeader64<LE>>() as u16;
    FileHeader64 {
        e_ident: elf::Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_NONE,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(LE, elf::ET_EXEC),
        e_machine: U16::new(LE, elf::EM_X86_64),
        e_version: U32::new(LE, elf::EV_CURRENT.0.into()),
        e_entry: U64::new(LE, 0),
        e_phoff: U64::new(LE, 0),
        e_shoff: U64::new(LE, size.into()),
        e_flags: U32::new(LE, elf::FileFlags(0)),
        e_ehsize: U16::new(LE, size),
        e_phentsize: U16::new(LE, 0),
        e_phnum: U16::new(LE, 0),
        e_shentsize: U16::new(LE, size_of::<SectionHeader64<LE>>() as u16),
        e_shnum: U16::new(LE, sections),
        e_shstrndx: U16::new(LE, elf::SymbolSection(STRINGS)),
    }
}
