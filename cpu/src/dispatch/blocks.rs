//! Fetches guest code, and finds, makes and links its blocks.

use super::Next;
use crate::code::{Checks, CodeId};
use crate::memory::Caching;
use crate::translate::{
    Binding, Bytes, LinkId, LinkKind, MAX_LENGTH, Request, Single, Translated, decode_at,
};
use crate::{Cpu, Exception, Exit, Observer, PAGE_SIZE, VirtAddr};
use iced_x86::Instruction;

/// What is special about a translation.
#[derive(Clone, Copy, PartialEq)]
enum Shape<'a> {
    Plain,
    /// Its first instruction has these bytes, and ends in the next page.
    Straddler(&'a [u8; MAX_LENGTH]),
    /// Each access has a check of its own, and only a check that has failed leads to its start.
    Careful,
}

impl Cpu {
    /// The translations that the TLB leads to for an address.
    #[inline]
    pub(super) fn cached_code(&self, at: VirtAddr) -> Option<CodeId> {
        self.memory.cached_mark(at, self.system().is_user()).map(CodeId)
    }

    /// Fetches from one page, which must be RAM.
    #[inline]
    fn fetch(&mut self, at: VirtAddr, observer: &mut dyn Observer) -> Result<&[u8], Exit> {
        let length = MAX_LENGTH.min(PAGE_SIZE - at.offset());
        let user = self.system().is_user();
        let frame = match self.memory.cached_fetch(at, user) {
            Some(frame) => frame,
            None => {
                let (phys, caching) = self.memory.locate_code(at, length, user, observer)?;
                if caching == Caching::Page {
                    self.code.map_page(at, phys.frame(), user, &mut self.memory);
                }
                phys.frame()
            }
        };
        let page = self.ram().page(frame).ok_or(Exception::INVALID_OPCODE)?;
        Ok(&page[at.offset()..][..length])
    }

    /// Fetches the instruction at `rip`, from the next page too if it goes on there.
    pub(super) fn fetch_instruction(
        &mut self,
        observer: &mut dyn Observer,
    ) -> Result<(Instruction, [u8; MAX_LENGTH]), Exit> {
        let (rip, mut bytes) = (VirtAddr(self.vcpu.state.registers.rip), [0; MAX_LENGTH]);
        for (at, range) in rip.pieces(MAX_LENGTH) {
            let end = range.end;
            bytes[range.clone()].copy_from_slice(&self.fetch(at, observer)?[..range.len()]);
            if let Some(instruction) = decode_at(&bytes[..end], 0) {
                return Ok((instruction, bytes));
            }
        }
        Err(Exception::PROTECTION.into())
    }

    /// The instruction at `rip`, if it has lately run by itself there and the TLB allows its fetch.
    #[inline]
    pub(crate) fn recent_single(&self) -> Option<&Single> {
        let rip = VirtAddr(self.vcpu.state.registers.rip);
        let page = self.ram().page(self.memory.cached_fetch(rip, self.system().is_user())?)?;
        self.code.translator.recent_single(rip, Bytes::new(page[rip.offset()..].first_chunk()?))
    }

    /// Fetches the instruction at `rip`, and prepares it to run by itself.
    #[inline]
    pub(super) fn fetch_single(&mut self, observer: &mut dyn Observer) -> Result<Single, Exit> {
        if let Some(&single) = self.recent_single() {
            return Ok(single);
        }
        if self.code.translator.is_full() {
            self.code.make_room(&mut self.memory);
        }
        let (instruction, bytes) = self.fetch_instruction(observer)?;
        let (rip, bytes) = (VirtAddr(self.vcpu.state.registers.rip), &bytes[..instruction.len()]);
        Ok(self.code.translator.single(rip, instruction, bytes, self.memory.ram()))
    }

    /// The block at `rip`, unless its page cannot be cached or the place is not worth one.
    #[inline]
    pub(super) fn find_block(
        &mut self,
        rip: VirtAddr,
        next: Next,
        observer: &mut dyn Observer,
    ) -> Result<Option<u32>, Exit> {
        let mut cached = self.cached_code(rip);
        if cached.is_none() {
            self.fetch(rip, observer)?;
            cached = self.cached_code(rip);
        }
        let Some(id) = cached else { return Ok(None) };
        let entry = self.code.pages.blocks(id)[rip.offset()];
        match entry {
            0 if next == Next::Resume && self.is_stray(rip, id) => Ok(None),
            0 => self.translate_block(rip, id, observer),
            code => Ok(Some(code)),
        }
    }

    fn is_stray(&mut self, rip: VirtAddr, id: CodeId) -> bool {
        self.code.pages[id].binding.is_some()
            && !self.code.strays.is_worth_a_region(rip, self.vcpu.count)
    }

    fn translate_block(
        &mut self,
        rip: VirtAddr,
        id: CodeId,
        observer: &mut dyn Observer,
    ) -> Result<Option<u32>, Exit> {
        if self.code.translator.is_full() {
            self.code.make_room(&mut self.memory);
            return Ok(None);
        }
        let offset = rip.offset();
        let mut straddler = None;
        if offset + MAX_LENGTH > PAGE_SIZE {
            let (instruction, bytes) = self.fetch_instruction(observer)?;
            // Fetching the next page may have evicted this one.
            if instruction.is_invalid() || self.cached_code(rip) != Some(id) {
                return Ok(None);
            }
            straddler = (offset + instruction.len() > PAGE_SIZE).then_some(bytes);
        }
        let (mut at, mut block) = (
            rip,
            self.add_block(rip, id, straddler.as_ref().map_or(Shape::Plain, Shape::Straddler)),
        );
        // The block after a call must lie right behind it for the host to predict the return.
        while block.is_call
            && self.code.pages[id].binding.is_none()
            && at.offset() + block.length + MAX_LENGTH <= PAGE_SIZE
            && !self.code.translator.is_full()
        {
            at = at + block.length as u64;
            block = self.add_block(at, id, Shape::Plain);
        }
        Ok(Some(self.code.pages.blocks(id)[offset]))
    }

    fn add_block(&mut self, at: VirtAddr, id: CodeId, shape: Shape) -> Translated {
        let (ram, page) = (self.memory.ram(), &self.code.pages[id]);
        let in_page = ram.page(page.frame).map_or(&[][..], |page| &page[at.offset()..]);
        let has_history = !self.code.sampler.tiering.is_at_once();
        let binding = page.binding.map(|(address, shared)| Binding {
            address,
            number: id.0,
            history: has_history.then(|| self.code.pages.blocks(shared)),
            branches: &self.code.pages[shared].branches,
            apertures_but_for: (page.checks == Checks::Apertures)
                .then_some(&self.code.pages[shared].faults.exceptions),
        });
        let block = self.code.translator.translate(&Request {
            bytes: if let Shape::Straddler(bytes) = shape { bytes } else { in_page },
            offset: at.offset(),
            user: self.vcpu.state.system.is_user(),
            blocks: Some(self.code.pages.blocks(id)),
            binding,
            calls: &page.calls,
            probes: &page.probes,
            breakpoints: &self.code.probes.breakpoints,
            filter: self.code.probes.filter.as_ref(),
            unmerged: if shape == Shape::Careful { !0 } else { page.unmerged },
            ram,
        });
        let private = usize::from(shape == Shape::Careful);
        for &(offset, entry) in &self.code.translator.entries[private..] {
            self.code.pages.add_block(id, offset, entry);
            if self.vcpu.state.system.is_user() {
                self.code.entry_log.push(self.code.pages[id].frame, offset);
            }
        }
        if let Some((_, shared)) = self.code.pages[id].binding {
            self.code.pages[shared].branches.extend(&self.code.translator.branches);
            self.code.pages[id].is_counting |= block.is_counting;
        } else if self.vcpu.state.system.is_user() {
            self.code.user_blocks += 1;
        }
        self.code.pages[id].calls.extend(&self.code.translator.calls);
        self.memory.add_code(self.code.pages[id].frame, block.stretches);
        self.cover(at, block.length);
        block
    }

    /// Gives the check of a region that ends at the host address `code` a careful copy of the code at
    /// `rip` to go to. Most runs of a function can then share checks, although some cannot.
    #[cold]
    pub(super) fn add_careful_copy(&mut self, code: u64) {
        let rip = VirtAddr(self.vcpu.state.registers.rip);
        let has_room = rip.offset() + MAX_LENGTH <= PAGE_SIZE && !self.code.translator.is_full();
        if let Some(id) = self.cached_code(rip).filter(|_| has_room) {
            self.code.translator.divert(code);
            self.add_block(rip, id, Shape::Careful);
        }
    }

    /// Links a jump to the block at `rip` if that can be made without a fetch that could be seen.
    pub(super) fn link(&mut self, link: LinkId) -> Result<Next, Exit> {
        let kind = self.code.translator.link_kind(link);
        if let LinkKind::Far { target, .. } = kind {
            self.vcpu.state.registers.rip = target.0;
        }
        let rip = VirtAddr(self.vcpu.state.registers.rip);
        let Some(id) = self.cached_code(rip).filter(|_| !self.code.translator.is_full()) else {
            return Ok(Next::Blocks);
        };
        let is_bound = self.code.pages[id].binding.is_some();
        let is_far = matches!(kind, LinkKind::Far { .. });
        if is_far && !is_bound {
            self.code.translator.link_by_look_up(link);
            self.code.waiting.entry(rip.page()).or_default().push(link);
            return Ok(Next::Blocks);
        }

        let mut entry = Some(self.code.pages.blocks(id)[rip.offset()]).filter(|&entry| entry != 0);
        if entry.is_none() && rip.offset() + MAX_LENGTH <= PAGE_SIZE {
            let adjoins = !is_bound && self.code.translator.fall_through(link);
            entry = self.translate_block(rip, id, &mut crate::Unobserved)?.filter(|_| !adjoins);
        }
        let Some(entry) = entry else { return Ok(Next::Blocks) };
        let code = if is_bound { self.code.translator.head_of(entry, id.0, rip) } else { entry };
        self.code.translator.link(link, entry, code);
        self.code.pages[id].incoming.extend(is_far.then_some(link));
        Ok(Next::Blocks)
    }

    /// Notes which page the guest is in, to find the hot ones.
    #[cold]
    pub(super) fn sample(&mut self, rip: VirtAddr) {
        self.code.sampler.remaining = 1;
        if let Some(id) = self.cached_code(rip) {
            self.code.sample(id, rip, self.system().is_user(), &mut self.memory);
        }
    }

    /// The address that offsets count from, for the page number in an exit or a site.
    #[inline]
    pub(super) fn page_base(&self, number: u16, of_context: u64) -> u64 {
        self.code.pages[CodeId(number)].binding.map_or(of_context, |(address, _)| address.0)
    }
}
