//! Accesses that missed the TLB in translated code.

use super::{Next, rebased};
use crate::bits::vector;
use crate::memory::{Need, Reach};
use crate::translate::{Check, stretch_of};
use crate::{Cpu, Exception, Exit, Observer, PAGE_SIZE, PhysAddr, VirtAddr};
use iced_x86::{Instruction, Register};

/// Code gets separate TLB checks once this many merged ones fail in its page within `MERGE_WINDOW`
/// instructions.
const MERGE_FAILURES: u32 = 24;
const MERGE_WINDOW: u64 = 2_000_000;

/// Stands in for an operand that is not in one piece of RAM.
#[repr(align(64))]
pub(crate) struct Bounce {
    pub(super) bytes: [u8; 128],
    /// Where the bytes go once the instruction has run, and which they are.
    pub(super) write_back: Option<(Reach, std::ops::Range<usize>)>,
}

impl Default for Bounce {
    fn default() -> Self {
        Self { bytes: [0; 128], write_back: None }
    }
}

impl Cpu {
    /// Finds the host's address for a checked one that missed the TLB. `None` means that the
    /// instruction must run by itself, or be interpreted if it already does and no block is `running`.
    #[inline]
    pub(super) fn resolve(
        &mut self,
        check: Check,
        checked: VirtAddr,
        running: Option<VirtAddr>,
        observer: &mut dyn Observer,
    ) -> Result<Option<u64>, Exit> {
        let (user, need, size) =
            (self.vcpu.state.system.is_user(), check.need, usize::from(check.size));
        if checked.offset() + usize::from(check.span.unwrap_or(0)) >= PAGE_SIZE {
            return Ok(self.merge_failed(running, check));
        }
        let address = checked + check.distance.into();
        let losses = self.memory.tlb_losses(user);
        let source = check.source.filter(|_| address.offset() + size <= PAGE_SIZE);
        let value = |source: u8| self.registers().gpr[usize::from(source)] & !0 >> (64 - 8 * size);
        self.memory.stored = source.map(value);
        let reach = self.memory.reach(address, size, need, user, observer);
        self.memory.stored = None;
        let reach = reach?;
        // The access may be about to change the running block, or its page's mapping.
        if running.is_some_and(|page| self.cached_code(page).is_none()) {
            return Ok(None);
        }
        if check.follows_others && self.memory.tlb_losses(user) != losses {
            return Ok(None);
        }
        if check.span.is_some() && self.memory.cached(address, check.writes, user).is_none() {
            return Ok(self.merge_failed(running, check));
        }
        let in_ram = |at: PhysAddr| self.memory.ram().contains(at.frame());
        if reach.second.is_none() && in_ram(reach.first) {
            return Ok(Some(
                self.memory.ram().host_address(reach.first) - u64::from(check.distance),
            ));
        }
        let device = reach.second.is_none();
        Ok(match running {
            Some(_) if device || need.writes() => None,
            None if device
                && self
                    .next_instruction()
                    .is_some_and(|instruction| crate::interpret::reaches_devices(&instruction)) =>
            {
                None
            }
            _ => Some(self.bounce(reach, address, size, need)),
        })
    }

    /// Copies an operand to where it is in one piece and aligned as before.
    fn bounce(&mut self, reach: Reach, address: VirtAddr, size: usize, need: Need) -> u64 {
        let range = address.offset() % 64..address.offset() % 64 + size;
        self.memory.load(reach, &mut self.bounce.bytes[range.clone()]);
        self.bounce.write_back = need.writes().then(|| (reach, range.clone()));
        self.bounce.bytes[range].as_mut_ptr() as u64
    }

    /// Notes that a check of several accesses could not be met, and gives up such checks around
    /// it if that is common.
    #[cold]
    fn merge_failed(&mut self, running: Option<VirtAddr>, check: Check) -> Option<u64> {
        // A region gets a careful copy instead.
        let id = self.cached_code(running?).filter(|_| check.site.page == 0)?;
        let page = &mut self.code.pages[id];
        if self.vcpu.count.wrapping_sub(page.failures_since) > MERGE_WINDOW {
            (page.failures, page.failing, page.failures_since) = (0, 0, self.vcpu.count);
        }
        page.failures += 1;
        page.failing |= stretch_of(check.site.offset.into());
        if page.failures == MERGE_FAILURES {
            page.unmerged |= page.failing | page.failing << 1;
            (page.failures, page.failing) = (0, 0);
            self.code.pages.drop_blocks(id, &mut self.memory);
        }
        None
    }

    /// Deals with an instruction whose access translated code could not make.
    pub(super) fn abandon(
        &mut self,
        exit: Option<Exit>,
        single: Option<&Instruction>,
        observer: &mut dyn Observer,
    ) -> Result<Next, Exit> {
        match (exit, single) {
            (None, None) => Ok(Next::Single),
            // Only a device's register is too much for a single instruction.
            (None, Some(&instruction)) => {
                self.interpret(rebased(instruction, self.vcpu.state.registers.rip), observer)
            }
            (Some(exit), _)
                if exit == Exception::PROTECTION.into() && self.uses_stack_segment() =>
            {
                Err(Exception::new(vector::STACK, 0).into())
            }
            (Some(exit), _) => Err(exit),
        }
    }

    /// Whether the next instruction's first access goes through SS, which has a fault of its own.
    fn uses_stack_segment(&self) -> bool {
        self.next_instruction().is_some_and(|instruction| {
            match crate::table::has_memory_operand(&instruction) {
                true => instruction.memory_segment() == Register::SS,
                false => instruction.is_stack_instruction(),
            }
        })
    }
}
