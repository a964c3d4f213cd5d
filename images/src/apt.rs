//! Fetches Debian packages through the host's apt, without root and without installing them.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use crate::{
    Cache,
    error::{At, Error, Result},
    tool::Tool,
};

const APT_GET: Tool = Tool { program: "apt-get", package: "apt" };
const APT_CACHE: Tool = Tool { program: "apt-cache", package: "apt" };
const DPKG_DEB: Tool = Tool { program: "dpkg-deb", package: "dpkg" };

/// The cached folder that holds the files of a package, or of the kernel package that it stands for.
pub(crate) fn unpacked(cache: &Cache, package: &str) -> Result<PathBuf> {
    cache.entry("packages", package, |draft| {
        APT_GET.path()?;
        tracing::info!("fetching {package} through apt, once, into {}", cache.path().display());
        let work = draft.join(".apt");
        fs::create_dir(&work).at("create", &work)?;
        let archive = download(package, &work, &[]).or_else(|error| {
            tracing::debug!("the host's package lists are missing or old: {error}");
            download(package, &work, &private_lists(&work)?)
        })?;
        DPKG_DEB.run(|dpkg| dpkg.arg("--extract").arg(archive).arg(draft))?;
        fs::remove_dir_all(&work).at("remove", &work)
    })
}

/// Fetches package lists into `work`, and returns the options that make apt use them.
fn private_lists(work: &Path) -> Result<Vec<OsString>> {
    let mut options = Vec::new();
    for (setting, name) in [("-oDir::State::Lists=", "lists"), ("-oDir::Cache=", "cache")] {
        let folder = work.join(name);
        fs::create_dir_all(folder.join("partial")).at("create", &folder)?;
        options.push([setting.as_ref(), folder.as_os_str()].join("".as_ref()));
    }
    // One broken source fails the update, but the package may well be in another.
    if let Err(error) = APT_GET.run(|apt| apt.args(&options).arg("update")) {
        tracing::warn!("{error}");
    }
    Ok(options)
}

fn download(package: &str, work: &Path, options: &[OsString]) -> Result<PathBuf> {
    let missing = || Error::NoPackage(package.into());
    let relations = APT_CACHE.run(|apt| apt.args(options).args(["depends", package]));
    let relations = relations.map_err(|_| missing())?;
    let mut dependencies =
        relations.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
    let real = dependencies.find(|name| name.starts_with("linux-image-")).unwrap_or(package);
    APT_GET.run(|apt| apt.current_dir(work).args(options).args(["download", real]))?;
    let mut files = fs::read_dir(work).at("read", work)?.flatten().map(|entry| entry.path());
    files.find(|file| file.extension().is_some_and(|end| end == "deb")).ok_or_else(missing)
}
