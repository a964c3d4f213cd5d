//! Runs instructions on the real processor, and checks where their taint goes.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic};
use relog_cpu::bits::{flags, pte};
use relog_cpu::gpr::*;
use relog_cpu::{
    Cpu, Exit, PhysAddr, Profile, RegisterSet, Registers, State, System, Unobserved, VirtAddr,
};

use relog_replay::Stop;

use super::cell::{layout, register_bytes};
use super::*;

/// Virtual addresses, which are physical ones too.
const CODE: u64 = 0x40_0000;
const TABLE: u64 = 0x40_1000;
const DATA: u64 = 0x40_2000;
const DATA_SIZE: usize = 0x2000;

fn processor() -> Cpu {
    let mut cpu = Cpu::new(Profile::host(), 8 << 20).unwrap();
    let mut entry = |at: u64, to: u64, rights: u64| {
        let entry = to | rights | pte::PRESENT | pte::USER;
        cpu.memory_mut().write(PhysAddr(at), &entry.to_le_bytes()).unwrap();
    };
    for (at, to) in [(0x1000, 0x2000), (0x2000, 0x3000), (0x3010, 0x4000)] {
        entry(at, to, pte::WRITABLE);
    }
    for page in 0..4 {
        entry(0x4000 + 8 * page, CODE + (page << 12), if page < 2 { 0 } else { pte::WRITABLE });
    }
    cpu.set_state(State {
        registers: Registers::default(),
        system: System::user(PhysAddr(0x1000)),
    });
    cpu
}

fn secret() -> Label {
    Label::new(Origin(7), Grade::Copy)
}

/// Runs code at full speed with the 16 bytes at rsi tainted, and draws the taint of the 16 at rdi.
fn run(policy: Policy, code: &str) -> String {
    let code = data_encoding::HEXLOWER.decode(code.replace(' ', "").as_bytes()).unwrap();
    let (mut cpu, mut tracker) = (processor(), TaintTracker::new(policy));
    cpu.memory_mut().write(PhysAddr(CODE), &[&code[..], &[0x0f, 0x0b]].concat());
    // The secret straddles two pages.
    let (from, to) = (DATA + 0xff8, DATA + 0x100);
    cpu.memory_mut().write(PhysAddr(from), b"0123456789abcdef");
    let registers = cpu.registers_mut();
    registers.rip = CODE;
    for (index, value) in
        [(RSI, from), (RDI, to), (RBX, TABLE), (RBP, DATA + 0x400), (RSP, DATA + 0x800)]
    {
        registers.gpr[index] = value;
    }
    tracker.shadow.fill(CellSpan::memory(&cpu, VirtAddr(from), 16), secret());
    while cpu.registers().rip != CODE + code.len() as u64 {
        let limit = tracker.prepare(&mut cpu, RegisterSet::EMPTY);
        let stop = match tracker.is_blocked(&mut cpu, &Stop::Limit) {
            true => Exit::Stopped,
            false => cpu.run(limit, &mut tracker),
        };
        if matches!(stop, Exit::Stopped | Exit::Guarded) {
            tracker.begin_step(&mut cpu, NextStep::Instruction);
            assert_eq!(cpu.step(&mut tracker), Exit::Limit);
            tracker.end_step(&cpu, None);
        }
        assert!(cpu.count() < 1000);
    }
    let draw = |cell| match tracker.shadow.label(cell).grade() {
        None => '.',
        Some(Grade::Copy) => 'C',
        Some(_) => 'd',
    };
    CellSpan::memory(&cpu, VirtAddr(to), 16)
        .cells()
        .map(draw)
        .collect::<String>()
        .trim_end_matches('.')
        .into()
}

#[test]
fn each_linkage_follows_its_dependencies() {
    // The taint under copy, data and index linkage.
    for (name, code, expected) in [
        ("load, store", "8b06 48894702", ["..CCCC"; 3]),
        ("overwrite", "488b06 b000 488907", [".CCCCCCC"; 3]),
        ("high byte", "8a26 8907", [".C"; 3]),
        ("rep movsb", "b905000000 f3a4", ["CCCCC"; 3]),
        ("push, pop", "ff36 58 488907", ["CCCCCCCC"; 3]),
        ("bswap", "0fb606 0fc8 8907", ["...C"; 3]),
        ("vector halves", "c5fa7e06 c5f16cc0 c5fa7f07", ["........CCCCCCCC"; 3]),
        ("x87", "dd06 d9e8 dd5f08 dd1f", ["CCCCCCCC"; 3]),
        ("xsave", "0f1006 b807000000 0fae6500 0f57c0 0fae6d00 0f1107", ["CCCCCCCCCCCCCCCC"; 3]),
        ("zeroing", "488b06 0f1006 31c0 660fefc0 0f1107 488907", [""; 3]),
        ("mask", "8b06 2500ff0000 8907", ["", ".d", ".d"]),
        ("arithmetic", "0fb606 6bc003 488907", ["", "dddd", "dddd"]),
        ("flags", "803e00 0f9407", ["", "d", "d"]),
        ("carry across inc", "803e40 ffc1 0f9407 0f924701", ["", ".d", ".d"]),
        ("table", "0fb606 8a0403 8807", ["", "", "d"]),
        ("xlat", "8a06 d7 8807", ["", "", "d"]),
        ("table at -O0", "0fb606 4801d8 50 58 8a00 8807", ["", "", "d"]),
        ("table on the stack", "0fb606 4801e8 8a00 8807", ["", "", "d"]),
        ("pointer in a list", "0fb606 4801e8 48894510 31c0 488b4d10 8a4130 8807", ["", "", "d"]),
        ("counted reference", "0fb606 4801e8 48c70002000000 50 59 8a4130 8807", ["", "", "d"]),
        ("entry of a dictionary", "48896d30 0fb606 4801e8 488b00 50 59 8a01 8807", ["", "", "d"]),
        ("branch", "803e00 7403 c60701", [""; 3]),
    ] {
        let policy = |linkage| Policy { linkage, follow_addresses: false };
        let found =
            [Linkage::Copy, Linkage::Data, Linkage::Index].map(|each| run(policy(each), code));
        assert_eq!(found, expected, "{name}");
    }
}

#[test]
fn lengths_and_addresses_are_followed_only_on_request() {
    for (name, code, followed) in [
        ("pointer plus length", "c5f97406 c5f9d7c0 f30fbcc0 4801e8 488907", "dddddddd"),
        ("cursor", "0fb606 4801e8 50 c60001 58 488907", "dddddddd"),
        ("new block", "0fb606 4801e8 50 48896808 58 8a4010 8807", "d"),
        ("strlen", "c5f97406 c5f9d7c0 f30fbcc0 8907", "dddd"),
        ("tail of memcpy", "0fb606 0f10440500 0f1107", "dddddddddddddddd"),
    ] {
        assert_eq!(run(Policy::default(), code), "", "{name}");
        assert_eq!(
            run(Policy { follow_addresses: true, ..Policy::default() }, code),
            followed,
            "{name}"
        );
    }
}

#[test]
fn what_all_objects_share_is_not_chosen() {
    // Fills some words with a pointer, and loads the one at 0x30 through a choice.
    let code = |words| {
        format!("57 4889ef 4889e8 b9{words:02x}000000 f348ab 5f 0fb606 4801e8 488b00 488907")
    };
    assert_eq!(run(Policy::default(), &code(7)), "dddddddd");
    assert_eq!(run(Policy::default(), &code(32)), "");
}

#[test]
fn a_walk_along_a_list_counts_as_one_pointer() {
    // The word at 0x30 points to itself. `mov rax, [rax]` follows it, and `mov rcx, [rax]` once more.
    let code = |walk: &str| format!("488d4530 488900 0fb606 4801e8 {walk} 488b08 48890f");
    let in_a_loop = |steps: u8| code(&format!("b9{steps:02x}000000 488b00 ffc9 75f9"));
    assert_eq!(run(Policy::default(), &in_a_loop(5)), "dddddddd");
    assert_eq!(run(Policy::default(), &in_a_loop(20)), "");
    assert_eq!(run(Policy::default(), &code(&"488b00".repeat(5))), "");
}

#[test]
fn a_choice_outlives_the_numbers() {
    let (mut choices, mut shadow) = (super::choice::Choices::default(), Shadow::default());
    let cell = Cell::memory(PhysAddr(DATA));
    shadow.add(cell, secret().with_choice(choices.next()));
    for _ in 0..40_000 {
        choices.advance(&mut shadow, None);
        assert_ne!(shadow.label(cell).choice().unwrap().number, choices.next().number);
    }
}

#[test]
fn a_label_names_exactly_its_origins_through_joins_and_sweeps() {
    let (mut shadow, mut random) = (Shadow::default(), fastrand::Rng::with_seed(3));
    let span = CellSpan::new(Cell::memory(PhysAddr(DATA)), 100);
    shadow.number(span, Origin(Origin::END - 100));
    let mut expected: Vec<u128> = (0..100).map(|index| 1 << index).collect();
    for round in 0..150 {
        let (to, from, length) = (random.usize(..100), random.usize(..97), random.usize(1..4));
        shadow.add(span.cell(to), shadow.join_all(span.part(from, length)));
        expected[to] |= expected[from..from + length].iter().fold(0, |all, set| all | set);
        if round % 50 == 0 {
            shadow.sweep(std::iter::empty());
        }
    }
    for (cell, expected) in span.cells().zip(expected) {
        let ranges = shadow.origins(shadow.label(cell));
        assert!(ranges.is_sorted_by(|one, next| one.end < next.start));
        let bits = ranges.into_iter().flatten().map(|origin| 1 << (origin + 100 - Origin::END));
        assert_eq!(bits.sum::<u128>(), expected);
    }
    shadow.fill(span, Label::CLEAN);
    shadow.sweep(std::iter::empty());
    assert_eq!(shadow.size_of_sets(), 0);
}

#[test]
fn a_branch_taints_what_it_decides_until_the_paths_meet() {
    for (name, code, expected) in [
        ("if", "803e00 7403 c60701 c6470101", "d"),
        ("else", "803e00 7505 c60701 eb04 c6470101 c6470201", ".d"),
        ("clean branch", "803b01 7403 c60701", ""),
        ("loop", "31c9 c6040f01 ffc1 803c0e33 75f4 c6470801", ".dd"),
        ("call", "eb08 53 31db c60701 5b c3 803e00 7405 e8eeffffff 885f01", "d"),
        ("two returns", "eb0a 803e00 7404 c60701 c3 c3 e8f1ffffff c6470101", "d"),
    ] {
        let policy = Policy { linkage: Linkage::Control, follow_addresses: false };
        assert_eq!(run(policy, code), expected, "{name}");
    }
}

#[test]
fn by_default_only_a_branch_on_a_tally_taints() {
    // Each counts the secret's first byte in a table, tests the count of '0', and stores twice.
    for (name, code, expected) in [
        ("tally", "0fb606 66ff444500 66837d6000 7403 c60701 c6470101", "d"),
        ("its copy", "0fb606 668344450001 0fb74d60 85c9 7403 c60701 c6470101", "d"),
        ("with a call", "eb01 c3 0fb606 66ff444500 66837d6000 7408 c60701 e8e8ffffff", ""),
        ("a sum", "0fb606 668344450007 66837d6000 7403 c60701 c6470101", ""),
        ("made from it", "0fb606 66ff444500 0fb74d60 01c9 7403 c60701 c6470101", ""),
    ] {
        assert_eq!(run(Policy::default(), code), expected, "{name}");
    }
}

/// A random instruction that does not jump. Its memory operand is usually near a register.
fn random_instruction(random: &mut fastrand::Rng) -> (Vec<u8>, iced_x86::Instruction) {
    loop {
        let mut bytes = random.choice([&[][..], &[], &[0x66], &[0xf2], &[0xf3]]).unwrap().to_vec();
        let rex = [0x40 | random.u8(..16)];
        let escape: &[u8] =
            random.choice([&[][..], &[], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]]).unwrap();
        match random.u8(..3) {
            0 => {
                bytes = vec![
                    0xc4,
                    random.u8(..) & 0xe0 | random.u8(1..4),
                    random.u8(..) | random.choice([0, 0x78]).unwrap(),
                ]
            }
            1 => bytes.extend([&rex, escape].concat()),
            _ => bytes.extend(escape),
        }
        bytes.extend((0..12).map(|_| random.u8(..)));
        let instruction = Decoder::with_ip(64, &bytes, CODE, DecoderOptions::NONE).decode();
        if !instruction.is_invalid() && instruction.flow_control() == FlowControl::Next {
            return (bytes[..instruction.len()].to_vec(), instruction);
        }
    }
}

/// Runs one instruction. Returns the register and data bytes after it, unless it did not finish.
fn outcome(
    cpu: &mut Cpu,
    registers: &Registers,
    data: &[u8],
    tracker: &mut TaintTracker,
) -> Option<Vec<u8>> {
    cpu.set_state(State { registers: registers.clone(), system: System::user(PhysAddr(0x1000)) });
    cpu.memory_mut().write(PhysAddr(DATA), data);
    tracker.begin_step(cpu, NextStep::Instruction);
    (cpu.step(&mut Unobserved) == Exit::Limit).then_some(())?;
    tracker.end_step(cpu, None);
    let mut data = vec![0; DATA_SIZE];
    cpu.ram().read(PhysAddr(DATA), &mut data);
    let rflags = cpu.registers().rflags;
    let flags = [0, (rflags & flags::CF) as u8, (rflags & (flags::ZF | flags::SF)) as u8];
    Some([&register_bytes(cpu.registers())[..], &flags, &data].concat())
}

/// Whatever changes when only tainted bytes are changed must be tainted, but for the stack pointer.
#[test]
fn no_random_instruction_moves_a_secret_without_its_taint() {
    let (mut cpu, mut random) = (processor(), fastrand::Rng::with_seed(5));
    let mut data = vec![0; DATA_SIZE];
    random.fill(&mut data);
    let (mut tried, mut missed) = (0, std::collections::BTreeMap::new());
    let rounds = 60_000;
    for _ in 0..rounds {
        let (code, instruction) = random_instruction(&mut random);
        cpu.memory_mut().write(PhysAddr(CODE), &code);
        let mut first = Registers { rip: CODE, ..Registers::default() };
        first.rflags |= random.u64(..) & flags::ARITHMETIC;
        first.gpr =
            std::array::from_fn(|_| random.u64(..) >> random.choice([0, 32, 56, 60]).unwrap());
        first.ymm.iter_mut().for_each(|ymm| random.fill(ymm));
        first.x87.stack.iter_mut().for_each(|st| random.fill(&mut st[..8]));
        first.x87.stack.iter_mut().for_each(|st| st[7..].copy_from_slice(&[0x91, 0x02, 0x40]));
        (first.x87.tags, first.x87.status) = (0x3f, random.u16(..3) << 11);
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let mut fixed = vec![RSP];
        if instruction.is_string_instruction() {
            fixed.extend([RSI, RDI, RCX]);
        }
        fixed.extend(
            [base, index].iter().filter(|r| r.is_gpr()).map(|r| r.full_register().number()),
        );
        for &each in &fixed {
            let counts = index.is_gpr() && each == index.full_register().number()
                || each == RCX && instruction.is_string_instruction();
            first.gpr[each] =
                if counts { random.u64(..9) } else { DATA + 0xfc0 + random.u64(..8) * 16 };
        }
        if index.is_vector_register() {
            first.ymm[index.number()] =
                std::array::from_fn(|i| if i % 8 == 0 { random.u8(..) } else { 0 });
        }

        // Where a store goes, and whether it happens, is control flow: those inputs stay fixed.
        let mut tracker = TaintTracker::new(Policy { follow_addresses: true, ..Policy::default() });
        let (mut second, mut other_data) = (first.clone(), data.clone());
        let mut taint = |cell, byte: &mut u8, random: &mut fastrand::Rng| {
            *byte ^= random.u8(1..);
            tracker.shadow.add(cell, secret());
        };
        let used = RegisterSet::used_by(
            &instruction,
            iced_x86::InstructionInfoFactory::new().info(&instruction),
        );
        let mut chosen =
            |bit: usize| (used.0 >> bit & 1 != 0 && random.bool()).then(|| random.fork());
        for each in 0..16 {
            if let Some(mut random) = chosen(each).filter(|_| !fixed.contains(&each)) {
                let (mut bytes, at) =
                    (second.gpr[each].to_le_bytes(), random.usize(..8) >> random.u8(..4));
                taint(CellSpan::gpr(each).cell(at), &mut bytes[at], &mut random);
                second.gpr[each] = u64::from_le_bytes(bytes);
            }
            if let Some(mut random) = chosen(16 + each) {
                let at = random.usize(..32) >> random.u8(..2);
                taint(CellSpan::ymm(each).cell(at), &mut second.ymm[each][at], &mut random);
            }
            if let Some(mut random) = chosen(33).filter(|_| each < 8) {
                taint(
                    CellSpan::st(each, first.x87.status).cell(5),
                    &mut second.x87.stack[each][5],
                    &mut random,
                );
            }
        }
        for _ in 0..random.choice([0, 30]).unwrap() {
            let at = random.usize(0xf40..0x10c0);
            taint(Cell::memory(PhysAddr(DATA + at as u64)), &mut other_data[at], &mut random);
        }
        if random.u8(..4) == 0 {
            second.rflags ^= random.u64(..) & flags::ARITHMETIC;
            tracker.shadow.fill(CellSpan::FLAGS, secret());
        }

        let Some(one) = outcome(&mut cpu, &first, &data, &mut tracker) else { continue };
        let (status, count) = (cpu.registers().x87.status, cpu.registers().gpr[RCX]);
        let clean = &mut TaintTracker::new(Policy::default());
        let Some(other) = outcome(&mut cpu, &second, &other_data, clean) else { continue };
        let stack_moved = (status ^ cpu.registers().x87.status) & 0x3800 != 0;
        let ended_early = instruction.is_string_instruction() && count != cpu.registers().gpr[RCX];
        let chose_its_target =
            matches!(instruction.mnemonic(), Mnemonic::Btc | Mnemonic::Btr | Mnemonic::Bts);
        if stack_moved || ended_early || chose_its_target && first.gpr != second.gpr {
            continue;
        }
        tried += 1;
        let undefined = instruction.rflags_undefined() != 0;
        let cell = |at: usize| match at.checked_sub(layout::END) {
            Some(offset) => Cell::memory(PhysAddr(DATA + offset as u64)),
            None => Cell::register(at),
        };
        let differing = (0..one.len()).filter(|&at| one[at] != other[at]);
        let differing =
            differing.filter(|at| !(undefined && (layout::CARRY..layout::END).contains(at)));
        let mut differing = differing.filter(|at| at / 8 != RSP).map(cell);
        if let Some(cell) = differing.find(|&cell| !tracker.shadow.label(cell).is_tainted()) {
            missed.insert(instruction.mnemonic(), format!("{instruction} leaks to {cell}"));
        }
    }
    assert!(tried > rounds / 3, "only {tried} instructions ran");
    assert!(missed.is_empty(), "{:#?}", missed.values());
}
