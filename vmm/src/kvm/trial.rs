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

/// Runs a few instructions in ring 0 and one in ring 3. It leaves the processor as it was.
pub(super) fn run(sandbox: &mut Sandbox, cpu: &mut Cpu) -> Result<(), Error> {
    let rflags = flags::FIXED | flags::IF | flags::ID;
    let trial = Registers { rip: CODE.0, rflags, ..Registers::default() };
    let guest = std::mem::replace(cpu.registers_mut(), trial);
    let stop = make_system_call(sandbox, cpu);
    let after = std::mem::replace(cpu.registers_mut(), guest);
    match stop? {
        Stop::Syscall if after.gpr[R11] == rflags => Ok(()),
        stop => Err(failed("trying a system call")(io::Error::other(format!(
            "it ended as {stop:?}, with the flags {:#x}",
            after.gpr[R11]
        )))),
    }
}

fn make_system_call(sandbox: &mut Sandbox, cpu: &mut Cpu) -> Result<Stop, Error> {
    let (mut tree, monitor) = (Tree::default(), &mut sandbox.monitor);
    let (root, entry, page) = (tree.root(monitor), tree.reach(monitor, CODE), monitor.new_table());
    monitor.write(page, SYSCALL);
    monitor.write(entry, page.0 | READABLE);
    sandbox.rewrite(&[entry], root)?;
    for _ in 0..ATTEMPTS {
        let now = Instant::now();
        sandbox.timer.set(now, now + PATIENCE).map_err(failed("setting a timer"))?;
        match sandbox.run(cpu, root)? {
            Stop::Kicked => {}
            stop => return Ok(stop),
        }
    }
    Ok(Stop::Kicked)
}
