//! Reads and writes registers in the form that gdb transfers.

use gdbstub::arch;
use relog_cpu::{RegisterSet, Registers, System, X87};

use super::{Id, REGISTERS, Register, Storage, registers};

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
pub(crate) struct Snapshot<'a> {
    /// `None` if the recording does not hold them.
    pub registers: Option<&'a Registers>,
    /// Those that were redacted.
    pub hidden: RegisterSet,
    pub system: &'a System,
    pub count: u64,
}

impl Snapshot<'_> {
    /// The register's value, or `None` if it is unavailable.
    pub fn read(&self, id: Id) -> Option<Vec<u8>> {
        let (register, s) = (&REGISTERS[id.0], self.system);
        let value = match (register.storage, self.registers) {
            (Storage::Count, _) => self.count,
            (_, None) => return None,
            (storage, _) if storage.set().intersects(self.hidden) => return None,
            (Storage::St(i), Some(r)) => return Some(r.x87.stack[i].to_vec()),
            (Storage::Vector(i, from), Some(r)) => return Some(r.ymm[i][from..][..16].to_vec()),
            (Storage::General(i), Some(r)) => r.gpr[i],
            (Storage::Rip, Some(r)) => r.rip,
            (Storage::Flags, Some(r)) => r.rflags,
            (Storage::X87Control, Some(r)) => r.x87.control.into(),
            (Storage::X87Status, Some(r)) => r.x87.status.into(),
            (Storage::X87Tags, Some(r)) => full_tags(&r.x87).into(),
            (Storage::Mxcsr, Some(r)) => r.mxcsr.into(),
            (Storage::FsBase, Some(r)) => r.fs_base,
            (Storage::GsBase, Some(r)) => r.gs_base,
            (Storage::Selector(i), _) => [s.cs, s.ss, s.ds, s.es, s.fs, s.gs][i].into(),
            (Storage::Control(i), _) => [s.cr0, s.cr2, s.cr3, s.cr4, s.efer, s.kernel_gs_base][i],
            (Storage::Zero, _) => 0,
            (Storage::Restart, _) => u64::MAX,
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
pub(crate) fn write(r: &mut Registers, id: Id, bytes: &[u8]) -> Option<()> {
    let register = Some(&REGISTERS[id.0]).filter(|register| register.bytes == bytes.len())?;
    let value = bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
    match register.storage {
        Storage::St(i) => r.x87.stack[i].copy_from_slice(bytes),
        Storage::Vector(i, from) => r.ymm[i][from..][..16].copy_from_slice(bytes),
        Storage::General(i) => r.gpr[i] = value,
        Storage::Rip => r.rip = value,
        Storage::Flags => {
            let changeable = relog_cpu::bits::flags::ARITHMETIC | relog_cpu::bits::flags::DF;
            r.rflags = r.rflags & !changeable | value & changeable;
        }
        Storage::X87Control => r.x87.control = value as u16,
        Storage::X87Status => r.x87.status = value as u16,
        Storage::X87Tags => {
            r.x87.tags = (0..8).fold(0, |tags, i| tags | u8::from(value >> (2 * i) & 3 != 3) << i);
        }
        Storage::Mxcsr => r.mxcsr = value as u32 & relog_cpu::bits::MXCSR_MASK,
        Storage::FsBase => r.fs_base = value,
        Storage::GsBase => r.gs_base = value,
        Storage::Selector(_)
        | Storage::Zero
        | Storage::Restart
        | Storage::Count
        | Storage::Control(_) => {}
    }
    Some(())
}

/// The bytes of all registers, in order. `None` is unavailable.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Block(Vec<Option<u8>>);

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
        let rip = self.values().find(|(id, _)| REGISTERS[id.0].storage == Storage::Rip);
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
            count: 9,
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
