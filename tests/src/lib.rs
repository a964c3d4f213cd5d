//! The harness of the end-to-end tests (in `tests/e2e`) and of the benchmarks.
//!
//! [`relog!`] runs the built binary under a time limit. [`compile`] builds a guest program from
//! `guests/`. A [`Recording`] in a `LazyLock` is made once and shared, since each boot takes
//! seconds. [`debian_root`] is a cached tree for `--rootfs`, and [`WebService`] runs nginx on it.

#![forbid(unsafe_code)]

pub mod browser;
mod client;
mod debian;
mod files;
mod heartbeat;
mod kernels;
mod process;
mod recording;
mod run;
mod user;
mod web;
pub mod workloads;

pub use client::{connect, free_address, http_get};
pub use debian::{busybox_tree, chroot, debian_root, debian_root_with, scripts_root};
pub use files::{compile, relog_binary, scratch, source, target_folder};
pub use heartbeat::Heartbeat;
pub use kernels::{newer_kernel, release};
pub use process::{proportional_bytes, status_bytes};
pub use recording::{Mode, Recording, kvm_opens, skip, skip_without_kvm};
pub use run::{Output, Run, Running};
pub use rustix::process::Signal;
pub use user::OrdinaryUser;
pub use web::{WEB_RECORDING, WEB_VISITORS, WebService, disk_image};

/// A [`Run`] of relog, with arguments of any mix of string and path types.
#[macro_export]
macro_rules! relog {
    ($($argument:expr),* $(,)?) => {
        $crate::Run::new($crate::relog_binary())$(.arg(&$argument))*
    };
}
