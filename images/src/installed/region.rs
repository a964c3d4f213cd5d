//! A part of a disk, as the crates that read partitions and file systems want it.

use std::{
    collections::HashMap,
    error,
    io::{self, ErrorKind, Read, Seek, SeekFrom, Write},
    ops::Range,
    rc::Rc,
};

use relog_disk::DiskFile;

/// The disk is read in pieces of this size, since a qcow2 image may have to unpack as much for a byte.
const PIECE: u64 = 64 << 10;
const MOST_PIECES: usize = 64;
/// Every read uses up fuel, which ends the search in a file system that leads in a circle.
const FUEL: u64 = if cfg!(test) { 64 << 20 } else { 4 << 30 };
const SMALLEST_READ: u64 = 256;

/// A range of a disk's bytes that can be read, and nothing else.
pub(super) struct Region {
    disk: Rc<DiskFile>,
    range: Range<u64>,
    position: u64,
    pieces: HashMap<u64, Vec<u8>>,
    fuel: u64,
}

impl Region {
    /// `range` must lie within the disk.
    pub fn new(disk: &Rc<DiskFile>, range: Range<u64>) -> Self {
        Self { disk: disk.clone(), range, position: 0, pieces: HashMap::new(), fuel: FUEL }
    }

    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn read_at(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.position = offset;
        self.read_exact(bytes)
    }

    /// Whether `magic` is at `offset`.
    pub fn has(&mut self, offset: u64, magic: &[u8]) -> io::Result<bool> {
        let mut found = vec![0; magic.len()];
        match self.read_at(offset, &mut found) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
            result => result.map(|()| found == magic),
        }
    }

    fn spend(&mut self, fuel: u64) -> io::Result<()> {
        let left = self.fuel.checked_sub(fuel);
        self.fuel = left.ok_or_else(|| io::Error::other("reading it takes no end"))?;
        Ok(())
    }

    fn piece(&mut self, start: u64) -> io::Result<&[u8]> {
        if !self.pieces.contains_key(&start) {
            self.spend(PIECE)?;
            let mut piece = vec![0; PIECE.min(self.len() - start) as usize];
            self.disk.read(self.range.start + start, &mut piece)?;
            if self.pieces.len() == MOST_PIECES {
                self.pieces.clear();
            }
            self.pieces.insert(start, piece);
        }
        Ok(&self.pieces[&start])
    }
}

impl Read for Region {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.spend((bytes.len() as u64).clamp(SMALLEST_READ, PIECE))?;
        if self.position >= self.len() {
            return Ok(0);
        }
        let skipped = self.position % PIECE;
        let mut rest = &self.piece(self.position - skipped)?[skipped as usize..];
        let length = rest.read(bytes)?;
        self.position += length as u64;
        Ok(length)
    }
}

impl Seek for Region {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(offset) => self.len().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// fatfs asks for this even to read.
impl Write for Region {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        Err(ErrorKind::ReadOnlyFilesystem.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl ext4_view::Ext4Read for Region {
    fn read(
        &mut self,
        offset: u64,
        bytes: &mut [u8],
    ) -> Result<(), Box<dyn error::Error + Send + Sync>> {
        Ok(self.read_at(offset, bytes)?)
    }
}

impl lamxfs::BlockRead for Region {
    type Error = io::Error;

    fn read_at(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        Self::read_at(self, offset, bytes)
    }
}
