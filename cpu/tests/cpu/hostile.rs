//! Arbitrary bytes run as code, in both modes, without harm and with the same result however they run.

use crate::generate;
use crate::guest::{CODE, DATA, EXECUTABLE, Guest, ROOT, WRITABLE};
use fastrand::Rng;
use relog_cpu::bits::pte;
use relog_cpu::{Exit, Frame, PAGE_SIZE, State, System, Tiering, Unobserved};

/// Runs random code, skipping a byte after each trap, and returns the state that it leaves.
/// Without a tiering, it steps.
fn outcome(seed: u64, tiering: Option<Tiering>) -> (State, u64) {
    let (mut rng, mut guest) = (Rng::with_seed(seed), Guest::new());
    let mut page = [0; PAGE_SIZE];
    for (address, frame, rights) in [
        (CODE, 40, EXECUTABLE | pte::WRITABLE),
        (CODE + 0x1000, 42, EXECUTABLE),
        (DATA, 44, WRITABLE),
    ] {
        rng.fill(&mut page);
        guest.map(address, Frame(frame), rights);
        guest.write(address, &page);
    }
    // The code can rewrite itself and its page tables, and reach past the end of RAM.
    let table = guest.map(DATA + 0x1000, Frame(40), WRITABLE).frame();
    guest.map(DATA + 0x2000, if rng.bool() { table } else { Frame(1 << 20) }, WRITABLE);
    let (cpu, stepped) = (&mut guest.cpu, tiering.is_none());
    cpu.set_tiering(tiering.unwrap_or_default());
    for _ in 0..300 {
        cpu.set_system(System {
            cs: if seed.is_multiple_of(2) { 0x33 } else { 0x10 },
            ..System::user(ROOT)
        });
        *cpu.registers_mut() = generate::registers(&mut rng);
        cpu.registers_mut().rip = CODE + rng.u64(..0x2000);
        let limit = cpu.count() + 200;
        while cpu.count() < limit {
            match if stepped { cpu.step(&mut Unobserved) } else { cpu.run(limit, &mut Unobserved) }
            {
                Exit::Read(_) => cpu.supply(seed),
                Exit::Trap(trap) => {
                    _ = cpu.deliver(trap, &mut Unobserved);
                    break;
                }
                _ => {}
            }
        }
        cpu.check_invariants();
    }
    (cpu.state().clone(), cpu.count() ^ cpu.memory_mut().fingerprint())
}

#[test]
fn random_bytes_run_alike_in_blocks_regions_and_steps() {
    for seed in 0..300 {
        let stepped = outcome(seed, None);
        for tiering in [Tiering::BlocksOnly, Tiering::AtOnce, Tiering::AtOnceWithApertures] {
            assert!(outcome(seed, Some(tiering)) == stepped, "seed {seed}, {tiering:?}");
        }
    }
}
