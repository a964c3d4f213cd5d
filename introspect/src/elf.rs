//! What core files and the file of a kernel's symbols have in common.

use object::elf::{self, FileHeader64, FileType, Ident, NoteType};
use object::{LittleEndian as LE, pod};

/// The header of a 64-bit, little-endian file.
pub type Header = FileHeader64<LE>;

/// The header of an x86-64 file with no segments and no sections.
pub fn file_header(kind: FileType) -> Header {
    let mut header = zeroed::<Header>();
    header.e_ident = Ident {
        magic: elf::ELFMAG,
        class: elf::ELFCLASS64,
        data: elf::ELFDATA2LSB,
        version: elf::EV_CURRENT,
        ..header.e_ident
    };
    header.e_type.set(LE, kind);
    header.e_machine.set(LE, elf::EM_X86_64);
    header.e_version.set(LE, elf::EV_CURRENT.0.into());
    header.e_ehsize.set(LE, size_of::<Header>() as u16);
    header
}

/// A header of any kind with every field zero.
pub fn zeroed<T: pod::Pod>() -> T {
    *pod::from_bytes(&[0; 64]).expect("the headers are at most 64 bytes, and unaligned").0
}

/// Appends a note.
pub fn add_note(notes: &mut Vec<u8>, owner: &str, kind: NoteType, contents: &[u8]) {
    notes.extend(
        [owner.len() as u32 + 1, contents.len() as u32, kind.0]
            .map(u32::to_le_bytes)
            .as_flattened(),
    );
    for part in [format!("{owner}\0").as_bytes(), contents] {
        notes.extend(part);
        notes.resize(notes.len().next_multiple_of(4), 0);
    }
}
