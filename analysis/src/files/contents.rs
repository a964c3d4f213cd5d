//! The bytes of files and streams, kept out of memory.

use std::cell::{Cell, OnceCell};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use rangemap::{RangeMap, RangeSet};
use relog_introspect::io::Piece;
use relog_replay::Replay;

const CHUNK: usize = 64 << 10;

/// A temporary file that only grows.
#[derive(Default)]
struct Spill {
    file: OnceCell<File>,
    length: Cell<u64>,
}

impl Spill {
    fn file(&self) -> io::Result<&File> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let file = tempfile::tempfile()?;
        Ok(self.file.get_or_init(|| file))
    }

    /// Returns where the bytes start.
    fn append(&self, bytes: &[u8]) -> io::Result<u64> {
        let start = self.length.get();
        self.file()?.write_all_at(bytes, start)?;
        self.length.set(start + bytes.len() as u64);
        Ok(start)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stored {
    Zeros,
    /// In the spill, this far from their offsets, with wrapping.
    Shifted(u64),
}

/// Those bytes of a file or a stream that a recording holds. Clones share their storage.
#[derive(Clone, Default)]
pub struct Contents {
    pub(crate) size: u64,
    known: RangeMap<u64, Stored>,
    spill: Rc<Spill>,
}

impl Contents {
    /// The size of the whole, be its bytes known or not.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The parts of `bytes` that are not known.
    pub fn missing(&self, bytes: &Range<u64>) -> Vec<Range<u64>> {
        self.known.gaps(bytes).collect()
    }

    /// Writes out some bytes, of which none may be [missing](Self::missing).
    pub fn copy(&self, bytes: &Range<u64>, out: &mut dyn Write) -> io::Result<()> {
        assert!(self.missing(bytes).is_empty(), "some of {bytes:?} are missing");
        let mut buffer = vec![0; (bytes.end - bytes.start).min(CHUNK as u64) as usize];
        for (run, stored) in self.known.overlapping(bytes) {
            let end = run.end.min(bytes.end);
            for start in (run.start.max(bytes.start)..end).step_by(CHUNK) {
                let chunk = &mut buffer[..(end - start).min(CHUNK as u64) as usize];
                match *stored {
                    Stored::Zeros => chunk.fill(0),
                    Stored::Shifted(by) => {
                        self.spill.file()?.read_exact_at(chunk, start.wrapping_add(by))?
                    }
                }
                out.write_all(chunk)?;
            }
        }
        Ok(())
    }

    /// The known bytes at the start of `bytes`.
    pub(crate) fn prefix(&self, bytes: &Range<u64>) -> io::Result<Vec<u8>> {
        let end = self.known.gaps(bytes).next().map_or(bytes.end, |missing| missing.start);
        let mut prefix = Vec::new();
        if bytes.start < end {
            self.copy(&(bytes.start..end), &mut prefix)?;
        }
        Ok(prefix)
    }

    /// The offsets at which the known bytes have `text`, which is not empty.
    pub(crate) fn find(&self, text: &[u8]) -> io::Result<Vec<u64>> {
        let stored = self.known.iter().filter(|(_, stored)| **stored != Stored::Zeros);
        let stored: RangeSet<u64> = stored
            .map(|(run, _)| run.start..run.end.min(self.size))
            .filter(|run| !run.is_empty())
            .collect();
        let (finder, mut found) = (memchr::memmem::Finder::new(text), Vec::new());
        for run in stored {
            for start in run.clone().step_by(CHUNK) {
                let end = run.end.min(start + (CHUNK + text.len() - 1) as u64);
                let chunk = self.prefix(&(start..end))?;
                found.extend(finder.find_iter(&chunk).map(|at| start + at as u64));
            }
        }
        Ok(found)
    }

    /// Other contents with the same storage, of which nothing is known.
    pub(crate) fn sibling(&self) -> Self {
        Self { spill: self.spill.clone(), ..Self::default() }
    }

    /// Notes that the bytes from `offset` are what `pieces` hold now, where the replay knows that.
    pub(crate) fn learn(
        &mut self,
        replay: &Replay,
        mut offset: u64,
        pieces: &[Piece],
    ) -> io::Result<()> {
        for piece in pieces {
            let known = replay.known().prefix(piece.at, piece.length);
            if let Some(page) = replay.cpu().ram().page(piece.at.frame()).filter(|_| known > 0) {
                self.set(offset, &page[piece.at.offset()..][..known])?;
            }
            offset += piece.length as u64;
        }
        Ok(())
    }

    fn set(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let stored = Stored::Shifted(self.spill.append(bytes)?.wrapping_sub(offset));
        self.known.insert(offset..offset + bytes.len() as u64, stored);
        Ok(())
    }

    pub(crate) fn zero(&mut self, bytes: Range<u64>) {
        self.known.insert(bytes, Stored::Zeros);
    }

    pub(crate) fn forget(&mut self, bytes: Range<u64>) {
        self.known.remove(bytes);
    }
}
