//! The tracker on memory that is a random web of pointers. Real kernels are in the end-to-end tests.

use relog_cpu::Cpu;

use super::*;
use crate::image::profile::{Hooks, Offsets, RedBlackTree, Variables};
use crate::{Change, ProcessTable};

const RAM: u64 = 8192;
const DIRECT_MAP: u64 = 0xffff_8880_0000_0000;

fn word(rng: &mut fastrand::Rng) -> u64 {
    let pointer = DIRECT_MAP + rng.u64(..RAM);
    match rng.u8(..16) {
        0 => rng.u64(..),
        1 => [0, 1, u64::MAX, 1 << 63][rng.usize(..4)],
        2 => pointer,
        // A maple tree's node.
        3..8 => pointer & !0xff | rng.u64(1..4) << 3,
        _ => pointer & !7,
    }
}

fn profile(rng: &mut fastrand::Rng) -> Profile {
    let mut variable = || DIRECT_MAP + 8 * rng.u64(..RAM / 8);
    let variables = Variables {
        init_task: variable(),
        per_cpu_offset: variable(),
        vmemmap_base: Some(variable()),
        monotonic_clock: Some(variable()),
        ..Variables::default()
    };
    Profile {
        offsets: Offsets::new(|path| {
            Some(if path.ends_with(".slot") { 128 } else { 8 * rng.u32(..16) })
        })
        .unwrap(),
        variables,
        hooks: Hooks { new_task: 0, exit: 1, signal_handled: Some(2), core_dump: Some(3) },
        image_base: 0xffff_ffff_8000_0000,
        page_struct_size: rng.u32(..2) * 64,
        stack_size: Some(word(rng)),
        red_black_tree: RedBlackTree::find(|_| Some(8 * rng.u32(..16))).filter(|_| rng.bool()),
    }
}

#[test]
fn hostile_memory_ends_every_loop_and_yields_consistent_events() {
    let mut cpu = Cpu::new(relog_cpu::Profile::host(), RAM).unwrap();
    let (mut processes, mut mappings) = (0, 0);
    for seed in 0..200 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (mut tracker, mut events) = (Tracker::new(profile(rng)), Vec::new());
        for step in 0..20 {
            for _ in 0..if step == 0 { RAM } else { 100 } {
                cpu.memory_mut().write(PhysAddr(8 * rng.u64(..RAM / 8)), &word(rng).to_le_bytes());
            }
            let gpr = std::array::from_fn(|_| word(rng));
            let mut registers = Registers { gpr, rip: rng.u64(..4), ..Registers::default() };
            if step == 0 {
                tracker.start(cpu.ram(), &mut events);
            }
            assert!(tracker.breakpoint(cpu.ram(), &registers, &mut events));
            tracker.user_return(cpu.ram(), &registers, &mut events);
            registers.gpr[gpr::RAX] = rng.u64(9..13);
            tracker.system_call(&registers);
            tracker.user_return(cpu.ram(), &registers, &mut events);
        }

        let mut table = ProcessTable::default();
        for event in &events {
            table.apply(0, event);
            assert!(table.get(event.process).is_some(), "seed {seed}: {event:?} has no process");
            processes += usize::from(matches!(event.change, Change::Started { .. }));
            if let Change::Mappings { range, mappings: new } = &event.change {
                assert!(
                    new.iter().all(|mapping| range.contains(&mapping.range.start)),
                    "seed {seed}"
                );
                mappings += new.len();
            }
        }
    }
    assert!(processes > 100 && mappings > 100, "{processes} processes, {mappings} mappings");
}
