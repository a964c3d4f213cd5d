//! The part of a check that covers system registers, MSRs and device registers.
//!
//! There are over a hundred of them, and an idle guest logs a check every second. So they are not
//! listed, but summed into [`Bucket`]s as pages are: one bucket can name one register that differs.

use std::collections::HashMap;
use std::fmt::Arguments;

use relog_cpu::{Bucket, Frame, System};
use relog_devices::Board;
use relog_recording::wire::{ToWire, v2};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Vm;

/// Hashes of the system registers and of the devices' registers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SystemCheck {
    /// The wrapping sum of their hashes.
    pub(crate) fingerprint: u64,
    /// A register falls into a bucket by its number in the format's list.
    pub(crate) buckets: Vec<Bucket>,
}

impl SystemCheck {
    /// The check of `vm`, with this many buckets, or as many as the format allows.
    pub(crate) fn new(vm: &Vm, buckets: usize) -> Self {
        let buckets = vec![Bucket::default(); buckets.min(v2::MOST_SYSTEM_BUCKETS)];
        let mut check = Self { fingerprint: 0, buckets };
        let mut number = 0;
        visit_registers(vm, &mut |_, value| {
            check.add(number, xxh3_64_with_seed(value, number.into()));
            number += 1;
        });
        check
    }

    fn add(&mut self, number: u32, hash: u64) {
        self.fingerprint = self.fingerprint.wrapping_add(hash);
        if let Some(index) = (number as usize).checked_rem(self.buckets.len()) {
            self.buckets[index] += Bucket::of(Frame(number), hash);
        }
    }

    /// Names the registers in which `vm` differs from this check. It is empty only if none does.
    pub fn differences(&self, vm: &Vm) -> Vec<String> {
        let found = Self::new(vm, self.buckets.len());
        let mut names = Vec::new();
        visit_registers(vm, &mut |name, _| names.push(name.to_string()));
        let differing = Bucket::differences(&self.buckets, &found.buckets, names.len());
        let name = |number: &Frame| names[number.0 as usize].clone();
        let mut named: Vec<_> = differing.iter().flatten().map(name).collect();
        match differing.len() - named.len() {
            0 if named.is_empty() && found != *self => {
                named.push("the system or device registers".into());
            }
            0 => {}
            shared => named.push(format!("at least {} system or device registers", 2 * shared)),
        }
        named
    }
}

/// Names the registers in which `vm` differs from a stored `system` and `board`.
pub(crate) fn differing_registers(system: &System, board: &Board, vm: &Vm) -> Vec<String> {
    let mut stored = HashMap::new();
    visit_parts(system, board, vm.time(), &mut |name, value| {
        stored.insert(name.to_string(), value.to_vec());
    });
    let mut differing = Vec::new();
    visit_registers(vm, &mut |name, value| {
        let name = name.to_string();
        if stored.remove(&name).as_deref() != Some(value) {
            differing.push(name);
        }
    });
    if !stored.is_empty() {
        differing.push("the set of devices".into());
    }
    differing
}

fn visit_registers(vm: &Vm, visit: &mut dyn FnMut(Arguments, &[u8])) {
    visit_parts(vm.cpu.system(), &vm.board, vm.time(), visit);
}

fn visit_parts(system: &System, board: &Board, time: u64, visit: &mut dyn FnMut(Arguments, &[u8])) {
    // A timer that is due expires when the board is next asked, which the recorder may have done
    // at this point and a replay not. The guest cannot tell, and neither must a check.
    let mut board = board.clone();
    board.advance(time);
    v2::visit_system_registers(&system.to_wire(), &board.state().to_wire(), visit);
}
