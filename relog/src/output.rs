//! Output files: private, never written over by accident, and absent unless whole.

use std::{
    fs::{self, File},
    hash::{BuildHasher, RandomState},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use rustix::{
    fs::{Stat, fstat, stat},
    stdio::{stderr, stdout},
};
use tempfile::{NamedTempFile, TempPath};

use crate::{
    error::{About, Error, Result},
    leftovers,
};

/// The options of a verb that writes a file.
#[derive(clap::Args, Clone)]
pub struct OutputArgs {
    /// The file to write
    #[arg(short = 'o', long = "output", value_name = "OUT")]
    pub path: PathBuf,
    /// Replace the output if it exists
    #[arg(long)]
    pub force: bool,
}

impl OutputArgs {
    /// Starts the output as a hidden draft beside its place. Dropping the draft removes it, and so
    /// does a signal that ends relog.
    pub fn create(&self, inputs: &[&Path]) -> Result<Draft> {
        leftovers::Guard::new().start();
        let mut leftovers = leftovers::lock();
        let draft = self.create_unguarded(inputs)?;
        leftovers.drafts.push(draft.path().into());
        Ok(draft)
    }

    /// Like [`Self::create`], for a verb that handles signals itself.
    pub fn create_unguarded(&self, inputs: &[&Path]) -> Result<Draft> {
        self.create_unguarded_in(&self.drafts_folder(), inputs)
    }

    /// Like [`Self::create_unguarded`], with the draft in another folder on the same disk.
    pub fn create_unguarded_in(&self, folder: &Path, inputs: &[&Path]) -> Result<Draft> {
        self.check(inputs)?;
        let draft = tempfile::Builder::new().prefix(".relog-").make_in(folder, |path| {
            File::options().read(true).write(true).create_new(true).mode(0o600).open(path)
        });
        Ok(Draft { file: draft.about(&self.path)?, target: self.clone() })
    }

    /// The folder that the output goes into.
    pub fn folder(&self) -> &Path {
        folder_of(&self.path)
    }

    /// A hidden folder beside the output, which the sandbox makes for the draft. A verb can then
    /// be kept from the files beside its output.
    pub fn private_folder(&self) -> PathBuf {
        static RANDOM: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        self.folder().join(format!(".relog-{:016x}", RANDOM.hash_one(&self.path)))
    }

    /// Where the draft goes: in that folder if it has been made.
    pub fn drafts_folder(&self) -> PathBuf {
        Some(self.private_folder()).filter(|it| it.is_dir()).unwrap_or(self.folder().into())
    }

    /// Refuses an output that must not be replaced.
    pub fn check(&self, inputs: &[&Path]) -> Result {
        if self.path.symlink_metadata().is_err() {
            return Ok(());
        }
        self.check_apart_from_standard_streams()?;
        let name = self.path.display();
        let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        let output = identity(&self.path);
        if output.is_some() && inputs.iter().any(|input| identity(input) == output) {
            Err(Error::usage(format_args!("{name} is also an input; choose another output")))
        } else if output.is_some() && !self.path.is_file() {
            Err(Error::usage(format_args!("{name} is not a regular file; choose another output")))
        } else if self.force {
            Ok(())
        } else {
            Err(self.exists())
        }
    }

    /// Refuses an output that is also standard output or standard error, where text would be mixed
    /// into it. /dev/null keeps nothing, and may be both.
    pub fn check_apart_from_standard_streams(&self) -> Result {
        let identity = |file: Stat| (file.st_dev, file.st_ino);
        let Ok(output) = stat(&self.path).map(identity) else { return Ok(()) };
        if stat("/dev/null").map(identity) == Ok(output) {
            return Ok(());
        }
        for (stream, name) in [(stdout(), "standard output"), (stderr(), "standard error")] {
            if fstat(stream).map(identity) == Ok(output) {
                return Err(Error::usage(format_args!(
                    "{} is also {name}, whose text would damage it; choose another output",
                    self.path.display()
                )));
            }
        }
        Ok(())
    }

    fn exists(&self) -> Error {
        Error::failure(format_args!("{} exists; replace it with --force", self.path.display()))
    }
}

/// The folder that holds a path.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// An output that is being written.
pub struct Draft {
    file: NamedTempFile,
    target: OutputArgs,
}

impl Draft {
    /// A handle to write with.
    pub fn file(&self) -> Result<File> {
        self.file.as_file().try_clone().about(&self.target.path)
    }

    /// Where the draft is, for reading it back or for a library that wants a path.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Gives the draft the output's name.
    pub fn commit(self) -> Result {
        let target = self.target.clone();
        self.close_as(target)?.commit().map(drop)
    }

    /// Closes the draft, for an output in the same folder that gets its name later.
    pub fn close_as(self, target: OutputArgs) -> Result<Finished> {
        self.file.as_file().sync_data().about(&target.path)?;
        Ok(Finished { file: self.file.into_temp_path(), target })
    }
}

/// A draft that is whole, and holds no descriptor.
pub struct Finished {
    file: TempPath,
    target: OutputArgs,
}

impl Finished {
    /// Gives the draft the output's name, and returns that.
    pub fn commit(self) -> Result<PathBuf> {
        let Self { file, target } = self;
        let moved = if target.force {
            file.persist(&target.path)
        } else {
            file.persist_noclobber(&target.path)
        };
        _ = fs::remove_dir(target.private_folder());
        match moved.map_err(io::Error::from) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(target.exists()),
            moved => moved.about(&target.path).map(|()| target.path),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn an_output_is_private_whole_and_replaced_only_by_force() {
        let folder = tempfile::tempdir().unwrap();
        let mut output = OutputArgs { path: folder.path().join("out"), force: false };
        drop(output.create_unguarded(&[]).unwrap());
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

        let draft = output.create_unguarded(&[]).unwrap();
        draft.file().unwrap().write_all(b"first").unwrap();
        draft.commit().unwrap();
        assert_eq!(fs::metadata(&output.path).unwrap().mode() & 0o777, 0o600);
        assert!(output.check(&[]).is_err());

        output.force = true;
        drop(output.create_unguarded(&[]).unwrap());
        assert_eq!(fs::read(&output.path).unwrap(), b"first");
        let alias = folder.path().join("alias");
        fs::hard_link(&output.path, &alias).unwrap();
        assert!(output.check(&[&alias]).is_err());
    }
}
