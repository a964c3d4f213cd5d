//! The first release's binary, built from git history.

use std::{env, fs, path::PathBuf, sync::LazyLock, time::Duration};

use relog_tests::{Run, source, target_folder};

const COMMIT: &str = "75bdb1f0c6ada9f63c61f18bda259725a4679399";
/// Names a ready build of [`COMMIT`].
const READY_BINARY: &str = "RELOG_RELEASE_BINARY";
const BUILD_LIMIT: Duration = Duration::from_secs(3600);

/// The release's `relog`.
pub static RELEASE: LazyLock<PathBuf> = LazyLock::new(|| match env::var_os(READY_BINARY) {
    Some(path) => {
        fs::canonicalize(&path).unwrap_or_else(|error| panic!("{READY_BINARY}={path:?}: {error}"))
    }
    None => build_once(),
});

fn build_once() -> PathBuf {
    let folder = target_folder().join("history").join(COMMIT);
    let binary = folder.join("relog");
    if binary.exists() {
        return binary;
    }

    let git = || Run::new("git").within(&source(".."));
    let lookup = git().args(["cat-file", "-e", &format!("{COMMIT}^{{commit}}")]).output();
    assert!(
        lookup.status == 0,
        "this copy of the repository lacks the release, commit {COMMIT}. In a shallow clone, run \
         `git fetch --unshallow`. Or set {READY_BINARY} to a build of that commit."
    );
    let tree = folder.join("tree");
    fs::create_dir_all(&tree).unwrap();
    let archive = git().args(["archive", COMMIT]).succeeds().stdout;
    Run::new("tar").arg("-x").within(&tree).input(archive).succeeds();

    eprintln!("building the release in {}", tree.display());
    Run::new(env!("CARGO"))
        .args(["build", "--release", "--locked", "--package=relog-cli", "--target-dir=target"])
        .within(&tree)
        .limit(BUILD_LIMIT)
        .succeeds();
    // The binary gets its name last, so that an interrupted build is not taken for a finished one.
    fs::rename(tree.join("target/release/relog"), &binary).unwrap();
    fs::remove_dir_all(tree).unwrap();
    binary
}
