//! The README's demo as an ordinary user, and the Debian package.

use std::fs;

use relog_tests::{OrdinaryUser, Run, relog_binary, scratch, source};

#[test]
fn the_demo_runs_for_an_ordinary_user_with_an_empty_cache() {
    let user = OrdinaryUser::with_new_home();
    let output = user.relog().args(["demo", "-o", "a tour"]).succeeds();

    let text = output.text();
    let printed = |start| text.lines().filter(|line| line.starts_with(start)).collect::<Vec<_>>();
    let checksum = Run::new("sh").args(["-c", "seq 100000 | sha256sum"]).succeeds().text();
    assert_eq!(printed(checksum.trim()).len(), 3, "{output}");
    assert!(matches!(printed("lucky number")[..], [recorded, replayed] if recorded == replayed));
    assert!(user.home().join("a tour/redacted.rec").is_file());
    let page = text.trim_end().rsplit_once("Open the page in a browser: ").unwrap().1;
    assert!(fs::read_to_string(page).unwrap().contains(r#""name":"sha256sum""#));
}

#[test]
fn the_package_has_the_program_its_manual_and_completions() {
    let folder = scratch("package");
    let build = Run::new(source("../scripts/deb")).arg(relog_binary());
    let package = build.env("CARGO_TARGET_DIR", &folder).env("DPKG_DEB_COMPRESSOR_TYPE", "none");
    Run::new("dpkg-deb").args(["-x", package.succeeds().text().trim()]).arg(&folder).succeeds();

    Run::new(folder.join("usr/bin/relog")).arg("--version").succeeds();
    let page = Run::new("zcat").arg(folder.join("usr/share/man/man1/relog-record.1.gz")).succeeds();
    assert!(page.text().contains(r"\-\-keep\-last"), "{page}");
    let completions =
        fs::read_to_string(folder.join("usr/share/bash-completion/completions/relog"));
    assert!(completions.unwrap().contains("--keep-last"));
}
