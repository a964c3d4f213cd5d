//! The Landlock rules, which say what files may be opened and what TCP ports connected to.

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, Ruleset,
    RulesetAttr, RulesetCreatedAttr, RulesetError, RulesetStatus, make_bitflags,
    path_beneath_rules,
};

use super::Needs;
use crate::error::{Error, Result};

/// What may be done with a path, and with all that lies beneath it.
#[derive(Clone, Copy)]
pub(super) enum Right {
    Read,
    /// Anything but making devices and running programs.
    Change,
    /// Making, using and removing plain files, but not listing them.
    Temporary,
    /// Moving files in under new names. No file there can be read, written or removed.
    Add,
    /// The same under any name, which takes the right to remove files.
    Replace,
    RemoveEmptyFolders,
}

impl Right {
    fn accesses(self) -> BitFlags<AccessFs> {
        match self {
            Self::Read => make_bitflags!(AccessFs::{ReadFile | ReadDir}),
            Self::Change => {
                AccessFs::from_all(ABI::V3)
                    & !make_bitflags!(AccessFs::{Execute | MakeChar | MakeBlock})
            }
            Self::Temporary => {
                make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate | MakeReg | RemoveFile})
            }
            Self::Add => make_bitflags!(AccessFs::{MakeReg | Refer}),
            Self::Replace => Self::Add.accesses() | AccessFs::RemoveFile,
            Self::RemoveEmptyFolders => AccessFs::RemoveDir.into(),
        }
    }
}

/// Confines this thread, and those that it starts, as far as the kernel can.
pub(super) fn confine(needs: &Needs) -> Result {
    match restrict(needs) {
        Ok(RulesetStatus::NotEnforced) => {
            tracing::debug!("files are not confined, which takes Landlock and Linux 5.19");
            Ok(())
        }
        Ok(_) => Ok(()),
        Err(error) => Err(Error::failure(format_args!("cannot enter the sandbox: {error}"))),
    }
}

fn restrict(needs: &Needs) -> std::result::Result<RulesetStatus, RulesetError> {
    // The first version of Landlock lets no file move between folders, so it cannot be used.
    let mut rules = Ruleset::default()
        .set_compatibility(CompatLevel::SoftRequirement)
        .handle_access(AccessFs::from_all(ABI::V2))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::Truncate)?;
    if needs.ports.is_some() {
        rules = rules.handle_access(AccessNet::ConnectTcp)?;
    }
    let mut rules = rules.create()?;
    for (path, right) in &needs.paths {
        for rule in path_beneath_rules([path], right.accesses()) {
            // A pipe, as in /dev/fd/63, takes no rule and needs none.
            if let Err(error) = (&mut rules).add_rule(rule?) {
                tracing::debug!("the sandbox has no rule for {}: {error}", path.display());
            }
        }
    }
    for &port in needs.ports.iter().flatten() {
        rules = rules.add_rule(NetPort::new(port, AccessNet::ConnectTcp))?;
    }
    Ok(rules.restrict_self()?.ruleset)
}

#[cfg(test)]
mod tests {
    use std::{
        fs,
        net::{TcpListener, TcpStream},
        thread,
    };

    use super::*;
    use crate::output::OutputArgs;

    /// Makes the attempts on a confined thread, unless the kernel lacks some of Landlock.
    fn confined<T: Send>(needs: Needs, attempts: impl FnOnce() -> T + Send) -> Option<T> {
        needs.folders.iter().for_each(|folder| fs::create_dir(folder).unwrap());
        let work = || (restrict(&needs).unwrap() == RulesetStatus::FullyEnforced).then(attempts);
        let result = thread::scope(|scope| scope.spawn(work).join().unwrap());
        if result.is_none() {
            eprintln!("skipped: this kernel has no Landlock, or an old one");
        }
        result
    }

    #[test]
    fn an_output_is_written_and_the_files_beside_it_are_out_of_reach() {
        let folder = tempfile::tempdir().unwrap();
        let [input, other, path] = ["input", "other", "output"].map(|it| folder.path().join(it));
        [&input, &other].into_iter().for_each(|file| fs::write(file, "text").unwrap());
        let output = OutputArgs { path, force: false };
        let attempts = || {
            let forbidden = [
                fs::read(&other).map(drop),
                fs::write(&other, ""),
                fs::write(&input, ""),
                fs::remove_file(&other),
                fs::hard_link(&other, output.private_folder().join("link")),
                fs::read_dir(&folder).map(drop),
            ];
            assert!(forbidden.iter().all(|attempt| attempt.is_err()), "{forbidden:?}");
            fs::read(&input).unwrap();
            output.create_unguarded(&[]).unwrap().commit().unwrap();
        };
        if confined(Needs::of_reader(&input).writes(&output), attempts).is_some() {
            assert!(output.path.exists() && !output.private_folder().exists());
        }
    }

    #[test]
    fn only_the_named_port_can_be_connected_to() {
        let servers = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let addresses = servers.each_ref().map(|server| server.local_addr().unwrap());
        let needs = Needs::nothing().connects(Some(vec![addresses[0].port()]));
        let connected = confined(needs, || addresses.map(|it| TcpStream::connect(it).is_ok()));
        assert!(connected.is_none_or(|connected| connected == [true, false]));
    }
}
