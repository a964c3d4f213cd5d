//! Finds or fetches a kernel, and builds the initramfs and root image that a guest boots from.
//!
//! [`Guest::prepare`] is the way in. It takes a [`Kernel`] (`kernel`, unpacked by `bzimage`), picks
//! the drivers it needs (`modules`), and packs them with init, busybox and the copied files (`copy`)
//! into an `initramfs`. `rootfs` turns a folder into a disk image, and `container` a container
//! image. A system that is `installed` on a disk brings its own kernel and initramfs.
//! What is slow to make, including the packages that `apt` fetches, is kept in the [`Cache`].

#![forbid(unsafe_code)]

mod apt;
mod busybox;
mod bzimage;
mod cache;
mod compression;
mod container;
mod copy;
mod error;
mod guest;
mod initramfs;
mod installed;
mod kernel;
mod modules;
mod rootfs;
mod tool;

pub use busybox::find_busybox;
pub use cache::Cache;
pub use container::ImageName;
pub use copy::FileCopy;
pub use error::Error;
pub use guest::{Boot, Guest, Start};
pub use kernel::Kernel;
pub use relog_guest_tools::Mount;
pub use tool::find_program;
