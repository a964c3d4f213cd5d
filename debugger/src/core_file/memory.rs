//! What a replay knows of a process's memory.

use std::borrow::Cow;
use std::collections::BTreeMap;

use relog_cpu::bits::pte;
use relog_cpu::{PAGE_SIZE, PhysAddr, Ram, VirtAddr};
use relog_introspect::{Process, Rights};
use relog_replay::Replay;

/// The entries of the top page table that belong to user mode.
const USER_ENTRIES: u64 = 256;
const ENTRIES: u64 = 512;
/// The binary logarithms of what an entry maps in the top table and in the lowest.
const TOP_SHIFT: u32 = 39;
const PAGE_SHIFT: u32 = PAGE_SIZE.ilog2();

/// Known bytes at consecutive addresses.
pub struct Piece<'a> {
    pub bytes: Cow<'a, [u8]>,
    pub rights: Rights,
}

/// The known bytes of a process. What is missing is left out of the core file, so that a debugger
/// takes it from the mapped file or calls it inaccessible, instead of showing zeros.
pub struct AddressSpace<'a> {
    pieces: BTreeMap<u64, Piece<'a>>,
}

impl<'a> AddressSpace<'a> {
    pub fn new(replay: &'a Replay, process: &Process) -> Self {
        let ram = replay.cpu().ram();
        let mut pieces = BTreeMap::new();
        // Forged tables can map one frame everywhere.
        let mut budget = 4 * ram.size() / PAGE_SIZE as u64;
        let mut add = |address: u64, phys: PhysAddr| {
            let (Some(mapping), Some(page)) = (process.mapping_at(address), ram.page(phys.frame()))
            else {
                return;
            };
            for run in replay.known().bytes(phys.frame()).runs() {
                pieces.insert(
                    address + run.start as u64,
                    Piece { bytes: page[run].into(), rights: mapping.rights },
                );
            }
        };
        if let Some(root) = replay.page_tables(process.id) {
            visit_pages(ram, root, TOP_SHIFT, 0, &mut budget, &mut add);
        }
        Self { pieces }
    }

    pub fn pieces(&self) -> &BTreeMap<u64, Piece<'a>> {
        &self.pieces
    }

    pub fn byte(&self, address: u64) -> Option<u8> {
        let (start, piece) = self.pieces.range(..=address).next_back()?;
        piece.bytes.get((address - start) as usize).copied()
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        (0..8)
            .rev()
            .try_fold(0, |word, i| Some(word << 8 | u64::from(self.byte(address.checked_add(i)?)?)))
    }

    /// Makes these bytes known, in place of any that were.
    pub fn patch(&mut self, address: VirtAddr, bytes: Vec<u8>) {
        for (address, byte) in (0..).map(|i| (address + i).0).zip(bytes) {
            match self.pieces.range_mut(..=address).next_back() {
                Some((start, piece)) if address - start < piece.bytes.len() as u64 => {
                    piece.bytes.to_mut()[(address - start) as usize] = byte;
                }
                Some((start, piece)) if address - start == piece.bytes.len() as u64 => {
                    piece.bytes.to_mut().push(byte)
                }
                _ => {
                    let rights = Rights { read: true, ..Rights::default() };
                    self.pieces.insert(address, Piece { bytes: vec![byte].into(), rights });
                }
            }
        }
    }
}

/// Visits each present page under a table whose entries map `1 << shift` bytes from `base` on.
/// Mappings can reserve terabytes, so trying each of their pages would take too long.
fn visit_pages(
    ram: &Ram,
    table: PhysAddr,
    shift: u32,
    base: u64,
    budget: &mut u64,
    visit: &mut impl FnMut(u64, PhysAddr),
) -> Option<()> {
    for index in 0..if shift == TOP_SHIFT { USER_ENTRIES } else { ENTRIES } {
        let Some(entry) = ram.word(table + 8 * index).filter(|entry| entry & pte::PRESENT != 0)
        else {
            continue;
        };
        let (address, target) = (base + (index << shift), entry & pte::ADDRESS);
        if shift == PAGE_SHIFT || entry & pte::LARGE != 0 {
            for offset in (0..1 << shift).step_by(PAGE_SIZE) {
                *budget = budget.checked_sub(1)?;
                visit(address + offset, PhysAddr(target >> shift << shift) + offset);
            }
        } else {
            *budget = budget.checked_sub(1)?;
            visit_pages(ram, PhysAddr(target), shift - ENTRIES.ilog2(), address, budget, visit)?;
        }
    }
    Some(())
}
