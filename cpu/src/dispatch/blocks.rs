//! Fetches guest code, and finds, makes and links its blocks.

use super::Next;
use crate::code::CodeId;
use crate::memory::Caching;
use crate::translate::{MAX_LENGTH, Request, Translated, decode_at};
use crate::{Cpu, Exception, Exit, Observer, PAGE_SIZE, VirtAddr};
use iced_x86::Instruction;

impl Cpu {
    /// The translations that the TLB leads to for an address.
    #[inline]
    pub(super) fn cached_code(&self, at: VirtAddr) -> Option<CodeId> {
        self.code.cached(at, self.system().is_user(), &self.memory)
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

    /// The block at `rip`, unless its page cannot be cached.
    #[inline]
    pub(super) fn find_block(
        &mut self,
        rip: VirtAddr,
        observer: &mut dyn Observer,
    ) -> Result<Option<u32>, Exit> {
        let mut cached = self.cached_code(rip);
        if cached.is_none() {
            self.fetch(rip, observer)?;
            cached = self.cached_code(rip);
        }
        let Some(id) = cached else { return Ok(None) };
        match self.code.pages.blocks(id)[rip.offset()] {
            0 => self.translate_block(rip, id, observer),
            code => Ok(Some(code)),
        }
    }

    fn translate_block(
        &mut self,
        rip: VirtAddr,
        id: CodeId,
        observer: &mut dyn Observer,
    ) -> Result<Option<u32>, Exit> {
        if self.code.translator.is_full() {
            self.flush_code();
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
        let first = self.add_block(rip, id, straddler.as_ref());
        // The block after a call must lie right behind it for the host to predict the return.
        let (mut at, mut block) = (rip, first);
        while block.is_call
            && at.offset() + block.length + MAX_LENGTH <= PAGE_SIZE
            && !self.code.translator.is_full()
        {
            at = at + block.length as u64;
            block = self.add_block(at, id, None);
        }
        Ok(Some(first.start))
    }

    fn add_block(
        &mut self,
        at: VirtAddr,
        id: CodeId,
        straddler: Option<&[u8; MAX_LENGTH]>,
    ) -> Translated {
        let (ram, page) = (self.memory.ram(), &self.code.pages[id]);
        let in_page = ram.page(page.frame).map_or(&[][..], |page| &page[at.offset()..]);
        let block = self.code.translator.translate(&Request {
            bytes: straddler.map_or(in_page, |bytes| bytes),
            offset: at.offset(),
            user: self.vcpu.state.system.is_user(),
            blocks: Some(self.code.pages.blocks(id)),
            calls: &page.calls,
            probes: &page.probes,
            breakpoints: &self.code.probes.breakpoints,
            filter: self.code.probes.filter.as_ref(),
            unmerged: page.unmerged,
            ram,
        });
        self.code.pages.add_block(id, at.offset(), block.start);
        self.code.pages[id].calls.extend(&self.code.translator.calls);
        self.cover(at, block.length);
        block
    }

    /// Links a jump to the block at `rip` if that can be made without a fetch that could be seen.
    pub(super) fn link(&mut self, number: u64) -> Result<Next, Exit> {
        let rip = VirtAddr(self.vcpu.state.registers.rip);
        let Some(id) = self.cached_code(rip) else {
            return Ok(Next::Blocks);
        };
        let mut code = Some(self.code.pages.blocks(id)[rip.offset()]).filter(|&code| code != 0);
        if code.is_none() && rip.offset() + MAX_LENGTH <= PAGE_SIZE {
            let adjoins = self.code.translator.fall_through(number);
            code = self.translate_block(rip, id, &mut crate::Unobserved)?.filter(|_| !adjoins);
        }
        if let Some(code) = code {
            self.code.translator.link(number, code);
        }
        Ok(Next::Blocks)
    }
}
