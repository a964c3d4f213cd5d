//! Writes what a guest boots from into a folder, for use with another monitor or a disassembler.
//!
//!     cargo run -p relog-images --example prepare -- FOLDER KERNEL-PACKAGE [COMMAND...]

use std::{env, error::Error, fs, path::PathBuf};

use relog_images::{Cache, Guest, Kernel};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args();
    let (Some(folder), Some(package)) = (arguments.nth(1).map(PathBuf::from), arguments.next())
    else {
        return Err("usage: prepare FOLDER KERNEL-PACKAGE [COMMAND...]".into());
    };
    let cache = Cache::from_environment()?;
    let kernel = Kernel::from_package(&cache, &package)?;
    println!("{kernel:#?}");
    let command = arguments.map(Into::into).collect();
    let boot = Guest { kernel: Some(kernel.image), command, ..Guest::default() }.prepare(&cache)?;
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("vmlinux"), boot.vmlinux)?;
    fs::write(folder.join("initrd"), boot.initrd)?;
    fs::write(folder.join("cmdline"), boot.cmdline)?;
    Ok(())
}
