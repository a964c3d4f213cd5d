//! Finding the guest's files when they are not where the guest had them.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use relog_recording::Reader;
use relog_tests::{Mode, Recording, Run, compile, relog, scratch, source};

use super::{RECORDING, assert_shows, converse, transcript};

/// A name that would do harm if it reached gdb's commands, a shell or XML as it is.
const NAME: &str = "a <b> & \"c\" $(d) é";

fn build_id(program: &Path) -> String {
    let notes = Run::new("readelf").arg("-n").arg(program).succeeds().text();
    notes.split("Build ID: ").nth(1).unwrap().lines().next().unwrap().into()
}

fn place(folder: &Path, path: &str, program: &Path) {
    fs::create_dir_all(folder.join(path).parent().unwrap()).unwrap();
    fs::copy(program, folder.join(path)).unwrap();
}

/// `tour`, run from a path that this host does not have.
static ELSEWHERE: LazyLock<PathBuf> =
    LazyLock::new(|| RECORDING.stage(&["slice", "--process", "elsewhere"]));

fn start(sysroot: &Path) -> Run {
    relog!["debug", *ELSEWHERE, "--sysroot", sysroot, "--"]
}

#[test]
fn a_sysroot_is_searched_by_path_and_by_name() {
    for path in ["tmp/guest-only/elsewhere", "elsewhere"] {
        let sysroot = scratch("sysroot").join(NAME);
        place(&sysroot, path, &compile("debug/tour"));
        let libc = fs::canonicalize("/lib/x86_64-linux-gnu/libc.so.6").unwrap();
        for path in ["lib/x86_64-linux-gnu/libc.so.6", "usr/lib/x86_64-linux-gnu/libc.so.6"] {
            place(&sysroot, path, &libc);
        }
        converse(
            start(&sysroot),
            &[
                ("break count", ""),
                ("continue", "count () at"),
                ("info sharedlibrary", &format!("{NAME}...libc.so.6")),
            ],
        );
    }
}

#[test]
fn the_folder_of_the_root_is_searched_but_a_redacted_file_does_not_name_it() {
    let root = scratch("root");
    place(&root, "guest-only/report", &compile("image/report"));
    let recording = Recording::with(Mode::Auto, |record| {
        record.arg("--rootfs").arg(&root).args(["--", "/guest-only/report"])
    });
    let slice = recording.stage(&["slice", "--process", "report"]);
    converse(relog!["debug", slice, "--"], &[("break main", ""), ("continue", "report.c:")]);

    let redacted = slice.with_file_name("redacted.rec");
    relog!["redact", slice, "-o", redacted, "--string", "no-such-secret", "--allow-missing"]
        .succeeds();
    let roots = [slice, redacted].map(|file| Reader::open(file).unwrap().header().root.clone());
    assert_eq!(roots, [Some(root.canonicalize().unwrap()), None]);
}

#[test]
fn another_build_is_named_and_not_used() {
    let sysroot = scratch("sysroot");
    let run = || transcript(start(&sysroot).args(["-nx", "-batch", "-ex", "break mix"]));
    let [wanted, found] = ["debug/tour", "debug/spin"].map(|name| build_id(&compile(name)));
    assert_shows(
        &run(),
        &format!("no symbols for /tmp/guest-only/elsewhere...{wanted}...--sysroot"),
    );
    place(&sysroot, "elsewhere", &compile("debug/spin"));
    assert_shows(
        &run(),
        &format!("the guest ran build id {wanted}...has build id {found}...No symbol table"),
    );
}

#[test]
fn debuginfod_is_asked_if_it_is_set_up() {
    let (server, cache) = (scratch("debuginfod"), scratch("cache"));
    place(
        &server,
        &format!("buildid/{}/executable", build_id(&compile("debug/tour"))),
        &compile("debug/tour"),
    );
    let gdb = relog!["debug", *ELSEWHERE, "--", "-iex", "set debuginfod enabled off"]
        .env("DEBUGINFOD_URLS", format!("file://{}", server.display()))
        .env("DEBUGINFOD_CACHE_PATH", cache);
    converse(gdb, &[("break count", ""), ("continue", "count () at")]);
}

#[test]
fn another_build_of_the_loader_gives_gdb_no_names() {
    let folder = scratch("loader");
    let (loader, program) = (folder.join("ld-linux-x86-64.so.2"), folder.join("program"));
    fs::copy("/lib64/ld-linux-x86-64.so.2", &loader).unwrap();
    let option = format!("-Wl,--dynamic-linker={}", loader.display());
    Run::new("cc")
        .args(["-g", &option, "-o"])
        .args([&program, &source("guests/debug/spin.c")])
        .succeeds();
    let recording = Recording::with(Mode::Auto, |record| {
        record.arg("--copy").arg(&loader).arg("--copy").arg(&program).arg("--").arg(&program)
    });
    let id = data_encoding::HEXLOWER.decode(build_id(&loader).as_bytes()).unwrap();
    let mut bytes = fs::read(&loader).unwrap();
    let at = bytes.windows(id.len()).position(|window| window == id).unwrap();
    bytes[at] ^= 1;
    fs::write(&loader, bytes).unwrap();

    let slice = recording.stage(&["slice", "--process", "program"]);
    let commands = ["-nx", "-batch", "-ex", "stepi 20", "-ex", "info symbol $pc", "-ex", "start"];
    let text = transcript(relog!["debug", slice, "--"].args(commands));
    assert_shows(&text, "the guest ran build id...No symbol matches $pc...main (argc=1");

    // The slice begins as a fork of relog's own init, which nobody has symbols for.
    let stacks = relog!["strace", slice, "--stack"].succeeds().to_string();
    assert!(
        !stacks.contains("no symbols for /.relog/init") && stacks.contains("no symbols for"),
        "{stacks}"
    );
}
