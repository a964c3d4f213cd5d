//! `relog doctor`, and fetching the default guest.

use relog_tests::{relog, scratch};

#[test]
fn a_host_with_apt_has_the_default_guest() {
    let report = relog!["doctor"].succeeds().text();
    assert!(report.contains("-cloud-amd64"), "{report}");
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
