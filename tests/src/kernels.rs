//! Debian's kernels, for the tests that need more than the default.

use relog_images::{Cache, Kernel};

/// A kernel newer than 6.1. From Debian 13 on that is the default, and Debian 12 has a package.
pub fn newer_kernel() -> Kernel {
    let cache = Cache::from_environment().expect("there is a cache");
    let fetch = |package| Kernel::from_package(&cache, package).expect("apt has the package");
    let default = fetch(Kernel::DEFAULT_PACKAGE);
    if release(&default).starts_with("6.1.") {
        fetch("linux-image-6.12-cloud-amd64")
    } else {
        default
    }
}

/// What `uname -r` prints on a packaged kernel.
pub fn release(kernel: &Kernel) -> String {
    let name = kernel.modules.as_ref().and_then(|folder| folder.file_name());
    name.expect("it has modules").to_string_lossy().into_owned()
}
