//! Runs the host's programs.

use std::{
    env,
    path::PathBuf,
    process::{Command, Stdio},
};

use crate::error::{Error, Result};

/// Looks for a program on the PATH, and in the folders that only root's PATH has.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(name)).find(|program| program.is_file())
}

/// A program of the host, and the package that has it.
#[derive(Clone, Copy)]
pub(crate) struct Tool {
    pub program: &'static str,
    pub package: &'static str,
}

impl Tool {
    pub fn path(self) -> Result<PathBuf> {
        let Self { program, package } = self;
        find_program(program).ok_or(Error::NoTool { program, package })
    }

    /// Runs the program with the arguments that `prepare` adds, and returns its output.
    pub fn run(self, prepare: impl FnOnce(&mut Command) -> &mut Command) -> Result<String> {
        let failed = |message| Error::Tool { program: self.program, message };
        let mut command = Command::new(self.path()?);
        prepare(command.env("LC_ALL", "C").stdin(Stdio::null()));
        tracing::debug!("running {command:?}");
        let output = command.output().map_err(|error| failed(error.to_string()))?;
        if !output.status.success() {
            let messages = String::from_utf8_lossy(&output.stderr);
            let last = messages.lines().rfind(|line| !line.trim().is_empty());
            return Err(failed(last.map_or_else(|| output.status.to_string(), Into::into)));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
