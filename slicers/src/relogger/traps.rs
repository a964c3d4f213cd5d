//! What the player can be left to find out about a trap.

use iced_x86::{InstructionInfoFactory, OpAccess};
use relog_cpu::bits::{page_fault, vector};
use relog_cpu::{Cpu, Exception, Trap};
use relog_recording::Level;

/// The bytes of a vector register.
const WIDEST_STORE: usize = 32;

/// Whether the player's processor comes to a trap by itself, rather than being stopped for it.
/// A process slice maps its pages with all rights, and has no debug registers, so it takes their
/// exceptions like interrupts.
pub(super) fn is_raised(trap: Trap, level: Level) -> bool {
    match trap {
        Trap::Interrupt(_) | Trap::Switch(_) => false,
        Trap::Exception(
            Exception { vector: vector::PAGE_FAULT, .. }
            | Exception { vector: vector::DEBUG, error: 1.., .. },
        ) => level == Level::Machine,
        _ => true,
    }
}

/// Whether the instruction that raised `exception` may have reported a store that it did not make.
/// If not, the latest stores stand, and a debugger finds them on the stack of a crash.
pub(super) fn may_have_begun_store(cpu: &Cpu, exception: Exception) -> bool {
    let Some(instruction) = cpu.next_instruction() else { return true };
    let mut factory = InstructionInfoFactory::new();
    let mut stores = factory.info(&instruction).used_memory().iter().filter(|operand| {
        !matches!(operand.access(), OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
    });
    match (stores.next(), stores.next()) {
        (None, _) => false,
        // One small store that faults was never reported, unless it began on the page before.
        (Some(store), None) if (1..=WIDEST_STORE).contains(&store.memory_size().size()) => {
            exception.vector != vector::PAGE_FAULT
                || exception.error & page_fault::WRITE == 0
                || exception.address.offset() == 0 && exception.address.0 != 0
        }
        _ => true,
    }
}
