//! Exact rules for the vector instructions that move, combine and search bytes.

use iced_x86::{Mnemonic, OpKind, Register};
use relog_cpu::{VirtAddr, gpr};

use super::operands::Step;
use crate::CellSpan;
use crate::effect::Link;

/// Adds the instruction's effect, or returns `None` and adds nothing.
pub(super) fn rule(step: &mut Step) -> Option<()> {
    use Mnemonic::*;
    let instruction = step.instruction;
    let last = instruction.op_count().saturating_sub(1);
    let lane = usize::from(instruction.immediate8());
    match instruction.mnemonic() {
        Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu | Lddqu | Movntps | Movntpd
        | Movntdq | Movntdqa | Movntq | Vmovaps | Vmovapd | Vmovups | Vmovupd | Vmovdqa
        | Vmovdqu | Vlddqu | Vmovntps | Vmovntpd | Vmovntdq | Vmovntdqa => extract(step, 0, 32),
        Movd | Vmovd => extract(step, 0, 4),
        Movq | Vmovq => extract(step, 0, 8),
        Movss | Vmovss if step.is_memory(0) || step.is_memory(1) => extract(step, 0, 4),
        Movsd | Vmovsd if step.is_memory(0) || step.is_memory(1) => extract(step, 0, 8),
        Movlps | Movlpd | Vmovlps | Vmovlpd if step.is_memory(0) => extract(step, 0, 8),
        Movhps | Movhpd | Vmovhps | Vmovhpd if step.is_memory(0) => extract(step, 8, 8),
        Pextrb | Vpextrb => extract(step, lane % 16, 1),
        Pextrd | Vpextrd => extract(step, lane % 4 * 4, 4),
        Pextrq | Vpextrq => extract(step, lane % 2 * 8, 8),
        Vextracti128 | Vextractf128 => extract(step, lane % 2 * 16, 16),
        Movss | Vmovss => insert(step, last, 0, 4)?,
        Movsd | Vmovsd | Movlps | Movlpd | Vmovlps | Vmovlpd => insert(step, last, 0, 8)?,
        Movhps | Movhpd | Vmovhps | Vmovhpd | Movlhps | Vmovlhps | Punpcklqdq => {
            insert(step, last, 8, 8)?;
        }
        Vpunpcklqdq if instruction.op0_register().is_xmm() => insert(step, last, 8, 8)?,
        Pinsrb | Vpinsrb => insert(step, last - 1, lane % 16, 1)?,
        Pinsrd | Vpinsrd => insert(step, last - 1, lane % 4 * 4, 4)?,
        Pinsrq | Vpinsrq => insert(step, last - 1, lane % 2 * 8, 8)?,
        Vinserti128 | Vinsertf128 => insert(step, last - 1, lane % 2 * 16, 16)?,
        Vzeroupper => {
            for index in 0..16 {
                step.effect.write(CellSpan::ymm(index).rest(16));
            }
        }
        Pxor | Vpxor | Xorps | Vxorps | Xorpd | Vxorpd | Pcmpeqb | Vpcmpeqb | Pcmpeqw
        | Vpcmpeqw | Pcmpeqd | Vpcmpeqd | Pcmpeqq | Vpcmpeqq
            if step.same(last - 1, last) =>
        {
            step.write(0);
        }
        Pcmpeqb | Vpcmpeqb => {
            let links = match [last - 1, last].map(|operand| is_uniform(step, operand)) {
                [true, false] => [Link::Lanes, Link::Search],
                [false, true] => [Link::Search, Link::Lanes],
                _ => [Link::Lanes; 2],
            };
            bytewise(step, links);
        }
        Pxor | Vpxor | Xorps | Vxorps | Xorpd | Vxorpd | Por | Vpor | Orps | Vorps | Pand
        | Vpand | Andps | Vandps | Pandn | Vpandn | Pminub | Vpminub | Pmaxub | Vpmaxub | Paddb
        | Vpaddb | Pcmpgtb | Vpcmpgtb => bytewise(step, [Link::Lanes; 2]),
        Maskmovq | Maskmovdqu | Vmaskmovdqu => {
            let size = instruction.memory_size().size();
            let to = step.memory(step.address(0, 0), size);
            step.read(1, Link::Copy);
            step.read(2, Link::Lanes);
            step.effect.copy(to, to);
        }
        Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq => {
            if step.is_memory(0) {
                step.read(0, Link::Copy);
            }
            step.read(1, Link::Mix);
            step.read(2, Link::Copy);
            step.write(0);
        }
        Xlatb => {
            let at = step.address(0, 0);
            let entry = step.memory(at, 1);
            step.look_up(&[Register::RBX, Register::AL], at, 1);
            step.effect.copy(CellSpan::gpr(gpr::RAX).part(0, 1), entry);
        }
        _ if instruction.is_vsib() => gather(step)?,
        _ => return None,
    }
    Some(())
}

/// Whether all that the instruction writes are bytes of its operands, in some order.
pub(super) fn only_moves(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    #[rustfmt::skip]
    let moves = matches!(mnemonic,
        Pop | Enter | Cmpxchg | Cmpxchg8b | Cmpxchg16b | Cbw | Cwde
        | Fld | Fst | Fstp | Fxch | Fnsave | Frstor | Movq2dq | Movdq2q
        | Pshufb | Vpshufb | Pshufd | Vpshufd | Pshufw | Pshuflw | Vpshuflw | Pshufhw | Vpshufhw
        | Shufps | Vshufps | Shufpd | Vshufpd | Palignr | Vpalignr
        | Pslldq | Vpslldq | Psrldq | Vpsrldq | Movhlps | Vmovhlps
        | Movddup | Vmovddup | Movsldup | Vmovsldup | Movshdup | Vmovshdup
        | Punpcklbw | Vpunpcklbw | Punpcklwd | Vpunpcklwd | Punpckldq | Vpunpckldq | Vpunpcklqdq
        | Punpckhbw | Vpunpckhbw | Punpckhwd | Vpunpckhwd | Punpckhdq | Vpunpckhdq
        | Punpckhqdq | Vpunpckhqdq | Unpcklps | Vunpcklps | Unpcklpd | Vunpcklpd
        | Unpckhps | Vunpckhps | Unpckhpd | Vunpckhpd | Packuswb | Vpackuswb | Packusdw | Vpackusdw
        | Pinsrw | Vpinsrw | Pextrw | Vpextrw | Insertps | Vinsertps | Extractps | Vextractps
        | Pblendw | Vpblendw | Vpblendd | Pblendvb | Vpblendvb | Blendps | Vblendps | Blendpd | Vblendpd
        | Vpermd | Vpermq | Vpermps | Vpermpd | Vpermilps | Vpermilpd | Vperm2i128 | Vperm2f128
        | Vpbroadcastb | Vpbroadcastw | Vpbroadcastd | Vpbroadcastq
        | Vbroadcastss | Vbroadcastsd | Vbroadcasti128 | Vbroadcastf128
        | Pmovzxbw | Vpmovzxbw | Pmovzxbd | Vpmovzxbd | Pmovzxbq | Vpmovzxbq
        | Pmovzxwd | Vpmovzxwd | Pmovzxwq | Vpmovzxwq | Pmovzxdq | Vpmovzxdq);
    moves
}

/// The first operand becomes `length` bytes of the second, padded with zeros.
fn extract(step: &mut Step, offset: usize, length: usize) {
    step.read_part(1, offset, length, Link::Copy);
    step.write_low(0, length);
}

/// The first operand becomes the one before `from`, with the low bytes of `from` put in at `offset`.
fn insert(step: &mut Step, from: u32, offset: usize, length: usize) -> Option<()> {
    let to = step.operand(0)?;
    step.read(from - 1, Link::Copy);
    step.write(0);
    step.read_part(from, 0, length, Link::Copy);
    step.effect.write(to.part(offset, length));
    Some(())
}

/// Each byte of the first operand comes from the same bytes of the last two.
fn bytewise(step: &mut Step, links: [Link; 2]) {
    let last = step.instruction.op_count() - 1;
    step.read(last - 1, links[0]);
    step.read(last, links[1]);
    step.write(0);
}

/// Whether an operand is a vector register full of one byte, as the needle of `memchr` is.
fn is_uniform(step: &Step, operand: u32) -> bool {
    let register = step.instruction.op_register(operand);
    step.instruction.op_kind(operand) == OpKind::Register && register.is_vector_register() && {
        let bytes = &step.before.ymm[register.number() % 16][..register.size()];
        bytes.iter().all(|byte| *byte == bytes[0])
    }
}

/// A gather, or as much of one as ran. Each element may be loaded, or left as it was.
fn gather(step: &mut Step) -> Option<()> {
    let instruction = step.instruction;
    let (to, mask) = (step.operand(0)?, step.operand(2)?);
    let size = instruction.memory_size().size();
    let index_size = if instruction.is_vsib64() { 8 } else { 4 };
    let elements = (instruction.memory_index().size() / index_size).min(to.length() / size);
    let enabled = &step.before.ymm[instruction.op2_register().number() % 16];
    step.write(0);
    for element in 0..elements {
        let part = to.part(element * size, size);
        if enabled[(element + 1) * size - 1] & 0x80 != 0 {
            let at: VirtAddr = step.address(1, element);
            let loaded = step.memory(at, size);
            step.effect.read(loaded, Link::Copy);
            step.read_address(at, size);
        } else {
            step.effect.read(part, Link::Copy);
        }
        step.effect.read(mask, Link::Mix).write(part);
    }
    step.write(2);
    Some(())
}
