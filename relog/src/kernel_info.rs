//! `--kernel-info`, for a kernel whose image does not describe it.

use std::{fs, path::PathBuf};

use relog_introspect::KernelInfo;
use relog_recording::Header;

use crate::error::{About, Error, Result};

#[derive(clap::Args)]
pub struct KernelInfoArgs {
    /// The unstripped vmlinux or the BTF file of a kernel that lacks symbols or types; repeatable
    #[arg(long = "kernel-info", value_name = "FILE")]
    pub files: Vec<PathBuf>,
}

/// Those files, with their contents.
pub struct Supplements(Vec<(PathBuf, Vec<u8>)>);

impl KernelInfoArgs {
    pub fn read(&self) -> Result<Supplements> {
        let read = |file: &PathBuf| {
            if !file.metadata().about(file)?.is_file() {
                return Err("it is not a regular file").about(file);
            }
            Ok((file.clone(), fs::read(file).about(file)?))
        };
        self.files.iter().map(read).collect::<Result<_>>().map(Supplements)
    }
}

impl Supplements {
    /// Adds the files to `info`, and stores it all in `header`. With any files, that must be enough.
    pub fn describe(&self, mut info: KernelInfo, header: &mut Header) -> Result {
        for (file, contents) in &self.0 {
            info.supplement(contents).about(file)?;
        }
        if !self.0.is_empty() {
            let lack = |reason| {
                Error::failure(format_args!("the guest would still show no processes: {reason}"))
            };
            info.profile().map_err(lack)?;
        }
        info.describe().store(header);
        Ok(())
    }
}
