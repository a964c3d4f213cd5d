//! Translates x86-64 into x86-64. This is the security boundary between a guest and its host.
//!
//! # The idea
//!
//! Most instructions run as themselves, so their results are the hardware's. Only their registers
//! are [renamed](crate::jit::registers) and their memory operand replaced by a checked one.
//!
//! A *block* is a run of instructions within one page, which goes on past conditional branches. It
//! knows its offset in the page but not the page's address, so processes share it.
//!
//! A page that turns out to be hot is *bound* to its address, and translated again as *regions*: whole
//! functions, as far as they have run. A region branches straight to other pages, and what it has
//! checked stays known along its branches.
//!
//! # Invariants
//!
//! 1. **No byte of the guest's is copied.** Each instruction is decoded, looked up in `table`, and
//!    encoded afresh. Whatever the table does not name raises #UD.
//! 2. **Every access is checked.** An operand is the context, or a guest address plus the `ADDEND`
//!    that a check of those very bytes gave. A TLB entry leads only into the guest's RAM. A region may
//!    take `ADDEND` from an `aperture` instead, where the host's MMU does the check.
//! 3. **Control stays in the buffer.** Branches go to blocks, to `routines`, to the other mode through
//!    [`gate`](crate::jit::gate), or out through [`leave`]. Indirect ones take their target from a
//!    table of blocks, which the guest cannot reach.
//! 4. **The state is exact before each instruction.** An instruction changes nothing until its
//!    checks have passed, and no generated sequence changes a flag, so the guest's flags are the host's.
//! 5. **It ends.** The budget is tested wherever code is entered, and after at most [`MAX_BLOCK`]
//!    instructions.
//!
//! `inspect` tests the second and third on generated code, and `memory::invariants` tests the TLB.
//!
//! # The sequences
//!
//! `add [rbx + 8], eax` becomes:
//!
//! ```text
//! lea  rbp, [rbx + 8]                ADDRESS
//! shrx ecx, ebp, r15d                bits 12 to 31 choose the entry
//! mov  r12, [rsp + rcx*8 + addend]   ADDEND: the host's address less the guest's
//! mov  rcx, [rsp + rcx*8 + write]    the tag: 4096 less the page's address
//! lea  rcx, [rcx + rbp + 3]          4096 plus the last byte's offset, if it is in that page
//! shrx rcx, rcx, r15                 1 on a hit
//! call miss unless rcx is 1          the dispatcher sets ADDEND and resumes, or abandons the block
//! add  [rbx + r12 + 8], eax
//! ```
//!
//! The entry is chosen by the first byte and tested with the last, so an access that crosses a page
//! always misses. Accesses from one register share a check of their whole range (`checked`).
//!
//! A block starts with `shrx rcx, r15, r15` and leaves if that is zero, as it is once the budget is
//! spent. A branch within the page is a direct jump. Any other looks its target up in the same way
//! as data, in entries that lead to the page's table of blocks.
//!
//! `decode` finds the instructions, and `block` writes them out with the help of `operand` (checks),
//! `rename` (instructions that run as themselves), `spills` (registers in memory), `expand` (the stack),
//! `branch`, `look_up` (indirect targets) and `flow` (paths within a region). `links` points branches
//! at their targets later.

mod aperture;
mod area;
mod asm;
mod block;
mod branch;
mod checked;
mod counts;
mod decode;
mod expand;
mod flow;
mod inspect;
mod links;
mod look_up;
mod operand;
mod reach;
mod rename;
pub(crate) mod routines;
mod singles;
mod spills;
mod system;
mod touch;
mod traits;

pub(crate) use area::Age;
pub(crate) use counts::Branches;
pub(crate) use decode::{MAX_BLOCK, MAX_LENGTH, decode_at, reads_flags_only};
pub(crate) use links::{LinkId, LinkKind};
pub(crate) use singles::{Bytes, Single};

use crate::code::{Blocks, CodeBuffer};
use crate::jit::JitContext;
use crate::memory::{Need, stretches_of};
use crate::table::Treatment;
use crate::{DataAccess, Error, LandmarkFilter, PAGE_SIZE, Profile, Ram, Registers, VirtAddr};
use area::{Area, COUNTERS, MATURE, WAYS_OUT, YOUNG};
use asm::{Assembler, Mem, SCRATCH};

use iced_x86::{Encoder, Instruction, OpAccess, UsedMemory};
use links::Link;
use rustc_hash::FxHashSet;
use singles::Singles;
use std::mem::offset_of;
use traits::{TraitFinder, Traits};

/// More than any block or region needs in any part of the buffer.
const BLOCK_ROOM: u32 = 512 << 10;

/// What the dispatcher needs to know about a TLB check that missed.
#[derive(Clone, Copy)]
pub(crate) struct Check {
    pub(crate) site: GuestSite,
    /// The size of the instruction's access.
    pub(crate) size: u8,
    /// The distance from the checked address to that access.
    pub(crate) distance: u8,
    /// If the check covers later accesses too, the distance to the last byte.
    pub(crate) span: Option<u8>,
    pub(crate) need: Need,
    /// The general register that the instruction stores, if it does no more than that.
    pub(crate) source: Option<u8>,
    /// Whether it is for writing, as it is if any access that it covers writes.
    pub(crate) writes: bool,
    /// Whether the code after it relies on earlier checks.
    pub(crate) follows_others: bool,
    /// How often the dispatcher could not meet it.
    failures: u8,
}

/// A guest instruction within a block.
#[derive(Clone, Copy)]
pub(crate) struct GuestSite {
    pub(crate) offset: u16,
    /// The instructions before it that have run and are not yet in the budget register.
    pub(crate) uncounted: u16,
    /// What must be added to the register that holds `rsp`.
    pub(crate) stack_lag: i16,
    /// The [number](Binding::number) of its page, or zero for the context's `page`.
    pub(crate) page: u16,
}

/// What a region knows about its page, and a block does not.
#[derive(Clone, Copy)]
pub(crate) struct Binding<'a> {
    pub(crate) address: VirtAddr,
    /// Names the page's mark in the TLB. It is never zero.
    pub(crate) number: u16,
    /// The blocks that ran before the page was hot. With `None`, any branch may be taken.
    pub(crate) history: Option<&'a Blocks>,
    /// The branches that have counters.
    pub(crate) branches: &'a Branches,
    /// If its code uses apertures, the offsets of the instructions that use the TLB all the same.
    pub(crate) apertures_but_for: Option<&'a [u16]>,
}

impl Binding<'_> {
    /// The page's address, if the instruction at an offset reaches memory through apertures.
    fn aperture_page(&self, offset: u64) -> Option<VirtAddr> {
        let exceptions = self.apertures_but_for?;
        (!exceptions.contains(&(offset as u16))).then_some(self.address)
    }
    /// Whether a branch has been seen to go to an offset.
    fn has_run(&self, offset: u64) -> bool {
        let seen = |blocks: &Blocks| blocks[offset as usize] != routines::NO_BLOCK;
        offset < PAGE_SIZE as u64 && self.history.is_none_or(seen)
    }
}

/// A call of the host's that stands for one of the guest's.
#[derive(Clone, Copy)]
pub(crate) struct HostCall {
    /// The guest's offset.
    offset: u16,
    start: u32,
    end: u32,
}

/// A block to translate.
pub(crate) struct Request<'a> {
    /// The page's bytes from `offset` on, with more after them only if the first instruction needs them.
    pub(crate) bytes: &'a [u8],
    pub(crate) offset: usize,
    pub(crate) user: bool,
    /// The page's other blocks; `None` for a single instruction that always leaves.
    pub(crate) blocks: Option<&'a Blocks>,
    /// Asks for a region.
    pub(crate) binding: Option<Binding<'a>>,
    /// The host calls in those blocks.
    pub(crate) calls: &'a [HostCall],
    pub(crate) probes: &'a [VirtAddr],
    pub(crate) breakpoints: &'a FxHashSet<VirtAddr>,
    pub(crate) filter: Option<&'a LandmarkFilter>,
    /// The [stretches](stretch_of) in which no TLB check may serve several accesses.
    pub(crate) unmerged: u64,
    pub(crate) ram: &'a Ram,
}

impl Request<'_> {
    /// The start of the host call that stands for the guest's, if the code after it lies behind one.
    fn host_call(&self, call: &Instruction) -> Option<u32> {
        let after = *self.blocks?.get(call.next_ip() as usize)?;
        let fits = |known: &&HostCall| (known.offset.into(), known.end) == (call.ip(), after);
        self.calls.iter().find(fits).map(|known| known.start)
    }
}

/// A block that has been translated.
#[derive(Clone, Copy)]
pub(crate) struct Translated {
    /// Where a single instruction's code starts.
    pub(crate) start: u32,
    /// The number of the guest's bytes that it covers.
    pub(crate) length: usize,
    /// The stretches of the page that it depends on.
    pub(crate) stretches: u64,
    /// Whether it ends in a host call. The host then predicts the return if the block for the
    /// guest's next instruction is translated next.
    pub(crate) is_call: bool,
    /// Whether it has branches that it counts.
    pub(crate) is_counting: bool,
}

/// The translator and the code that it has written.
pub(crate) struct Translator {
    buffer: CodeBuffer,
    recent_targets: u64,
    /// The usual paths, and the ways out of them.
    hot: Assembler,
    cold: Assembler,
    /// The areas by their [`Age`], and the one that `hot` writes in.
    areas: [Area; 2],
    age: Age,
    links: Vec<Link>,
    /// Where the next branch's counters go, and those that the last translation made.
    next_counters: u32,
    pub(crate) branches: Branches,
    /// The offsets at which the last translation can be entered, and the code for each.
    pub(crate) entries: Vec<(u16, u32)>,
    /// The host calls of the last translation.
    pub(crate) calls: Vec<HostCall>,

    /// The check that is to lead to the next translation.
    diverted: Option<u64>,
    interpreted: Vec<Instruction>,
    singles: Singles,
    /// Whether blocks test for guarded registers.
    pub(crate) guards: bool,
    /// Whether blocks note their writes for [`Coverage`](crate::coverage::Coverage).
    pub(crate) logs_writes: bool,
    /// Whether blocks leave `pause` to the interpreter.
    pub(crate) stops_at_pauses: bool,

    encoder: Encoder,
    traits: TraitFinder,
}

impl Translator {
    /// `recent_targets` is the host's address of that table, which must outlive the translator.
    pub(crate) fn new(profile: Profile, recent_targets: u64) -> Result<Self, Error> {
        let mut translator = Self {
            buffer: CodeBuffer::new(WAYS_OUT.end as usize, COUNTERS.len())?,
            recent_targets,
            hot: Assembler::default(),
            cold: Assembler::default(),
            areas: Default::default(),
            age: Age::Young,
            links: Vec::new(),
            next_counters: 0,
            branches: Vec::new(),
            entries: Vec::new(),
            calls: Vec::new(),

            diverted: None,
            interpreted: Vec::new(),
            singles: Singles::default(),
            guards: false,
            logs_writes: false,
            stops_at_pauses: false,

            encoder: Encoder::new(64),
            traits: TraitFinder::new(profile),
        };

        // The variable lets a benchmark on one vendor's host measure the other's form.
        let wants_intel_form = std::env::var_os("RELOG_INTEL_FORM").is_some();
        if crate::host_vendor() == "AuthenticAMD" && !wants_intel_form {
            translator.swap_check_form();
        }
        translator.reset();
        Ok(translator)
    }

    /// Throws all code and counters away. Whatever leads to them must be forgotten with them.
    pub(crate) fn reset(&mut self) {
        self.next_counters = COUNTERS.start;
        self.reset_code();
    }

    /// The same for the code alone.
    pub(crate) fn reset_code(&mut self) {
        self.interpreted.clear();
        self.singles.clear();
        self.links.clear();
        self.areas = [YOUNG.start, MATURE.start].map(Area::starting_at);

        (self.age, self.hot.origin, self.cold.origin) = (Age::Young, YOUNG.start, WAYS_OUT.start);
        routines::write(&mut self.hot, self.recent_targets);
        self.area().unchecked = self.hot.here();
        self.commit();
    }

    /// The area that is being written.
    fn area(&mut self) -> &mut Area {
        &mut self.areas[self.age as usize]
    }

    fn area_of(&self, offset: u32) -> &Area {
        &self.areas[Age::of(offset) as usize]
    }

    /// Goes on at the end of an area.
    fn write_in(&mut self, age: Age) {
        self.age = age;
        self.hot.origin = self.area().end;
    }

    /// Uses the form of the TLB check that other vendors' processors get, or this vendor's again.
    pub(crate) fn swap_check_form(&mut self) {
        self.hot.fast_loop ^= true;
        self.cold.fast_loop ^= true;
    }

    /// Whether it must be reset before the next translation.
    pub(crate) fn is_full(&self) -> bool {
        let [young, mature] = &self.areas;
        let ends = [(young.end, YOUNG), (mature.end, MATURE), (self.cold.origin, WAYS_OUT)];
        self.lacks_counters() || ends.into_iter().any(|(end, part)| end + BLOCK_ROOM > part.end)
    }

    pub(crate) fn lacks_counters(&self) -> bool {
        self.next_counters + BLOCK_ROOM > COUNTERS.end
    }

    /// The bytes of all mature regions, those that have been dropped included.
    pub(crate) fn mature_size(&self) -> u32 {
        self.areas[Age::Mature as usize].end - MATURE.start
    }

    /// Translates a block.
    pub(crate) fn translate(&mut self, request: &Request) -> Translated {
        let (instructions, age) = self.decode(request);
        self.write_in(age);
        if let Some(diverted) = self.diverted.take() {
            self.write_diversion(diverted);
        }
        let start = self.hot.here();
        self.hot.forget_copies();
        self.branches.clear();
        self.entries.clear();
        self.calls.clear();
        let is_call = block::Block::new(self, request, &instructions).write();
        self.dump(&instructions);
        self.commit();
        Translated {
            start,
            length: instructions.iter().map(|decoded| decoded.instruction.len()).sum(),
            stretches: instructions.iter().fold(0, |all, decoded| all | decoded.stretches()),
            is_call,
            is_counting: instructions.iter().any(|decoded| decoded.is_counted),
        }
    }

    /// The instruction that some bytes begin with, if it has lately run by itself at their address.
    #[inline]
    pub(crate) fn recent_single(&self, at: VirtAddr, bytes: Bytes) -> Option<&Single> {
        self.singles.recent(at, bytes)
    }

    /// Prepares the instruction at an address, which has these bytes, to run by itself.
    pub(crate) fn single(
        &mut self,
        at: VirtAddr,
        instruction: Instruction,
        bytes: &[u8],
        ram: &Ram,
    ) -> Single {
        let Traits { treatment, used, .. } = self.traits.find(&instruction);
        let code = match treatment {
            Treatment::Interpreted | Treatment::Undefined => routines::NO_BLOCK,
            _ => self.code_of_single(bytes, ram),
        };
        let single = Single { instruction, treatment, used, code };
        // The length of an invalid instruction says nothing of the bytes that make it so.
        if treatment != Treatment::Undefined {
            self.singles.remember(at, Bytes::of(bytes), single);
        }
        single
    }

    fn code_of_single(&mut self, bytes: &[u8], ram: &Ram) -> u32 {
        let key = Bytes::of(bytes);
        if let Some(&start) = self.singles.code.get(&key) {
            return start;
        }
        let request = Request {
            bytes,
            offset: 0,
            user: false,
            blocks: None,
            binding: None,
            calls: &[],
            probes: &[],
            breakpoints: &FxHashSet::default(),
            filter: None,
            unmerged: !0,
            ram,
        };
        let start = self.translate(&request).start;
        self.singles.code.insert(key, start);
        start
    }

    fn commit(&mut self) {
        for part in [&mut self.hot, &mut self.cold] {
            self.buffer.write(part.origin, &part.bytes);
            part.origin = part.here();
            part.bytes.clear();
        }
        self.area().end = self.hot.origin;
    }

    /// The host addresses of the code buffer.
    pub(crate) fn bounds(&self) -> std::ops::Range<usize> {
        self.buffer.bounds()
    }

    /// The TLB check that ends at a host address.
    pub(crate) fn check_before(&self, code: u64) -> Check {
        let offset = self.offset_of(code);
        self.area_of(offset).checks.get(offset).expect("only checks miss")
    }

    /// Counts a failure of the check that ends at a host address, and returns how many it has had.
    pub(crate) fn count_failure(&mut self, code: u64) -> u8 {
        let offset = self.offset_of(code);
        let check =
            self.areas[Age::of(offset) as usize].checks.get_mut(offset).expect("only checks miss");
        check.failures = check.failures.saturating_add(1);
        check.failures
    }

    /// Makes the check that ends at a host address jump to the next translation when it misses.
    pub(crate) fn divert(&mut self, code: u64) {
        self.diverted = Some(code);
    }

    fn write_diversion(&mut self, code: u64) {
        let (end, start) = (self.offset_of(code), self.hot.here());
        let site = self.check_before(code).site;
        self.hot.count(site.uncounted.into());
        self.hot.move_stack_pointer(site.stack_lag.into());
        self.commit();
        self.buffer.write(end - 5, &[asm::JUMP]);
        self.point(end, start);
    }

    /// The guest instruction that faulted at a host address.
    pub(crate) fn site_at(&self, code: u64) -> GuestSite {
        let code = self.offset_of(code);
        self.area_of(code).fault_sites.before(code).expect("only guest instructions fault")
    }

    fn offset_of(&self, code: u64) -> u32 {
        (code as usize - self.bounds().start) as u32
    }

    /// An instruction that a block left to the interpreter, decoded at its offset in the page.
    pub(crate) fn interpreted(&self, number: u64) -> Instruction {
        self.interpreted[number as usize]
    }

    /// The addresses and sizes of what an instruction reads and writes, as far as they are plain.
    pub(crate) fn accesses_of(
        &mut self,
        instruction: &Instruction,
        registers: &Registers,
    ) -> Vec<DataAccess> {
        let access = |used: &UsedMemory| {
            let address =
                used.virtual_address(0, |register, _, _| Some(registers.get(register)))?;
            let writes = !matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
            Some(DataAccess {
                address: VirtAddr(address),
                size: used.memory_size().size().max(1),
                writes,
            })
        };
        self.traits.info.info(instruction).used_memory().iter().filter_map(access).collect()
    }
}

/// The bit for the stretch that holds an offset.
pub(crate) fn stretch_of(offset: u64) -> u64 {
    stretches_of(offset as usize..offset as usize + 1)
}

fn leave(code: &mut Assembler, reason: u32) {
    code.constant(SCRATCH, reason.into());
    code.jump_through(Mem::slot(offset_of!(JitContext, leave)));
}
