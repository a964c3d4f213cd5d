//! Instructions that run as themselves, on the host registers that hold their operands.

use super::asm::{ADDEND, ADDRESS, Mem, Reg, SCRATCH};
use super::block::Block;
use super::decode::Decoded;
use crate::gpr::RCX;
use crate::jit::registers::{HOMES, Home, host_register};
use crate::table::has_memory_operand;
use iced_x86::OpCodeOperandKind::r64_or_mem;
use iced_x86::{Code, Instruction, Mnemonic as M, OpAccess, OpKind, Register};

impl Block<'_> {
    /// Writes the instruction, unless it cannot be encoded.
    pub(super) fn native(&mut self, decoded: &Decoded) -> bool {
        let mut instruction = decoded.instruction;
        if self.plain_move(&instruction) {
            return true;
        }
        if !must_borrow(&instruction) {
            return self.in_own_registers(decoded);
        }
        let slot = name_slot(&mut instruction, |guest| !self.is_worth_a_copy(guest));
        let original = instruction;
        let operands = (0..original.op_count())
            .filter(|&i| original.op_kind(i) == OpKind::Register)
            .map(|i| (i, original.op_register(i)))
            .filter(|(_, register)| register.is_gpr());
        // `ah` to `bh` exist only without a REX prefix, so then no register above 7 can be named.
        let legacy = operands.clone().any(|(_, register)| is_high_byte(register));
        let mut memory =
            slot.or_else(|| has_memory_operand(&instruction).then(|| self.memory_operand(decoded)));
        let is_spilled = |register: Register| matches!(home_of(register), Home::Slot(_));
        let needs_scratch = || {
            needs_real_rcx(&instruction)
                || operands.clone().filter(|it| is_spilled(it.1)).count() > 1
        };
        if legacy || memory.is_some_and(|mem| mem.base == Some(SCRATCH)) && needs_scratch() {
            memory = memory.map(|mem| self.fold(mem));
        }

        let mut borrowed = [None; 16];
        if needs_real_rcx(&instruction) || legacy && decoded.used.0 & 1 << RCX != 0 {
            borrowed[RCX] = Some(SCRATCH);
        }
        for (operand, register) in operands.clone() {
            let guest = register.full_register().number();
            let host = match (borrowed[guest], HOMES[guest]) {
                (Some(host), _) => host,
                (None, Home::Register(host)) if !legacy || host.0 < 8 => host,
                _ => *borrowed[guest].insert(self.spare(guest, &borrowed.clone(), &mut memory)),
            };
            instruction.set_op_register(operand, renamed(register, host));
        }
        if let Some(mem) = memory {
            set_memory(&mut instruction, mem);
        }
        // There is one processor, and the host might punish a lock that spans cache lines.
        instruction.set_has_lock_prefix(false);

        let guests =
            (0..16).fold(0, |all, guest| all | u16::from(borrowed[guest].is_some()) << guest);
        let borrowed = members(guests).filter_map(|guest| Some((guest, borrowed[guest]?)));
        for (guest, host) in borrowed.clone() {
            let mut uses =
                operands.clone().filter(|(_, register)| register.full_register().number() == guest);
            let replaced = |(operand, register): (u32, Register)| {
                decoded.operands[operand as usize] == OpAccess::Write && register.size() >= 4
            };
            if guest == RCX || !uses.all(replaced) {
                let value = self.read(guest, host);
                self.out.hot.mov(host, value);
            }
        }
        let mut copies = self.out.hot.copies;
        if !self.encode(&instruction) {
            return false;
        }
        let written = borrowed.filter(|(guest, _)| decoded.written & 1 << guest != 0);
        copies.forget_guests(decoded.written);
        written.clone().for_each(|(_, host)| copies.forget_host(host));
        self.out.hot.copies = copies;
        for (guest, host) in written {
            self.set(guest, host);
        }
        true
    }

    /// The same for the usual instruction, whose registers all have a host register that it can name.
    fn in_own_registers(&mut self, decoded: &Decoded) -> bool {
        let mut instruction = decoded.instruction;
        for operand in 0..instruction.op_count() {
            let register = instruction.op_register(operand);
            match instruction.op_kind(operand) {
                OpKind::Memory => set_memory(&mut instruction, self.memory_operand(decoded)),
                OpKind::Register if register.is_gpr() => {
                    let host = host_register(register.full_register().number());
                    instruction.set_op_register(operand, renamed(register, host));
                }
                _ => {}
            }
        }
        instruction.set_has_lock_prefix(false);
        let copies = self.out.hot.copies;
        let is_encoded = self.encode(&instruction);
        self.out.hot.copies = copies;
        is_encoded
    }

    /// Writes a host instruction that stands for the current one, and may fault for it.
    pub(super) fn encode(&mut self, instruction: &Instruction) -> bool {
        let decoded = &self.instructions[self.index];
        if decoded.may_fault() {
            self.note_fault_site();
        }
        let out = &mut *self.out;
        out.hot.forget_copies();
        let length = out.hot.bytes.len();
        out.encoder.set_buffer(std::mem::take(&mut out.hot.bytes));
        let encoded = out.encoder.encode(instruction, 0).is_ok();
        out.hot.bytes = out.encoder.take_buffer();
        if !encoded {
            out.hot.bytes.truncate(length);
        }
        encoded
    }

    /// Writes a move between whole registers as one load or store at most.
    fn plain_move(&mut self, instruction: &Instruction) -> bool {
        let (to, from) = (instruction.op0_register(), instruction.op1_register());
        let plain = matches!(instruction.code(), Code::Mov_r64_rm64 | Code::Mov_rm64_r64)
            && !has_memory_operand(instruction);
        if plain {
            let (to, from) = (to.number(), from.number());
            let destination = self.destination(to);
            let mut value = self.read(from, destination);
            if matches!(HOMES[to], Home::Slot(_)) && self.is_worth_a_copy(to) {
                self.out.hot.mov(destination, value);
                value = destination;
            }
            self.set(to, value);
        }
        plain
    }

    /// Reduces a memory operand to `[ADDRESS]`.
    fn fold(&mut self, mem: Mem) -> Mem {
        self.out.hot.lea(ADDRESS, mem);
        Mem::at(ADDRESS, 0)
    }

    /// A host register for a guest's that the instruction does not use for another. No instruction
    /// needs more than three, or than two beside a memory operand.
    fn spare(
        &mut self,
        guest: usize,
        borrowed: &[Option<Reg>; 16],
        memory: &mut Option<Mem>,
    ) -> Reg {
        let holder = self.out.hot.copies.holder_of(guest);
        let is_free = |host: Reg| {
            let is_base = memory.is_some_and(|mem| mem.base == Some(host));
            !borrowed.contains(&Some(host)) && (!is_base || holder == Some(host))
        };
        self.best_spare(guest, is_free).unwrap_or_else(|| {
            self.flow.checked.displace();
            *memory = memory.map(|mem| self.fold(mem));
            ADDEND
        })
    }
}

/// Turns a register that lives in a slot into a memory operand, where that saves a load or a store
/// and the register `may_stay` there.
fn name_slot(instruction: &mut Instruction, may_stay: impl Fn(usize) -> bool) -> Option<Mem> {
    let registers = [0, 1, 2].map(|operand| instruction.op_register(operand));
    let slot = |operand: usize| match home_of(registers[operand]) {
        Home::Slot(slot) if registers[operand].is_gpr() => Some(Mem::spilled(slot)),
        _ => None,
    };
    let spilled = [slot(0), slot(1), slot(2)];
    if spilled.iter().all(Option::is_none) || has_memory_operand(instruction) {
        return None;
    }
    let (code, operand) = match instruction.mnemonic() {
        M::Rorx | M::Movzx | M::Movsx | M::Movsxd => (instruction.code(), 1),
        M::Andn => (instruction.code(), 2),
        // Writing 32 bits must clear the other 32.
        _ if registers[0].is_gpr32() && !matches!(instruction.mnemonic(), M::Cmp | M::Test) => {
            (with_memory_second(instruction.code())?, 1)
        }
        M::Add | M::Sub | M::And | M::Or | M::Xor | M::Cmp | M::Test
            if spilled[0].is_some() && instruction.op_code().op0_kind() == r64_or_mem =>
        {
            (instruction.code(), 0)
        }
        _ => (with_memory_second(instruction.code())?, 1),
    };
    // The same register twice would be in two places, or be an idiom that reads nothing.
    let slot = spilled[operand].filter(|_| registers[0] != registers[1])?;
    if !may_stay(registers[operand].full_register().number()) {
        return None;
    }
    instruction.set_code(code);
    instruction.set_op_kind(operand as u32, OpKind::Memory);
    Some(slot)
}

/// The form of an instruction on two registers that can have memory as its source.
fn with_memory_second(code: Code) -> Option<Code> {
    use Code::*;
    Some(match code {
        Add_rm32_r32 => Add_r32_rm32,
        Add_rm64_r64 => Add_r64_rm64,
        Sub_rm32_r32 => Sub_r32_rm32,
        Sub_rm64_r64 => Sub_r64_rm64,
        And_rm32_r32 => And_r32_rm32,
        And_rm64_r64 => And_r64_rm64,
        Or_rm32_r32 => Or_r32_rm32,
        Or_rm64_r64 => Or_r64_rm64,
        Xor_rm32_r32 => Xor_r32_rm32,
        Xor_rm64_r64 => Xor_r64_rm64,
        Cmp_rm32_r32 => Cmp_r32_rm32,
        Cmp_rm64_r64 => Cmp_r64_rm64,
        Mov_rm32_r32 => Mov_r32_rm32,
        _ => return None,
    })
}

/// The numbers of the bits that are set.
fn members(set: u16) -> impl Iterator<Item = usize> + Clone {
    let rests = std::iter::successors(Some(set), |rest| Some(rest & rest.wrapping_sub(1)));
    rests.take_while(|&rest| rest != 0).map(|rest| rest.trailing_zeros() as usize)
}

/// Whether an operand lives in memory, or the encoding rules out its host register.
fn must_borrow(instruction: &Instruction) -> bool {
    let is_awkward = |operand| {
        let register = instruction.op_register(operand);
        register.is_gpr() && (is_high_byte(register) || matches!(home_of(register), Home::Slot(_)))
    };
    (0..instruction.op_count()).any(is_awkward) || needs_real_rcx(instruction)
}

fn home_of(register: Register) -> Home {
    HOMES[register.full_register().number() % 16]
}

fn is_high_byte(register: Register) -> bool {
    matches!(register, Register::AH | Register::CH | Register::DH | Register::BH)
}

/// Whether the encoding leaves no choice but `rcx`.
fn needs_real_rcx(instruction: &Instruction) -> bool {
    match instruction.mnemonic() {
        M::Rol | M::Ror | M::Rcl | M::Rcr | M::Shl | M::Shr | M::Sal | M::Sar => {
            instruction.op1_register() == Register::CL
        }
        M::Shld | M::Shrd => instruction.op2_register() == Register::CL,
        M::Pcmpestri
        | M::Pcmpestri64
        | M::Pcmpistri
        | M::Vpcmpestri
        | M::Vpcmpestri64
        | M::Vpcmpistri => true,
        M::Cmpxchg8b | M::Cmpxchg16b => true,
        _ => false,
    }
}

/// The part of `host` that `register` is of its own whole.
pub(super) fn renamed(register: Register, host: Reg) -> Register {
    let number = u32::from(host.0);
    match register.size() {
        1 if is_high_byte(register) => Register::AH + number,
        1 if number < 4 => Register::AL + number,
        1 => Register::SPL + (number - 4),
        2 => Register::AX + number,
        4 => Register::EAX + number,
        _ => Register::RAX + number,
    }
}

/// Replaces the instruction's memory operand by a host one.
pub(super) fn set_memory(instruction: &mut Instruction, mem: Mem) {
    let whole = |register: Option<Reg>| {
        register.map_or(Register::None, |host| renamed(Register::RAX, host))
    };
    instruction.set_code(match instruction.code() {
        Code::Mov_AL_moffs8 => Code::Mov_r8_rm8,
        Code::Mov_AX_moffs16 => Code::Mov_r16_rm16,
        Code::Mov_EAX_moffs32 => Code::Mov_r32_rm32,
        Code::Mov_RAX_moffs64 => Code::Mov_r64_rm64,
        Code::Mov_moffs8_AL => Code::Mov_rm8_r8,
        Code::Mov_moffs16_AX => Code::Mov_rm16_r16,
        Code::Mov_moffs32_EAX => Code::Mov_rm32_r32,
        Code::Mov_moffs64_RAX => Code::Mov_rm64_r64,
        code => code,
    });
    instruction.set_segment_prefix(Register::None);
    instruction.set_memory_base(whole(mem.base));
    instruction.set_memory_index(whole(mem.index.map(|(index, _)| index)));
    instruction.set_memory_index_scale(1);
    instruction.set_memory_displacement64(i64::from(mem.displacement) as u64);
    instruction.set_memory_displ_size(u32::from(mem.displacement != 0));
}
