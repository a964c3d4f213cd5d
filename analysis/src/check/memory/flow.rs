//! How one instruction moves undefined bits.
//!
//! Programs copy undefined bytes all the time, in padding and beside bit fields. So moves, masks,
//! shifts and comparisons are followed bit by bit. Whatever has no rule here gives a defined result:
//! that can hide an error, and never invents one.

use iced_x86::{
    ConditionCode, FlowControl, Instruction, InstructionInfo, MemorySize, Mnemonic, OpAccess,
    OpKind, Register,
};
use relog_cpu::bits::flags;
use relog_cpu::gpr::{RAX, RDX, RSP};
use relog_cpu::{RegisterSet, Registers};

use super::heap::Heap;
use super::registers::{Bits, Slot, UndefinedRegisters, condition};
use super::shadow::UNDEFINED;
use crate::check::functions::span;
use crate::check::tool::Context;

#[derive(Clone, Copy)]
enum Place {
    Register(Register),
    Slot(Slot),
    Memory { address: u64, size: usize },
}

/// What an instruction will do, worked out before it runs.
#[derive(Default)]
pub struct Effect {
    /// In order. The memory that it writes is defined, unless it is here.
    writes: Vec<(Place, Bits)>,
    clears_vectors: bool,
    /// What undefined bits decide, if anything.
    pub misuse: Option<(&'static str, Bits)>,
}

impl Effect {
    /// Works out the effect of the next instruction. It moves nothing undefined unless it `is_followed`.
    pub fn prepare(&mut self, operands: &Operands, info: &InstructionInfo, is_followed: bool) {
        use Mnemonic::{Fxrstor, Fxrstor64, Xrstor, Xrstor64};
        let instruction = operands.instruction;
        self.writes.clear();
        self.misuse = None;
        self.clears_vectors =
            matches!(instruction.mnemonic(), Fxrstor | Fxrstor64 | Xrstor | Xrstor64);
        let is_written = |access| !matches!(access, OpAccess::Read | OpAccess::CondRead);
        for used in info.used_registers().iter().filter(|used| is_written(used.access())) {
            self.write(Place::Register(used.register()), Bits::default());
        }
        if instruction.rflags_modified() != 0 {
            self.write(Place::Slot(Slot::FLAGS), Bits::default());
        }
        if is_followed && !instruction.is_string_instruction() {
            self.find_misuse(operands, info);
            self.follow(operands);
        }
    }

    pub fn apply(&self, registers: &mut UndefinedRegisters, heap: &mut Heap) {
        if self.clears_vectors {
            registers.set.0 &= !RegisterSet::VECTORS.0;
        }
        for &(place, bits) in &self.writes {
            match place {
                Place::Register(register) => registers.write(register, bits),
                Place::Slot(slot) => registers.set_slot(slot, bits),
                Place::Memory { address, size } if bits.part(0, size).any() => {
                    let mut at = address;
                    for same in bits.bytes[..size].chunk_by(|a, b| a == b) {
                        heap.shadow.write(&span(at, same.len() as u64), same[0].into());
                        at = at.wrapping_add(same.len() as u64);
                    }
                    heap.set_origin(span(address, size as u64), bits.origin);
                }
                Place::Memory { .. } => {}
            }
        }
    }

    fn write(&mut self, place: Place, bits: Bits) {
        self.writes.push((place, bits));
    }

    /// What has been reported becomes defined, so that one error is not reported at each later use.
    fn find_misuse(&mut self, operands: &Operands, info: &InstructionInfo) {
        let (instruction, undefined) = (operands.instruction, operands.undefined);
        for register in info.used_memory().iter().flat_map(|it| [it.base(), it.index()]) {
            if register.is_gpr() && undefined.get(register).any() {
                self.misuse = Some(("an address", undefined.get(register)));
                self.write(Place::Register(register), Bits::default());
            }
        }
        match instruction.flow_control() {
            FlowControl::ConditionalBranch if operands.condition().any() => {
                self.misuse = Some(("a branch", operands.condition()));
                self.write(Place::Slot(Slot::FLAGS), Bits::default());
            }
            FlowControl::IndirectBranch | FlowControl::IndirectCall if operands.bits(0).any() => {
                self.misuse = Some(("the target of a jump", operands.bits(0)));
            }
            _ => {}
        }
    }

    fn follow(&mut self, operands: &Operands) {
        use Mnemonic::*;
        let instruction = operands.instruction;
        let (size, rsp) = (operands.memory_size(), operands.registers.gpr[RSP]);
        let last = instruction.op_count().saturating_sub(1);
        let result = match instruction.mnemonic() {
            Mov | Movzx | Movd | Movq | Movss | Movsd | Movaps | Movups | Movapd | Movupd
            | Movdqa | Movdqu | Movlps | Movlpd | Lddqu | Movnti | Movntdq | Movntps | Vmovd
            | Vmovq | Vmovss | Vmovsd | Vmovaps | Vmovups | Vmovapd | Vmovupd | Vmovdqa
            | Vmovdqu | Vmovntdq => {
                // A move between two registers may have no size of its own.
                operands.bits(last).part(0, if size == 0 { 32 } else { size })
            }
            Movsx | Movsxd => {
                let bits = operands.bits(1);
                bits.with(sign_extend(bits.low(), 8 * size as u32))
            }
            Cdqe => {
                let bits = operands.undefined.get(Register::EAX);
                return self
                    .write(Place::Slot(Slot::gpr(RAX)), bits.with(sign_extend(bits.low(), 32)));
            }
            Push => {
                let top = Place::Memory { address: rsp.wrapping_sub(8), size: 8 };
                return self.write(top, operands.bits(0));
            }
            Pop => operands.load(rsp, 8),
            Xchg => {
                self.writes.extend(operands.place(1).map(|place| (place, operands.bits(0))));
                operands.bits(1)
            }
            Lea => {
                let [base, index] = [instruction.memory_base(), instruction.memory_index()]
                    .map(|register| operands.undefined.get(register));
                base.or_else(index)
                    .with(base.low() | index.low() << instruction.memory_index_scale().ilog2())
            }
            Not => operands.bits(0),
            And | Test | Or | Xor | Cmp | Sub | Add | Inc | Dec | Neg | Shl | Shr | Sar | Rol
            | Ror | Bt => return self.compute(operands),
            Imul if last > 0 => {
                let factors = if last == 1 { [0, 1] } else { [1, 2] }.map(|it| operands.bits(it));
                factors[0].or_else(factors[1]).with(factors[0].low() | factors[1].low())
            }
            Mul | Imul | Div | Idiv if size >= 4 => {
                let bits =
                    operands.undefined.slot(Slot::gpr(RAX)).part(0, size).or_else(operands.bits(0));
                for register in [RAX, RDX] {
                    self.write(Place::Slot(Slot::gpr(register)), smeared(bits, size));
                }
                return;
            }
            Comiss | Comisd | Ucomiss | Ucomisd | Vcomiss | Vcomisd | Vucomiss | Vucomisd => {
                let bits = operands.bits(0).part(0, size).or_else(operands.bits(1).part(0, size));
                return self.set_conditions(bits, if bits.any() { condition::ALL } else { 0 });
            }
            Addss | Addsd | Subss | Subsd | Mulss | Mulsd | Divss | Divsd | Vaddss | Vaddsd
            | Vsubss | Vsubsd | Vmulss | Vmulsd | Vdivss | Vdivsd => {
                let [a, b] = [last - 1, last].map(|it| operands.bits(it).part(0, size));
                smeared(a.or_else(b), size)
            }
            Cvtsi2sd | Cvtss2sd | Vcvtsi2sd | Vcvtss2sd => {
                smeared(operands.bits(last).part(0, size), 8)
            }
            Cvtsi2ss | Cvtsd2ss | Cvttsd2si | Cvttss2si | Vcvtsi2ss | Vcvtsd2ss | Vcvttsd2si
            | Vcvttss2si => smeared(operands.bits(last).part(0, size), 4),
            _ if instruction.flow_control() != FlowControl::Next => return,
            _ if instruction.condition_code() == ConditionCode::None => return,
            // What is left is `setcc` and `cmovcc`.
            _ if last == 0 => operands.condition().with(operands.condition().any().into()),
            _ if operands.condition().any() => smeared(operands.condition(), size),
            _ => {
                operands.bits(holds(instruction.condition_code(), operands.registers.rflags).into())
            }
        };
        self.writes.extend(operands.place(0).map(|place| (place, result)));
    }

    /// Integer arithmetic on the first operand. Carries are left out.
    fn compute(&mut self, operands: &Operands) {
        use Mnemonic::*;
        let (instruction, mnemonic) = (operands.instruction, operands.instruction.mnemonic());
        let (first, second) = (operands.bits(0), operands.bits(1));
        let source = first.or_else(second);
        let is_with_itself = instruction.op0_register() != Register::None
            && instruction.op0_register() == instruction.op1_register();
        if !source.any() || is_with_itself && matches!(mnemonic, Xor | Sub | Cmp) {
            return;
        }
        let width = Width(8 * operands.size(0) as u32);
        let a = Number { value: operands.value(0) & width.mask(), undefined: first.low() };
        let b = Number { value: operands.value(1) & width.mask(), undefined: second.low() };
        let (either, count) = (a.undefined | b.undefined, b.value as u32 % width.0.max(32));
        let shifted = |shift: &dyn Fn(u64) -> u64| Number {
            value: shift(a.value) & width.mask(),
            undefined: shift(a.undefined) & width.mask(),
        };
        let rotated = |left: u32| shifted(&|it| it << left | it >> ((width.0 - left) % width.0));
        let result = match mnemonic {
            And | Test => {
                Number { value: a.value & b.value, undefined: either & a.most() & b.most() }
            }
            Or => Number { value: a.value | b.value, undefined: either & !a.least() & !b.least() },
            Xor => Number { value: a.value ^ b.value, undefined: either },
            Shl => shifted(&|it| it << count),
            Shr => shifted(&|it| it >> count),
            Sar => shifted(&|it| (sign_extend(it, width.0) as i64 >> count) as u64),
            Rol => rotated(count % width.0),
            Ror => rotated((width.0 - count % width.0) % width.0),
            _ => Number { value: 0, undefined: either },
        };
        let conditions = match mnemonic {
            And | Test | Or | Xor => width.comparison(result, Number { value: 0, undefined: 0 }),
            Shl | Shr | Sar if result.undefined != 0 && result.least() == 0 => condition::EQUAL,
            Cmp | Sub => width.comparison(a, b),
            Bt if b.value < width.0.into() => (a.undefined >> b.value & 1) * condition::BELOW,
            Add | Inc | Dec | Neg if either == width.mask() => condition::ALL,
            _ => 0,
        };
        self.set_conditions(source, conditions);
        if !matches!(mnemonic, Test | Cmp | Bt) {
            self.writes
                .extend(operands.place(0).map(|place| (place, source.with(result.undefined))));
        }
    }

    fn set_conditions(&mut self, source: Bits, conditions: u64) {
        self.write(Place::Slot(Slot::FLAGS), source.with(conditions));
    }
}

/// An integer, of which some bits could be anything.
#[derive(Clone, Copy)]
struct Number {
    value: u64,
    undefined: u64,
}

impl Number {
    fn least(self) -> u64 {
        self.value & !self.undefined
    }

    fn most(self) -> u64 {
        self.value | self.undefined
    }
}

/// The bits in an operand.
#[derive(Clone, Copy)]
struct Width(u32);

impl Width {
    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.0)
    }

    /// The conditions that the undefined bits could change, after `cmp a, b`.
    fn comparison(self, a: Number, b: Number) -> u64 {
        use condition::*;
        let sign = 1 << (self.0 - 1);
        let when = |varies: bool, conditions: u64| if varies { conditions } else { 0 };
        let order = |a: Number, b: Number, strict, loose| {
            when((a.least() < b.most()) != (a.most() < b.least()), strict)
                | when((a.least() <= b.most()) != (a.most() <= b.least()), loose)
        };
        let biased = |it: Number| Number { value: it.value ^ sign, ..it };
        let either = a.undefined | b.undefined;
        order(a, b, BELOW, BELOW_OR_EQUAL)
            | order(biased(a), biased(b), LESS, LESS_OR_EQUAL)
            | when(either != 0 && (a.value ^ b.value) & !either == 0, EQUAL)
            | when(either & sign != 0, SIGN)
    }
}

fn sign_extend(value: u64, bits: u32) -> u64 {
    ((value << (64 - bits)) as i64 >> (64 - bits)) as u64
}

/// `size` bytes that are all undefined if any of `bits` is.
fn smeared(bits: Bits, size: usize) -> Bits {
    bits.with(if bits.any() { u64::MAX } else { 0 }).part(0, size)
}

fn holds(code: ConditionCode, rflags: u64) -> bool {
    use ConditionCode::*;
    let [carry, parity, zero, sign, overflow] =
        [flags::CF, flags::PF, flags::ZF, flags::SF, flags::OF].map(|flag| rflags & flag != 0);
    let plain = match code {
        o | no => overflow,
        b | ae => carry,
        e | ne => zero,
        be | a => carry || zero,
        s | ns => sign,
        p | np => parity,
        l | ge => sign != overflow,
        _ => zero || sign != overflow,
    };
    plain != matches!(code, no | ae | ne | a | ns | np | ge | g)
}

/// The operands of the instruction that is about to run.
pub struct Operands<'a, 'b, 'c> {
    pub instruction: &'a Instruction,
    pub context: &'a Context<'b, 'c>,
    pub registers: &'a Registers,
    pub undefined: &'a UndefinedRegisters,
    pub heap: &'a Heap,
}

impl Operands<'_, '_, '_> {
    /// The size of the operand that can be in memory, whether or not it is.
    fn memory_size(&self) -> usize {
        match self.instruction.memory_size() {
            MemorySize::Unknown => 0,
            size => size.size().min(32),
        }
    }

    fn place(&self, index: u32) -> Option<Place> {
        let instruction = self.instruction;
        match (index < instruction.op_count()).then(|| instruction.op_kind(index))? {
            OpKind::Register => Some(Place::Register(instruction.op_register(index))),
            OpKind::Memory => {
                let address =
                    instruction.virtual_address(index, 0, |it, _, _| self.register(it))?;
                Some(Place::Memory { address, size: self.memory_size() })
            }
            _ => None,
        }
    }

    fn size(&self, index: u32) -> usize {
        match self.place(index) {
            Some(Place::Register(register)) => register.size(),
            _ => self.memory_size(),
        }
    }

    fn register(&self, register: Register) -> Option<u64> {
        use Register::{AH, BH, CH, DH, FS, GS};
        let whole = || self.registers.gpr[register.full_register().number()];
        match register {
            FS => Some(self.registers.fs_base),
            GS => Some(self.registers.gs_base),
            AH | CH | DH | BH => Some(whole() >> 8),
            _ if register.is_gpr() => Some(whole()),
            _ => register.is_segment_register().then_some(0),
        }
    }

    /// An integer operand, with anything above its size.
    fn value(&self, index: u32) -> u64 {
        match self.place(index) {
            Some(Place::Register(register)) => self.register(register).unwrap_or(0),
            Some(Place::Memory { address, size }) => {
                let mut bytes = [0; 8];
                self.context.read(address, &mut bytes[..size.min(8)]);
                u64::from_le_bytes(bytes)
            }
            _ => self.instruction.try_immediate(index).unwrap_or(0),
        }
    }

    fn bits(&self, index: u32) -> Bits {
        match self.place(index) {
            Some(Place::Register(register)) => self.undefined.get(register),
            Some(Place::Memory { address, size }) => self.load(address, size),
            _ => Bits::default(),
        }
    }

    fn load(&self, address: u64, size: usize) -> Bits {
        let range = span(address, size as u64);
        let Some(first) = self.heap.shadow.find(&range, UNDEFINED) else { return Bits::default() };
        let mut bits = Bits { origin: self.heap.origin(first), ..Bits::default() };
        for at in first..range.end {
            bits.bytes[(at - address) as usize] = (self.heap.shadow.at(at) & UNDEFINED) as u8;
        }
        bits
    }

    /// Not zero if the condition that the instruction tests is undefined.
    fn condition(&self) -> Bits {
        let flags = self.undefined.slot(Slot::FLAGS);
        flags.with(flags.low() & condition::of(self.instruction.condition_code()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comparison_is_undefined_just_if_its_undefined_bits_can_change_it() {
        use condition::*;
        type Test = fn(u8, u8) -> bool;
        let tests: [(u64, Test); 5] = [
            (BELOW, |a, b| a < b),
            (BELOW_OR_EQUAL, |a, b| a <= b),
            (EQUAL, |a, b| a == b),
            (LESS, |a, b| (a as i8) < b as i8),
            (LESS_OR_EQUAL, |a, b| a as i8 <= b as i8),
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (a, b, undefined) = (random.u8(..), random.u8(..), random.u8(..) & random.u8(..));
            let number = |value: u8, undefined: u8| Number {
                value: value.into(),
                undefined: undefined.into(),
            };
            let found = Width(8).comparison(number(a, undefined), number(b, 0));
            for (condition, test) in tests {
                let varies = (0..=255).any(|bits| test(a ^ bits & undefined, b) != test(a, b));
                assert_eq!(found & condition != 0, varies, "{a} {undefined} {b} {condition}");
            }
        }
    }
}
