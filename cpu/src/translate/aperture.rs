//! Accesses that the host's MMU checks. `memory::apertures` has the idea and the argument.

use super::asm::{ADDEND, ADDRESS, CONTEXT, Mem, Reg};
use super::block::Block;
use super::checked::{self, Addend};
use super::touch::{CONSTANT, FS_BASE, GS_BASE, LOW, Simple};
use crate::VirtAddr;
use crate::jit::JitContext;
use crate::memory::zone_of;
use std::mem::offset_of;

const ADDENDS: usize = offset_of!(JitContext, zones.addends);
const MIDDLES: usize = offset_of!(JitContext, zones.middles);

impl Block<'_> {
    /// Where the host has an access by code in `page`. It looks the aperture up unless that is known.
    pub(super) fn simple_aperture_access(&mut self, access: Simple, page: VirtAddr) -> Mem {
        let register = match access.base {
            CONSTANT => None,
            FS_BASE => Some(self.read_segment_base(offset_of!(JitContext, fs_base))),
            GS_BASE => Some(self.read_segment_base(offset_of!(JitContext, gs_base))),
            guest => Some(self.read_anywhere(guest, None)),
        };
        let base = self.flow.checked.aperture_base(access.base);
        match self.flow.checked.addend(Simple { base, ..access }) {
            Addend::Loaded => {}
            Addend::Saved(slot) => self.restore_addend(slot),
            Addend::Unknown => {
                let middle = MIDDLES + 8 * usize::from(zone_of(page));
                match register {
                    None => self.out.hot.load(ADDEND, Mem::slot(middle)),
                    Some(_) if base == LOW => self.out.hot.load(ADDEND, Mem::slot(ADDENDS)),
                    Some(register) => self.look_up_aperture(register),
                }
                let plan = checked::plan_aperture(self.instructions, self.index, base);
                self.follow_plan(base, plan);
            }
        }
        let displacement = access.displacement + self.lag_of(access.base);
        match register {
            Some(register) => Mem::indexed(register, ADDEND, 0, displacement),
            None => Mem::at(ADDEND, displacement),
        }
    }

    /// Where the host has the guest address in `ADDRESS`.
    pub(super) fn aperture_access(&mut self) -> Mem {
        self.look_up_aperture(ADDRESS);
        self.flow.checked.displace();
        Mem::indexed(ADDRESS, ADDEND, 0, 0)
    }

    fn read_segment_base(&mut self, field: usize) -> Reg {
        self.out.hot.load(ADDRESS, Mem::slot(field));
        ADDRESS
    }

    /// Loads `ADDEND` for the zone of the address in a register.
    fn look_up_aperture(&mut self, address: Reg) {
        let hot = &mut self.out.hot;
        hot.rorx(ADDEND, address, 32);
        hot.keep_low_word(ADDEND);
        hot.load(ADDEND, Mem::indexed(CONTEXT, ADDEND, 3, ADDENDS as i32));
    }
}
