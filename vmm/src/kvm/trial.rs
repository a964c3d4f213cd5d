//! Tries the sandbox before a guest depends on it. Some hosts make a vCPU and refuse to run it.

use std::io;
use std::time::{Duration, Instant};

use relog_cpu::bits::flags;
use relog_cpu::gpr::R11;
use relog_cpu::{Cpu, Registers, VirtAddr};

use super::sandbox::{Sandbox, Stop, failed};
use super::tables::{READABLE, Tree};
use crate::Error;

const CODE: VirtAddr = VirtAddr(1 << 20);
/// It copies the flags to `r11`.
const SYSCALL: u64 = u16::from_le_bytes(*b"\x0f\x05") as u64;
/// The host may take the processor away for any time, so one late answer proves nothing.
const ATTEMPTS: usize = 5;
const PATIENCE: Duration = Duration::from_secs(1);

/// Runs a few instructions in ring 0 and one in ring 3, and returns the shortest time that the latter
/// took. It leaves the processor as it was.
pub(super) fn run(sandbox: &mut Sandbox, cpu: &mut Cpu) -> Result<Duration, Error> {
    let rflags = flags::FIXED | flags::IF | flags::ID;
    let trial = Registers { rip: CODE.0, rflags, ..Registers::default() };
    let guest = std::mem::replace(cpu.registers_mut(), trial);
    let outcome = make_system_calls(sandbox, cpu);
    let after = std::mem::replace(cpu.registers_mut(), guest);
    match outcome? {
        (Stop::Syscall, trip) if after.gpr[R11] == rflags => Ok(trip),
        (stop, _) => Err(failed("trying a system call")(io::Error::other(format!(
            "it ended as {stop:?}, with the flags {:#x}",
            after.gpr[R11]
        )))),
    }
}

fn make_system_calls(sandbox: &mut Sandbox, cpu: &mut Cpu) -> Result<(Stop, Duration), Error> {
    let (mut tree, monitor) = (Tree::default(), &mut sandbox.monitor);
    let (root, entry, page) = (tree.root(monitor), tree.reach(monitor, CODE), monitor.new_table());
    monitor.write(page, SYSCALL);
    monitor.write(entry, page.0 | READABLE);
    sandbox.rewrite(&[entry], root)?;
    let (mut outcome, start) = ((Stop::Kicked, PATIENCE), cpu.registers().clone());
    for _ in 0..ATTEMPTS {
        let (now, before) = (Instant::now(), std::mem::replace(cpu.registers_mut(), start.clone()));
        sandbox.timer.set(now, now + PATIENCE).map_err(failed("setting a timer"))?;
        match sandbox.run(cpu, root)? {
            Stop::Kicked => *cpu.registers_mut() = before,
            stop => outcome = (stop, outcome.1.min(now.elapsed())),
        }
    }
    Ok(outcome)
}
