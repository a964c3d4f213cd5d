//! Makes an ext4 image of a folder, without root.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::{
    Cache,
    cache::stamp,
    error::{At, Error, Result},
    tool::Tool,
};

const MKE2FS: Tool = Tool { program: "mke2fs", package: "e2fsprogs" };
const UNSHARE: Tool = Tool { program: "unshare", package: "util-linux" };
pub(crate) const BLOCK_SIZE: u64 = 4096;
/// Room for what the guest writes. The image is sparse, so this takes no space.
const FREE_SPACE: u64 = 16 << 30;
const FREE_INODES: u64 = 1 << 20;
const IMAGE: &str = "root.ext4";

/// The cached image of a folder, made anew if anything in the folder has changed.
pub(crate) fn image(cache: &Cache, folder: &Path) -> Result<PathBuf> {
    let real = folder.canonicalize().at("open the root", folder)?;
    if !real.is_dir() {
        return Err(Error::NotAFolder(folder.into()));
    }
    let survey = Survey::of(&real)?;
    let family = format!("{:016x}", xxh3_64(real.as_os_str().as_encoded_bytes()));
    let entry = cache.entry("roots", &format!("{family}-{:016x}", survey.digest), |draft| {
        tracing::info!("making an image of {}, once until it changes", folder.display());
        // A guest that still runs on an older image keeps it open.
        let shelf = draft.parent().unwrap_or(draft);
        for older in fs::read_dir(shelf).at("read", shelf)?.flatten() {
            if older.file_name().as_encoded_bytes().starts_with(family.as_bytes()) {
                _ = fs::remove_dir_all(older.path());
            }
        }
        make(&real, &survey, &draft.join(IMAGE), Owners::UserIsRoot)
    })?;
    Ok(entry.join(IMAGE))
}

/// Makes `image` from a folder, as it is.
pub(crate) fn make_plain(folder: &Path, image: &Path) -> Result<()> {
    make(folder, &Survey::of(folder)?, image, Owners::Kept)
}

#[derive(PartialEq, Eq)]
enum Owners {
    Kept,
    /// In a tree that an ordinary user unpacked, that user stands for root.
    UserIsRoot,
}

struct Survey {
    digest: u64,
    files: u64,
    bytes: u64,
}

impl Survey {
    fn of(folder: &Path) -> Result<Self> {
        let (mut digest, mut files, mut bytes) = (Xxh3::new(), 0, 0);
        let unreadable = |error: walkdir::Error| {
            let path = error.path().unwrap_or(folder).to_owned();
            let error = error.into_io_error().unwrap_or(std::io::ErrorKind::Other.into());
            Error::Io { action: "read", path, error }
        };
        for entry in walkdir::WalkDir::new(folder).sort_by_file_name() {
            let entry = entry.map_err(unreadable)?;
            let metadata = entry.metadata().map_err(unreadable)?;
            digest.update(entry.path().as_os_str().as_encoded_bytes());
            digest.update(&stamp(&metadata));
            files += 1;
            bytes += metadata.len().next_multiple_of(BLOCK_SIZE) + BLOCK_SIZE;
        }
        Ok(Self { digest: digest.digest(), files, bytes })
    }
}

fn make(folder: &Path, survey: &Survey, image: &Path, owners: Owners) -> Result<()> {
    let size = survey.bytes + FREE_SPACE;
    let file = File::create(image).at("create", image)?;
    file.set_len(size).at("create", image)?;
    let inodes = (survey.files + FREE_INODES).to_string();
    // No journal, since the guest's writes are dropped at the end.
    let options = ["-q", "-t", "ext4", "-O", "^has_journal,^metadata_csum,uninit_bg", "-m", "0"];
    let layout = ["-b", "4096", "-N", &inodes, "-E", "lazy_itable_init=1,nodiscard", "-d"];
    let arguments = || options.iter().chain(&layout).map(Path::new).chain([folder, image]);

    let user = file.metadata().at("read", image)?.uid();
    let mke2fs = MKE2FS.path()?;
    let is_users = user != 0 && fs::metadata(folder).at("read", folder)?.uid() == user;
    if owners == Owners::UserIsRoot && is_users {
        match UNSHARE.run(|unshare| unshare.arg("--map-root-user").arg(mke2fs).args(arguments())) {
            Ok(_) => return Ok(()),
            Err(error) => tracing::debug!("the files keep their owner: {error}"),
        }
    }
    // That variable would cap the times of the files.
    MKE2FS.run(|mke2fs| mke2fs.env_remove("SOURCE_DATE_EPOCH").args(arguments())).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_is_reused_until_the_folder_changes() {
        let work = tempfile::tempdir().unwrap();
        let (cache, root) = (Cache::at(work.path().join("cache")), work.path().join("root"));
        fs::create_dir_all(root.join("etc")).unwrap();
        fs::write(root.join("etc/name"), "one").unwrap();
        let first = image(&cache, &root).unwrap();
        assert_eq!(image(&cache, &root).unwrap(), first);

        fs::write(root.join("etc/name"), "two").unwrap();
        let second = image(&cache, &root).unwrap();
        assert!(second.exists() && !first.exists());
    }
}
