//! A stand-in for the dynamic loader's list of libraries.
//!
//! Debuggers follow the program's `DT_DEBUG` entry to a `struct r_debug`, and that to a chain of
//! `struct link_map`. The last moments of a process do not touch those, so a slice lacks them.

use relog_cpu::VirtAddr;
use relog_introspect::Process;

use super::memory::AddressSpace;
use crate::Files;

/// In the kernel's half, where no process has memory.
const SUBSTITUTE: u64 = 0xffff_8000_0000_0000;
/// Both structs are five words long, as far as debuggers know.
const NODE: u64 = 40;
const R_MAP: u64 = 8;
const L_NAME: u64 = 8;
const L_NEXT: u64 = 24;
const MAX_LIBRARIES: usize = 10_000;

/// The bytes to add, unless the real list is whole or the program is not at hand.
pub fn substitute(
    space: &AddressSpace,
    process: &Process,
    files: &mut Files,
) -> Option<[(VirtAddr, Vec<u8>); 2]> {
    let mut modules = files.modules(process);
    modules.sort_by_key(|module| !module.is_program);
    let slot = modules.first().filter(|module| module.is_program)?.debug_slot()?;
    if is_whole(space, slot).is_some() {
        return None;
    }

    let node = |index: usize| SUBSTITUTE + NODE * (1 + index as u64);
    let mut words = vec![1, node(0), 0, 0, 0];
    let mut names = Vec::new();
    for (index, module) in modules.iter().enumerate() {
        let next = if index + 1 < modules.len() { node(index + 1) } else { 0 };
        let previous = index.checked_sub(1).map_or(0, node);
        words.extend([
            module.bias,
            node(modules.len()) + names.len() as u64,
            module.dynamic(),
            next,
            previous,
        ]);
        if index > 0 {
            names.extend(module.path().as_os_str().as_encoded_bytes());
        }
        names.push(0);
    }
    let list = words.iter().flat_map(|word| word.to_le_bytes()).chain(names).collect();
    Some([(VirtAddr(slot), SUBSTITUTE.to_le_bytes().into()), (VirtAddr(SUBSTITUTE), list)])
}

fn is_whole(space: &AddressSpace, slot: u64) -> Option<()> {
    let field = |base: u64, offset| space.word(base.checked_add(offset)?);
    let mut node = field(space.word(slot)?, R_MAP)?;
    for _ in 0..MAX_LIBRARIES {
        if node == 0 {
            return Some(());
        }
        let name = field(node, L_NAME)?;
        (name..u64::MAX).map(|at| space.byte(at)).find(|byte| matches!(byte, None | Some(0)))??;
        node = field(node, L_NEXT)?;
    }
    None
}
