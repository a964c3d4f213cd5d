//! Keeping one process's list of mappings current, at a cost that does not grow with the list.
//!
//! A system call's arguments say where to look. The kernel's own totals say whether that was
//! enough: when they disagree with the list, as after the stack grew, all of it is read again.

use std::collections::BTreeMap;
use std::ops::Range;

use relog_cpu::{PAGE_SIZE, Registers};

use crate::abi::{self, Sysno};
use crate::kernel::{Kernel, Mm, Task, Usage};
use crate::process::replace_mappings;
use crate::{Change, Mapping};

pub const EVERYTHING: Range<u64> = 0..u64::MAX;

/// Where a system call in progress may change mappings.
#[derive(Clone, Debug)]
pub enum Suspect {
    Range(Range<u64>),
    /// This many bytes from the address that the call returns.
    AtResult(u64),
    /// The whole address space.
    Anywhere,
}

impl Suspect {
    /// Calls that are missing here are still noticed if they change the totals.
    pub fn of_call(registers: &Registers) -> Option<Self> {
        let [address, length, _, flags, ..] = abi::arguments(registers);
        let given = Self::Range(address..address.saturating_add(length));
        match abi::system_call(registers)? {
            Sysno::mmap if flags as i32 & libc::MAP_FIXED == 0 => Some(Self::AtResult(length)),
            Sysno::mmap | Sysno::munmap | Sysno::mprotect | Sysno::pkey_mprotect => Some(given),
            Sysno::brk => Some(Self::Range(address..address)),
            Sysno::mremap | Sysno::shmat | Sysno::remap_file_pages => Some(Self::Anywhere),
            _ => None,
        }
    }

    /// The addresses, now that the call has returned `result`.
    pub fn range(self, result: u64) -> Range<u64> {
        match self {
            Self::Range(range) => range,
            Self::AtResult(length) => result..result.saturating_add(length),
            Self::Anywhere => EVERYTHING,
        }
    }
}

/// The mappings that have been reported for a process.
#[derive(Clone, Debug, Default)]
pub struct KnownMappings {
    by_start: BTreeMap<u64, Mapping>,
    pages: u64,
    /// The kernel's totals at the last look. `None` makes the next look read everything.
    usage: Option<Usage>,
}

impl KnownMappings {
    /// Makes the next refresh read everything.
    pub fn distrust(&mut self) {
        self.usage = None;
    }

    /// Looks again if something may have changed, and reports what did.
    pub fn refresh(
        &mut self,
        kernel: &Kernel,
        (task, mm): (Task, Mm),
        suspect: Option<Range<u64>>,
        mut report: impl FnMut(Change),
    ) {
        let usage = kernel.usage(mm);
        let mut settled = self.usage == usage;
        if let Some(range) = suspect.filter(|_| self.usage.is_some()) {
            let range = self.with_neighbours(range);
            self.replace(kernel.mappings(task, mm, &range), range).map(&mut report);
            settled = usage == Some(Usage { mappings: self.by_start.len(), pages: self.pages });
        }
        if !settled {
            self.replace(kernel.mappings(task, mm, &EVERYTHING), EVERYTHING).map(&mut report);
        }
        self.usage = usage;
    }

    /// Widens a range to the mappings that it touches, which the kernel may split or merge.
    fn with_neighbours(&self, range: Range<u64>) -> Range<u64> {
        let end = range.end.checked_next_multiple_of(PAGE_SIZE as u64).unwrap_or(u64::MAX);
        let before = self.by_start.range(..range.start).next_back().map(|(&start, _)| start);
        let after = self.by_start.range(..=end).next_back().map(|(_, mapping)| mapping.range.end);
        before.unwrap_or(0)..end.max(after.unwrap_or(0))
    }

    /// Records that `range` now holds `found`, and returns the smallest change that says so.
    fn replace(&mut self, mut found: Vec<Mapping>, range: Range<u64>) -> Option<Change> {
        found.retain(|mapping| range.contains(&mapping.range.start));
        for mapping in found.iter_mut().filter(|mapping| mapping.build_id.is_empty()) {
            // The file's first page may have left the page cache since.
            let known =
                self.by_start.get(&mapping.range.start).filter(|old| old.path == mapping.path);
            mapping.build_id = known.map(|old| old.build_id.clone()).unwrap_or_default();
        }

        let old: Vec<&Mapping> = self.by_start.range(range).map(|(_, mapping)| mapping).collect();
        let head = old.iter().zip(&found).take_while(|(old, new)| **old == *new).count();
        let (old, new) = (&old[head..], &found[head..]);
        let tail =
            old.iter().rev().zip(new.iter().rev()).take_while(|(old, new)| **old == *new).count();
        let (old, new) = (&old[..old.len() - tail], &new[..new.len() - tail]);

        let starts = || old.iter().copied().chain(new).map(|mapping| mapping.range.start);
        let range = starts().min()?..starts().max()? + 1;
        self.pages = self.pages.wrapping_sub(pages(old.iter().copied())).wrapping_add(pages(new));
        replace_mappings(&mut self.by_start, &range, new);
        Some(Change::Mappings { range, mappings: new.to_vec() })
    }
}

fn pages<'a>(mappings: impl IntoIterator<Item = &'a Mapping>) -> u64 {
    let pages = |mapping: &Mapping| (mapping.range.end - mapping.range.start) / PAGE_SIZE as u64;
    mappings.into_iter().map(pages).fold(0, u64::wrapping_add)
}
