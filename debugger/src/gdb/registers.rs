//! The registers as gdb numbers, describes and transfers them.

use std::fmt::Write;
use std::num::NonZeroUsize;

use gdbstub::arch::{self, Arch};
use relog_cpu::{RegisterSet, Registers, System, X87, gpr};

/// Where a register's value lies.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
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
    Position,
    /// CR0, CR2, CR3, CR4, EFER and the kernel's GS base.
    Control(usize),
}

impl Place {
    /// The register that this is, or is part of.
    fn set(self) -> RegisterSet {
        match self {
            Self::General(i) => RegisterSet(1 << i),
            Self::Vector(i, _) => RegisterSet(1 << (16 + i)),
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
    place: Place,
}

/// The feature that only machines have. It comes last, so that both levels share their numbers.
const SYSTEM: &str = "relog.system";

static REGISTERS: std::sync::LazyLock<Vec<Register>> = std::sync::LazyLock::new(|| {
    let mut all = Vec::new();
    let mut add = |feature, name: &str, bytes, kind, place| {
        all.push(Register { feature, name: name.into(), bytes, kind, place });
    };
    let core = "org.gnu.gdb.i386.core";
    let order = [gpr::RAX, gpr::RBX, gpr::RCX, gpr::RDX, gpr::RSI, gpr::RDI, gpr::RBP, gpr::RSP];
    for (name, i) in ["rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "rsp"].iter().zip(order) {
        let kind = if [gpr::RBP, gpr::RSP].contains(&i) { "data_ptr" } else { "int64" };
        add(core, name, 8, kind, Place::General(i));
    }
    (8..16).for_each(|i| add(core, &format!("r{i}"), 8, "int64", Place::General(i)));
    add(core, "rip", 8, "code_ptr", Place::Rip);
    add(core, "eflags", 4, "i386_eflags", Place::Flags);
    for (i, name) in ["cs", "ss", "ds", "es", "fs", "gs"].iter().enumerate() {
        add(core, name, 4, "int32", Place::Selector(i));
    }
    (0..8).for_each(|i| add(core, &format!("st{i}"), 10, "i387_ext", Place::St(i)));
    add(core, "fctrl", 4, "int", Place::X87Control);
    add(core, "fstat", 4, "int", Place::X87Status);
    add(core, "ftag", 4, "int", Place::X87Tags);
    for name in ["fiseg", "fioff", "foseg", "fooff", "fop"] {
        add(core, name, 4, "int", Place::Zero);
    }
    let (sse, avx) = ("org.gnu.gdb.i386.sse", "org.gnu.gdb.i386.avx");
    (0..16).for_each(|i| add(sse, &format!("xmm{i}"), 16, "vec128", Place::Vector(i, 0)));
    add(sse, "mxcsr", 4, "i386_mxcsr", Place::Mxcsr);
    add("org.gnu.gdb.i386.linux", "orig_rax", 8, "int", Place::Restart);
    add("org.gnu.gdb.i386.segments", "fs_base", 8, "int", Place::FsBase);
    add("org.gnu.gdb.i386.segments", "gs_base", 8, "int", Place::GsBase);
    (0..16).for_each(|i| add(avx, &format!("ymm{i}h"), 16, "uint128", Place::Vector(i, 16)));
    add("relog.replay", "position", 8, "uint64", Place::Position);
    for (i, name) in ["cr0", "cr2", "cr3", "cr4", "efer", "k_gs_base"].iter().enumerate() {
        add(SYSTEM, name, 8, "uint64", Place::Control(i));
    }
    all
});

fn registers(machine: bool) -> impl Iterator<Item = &'static Register> {
    REGISTERS.iter().filter(move |register| machine || register.feature != SYSTEM)
}

/// The target description, in gdb's XML.
pub(super) fn description(machine: bool) -> String {
    let mut xml = String::from(concat!(
        r#"<?xml version="1.0"?><!DOCTYPE target SYSTEM "gdb-target.dtd"><target version="1.0">"#,
        "<architecture>i386:x86-64</architecture>",
    ));
    xml += if machine { "<osabi>none</osabi>" } else { "<osabi>GNU/Linux</osabi>" };
    let all: Vec<_> = registers(machine).collect();
    for feature in all.chunk_by(|a, b| a.feature == b.feature) {
        let name = feature[0].feature;
        let _ = write!(xml, r#"<feature name="{name}">{}"#, types(name));
        for Register { name, bytes, kind, .. } in feature {
            let _ = write!(xml, r#"<reg name="{name}" bitsize="{}" type="{kind}"/>"#, bytes * 8);
        }
        xml += "</feature>";
    }
    xml + "</target>"
}

/// The types that a feature's registers use, under the names that gdb's users know.
fn types(feature: &str) -> String {
    let flags = |id: &str, names: &str| {
        let named = names.split(' ').enumerate().filter(|(_, name)| *name != "-");
        let field = |(bit, name)| format!(r#"<field name="{name}" start="{bit}" end="{bit}"/>"#);
        format!(r#"<flags id="{id}" size="4">{}</flags>"#, named.map(field).collect::<String>())
    };
    if feature.ends_with("core") {
        flags("i386_eflags", "CF - PF - AF - ZF SF TF IF DF OF - - NT - RF VM AC VIF VIP ID")
    } else if feature.ends_with("sse") {
        let (mut vectors, mut fields) = (String::new(), String::new());
        for (name, element, count) in [
            ("v4_float", "ieee_single", 4),
            ("v2_double", "ieee_double", 2),
            ("v16_int8", "int8", 16),
            ("v8_int16", "int16", 8),
            ("v4_int32", "int32", 4),
            ("v2_int64", "int64", 2),
        ] {
            let _ = write!(vectors, r#"<vector id="{name}" type="{element}" count="{count}"/>"#);
            let _ = write!(fields, r#"<field name="{name}" type="{name}"/>"#);
        }
        let mxcsr = flags("i386_mxcsr", "IE DE ZE OE UE PE DAZ IM DM ZM OM UM PM - - FZ");
        let whole = r#"<field name="uint128" type="uint128"/>"#;
        format!(r#"{vectors}<union id="vec128">{fields}{whole}</union>{mxcsr}"#)
    } else {
        String::new()
    }
}

/// The x87 tag word, with two bits for each register where `fxsave` has one.
fn full_tags(x87: &X87) -> u16 {
    const VALID: u16 = 0;
    const ZERO: u16 = 1;
    const SPECIAL: u16 = 2;
    const EMPTY: u16 = 3;
    let top = usize::from(x87.status >> 11 & 7);
    let tag = |physical: usize| {
        let [significand @ .., low, high] = x87.stack[(physical + 8 - top) % 8];
        let (significand, exponent) =
            (u64::from_le_bytes(significand), u16::from_le_bytes([low, high]) & 0x7fff);
        match exponent {
            _ if x87.tags >> physical & 1 == 0 => EMPTY,
            0 if significand == 0 => ZERO,
            1..0x7fff if significand >> 63 == 1 => VALID,
            _ => SPECIAL,
        }
    };
    (0..8).fold(0, |tags, physical| tags | tag(physical) << (2 * physical))
}

/// What gdb sees of one thread.
pub(super) struct Snapshot<'a> {
    /// `None` if the recording does not hold them.
    pub registers: Option<&'a Registers>,
    /// Those that were redacted.
    pub hidden: RegisterSet,
    pub system: &'a System,
    pub position: u64,
}

impl Snapshot<'_> {
    /// The register's value, or `None` if it is unavailable.
    pub fn read(&self, id: Id) -> Option<Vec<u8>> {
        let (register, s) = (&REGISTERS[id.0], self.system);
        let value = match (register.place, self.registers) {
            (Place::Position, _) => self.position,
            (_, None) => return None,
            (place, _) if place.set().0 & self.hidden.0 != 0 => return None,
            (Place::St(i), Some(r)) => return Some(r.x87.stack[i].to_vec()),
            (Place::Vector(i, from), Some(r)) => return Some(r.ymm[i][from..][..16].to_vec()),
            (Place::General(i), Some(r)) => r.gpr[i],
            (Place::Rip, Some(r)) => r.rip,
            (Place::Flags, Some(r)) => r.rflags,
            (Place::X87Control, Some(r)) => r.x87.control.into(),
            (Place::X87Status, Some(r)) => r.x87.status.into(),
            (Place::X87Tags, Some(r)) => full_tags(&r.x87).into(),
            (Place::Mxcsr, Some(r)) => r.mxcsr.into(),
            (Place::FsBase, Some(r)) => r.fs_base,
            (Place::GsBase, Some(r)) => r.gs_base,
            (Place::Selector(i), _) => [s.cs, s.ss, s.ds, s.es, s.fs, s.gs][i].into(),
            (Place::Control(i), _) => [s.cr0, s.cr2, s.cr3, s.cr4, s.efer, s.kernel_gs_base][i],
            (Place::Zero, _) => 0,
            (Place::Restart, _) => u64::MAX,
        };
        Some(value.to_le_bytes()[..register.bytes].to_vec())
    }

    /// Every register.
    pub fn read_all(&self, machine: bool) -> Block {
        let bytes = |(i, register): (usize, &Register)| {
            let value = self.read(Id(i));
            (0..register.bytes).map(move |byte| value.as_ref().map(|value| value[byte]))
        };
        Block(registers(machine).enumerate().flat_map(bytes).collect())
    }
}

/// Sets a register. Those that a thread does not own keep their values.
pub(super) fn write(r: &mut Registers, id: Id, bytes: &[u8]) -> Option<()> {
    let register = Some(&REGISTERS[id.0]).filter(|register| register.bytes == bytes.len())?;
    let value = bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
    match register.place {
        Place::St(i) => r.x87.stack[i].copy_from_slice(bytes),
        Place::Vector(i, from) => r.ymm[i][from..][..16].copy_from_slice(bytes),
        Place::General(i) => r.gpr[i] = value,
        Place::Rip => r.rip = value,
        Place::Flags => {
            let changeable = relog_cpu::bits::flags::ARITHMETIC | relog_cpu::bits::flags::DF;
            r.rflags = r.rflags & !changeable | value & changeable;
        }
        Place::X87Control => r.x87.control = value as u16,
        Place::X87Status => r.x87.status = value as u16,
        Place::X87Tags => {
            r.x87.tags = (0..8).fold(0, |tags, i| tags | u8::from(value >> (2 * i) & 3 != 3) << i);
        }
        Place::Mxcsr => r.mxcsr = value as u32 & relog_cpu::bits::MXCSR_MASK,
        Place::FsBase => r.fs_base = value,
        Place::GsBase => r.gs_base = value,
        Place::Selector(_) | Place::Zero | Place::Restart | Place::Position | Place::Control(_) => {
        }
    }
    Some(())
}

/// The bytes of all registers, in order. `None` is unavailable.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Block(Vec<Option<u8>>);

impl Block {
    /// The registers that the block holds in full.
    pub fn values(&self) -> impl Iterator<Item = (Id, Vec<u8>)> {
        let mut rest = &self.0[..];
        REGISTERS.iter().enumerate().filter_map(move |(i, register)| {
            let bytes = rest.split_off(..register.bytes.min(rest.len()))?;
            let value: Vec<u8> = bytes.iter().copied().collect::<Option<_>>()?;
            (value.len() == register.bytes).then_some((Id(i), value))
        })
    }
}

impl arch::Registers for Block {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        let rip = self.values().find(|(id, _)| REGISTERS[id.0].place == Place::Rip);
        rip.and_then(|(_, bytes)| bytes.try_into().ok()).map_or(0, u64::from_le_bytes)
    }

    fn gdb_serialize(&self, write_byte: impl FnMut(Option<u8>)) {
        self.0.iter().copied().for_each(write_byte);
    }

    fn gdb_deserialize(&mut self, bytes: &[u8]) -> Result<(), ()> {
        self.0 = bytes.iter().copied().map(Some).collect();
        Ok(())
    }
}

/// A register's number.
#[derive(Clone, Copy, Debug)]
pub(super) struct Id(usize);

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_read_can_be_written_back() {
        let mut original = Registers { rip: 1, fs_base: 2, gs_base: 3, ..Registers::default() };
        let mut random = fastrand::Rng::with_seed(1);
        original.gpr.fill_with(|| random.u64(..));
        random.fill(original.ymm.as_flattened_mut());
        random.fill(original.x87.stack.as_flattened_mut());
        (original.x87.tags, original.x87.status) = (0b1010_0001, 5 << 11);
        let system = System::user(Default::default());
        let block = Snapshot {
            registers: Some(&original),
            hidden: RegisterSet(0),
            system: &system,
            position: 9,
        };
        let mut copy = Registers::default();
        for (id, value) in block.read_all(true).values() {
            write(&mut copy, id, &value).unwrap();
        }
        assert_eq!(copy, original);
    }

    #[test]
    fn tags_follow_physical_registers() {
        let one = [0, 0, 0, 0, 0, 0, 0, 0x80, 0xff, 0x3f];
        let mut x87 = X87 { status: 6 << 11, tags: 0b1100_0000, ..X87::default() };
        x87.stack[1] = one;
        assert_eq!(full_tags(&x87), 0b00_01_11_11_11_11_11_11);
    }
}
