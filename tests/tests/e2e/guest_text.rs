//! Names and arguments that a guest chose stay text, wherever they are shown.

use std::fs;

use relog_tests::{Mode, Recording, compile, relog, scratch};

/// It would clear a terminal, and end a line, a string, an element and a command.
const NAME: &str = "\x1b[2J\n'\"<&;$(x)";

#[test]
fn a_hostile_name_stays_text() {
    let program = compile("debug/spin");
    let recording = Recording::with(Mode::Auto, |record| {
        let path = format!("/opt/{NAME}");
        record.arg(format!("--copy={}:{path}", program.display())).args(["--", &path, "0", NAME])
    });
    let folder = scratch("names");
    relog!["slice", recording.path, "--each", "--process", NAME, "-o", folder].succeeds();
    let files: Vec<_> = fs::read_dir(&folder).unwrap().map(|file| file.unwrap()).collect();
    let [file] = &files[..] else { panic!("{files:?}") };
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_-.".contains(letter);
    assert!(file.file_name().to_str().unwrap().chars().all(is_plain), "{file:?}");

    let (slice, index) = (file.path(), scratch("index").join("index.db"));
    let process = &relog!["ps", slice, "--json"].json()[0];
    assert!(process["name"] == NAME && process["argv"][2] == NAME, "{process}");
    assert_eq!(relog!["ps", slice].succeeds().text().lines().count(), 2);
    relog!["index", slice, "-o", index].succeeds();
    let gdb = ["continue", "info threads", "info sharedlibrary", "monitor ps"];
    let gdb = gdb.into_iter().flat_map(|command| ["-ex", command]);
    let runs = [
        relog!["ps", slice],
        relog!["strace", slice],
        relog!["info", slice],
        relog!["query", index, "calls", "main"],
        relog!["slice", slice, "--process", "absent", "-o", scratch("none").join("out.rec")],
        relog!["debug", slice, "--", "-nx", "-batch"].env("DEBUGINFOD_URLS", "").args(gdb),
    ];
    let outputs = runs.map(|run| run.output());
    for output in &outputs {
        assert!(!output.stdout.contains(&0x1b) && !output.stderr.contains('\x1b'), "{output}");
    }
    assert!(outputs[5].text().contains("libc.so"), "{}", outputs[5]);
}
