//! Finding a function's caller, with the call frame information in `.eh_frame`.

use std::fs::File;
use std::path::Path;

use addr2line::gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, LittleEndian, RegisterRule, UnwindContext,
    UnwindSection, X86_64,
};
use object::{Object, ObjectSection, ReadCache};
use relog_cpu::{Registers, gpr};

/// Reads a word of the stack, if it is known.
pub type ReadWord<'a> = &'a dyn Fn(u64) -> Option<u64>;

/// A function's activation. Compilers find frames by the stack and frame pointers alone.
#[derive(Clone, Copy)]
pub struct Frame {
    /// An address inside the current instruction, which for a caller is the call.
    pub pc: u64,
    /// The stack pointer.
    pub rsp: u64,
    rbp: u64,
}

impl Frame {
    /// The innermost frame of a thread.
    pub fn of(registers: &Registers) -> Self {
        Self { pc: registers.rip, rsp: registers.gpr[gpr::RSP], rbp: registers.gpr[gpr::RBP] }
    }

    /// The caller of a function that is at its first instruction, or else this frame.
    pub fn at_entry_to_caller(self, read: ReadWord) -> Self {
        let caller =
            |pc: u64| Self { pc: pc.wrapping_sub(1), rsp: self.rsp.wrapping_add(8), ..self };
        read(self.rsp).map_or(self, caller)
    }
}

/// The unwinding tables of one file.
pub struct Unwinder {
    /// The index of `frames`, which a static program may lack.
    header: Option<Vec<u8>>,
    frames: Vec<u8>,
    bases: BaseAddresses,
}

impl Unwinder {
    /// Reads them, if the file has any.
    pub fn open(path: &Path) -> Option<Self> {
        let cache = ReadCache::new(File::open(path).ok()?);
        let file = object::File::parse(&cache).ok()?;
        let (header, frames) =
            (file.section_by_name(".eh_frame_hdr"), file.section_by_name(".eh_frame")?);
        let bases = BaseAddresses::default()
            .set_eh_frame_hdr(header.as_ref().map_or(0, ObjectSection::address))
            .set_eh_frame(frames.address());
        let header = header.and_then(|header| Some(header.data().ok()?.into()));
        Some(Self { header, frames: frames.data().ok()?.into(), bases })
    }

    /// The caller of `frame`, whose code is in this file, loaded with this bias.
    pub fn caller(&self, frame: Frame, bias: u64, read: ReadWord) -> Option<Frame> {
        let (frames, mut context) =
            (EhFrame::new(&self.frames, LittleEndian), UnwindContext::new());
        let (address, bases) = (frame.pc.wrapping_sub(bias), &self.bases);
        let entry = match &self.header {
            Some(header) => {
                let header = EhFrameHdr::new(header, LittleEndian).parse(bases, 8).ok()?;
                header.table()?.fde_for_address(&frames, bases, address, EhFrame::cie_from_offset)
            }
            None => frames.fde_for_address(bases, address, EhFrame::cie_from_offset),
        };
        let row =
            entry.ok()?.unwind_info_for_address(&frames, bases, &mut context, address).ok()?;
        let rsp = match *row.cfa() {
            CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => {
                frame.rsp.wrapping_add_signed(offset)
            }
            CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => {
                frame.rbp.wrapping_add_signed(offset)
            }
            _ => return None,
        };
        let saved = |register| match row.register(register)? {
            RegisterRule::Offset(offset) => read(rsp.wrapping_add_signed(offset)),
            _ => None,
        };
        Some(Frame {
            pc: saved(X86_64::RA)?.wrapping_sub(1),
            rsp,
            rbp: saved(X86_64::RBP).unwrap_or(frame.rbp),
        })
    }
}
