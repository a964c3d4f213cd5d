//! Fetches guest code, and finds, makes and links its blocks.

use super::Next;
use crate::memory::{CodeId, Need};
use crate::translate::{MAX_LENGTH, Request, Translated, decode_at};
use crate::{Cpu, Exception, Exit, Frame, Observer, PAGE_SIZE, VirtAddr};
use iced_x86::Instruction;

impl Cpu {
    /// Fetches from one page, which must be RAM.
    #[inline]
    fn fetch(&mut self, at: VirtAddr, observer: &mut dyn Observer) -> Result<&[u8], Exit> {
        let length = MAX_LENGTH.min(PAGE_SIZE - at.offset());
        let phys =
            self.memory.locate(at, length, Need::FETCH, self.state.system.is_user(), observer)?;
        Ok(&self.memory.ram().page(phys.frame()).ok_or(Exception::INVALID_OPCODE)?[at.offset()..]
            [..length])
    }

    /// Fetches the instruction at `rip`, from the next page too if it goes on there.
    pub(super) fn fetch_instruction(
        &mut self,
        observer: &mut dyn Observer,
    ) -> Result<(Instruction, [u8; MAX_LENGTH]), Exit> {
        let (rip, mut bytes) = (VirtAddr(self.state.registers.rip), [0; MAX_LENGTH]);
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
        let user = self.state.system.is_user();
        let mut cached = self.memory.cached_code(rip, user);
        if cached.is_none() {
            self.fetch(rip, observer)?;
            cached = self.memory.cached_code(rip, user);
        }
        let Some((frame, id)) = cached else { return Ok(None) };
        match self.memory.blocks(id)[rip.offset()] {
            0 => self.translate_block(rip, frame, id, observer),
            code => Ok(Some(code)),
        }
    }

    fn translate_block(
        &mut self,
        rip: VirtAddr,
        frame: Frame,
        id: CodeId,
        observer: &mut dyn Observer,
    ) -> Result<Option<u32>, Exit> {
        if self.translator.is_full() {
            self.flush_code();
            return Ok(None);
        }
        let (user, offset) = (self.state.system.is_user(), rip.offset());
        let mut straddler = None;
        if offset + MAX_LENGTH > PAGE_SIZE {
            let (instruction, bytes) = self.fetch_instruction(observer)?;
            // Fetching the next page may have evicted this one.
            if instruction.is_invalid() || self.memory.cached_code(rip, user) != Some((frame, id)) {
                return Ok(None);
            }
            straddler = (offset + instruction.len() > PAGE_SIZE).then_some(bytes);
        }
        let first = self.add_block(rip, frame, id, straddler.as_ref());
        // The block after a call must lie right behind it for the host to predict the return.
        let (mut at, mut block) = (rip, first);
        while block.is_call
            && at.offset() + block.length + MAX_LENGTH <= PAGE_SIZE
            && !self.translator.is_full()
        {
            at = at + block.length as u64;
            block = self.add_block(at, frame, id, None);
        }
        Ok(Some(first.start))
    }

    fn add_block(
        &mut self,
        at: VirtAddr,
        frame: Frame,
        id: CodeId,
        straddler: Option<&[u8; MAX_LENGTH]>,
    ) -> Translated {
        let (ram, page) = (self.memory.ram(), self.memory.code_page(id));
        let in_page = ram.page(frame).map_or(&[][..], |page| &page[at.offset()..]);
        let block = self.translator.translate(&Request {
            bytes: straddler.map_or(in_page, |bytes| bytes),
            offset: at.offset(),
            user: self.state.system.is_user(),
            blocks: Some(self.memory.blocks(id)),
            probes: &page.probes,
            breakpoints: &self.breakpoints,
            sought: self.sought.as_ref(),
            unmerged: page.unmerged,
            ram,
        });
        self.memory.add_block(id, at.offset(), block.start);
        self.cover(at, block.length);
        block
    }

    /// Links a jump to the block at `rip` if that can be made without a fetch that could be seen.
    pub(super) fn link(&mut self, number: u64) -> Result<Next, Exit> {
        let rip = VirtAddr(self.state.registers.rip);
        let Some((frame, id)) = self.memory.cached_code(rip, self.state.system.is_user()) else {
            return Ok(Next::Blocks);
        };
        let mut code = Some(self.memory.blocks(id)[rip.offset()]).filter(|&code| code != 0);
        if code.is_none() && rip.offset() + MAX_LENGTH <= PAGE_SIZE {
            let adjoins = self.translator.fall_through(number);
            code =
                self.translate_block(rip, frame, id, &mut crate::Unobserved)?.filter(|_| !adjoins);
        }
        if let Some(code) = code {
            self.translator.link(number, code);
        }
        Ok(Next::Blocks)
    }
}
