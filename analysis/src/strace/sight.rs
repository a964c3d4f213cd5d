//! What a tracer saw of the machine at one stop, for another to see later.

use std::cell::RefCell;
use std::collections::BTreeMap;

use relog_cpu::{Registers, VirtAddr, gpr};
use relog_introspect::abi::{self, ARGUMENTS};
use relog_introspect::io::IoProfile;
use relog_introspect::strace::ReadMemory;
use relog_introspect::{ProcessId, Text};
use relog_replay::Replay;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) struct Sight {
    rip: u64,
    rax: u64,
    arguments: [u64; 6],
    /// The known bytes of each read, by its address and length.
    reads: BTreeMap<(u64, usize), Vec<u8>>,
    descriptors: BTreeMap<u32, Text>,
}

impl Sight {
    /// Notes what `look` reads of a process, and what the descriptors are that it names.
    pub fn of(
        replay: &Replay,
        process: ProcessId,
        profile: Option<&IoProfile>,
        look: impl FnOnce(&Registers, ReadMemory) -> Vec<u32>,
    ) -> Self {
        let (registers, reads) = (replay.cpu().registers(), RefCell::new(BTreeMap::new()));
        let numbers = look(registers, &|at, bytes| {
            let tables = replay.page_tables(process).filter(|_| !at.is_high());
            let known = tables.map_or(0, |tables| replay.read(tables, at, bytes));
            if known > 0 {
                reads.borrow_mut().insert((at.0, bytes.len()), bytes[..known].to_vec());
            }
            known
        });
        let describe = |number| {
            let view = profile?.view(replay.cpu().ram(), Some(replay.known()));
            Some((number, view.describe(view.file(number)?)?.text()))
        };
        Self {
            rip: registers.rip,
            rax: registers.gpr[gpr::RAX],
            arguments: abi::arguments(registers),
            reads: reads.into_inner(),
            descriptors: numbers.into_iter().filter_map(describe).collect(),
        }
    }

    /// Those that have to do with system calls.
    pub fn registers(&self) -> Registers {
        let mut registers = Registers { rip: self.rip, ..Registers::default() };
        registers.gpr[gpr::RAX] = self.rax;
        for (index, value) in ARGUMENTS.into_iter().zip(self.arguments) {
            registers.gpr[index] = value;
        }
        registers
    }

    /// Like [`ReadMemory`].
    pub fn read(&self, at: VirtAddr, bytes: &mut [u8]) -> usize {
        let known = self.reads.get(&(at.0, bytes.len())).map_or(&[][..], Vec::as_slice);
        bytes.iter_mut().zip(known).map(|(byte, known)| *byte = *known).count()
    }

    pub fn descriptor(&self, number: u32) -> Option<(u32, Text)> {
        Some((number, self.descriptors.get(&number)?.clone()))
    }
}
