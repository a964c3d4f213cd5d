//! Any bytes as code, in either mode. Running them in blocks, in regions and one by one must end the same way.

#![no_main]

use libfuzzer_sys::fuzz_target;
use relog_cpu::bits::pte;
use relog_cpu::{Cpu, Exit, PhysAddr, Profile, State, System, Tiering, Unobserved};

const RAM_SIZE: u64 = 256 << 10;
const TABLES: u64 = 0x1000;
const DATA: u64 = 0x2_0000;
/// Near the end of a page, so that instructions straddle it.
const CODE: u64 = 0x1_0fe0;
const INSTRUCTIONS: u64 = 200;

fn processor(kernel: bool, code: &[u8]) -> Cpu {
    let mut cpu = Cpu::new(Profile::host(), RAM_SIZE).unwrap();
    let rights = pte::PRESENT | pte::WRITABLE | pte::USER;
    // One large page, most of which is not RAM.
    for (level, entry) in (0..).zip([TABLES + 0x1000, TABLES + 0x2000, pte::LARGE]) {
        let at = PhysAddr(TABLES + level * 0x1000);
        cpu.memory_mut().write(at, &(entry | rights).to_le_bytes()).unwrap();
    }
    cpu.memory_mut().write(PhysAddr(CODE), code).unwrap();
    let mut state = State { system: System::user(PhysAddr(TABLES)), ..State::default() };
    if kernel {
        let System { cs, ss, .. } = System::kernel(PhysAddr(TABLES));
        (state.system.cs, state.system.ss) = (cs, ss);
    }
    state.registers.gpr = std::array::from_fn(|number| DATA + 0x7fc * number as u64);
    state.registers.rip = CODE;
    cpu.set_state(state);
    cpu
}

/// Goes on past every fault, one byte further.
fn outcome(mut cpu: Cpu, run: fn(&mut Cpu) -> Exit) -> (Vec<Exit>, State, u64) {
    let mut exits = Vec::new();
    while cpu.count() < INSTRUCTIONS && exits.len() < 8 {
        let exit = run(&mut cpu);
        match exit {
            Exit::Limit => continue,
            Exit::Read(_) => cpu.supply(DATA),
            Exit::Trap(_) => {
                cpu.dismiss_trap();
                cpu.registers_mut().rip = cpu.registers().rip.wrapping_add(1);
            }
            _ => {}
        }
        exits.push(exit);
    }
    (exits, cpu.state().clone(), cpu.memory_mut().fingerprint())
}

fuzz_target!(|input: &[u8]| {
    let Some((mode, code)) = input[..input.len().min(128)].split_first() else { return };
    let start = || processor(mode % 2 == 1, code);
    let in_blocks = outcome(start(), |cpu| cpu.run(INSTRUCTIONS, &mut Unobserved));
    for tiering in [Tiering::AtOnce, Tiering::AtOnceWithApertures] {
        let mut bound = start();
        bound.set_tiering(tiering);
        assert_eq!(in_blocks, outcome(bound, |cpu| cpu.run(INSTRUCTIONS, &mut Unobserved)));
    }
    assert_eq!(in_blocks, outcome(start(), |cpu| cpu.step(&mut Unobserved)));
});
