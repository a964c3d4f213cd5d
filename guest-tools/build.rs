//! Builds the guest's init as a static program, which the library embeds.
//!
//! Cargo cannot link one target of a build statically, so this calls rustc itself. That is why init
//! depends on nothing but the standard library.

use std::{env, path::PathBuf, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=init");
    println!("cargo::rerun-if-changed=src");
    let output = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("init");
    let status = Command::new(env::var_os("RUSTC").expect("cargo sets RUSTC"))
        .args(["--edition=2024", "--crate-name=init", "--target=x86_64-unknown-linux-gnu"])
        .args(["-Copt-level=s", "-Clto", "-Cpanic=abort", "-Cstrip=symbols"])
        .args(["-Ctarget-feature=+crt-static", "-Crelocation-model=static"])
        .args(["init/main.rs", "-o"])
        .arg(output)
        .status()
        .expect("rustc starts");
    assert!(status.success(), "building the guest's init failed; it needs a static libc (libc.a)");
}
