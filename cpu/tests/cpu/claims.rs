//! The processor keeps off what another thread's burst has claimed.

use crate::guest::{CODE, DATA, EXECUTABLE, Guest, WRITABLE};
use relog_cpu::bits::{pte, vector};
use relog_cpu::gpr::{RAX, RDI, RSI};
use relog_cpu::{Borrower, Contention, Exit, Frame, PhysAddr, Right, Trap, Unobserved};

const INT3: Exit = Exit::Trap(Trap::Software { vector: vector::BREAKPOINT, length: 1 });
/// `mov rax, [rdi]`, `mov [rdi], rax` and `movsq`, each before an `int3`.
const LOAD: &[u8] = b"\x48\x8b\x07\xcc";
const STORE: &[u8] = b"\x48\x89\x07\xcc";
const COPY: &[u8] = b"\x48\xa5\xcc";
const CLAIMED: Frame = Frame(50);

fn worker() -> Borrower {
    Borrower::new(1).unwrap()
}

/// A guest whose `rdi` points into the claimed frame, and the address of that page's entry.
fn guest(code: &[u8]) -> (Guest, PhysAddr) {
    let mut guest = Guest::new();
    guest.map(CODE, Frame(40), EXECUTABLE);
    let entry = guest.map(DATA, CLAIMED, WRITABLE);
    guest.write(CODE, code);
    (guest, entry)
}

/// Runs the code from its start, and says what stopped it.
fn run(guest: &mut Guest, address: u64) -> Option<Contention> {
    let registers = guest.cpu.registers_mut();
    (registers.rip, registers.gpr[RDI]) = (CODE, address);
    let exit = guest.cpu.run(u64::MAX, &mut Unobserved);
    guest.cpu.check_invariants();
    let contention = guest.cpu.memory_mut().take_contention();
    assert_eq!(exit, if contention.is_some() { Exit::Stopped } else { INT3 });
    contention
}

fn enforce(guest: &mut Guest, frame: Frame, right: Right) {
    guest.cpu.memory_mut().set_claim(worker(), frame, Some(right));
    guest.cpu.memory_mut().enforce_claims(worker());
}

#[test]
fn an_access_stops_only_while_a_claim_that_conflicts_is_enforced() {
    let stopped = Some(Contention::Frame(CLAIMED, worker().into()));
    let cases = [
        (LOAD, Right::Read, None),
        (LOAD, Right::Write, stopped),
        (STORE, Right::Read, stopped),
        (STORE, Right::Write, stopped),
    ];
    for (code, right, expected) in cases {
        let (mut guest, _) = guest(code);
        assert_eq!(run(&mut guest, DATA), None);
        enforce(&mut guest, CLAIMED, right);
        for _ in 0..2 {
            assert_eq!(run(&mut guest, DATA), expected);
            guest.cpu.memory_mut().relax_claims(worker());
            assert_eq!(run(&mut guest, DATA), None);
            guest.cpu.memory_mut().enforce_claims(worker());
        }
    }
}

#[test]
fn a_stopped_instruction_has_set_no_bit_in_a_page_table() {
    let (mut guest, _) = guest(COPY);
    let source = guest.map(DATA + 0x1000, Frame(51), WRITABLE);
    guest.cpu.registers_mut().gpr[RSI] = DATA + 0x1000;
    let before = guest.cpu.memory_mut().fingerprint();
    enforce(&mut guest, CLAIMED, Right::Read);
    assert!(run(&mut guest, DATA).is_some());
    assert_eq!((guest.cpu.count(), guest.cpu.memory_mut().fingerprint()), (0, before));

    guest.cpu.memory_mut().set_claim(worker(), CLAIMED, None);
    assert_eq!(run(&mut guest, DATA), None);
    assert_ne!(guest.cpu.ram().word(source).unwrap() & pte::ACCESSED, 0);
}

#[test]
fn a_claimed_table_may_gain_entries_but_not_change_them() {
    let (mut guest, entry) = guest(STORE);
    let (table, empty) = (DATA + 0x1000, entry.offset() as u64 + 16);
    guest.map(table, entry.frame(), WRITABLE);
    guest.cpu.registers_mut().gpr[RAX] = Frame(52).address().0 | WRITABLE;
    enforce(&mut guest, entry.frame(), Right::Walk);
    assert_eq!(run(&mut guest, table + empty), None);
    assert!(run(&mut guest, table + empty).is_some());
}

#[test]
fn a_fingerprint_can_leave_out_what_is_being_written_and_a_device_trespasses_there() {
    let ((mut one, _), (mut other, _)) = (guest(LOAD), guest(LOAD));
    other.set_word(CLAIMED.address(), 7);
    enforce(&mut other, CLAIMED, Right::Write);
    let excluded = other.cpu.memory().frames_being_written();
    assert_eq!(excluded, vec![CLAIMED..Frame(51)]);
    let hash = |guest: &mut Guest| guest.cpu.memory_mut().fingerprint_without(&excluded);
    assert_eq!(hash(&mut one), hash(&mut other));
    other.set_word(Frame(51).address(), 7);
    assert_ne!(hash(&mut one), hash(&mut other));

    assert_eq!(other.cpu.memory().trespass(), None);
    other.cpu.memory_mut().lend_to_devices(&mut Unobserved).will_write(CLAIMED.address(), 1);
    assert_eq!(other.cpu.memory().trespass(), Some(CLAIMED));
}
