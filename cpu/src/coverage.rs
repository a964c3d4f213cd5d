//! Which bytes of RAM the processor has run and which it has written, at little cost to its speed.
//!
//! Code counts as run once it is translated. Translated code appends each write to a *write log*, which
//! the dispatcher empties into a bitmap; an observer would have to take a TLB miss for every one.

use crate::mapping::Mapping;
use crate::{Cpu, Error, Frame, PAGE_SIZE, PhysAddr, Ram, VirtAddr};
use rustc_hash::FxHashSet;

/// One bit for each byte of a page, lowest first.
pub type PageBits = [u64; PAGE_SIZE / WORD];

/// A write in the write log: its host address and its size.
pub(crate) type WriteRecord = [u64; 2];

const WORD: usize = u64::BITS as usize;

pub(crate) struct Coverage {
    executed: FxHashSet<(PhysAddr, usize)>,
    written: Mapping<PageBits>,
    write_log: Mapping<WriteRecord>,
}

impl Coverage {
    /// The most instructions that translated code may be given at once. Each takes one record at
    /// most, and the write log has room for twice as many.
    pub(crate) const BUDGET: u64 = 4096;

    /// The host address of the empty write log.
    pub(crate) fn write_log_start(&self) -> u64 {
        self.write_log.pointer() as u64
    }

    /// Takes in the write log up to the host address `end`.
    pub(crate) fn take_write_log(&mut self, end: u64, ram: &Ram) {
        let (base, steps) = (ram.host_address(PhysAddr(0)), end - self.write_log_start());
        for &[host, size] in &self.write_log[..steps as usize / size_of::<WriteRecord>()] {
            for (at, part) in PhysAddr(host.wrapping_sub(base)).pieces(size as usize) {
                mark(&mut self.written, at, part.len());
            }
        }
    }

    /// Notes a write within one page.
    pub(crate) fn write(&mut self, at: PhysAddr, length: usize) {
        mark(&mut self.written, at, length);
    }
}

/// Ignores what is not RAM. That includes a bounced operand, whose real place the dispatcher notes.
#[inline]
fn mark(written: &mut [PageBits], at: PhysAddr, length: usize) {
    let Some(bits) = written.get_mut(at.frame().0 as usize) else { return };
    let (mut start, end) = (at.offset(), PAGE_SIZE.min(at.offset() + length));
    while start < end {
        let count = (end - start).min(WORD - start % WORD);
        bits[start / WORD] |= u64::MAX >> (WORD - count) << (start % WORD);
        start += count;
    }
}

impl Cpu {
    /// Begins to collect what [`Self::take_executed`] and [`Self::take_written`] report.
    pub fn start_coverage(&mut self) -> Result<(), Error> {
        self.memory.coverage = Some(Coverage {
            executed: FxHashSet::default(),
            written: Mapping::new(self.ram().frame_limit())?,
            write_log: Mapping::new(2 * Coverage::BUDGET as usize)?,
        });
        self.code.translator.logs_writes = true;
        self.flush_code();
        Ok(())
    }

    /// The start and length of all code that may have run since the last call. This throws the
    /// translations away, so that code which runs again is noticed again.
    pub fn take_executed(&mut self) -> impl Iterator<Item = (PhysAddr, usize)> + use<> {
        self.flush_code();
        let coverage = self.memory.coverage.as_mut();
        coverage.map(|coverage| std::mem::take(&mut coverage.executed)).into_iter().flatten()
    }

    /// The bytes of a frame that instructions have written, or begun to, since they were last taken.
    pub fn take_written(&mut self, frame: Frame) -> PageBits {
        let (coverage, none) = (self.memory.coverage.as_mut(), [0; _]);
        let bits = coverage.and_then(|coverage| coverage.written.get_mut(frame.0 as usize));
        bits.map_or(none, |bits| std::mem::replace(bits, none))
    }

    /// Notes code that is about to run.
    #[inline]
    pub(crate) fn cover(&mut self, at: VirtAddr, length: usize) {
        let place = self.memory.coverage.as_ref().and_then(|_| self.translate(at));
        if let (Some(coverage), Some(place)) = (&mut self.memory.coverage, place) {
            coverage.executed.insert((place.phys, length.max(1)));
        }
    }
}
