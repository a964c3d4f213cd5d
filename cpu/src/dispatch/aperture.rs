//! Accesses that faulted in an aperture.

use super::Next;
use crate::code::{Checks, Exceptions};
use crate::{Cpu, Exit, Observer, VirtAddr};

impl Cpu {
    /// Runs the instruction at `rip` through the TLB, and then shows the pages that it reached.
    /// It must run first: finding a page sets bits in the guest's page tables.
    #[cold]
    pub(super) fn run_faulted(&mut self, observer: &mut dyn Observer) -> Result<Next, Exit> {
        let (rip, user) = (VirtAddr(self.registers().rip), self.system().is_user());
        self.memory.note_aperture_fault(user);
        self.blame(rip);
        let accesses = self.next_accesses();
        let next = self.run_single(true, observer)?;
        for access in accesses {
            for (piece, _) in access.address.pieces(access.size) {
                self.memory.show_page(piece, user);
            }
        }
        Ok(next)
    }

    /// Counts a fault against an instruction, which may send it back to the TLB.
    fn blame(&mut self, rip: VirtAddr) {
        let pages = self.cached_code(rip).and_then(|id| self.code.pages[id].binding);
        let Some((_, shared)) = pages else { return };
        let faults = &mut self.code.pages[shared].faults;
        if faults.note(rip.offset() as u16, self.vcpu.count) == Exceptions::More {
            for bound in self.code.pages[shared].bound().collect::<Vec<_>>() {
                if self.code.pages[bound].checks == Checks::Apertures {
                    self.code.pages.drop_blocks(bound, &mut self.memory);
                }
            }
        }
    }
}
