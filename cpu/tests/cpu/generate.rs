//! Makes random instructions of a given form, and random registers to run them with.

use crate::guest::DATA;
use fastrand::Rng;
use iced_x86::{
    Code, Decoder, DecoderOptions, EncodingKind, Instruction, MandatoryPrefix, OpCodeTableKind,
};
use relog_cpu::bits::{MXCSR_DEFAULT, flags};
use relog_cpu::{Registers, X87};

/// The bytes of an instruction of this form, if one turns up.
pub fn instruction(rng: &mut Rng, code: Code) -> Option<(Vec<u8>, Instruction)> {
    (0..3000).find_map(|_| {
        let mut bytes = attempt(rng, code)?;
        let instruction = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
        bytes.truncate(instruction.len());
        (instruction.code() == code).then_some((bytes, instruction))
    })
}

fn attempt(rng: &mut Rng, code: Code) -> Option<Vec<u8>> {
    let form = code.op_code();
    let mut bytes = Vec::new();
    for (prefix, wanted, odds) in [
        (0x64, false, 20),
        (0x65, false, 20),
        (0x67, form.address_size() == 32, 15),
        (0xf0, false, 20),
        (0x66, form.operand_size() == 16, u32::MAX),
    ] {
        bytes.extend((wanted || rng.u32(..odds) == 0).then_some(prefix));
    }
    if code.is_string_instruction() {
        bytes.extend([None, Some(0xf2), Some(0xf3)][rng.usize(..3)]);
    }
    let prefixes = [MandatoryPrefix::P66, MandatoryPrefix::PF3, MandatoryPrefix::PF2];
    let prefix = prefixes.iter().position(|&prefix| prefix == form.mandatory_prefix());
    let maps = [
        OpCodeTableKind::Normal,
        OpCodeTableKind::T0F,
        OpCodeTableKind::T0F38,
        OpCodeTableKind::T0F3A,
    ];
    let map = maps.iter().position(|&map| map == form.table())?;
    match form.encoding() {
        EncodingKind::Legacy => {
            bytes.extend(prefix.map(|prefix| [0x66, 0xf3, 0xf2][prefix]));
            bytes.extend((rng.u8(..3) != 0).then(|| 0x40 | rng.u8(..16)));
            bytes.extend([&[][..], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]][map]);
        }
        EncodingKind::VEX => {
            let second = if rng.bool() { 15 } else { rng.u8(..16) };
            bytes.extend([
                0xc4,
                rng.u8(..8) << 5 | map as u8,
                rng.u8(..) & 0x84 | second << 3 | prefix.map_or(0, |prefix| prefix as u8 + 1),
            ]);
        }
        _ => return None,
    }
    bytes.extend(&form.op_code().to_be_bytes()[4 - form.op_code_len() as usize..]);
    if rng.bool() {
        *bytes.last_mut()? |= rng.u8(..8);
    }
    let modrm = rng.u8(..);
    bytes.push(if form.is_group() {
        modrm & 0xc7 | (form.group_index() as u8) << 3
    } else {
        modrm
    });
    // Mostly small displacements, so that operands land in the data pages.
    let filler = [Some(0), Some(0), Some(0xff), None][rng.usize(..4)];
    bytes.push(rng.u8(..));
    bytes.extend((0..12).map(|_| filler.unwrap_or_else(|| rng.u8(..))));
    Some(bytes)
}

/// A value that is often an address near the edge of a data page.
pub fn value(rng: &mut Rng) -> u64 {
    match rng.u8(..16) {
        0..4 => DATA + rng.u64(..0x2000),
        4..7 => DATA + 64 * rng.u64(..0x80),
        7..10 => DATA + 0x1000 * rng.u64(..4) + rng.u64(..48) - 40,
        10..14 => rng.u64(..70),
        14 => rng.i64(-70..0) as u64,
        _ => rng.u64(..) | 1 << 62,
    }
}

pub fn registers(rng: &mut Rng) -> Registers {
    let mut registers = Registers {
        gpr: std::array::from_fn(|_| value(rng)),
        rflags: rng.u64(..) & flags::ARITHMETIC
            | flags::FIXED
            | flags::IF
            | if rng.u8(..4) == 0 { flags::DF } else { 0 },
        fs_base: rng.u64(..64),
        gs_base: DATA + rng.u64(..64),
        mxcsr: if rng.u8(..8) == 0 { rng.u32(..0x10000) } else { MXCSR_DEFAULT },
        x87: X87 { status: rng.u16(..) & 0x7f00, tags: rng.u8(..) | rng.u8(..), ..X87::default() },
        ..Registers::default()
    };
    if rng.u8(..8) == 0 {
        registers.x87.control = rng.u16(..) & 0x0f3f | 0x40;
    }
    rng.fill(registers.x87.stack.as_flattened_mut());
    for ymm in &mut registers.ymm {
        match rng.bool() {
            true => rng.fill(ymm),
            false => *ymm = bytemuck::cast::<[u64; 4], _>(std::array::from_fn(|_| rng.u64(..40))),
        }
    }
    registers
}
