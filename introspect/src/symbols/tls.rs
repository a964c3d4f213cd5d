//! Where a thread keeps a module's thread-local variables.
//!
//! Live debuggers ask the C library's `libthread_db`, which reads structures that a slice lacks.
//! This follows the ABI instead, and so reads only what the module's own code reads.

use object::{Object, ObjectSymbol, ObjectSymbolTable, RelocationFlags, RelocationTarget, elf};

use super::Module;

/// The size of an entry in glibc's dynamic thread vector.
const DTV_ENTRY: u64 = 16;
/// The entry of a block that the thread has not used yet.
const UNALLOCATED: u64 = u64::MAX;

/// The address of `module`'s block in the thread with `fs_base`. `word` reads the process's memory.
pub fn tls_block(module: &Module, fs_base: u64, word: impl Fn(u64) -> Option<u64>) -> Option<u64> {
    let segment = module.elf.tls?;
    if fs_base == 0 {
        return None;
    }
    if module.is_program {
        // The program's block lies just below the thread pointer, aligned as in the file.
        let misalignment = segment.address % segment.alignment;
        let end = segment.memory_size.checked_add(misalignment)?;
        let distance = end.checked_next_multiple_of(segment.alignment)? - misalignment;
        return fs_base.checked_sub(distance);
    }
    module.elf.with_tables(|file| {
        file.dynamic_relocations()?.find_map(|(slot, relocation)| {
            let RelocationFlags::Elf { r_type } = relocation.flags() else { return None };
            if ![elf::R_X86_64_TPOFF64, elf::R_X86_64_DTPMOD64].contains(&r_type) {
                return None;
            }
            let variable = match relocation.target() {
                RelocationTarget::Symbol(index) => {
                    let symbol = file.dynamic_symbol_table()?.symbol_by_index(index).ok()?;
                    (!symbol.is_undefined()).then(|| symbol.address())?
                }
                _ => 0,
            };
            let value = word(slot.wrapping_add(module.bias)).filter(|&value| value != 0)?;
            if r_type == elf::R_X86_64_TPOFF64 {
                let offset = variable.wrapping_add_signed(relocation.addend());
                Some(fs_base.wrapping_add(value).wrapping_sub(offset))
            } else {
                let vector = word(fs_base.wrapping_add(8))?;
                let block = word(vector.wrapping_add(value.wrapping_mul(DTV_ENTRY)))?;
                (block != 0 && block != UNALLOCATED).then_some(block)
            }
        })
    })
}
