//! Process slices in gdb.

use relog_tests::relog;

use super::{RECORDING, SPIN, STITCHED, TOUR, converse, debug, line_of, round_time};

#[test]
fn steps_and_breakpoints_work_in_both_directions() {
    debug(
        &TOUR,
        &[
            ("break main", "tour.c"),
            ("continue", "Breakpoint 1, main (argc=1"),
            ("next 2", "triple(argc)"),
            ("step", "triple (number=1)"),
            ("finish", "tripling 1...Value returned is $1 = 3"),
            ("next", "result 3...count();"),
            ("reverse-next", "triple(argc)"),
            ("break copy", "Breakpoint 2"),
            ("handle SIGUSR1 nostop noprint", ""),
            ("ignore 2 3", ""),
            ("continue", "Breakpoint 2, copy"),
            ("print signals_seen", "= 40"),
            ("reverse-continue", "Breakpoint 2, copy"),
            ("print signals_seen", "= 30"),
            ("reverse-finish", "round_of_work...copy();"),
            ("delete 2", ""),
            ("continue", "the process exits with status 3"),
            ("bt", "_exit"),
            ("continue", "the process exits with status 3"),
            ("reverse-continue", "Breakpoint 1, main"),
            ("delete", ""),
            ("reverse-continue", "nothing earlier is recorded"),
        ],
    );
}

#[test]
fn watchpoints_are_unlimited_and_see_the_kernel_write() {
    let watches: Vec<_> = (1..7).map(|i| format!("watch counters[{i}]")).collect();
    let changes: Vec<_> =
        (1..7).map(|i| format!("Old value = 0...New value = {}", i + 1)).collect();
    let mut dialogue = vec![("break count", ""), ("continue", "count ()")];
    dialogue.extend(watches.iter().map(|watch| (&**watch, "Hardware watchpoint")));
    dialogue.extend(changes.iter().map(|change| ("continue", &**change)));
    dialogue.extend([
        ("delete", ""),
        ("watch inbox[2]", ""),
        ("continue", "New value = 116 't'"),
        ("bt", "read...receive"),
        ("finish", "receive"),
        ("reverse-continue", "Old value = 116 't'...New value = 0"),
        ("bt", "read...receive"),
        ("delete", ""),
        ("handle SIGUSR1 nostop noprint", ""),
        ("watch large[1][30000]", ""),
        ("continue", "New value = 7...copy ()"),
        ("delete", ""),
        ("rwatch counters[0]", ""),
        ("continue", "Value = 1001...main"),
    ]);
    debug(&TOUR, &dialogue);
}

#[test]
fn vector_and_x87_registers_are_shown() {
    debug(
        &TOUR,
        &[
            ("break *vectors_loaded", ""),
            ("continue", "vectors ()"),
            ("print $ymm3.v8_int32", "{1, 2, 3, 4, 5, 6, 7, 8}"),
            ("print $st0", "3.14159265358979"),
            ("info float", "=>R7: Valid...R6: Empty"),
            ("reverse-stepi", ""),
            ("info float", "R7: Empty"),
            ("print $mxcsr", "IM DM ZM OM UM PM"),
        ],
    );
}

#[test]
fn signals_stop_before_their_handlers() {
    debug(
        &TOUR,
        &[
            ("continue", "received signal SIGUSR1"),
            ("bt", "raise...round_of_work"),
            ("break on_signal", ""),
            ("continue", "on_signal (number=10)"),
            ("bt", "<signal handler called>...round_of_work"),
            ("reverse-continue", "received signal SIGUSR1"),
            ("delete", ""),
            ("handle SIGUSR1 nostop noprint", ""),
            ("break round_of_work", ""),
            ("continue", "raise(SIGUSR1);"),
            ("next", "copy();"),
            ("print signals_seen", "= 20"),
        ],
    );
}

#[test]
fn exec_is_followed_in_both_directions() {
    debug(
        &SPIN,
        &[
            ("handle SIGUSR1 nostop noprint", ""),
            ("break main", "tour.c"),
            ("continue", "main (argc=3"),
            ("continue", "is executing new program...spin...main (argc=2...spin.c"),
            ("print argv[1]", r#""1""#),
            ("reverse-continue", "is executing new program...tour...main (argc=3...tour.c"),
        ],
    );
}

#[test]
fn calls_and_changes_leave_the_replay_alone() {
    debug(
        &TOUR,
        &[
            ("break count", ""),
            ("continue", "count ()"),
            ("print triple(14)", "tripling 14...= 42"),
            ("print counters[0]", "= 2000"),
            (r#"print (int)strlen("four")"#, "= 4"),
            ("print ((char *(*)(long))malloc)(1000000)[999999]", "= 0"),
            ("print triple(*(int *)8)", "Cannot access memory"),
            ("print (int)puts(untouched[1])", "the fork cannot go on...does not hold"),
            ("next", "counters[i] += i + 1"),
            ("print counters[0]", "= 1000"),
            ("set var counters[0] = 5", ""),
            ("print counters[0]", "= 5"),
            ("handle SIGUSR1 nostop noprint", ""),
            ("continue", "without your changes...counter 1001...exits with status 3"),
        ],
    );
}

#[test]
fn memory_that_the_slice_lacks_is_not_zero() {
    debug(
        &TOUR,
        &[
            ("monitor goto end", ""),
            ("print untouched[1][0]", "Cannot access memory"),
            ("print counters[1]", "= 2"),
            ("info proc mappings", "tour...libc.so.6...[stack]"),
        ],
    );
}

#[test]
fn gaps_stop_with_a_message() {
    debug(
        &STITCHED,
        &[
            ("handle SIGUSR1 nostop noprint", ""),
            ("continue", "the recording has a gap here"),
            ("print signals_seen", "= 40"),
            ("continue", "exits with status 3"),
            ("print signals_seen", "= 100"),
            ("reverse-continue", "the recording has a gap here"),
            ("reverse-continue", "nothing earlier"),
            (&format!("monitor goto {}", round_time(6)), "is not in the recording, which keeps"),
        ],
    );
}

#[test]
fn a_position_names_the_same_state_in_another_session() {
    let first = debug(
        &TOUR,
        &[
            ("break receive", ""),
            ("continue", ""),
            ("monitor when", "position @"),
            ("info registers", ""),
        ],
    );
    let position = first[2].split_whitespace().last().unwrap();
    debug(
        &TOUR,
        &[
            ("monitor goto end", ""),
            (&format!("monitor goto {position}"), "receive ()"),
            ("info registers", &first[3]),
            ("monitor goto soon", "a time looks like"),
            ("monitor dance", "has no command...monitor when"),
        ],
    );
}

#[test]
fn the_last_second_of_a_threaded_program_leads_to_the_overflow() {
    let slice = RECORDING.stage(&["slice", "--process", "workers", "--last", "1s"]);
    let overflow = line_of("workers.c", "the overflow");
    debug(
        &slice,
        &[
            ("info sharedlibrary", "plugin"),
            (
                "continue",
                &format!("received signal SIGSEGV...{}", line_of("workers.c", "the crash")),
            ),
            ("print worker_id", "= -1"),
            ("watch -l table.result", ""),
            ("reverse-continue", &overflow),
            ("bt", &format!("record (slot=3, value=103)...{overflow}...work (")),
            ("info threads", "* ...spoiler...record"),
            ("print worker_id", "= 3"),
            ("print plugin_calls", "= 103"),
            ("thread apply all print worker_id", "= -1"),
            ("reverse-finish", "record(worker_id"),
            ("reverse-step", "plugin_work"),
        ],
    );
}

#[test]
fn threads_and_libraries_come_and_go() {
    let slice = RECORDING.stage(&["slice", "--process", "workers"]);
    let answers = debug(
        &slice,
        &[
            ("set breakpoint pending on", ""),
            ("break plugin_work", "pending"),
            ("continue", "New Thread...hit Breakpoint 1, plugin_work"),
            ("continue", "hit Breakpoint 1, plugin_work"),
            ("continue", "hit Breakpoint 1, plugin_work"),
            ("thread apply all bt", "Thread 4...Thread 1...main"),
            ("delete", ""),
            ("thread 1", ""),
            ("reverse-stepi", ""),
            ("thread", "Current thread is 1"),
            ("break main", ""),
            ("reverse-continue", "main (argc=2"),
            ("info threads", ""),
            ("info sharedlibrary", "libc.so.6"),
        ],
    );
    assert_eq!(answers[12].matches("Thread ").count(), 1, "{answers:?}");
    assert!(!answers[13].contains("plugin"), "{answers:?}");
}

#[test]
fn a_rust_program_leads_to_its_overflow() {
    let slice = RECORDING.stage(&["slice", "--process", "ledger"]);
    let overflow = line_of("ledger.rs", "the overflow");
    debug(
        &slice,
        &[
            ("continue", &format!("SIGSEGV...{}", line_of("ledger.rs", "the crash"))),
            ("watch -l ledger.total", ""),
            ("reverse-continue", &overflow),
            ("bt", &format!("ledger::post...index=4...{overflow}...ledger::main")),
        ],
    );
}

#[test]
fn a_group_is_debugged_at_its_crash_unless_told_otherwise() {
    let group = RECORDING.stage(&["slice", "--process", "tour", "--process", "ledger"]);
    debug(&group, &[("continue", "SIGSEGV...ledger::main")]);
    converse(
        relog!["debug", group, "--process", "tour", "--"],
        &[("continue", "SIGUSR1"), ("monitor goto end", "_exit")],
    );
    relog!["replay", group, "--gdb", "stdio", "--process", "nobody"].fails(1, "nobody");
}
