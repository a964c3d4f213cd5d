//! Finding a function's caller, with the call frame information in `.eh_frame`.

use std::fs::File;
use std::path::Path;

use addr2line::gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian,
    RegisterRule, UnwindContext, UnwindSection, X86_64,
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
    pub(super) rbp: u64,
    /// Whether it is a caller's, which goes on after `pc`.
    pub(super) is_in_call: bool,
}

impl Frame {
    /// The innermost frame of a thread.
    pub fn of(registers: &Registers) -> Self {
        let (rsp, rbp) = (registers.gpr[gpr::RSP], registers.gpr[gpr::RBP]);
        Self { pc: registers.rip, rsp, rbp, is_in_call: false }
    }

    /// The frame that a call returns to.
    pub(super) fn of_call(return_address: u64, rsp: u64, rbp: u64) -> Self {
        Self { pc: return_address.wrapping_sub(1), rsp, rbp, is_in_call: true }
    }

    /// The caller of a function that is at its first instruction, or else this frame.
    pub fn at_entry_to_caller(self, read: ReadWord) -> Self {
        read(self.rsp).map_or(self, |to| Self::of_call(to, self.rsp.wrapping_add(8), self.rbp))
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

    /// Whether they say anything of the code at an address in the file.
    pub(super) fn covers(&self, address: u64) -> bool {
        self.entry(address).is_some()
    }

    fn entry(&self, address: u64) -> Option<FrameDescriptionEntry<EndianSlice<'_, LittleEndian>>> {
        let (frames, bases) = (EhFrame::new(&self.frames, LittleEndian), &self.bases);
        let entry = match &self.header {
            Some(header) => {
                let header = EhFrameHdr::new(header, LittleEndian).parse(bases, 8).ok()?;
                header.table()?.fde_for_address(&frames, bases, address, EhFrame::cie_from_offset)
            }
            None => frames.fde_for_address(bases, address, EhFrame::cie_from_offset),
        };
        entry.ok()
    }

    /// The caller of `frame`, whose code is in this file, loaded with this bias.
    pub fn caller(&self, frame: Frame, bias: u64, read: ReadWord) -> Option<Frame> {
        let (frames, mut context) =
            (EhFrame::new(&self.frames, LittleEndian), UnwindContext::new());
        let (address, bases) = (frame.pc.wrapping_sub(bias), &self.bases);
        let entry = self.entry(address)?;
        let row = entry.unwind_info_for_address(&frames, bases, &mut context, address).ok()?;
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
        Some(Frame::of_call(saved(X86_64::RA)?, rsp, saved(X86_64::RBP).unwrap_or(frame.rbp)))
    }
}
