//! The files of an image, in a folder or in a tar archive.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Take},
    ops::Range,
    path::{Path, PathBuf},
};

use data_encoding::HEXLOWER;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::{invalid, tree::within_root};
use crate::{Cache, compression};

/// Registries refuse manifests of a quarter of this.
const MAX_JSON_BYTES: u64 = 16 << 20;

pub enum Store {
    Folder(PathBuf),
    /// The archive, and where each of its files lies.
    Archive(File, HashMap<PathBuf, Range<u64>>),
}

impl Store {
    /// A compressed archive is unpacked into a nameless file in the cache.
    pub fn open(path: &Path, cache: &Cache) -> io::Result<Self> {
        let metadata = fs::metadata(path).map_err(|error| {
            invalid(format_args!("{error}; --image takes a path, such as that of `docker save -o`"))
        })?;
        if metadata.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        if !metadata.is_file() {
            return Err(invalid("it is neither a folder nor a file"));
        }
        let mut reader = BufReader::new(File::open(path)?);
        let mut archive = if compression::is_stream(reader.fill_buf()?) {
            fs::create_dir_all(cache.path())?;
            let mut plain = tempfile::tempfile_in(cache.path())?;
            io::copy(&mut compression::stream(reader)?, &mut plain)?;
            plain
        } else {
            reader.into_inner()
        };
        archive.rewind()?;
        // The library's message would quote whatever bytes it took for a name.
        let members =
            members(&archive).map_err(|_| invalid("it is not a tar archive, or is damaged"))?;
        let length = archive.metadata()?.len();
        if members.values().any(|member| member.end > length) {
            return Err(invalid("the archive is cut short"));
        }
        Ok(Self::Archive(archive, members))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.file(name).is_ok()
    }

    /// Opens a file. If it is named after its SHA-256, as blobs are, that is checked first.
    pub fn checked(&self, name: &str) -> io::Result<Take<File>> {
        let stem = Path::new(name).file_stem().unwrap_or_default().to_string_lossy();
        let is_digest = HEXLOWER.decode(stem.as_bytes()).is_ok_and(|bytes| bytes.len() == 32);
        if is_digest && sha256(self.file(name)?)? != stem {
            return Err(invalid(format_args!("{name} does not match its digest")));
        }
        self.file(name)
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> io::Result<T> {
        let file = self.checked(name)?;
        if file.limit() > MAX_JSON_BYTES {
            return Err(invalid(format_args!("{name} is over {} MiB", MAX_JSON_BYTES >> 20)));
        }
        serde_json::from_reader(BufReader::new(file))
            .map_err(|error| invalid(format_args!("{name} is not valid: {error}")))
    }

    /// The files of an archive share one offset, so only the latest may be read.
    fn file(&self, name: &str) -> io::Result<Take<File>> {
        let missing = || invalid(format_args!("{name} is missing"));
        let path = within_root(name.as_ref())?;
        match self {
            Self::Folder(folder) => {
                let path = Some(folder.join(path)).filter(|path| path.is_file());
                let opened = File::open(path.ok_or_else(missing)?);
                let file = opened.map_err(|error| invalid(format_args!("{name}: {error}")))?;
                let length = file.metadata()?.len();
                Ok(file.take(length))
            }
            Self::Archive(archive, members) => {
                let member = members.get(&path).ok_or_else(missing)?;
                let mut file = archive.try_clone()?;
                file.seek(SeekFrom::Start(member.start))?;
                Ok(file.take(member.end - member.start))
            }
        }
    }
}

fn members(archive: &File) -> io::Result<HashMap<PathBuf, Range<u64>>> {
    let (mut members, mut links) = (HashMap::new(), Vec::new());
    for entry in tar::Archive::new(archive).entries_with_seek()? {
        let entry = entry?;
        let (path, kind) = (within_root(&entry.path()?)?, entry.header().entry_type());
        if kind.is_file() {
            let start = entry.raw_file_position();
            members.insert(path, start..start.saturating_add(entry.size()));
        } else if let Some(target) = entry.link_name()? {
            // `docker save` stores a repeated layer as a link.
            let target = if kind.is_symlink() {
                path.with_file_name(target.as_os_str())
            } else {
                target.into()
            };
            links.extend(within_root(&target).ok().map(|target| (path, target)));
        }
    }
    for (path, target) in links {
        if let Some(member) = members.get(&target) {
            members.insert(path, member.clone());
        }
    }
    Ok(members)
}

/// The SHA-256 of all that `reader` has, in hexadecimal.
pub fn sha256(reader: impl Read) -> io::Result<String> {
    Hashing::new(reader).finish()
}

/// Hashes what is read through it.
pub struct Hashing<R> {
    reader: R,
    hash: Sha256,
}

impl<R: Read> Hashing<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, hash: Sha256::new() }
    }

    /// Reads the rest, and returns the SHA-256 of everything in hexadecimal.
    pub fn finish(mut self) -> io::Result<String> {
        io::copy(&mut self, &mut io::sink())?;
        Ok(HEXLOWER.encode(&self.hash.finalize()))
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(buffer)?;
        self.hash.update(&buffer[..length]);
        Ok(length)
    }
}
