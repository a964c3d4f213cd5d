//! Encodes the few instruction forms that surround the guest's own. None of them changes a flag.

use super::spills::Copies;
use crate::gpr::RSP;
use crate::jit::registers::host_register;
pub(super) use crate::jit::registers::{ADDEND, ADDRESS, BUDGET, CONTEXT, Reg, SCRATCH};
use crate::jit::{Budget, JitContext};

/// A memory operand.
#[derive(Clone, Copy)]
pub(super) struct Mem {
    pub(super) base: Option<Reg>,
    /// The index register and the binary logarithm of its scale.
    pub(super) index: Option<(Reg, u8)>,
    pub(super) displacement: i32,
}

impl Mem {
    pub(super) fn at(base: Reg, displacement: i32) -> Self {
        Self { base: Some(base), index: None, displacement }
    }

    pub(super) fn indexed(base: Reg, index: Reg, scale: u8, displacement: i32) -> Self {
        Self { base: Some(base), index: Some((index, scale)), displacement }
    }

    pub(super) fn slot(offset: usize) -> Self {
        Self::at(CONTEXT, offset as i32)
    }

    /// Where a guest's register lives that has no host register.
    pub(super) fn spilled(index: usize) -> Self {
        Self::slot(std::mem::offset_of!(JitContext, spilled) + 8 * index)
    }
}

/// Where a short branch ends that has no target yet.
pub(super) struct ShortBranch(usize);

/// Code being written for a known place in the code buffer.
#[derive(Default)]
pub(super) struct Assembler {
    pub(super) origin: u32,
    pub(super) bytes: Vec<u8>,
    /// Whether `loop` is as fast as `jrcxz`, as it is on AMD's processors.
    pub(super) fast_loop: bool,
    /// What holds after the last byte. Whatever may write a register forgets its copy.
    pub(super) copies: Copies,
}

impl Assembler {
    /// The place of the next byte.
    pub(super) fn here(&self) -> u32 {
        self.origin + self.bytes.len() as u32
    }

    pub(super) fn forget_copies(&mut self) {
        self.copies = Copies::default();
    }

    /// Writes any instructions.
    #[inline(always)]
    pub(super) fn raw(&mut self, bytes: &[u8]) {
        self.forget_copies();
        self.append(bytes);
    }

    #[inline(always)]
    fn append(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    #[inline(always)]
    fn rex(&mut self, wide: bool, reg: Reg, index: u8, base: u8) {
        let rex = u8::from(wide) << 3 | (reg.0 >> 3) << 2 | (index >> 3) << 1 | base >> 3;
        if rex != 0 {
            self.bytes.push(0x40 | rex);
        }
    }

    /// Appends the lowest `length` bytes of a number. A copy of a fixed size needs no call.
    #[inline(always)]
    fn pack(&mut self, bytes: u64, length: usize) {
        let end = self.bytes.len() + length;
        self.bytes.extend_from_slice(&bytes.to_le_bytes());
        self.bytes.truncate(end);
    }

    #[inline(always)]
    fn with_memory(&mut self, wide: bool, opcode: &[u8], reg: Reg, mem: Mem) {
        const NO_INDEX: u8 = 4;
        const NO_BASE: u8 = 5;
        let (index, scale) = mem.index.map_or((NO_INDEX, 0), |(index, scale)| (index.0, scale));
        let base = mem.base.map_or(NO_BASE, |base| base.0);
        self.copies.forget_host(reg);
        self.rex(wide, reg, index, base);
        self.append(opcode);
        let (mode, size) = match mem.displacement {
            _ if mem.base.is_none() => (0, 4),
            0 if base & 7 != NO_BASE => (0, 0),
            -128..128 => (1, 1),
            _ => (2, 4),
        };
        let (head, displacement) = (mode << 6 | (reg.0 & 7) << 3, mem.displacement as u64);
        if mem.index.is_some() || mem.base.is_none() || base & 7 == 4 {
            let both = u16::from_le_bytes([head | 4, scale << 6 | (index & 7) << 3 | base & 7]);
            self.pack(u64::from(both) | displacement << 16, 2 + size);
        } else {
            self.pack(u64::from(head | base & 7) | displacement << 8, 1 + size);
        }
    }

    #[inline(always)]
    fn with_register(&mut self, wide: bool, opcode: &[u8], reg: Reg, other: Reg) {
        self.copies.forget_host(reg);
        self.rex(wide, reg, 0, other.0);
        self.append(opcode);
        self.bytes.push(0xc0 | (reg.0 & 7) << 3 | other.0 & 7);
    }

    /// A VEX instruction on general registers.
    #[inline(always)]
    fn vex(&mut self, wide: bool, map: u8, prefix: u8, opcode: u8, [reg, second, other]: [Reg; 3]) {
        self.copies.forget_host(reg);
        let extensions = !((reg.0 >> 3) << 2 | other.0 >> 3) << 5;
        let modrm = 0xc0 | (reg.0 & 7) << 3 | other.0 & 7;
        self.append(&[
            0xc4,
            extensions | map,
            u8::from(wide) << 7 | (!second.0 & 15) << 3 | prefix,
            opcode,
            modrm,
        ]);
    }

    #[inline]
    pub(super) fn lea(&mut self, to: Reg, mem: Mem) {
        self.with_memory(true, &[0x8d], to, mem);
    }

    /// Adds instructions to the budget register.
    pub(super) fn count(&mut self, instructions: i32) {
        if instructions != 0 {
            self.lea(BUDGET, Mem::at(BUDGET, Budget::step(instructions)));
        }
    }

    /// Adds to the guest's `rsp`.
    pub(super) fn move_stack_pointer(&mut self, bytes: i32) {
        if bytes != 0 {
            self.lea(host_register(RSP), Mem::at(host_register(RSP), bytes));
        }
    }

    pub(super) fn lea32(&mut self, to: Reg, mem: Mem) {
        self.with_memory(false, &[0x8d], to, mem);
    }

    #[inline]
    pub(super) fn load(&mut self, to: Reg, mem: Mem) {
        self.with_memory(true, &[0x8b], to, mem);
    }

    pub(super) fn load32(&mut self, to: Reg, mem: Mem) {
        self.with_memory(false, &[0x8b], to, mem);
    }

    pub(super) fn load16(&mut self, to: Reg, mem: Mem) {
        self.with_memory(false, &[0x0f, 0xb7], to, mem);
    }

    pub(super) fn load8(&mut self, to: Reg, mem: Mem) {
        self.with_memory(false, &[0x0f, 0xb6], to, mem);
    }

    pub(super) fn store(&mut self, mem: Mem, from: Reg) {
        let copies = self.copies;
        self.with_memory(true, &[0x89], from, mem);
        self.copies = copies;
    }

    pub(super) fn store32(&mut self, mem: Mem, from: Reg) {
        self.with_memory(false, &[0x89], from, mem);
    }

    pub(super) fn store_constant(&mut self, mem: Mem, value: i32) {
        self.with_memory(true, &[0xc7], Reg(0), mem);
        self.append(&value.to_le_bytes());
    }

    pub(super) fn store_constant32(&mut self, mem: Mem, value: i32) {
        self.with_memory(false, &[0xc7], Reg(0), mem);
        self.append(&value.to_le_bytes());
    }

    pub(super) fn not(&mut self, register: Reg) {
        self.copies.forget_host(register);
        self.with_register(true, &[0xf7], Reg(2), register);
    }

    /// `vmovdqu [rsp + offset], ymm`
    pub(super) fn store_vector(&mut self, offset: usize, ymm: u8) {
        self.append(&[0xc5, (!ymm >> 3 & 1) << 7 | 0x7e, 0x7f, 0x84 | (ymm & 7) << 3, 0x24]);
        self.append(&(offset as u32).to_le_bytes());
    }

    pub(super) fn mov(&mut self, to: Reg, from: Reg) {
        if to != from {
            self.with_register(true, &[0x8b], to, from);
        }
    }

    pub(super) fn constant(&mut self, to: Reg, value: u64) {
        self.copies.forget_host(to);
        if let Ok(negative @ ..0) = i32::try_from(value as i64) {
            self.with_register(true, &[0xc7], Reg(0), to);
            return self.append(&negative.to_le_bytes());
        }
        let wide = value > u32::MAX.into();
        self.rex(wide, Reg(0), 0, to.0);
        self.bytes.push(0xb8 | to.0 & 7);
        self.pack(value, if wide { 8 } else { 4 });
    }

    /// Zero-extends a register's low 16 bits.
    #[inline]
    pub(super) fn keep_low_word(&mut self, register: Reg) {
        self.with_register(false, &[0x0f, 0xb7], register, register);
    }

    /// Sign-extends the low 2, 4 or 8 bytes.
    pub(super) fn sign_extend(&mut self, to: Reg, from: Reg, bytes: usize) {
        match bytes {
            2 => self.with_register(true, &[0x0f, 0xbf], to, from),
            4 => self.with_register(true, &[0x63], to, from),
            _ => self.mov(to, from),
        }
    }

    pub(super) fn shlx(&mut self, to: Reg, from: Reg, count: Reg) {
        self.vex(true, 2, 1, 0xf7, [to, count, from]);
    }

    pub(super) fn sarx(&mut self, to: Reg, from: Reg, count: Reg) {
        self.vex(true, 2, 2, 0xf7, [to, count, from]);
    }

    #[inline]
    pub(super) fn shrx(&mut self, to: Reg, from: Reg, count: Reg) {
        self.vex(true, 2, 3, 0xf7, [to, count, from]);
    }

    #[inline]
    pub(super) fn shrx32(&mut self, to: Reg, from: Reg, count: Reg) {
        self.vex(false, 2, 3, 0xf7, [to, count, from]);
    }

    pub(super) fn pext(&mut self, to: Reg, from: Reg, mask: Reg) {
        self.vex(true, 2, 2, 0xf5, [to, from, mask]);
    }

    /// `shrx ecx, [one], ecx`
    fn shift_one_by_scratch(&mut self, depth: i32) {
        let one = Mem::at(CONTEXT, std::mem::offset_of!(JitContext, one) as i32 + depth);
        self.with_memory(false, &[0xc4, 0xe2, 0x73, 0xf7], SCRATCH, one);
    }

    pub(super) fn rorx(&mut self, to: Reg, from: Reg, count: u8) {
        self.vex(true, 3, 3, 0xf0, [to, Reg(0), from]);
        self.bytes.push(count);
    }

    /// An instruction that ends in a 32-bit distance to `target`.
    #[inline(always)]
    pub(super) fn relative(&mut self, opcode: &[u8], target: u32) {
        let only_jumps = matches!(opcode, [JUMP] | [0x0f, 0x80..=0x8f] | [JRCXZ, .., JUMP]);
        if !only_jumps {
            self.forget_copies();
        }
        self.append(opcode);
        self.append(&target.wrapping_sub(self.here() + 4).to_le_bytes());
    }

    /// Points the instruction that ends at `end`, and in such a distance, at `target`.
    pub(super) fn point(&mut self, end: u32, target: u32) {
        let distance = target.wrapping_sub(end).to_le_bytes();
        self.bytes[(end - self.origin) as usize - 4..][..4].copy_from_slice(&distance);
    }

    pub(super) fn jump(&mut self, target: u32) {
        self.relative(&[JUMP], target);
    }

    pub(super) fn call(&mut self, target: u32) {
        self.relative(&[CALL], target);
    }

    pub(super) fn jump_to_register(&mut self, target: Reg) {
        self.with_register(false, &[0xff], Reg(4), target);
    }

    pub(super) fn call_register(&mut self, target: Reg) {
        self.with_register(false, &[0xff], Reg(2), target);
    }

    pub(super) fn jump_through(&mut self, mem: Mem) {
        self.with_memory(false, &[0xff], Reg(4), mem);
    }

    pub(super) fn push(&mut self, mem: Mem) {
        self.with_memory(false, &[0xff], Reg(6), mem);
    }

    /// Begins a short branch forwards, which [`Self::land`] completes.
    pub(super) fn short_branch(&mut self, opcode: u8) -> ShortBranch {
        self.raw(&[opcode, 0]);
        ShortBranch(self.bytes.len())
    }

    /// Points a short branch at the next byte.
    pub(super) fn land(&mut self, ShortBranch(end): ShortBranch) {
        let distance = i8::try_from(self.bytes.len() - end).expect("a short branch reaches");
        self.bytes[end - 1] = distance as u8;
        self.forget_copies();
    }

    /// Jumps to `target` if `rcx` is zero.
    pub(super) fn jump_if_zero(&mut self, target: u32) {
        self.rarely(JRCXZ, JUMP, target);
    }

    /// Jumps to `target` unless `rcx` is zero.
    pub(super) fn jump_unless_zero(&mut self, target: u32) {
        self.relative(&[JRCXZ, 5, JUMP], target);
    }

    /// The value of `rcx` that [`Self::unless_expected`] passes.
    pub(super) fn expected(&self) -> i32 {
        self.fast_loop.into()
    }

    /// Jumps or calls to `target` unless `rcx` has the expected value. It changes `rcx`.
    #[inline]
    pub(super) fn unless_expected(&mut self, opcode: u8, target: u32) {
        self.unless_expected_at(0, opcode, target);
    }

    /// The same with `depth` bytes on the host's stack. This is the common test, and taken branches
    /// are what slows translated code, so its usual path has none.
    #[inline]
    pub(super) fn unless_expected_at(&mut self, depth: i32, opcode: u8, target: u32) {
        if self.fast_loop {
            return self.rarely(LOOP, opcode, target);
        }
        // `jrcxz` wants the opposite test. Zero stays zero and all else turns odd, and then 1 is
        // shifted right by that.
        self.pext(SCRATCH, SCRATCH, SCRATCH);
        self.shift_one_by_scratch(depth);
        self.rarely(JRCXZ, opcode, target);
    }

    /// Jumps to `target` unless `rcx` is zero, with no branch on the usual path. It changes `rcx`.
    pub(super) fn unless_zero(&mut self, depth: i32, target: u32) {
        if self.fast_loop {
            self.lea(SCRATCH, Mem::at(SCRATCH, 1));
        }
        self.unless_expected_at(depth, JUMP, target);
    }

    /// Jumps to `target` unless a page's `mark` is set and the budget is
    /// still negative. It changes `rcx`.
    pub(super) fn unless_runnable(&mut self, mark: Mem, target: u32) {
        if self.fast_loop {
            // The budget, shifted by the mark's top byte, is 1 only then.
            self.load8(SCRATCH, Mem { displacement: mark.displacement + 3, ..mark });
            self.shrx(SCRATCH, BUDGET, SCRATCH);
            return self.rarely(LOOP, JUMP, target);
        }
        const PEXT_OF_BUDGET: &[u8] = &[0xc4, 0xe2, 0x02, 0xf5];
        self.with_memory(false, PEXT_OF_BUDGET, SCRATCH, mark);
        self.jump_if_zero(target);
    }

    /// A short branch to a jump or call that hides in the operand of a long `nop`. The usual path
    /// then takes no branch, although `test` reaches only 127 bytes.
    fn rarely(&mut self, test: u8, opcode: u8, target: u32) {
        self.relative(&[test, 3, 0x0f, 0x1f, 0x84, opcode], target);
    }
}

pub(super) const LOOP: u8 = 0xe2;
pub(super) const JRCXZ: u8 = 0xe3;
pub(super) const CALL: u8 = 0xe8;
pub(super) const JUMP: u8 = 0xe9;
pub(super) const SHORT_JUMP: u8 = 0xeb;
pub(super) const RETURN: u8 = 0xc3;
