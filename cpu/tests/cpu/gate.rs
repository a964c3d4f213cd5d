//! System calls that stay in translated code end as those do that the caller delivers.

use crate::guest::{CODE, EXECUTABLE, Guest};
use relog_cpu::bits::{efer, flags, pte};
use relog_cpu::{Cpu, Exit, Frame, Gate, State, System, Tiering, Trap, Unobserved};

const KERNEL: u64 = 0xffff_8000_0000_0000;
/// `l: add eax, 0x1f3d5b79; paddd xmm1, xmm0; syscall; adc ebx, r11d; dec edx; jnz l; ud2`
const CALLS: &[u8] =
    b"\x05\x79\x5b\x3d\x1f\x66\x0f\xfe\xc8\x0f\x05\x44\x11\xdb\xff\xca\x75\xee\x0f\x0b";
/// `swapgs; adc esi, r11d; add r14, rcx; xor r11, rdi; swapgs; sysretq`
const HANDLER: &[u8] = b"\x0f\x01\xf8\x44\x11\xde\x49\x01\xce\x49\x31\xfb\x0f\x01\xf8\x48\x0f\x07";
const ROUNDS: u64 = 200;

/// A guest whose kernel flips these flags at each return.
fn guest(tiering: Tiering, flipped: u64) -> Cpu {
    let mut guest = Guest::new();
    guest.map(CODE, Frame(40), EXECUTABLE);
    guest.map(KERNEL, Frame(41), pte::PRESENT);
    guest.write(CODE, CALLS);
    guest.write(KERNEL, HANDLER);
    let mut cpu = guest.cpu;
    cpu.set_tiering(tiering);
    cpu.set_system(System {
        efer: cpu.system().efer | efer::SCE,
        star: 0x0023_0010 << 32,
        lstar: KERNEL,
        fmask: flags::IF | flags::DF | flags::TF | flags::CF,
        kernel_gs_base: 0x1234,
        ..cpu.system().clone()
    });
    let registers = cpu.registers_mut();
    (registers.rip, registers.rflags) = (CODE, flags::FIXED | flags::IF);
    (registers.gpr[2], registers.gpr[7], registers.ymm[0]) = (ROUNDS, flipped, [3; 32]);
    cpu
}

/// How a guest ended, and the flags of its calls.
#[derive(Debug, PartialEq)]
struct Ending {
    exit: Exit,
    state: State,
    counts: [u64; 2],
    calls: Vec<u8>,
}

/// Runs to the first exception, and returns how many calls were exits. They get the `imposed` flags.
fn run(
    cpu: &mut Cpu,
    imposed: Option<&[u8]>,
    stretch: impl Fn(&mut Cpu, &mut Gate) -> Exit,
) -> (Ending, u64) {
    let (mut calls, mut exits) = (Vec::new(), 0);
    let exit = loop {
        let mut gate = imposed.map_or(Gate::noting(), |it| Gate::imposing(&it[calls.len()..]));
        let exit = stretch(cpu, &mut gate);
        calls.extend(gate.calls());
        match exit {
            Exit::Trap(Trap::Syscall) => {
                imposed.inspect(|flags| cpu.set_arithmetic_flags(flags[calls.len()]));
                calls.push(cpu.arithmetic_flags());
                cpu.deliver(Trap::Syscall, &mut Unobserved).unwrap();
                exits += 1;
            }
            Exit::Limit | Exit::Returned => {}
            exit => break exit,
        }
    };
    let counts = [cpu.count(), cpu.kernel_count()];
    (Ending { exit, state: cpu.state().clone(), counts, calls }, exits)
}

#[test]
fn crossings_change_nothing_but_the_number_of_exits() {
    let given: Vec<u8> = (0..ROUNDS).map(|round| (round * 37) as u8 & 0xdd).collect();
    let flips = [0, flags::ARITHMETIC | flags::DF | flags::ID | flags::RF, flags::TF, flags::AC];
    for tiering in [Tiering::BlocksOnly, Tiering::AtOnce, Tiering::AtOnceWithApertures] {
        for (flipped, imposed) in flips.iter().flat_map(|&it| [(it, None), (it, Some(&*given))]) {
            let plain = |cpu: &mut Cpu, _: &mut Gate| cpu.run(u64::MAX, &mut Unobserved);
            let (expected, _) = run(&mut guest(tiering, flipped), imposed, plain);
            for length in [1, 7, 100, 1 << 20] {
                let across = |cpu: &mut Cpu, gate: &mut Gate| {
                    cpu.run_across(cpu.count() + length, gate, &mut Unobserved)
                };
                let (ending, exits) = run(&mut guest(tiering, flipped), imposed, across);
                assert_eq!(ending, expected, "{tiering:?}, {flipped:#x}, {length}");
                if flipped & (flags::TF | flags::AC) == 0 {
                    assert_eq!(ending.calls.len() as u64, ROUNDS);
                    assert!(length < 100 || exits < ROUNDS / 20, "{exits} exits");
                }
            }
        }
    }
}
