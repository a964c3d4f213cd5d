//! The container: an ELF header, a program header for the notes and for each run of memory, then
//! their contents.

use std::collections::BTreeMap;
use std::io::{self, Write};

use object::elf::{self, ProgramFlags, ProgramHeader64, ProgramType, SectionHeader64};
use object::{LittleEndian as LE, pod};
use relog_introspect::Rights;

use super::memory::Piece;
use relog_introspect::elf::{Header, file_header, zeroed};

type Segment = ProgramHeader64<LE>;
type Section = SectionHeader64<LE>;

pub fn write(notes: &[u8], pieces: &BTreeMap<u64, Piece>, mut out: impl Write) -> io::Result<()> {
    let mut runs: Vec<(u64, u64, Rights)> = Vec::new();
    for (&address, piece) in pieces {
        match runs.last_mut() {
            Some((start, size, rights)) if address - *start == *size && *rights == piece.rights => {
                *size += piece.bytes.len() as u64;
            }
            _ => runs.push((address, piece.bytes.len() as u64, piece.rights)),
        }
    }
    let count = runs.len() + 1;
    let section = (count >= elf::PN_XNUM.into()).then(|| count_section(count));
    let section = section.as_ref().map_or(&[][..], pod::bytes_of);
    let segments_at = size_of::<Header>() + section.len();
    out.write_all(pod::bytes_of(&header(count, segments_at, !section.is_empty())))?;
    out.write_all(section)?;

    let mut offset = (segments_at + count * size_of::<Segment>()) as u64;
    let loads =
        runs.iter().map(|&(address, size, rights)| (elf::PT_LOAD, address, size, flags(rights)));
    for (kind, address, size, flags) in
        [(elf::PT_NOTE, 0, notes.len() as u64, elf::PF_R)].into_iter().chain(loads)
    {
        out.write_all(pod::bytes_of(&segment(kind, flags, offset, address, size)))?;
        offset += size;
    }
    out.write_all(notes)?;
    pieces.values().try_for_each(|piece| out.write_all(&piece.bytes))?;
    out.flush()
}

fn flags(rights: Rights) -> ProgramFlags {
    let all = [(rights.read, elf::PF_R), (rights.write, elf::PF_W), (rights.execute, elf::PF_X)];
    all.into_iter().filter(|(set, _)| *set).fold(ProgramFlags(0), |flags, (_, flag)| flags | flag)
}

fn header(count: usize, segments_at: usize, has_section: bool) -> Header {
    let mut header = file_header(elf::ET_CORE);
    header.e_phoff.set(LE, segments_at as u64);
    header.e_phentsize.set(LE, size_of::<Segment>() as u16);
    header.e_phnum.set(LE, count.try_into().unwrap_or(elf::PN_XNUM));
    if has_section {
        header.e_shoff.set(LE, size_of::<Header>() as u64);
        header.e_shentsize.set(LE, size_of::<Section>() as u16);
        header.e_shnum.set(LE, 1);
    }
    header
}

/// A number of segments that does not fit the header goes into the first section's.
fn count_section(count: usize) -> Section {
    let mut section = zeroed::<Section>();
    section.sh_info.set(LE, count as u32);
    section
}

fn segment(
    kind: ProgramType,
    flags: ProgramFlags,
    offset: u64,
    address: u64,
    size: u64,
) -> Segment {
    let mut segment = zeroed::<Segment>();
    segment.p_type.set(LE, kind);
    segment.p_flags.set(LE, flags);
    segment.p_offset.set(LE, offset);
    segment.p_vaddr.set(LE, address);
    segment.p_filesz.set(LE, size);
    segment.p_memsz.set(LE, if kind == elf::PT_LOAD { size } else { 0 });
    segment.p_align.set(LE, 1);
    segment
}

#[cfg(test)]
mod tests {
    use object::read::elf::{FileHeader, ProgramHeader};

    use super::*;

    #[test]
    fn neighbours_merge_and_any_number_of_segments_fits() {
        for runs in [3, 70_000] {
            let piece = |address: u64| {
                (address, Piece { bytes: vec![address as u8].into(), rights: Rights::default() })
            };
            let pieces = (0..runs).flat_map(|run| [piece(4 * run), piece(4 * run + 1)]).collect();
            let mut file = Vec::new();
            write(b"note", &pieces, &mut file).unwrap();

            let segments =
                Header::parse(&file[..]).unwrap().program_headers(LE, &file[..]).unwrap();
            assert_eq!(segments.len() as u64, runs + 1);
            assert_eq!(segments[0].data(LE, &file[..]), Ok(&b"note"[..]));
            assert_eq!(
                (segments[3].p_vaddr(LE), segments[3].data(LE, &file[..])),
                (8, Ok(&[8, 9][..]))
            );
        }
    }
}
