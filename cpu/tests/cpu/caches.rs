//! The guest cannot tell what is cached, and stops are exact.

use crate::guest::{CODE, DATA, EXECUTABLE, Guest, ROOT, WRITABLE};
use relog_cpu::bits::{pte, vector};
use relog_cpu::gpr::{RAX, RBX, RCX, RDI, RSI, RSP};
use relog_cpu::{
    Access, AccessKind, Accessor, Bucket, Exit, Frame, LandmarkFilter, Observer, PageHashBuckets,
    PhysAddr, Ram, RegisterSet, System, Trap, Unobserved, Verdict, VirtAddr,
};
use std::collections::BTreeSet;

const INT3: Exit = Exit::Trap(Trap::Software { vector: vector::BREAKPOINT, length: 1 });
/// `l: inc qword [rdi]; dec rcx; jnz l; int3`
const COUNT_IN_MEMORY: &[u8] = b"\x48\xff\x07\x48\xff\xc9\x75\xf8\xcc";

fn guest(code: &[u8]) -> Guest {
    let mut guest = Guest::new();
    guest.map(CODE, Frame(40), EXECUTABLE);
    guest.map(DATA, Frame(50), WRITABLE);
    guest.write(CODE, code);
    let registers = guest.cpu.registers_mut();
    (registers.rip, registers.gpr[RDI], registers.gpr[RCX]) = (CODE, DATA, 1000);
    guest
}

fn run(guest: &mut Guest) -> Exit {
    guest.cpu.run(u64::MAX, &mut Unobserved)
}

#[test]
fn a_run_stops_at_exactly_its_limit() {
    let mut guest = guest(COUNT_IN_MEMORY);
    for limit in [1, 2, 50, 51, 700, 2999] {
        assert_eq!(guest.cpu.run(limit, &mut Unobserved), Exit::Limit);
        assert_eq!(
            (guest.cpu.count(), guest.cpu.ram().word(Frame(50).address())),
            (limit, Some(limit.div_ceil(3)))
        );
    }
}

#[test]
fn a_store_through_a_second_mapping_changes_the_next_instruction() {
    // mov byte [rdi + 5], 2; mov al, 1; int3
    let mut guest = guest(b"\xc6\x47\x05\x02\xb0\x01\xcc");
    guest.map(DATA, Frame(40), WRITABLE);
    assert_eq!((run(&mut guest), guest.cpu.registers().gpr[RAX]), (INT3, 2));
}

#[test]
fn an_instruction_across_pages_follows_its_second_page() {
    let mut guest = guest(&[]);
    guest.write(CODE + 0xffe, b"\x90\xb0");
    for (frame, value) in [(41, 7), (42, 9), (41, 11)] {
        guest.map(CODE + 0x1000, Frame(frame), EXECUTABLE);
        guest.write(CODE + 0x1000, &[value, 0xcc]);
        for _ in 0..2 {
            guest.cpu.registers_mut().rip = CODE + 0xffe;
            assert_eq!((run(&mut guest), guest.cpu.registers().gpr[RAX]), (INT3, value.into()));
        }
    }
}

#[test]
fn a_changed_page_table_entry_holds_at_once() {
    // mov rax, [rdi]; mov [rsi], rcx; mov rbx, [rdi]; int3
    let mut guest = guest(b"\x48\x8b\x07\x48\x89\x0e\x48\x8b\x1f\xcc");
    let entry = guest.map(DATA, Frame(50), WRITABLE);
    guest.map(DATA + 0x1000, entry.frame(), WRITABLE);
    guest.set_word(Frame(50).address(), 5);
    guest.set_word(Frame(51).address(), 6);
    let gpr = &mut guest.cpu.registers_mut().gpr;
    (gpr[RSI], gpr[RCX]) =
        (DATA + 0x1000 + entry.offset() as u64, Frame(51).address().0 | WRITABLE);
    assert_eq!(run(&mut guest), INT3);
    assert_eq!([RAX, RBX].map(|register| guest.cpu.registers().gpr[register]), [5, 6]);
}

#[test]
fn cleared_accessed_and_dirty_bits_are_set_again() {
    let mut guest = guest(COUNT_IN_MEMORY);
    for round in 1..4 {
        let entries =
            [guest.map(CODE, Frame(40), EXECUTABLE), guest.map(DATA, Frame(50), WRITABLE)];
        guest.cpu.run(300 * round, &mut Unobserved);
        let bits = entries
            .map(|entry| guest.cpu.ram().word(entry).unwrap() & (pte::ACCESSED | pte::DIRTY));
        assert_eq!(bits, [pte::ACCESSED, pte::ACCESSED | pte::DIRTY]);
    }
}

#[test]
fn dirty_sets_and_the_fingerprint_follow_cached_writes() {
    let mut guest = guest(COUNT_IN_MEMORY);
    guest.cpu.run(300, &mut Unobserved);
    let before = guest.cpu.memory_mut().fingerprint();
    let dirty = guest.cpu.memory_mut().new_dirty_set();
    guest.cpu.memory_mut().take_dirty(&dirty);
    guest.cpu.run(600, &mut Unobserved);
    assert_eq!(guest.cpu.memory_mut().take_dirty(&dirty), [Frame(50)]);
    assert_ne!(guest.cpu.memory_mut().fingerprint(), before);
    guest.set_word(Frame(50).address(), 100);
    assert_eq!(guest.cpu.memory_mut().fingerprint(), before);
}

#[test]
fn a_breakpoint_is_reported_once_for_each_pass() {
    let mut guest = guest(COUNT_IN_MEMORY);
    guest.cpu.run(300, &mut Unobserved);
    guest.cpu.set_breakpoints([VirtAddr(CODE + 3)]);
    for count in [301, 304] {
        assert_eq!((run(&mut guest), guest.cpu.count()), (Exit::Breakpoint, count));
    }
    guest.cpu.set_breakpoints([]);
    assert_eq!(run(&mut guest), INT3);
}

#[test]
fn a_search_tells_passes_apart_by_memory() {
    // l: inc qword [rdi]; jmp l
    let [mut ahead, mut behind] = [(); 2].map(|()| guest(b"\x48\xff\x07\xeb\xfb"));
    ahead.cpu.run(5001, &mut Unobserved);
    let mut filter = LandmarkFilter {
        rip: VirtAddr(CODE + 3),
        lanes: vec![37],
        words: vec![Frame(50).address()],
        digest: 0,
    };
    filter.digest = filter.digest_of(ahead.cpu.registers(), ahead.cpu.ram());
    behind.cpu.seek(Some(filter));
    assert_eq!((run(&mut behind), behind.cpu.count()), (Exit::Candidate, 5001));
}

#[test]
fn a_guard_stops_before_the_first_use() {
    for is_expected in [false, true] {
        let mut guest = guest(COUNT_IN_MEMORY);
        if is_expected {
            guest.cpu.expect_guards();
        }
        guest.cpu.guard(RegisterSet::gpr(RCX));
        assert_eq!((run(&mut guest), guest.cpu.count()), (Exit::Guarded, 1));
        assert_eq!(guest.cpu.step(&mut Unobserved), Exit::Limit);
        guest.cpu.guard(RegisterSet::gpr(RBX));
        assert_eq!((run(&mut guest), guest.cpu.count()), (INT3, 3000));
    }
}

#[test]
fn a_guard_holds_as_it_goes_from_rare_to_common_and_back() {
    // l: loop l; mov ecx, edx; inc ebx; jmp l
    let mut guest = guest(b"\xe2\xfe\x89\xd1\xff\xc3\xeb\xf8");
    let (rounds, mut count) = (3_000_000, 0);
    guest.cpu.registers_mut().gpr[1..3].fill(rounds);
    for unguarded_rounds in [0, 1, 100, 0] {
        guest.cpu.guard(RegisterSet::EMPTY);
        count += unguarded_rounds * (rounds + 3);
        guest.cpu.run(count, &mut Unobserved);
        guest.cpu.guard(RegisterSet::gpr(RBX));
        assert_eq!((run(&mut guest), guest.cpu.count()), (Exit::Guarded, count + rounds + 1));
        count += rounds + 3;
    }
}

#[test]
fn an_observer_sees_each_uncached_write_and_can_stop_one() {
    struct StopAt(u32);
    impl Observer for StopAt {
        fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
            if (access.accessor, access.kind) != (Accessor::User, AccessKind::Write) {
                return Verdict::Cache;
            }
            self.0 -= 1;
            if self.0 == 0 { Verdict::Stop } else { Verdict::Once }
        }
    }
    let mut guest = guest(COUNT_IN_MEMORY);
    assert_eq!(guest.cpu.run(u64::MAX, &mut StopAt(100)), Exit::Stopped);
    assert_eq!((guest.cpu.count(), guest.cpu.ram().word(Frame(50).address())), (297, Some(99)));
}

#[test]
fn a_page_is_cached_but_for_its_holes() {
    #[derive(Default)]
    struct Around(Vec<usize>);
    impl Observer for Around {
        fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
            if (access.accessor, access.kind) != (Accessor::User, AccessKind::Write) {
                return Verdict::Cache;
            }
            self.0.push(access.virt.offset());
            Verdict::except([500..502, 700..701])
        }
    }
    for swapped in [false, true] {
        // l: inc dword [rdi]; inc rdi; loop l; int3
        let (mut guest, mut seen) = (guest(b"\xff\x07\x48\xff\xc7\xe2\xf9\xcc"), Around::default());
        if swapped {
            guest.cpu.swap_check_form();
        }
        guest.cpu.run(300, &mut seen);
        guest.map(DATA, Frame(51), WRITABLE);
        assert_eq!(guest.cpu.run(u64::MAX, &mut seen), INT3);
        seen.0.dedup();
        assert_eq!(seen.0, [0, 100, 497, 498, 499, 500, 501, 697, 698, 699, 700]);
        let first_words = [50, 51].map(|frame| guest.cpu.ram().word(Frame(frame).address() + 96));
        assert_eq!(first_words, [Some(0x0101_0101), Some(0x0101_0101 << 32)]);
    }
}

#[test]
fn late_reads_are_all_reported_and_in_order_with_the_writes() {
    #[derive(Default)]
    struct Patient {
        seen: Vec<(AccessKind, usize, usize)>,
        late: usize,
    }
    impl Observer for Patient {
        fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
            if access.accessor != Accessor::User || access.kind == AccessKind::Fetch {
                return Verdict::Cache;
            }
            self.seen.push((access.kind, access.phys.offset(), access.length));
            Verdict::Later
        }

        fn were_read(&mut self, _: &Ram, reads: relog_cpu::LateReads) {
            for (at, length) in reads {
                self.seen.push((AccessKind::Read, at.offset(), length));
                self.late += 1;
            }
        }
    }
    // l: mov ax, [rdi]; inc rdi; loop l; mov [rdi], al; int3
    let mut guest = guest(b"\x66\x8b\x07\x48\xff\xc7\xe2\xf8\x88\x07\xcc");
    let (rounds, mut patient) = (guest.cpu.registers().gpr[1] as usize, Patient::default());
    assert_eq!(guest.cpu.run(u64::MAX, &mut patient), INT3);
    let reads = (0..rounds).map(|offset| (AccessKind::Read, offset, 2));
    assert_eq!(patient.seen, Vec::from_iter(reads.chain([(AccessKind::Write, rounds, 1)])));
    assert!(patient.late > rounds / 2, "{} of {rounds} came late", patient.late);
}

#[test]
fn buckets_name_the_pages_that_differ() {
    let [mut ours, mut theirs] = [(); 2].map(|()| guest(COUNT_IN_MEMORY));
    // The last two share a bucket.
    for frame in [50, 133, 7, 71] {
        theirs.set_word(Frame(frame).address(), 1);
    }
    assert_ne!(ours.cpu.memory_mut().fingerprint(), theirs.cpu.memory_mut().fingerprint());
    let differences = |count| {
        let [ours, theirs] =
            [&ours, &theirs].map(|it| it.cpu.memory().page_hash_buckets().folded(count));
        Bucket::differences(&ours, &theirs, 256)
    };
    assert_eq!(differences(PageHashBuckets::BUCKETS), [Some(Frame(133)), None, Some(Frame(50))]);
    assert_eq!(differences(4), [Some(Frame(133)), Some(Frame(50)), None]);
    assert_eq!(differences(0), []);
}

#[test]
fn the_fingerprint_follows_a_frame_that_grows_hot_and_cools() {
    let [mut often, mut once] = [(); 2].map(|()| guest(COUNT_IN_MEMORY));
    for limit in [300, 600, 900, 900, 900, 1200] {
        often.cpu.run(limit, &mut Unobserved);
        often.cpu.memory_mut().fingerprint();
    }
    once.cpu.run(1200, &mut Unobserved);
    assert_eq!(often.cpu.memory_mut().fingerprint(), once.cpu.memory_mut().fingerprint());
}

#[test]
fn entries_all_over_the_address_space_come_and_go_unseen() {
    const GIB: u64 = 1 << 30;
    // l: inc qword [rdi]; add rdi, 0x200000; loop l; int3
    let mut guest = guest(b"\x48\xff\x07\x48\x81\xc7\x00\x00\x20\x00\xe2\xf4\xcc");
    // Four gigabytes of large pages, all at frame zero, and seen from two address spaces.
    let table = Frame(100).address();
    let upper = PhysAddr(guest.cpu.ram().word(ROOT).unwrap() & pte::ADDRESS);
    (0..512).for_each(|slot| guest.set_word(table + 8 * slot, WRITABLE | pte::LARGE));
    (4..8).for_each(|slot| guest.set_word(upper + 8 * slot, table.0 | WRITABLE));
    let other = Frame(101).address();
    guest.set_word(other, guest.cpu.ram().word(ROOT).unwrap());
    for root in [ROOT, other, ROOT] {
        guest.cpu.set_system(System::user(root));
        let registers = guest.cpu.registers_mut();
        (registers.rip, registers.gpr[RDI], registers.gpr[RCX]) = (CODE, 4 * GIB, 2048);
        assert_eq!(run(&mut guest), INT3);
    }
    assert_eq!(guest.cpu.ram().word(PhysAddr(0)), Some(3 * 2048));
}

#[test]
fn no_code_is_writable_and_executable_at_once() {
    let mut guest = guest(COUNT_IN_MEMORY);
    assert_eq!(run(&mut guest), INT3);
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let rights: BTreeSet<_> = maps.lines().filter_map(|line| line.split(' ').nth(1)).collect();
    assert!(rights.contains("r-xs") && !rights.contains("rwxs"), "{maps}");
    // The differential tests run code natively, from a mapping of their own at a low address.
    assert!(!maps.lines().any(|line| line.starts_with('7') && line.contains(" rwx")), "{maps}");
}

/// A JIT's call leads to a stub at first, and the stub rewrites it.
#[test]
fn a_rewritten_call_leads_to_its_new_target() {
    const STUB: u64 = CODE + 0x1000;
    const METHOD: u64 = STUB + 0x100;
    // Near the end of a page, the code after a call is not translated until it runs.
    for site in CODE + 0xfe0..CODE + 0xffb {
        let call = |target: u64| {
            [&[0xe8][..], &((target - site - 5) as u32).to_le_bytes(), b"\xcc"].concat()
        };
        let mut guest = guest(&[]);
        guest.map(STUB, Frame(41), EXECUTABLE);
        // mov al, 1; int3; ret. mov al, 2; ret
        guest.write(STUB, b"\xb0\x01\xcc\xc3");
        guest.write(METHOD, b"\xb0\x02\xc3");
        guest.write(site, &call(STUB));
        let run_from = |guest: &mut Guest, rip| {
            let registers = guest.cpu.registers_mut();
            (registers.rip, registers.gpr[RSP]) = (rip, DATA + 0x100 - 8 * u64::from(rip != site));
            assert_eq!(run(guest), INT3);
            guest.cpu.registers().gpr[RAX]
        };
        // The stub has run before, so nothing is translated between the call and its return.
        guest.write(DATA + 0xf8, &(STUB + 2).to_le_bytes());
        run_from(&mut guest, STUB);
        run_from(&mut guest, STUB + 3);
        assert_eq!(run_from(&mut guest, site), 1);
        guest.write(site, &call(METHOD));
        run_from(&mut guest, STUB + 3);
        assert_eq!(run_from(&mut guest, site), 2, "at {site:#x}");
    }
}
