//! Searches the memory that has changed, and the seams between virtual pages.

use std::ops::Range;

use relog_cpu::{
    Access, AccessKind, Accessor, Cpu, Frame, PAGE_SIZE, Page, PhysAddr, Ram, Verdict, VirtAddr,
};
use relog_taint_engine::Cell;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Matcher;

/// The most pages that wait for the next search.
const MOST_DIRTY: usize = 2048;
/// The unit in which pages are compared.
const LINE: usize = PAGE_SIZE / Lines::BITS as usize;
/// A page is compared at this many searches after its last change, as that costs less than seeing
/// its next write. That holds for no more pages than the host's cache has room for.
const LINGER: u8 = 4;
const MOST_LINGERING: usize = 128;

/// One bit for each line of a page.
type Lines = u64;

/// A virtual page, and the page tables of its address space.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Mapped(PhysAddr, VirtAddr);

impl Mapped {
    fn is_users(&self) -> bool {
        !self.1.is_high()
    }
}

/// Who runs instructions: the kernel, or a program on some page tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Runner {
    Kernel,
    User(PhysAddr),
    /// More than one of those.
    Several,
}

impl Runner {
    fn of(access: &Access) -> Option<Self> {
        match access.accessor {
            Accessor::Kernel => Some(Self::Kernel),
            Accessor::User => Some(Self::User(access.page_tables)),
            Accessor::Walker | Accessor::Device => None,
        }
    }

    fn join(self, other: Option<Self>) -> Self {
        if other.is_none_or(|other| other == self) { self } else { Self::Several }
    }

    fn meets(self, other: Self) -> bool {
        self == other || self == Self::Several || other == Self::Several
    }
}

/// A page that may have changed since the last search.
struct Dirty {
    old: Box<Page>,
    /// Whom the TLB may let write to it unseen. It need not be compared while only others run.
    writer: Option<Runner>,
    /// Whether a write has been seen since the last search.
    is_written: bool,
    /// Where a program last wrote to it, which decides what lies before and after it.
    virt: Option<Mapped>,
    /// The lines that must be searched even if they look unchanged.
    forced: Lines,
    /// Whether it has changed at a seam that had been searched.
    has_new_edge: bool,
    /// How many searches in a row have found it unchanged.
    idle: u8,
}

/// A frame, between those that come before and after it.
type Row = [Option<Frame>; 3];

/// The frames that secrets come to in a replay.
pub(crate) type Haunts = FxHashSet<Frame>;

/// Finds secrets in RAM.
#[derive(Default)]
pub(super) struct MemorySearch {
    /// Whether to look before each write, so that no secret comes and goes between two searches.
    pub every_write: bool,
    /// Whether to pass over what the kernel writes at its own addresses, in frames with no taint.
    pub ignores_kernel: bool,
    /// The frames in which a secret has been, known or not.
    pub haunts: Haunts,
    /// Those of an earlier search of the same replay, if they are all that is worth watching.
    pub only: Option<Haunts>,
    dirty: FxHashMap<Frame, Dirty>,
    /// Who has run since the last search.
    ran: Option<Runner>,
    spare: Vec<Box<Page>>,
    /// For each frame, the frames that have been searched across the seam with it: left and right.
    seams: FxHashMap<Frame, [Option<Frame>; 2]>,
    /// Seams with a secret across them, which wait for the next search.
    torn: Vec<(Frame, Frame)>,
    /// The last page that was read, and the last that was written, since the last search.
    recent: [Option<(Mapped, Frame)>; 2],
    buffer: Vec<u8>,
}

impl MemorySearch {
    /// Notes an access. `Stop` asks for a search. A frame is `tainted` if a secret may be written
    /// over its own, tainted, copy.
    pub(super) fn access(
        &mut self,
        ram: &Ram,
        access: &Access,
        tainted: bool,
        matcher: &Matcher,
    ) -> Verdict {
        let (frame, write) = (access.phys.frame(), access.kind == AccessKind::Write);
        let virt = matches!(access.accessor, Accessor::User | Accessor::Kernel)
            .then(|| Mapped(access.page_tables, access.virt.page()));
        let is_ignored = self.only.as_ref().is_some_and(|only| !only.contains(&frame));
        let is_kernels = !tainted && virt.is_some_and(|virt| !virt.is_users());
        if access.accessor == Accessor::Walker || is_ignored || self.ignores_kernel && is_kernels {
            return Verdict::Cache;
        }
        if let Some(virt) = virt.filter(|_| write && self.every_write) {
            let focus = access.phys.offset()..access.phys.offset() + access.length;
            let row = row_around(ram, frame, Some(virt), &focus, matcher.reach());
            let (bytes, start) = view(ram, row, &focus, matcher.reach(), &mut self.buffer);
            let changed = |(frame, dirty): (&Frame, &Dirty)| ram.page(*frame) != Some(&*dirty.old);
            if !matcher.peek_undisguised(bytes, start..start + focus.len()).is_empty()
                && self.dirty.iter().any(changed)
            {
                return Verdict::Stop;
            }
        }
        let page = virt.map(|virt| (virt, frame));
        if page.is_none() || self.recent[usize::from(write)] != page {
            if write {
                self.note_write(ram, frame, virt, Runner::of(access));
            }
            if let Some(virt) = virt.filter(Mapped::is_users) {
                self.check_seams(ram, frame, virt, matcher);
            }
            self.recent[usize::from(write)] = page;
        }
        if write && tainted {
            let (first, last) =
                (access.phys.offset(), access.phys.offset() + access.length.max(1) - 1);
            self.force(
                frame,
                Lines::MAX << (first / LINE)
                    & Lines::MAX >> (Lines::BITS as usize - 1 - last / LINE),
            );
        }
        if !self.torn.is_empty() || self.dirty.len() > MOST_DIRTY {
            Verdict::Stop
        } else if write && self.every_write {
            Verdict::Once
        } else {
            Verdict::Cache
        }
    }

    fn note_write(&mut self, ram: &Ram, frame: Frame, virt: Option<Mapped>, by: Option<Runner>) {
        let Some(page) = ram.page(frame) else { return };
        let dirty = self.dirty.entry(frame).or_insert_with(|| {
            let mut old = self.spare.pop().unwrap_or_else(|| Box::new([0; PAGE_SIZE]));
            *old = *page;
            Dirty {
                old,
                writer: None,
                is_written: false,
                virt: None,
                forced: 0,
                has_new_edge: false,
                idle: 0,
            }
        });
        dirty.writer = by.map(|by| by.join(dirty.writer)).or(dirty.writer);
        dirty.is_written = true;
        dirty.virt = virt.filter(Mapped::is_users).or(dirty.virt).or(virt);
    }

    /// Notes who has run since the last stop.
    pub(super) fn note_run(&mut self, runner: Runner) {
        self.ran = Some(runner.join(self.ran));
    }

    /// Has the next search cover all of a frame that has gained taint, if it was written.
    pub(super) fn widen(&mut self, frame: Frame) {
        self.force(frame, Lines::MAX);
    }

    fn force(&mut self, frame: Frame, lines: Lines) {
        self.dirty.entry(frame).and_modify(|dirty| dirty.forced |= lines);
    }

    /// Looks across the seams of a program's page. Pages from a file or a snapshot were not
    /// written through these addresses, so nothing else sees a secret that straddles two.
    fn check_seams(&mut self, ram: &Ram, frame: Frame, virt: Mapped, matcher: &Matcher) {
        let [before, _, after] = row(ram, frame, Some(virt));
        for (left, right) in [before.zip(Some(frame)), Some(frame).zip(after)].into_iter().flatten()
        {
            let seen_right = self.seams.entry(left).or_default()[1].replace(right);
            let seen_left = self.seams.entry(right).or_default()[0].replace(left);
            if (seen_left, seen_right) != (Some(left), Some(right)) {
                let row = [Some(left), Some(right), None];
                let (bytes, seam) = view(ram, row, &(0..0), matcher.reach(), &mut self.buffer);
                if !matcher.peek_at(bytes, seam..seam).is_empty() {
                    self.torn.push((left, right));
                }
            }
        }
    }

    /// Searches all of RAM.
    pub(super) fn search_all(&mut self, cpu: &Cpu, matcher: &mut Matcher, found: Found) {
        for &frame in cpu.memory().written() {
            self.search(cpu.ram(), row(cpu.ram(), frame, None), 0..PAGE_SIZE, matcher, found);
        }
    }

    /// Searches what has changed since the last call.
    pub(super) fn search_changes(&mut self, cpu: &mut Cpu, matcher: &mut Matcher, found: Found) {
        self.recent = [None; 2];
        for (left, right) in std::mem::take(&mut self.torn) {
            self.search(cpu.ram(), [Some(left), Some(right), None], 0..0, matcher, found);
        }
        let (mut pages, ran) = (std::mem::take(&mut self.dirty), self.ran.take());
        let lingers = pages.len() <= MOST_LINGERING;
        let settled = pages.extract_if(|&frame, dirty| {
            let may_be_written = dirty.writer.zip(ran).is_some_and(|(one, other)| one.meets(other));
            if std::mem::take(&mut dirty.is_written) || may_be_written || dirty.forced != 0 {
                self.search_page(cpu.ram(), frame, dirty, matcher, found);
            }
            let is_settled = !lingers || dirty.idle >= LINGER || dirty.writer.is_none();
            match is_settled {
                // Whoever reads it next must look across its seams again.
                true if dirty.has_new_edge => cpu.memory_mut().evict(frame),
                true => cpu.memory_mut().evict_writes(frame),
                false => {}
            }
            is_settled
        });
        let spare: Vec<_> = settled.map(|(_, dirty)| dirty.old).collect();
        self.spare.extend(spare);
        self.spare.truncate(MOST_DIRTY);
        // Each search goes through all of the table's room.
        pages.shrink_to(2 * MOST_LINGERING);
        self.dirty = pages;
    }

    fn search_page(
        &mut self,
        ram: &Ram,
        frame: Frame,
        dirty: &mut Dirty,
        matcher: &mut Matcher,
        found: Found,
    ) {
        let changed = ram.page(frame).map_or(0, |page| catch_up(&mut dirty.old, page));
        dirty.idle = if changed == 0 { dirty.idle + 1 } else { 0 };
        let reach = matcher.reach();
        for focus in stretches(changed | std::mem::take(&mut dirty.forced), matcher.bridge()) {
            if changed != 0 && is_near_edge(&focus, reach) {
                dirty.has_new_edge |= self.seams.remove(&frame).is_some();
            }
            let row = row_around(ram, frame, dirty.virt, &focus, reach);
            self.search(ram, row, focus, matcher, found);
        }
    }

    fn search(
        &mut self,
        ram: &Ram,
        row: Row,
        focus: Range<usize>,
        matcher: &mut Matcher,
        found: Found,
    ) {
        let (bytes, start) = view(ram, row, &focus, matcher.reach(), &mut self.buffer);
        for hit in matcher.find(bytes, start..start + focus.len()) {
            self.haunts.extend(row.into_iter().flatten());
            let mut cells = hit.bytes().filter_map(|index| {
                let at = PAGE_SIZE + focus.start + index - start;
                Some(Cell::memory(row[at / PAGE_SIZE]?.address() + (at % PAGE_SIZE) as u64))
            });
            found(hit.secret, &mut cells);
        }
    }
}

/// Takes the number of a secret, and the bytes that hold it.
pub(super) type Found<'a, 'b> = &'a mut (dyn FnMut(usize, &mut dyn Iterator<Item = Cell>) + 'b);

/// Makes `old` like `new`, and returns the lines in which they differed.
fn catch_up(old: &mut Page, new: &Page) -> Lines {
    /// The lines that the C library compares at once, with wider registers than this code has.
    const BATCH: usize = 16;
    let mut changed = 0;
    let (old, new) = (old.as_chunks_mut::<LINE>().0, new.as_chunks::<LINE>().0);
    for first in (0..Lines::BITS as usize).step_by(BATCH) {
        if old[first..][..BATCH].as_flattened() == new[first..][..BATCH].as_flattened() {
            continue;
        }
        for index in first..first + BATCH {
            if differ(&old[index], &new[index]) {
                old[index] = new[index];
                changed |= 1 << index;
            }
        }
    }
    changed
}

/// Unlike `!=`, this compiles to a few instructions and no call.
#[inline(always)]
fn differ(one: &[u8; LINE], other: &[u8; LINE]) -> bool {
    let ([a, b, c, d], [e, f, g, h]) = (quarters(one), quarters(other));
    (a ^ e) | (b ^ f) | (c ^ g) | (d ^ h) != 0
}

#[inline(always)]
fn quarters(line: &[u8; LINE]) -> [u128; 4] {
    let (parts, word) = (line.as_chunks().0, u128::from_le_bytes);
    [word(parts[0]), word(parts[1]), word(parts[2]), word(parts[3])]
}

/// The bytes of some lines, joined where at most `bridged` bytes lie between them.
fn stretches(mut lines: Lines, bridged: usize) -> impl Iterator<Item = Range<usize>> {
    let first = |lines: Lines| (lines != 0).then(|| lines.trailing_zeros() as usize * LINE);
    std::iter::from_fn(move || {
        let mut stretch = first(lines)?..first(lines)?;
        while let Some(start) = first(lines).filter(|&start| start <= stretch.end + bridged) {
            stretch.end = start + LINE;
            lines &= lines - 1;
        }
        Some(stretch)
    })
}

fn is_near_edge(focus: &Range<usize>, reach: usize) -> bool {
    focus.start.min(PAGE_SIZE - focus.end) < reach
}

/// The frame's neighbours in virtual memory, or else in physical memory.
fn row(ram: &Ram, frame: Frame, virt: Option<Mapped>) -> Row {
    let mapped = |Mapped(page_tables, virt), pages: i64| {
        let virt = virt + (pages * PAGE_SIZE as i64) as u64;
        ram.translate(page_tables, virt).map(|page| page.phys.frame())
    };
    let [before, after] = match virt.filter(|&virt| mapped(virt, 0) == Some(frame)) {
        Some(virt) => [mapped(virt, -1), mapped(virt, 1)],
        None => [frame.0.checked_sub(1), frame.0.checked_add(1)].map(|number| number.map(Frame)),
    };
    [before, Some(frame), after].map(|frame| frame.filter(|&frame| ram.contains(frame)))
}

/// The same, unless the neighbours are out of reach of `focus`.
fn row_around(
    ram: &Ram,
    frame: Frame,
    virt: Option<Mapped>,
    focus: &Range<usize>,
    reach: usize,
) -> Row {
    if is_near_edge(focus, reach) { row(ram, frame, virt) } else { [None, Some(frame), None] }
}

/// The bytes within `reach` of `focus` in the row's middle page, and where among them it starts.
fn view<'a>(
    ram: &'a Ram,
    row: Row,
    focus: &Range<usize>,
    reach: usize,
    buffer: &'a mut Vec<u8>,
) -> (&'a [u8], usize) {
    let [before, middle, after] =
        row.map(|frame| frame.and_then(|frame| ram.page(frame)).map_or(&[][..], |page| page));
    let before = &before[before.len().saturating_sub(reach.saturating_sub(focus.start))..];
    let after = &after[..after.len().min((focus.end + reach).saturating_sub(PAGE_SIZE))];
    if before.is_empty() && after.is_empty() {
        return (middle, focus.start);
    }
    let kept = focus.start.saturating_sub(reach)..middle.len().min(focus.end + reach);
    buffer.clear();
    for part in [before, &middle[kept.clone()], after] {
        buffer.extend_from_slice(part);
    }
    (buffer, before.len() + focus.start - kept.start)
}
