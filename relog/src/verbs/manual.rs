//! `relog manual`, a hidden verb for packagers.

use std::{fs, path::PathBuf};

use clap::CommandFactory;
use clap_complete::Shell;

use crate::error::{About, Result};

/// Write the man pages and the shell completions into a folder
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    folder: PathBuf,
}

pub fn run(Args { folder }: Args) -> Result {
    fs::create_dir_all(&folder).about(&folder)?;
    clap_mangen::generate_to(crate::Cli::command(), &folder).about(&folder)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut crate::Cli::command(), "relog", &folder)
            .about(&folder)?;
    }
    Ok(())
}
