//! Redacted slices in gdb.

use std::{path::PathBuf, sync::LazyLock};

use relog_tests::relog;

use super::{RECORDING, debug};

static VAULT: LazyLock<PathBuf> = LazyLock::new(|| {
    let slice = RECORDING.stage(&["slice", "--process", "vault"]);
    let redacted = slice.with_file_name("redacted.rec");
    relog!["redact", slice, "-o", redacted, "--string", "open-sesame-4711"].succeeds();
    redacted
});

#[test]
fn a_redacted_register_is_unavailable() {
    debug(
        &VAULT,
        &[
            ("break report", ""),
            ("continue", "report ()"),
            ("print $r12", "= <unavailable>"),
            ("print $rsp", "= (void *) 0x7"),
            ("break check", ""),
            ("reverse-continue", "check ()"),
            ("print/x $r12", "= 0x"),
        ],
    );
}

#[test]
fn a_watchpoint_stops_at_a_cut_that_wrote_its_memory() {
    debug(
        &VAULT,
        &[
            ("break check", ""),
            ("continue", "check ()"),
            ("delete", ""),
            ("watch attempts", ""),
            ("continue", "New value = 42"),
            ("reverse-continue", "what comes next was cut...Old value = 42...check ()"),
        ],
    );
}

#[test]
fn origin_stops_at_a_cut() {
    let stop = "the trail stops at a gap at @...where instructions were redacted...check ()";
    debug(&VAULT, &[("break report", ""), ("continue", "report ()"), ("origin attempts", stop)]);
}
