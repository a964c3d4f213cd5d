//! Generated instructions of every allowed form run on the host's CPU and translated, and the
//! registers, flags, memory and faults must agree.

use crate::generate;
use crate::guest::{CODE, DATA, EXECUTABLE, Guest, READ_ONLY, WRITABLE};
use crate::host::{CODE_SIZE, DATA_SIZE, Ending, Host};
use fastrand::Rng;
use iced_x86::{Code, Encoder, FlowControl, Instruction, Mnemonic as M, OpKind, Register};
use relog_cpu::bits::{flags, vector};
use relog_cpu::gpr::{RAX, RCX, RDI, RDX, RSI};
use relog_cpu::{
    Exit, Frame, PAGE_SIZE, Profile, Registers, Tiering, Trap, Treatment, Unobserved, VirtAddr,
};

const INT3: u8 = 0xcc;

struct Pair {
    host: Host,
    guest: Guest,
    rng: Rng,
    failures: Vec<String>,
}

impl Pair {
    fn new(seed: u64) -> Self {
        let mut guest = Guest::new();
        // No two neighbouring pages are neighbouring frames.
        for (page, rights) in [WRITABLE, WRITABLE, READ_ONLY].into_iter().enumerate() {
            guest.map(DATA + (page * PAGE_SIZE) as u64, Frame(50 - 2 * page as u32), rights);
        }
        guest.map(CODE, Frame(70), EXECUTABLE);
        guest.map(CODE + PAGE_SIZE as u64, Frame(60), EXECUTABLE);
        Self { host: Host::new(), guest, rng: Rng::with_seed(seed), failures: Vec::new() }
    }

    /// Runs the instructions both ways, and says whether they completed.
    fn compare(&mut self, program: &[(Vec<u8>, Instruction)], mut start: Registers) -> bool {
        let rng = &mut self.rng;
        let bytes: Vec<u8> = program.iter().flat_map(|(bytes, _)| bytes.clone()).collect();
        let offset = if rng.u8(..4) == 0 { PAGE_SIZE - rng.usize(..=bytes.len()) } else { 0x200 };
        start.rip = CODE + offset as u64;
        let (data, code) = self.host.memory.split_at_mut(DATA_SIZE);
        let plausible = rng.bool();
        data.chunks_exact_mut(8).for_each(|word| {
            word.copy_from_slice(
                &if plausible { generate::value(rng) } else { rng.u64(..) }.to_le_bytes(),
            )
        });
        code[..CODE_SIZE].fill(INT3);
        code[offset..][..bytes.len()].copy_from_slice(&bytes);
        let before = data.to_vec();
        self.guest.write(CODE, code);

        let mut expected = start.clone();
        let ending = self.host.run(&mut expected);
        // Each tier, before and after the TLB is filled, and one instruction at a time.
        for (way, tiering) in [
            ("cold", Some(Tiering::BlocksOnly)),
            ("warm", None),
            ("cold region", Some(Tiering::AtOnce)),
            ("warm region", None),
            ("cold aperture", Some(Tiering::AtOnceWithApertures)),
            ("warm aperture", None),
            ("stepped", None),
        ] {
            self.guest.write(DATA, &before);
            if let Some(tiering) = tiering {
                self.guest.cpu.set_tiering(tiering);
                self.guest.cpu.memory_mut().flush_tlb();
            }
            *self.guest.cpu.registers_mut() = start.clone();
            let translated = self.run(way == "stepped");
            if let Some(difference) = self.difference(program, (&expected, ending), translated) {
                let listing: Vec<_> = program
                    .iter()
                    .map(|(bytes, instruction)| format!("{instruction} {bytes:02x?}"))
                    .collect();
                self.failures
                    .push(format!("{listing:?} at {:#x} ({way}): {difference}", start.rip));
                break;
            }
        }
        self.guest.cpu.check_invariants();
        ending.0 == vector::BREAKPOINT
    }

    fn run(&mut self, stepped: bool) -> Ending {
        let cpu = &mut self.guest.cpu;
        loop {
            match if stepped {
                cpu.step(&mut Unobserved)
            } else {
                cpu.run(u64::MAX, &mut Unobserved)
            } {
                Exit::Limit => {}
                Exit::Trap(Trap::Software { vector, .. }) => return (vector, 0),
                // Linux reports both kinds of floating-point exception alike.
                Exit::Trap(Trap::Exception(fault)) if fault.vector == vector::X87 => {
                    return (vector::SIMD, 0);
                }
                Exit::Trap(Trap::Exception(fault)) => return (fault.vector, fault.address.0),
                other => panic!("{other:?}"),
            }
        }
    }

    fn difference(
        &self,
        program: &[(Vec<u8>, Instruction)],
        (expected, ending): (&Registers, Ending),
        translated: Ending,
    ) -> Option<String> {
        let cpu = &self.guest.cpu;
        let faulted = ending.0 != vector::BREAKPOINT;
        let culprit = cpu.next_instruction().filter(|_| faulted).unwrap_or_default();
        // The manuals leave open which fault comes first when several apply, and how much an
        // instruction with many accesses has done by then.
        let piecemeal = Profile::host().treatment(&culprit) == Treatment::Interpreted
            && !culprit.is_string_instruction();
        let ambiguous = translated.0 != vector::BREAKPOINT
            && (piecemeal
                || self.compares_two_out_of_reach(&culprit)
                || ending.0 != translated.0 && self.has_two_faults(&culprit));
        if ambiguous && expected.rip == cpu.registers().rip {
            return None;
        }
        // Nor do they say whether bytes that a mask leaves out can fault.
        let masks_bytes = |(_, instruction): &(Vec<u8>, Instruction)| {
            matches!(instruction.mnemonic(), M::Maskmovq | M::Maskmovdqu | M::Vmaskmovdqu)
        };
        if faulted && program.iter().any(masks_bytes) {
            return None;
        }
        // Intel's x87 unit does not try a store that an unmasked exception prevents.
        let stopped_at = cpu.next_instruction().unwrap_or_default();
        let is_x87_store = matches!(
            stopped_at.mnemonic(),
            M::Fst | M::Fstp | M::Fist | M::Fistp | M::Fisttp | M::Fbstp
        );
        let has_x87_exception = expected.x87.status & 0x80 != 0;
        if is_x87_store && has_x87_exception && translated.0 != vector::BREAKPOINT {
            return None;
        }
        if ending != translated {
            return Some(format!("ended with {translated:x?}, not {ending:x?}"));
        }
        let mut names = expected.differences(cpu.registers());
        if acts_before_its_store(&culprit) {
            names.retain(|name| name != "x87" && name != "mxcsr");
        }
        let comparing = culprit.is_string_instruction() && culprit.rflags_written() != 0;
        if (expected.rflags ^ cpu.registers().rflags) & flags::ARITHMETIC != 0 && !comparing {
            names.push("arithmetic flags".into());
        }
        let mut data = vec![0; DATA_SIZE];
        cpu.read_virtual(VirtAddr(DATA), &mut data).unwrap();
        let native = &self.host.memory[..DATA_SIZE];
        let differing: Vec<_> = (0..DATA_SIZE).filter(|&i| data[i] != native[i]).collect();
        // AMD's processors store a wider mask of `mxcsr` than the profile has.
        let saves =
            matches!(program[0].1.mnemonic(), M::Fxsave | M::Fxsave64 | M::Xsave | M::Xsave64);
        let mask_only = saves
            && matches!(differing[..], [i] if native[i] == 2 && data[i - 2..=i] == [0xff, 0xff, 0]);
        // A call to a bad address may have pushed its return address.
        if !(differing.is_empty()
            || mask_only
            || culprit.flow_control() == FlowControl::IndirectCall)
        {
            names.push(format!("memory at {:x?}", &differing[..differing.len().min(12)]));
        }
        (!names.is_empty()).then(|| format!("{names:?} differ after {ending:x?}"))
    }

    /// Whether it is a `cmps` that can read neither string. Zen 5 then faults at the second.
    fn compares_two_out_of_reach(&self, instruction: &Instruction) -> bool {
        let cpu = &self.guest.cpu;
        let is_out_of_reach = |operand| {
            let address =
                instruction.virtual_address(operand, 0, |it, _, _| Some(cpu.registers().get(it)));
            let bytes = &mut vec![0; instruction.memory_size().size()];
            address.is_some_and(|at| cpu.read_virtual(VirtAddr(at), bytes).is_none())
        };
        instruction.is_string_instruction()
            && matches!(instruction.mnemonic(), M::Cmpsb | M::Cmpsw | M::Cmpsd | M::Cmpsq)
            && [0, 1].into_iter().all(is_out_of_reach)
    }

    /// Whether the instruction's operand is out of reach, and it has another reason to fault.
    fn has_two_faults(&self, instruction: &Instruction) -> bool {
        let registers = self.guest.cpu.registers();
        let pushes_memory =
            instruction.mnemonic() == M::Push && instruction.op0_kind() == OpKind::Memory;
        if pushes_memory || instruction.flow_control() == FlowControl::IndirectCall {
            return self
                .guest
                .cpu
                .translate(VirtAddr(registers.gpr[4].wrapping_sub(8)))
                .is_none_or(|top| !top.writable);
        }
        let operand = instruction.op_kinds().position(|kind| kind == OpKind::Memory);
        let address = operand.and_then(|operand| {
            instruction
                .virtual_address(operand as u32, 0, |register, _, _| Some(registers.get(register)))
        });
        let size = instruction.memory_size().size() as u64;
        let pending = registers.x87.status & 0x80 != 0;
        address.is_some_and(|address| {
            pending || (size >= 16 || registers.rflags & flags::AC != 0) && address % size != 0
        })
    }

    fn finish(self) {
        assert!(
            self.failures.is_empty(),
            "{} differences:\n{}",
            self.failures.len(),
            self.failures[..self.failures.len().min(60)].join("\n")
        );
    }
}

/// Whether it is kept out of KVM only for what it does before a fault.
fn acts_before_its_store(instruction: &Instruction) -> bool {
    let profile = Profile::host();
    profile.treatment(instruction) == Treatment::Native && profile.differs_natively(instruction)
}

/// Whether the instruction does the same on the host, and cannot loop for ever.
fn comparable(instruction: &Instruction) -> bool {
    let profile = Profile::host();
    let emulates_host = instruction.is_vsib()
        || acts_before_its_store(instruction)
        || matches!(
            instruction.mnemonic(),
            M::Fxsave
                | M::Fxsave64
                | M::Fnstenv
                | M::Fnsave
                | M::Fldenv
                | M::Frstor
                | M::Xsave
                | M::Xsave64
        );
    profile.treatment(instruction) != Treatment::Undefined
        && (!profile.differs_natively(instruction) || emulates_host)
        && !instruction.is_privileged()
        && !matches!(
            instruction.mnemonic(),
            M::Syscall | M::Int | M::Int1 | M::Int3 | M::Rdtsc | M::Rdtscp | M::Reservednop
        )
        && !matches!(instruction.code(), Code::Enterw_imm16_imm8 | Code::Leavew)
}

fn goes_back(instruction: &Instruction) -> bool {
    instruction.op0_kind() == OpKind::NearBranch64
        && (-0x100..instruction.len() as i64).contains(&(instruction.near_branch64() as i64))
}

/// Every form that the profile allows in user mode.
fn forms(rng: &mut Rng) -> Vec<Code> {
    let possible = |code: &Code| {
        let form = code.op_code();
        let mut blank = Instruction::default();
        blank.set_code(*code);
        (0..4).for_each(|operand| blank.set_op_register(operand, Register::RAX));
        form.is_instruction()
            && form.mode64()
            && form.intel_decoder64()
            && form.decoder_option() == 0
            && !form.fwait()
            && Profile::host().treatment(&blank) != Treatment::Undefined
    };
    let mut sample = |code| {
        generate::instruction(rng, code).unwrap_or_else(|| panic!("cannot make a {code:?}")).1
    };
    Code::values()
        .filter(possible)
        .filter(|code| code.mnemonic() != M::Reservednop && !code.is_privileged())
        .filter(|&code| comparable(&sample(code)))
        .collect()
}

#[test]
fn every_form_agrees_with_the_host() {
    let mut pair = Pair::new(1);
    let forms = forms(&mut pair.rng);
    assert!(forms.len() > 1800, "only {} forms", forms.len());
    for code in forms {
        let (mut runs, mut completed) = (0, 0);
        while runs < 10 || completed < 3 && runs < 100 {
            let case = generate::instruction(&mut pair.rng, code).unwrap();
            let mut registers = generate::registers(&mut pair.rng);
            if matches!(code.mnemonic(), M::Xsave | M::Xsave64) {
                (registers.gpr[RAX], registers.gpr[RDX]) = (pair.rng.u64(..8), 0);
            }
            runs += 1;
            if comparable(&case.1) && !goes_back(&case.1) {
                completed += u32::from(pair.compare(&[case], registers));
            }
        }
        pair.guest.cpu.swap_check_form();
    }
    pair.finish();
}

#[test]
fn sequences_agree_with_the_host() {
    use Code::*;
    let mut pair = Pair::new(2);
    let all = forms(&mut pair.rng);
    let common = [
        Push_r64,
        Pop_r64,
        Mov_rm64_r64,
        Mov_r64_rm64,
        Mov_r8_rm8,
        Add_rm64_imm8,
        Sub_rm64_imm8,
        Cmp_rm32_r32,
        Movups_xmm_xmmm128,
        Leaveq,
        Shld_rm64_r64_CL,
    ];
    let mut completed = 0;
    for round in 0..6000 {
        let rng = &mut pair.rng;
        let (base, mut program) = (Register::RAX + [4, 4, 5, 3, 14][rng.usize(..5)], Vec::new());
        while program.len() < 2 + round % 7 {
            let code = if rng.u8(..5) == 0 {
                all[rng.usize(..all.len())]
            } else {
                common[rng.usize(..common.len())]
            };
            let near_base = |instruction: &Instruction| {
                instruction.memory_base() == base && instruction.memory_index() == Register::None
            };
            let case = (0..300).filter_map(|_| generate::instruction(rng, code)).find(
                |(_, instruction)| {
                    instruction.op_kinds().all(|kind| kind != OpKind::Memory) && round % 2 == 0
                        || instruction.is_stack_instruction()
                        || near_base(instruction)
                },
            );
            let simple = |instruction: &Instruction| {
                instruction.flow_control() == FlowControl::Next
                    && !Profile::host().differs_natively(instruction)
            };
            program.extend(
                case.filter(|(_, instruction)| comparable(instruction) && simple(instruction)),
            );
        }
        let mut registers = generate::registers(rng);
        for register in [4, base.number()] {
            registers.gpr[register] = DATA + 0x1000 + rng.u64(..0x200) - 0x100;
        }
        completed += u32::from(pair.compare(&program, registers));
    }
    assert!(completed > 2000, "only {completed} sequences ran to their end");
    pair.finish();
}

/// Registers that have no host register take other paths for each pairing.
#[test]
fn all_pairs_of_registers_agree_with_the_host() {
    use Code::*;
    let mut pair = Pair::new(4);
    let wide = [Add_rm64_r64, Sub_r64_rm64, Xor_rm64_r64, Cmp_rm64_r64, Test_rm64_r64];
    let narrow = [And_rm32_r32, Xor_rm32_r32, Cmp_rm32_r32, Test_rm32_r32, Mov_rm32_r32];
    for (codes, first) in [(wide, Register::RAX), (narrow, Register::EAX)] {
        for (code, number) in codes.into_iter().flat_map(|code| (0..256).map(move |n| (code, n))) {
            let instruction =
                Instruction::with2(code, first + number / 16, first + number % 16).unwrap();
            let mut encoder = Encoder::new(64);
            encoder.encode(&instruction, 0).unwrap();
            let registers = generate::registers(&mut pair.rng);
            assert!(pair.compare(&[(encoder.take_buffer(), instruction)], registers));
        }
    }
    pair.finish();
}

/// A string within cached pages runs in translated code, overlapping or not.
#[test]
fn short_copies_agree_with_the_host() {
    let mut pair = Pair::new(5);
    for round in 0..600 {
        let code = [Code::Movsb_m8_m8, Code::Movsq_m64_m64, Code::Stosd_m32_EAX][round % 3];
        let case = generate::instruction(&mut pair.rng, code).unwrap();
        let mut registers = generate::registers(&mut pair.rng);
        let near = DATA + [0x800, 0xff0][round % 2];
        registers.gpr[RCX] = pair.rng.u64(..40);
        for pointer in [RSI, RDI] {
            registers.gpr[pointer] = near + pair.rng.u64(..24);
        }
        pair.compare(&[case], registers);
    }
    pair.finish();
}

#[test]
fn alignment_checks_agree_with_the_host() {
    let mut pair = Pair::new(3);
    for code in [
        Code::Mov_r16_rm16,
        Code::Mov_rm32_r32,
        Code::Add_rm64_r64,
        Code::Push_r64,
        Code::Mov_r8_rm8,
        Code::Movsq_m64_m64,
        Code::Fld_m64fp,
    ] {
        for _ in 0..100 {
            let case = generate::instruction(&mut pair.rng, code).unwrap();
            let mut registers = generate::registers(&mut pair.rng);
            registers.gpr =
                std::array::from_fn(
                    |i| if i == 1 { 2 } else { DATA + 0x800 + 2 * pair.rng.u64(..8) },
                );
            registers.gs_base = 0;
            registers.rflags |= flags::AC;
            pair.compare(&[case], registers);
        }
    }
    pair.finish();
}
