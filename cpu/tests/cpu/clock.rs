//! Code that reads a lent clock gets what the caller would have supplied.

use crate::guest::{CODE, EXECUTABLE, Guest};
use relog_cpu::gpr::RBX;
use relog_cpu::{Exit, Frame, LentClock, Source, Unobserved};

/// `l: rdtsc; add ebx, eax; jmp l`
const SUM_OF_READS: &[u8] = b"\x0f\x31\x01\xc3\xeb\xfa";

/// The count at which the first read is left to the caller, the sum before it, and the clock then.
fn run_with(clock: LentClock) -> (u64, u64, LentClock) {
    let mut guest = Guest::new();
    guest.map(CODE, Frame(40), EXECUTABLE);
    guest.write(CODE, SUM_OF_READS);
    guest.cpu.registers_mut().rip = CODE;
    guest.cpu.lend_clock(clock);
    assert_eq!(guest.cpu.run(u64::MAX, &mut Unobserved), Exit::Read(Source::Clock));
    (guest.cpu.count(), guest.cpu.registers().gpr[RBX], guest.cpu.take_clock())
}

#[test]
fn a_lent_clock_answers_as_many_reads_as_it_allows() {
    let clock =
        LentClock { next: 4000, per_read: 39, reads: 3, until: u64::MAX, ..LentClock::default() };
    let (count, sum, after) = run_with(clock);
    assert_eq!((count, sum), (9, 1000 + 1010 + 1020));
    assert_eq!((after.next, after.reads, after.user_reads, after.last_tick), (4120, 0, 3, Some(7)));
}

#[test]
fn a_lent_clock_answers_no_read_from_its_last_count_on() {
    for (until, reads) in [(0, 0), (1, 1), (3, 1), (4, 2)] {
        let clock = LentClock { next: 0, per_read: 4, reads: 100, until, ..LentClock::default() };
        let (count, _, after) = run_with(clock);
        assert_eq!((count, after.reads), (3 * reads, 100 - reads), "until {until}");
    }
}
