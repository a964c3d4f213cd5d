//! gdb's `origin`, and the lineage of a variable.

use relog_tests::relog;

use super::{TOUR, debug, line_of};

#[test]
fn origin_goes_to_the_input_or_the_instruction_through_the_copies() {
    let sum =
        format!("copied at @...produced at @...{}", line_of("tour.c", "counters[i] += i + 1"));
    debug(
        &TOUR,
        &[
            ("handle SIGUSR1 nostop noprint", ""),
            ("break rewrite", ""),
            ("continue", "rewrite ()"),
            ("origin", "Usage: origin EXPRESSION"),
            ("origin $nothing", "a register such as $rax"),
            ("origin *(char *)8", "does not hold the memory at 0x8"),
            ("origin large[1][100]", "copied at @...copied at @...produced at @...copy ()"),
            ("origin inbox[1 + 1]", "from the next instruction's system call"),
            ("backtrace", "receive ()"),
            ("origin counters[3]", &sum),
            ("origin $rax", "copied at @...the value is older than this replay...count ()"),
        ],
    );
}

#[test]
fn lineage_names_the_line_that_read_a_variable() {
    let story =
        relog!["lineage", *TOUR, "--of=memory:tour:inbox", "--matching=letter"].succeeds().text();
    assert!(story.contains(&line_of("tour.c", "read(ends[0], inbox")), "{story}");
    assert!(story.contains("memory:tour:inbox 0..6 \"letter\""), "{story}");
}
