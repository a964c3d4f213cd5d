//! `mm_struct`: an address space, its mappings and what exec left in it.

use std::ops::Range;

use relog_cpu::{PAGE_SIZE, PhysAddr, VirtAddr};

use super::{Kernel, Task};
use crate::image::profile::RedBlackTree;
use crate::{ArgumentArea, Mapping, Program, Rights, SpaceId, Text};

const VM_READ: u64 = 1;
const VM_WRITE: u64 = 2;
const VM_EXEC: u64 = 4;
const VM_MAYSHARE: u64 = 0x80;

/// A maple tree keeps a node's type in bits 3 to 6 of the pointer to it.
const MAPLE_LEAF: u64 = 1;
const MAPLE_RANGE: u64 = 2;
const MAPLE_ALLOCATION_RANGE: u64 = 3;
const MAPLE_TAG: u64 = 0xff;
const MAPLE_HEIGHT: u32 = 31;
/// Such a tree is at most twice as high as a balanced one.
const RED_BLACK_HEIGHT: u32 = 64;

/// Longer command lines are cut.
const MAX_ARGUMENT_BYTES: u64 = 128 << 10;
const MAX_AUXV: u32 = 64;
/// Twice the kernel's default limit.
const MAX_MAPPINGS: usize = 1 << 17;

/// The address of an `mm_struct`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mm(pub u64);

/// How much is mapped, by the kernel's own count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub mappings: usize,
    pub pages: u64,
}

impl Kernel<'_> {
    pub fn space(&self, mm: Mm) -> Option<SpaceId> {
        self.u64(mm.0, self.at.mm_id).map(SpaceId)
    }

    /// Whether exec has finished filling the address space.
    pub fn is_loaded(&self, mm: Mm) -> bool {
        self.pointer(mm.0, self.at.mm_end_code).is_some()
    }

    pub fn usage(&self, mm: Mm) -> Option<Usage> {
        let mappings = self.u32(mm.0, self.at.mm_map_count)? as usize;
        Some(Usage { mappings, pages: self.u64(mm.0, self.at.mm_total_vm)? })
    }

    /// An address in the first thread's stack.
    pub fn stack_start(&self, mm: Mm) -> Option<u64> {
        self.u64(mm.0, self.at.mm_start_stack)
    }

    pub fn page_tables(&self, mm: Mm) -> Option<PhysAddr> {
        self.translate(VirtAddr(self.pointer(mm.0, self.at.mm_pgd)?))
    }

    /// What the task runs. Parts that cannot be read are left empty.
    pub fn program(&self, task: Task, mm: Mm) -> Program {
        let file = self.pointer(mm.0, self.at.mm_exe_file);
        let word = |index: u32| self.u64(mm.0.wrapping_add(8 * u64::from(index)), self.at.mm_auxv);
        let auxv = (0..MAX_AUXV).map_while(|i| Some((word(2 * i)?, word(2 * i + 1)?)));
        Program {
            path: file.and_then(|file| self.path(file, task)).unwrap_or_default(),
            argv: self.arguments(mm).unwrap_or_default(),
            auxv: auxv.take_while(|&(kind, _)| kind != 0).collect(),
        }
    }

    fn arguments(&self, mm: Mm) -> Option<Vec<Text>> {
        let (start, end) =
            (self.u64(mm.0, self.at.mm_arg_start)?, self.u64(mm.0, self.at.mm_arg_end)?);
        let mut bytes = vec![0; end.checked_sub(start)?.min(MAX_ARGUMENT_BYTES) as usize];
        let root = self.page_tables(mm)?;
        self.read_through(|at| Some(self.ram.translate(root, at)?.phys), start, &mut bytes)?;
        Some(bytes.split_inclusive(|&byte| byte == 0).map(Text::until_nul).collect())
    }

    /// What the process has made of its arguments.
    pub fn argument_area(&self, mm: Mm) -> Option<ArgumentArea> {
        let (start, end) =
            (self.u64(mm.0, self.at.mm_arg_start)?, self.u64(mm.0, self.at.mm_arg_end)?);
        let (root, mut bytes) = (self.page_tables(mm)?, [0; ArgumentArea::MOST_BYTES]);
        // The stack may end first, and then the rest stays zero.
        self.read_through(|at| Some(self.ram.translate(root, at)?.phys), start, &mut bytes);
        ArgumentArea::new(&bytes, end.checked_sub(start)?)
    }

    /// The mappings that overlap `range`, in address order.
    pub fn mappings(&self, task: Task, mm: Mm, range: &Range<u64>) -> Vec<Mapping> {
        let mut areas = Vec::new();
        if let Some(tree) = self.profile.red_black_tree {
            let root = self.pointer(mm.0, tree.root);
            self.descend_red_black(tree, root, RED_BLACK_HEIGHT, range, &mut areas);
        } else if let Some(root) = self.pointer(mm.0, self.at.mm_tree) {
            self.descend(root, 0, u64::MAX, MAPLE_HEIGHT, range, &mut areas);
        }
        let mut end = 0;
        let mut follows = |mapping: &Mapping| {
            let follows = end <= mapping.range.start && !mapping.range.is_empty();
            end = end.max(mapping.range.end);
            follows
        };
        areas
            .into_iter()
            .filter_map(|area| self.mapping(task, mm, area))
            .filter(&mut follows)
            .collect()
    }

    /// Collects the `vm_area_struct`s at and under a node that overlap `wanted`.
    fn descend_red_black(
        &self,
        tree: RedBlackTree,
        node: Option<u64>,
        height: u32,
        wanted: &Range<u64>,
        areas: &mut Vec<u64>,
    ) -> Option<()> {
        let Some(node) = node else { return Some(()) };
        let (area, height) = (node.wrapping_sub(tree.link.into()), height.checked_sub(1)?);
        let (start, end) = (self.u64(area, self.at.vma_start)?, self.u64(area, self.at.vma_end)?);
        if wanted.start < start {
            self.descend_red_black(tree, self.pointer(node, tree.left), height, wanted, areas)?;
        }
        if wanted.start < end && start < wanted.end {
            if areas.len() == MAX_MAPPINGS {
                return None;
            }
            areas.push(area);
        }
        if end < wanted.end {
            self.descend_red_black(tree, self.pointer(node, tree.right), height, wanted, areas)?;
        }
        Some(())
    }

    /// Collects the `vm_area_struct`s under a maple tree's node that covers `first..=max`. Slot i reaches up to
    /// pivot i; the last slot in use has the node's maximum, no pivot, or a pivot of zero.
    fn descend(
        &self,
        tagged: u64,
        mut first: u64,
        max: u64,
        height: u32,
        wanted: &Range<u64>,
        areas: &mut Vec<u64>,
    ) -> Option<()> {
        let (node, kind) = (tagged & !MAPLE_TAG, tagged >> 3 & 0xf);
        let (pivots, slots) = match kind {
            MAPLE_LEAF | MAPLE_RANGE => (self.at.range_pivots, self.at.range_slots),
            MAPLE_ALLOCATION_RANGE => (self.at.arange_pivots, self.at.arange_slots),
            _ => return None,
        };
        let pivot_count = u64::from(slots.checked_sub(pivots)? / 8);
        for index in 0..=pivot_count {
            let row = node.wrapping_add(8 * index);
            let pivot = if index < pivot_count { self.u64(row, pivots)? } else { max };
            let last = if pivot == 0 && index > 0 { max } else { pivot };
            if last >= wanted.start
                && let Some(entry) = self.pointer(row, slots)
            {
                match kind {
                    MAPLE_LEAF if areas.len() < MAX_MAPPINGS => areas.push(entry),
                    MAPLE_LEAF => return None,
                    _ => self.descend(entry, first, last, height.checked_sub(1)?, wanted, areas)?,
                }
            }
            first = last.saturating_add(1);
            if last >= max || first >= wanted.end {
                break;
            }
        }
        Some(())
    }

    fn mapping(&self, task: Task, mm: Mm, area: u64) -> Option<Mapping> {
        let at = self.at;
        let range = self.u64(area, at.vma_start)?..self.u64(area, at.vma_end)?;
        let flags = self.u64(area, at.vma_flags)?;
        let has = |flag| flags & flag != 0;
        let rights = Rights {
            read: has(VM_READ),
            write: has(VM_WRITE),
            execute: has(VM_EXEC),
            shared: has(VM_MAYSHARE),
        };
        let (path, offset, build_id) = match self.pointer(area, at.vma_file) {
            Some(file) => {
                let offset = self.u64(area, at.vma_page_offset)?.wrapping_mul(PAGE_SIZE as u64);
                (self.path(file, task), offset, self.build_id(file))
            }
            None => (self.label(mm, area, &range), 0, None),
        };
        Some(Mapping {
            range,
            rights,
            path: path.unwrap_or_default(),
            offset,
            build_id: build_id.unwrap_or_default(),
        })
    }

    /// The name of a mapping that has no file.
    fn label(&self, mm: Mm, area: u64, range: &Range<u64>) -> Option<Text> {
        let at = self.at;
        if Some(self.u64(area, at.vma_ops)?) == self.profile.variables.special_mapping_ops {
            self.short_string(self.pointer(self.pointer(area, at.vma_private)?, at.special_name)?)
        } else if range.contains(&self.stack_start(mm)?) {
            Some("[stack]".into())
        } else if range.start < self.u64(mm.0, at.mm_brk)?
            && range.end > self.u64(mm.0, at.mm_start_brk)?
        {
            Some("[heap]".into())
        } else {
            None
        }
    }
}
