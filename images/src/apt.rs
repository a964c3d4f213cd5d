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

/// Since Linux 6.19, `linux-image-VERSION` is empty, and depends on these with the same ending.
/// Ubuntu's has the kernel, and depends on the second for its modules.
const KERNEL_PARTS: [&str; 3] = ["linux-binary-", "linux-modules-", "linux-base-"];
const KERNEL_PREFIX: &str = "linux-image-";

/// The `wanted` file of a package, or of the kernel packages that it stands for. `find` looks for
/// it in their tree, which is cached only if it is there.
pub(crate) fn fetch(
    cache: &Cache,
    package: &str,
    options: &[OsString],
    wanted: &'static str,
    find: impl Fn(&Path) -> Option<PathBuf>,
) -> Result<PathBuf> {
    let find = |tree: &Path| {
        find(tree).ok_or_else(|| Error::EmptyPackage { package: package.into(), wanted })
    };
    let unpack = |draft: &Path| {
        APT_GET.path()?;
        tracing::info!("fetching {package} through apt, once, into {}", cache.path().display());
        let work = draft.join(".apt");
        fs::create_dir(&work).at("create", &work)?;
        let archives = download(package, &work, options).or_else(|error| {
            tracing::debug!("the host's package lists are missing or old: {error}");
            download(package, &work, &private_lists(&work, options)?)
        })?;
        for archive in archives {
            DPKG_DEB.run(|dpkg| dpkg.arg("--extract").arg(archive).arg(draft))?;
        }
        fs::remove_dir_all(&work).at("remove", &work)?;
        find(draft).map(drop)
    };
    let tree = cache.entry("packages", package, unpack)?;
    find(&tree).or_else(|_| {
        // relog 0.1 cached empty packages.
        fs::remove_dir_all(&tree).at("remove", &tree)?;
        find(&cache.entry("packages", package, unpack)?)
    })
}

pub(crate) fn is_cached(cache: &Cache, package: &str) -> bool {
    cache.path().join("packages").join(package).exists()
}

/// Fetches package lists into `work`, and returns the options that make apt use them.
fn private_lists(work: &Path, options: &[OsString]) -> Result<Vec<OsString>> {
    let mut options = options.to_vec();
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

fn download(package: &str, work: &Path, options: &[OsString]) -> Result<Vec<PathBuf>> {
    let names = with_contents(package, options)?;
    APT_GET.run(|apt| apt.current_dir(work).args(options).arg("download").args(names))?;
    let files = fs::read_dir(work).at("read", work)?.flatten().map(|entry| entry.path());
    Ok(files.filter(|file| file.extension().is_some_and(|end| end == "deb")).collect())
}

/// The packages that hold the files of `package`.
fn with_contents(package: &str, options: &[OsString]) -> Result<Vec<String>> {
    let relations = APT_CACHE.run(|apt| apt.args(options).args(["depends", package]));
    let relations = relations.map_err(|_| Error::NoPackage(package.into()))?;
    let dependencies: Vec<_> =
        relations.lines().filter_map(|line| line.trim().strip_prefix("Depends: ")).collect();
    let mut names = vec![package.to_owned()];
    let Some(version) = package.strip_prefix(KERNEL_PREFIX) else { return Ok(names) };
    if let Some(real) = dependencies.iter().find(|name| name.starts_with(KERNEL_PREFIX)) {
        return with_contents(real, options);
    }
    let parts = KERNEL_PARTS.map(|prefix| format!("{prefix}{version}"));
    names.extend(parts.into_iter().filter(|part| dependencies.contains(&part.as_str())));
    Ok(names)
}
