//! Random programs with loops, branches and calls do the same in regions as one instruction at a time.

use crate::guest::{CODE, DATA, EXECUTABLE, Guest, WRITABLE};
use fastrand::Rng;
use relog_cpu::bits::pte;
use relog_cpu::gpr::{R14, RBX, RSI, RSP};
use relog_cpu::{Access, Exit, Frame, Observer, PAGE_SIZE, Ram, State, Tiering, Verdict, VirtAddr};

const FUNCTIONS: u64 = 6;
/// Some functions cross into the next page.
const FUNCTION_SIZE: u64 = 0x5f0;
/// Leaves each pointer near where it was. `?` stands for a random byte below 0x80.
const STATEMENTS: [&[u8]; 25] = [
    b"\x48\x03\x43?",                            // add rax, [rbx + ?]
    b"\x48\x89\x43?",                            // mov [rbx + ?], rax
    b"\x49\x33\x46?",                            // xor rax, [r14 + ?]
    b"\x41\x01\x56?",                            // add [r14 + ?], edx
    b"\x48\x2b\x56?",                            // sub rdx, [rsi + ?]
    b"\x48\x89\x54\x24\xe0",                     // mov [rsp - 32], rdx
    b"\x48\x03\x44\x24\xe0",                     // add rax, [rsp - 32]
    b"\x50\x41\x51\x5a\x41\x59",                 // push rax; push r9; pop rdx; pop r9
    b"\x48\x83\xc3\x28\x8a\x0b\x48\x83\xeb\x28", // add rbx, 40; mov cl, [rbx]; sub rbx, 40
    b"\x48\x87\xde",                             // xchg rsi, rbx
    b"\x48\x6b\xc0?\x48\xc1\xc0\x0d",            // imul rax, ?; rol rax, 13
    b"\x0f\xb6\xc8\x48\x13\x14\x0e",             // movzx ecx, al; adc rdx, [rsi + rcx]
    b"\x0f\x10\x46?\x0f\x11\x43?",               // movups xmm0, [rsi + ?]; movups [rbx + ?], xmm0
    b"\x49\x01\xc1\x4d\x31\xcf",                 // add r9, rax; xor r15, r9
    b"\x4d\x87\xf9\x4c\x01\xf8",                 // xchg r9, r15; add rax, r15
    b"\x4d\x0f\x44\xcf\x45\x88\xcf",             // cmovz r9, r15; mov r15b, r9b
    b"\x4f\x8d\x4c\x4f?\x4c\x31\xca",            // lea r9, [r15 + 2 * r9 + ?]; xor rdx, r9
    b"\xc4\x42\xb0\xf2\x7e?",                    // andn r15, r9, [r14 + ?]
    b"\x4d\x0f\xa5\x4e?\x4d\x39\xcf",            // shld [r14 + ?], r9, cl; cmp r15, r9
    b"\x4d\x89\xf2\x4d\x8b\x52?\x4d\x01\xd7",    // mov r10, r14; mov r10, [r10 + ?]; add r15, r10
    b"\x48\x83\xc0?",                            // add rax, ?
    b"\x4c\x8d\x53\x08\x49\x31\x42?",            // lea r10, [rbx + 8]; xor [r10 + ?], rax
    b"\x41\x89\xf3\x49\x03\x43?",                // mov r11d, esi; add rax, [r11 + ?]
    b"\x48\x01\x04\x25?\x10\0\x20",              // add [DATA + 0x1000 + ?], rax
    b"\x55\x48\x89\xe5\x50\x48\x33\x55\xf8\xc9", // push rbp; mov rbp, rsp; push rax; xor rdx, [rbp - 8]; leave
];

/// A function that calls only later ones.
fn function(number: u64, rng: &mut Rng) -> Vec<u8> {
    // For each piece, its bytes and the piece that a 32-bit distance at its end leads to.
    let length = rng.usize(3..70);
    let mut pieces: Vec<(Vec<u8>, Option<usize>)> = (0..length)
        .map(|index| match rng.u8(..16) {
            // test al, ?; jz or jnz
            0..3 => {
                let test = vec![0xa8, 1 << rng.u8(..8), 0x0f, rng.u8(0x84..0x86), 0, 0, 0, 0];
                (test, Some(rng.usize(index + 1..=length.min(index + 9))))
            }
            // inc edi; test dil, 3; jz
            3 => (b"\xff\xc7\x40\xf6\xc7\x03\x0f\x84\0\0\0\0".into(), Some(rng.usize(..=index))),
            4 if number + 1 < FUNCTIONS => (vec![0xe8, 0, 0, 0, 0], None),
            _ => {
                let statement = STATEMENTS[rng.usize(..STATEMENTS.len())].iter();
                (
                    statement
                        .map(|&byte| if byte == b'?' { rng.u8(..0x80) } else { byte })
                        .collect(),
                    None,
                )
            }
        })
        .collect();
    pieces.push((vec![0xc3], None));

    let start_of =
        |index: usize| pieces[..index].iter().map(|(bytes, _)| bytes.len() as u64).sum::<u64>();
    let mut code = Vec::new();
    for (bytes, target) in &pieces {
        code.extend(bytes);
        let callee = (bytes[0] == 0xe8).then(|| rng.u64(1..FUNCTIONS - number) * FUNCTION_SIZE);
        if let Some(target) = target.map(start_of).or(callee) {
            let end = code.len();
            code[end - 4..]
                .copy_from_slice(&(target.wrapping_sub(end as u64) as u32).to_le_bytes());
        }
    }
    code
}

/// Caches most accesses, and now and then evicts a frame of data.
struct Fickle(Rng);

impl Observer for Fickle {
    fn access(&mut self, _: &Ram, _: &Access) -> Verdict {
        if self.0.u8(..4) == 0 { Verdict::Once } else { Verdict::Cache }
    }

    fn next_eviction(&mut self) -> Option<Frame> {
        (self.0.u8(..12) == 0).then(|| Frame(self.0.u32(50..56)))
    }
}

/// The state and the hash of RAM at each of a series of stops. Without a tiering, it steps.
fn history(seed: u64, tiering: Option<Tiering>) -> Vec<(State, u64)> {
    let (mut rng, mut guest) = (Rng::with_seed(seed), Guest::new());
    for (page, frame) in (0..).zip([40, 44, 42]) {
        guest.map(CODE + page * PAGE_SIZE as u64, Frame(frame), EXECUTABLE);
    }
    for number in 0..FUNCTIONS {
        guest.write(CODE + 0x10 + number * FUNCTION_SIZE, &function(number, &mut rng));
    }
    // l: call the first function; jmp l
    guest.write(CODE, b"\xe8\x0b\0\0\0\xeb\xf9");
    // Only some neighbouring pages are neighbouring frames.
    let map_data = |guest: &mut Guest, frames: [u32; 4]| {
        for (page, frame) in (0..).zip(frames) {
            guest.map(DATA + page * PAGE_SIZE as u64, Frame(frame), WRITABLE | pte::ACCESSED);
        }
    };
    map_data(&mut guest, [50, 51, 53, 55]);
    let registers = guest.cpu.registers_mut();
    (registers.rip, registers.gpr[RSP]) = (CODE, DATA + 0x3000 + 8 * rng.u64(..12));
    guest.cpu.set_tiering(tiering.unwrap_or_default());
    if seed.is_multiple_of(2) {
        guest.cpu.swap_check_form();
    }

    let (mut stops, mut observer) = (Vec::new(), Fickle(Rng::with_seed(seed)));
    for _ in 0..40 {
        for pointer in [RBX, RSI, R14] {
            let edge = DATA + rng.u64(1..3) * PAGE_SIZE as u64;
            guest.cpu.registers_mut().gpr[pointer] = edge - rng.u64(..0x180);
        }
        match rng.u8(..8) {
            0 => map_data(&mut guest, [rng.u32(50..53), rng.u32(50..53), 53, 55]),
            1 => guest.cpu.set_breakpoints([VirtAddr(guest.cpu.registers().rip)]),
            // The same byte again, which drops a page's code if it has been translated there.
            2 => {
                let (at, mut byte) = (CODE + rng.u64(..0x2400), [0]);
                guest.cpu.read_virtual(VirtAddr(at), &mut byte).unwrap();
                guest.write(at, &byte);
            }
            3 => guest.cpu.sweep_code(),
            _ => {}
        }
        let (cpu, limit) = (&mut guest.cpu, stops.len() as u64 * 8000 + rng.u64(1..8000));
        while cpu.count() < limit {
            let exit = match tiering {
                Some(_) => cpu.run(limit, &mut observer),
                None => cpu.step(&mut observer),
            };
            assert!(matches!(exit, Exit::Limit | Exit::Breakpoint), "seed {seed}: {exit:x?}");
        }
        assert_eq!(cpu.count(), limit);
        cpu.check_invariants();
        stops.push((cpu.state().clone(), cpu.memory_mut().fingerprint()));
    }
    stops
}

#[test]
fn random_programs_run_alike_in_every_tier() {
    for seed in 0..60 {
        let stepped = history(seed, None);
        for tiering in
            [Tiering::BlocksOnly, Tiering::WhenHot, Tiering::AtOnce, Tiering::AtOnceWithApertures]
        {
            let first = history(seed, Some(tiering)).iter().zip(&stepped).position(|(a, b)| a != b);
            assert_eq!(first, None, "seed {seed}, {tiering:?}");
        }
    }
}

/// The caller stays, and other code comes to lie where it jumps.
#[test]
fn a_direct_branch_follows_the_mapping_of_its_target() {
    let mut guest = Guest::new();
    guest.cpu.set_tiering(Tiering::AtOnce);
    guest.map(CODE, Frame(40), EXECUTABLE);
    guest.write(CODE, b"\xe9\xfb\x0f\0\0");
    for frame in [41, 42] {
        // mov al, frame; int3
        guest.cpu.memory_mut().write(Frame(frame).address(), &[0xb0, frame as u8, 0xcc]).unwrap();
    }
    for frame in [41, 41, 42, 42, 41] {
        guest.map(CODE + 0x1000, Frame(frame), EXECUTABLE);
        for _ in 0..3 {
            guest.cpu.registers_mut().rip = CODE;
            guest.cpu.run(u64::MAX, &mut relog_cpu::Unobserved);
            assert_eq!(guest.cpu.registers().gpr[0], u64::from(frame));
        }
    }
}

/// The caller changes after returns to it have become recent targets.
#[test]
fn a_return_comes_to_the_code_that_is_there_now() {
    let mut guest = Guest::new();
    guest.cpu.set_tiering(Tiering::AtOnce);
    guest.map(DATA, Frame(50), WRITABLE);
    guest.map(CODE + 0x1000, Frame(43), EXECUTABLE);
    // ret
    guest.write(CODE + 0x1000, b"\xc3");
    for (frame, value) in [(40, 1), (40, 2), (41, 3), (40, 4)] {
        guest.map(CODE, Frame(frame), EXECUTABLE);
        // call the next page; mov al, value; int3
        guest.write(CODE, &[0xe8, 0xfb, 0x0f, 0, 0, 0xb0, value, 0xcc]);
        guest.set_word(Frame(50).address(), CODE + 5);
        for (rip, rsp) in [(CODE + 0x1000, DATA), (CODE, DATA + 8), (CODE, DATA + 8)] {
            let registers = guest.cpu.registers_mut();
            (registers.rip, registers.gpr[RSP], registers.gpr[0]) = (rip, rsp, 0);
            guest.cpu.run(u64::MAX, &mut relog_cpu::Unobserved);
            assert_eq!(guest.cpu.registers().gpr[0], u64::from(value));
        }
    }
}
