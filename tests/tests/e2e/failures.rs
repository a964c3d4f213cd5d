//! Each mistake gets one clear message and its status.

use std::fs;

use relog_images::{Cache, Kernel};
use relog_tests::{Output, Run, relog, relog_binary, scratch};

#[track_caller]
fn assert_one_message(output: Output) {
    let messages = output.stderr.lines().filter(|line| !line.starts_with("relog: warning: "));
    assert!(messages.count() == 1 && output.stdout.is_empty(), "{output}");
}

#[test]
fn a_guest_that_cannot_boot_is_refused_and_leaves_no_file() {
    let folder = scratch("refused");
    let kernel = Kernel::find_default(&Cache::from_environment().unwrap()).unwrap();
    fs::write(folder.join("text"), "no kernel").unwrap();
    fs::write(folder.join("half"), &fs::read(kernel.image).unwrap()[..1 << 20]).unwrap();
    for (option, value, message) in [
        ("--kernel", "absent", "cannot open the kernel absent"),
        ("--kernel", "text", "text is not an x86-64 Linux kernel"),
        ("--kernel", "half", "cut short"),
        ("--kernel", "/bin/sh", "an ordinary program"),
        ("--initrd", "absent", "cannot read the initrd absent"),
        ("--modules", ".", "--modules DIR"),
        ("--memory", "32M", "raise --memory"),
        ("--copy", "absent", "cannot copy absent"),
        ("--rootfs", "text", "text is not a folder"),
    ] {
        let record = relog!["record", "-o", "vm.rec", option, value, "--", "true"];
        assert_one_message(record.within(&folder).fails(125, message));
    }
    assert_eq!(fs::read_dir(folder).unwrap().count(), 2);
}

#[test]
fn an_existing_file_or_an_input_is_not_recorded_over() {
    let file = scratch("existing").join("precious");
    fs::write(&file, "precious").unwrap();
    relog!["record", "-o", file, "--", "true"].fails(125, "--force");
    relog!["record", "-o", file, "--force", "--disk", file].fails(125, "also an input");
    relog!["record", "-o", file, "--force", "--kernel", "absent"].fails(125, "absent");
    assert_eq!(fs::read(file).unwrap(), b"precious");
}

#[test]
fn an_output_that_the_guest_also_prints_to_is_refused() {
    for (path, name) in
        [("/proc/self/fd/1", "standard output"), ("/proc/self/fd/2", "standard error")]
    {
        assert_one_message(relog!["record", "-o", path, "--", "echo", "hello"].fails(125, name));
    }
    let folder = scratch("redirected");
    let shell = |script| Run::new("sh").args(["-c", script]).arg(relog_binary()).within(&folder);
    shell(r#""$0" record -o vm.rec --force -- true >vm.rec"#).fails(125, "standard output");
    // This gets as far as the kernel.
    shell(r#""$0" record -o /dev/null --kernel absent >/dev/null"#).fails(125, "absent");
}

#[test]
fn bad_usage_does_not_look_like_a_commands_status() {
    relog!["run", "--memory", "lots"].fails(125, "512M");
    relog!["verify"].fails(2, "FILE");
}

#[test]
fn a_command_that_does_not_exist_is_named_even_in_the_least_memory() {
    let refusal = relog!["run", "--memory", "1M"].fails(125, "at least ").stderr;
    let least = refusal.split_once("at least ").unwrap().1.split(' ').next().unwrap();
    let run = relog!["run", "--memory", least, "--", "no-such-program"];
    assert_one_message(run.fails(127, "no-such-program: command not found"));
}

#[test]
fn a_kernel_panic_is_reported_and_its_recording_kept() {
    let folder = scratch("panic");
    let (file, slice) = (folder.join("vm.rec"), folder.join("slice.rec"));
    let record = relog!["record", "-o", file, "--", "sh", "-c", "echo c >/proc/sysrq-trigger"];
    assert_one_message(record.fails(125, "panicked: sysrq triggered crash"));
    let replay = relog!["replay", file, "--console"].succeeds();
    assert!(replay.stderr.contains("sysrq triggered crash"), "{replay}");

    assert_one_message(
        relog!["slice", file, "--process", "4711", "-o", slice].fails(1, "relog ps"),
    );
    assert!(!slice.exists());
}

#[test]
fn a_file_that_is_no_recording_is_named() {
    for verb in ["replay", "verify", "info", "ps"] {
        assert_one_message(relog![verb, "/bin/sh"].fails(1, "/bin/sh: not a recording"));
        assert_one_message(relog![verb, "absent.rec"].fails(1, "absent.rec: No such file"));
    }
    assert_eq!(relog!["verify", "/bin/sh", "--json"].output().with_status(1).json()["ok"], false);
}
