//! An aperture allows just what the page tables do, and hides no write.

use crate::guest::{CODE, DATA, EXECUTABLE, Guest, READ_ONLY, WRITABLE};
use relog_cpu::bits::vector;
use relog_cpu::gpr::{RAX, RDI};
use relog_cpu::{Exit, Frame, Tiering, Trap, Unobserved};

/// `mov rax, [rdi + 8]; int3`
const LOAD: &[u8] = b"\x48\x8b\x47\x08\xcc";
/// `inc qword [rdi + 8]; int3`
const INCREMENT: &[u8] = b"\x48\xff\x47\x08\xcc";

fn guest(code: &[u8]) -> Guest {
    let mut guest = Guest::new();
    guest.cpu.set_tiering(Tiering::AtOnceWithApertures);
    guest.map(CODE, Frame(40), EXECUTABLE);
    guest.map(DATA, Frame(50), WRITABLE);
    guest.write(CODE, code);
    guest
}

/// Runs the code on an address, twice so that its page is shown. Returns the vector that ends it.
fn run_twice(guest: &mut Guest, address: u64) -> u8 {
    let [first, second] = [(); 2].map(|()| {
        let registers = guest.cpu.registers_mut();
        (registers.rip, registers.gpr[RDI]) = (CODE, address.wrapping_sub(8));
        let exit = guest.cpu.run(u64::MAX, &mut Unobserved);
        guest.cpu.dismiss_trap();
        guest.cpu.check_invariants();
        match exit {
            Exit::Trap(Trap::Software { vector, .. }) => vector,
            Exit::Trap(Trap::Exception(exception)) => exception.vector,
            _ => panic!("{exit:x?}"),
        }
    });
    assert_eq!(first, second);
    first
}

#[test]
fn a_page_that_was_shown_follows_its_entry() {
    let mut guest = guest(LOAD);
    for frame in [50, 51, 50] {
        guest.set_word(Frame(frame).address(), frame.into());
        guest.map(DATA, Frame(frame), WRITABLE);
        assert_eq!(run_twice(&mut guest, DATA), vector::BREAKPOINT);
        assert_eq!(guest.cpu.registers().gpr[RAX], u64::from(frame));
    }
    guest.map(DATA, Frame(50), 0);
    assert_eq!(run_twice(&mut guest, DATA), vector::PAGE_FAULT);
}

#[test]
fn a_page_loses_its_right_to_be_written() {
    let mut guest = guest(INCREMENT);
    assert_eq!(run_twice(&mut guest, DATA), vector::BREAKPOINT);
    guest.map(DATA, Frame(50), READ_ONLY);
    assert_eq!(run_twice(&mut guest, DATA), vector::PAGE_FAULT);
    assert_eq!(guest.cpu.ram().word(Frame(50).address()), Some(2));
}

#[test]
fn no_other_address_reaches_a_page_that_is_shown() {
    let mut guest = guest(LOAD);
    assert_eq!(run_twice(&mut guest, DATA), vector::BREAKPOINT);
    for bit in 12..64 {
        let expected = if bit < 47 { vector::PAGE_FAULT } else { vector::PROTECTION };
        if DATA ^ 1 << bit != CODE {
            assert_eq!(run_twice(&mut guest, DATA ^ 1 << bit), expected, "bit {bit}");
        }
    }
    assert_eq!(run_twice(&mut guest, DATA | !0 << 47), vector::PAGE_FAULT);
    assert_eq!(run_twice(&mut guest, DATA + 0xffc), vector::PAGE_FAULT);
}

#[test]
fn dirty_sets_and_fingerprints_see_every_write() {
    let mut guest = guest(INCREMENT);
    let dirty = guest.cpu.memory_mut().new_dirty_set();
    let mut fingerprints = Vec::new();
    for idle in 0..12 {
        run_twice(&mut guest, DATA);
        let memory = guest.cpu.memory_mut();
        assert!(memory.take_dirty(&dirty).contains(&Frame(50)));
        assert!(!fingerprints.contains(&memory.fingerprint()));
        fingerprints.extend((0..=idle).map(|_| memory.fingerprint()));
    }
}

/// The page is shown as data before it first runs.
#[test]
fn a_write_through_an_aperture_changes_code() {
    let mut guest = guest(INCREMENT);
    guest.map(CODE + 0x1000, Frame(50), EXECUTABLE);
    // mov al, 0; int3
    guest.write(DATA, b"\xb0\x00\xcc");
    for expected in [2, 4, 6] {
        run_twice(&mut guest, DATA + 1);
        guest.cpu.registers_mut().rip = CODE + 0x1000;
        guest.cpu.run(u64::MAX, &mut Unobserved);
        guest.cpu.dismiss_trap();
        assert_eq!(guest.cpu.registers().gpr[RAX], expected);
    }
}
