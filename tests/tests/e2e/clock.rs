//! Clock times lead from a line of a log to the recording.

use relog_tests::{Mode, Recording, Run, relog, relog_binary, scratch, source};

#[test]
fn the_times_that_a_guest_logs_find_what_happened_between_them() {
    // Busybox's date has no fractions.
    let log = "/usr/local/bin/date -u +%FT%T.%NZ";
    let script = format!("sleep 0.01; {log}; sleep 0.1; /bin/cat /absent; sleep 0.1; {log}; true");
    let recording = Recording::of_script(Mode::Auto, &["/bin/date".into()], &script);
    let (file, printed) = (&recording.path, recording.output.text());
    let [before, after] = printed.lines().collect::<Vec<_>>()[..] else { panic!("{printed}") };
    let of_day = |dated: &str| dated[11..dated.len() - 1].to_owned();

    let slice =
        recording.stage(&["slice", "--process", "cat", "--time", &format!("{before}..{after}")]);
    let range = format!("{}..{}", of_day(before), of_day(after));
    let calls = relog!["strace", slice, "--clock", "--time", range, "--json"].json();
    let open = calls.as_array().unwrap().iter().find(|call| call["args"][1] == "/absent").unwrap();
    let opened = open["clock"].as_str().unwrap();
    assert!([before, opened, after].is_sorted(), "{opened} in {printed}");
    let text =
        relog!["strace", slice, "--clock", "--time", format!("{opened}..")].succeeds().text();
    assert!(text.starts_with(&of_day(opened)[..15]), "{opened} in {text}");

    let cat = &relog!["ps", slice, "--clock", "--json"].json()[0];
    let [start, end] = ["clock", "end_clock"].map(|key| cat[key].as_str().unwrap());
    assert!([before, start, opened, end, after].is_sorted(), "{cat}");
    assert!(relog!["ps", slice, "--clock"].succeeds().text().contains(&of_day(end)[..12]));

    let core = scratch("clock").join("core");
    relog!["core", slice, "--at", opened, "-o", core].succeeds();
    let server = format!(
        "target remote | {} replay {} --gdb stdio",
        relog_binary().display(),
        slice.display()
    );
    let goto = format!("monitor goto {opened}");
    let gdb = Run::new("gdb").args(["-nx", "-batch", "-ex", &server, "-ex", &goto]).succeeds();
    assert!(gdb.stderr.contains(&format!("time {}s", open["time"])), "{open}: {gdb}");

    relog!["core", file, "--at", "2001-01-01T00:00:00Z", "-o", core].fails(2, "(UTC)");
    relog!["strace", file, "--time", format!("{after}..{before}")].fails(2, "must end after");
    relog!["ps", source("recordings/process.rec"), "--clock"].fails(2, "no clock times");
}
