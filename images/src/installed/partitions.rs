//! A disk's partitions, from its GPT or MBR.

use std::{io, ops::Range, rc::Rc};

use gpt::disk::LogicalBlockSize;
use relog_disk::DiskFile;

use super::region::Region;

const SECTOR: u64 = 512;
const GPT_ENTRY_SIZE: u32 = 128;
/// Tools make 128, and Linux shows 255.
const MOST_GPT_ENTRIES: u32 = 1024;
const MBR_SIGNATURE_OFFSET: u64 = 510;

pub(super) struct Partition {
    /// As in `/dev/vda1`.
    pub number: u32,
    /// What `root=PARTUUID=` calls it.
    pub uuid: String,
    /// Its bytes on the disk, which a damaged table may place anywhere.
    pub range: Range<u64>,
}

/// The partitions, or none if the disk has no table.
pub(super) fn read(disk: &Rc<DiskFile>) -> io::Result<Vec<Partition>> {
    let mut whole = Region::new(disk, 0..disk.size());
    if whole.has(SECTOR, b"EFI PART")? {
        read_gpt(whole)
    } else if whole.has(MBR_SIGNATURE_OFFSET, b"\x55\xaa")? {
        read_mbr(whole)
    } else {
        Ok(Vec::new())
    }
}

fn read_gpt(mut disk: Region) -> io::Result<Vec<Partition>> {
    let header = gpt::header::read_header_from_arbitrary_device(&mut disk, LogicalBlockSize::Lb512);
    let header = header.map_err(io::Error::other)?;
    if header.part_size != GPT_ENTRY_SIZE || header.num_parts > MOST_GPT_ENTRIES {
        return Err(io::Error::other("its entries are too many, or of an unknown size"));
    }
    let entries =
        gpt::partition::file_read_partitions(&mut disk, &header, LogicalBlockSize::Lb512)?;
    let used = entries.into_iter().filter(|(_, entry)| entry.is_used());
    let partitions = used.map(|(number, entry)| Partition {
        number,
        uuid: entry.part_guid.to_string(),
        range: bytes(entry.first_lba..entry.last_lba.saturating_add(1)),
    });
    Ok(partitions.collect())
}

fn read_mbr(mut disk: Region) -> io::Result<Vec<Partition>> {
    let table = mbrman::MBR::read_from(&mut disk, SECTOR as u32).map_err(io::Error::other)?;
    let signature = u32::from_le_bytes(table.header.disk_signature);
    let used = table.iter().filter(|(_, entry)| entry.is_used() && !entry.is_extended());
    let partitions = used.map(|(number, entry)| {
        let start = u64::from(entry.starting_lba);
        Partition {
            number: number as u32,
            uuid: format!("{signature:08x}-{number:02x}"),
            range: bytes(start..start + u64::from(entry.sectors)),
        }
    });
    Ok(partitions.collect())
}

fn bytes(sectors: Range<u64>) -> Range<u64> {
    sectors.start.saturating_mul(SECTOR)..sectors.end.saturating_mul(SECTOR)
}
