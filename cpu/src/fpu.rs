//! The layouts in which x87 and vector state lie in memory.

use crate::bits::{MXCSR_DEFAULT, MXCSR_MASK, xstate};
use crate::{Registers, X87};
use bytemuck::{Pod, Zeroable};

/// The area that `fxsave` writes, which is also the start of an `xsave` area.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Legacy {
    control: u16,
    status: u16,
    tags: u8,
    last_instruction: [u8; 19],
    pub(crate) mxcsr: u32,
    mxcsr_mask: u32,
    stack: [[u8; 16]; 8],
    xmm: [[u8; 16]; 16],
    unused: [u8; 96],
}

impl Legacy {
    pub(crate) fn new(registers: &Registers) -> Self {
        let x87 = &registers.x87;
        let mut area = Self {
            control: x87.control,
            status: x87.status,
            tags: x87.tags,
            mxcsr: registers.mxcsr,
            mxcsr_mask: MXCSR_MASK,
            xmm: registers.ymm.map(|ymm| bytemuck::cast::<_, [[u8; 16]; 2]>(ymm)[0]),
            ..Self::zeroed()
        };
        for (slot, value) in area.stack.iter_mut().zip(&x87.stack) {
            slot[..10].copy_from_slice(value);
        }
        area
    }

    pub(crate) fn x87(&self) -> X87 {
        let stack = self.stack.map(|slot| std::array::from_fn(|i| slot[i]));
        X87 { control: self.control, status: self.status, tags: self.tags, stack }.normalised()
    }
}

impl X87 {
    /// What the hardware makes of these values when it loads them.
    pub(crate) fn normalised(mut self) -> Self {
        const EXCEPTIONS: u16 = 0x3f;
        const SUMMARY: u16 = 0x8080;
        self.control = self.control & 0x1f3f | 0x40;
        let pending = self.status & !self.control & EXCEPTIONS != 0;
        self.status = self.status & !SUMMARY | if pending { SUMMARY } else { 0 };
        self
    }
}

/// An `xsave` area in the standard format, with the x87, SSE and AVX components.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct XsaveArea {
    pub(crate) legacy: Legacy,
    /// The components that are stored; the others are in their initial state.
    pub(crate) present: u64,
    pub(crate) reserved: [u64; 7],
    upper: [[u8; 16]; 16],
}

impl XsaveArea {
    /// Stores every component.
    pub fn new(registers: &Registers) -> Self {
        let upper = registers.ymm.map(|ymm| bytemuck::cast::<_, [[u8; 16]; 2]>(ymm)[1]);
        Self { legacy: Legacy::new(registers), present: xstate::ALL, reserved: [0; 7], upper }
    }

    /// The same, but upper halves that are all zero count as unused, which is faster for SSE code.
    pub fn for_hardware(registers: &Registers) -> Self {
        let area = Self::new(registers);
        let unused = if area.upper == [[0; 16]; 16] { xstate::AVX } else { 0 };
        Self { present: area.present & !unused, ..area }
    }

    /// Loads the given components, and `mxcsr` with either vector component.
    pub fn restore(&self, components: u64, registers: &mut Registers) {
        let stored = |component| self.present & component != 0;
        if components & xstate::X87 != 0 {
            registers.x87 = if stored(xstate::X87) { self.legacy.x87() } else { X87::default() };
        }
        for (component, half, values) in
            [(xstate::SSE, 0, &self.legacy.xmm), (xstate::AVX, 16, &self.upper)]
        {
            if components & component != 0 {
                registers.mxcsr = self.legacy.mxcsr;
                for (ymm, value) in registers.ymm.iter_mut().zip(values) {
                    ymm[half..][..16].copy_from_slice(if stored(component) {
                        value
                    } else {
                        &[0; 16]
                    });
                }
            }
        }
    }
}

impl Registers {
    /// Clears the bits that no processor can hold, which a damaged recording might set.
    pub(crate) fn sanitise(&mut self) {
        use crate::bits::flags;
        self.rflags = self.rflags & flags::ALL | flags::FIXED;
        if self.mxcsr & !MXCSR_MASK != 0 {
            self.mxcsr = MXCSR_DEFAULT;
        }
    }
}
