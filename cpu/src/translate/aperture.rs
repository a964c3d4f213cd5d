//! Accesses that the host's MMU checks. `memory::apertures` has the idea and the argument.

use super::asm::{ADDEND, ADDRESS, CONTEXT, Mem, Reg, SCRATCH};
use super::block::Block;
use super::checked::{self, Addend};
use super::touch::{CONSTANT, FS_BASE, GS_BASE, LOW, Simple};
use crate::VirtAddr;
use crate::jit::JitContext;
use crate::jit::registers::{HOMES, Home};
use crate::memory::zone_of;
use std::mem::offset_of;

const ADDENDS: usize = offset_of!(JitContext, zones.addends);
const MIDDLES: usize = offset_of!(JitContext, zones.middles);

/// Where translated code keeps a base's value.
enum Holder {
    Register(Reg),
    Memory(Mem),
    Constant,
}

fn holder_of(base: usize) -> Holder {
    match base {
        FS_BASE => Holder::Memory(Mem::slot(offset_of!(JitContext, fs_base))),
        GS_BASE => Holder::Memory(Mem::slot(offset_of!(JitContext, gs_base))),
        CONSTANT => Holder::Constant,
        _ => match HOMES[base] {
            Home::Register(register) => Holder::Register(register),
            Home::Slot(slot) => Holder::Memory(Mem::spilled(slot)),
        },
    }
}

impl Block<'_> {
    /// Where the host has an access by code in `page`. It looks the aperture up unless that is known.
    pub(super) fn simple_aperture_access(&mut self, access: Simple, page: VirtAddr) -> Mem {
        let base = self.flow.checked.aperture_base(access.base);
        match self.flow.checked.addend(Simple { base, ..access }) {
            Addend::Loaded => {}
            Addend::Saved(slot) => self.restore_addend(slot),
            Addend::Unknown => {
                match base {
                    LOW => self.out.hot.load(ADDEND, Mem::slot(ADDENDS)),
                    _ => self.look_up_aperture(holder_of(base), page),
                }
                self.follow_plan(base, checked::plan_aperture(self.instructions, self.index, base));
            }
        }
        let displacement = access.displacement + self.lag_of(access.base);
        match holder_of(access.base) {
            Holder::Register(register) => Mem::indexed(register, ADDEND, 0, displacement),
            Holder::Memory(slot) => {
                self.out.hot.load(ADDRESS, slot);
                Mem::indexed(ADDRESS, ADDEND, 0, displacement)
            }
            Holder::Constant => Mem::at(ADDEND, displacement),
        }
    }

    /// Where the host has the guest address in `ADDRESS`.
    pub(super) fn aperture_access(&mut self, page: VirtAddr) -> Mem {
        self.look_up_aperture(Holder::Register(ADDRESS), page);
        self.flow.checked.displace();
        Mem::indexed(ADDRESS, ADDEND, 0, 0)
    }

    /// Loads `ADDEND` for the zone of a base. It uses `SCRATCH`.
    fn look_up_aperture(&mut self, base: Holder, page: VirtAddr) {
        let hot = &mut self.out.hot;
        match base {
            Holder::Register(register) => {
                hot.rorx(SCRATCH, register, 32);
                hot.keep_low_word_of_scratch();
            }
            Holder::Memory(slot) => {
                hot.load16(SCRATCH, Mem { displacement: slot.displacement + 4, ..slot });
            }
            Holder::Constant => {
                return hot.load(ADDEND, Mem::slot(MIDDLES + 8 * usize::from(zone_of(page))));
            }
        }
        hot.load(ADDEND, Mem::indexed(CONTEXT, SCRATCH, 3, ADDENDS as i32));
    }
}
