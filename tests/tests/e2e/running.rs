//! With a command relog behaves like that command; without one it is the guest's console.

use std::{
    fs,
    io::Read,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::Stdio,
    time::SystemTime,
};

use relog_tests::{Run, Signal, compile, newer_kernel, release, relog, relog_binary, scratch};

#[test]
fn streams_pass_through_apart_and_byte_for_byte_and_replay_so() {
    let file = scratch("streams").join("a näme.rec");
    let mut random = fastrand::Rng::with_seed(1);
    let input: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(300_000).collect();
    let script = r"cat; printf 'a\r\nb\n' >/dev/stderr; kill -ABRT $$";
    let record = relog!["record", "-o", file, "--memory", "1GiB", "--", "sh", "-c", script];
    let recorded = record.input(input.clone()).output().with_status(128 + 6);
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    for output in [recorded.clone(), relog!["replay", file].succeeds()] {
        assert!(output.stdout == input, "{} of {} bytes", output.stdout.len(), input.len());
        assert!(output.stderr.ends_with("a\r\nb\n"), "{output}");
    }
    assert_replay_is_confined_and_ends_with_its_reader(&file);
    assert_interrupted_stage_leaves_nothing(&file);
}

/// The recording's output must be larger than a pipe holds.
fn assert_replay_is_confined_and_ends_with_its_reader(file: &Path) {
    let mut replay = relog!["replay", file].into_command();
    let mut replay = replay.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdout = replay.stdout.take().unwrap();
    stdout.read_exact(&mut [0]).unwrap();
    let status = fs::read_to_string(format!("/proc/{}/status", replay.id())).unwrap();
    drop(stdout);
    let output = replay.wait_with_output().unwrap();
    assert!(status.contains("NoNewPrivs:\t1") && status.contains("Seccomp:\t2"), "{status}");
    assert_eq!((output.status.code(), output.stderr), (Some(141), Vec::new()));
}

fn assert_interrupted_stage_leaves_nothing(file: &Path) {
    let folder = scratch("interrupted");
    let is_empty = || fs::read_dir(&folder).unwrap().next().is_none();
    let mut stage = relog!["prune", file, "-o", folder.join("out.rec")].spawn();
    stage.wait_until("its draft", |_| !is_empty());
    stage.signal(Signal::INT);
    stage.wait().with_status(-2);
    assert!(is_empty());
}

#[test]
fn the_newer_kernel_boots_with_copied_files_and_the_hosts_time() {
    let kernel = newer_kernel();
    let folder = scratch("côpy with spaces");
    fs::write(folder.join("file"), "content\n").unwrap();
    symlink("file", folder.join("link")).unwrap();

    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let script = r#"uname -r; cat "$0/link" /other/file; sleep 1; date +%s; exit 7"#;
    let started = now();
    let output = relog!["run", "--kernel", kernel.image, "--memory", "256m", "--console"]
        .args(["--copy".as_ref(), folder.as_os_str()])
        .args(["--copy", &format!("{}:/other", folder.display()), "--", "sh", "-c", script])
        .arg(&folder)
        .output()
        .with_status(7);
    let text = output.text();
    let [version, "content", "content", time] = text.lines().collect::<Vec<_>>()[..] else {
        panic!("{output}")
    };
    assert_eq!(version, release(&kernel));
    assert!((started..=now() + 1).contains(&time.parse().unwrap()), "{output}");
    assert!(output.stderr.contains(&format!("Linux version {version}")), "{output}");
}

#[test]
fn a_closed_output_ends_the_command() {
    let script = r#""$0" run -- yes | head -n 1; echo "${PIPESTATUS[0]}""#;
    let output = Run::new("bash").args(["-c", script]).arg(relog_binary()).succeeds();
    assert_eq!(output.text(), "y\n141\n");
}

#[test]
fn a_terminal_becomes_the_console_and_is_restored() {
    let file = scratch("console").join("vm.rec");
    // script(1) provides the terminal.
    let session = r#"stty rows 42 cols 200; was=$(stty -g); "$RELOG" record -o "$FILE"; echo "status $?"
                     [ "$(stty -g)" = "$was" ] && echo restored"#;
    let mut terminal = Run::new("script")
        .args(["--quiet", "--command", session, "/dev/null"])
        .env("SHELL", "/bin/sh")
        .env("RELOG", relog_binary())
        .env("FILE", &file)
        .spawn();
    terminal.wait_for("# ");
    terminal.send("sh -c 'echo sleeping $(stty size); exec sleep 1000'\r");
    terminal.wait_for("sleeping 42 200");
    terminal.send("\x03");
    terminal.wait_for("^C");
    terminal.send("exit 3\r");
    terminal.wait_for("restored");
    assert!(terminal.wait().with_status(0).text().contains("status 3"));
    assert!(relog!["replay", file].succeeds().text().contains("sleeping 42"));
}

#[test]
fn the_shell_ends_with_its_input() {
    let output = relog!["run"].input("echo $((6 * 7)); sleep 0.3\n(exit 5)\n").output();
    assert!(output.with_status(5).text().contains("42\r\n"));
}

#[test]
fn a_signal_ends_the_guest_and_finishes_the_file() {
    let file = scratch("signal").join("vm.rec");
    let script = "echo spinning; while :; do :; done";
    let mut recorder = relog!["record", "-o", file, "--", "sh", "-c", script].spawn();
    recorder.wait_for("spinning");
    recorder.signal(Signal::TERM);
    recorder.wait().with_status(128 + 15);
    assert_eq!(relog!["info", file, "--json"].json()["complete"], true);
    assert_eq!(relog!["replay", file].succeeds().text(), "spinning\n");
}

#[test]
fn what_the_processor_lacks_is_named_once_and_a_reboot_ends_the_run() {
    let file = scratch("limits").join("vm.rec");
    let copy = |name| format!("--copy={}:/bin/", compile(&format!("limits/{name}")).display());
    let script = "for p in ia32 ia32 illegal illegal 'illegal ud2'; do $p; echo $?; done
                  sleep 0.1; reboot -f";
    let record = relog!["record", "-o", file].args(["ia32", "illegal"].map(copy));
    let output = record.args(["--", "sh", "-c", script]).fails(125, "reset itself");
    assert_eq!(output.text(), "139\n139\n132\n132\n132\n");
    for message in ["32-bit program", "gets SIGILL", "`vpxord zmm0,zmm0,zmm0` [AVX512F]"] {
        assert_eq!(output.stderr.matches(message).count(), 1, "{message} in {output}");
    }
    assert!(!output.stderr.contains("locked up"), "{output}");
    assert_eq!(relog!["replay", file].succeeds().text(), output.text());
}

#[test]
#[ignore = "boots many times"]
fn every_way_in_which_linux_stops_ends_the_run() {
    let reboots = ["bios", "acpi", "kbd", "triple", "efi", "pci"]
        .map(|way| format!("echo {way} >/sys/kernel/reboot/type && reboot -f"));
    let resets = reboots.iter().map(String::as_str).chain(["echo b >/proc/sysrq-trigger"]);
    let halts = ["halt -f", "poweroff -f"].map(|script| (script, "powered off"));
    for (script, message) in resets.map(|script| (script, "reset itself")).chain(halts) {
        let output = relog!["run", "--", "sh", "-c", script].fails(125, message);
        assert!(!output.stderr.contains("locked up"), "{output}");
    }
}

#[test]
fn a_kernel_that_spins_with_interrupts_off_ends_the_run() {
    let kernel = compile("limits/locked_up");
    let output = relog!["run", "--memory=32M", "--initrd=/dev/null", "--kernel", kernel].succeeds();
    assert!(output.stderr.contains("kernel is locked up at 0x1000"), "{output}");
}
