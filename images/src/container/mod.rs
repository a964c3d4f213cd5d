//! Container images: from an OCI layout or a `docker save` archive to a root disk.
//!
//! `store` reads the files of a folder or an archive, and `manifest` picks an image among them.
//! `layer` reads each layer, `tree` merges them in memory, and `disk` writes the result as ext4.
//!
//! An image is untrusted. No path in a layer reaches the host's file system until the tree is
//! complete, and by then every parent of every path is a plain folder.

mod disk;
mod layer;
mod manifest;
mod store;
mod tree;

use std::{
    ffi::OsString,
    fmt, fs, io,
    path::{Path, PathBuf},
};

use oci_spec::image::{Arch, Config, ImageConfiguration, Os};
use relog_guest_tools::{GROUPS_PATH, Job, USERS_PATH};

use crate::{
    Cache,
    error::{At, Error, Result},
};
use manifest::Manifest;
use store::Store;
use tree::Tree;

const DISK: &str = "root.ext4";

/// Where a container image is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ImageName {
    /// A folder or an archive.
    pub path: PathBuf,
    /// Which of its images, if it holds several.
    pub tag: Option<String>,
}

impl ImageName {
    fn refuse(&self, reason: impl fmt::Display) -> Error {
        Error::Image { path: self.path.clone(), reason: reason.to_string() }
    }
}

/// An image that is ready to boot.
pub(crate) struct Image {
    name: ImageName,
    config: Config,
    /// Its entry in the cache, with the disk and copies of the files that name users and groups.
    pub folder: PathBuf,
}

impl Image {
    /// Checks an image, and unpacks it unless the cache has the same layers.
    pub fn open(cache: &Cache, name: &ImageName) -> Result<Self> {
        let refuse = |error: io::Error| name.refuse(error);
        let store = Store::open(&name.path, cache).map_err(refuse)?;
        let manifest = Manifest::choose(&store, name.tag.as_deref()).map_err(refuse)?;
        let configuration: ImageConfiguration = store.json(&manifest.config).map_err(refuse)?;
        let (os, architecture) = (configuration.os(), configuration.architecture());
        if (os, architecture) != (&Os::Linux, &Arch::Amd64) {
            return Err(name.refuse(format_args!("it is for {os}/{architecture}, not linux/amd64")));
        }
        let digests = configuration.rootfs().diff_ids();
        if digests.len() != manifest.layers.len() {
            return Err(name.refuse("its manifest and its configuration list different layers"));
        }

        let key = store::sha256(digests.join(" ").as_bytes()).map_err(refuse)?;
        let folder = cache.entry("images", &key, |draft| {
            tracing::info!("unpacking {}, once", name.path.display());
            let work = tempfile::tempdir_in(draft).at("write to", draft)?;
            let mut tree = Tree::new(work.path());
            for (number, (path, digest)) in (1..).zip(manifest.layers.iter().zip(digests)) {
                let applied =
                    store.checked(path).and_then(|blob| layer::apply(blob, digest, &mut tree));
                applied.map_err(|error| name.refuse(format_args!("layer {number}: {error}")))?;
            }
            keep_accounts(&tree, draft).at("write to", draft)?;
            disk::write(&tree, &work.path().join("root"), &draft.join(DISK))
        })?;
        let config = configuration.config().clone().unwrap_or_default();
        Ok(Self { name: name.clone(), config, folder })
    }

    pub fn disk(&self) -> PathBuf {
        self.folder.join(DISK)
    }

    /// Fills in what the user left open, as `docker run` does.
    pub fn configure(&self, job: &mut Job) -> Result<()> {
        let config = &self.config;
        let words = |list: &Option<Vec<String>>| -> Vec<OsString> {
            list.iter().flatten().map(Into::into).collect()
        };
        let text = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        if job.command.is_empty() {
            job.command = words(config.cmd());
        }
        // An entry point of one empty word is how an image clears that of its base.
        let entry_point = Some(words(config.entrypoint())).filter(|words| *words != [""]);
        job.command.splice(..0, entry_point.unwrap_or_default());
        job.environment.splice(..0, words(config.env()));
        job.user = job.user.take().or(text(config.user()));
        job.directory = job.directory.take().or(text(config.working_dir()).map(Into::into));
        job.stop_signal = text(config.stop_signal()).and_then(|name| stop_signal(&name));

        if job.command.is_empty() {
            return Err(self.name.refuse("it has no command; give one after --"));
        }
        let strings = job.command.iter().chain(&job.environment).map(AsRef::as_ref);
        let mut strings =
            strings.chain(job.directory.as_deref()).chain(job.user.iter().map(Path::new));
        if strings.any(|string| string.as_os_str().as_encoded_bytes().contains(&0)) {
            return Err(self.name.refuse("its configuration holds a NUL"));
        }
        Ok(())
    }
}

/// Copies the files that name users and groups, so that `--user` can be checked before boot.
fn keep_accounts(tree: &Tree, folder: &Path) -> io::Result<()> {
    fs::create_dir(folder.join("etc"))?;
    for path in [USERS_PATH, GROUPS_PATH] {
        let content = tree.content_at(path.as_ref()).map(fs::read).transpose()?;
        fs::write(folder.join(&path[1..]), content.unwrap_or_default())?;
    }
    Ok(())
}

/// The number of a signal that is given as `3`, `QUIT` or `SIGQUIT`.
fn stop_signal(text: &str) -> Option<u8> {
    let name = format!("SIG{}", text.to_ascii_uppercase().trim_start_matches("SIG"));
    let is_named = |number: u8| signal_hook::low_level::signal_name(number.into()) == Some(&name);
    let found = (1..=64).find(|&number| text.parse() == Ok(number) || is_named(number));
    if found.is_none() {
        tracing::warn!("the image's stop signal {text:?} is unknown; its command will get SIGTERM");
    }
    found
}

/// What is wrong with an image, as the rest of a sentence that names it.
fn invalid(reason: impl fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.to_string())
}
