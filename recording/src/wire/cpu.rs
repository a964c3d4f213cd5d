//! How the processor's types are stored. That crate knows no file, so its conversions are here.

use relog_cpu::{
    Bucket, Exception, Frame, MachineModel, PhysAddr, Profile, Registers, State, System, Table,
    Trap, VirtAddr, X87,
};

use super::{FromWire, ToWire, v1};
use crate::{mirror, mirror_newtypes};

mirror_newtypes!(PhysAddr = u64, VirtAddr = u64, Frame = u32);

mirror! {
    struct X87 = v1::X87 { control, status, tags, stack }
    struct Registers = v1::Registers { ymm, gpr, rip, rflags, fs_base, gs_base, mxcsr, x87 }
    struct Table = v1::Table { base, limit }
    struct System = v1::System {
        cs, ss, ds, es, fs, gs, cr0, cr2, cr3, cr4, efer, xcr0, dr, gdt, idt, ldt, tss,
        ldt_selector, tss_selector, kernel_gs_base, star, lstar, fmask, tsc_aux, pat,
        interrupt_shadow, step_trap_due,
    }
    struct State = v1::CpuState { registers, system }
    struct Exception = v1::Exception { vector, error, address }
}

/// A switch of vCPUs is stored as an `int` instruction of no length.
impl ToWire<v1::Trap> for Trap {
    fn to_wire(&self) -> v1::Trap {
        match *self {
            Self::Syscall => v1::Trap::Syscall,
            Self::Exception(exception) => v1::Trap::Exception(exception.to_wire()),
            Self::Software { vector, length } => v1::Trap::Software { vector, length },
            Self::Interrupt(vector) => v1::Trap::Interrupt(vector),
            Self::Descriptor => v1::Trap::Descriptor,
            Self::Switch(vcpu) => v1::Trap::Software { vector: vcpu, length: 0 },
        }
    }
}

impl FromWire<v1::Trap> for Trap {
    #[inline]
    fn from_wire(wire: v1::Trap) -> Self {
        match wire {
            v1::Trap::Syscall => Self::Syscall,
            v1::Trap::Exception(exception) => Self::Exception(FromWire::from_wire(exception)),
            v1::Trap::Software { vector: vcpu, length: 0 } => Self::Switch(vcpu),
            v1::Trap::Software { vector, length } => Self::Software { vector, length },
            v1::Trap::Interrupt(vector) => Self::Interrupt(vector),
            v1::Trap::Descriptor => Self::Descriptor,
        }
    }
}

impl ToWire<v1::Bucket> for Bucket {
    fn to_wire(&self) -> v1::Bucket {
        let &Self(sum, weighted_sum) = self;
        v1::Bucket { sum, weighted_sum }
    }
}

impl FromWire<v1::Bucket> for Bucket {
    fn from_wire(v1::Bucket { sum, weighted_sum }: v1::Bucket) -> Self {
        Self(sum, weighted_sum)
    }
}

/// The model is stored once, in the header.
impl ToWire<v1::CpuProfile> for Profile {
    fn to_wire(&self) -> v1::CpuProfile {
        let &Self { model: _, aes, sha, adx } = self;
        v1::CpuProfile { aes, sha, adx }
    }
}

impl FromWire<(MachineModel, v1::CpuProfile)> for Profile {
    fn from_wire(
        (model, v1::CpuProfile { aes, sha, adx }): (MachineModel, v1::CpuProfile),
    ) -> Self {
        Self { model, aes, sha, adx }
    }
}
