//! `relog doctor`, and fetching the default guest.

use relog_tests::{Run, compile, relog, relog_binary, scratch, skip_without_kvm};

#[test]
fn a_host_with_apt_has_the_default_guest() {
    let report = relog!["doctor"].succeeds().text();
    assert!(report.contains("-cloud-amd64"), "{report}");
}

#[test]
fn a_host_that_refuses_to_run_a_vcpu_is_found_out_before_the_guest_starts() {
    if skip_without_kvm() {
        return;
    }
    assert!(relog!["doctor"].succeeds().text().contains("ok       KVM"));

    let refused = || Run::new(compile("limits/refuse_kvm_run")).arg(relog_binary());
    let reason = "cannot use KVM: running the guest: Operation not permitted";
    let report = refused().arg("doctor").succeeds().text();
    assert!(report.contains("limited  KVM") && report.contains(reason), "{report}");

    let tiny = |accel| {
        let run = refused().args(["run", "--accel", accel, "--memory=32M", "--initrd=/dev/null"]);
        run.arg("--kernel").arg(compile("tiny/kernel")).input("someone\n")
    };
    assert!(tiny("kvm").fails(125, reason).stdout.is_empty());
    let output = tiny("auto").succeeds();
    assert!(output.stderr.contains(reason) && output.text().contains("someone"), "{output}");
}

#[test]
fn a_host_without_apt_is_told_what_to_pass() {
    let empty = scratch("no-apt");
    let report = relog!["doctor"].env("PATH", &empty).env("XDG_CACHE_HOME", &empty).output();
    // Unless the host's own kernel and busybox stand in.
    let stood_in = report.status == 0 && report.stderr.contains("for want of Debian's kernel");
    let advised = report.status == 1 && report.text().contains("pass --");
    assert!(stood_in || advised, "{report}");
}
