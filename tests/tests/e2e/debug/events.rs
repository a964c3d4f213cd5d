//! Catchpoints, conditions, checkpoints and failed calls: what users of rr expect.

use std::fs;

use relog_tests::{relog, scratch};

use super::{RECORDING, SPIN, TOUR, debug};

#[test]
fn system_calls_are_caught_in_both_directions() {
    debug(
        &TOUR,
        &[
            ("catch syscall pipe2 write", "Catchpoint 1"),
            ("continue", "call to syscall write"),
            ("continue", "tripling 1...returned from syscall write"),
            ("print $rax", "= 11"),
            ("ignore 1 2", ""),
            ("continue", "call to syscall pipe2"),
            ("bt", "receive"),
            ("reverse-continue", "returned from syscall write"),
            ("reverse-continue", "call to syscall write"),
            ("x/s $rsi", "result 3"),
            ("continue", "returned from syscall write"),
            ("delete", ""),
            ("catch syscall", "any syscall"),
            ("continue", "call to syscall pipe2"),
        ],
    );
}

#[test]
fn an_exec_is_caught_in_both_directions() {
    debug(
        &SPIN,
        &[
            ("handle SIGUSR1 nostop noprint", ""),
            ("catch exec", ""),
            ("continue", "Catchpoint 1 (exec'd...spin)"),
            ("reverse-continue", "Catchpoint 1 (exec'd...tour)"),
            ("bt", "execv...main"),
        ],
    );
}

#[test]
fn a_fork_is_caught_in_both_directions_and_its_child_can_be_followed() {
    debug(
        &RECORDING.stage(&["slice", "--process", "family", "--children"]),
        &[
            ("catch fork", ""),
            ("break work", ""),
            ("continue", "Catchpoint 1 (forked process"),
            ("continue", "work (share=1)"),
            ("reverse-continue", "Catchpoint 1 (forked process"),
            ("bt", "fork...main"),
            ("set follow-fork-mode child", ""),
            ("continue", "work (share=21)"),
            ("continue", "exits with status 42"),
            ("reverse-continue", "work (share=21)"),
            ("reverse-continue", "nothing earlier is recorded"),
        ],
    );
}

#[test]
fn false_conditions_never_reach_gdb() {
    let log = scratch("packets").join("log");
    let step =
        |state: u64| state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
    let state = |round: usize| (0..8 * round).fold(1, |state, _| step(state));
    let (early, late) = (state(3), state(10_003));
    debug(
        &SPIN,
        &[
            ("handle SIGUSR1 nostop noprint", ""),
            ("catch exec", ""),
            ("continue", "spin"),
            (
                &format!("break *mix if $rdi != 1 && hot.written == {early}UL || $rdi == {late}UL"),
                "",
            ),
            (&format!("set logging file {}", log.display()), ""),
            ("set logging debugredirect on", ""),
            ("set logging enabled on", ""),
            ("set debug remote on", ""),
            ("continue", &format!("Breakpoint 2, mix (...={early})")),
            ("continue", &format!("Breakpoint 2, mix (...={late})")),
            ("reverse-continue", &format!("Breakpoint 2, mix (...={early})")),
            ("set debug remote off", ""),
            ("condition 2", ""),
            ("continue", &format!("Breakpoint 2, mix (...={})", state(4))),
        ],
    );
    // gdb has a few breakpoints of its own, in the loader.
    let hits = fs::read_to_string(log).unwrap().matches("swbreak:").count();
    assert!((3..50).contains(&hits), "{hits}");
}

#[test]
fn run_checkpoints_and_bookmarks_go_back() {
    debug(
        &TOUR,
        &[
            ("handle SIGUSR1 nostop noprint", ""),
            ("break copy", ""),
            ("run", "Breakpoint 1, copy"),
            ("checkpoint", "checkpoint 1: time"),
            ("continue 3", "Breakpoint 1, copy"),
            ("bookmark", "checkpoint 2: time"),
            ("restart 1", "copy ()"),
            ("print signals_seen", "= 10"),
            ("goto-bookmark 2", "copy ()"),
            ("print signals_seen", "= 40"),
            ("delete checkpoint 1", ""),
            ("restart 1", "there is no checkpoint 1"),
            ("info checkpoints", "checkpoint 2"),
            ("run", "Breakpoint 1, copy"),
            ("print signals_seen", "= 10"),
            ("start", "main (argc=1"),
            ("goto-bookmark end", "_exit"),
            ("restart", "_start"),
        ],
    );
}

#[test]
fn run_goes_back_past_an_exec() {
    let dialogue = [
        ("handle SIGUSR1 nostop noprint", ""),
        ("break main", ""),
        ("continue 2", "tour.c"),
        ("continue", "spin.c"),
        ("run", "main (argc=3...tour.c"),
    ];
    debug(&SPIN, &dialogue);
}

#[test]
fn a_call_that_fails_changes_nothing() {
    debug(
        &TOUR,
        &[
            ("handle all nostop noprint", ""),
            ("break main", ""),
            ("continue", "main (argc=1"),
            (r#"print (int)write(1, "hi\n", 3)"#, "hi...= 3"),
            ("break count", ""),
            ("continue", "count ()"),
            ("set $before = $position", ""),
            ("print ((int (*)(int))triple)(1)", "= 3"),
            // This writes the counter, and then runs off the end of the string.
            ("print (int)sprintf((char *)counters, \"abcd%s\", untouched[1])", "cannot go on"),
            ("print $position == $before", "= 1"),
            ("print counters[0]", "= 2000"),
            ("print triple(2)", "tripling 2...= 6"),
        ],
    );
}

#[test]
fn a_process_that_is_refused_starts_no_debugger() {
    let start = |file, process| relog!["debug", file, "--process", process, "--debugger", "echo"];
    assert_eq!(start(&*TOUR, "nobody").fails(1, "nobody").text(), "");
    assert_eq!(start(&RECORDING.path, "tour").fails(1, "relog slice").text(), "");
}
