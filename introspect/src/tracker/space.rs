//! Keeping one process's list of mappings current, at a cost that does not grow with the list.
//!
//! A system call's arguments say where to look. The kernel's own totals say whether that was
//! enough. If not, the stack may have grown, or another thread may be in the middle of a call. Only
//! when the totals still disagree with the list is all of it read again.

use std::collections::BTreeMap;
use std::ops::Range;

use relog_cpu::{PAGE_SIZE, Registers};

use crate::abi::{self, Sysno};
use crate::kernel::{Kernel, Mm, Task, Usage};
use crate::process::replace_mappings;
use crate::{Change, Mapping};

const EVERYTHING: Range<u64> = 0..u64::MAX;
/// A process that has not run while this many ranges became suspect reads everything instead.
const MOST_SUSPECTS: usize = 1024;

/// Where a system call in progress may change mappings.
#[derive(Clone, Debug)]
pub struct Suspect {
    given: Option<Range<u64>>,
    /// This many bytes from the address that the call returns.
    at_result: Option<u64>,
}

fn span(address: u64, length: u64) -> Range<u64> {
    address..address.saturating_add(length)
}

impl Suspect {
    /// Calls that are missing here are still noticed if they change the totals.
    pub fn of_call(registers: &Registers) -> Option<Self> {
        use Sysno::*;
        const ONLY_CONTENTS: [i32; 3] = [libc::MADV_WILLNEED, libc::MADV_DONTNEED, libc::MADV_FREE];
        let [first, second, third, fourth, ..] = abi::arguments(registers);
        let usual = Some(span(first, second));
        let (given, at_result) = match abi::system_call(registers)? {
            mmap if fourth as i32 & libc::MAP_FIXED == 0 => (None, Some(second)),
            madvise if ONLY_CONTENTS.contains(&(third as i32)) => return None,
            mmap | munmap | mprotect | pkey_mprotect | remap_file_pages | madvise | mseal => {
                (usual, None)
            }
            mlock | mlock2 | munlock | mbind | set_mempolicy_home_node => (usual, None),
            prctl if first as i32 == libc::PR_SET_VMA => (Some(span(third, fourth)), None),
            brk | shmdt => (Some(span(first, 0)), None),
            mremap => (usual, Some(third)),
            shmat => (None, Some(1)),
            _ => return None,
        };
        Some(Self { given, at_result })
    }

    /// The addresses, if the call returns `result`.
    pub fn ranges(&self, result: u64) -> impl Iterator<Item = Range<u64>> + use<> {
        self.given.clone().into_iter().chain(self.at_result.map(|length| span(result, length)))
    }
}

/// The mappings that have been reported for a process.
#[derive(Clone, Debug, Default)]
pub struct KnownMappings {
    by_start: BTreeMap<u64, Mapping>,
    pages: u64,
    /// The kernel's totals at the last look. `None` makes the next look read everything.
    usage: Option<Usage>,
    /// What the next look reads in any case.
    suspects: Vec<Range<u64>>,
}

impl KnownMappings {
    /// Makes the next refresh read everything.
    pub fn distrust(&mut self) {
        self.usage = None;
        self.suspects.clear();
    }

    /// Makes the next refresh read these ranges.
    pub fn suspect(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) {
        self.suspects.extend(ranges);
        if self.suspects.len() > MOST_SUSPECTS {
            self.distrust();
        }
    }

    /// Looks again if something may have changed, and reports what did. `unfinished` is where the
    /// calls of other threads are at work, and is only consulted if the totals need explaining.
    pub fn refresh(
        &mut self,
        kernel: &Kernel,
        (task, mm): (Task, Mm),
        unfinished: impl Iterator<Item = Range<u64>>,
        mut report: impl FnMut(Change),
    ) {
        let (usage, suspects) = (kernel.usage(mm), std::mem::take(&mut self.suspects));
        let before = std::mem::replace(&mut self.usage, usage);
        if before == usage && suspects.is_empty() {
            return;
        }
        let mut read = |known: &mut Self, range| {
            let range = known.with_neighbours(range);
            known.replace(kernel.mappings(task, mm, &range), range).map(&mut report);
        };
        if before.is_some() {
            suspects.into_iter().for_each(|range| read(self, range));
            let mut others = self.stack(kernel, mm).into_iter().chain(unfinished);
            while !self.adds_up()
                && let Some(range) = others.next()
            {
                read(self, range);
            }
        }
        if before.is_none() || !self.adds_up() {
            read(self, EVERYTHING);
        }
    }

    fn adds_up(&self) -> bool {
        self.usage == Some(Usage { mappings: self.by_start.len(), pages: self.pages })
    }

    /// Where the first thread's stack was last seen.
    fn stack(&self, kernel: &Kernel, mm: Mm) -> Option<Range<u64>> {
        let (_, stack) = self.by_start.range(..=kernel.stack_start(mm)?).next_back()?;
        Some(stack.range.clone())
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
        tracing::trace!("read {} mappings", found.len());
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
