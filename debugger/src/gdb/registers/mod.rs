//! The registers as gdb numbers them.

mod description;
mod values;

use std::num::NonZeroUsize;
use std::sync::LazyLock;

use gdbstub::arch::{self, Arch};
use relog_cpu::{RegisterSet, Registers, gpr};

pub(super) use description::description;
pub(super) use values::{Block, Snapshot, write};

/// Where a register's value lies.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Storage {
    General(usize),
    Rip,
    Flags,
    /// CS, SS, DS, ES, FS and GS.
    Selector(usize),
    St(usize),
    X87Control,
    X87Status,
    X87Tags,
    /// The last x87 instruction's addresses and opcode, which this CPU does not keep.
    Zero,
    /// Half of a vector register, from this byte.
    Vector(usize, usize),
    Mxcsr,
    /// The system call to restart. gdb clears it before it calls a function.
    Restart,
    FsBase,
    GsBase,
    Count,
    /// CR0, CR2, CR3, CR4, EFER and the kernel's GS base.
    Control(usize),
}

impl Storage {
    /// The register that this is, or is part of.
    fn set(self) -> RegisterSet {
        match self {
            Self::General(i) => RegisterSet::gpr(i),
            Self::Vector(i, _) => RegisterSet::ymm(i),
            Self::St(_) | Self::X87Control | Self::X87Status | Self::X87Tags => RegisterSet::X87,
            Self::Flags => RegisterSet::FLAGS,
            Self::Mxcsr => RegisterSet::MXCSR,
            _ => RegisterSet(0),
        }
    }
}

#[derive(Debug)]
struct Register {
    feature: &'static str,
    name: String,
    bytes: usize,
    kind: &'static str,
    storage: Storage,
}

/// The feature that only machines have. It comes last, so that both levels share their numbers.
const SYSTEM: &str = "relog.system";

static REGISTERS: LazyLock<Vec<Register>> = LazyLock::new(|| {
    let mut all = Vec::new();
    let mut add = |feature, name: &str, bytes, kind, storage| {
        all.push(Register { feature, name: name.into(), bytes, kind, storage });
    };
    let core = "org.gnu.gdb.i386.core";
    let order = [gpr::RAX, gpr::RBX, gpr::RCX, gpr::RDX, gpr::RSI, gpr::RDI, gpr::RBP, gpr::RSP];
    for i in order.into_iter().chain(8..16) {
        let kind = if [gpr::RBP, gpr::RSP].contains(&i) { "data_ptr" } else { "int64" };
        add(core, Registers::NAMES[i], 8, kind, Storage::General(i));
    }
    add(core, "rip", 8, "code_ptr", Storage::Rip);
    add(core, "eflags", 4, "i386_eflags", Storage::Flags);
    for (i, name) in ["cs", "ss", "ds", "es", "fs", "gs"].iter().enumerate() {
        add(core, name, 4, "int32", Storage::Selector(i));
    }
    (0..8).for_each(|i| add(core, &format!("st{i}"), 10, "i387_ext", Storage::St(i)));
    add(core, "fctrl", 4, "int", Storage::X87Control);
    add(core, "fstat", 4, "int", Storage::X87Status);
    add(core, "ftag", 4, "int", Storage::X87Tags);
    for name in ["fiseg", "fioff", "foseg", "fooff", "fop"] {
        add(core, name, 4, "int", Storage::Zero);
    }
    let (sse, avx) = ("org.gnu.gdb.i386.sse", "org.gnu.gdb.i386.avx");
    (0..16).for_each(|i| add(sse, &format!("xmm{i}"), 16, "vec128", Storage::Vector(i, 0)));
    add(sse, "mxcsr", 4, "i386_mxcsr", Storage::Mxcsr);
    add("org.gnu.gdb.i386.linux", "orig_rax", 8, "int", Storage::Restart);
    add("org.gnu.gdb.i386.segments", "fs_base", 8, "int", Storage::FsBase);
    add("org.gnu.gdb.i386.segments", "gs_base", 8, "int", Storage::GsBase);
    (0..16).for_each(|i| add(avx, &format!("ymm{i}h"), 16, "uint128", Storage::Vector(i, 16)));
    add("relog.replay", "position", 8, "uint64", Storage::Count);
    for (i, name) in ["cr0", "cr2", "cr3", "cr4", "efer", "k_gs_base"].iter().enumerate() {
        add(SYSTEM, name, 8, "uint64", Storage::Control(i));
    }
    all
});

fn registers(machine: bool) -> impl Iterator<Item = &'static Register> {
    REGISTERS.iter().filter(move |register| machine || register.feature != SYSTEM)
}

/// A register's number.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Id(usize);

impl arch::RegId for Id {
    fn from_raw_id(id: usize) -> Option<(Self, Option<NonZeroUsize>)> {
        Some((Self(id), NonZeroUsize::new(REGISTERS.get(id)?.bytes)))
    }
}

/// The architecture, for gdbstub.
pub(super) enum X86 {}

impl Arch for X86 {
    type Usize = u64;
    type Registers = Block;
    type BreakpointKind = usize;
    type RegId = Id;
}
