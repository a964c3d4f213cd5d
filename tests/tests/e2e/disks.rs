//! `--disk`: reading, writing, what is recorded, and what is refused.

use std::{
    fs,
    path::{Path, PathBuf},
};

use relog_tests::{
    Mode, Recording, Run, debian_root_with, disk_image, relog, relog_binary, scratch,
};

const MIB: usize = 1 << 20;

fn image(contents: &[u8]) -> PathBuf {
    let path = scratch("disk").join("disk.raw");
    fs::write(&path, contents).unwrap();
    path
}

fn read_only(image: &Path) -> String {
    format!("{}:ro", image.display())
}

#[test]
fn disks_are_locked_read_and_written_and_each_block_is_recorded_once() {
    let mut noise = vec![0; 8 * MIB];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let (source, target) = (image(&noise), image(&vec![0; 8 * MIB]));
    let script = "set -e
        dd if=/dev/vda of=/dev/vdb bs=1M conv=fsync
        for disk in vda vdb vda; do echo 3 >/proc/sys/vm/drop_caches; md5sum </dev/$disk; done
        if echo x >/dev/vda; then exit 1; fi
        cat";
    let path = source.with_file_name("vm.rec");
    let mut recorder = relog!["record", "-o", path, "--disk", read_only(&source), "--disk", target]
        .args(["--", "sh", "-c", script])
        .spawn();
    recorder.wait_for("records out");
    let in_use = format!("{} is in use", target.display());
    relog!["run", "--disk", read_only(&target), "--", "true"].fails(125, &in_use);
    let recording = Recording { path, output: recorder.wait().with_status(0) };

    let sum = Run::new("md5sum").input(&noise[..]).succeeds().text();
    assert_eq!(recording.output.text(), sum.repeat(3));
    assert!(fs::read(&source).unwrap() == noise && fs::read(&target).unwrap() == noise);

    let log = relog!["info", recording.path, "--json"].json()["log_bytes"].as_u64().unwrap();
    assert!((8 * MIB..16 * MIB).contains(&(log as usize)), "32 MiB of reads took {log} bytes");
    fs::write(source, "changed").unwrap();
    fs::remove_file(target).unwrap();
    recording.assert_replays();
}

/// strace stands in for a host disk that takes nine seconds to fail a flush.
#[test]
fn a_flush_is_the_hosts_and_the_guest_runs_on_meanwhile() {
    let disk = image(&[0; 4096]);
    let script = "(dd if=/dev/null of=/dev/vda conv=fsync || echo failed) & head -n 1; wait";
    let mut traced = Run::new("strace")
        .args(["--follow-forks", "--seccomp-bpf", "--quiet=all", "--output=/dev/stdout"])
        .args(["--trace=fdatasync", "--signal=none", "--inject=fdatasync:error=EIO:delay_enter=9s"])
        .arg(relog_binary())
        .args(["run", "--accel=soft", &format!("--disk={}", disk.display())])
        .args(["--", "sh", "-c", script])
        .spawn();
    traced.wait_for("fdatasync(");
    traced.send("running\n");
    let run = traced.wait().with_status(0);
    let order = ["running", "EIO", "failed"].map(|text| run.text().find(text));
    assert!(order[0].is_some() && order.is_sorted(), "{run}");
    assert!(run.stderr.contains(&format!("I/O error from {}", disk.display())), "{run}");
}

#[test]
fn unusable_images_are_refused_by_name() {
    let qcow2 = image(b"QFI\xfb\0\0\0\x03");
    let missing = qcow2.with_file_name("missing.raw");
    let file = qcow2.with_file_name("vm.rec");
    for (disk, advice) in [(qcow2, "qemu-img convert -O raw"), (missing, "No such file")] {
        let refusal = relog!["record", "-o", file, "--disk", disk, "--", "true"].fails(125, advice);
        assert!(refusal.stderr.contains(disk.to_str().unwrap()), "{refusal}");
        assert!(!file.exists());
    }
}

#[test]
#[ignore = "builds and boots a whole Debian system"]
fn a_debian_disk_boots_its_own_systemd() {
    let disk = disk_image(&debian_root_with("systemd-sysv,udev,dbus"));
    let unit = disk.with_file_name("report.service");
    let report = "echo state: $(systemctl is-system-running --wait) >/dev/vport0p2; poweroff";
    fs::write(&unit, format!("[Service]\nExecStart=sh -c '{report}'\n")).unwrap();
    let recording = Recording::with(Mode::Auto, |record| {
        record
            .arg(format!("--disk={}", disk.display()))
            .arg(format!("--copy={}:/etc/systemd/system/report.service", unit.display()))
            .arg("--cmdline=root=/dev/vda systemd.wants=report.service")
    });
    assert!(recording.output.text().contains("state: running\n"), "{}", recording.output);
    fs::remove_file(disk).unwrap();
    recording.assert_replays();
}
