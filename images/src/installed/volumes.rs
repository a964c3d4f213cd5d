//! The file systems on a disk that can be read, and what is wrong with the others.

use std::{io, rc::Rc};

use relog_disk::DiskFile;

use super::{
    file_system::{self, FileSystem},
    partitions,
    region::Region,
};

const MOST_TEXT_BYTES: u64 = 1 << 20;
const MOST_FILE_BYTES: u64 = 256 << 20;

/// A file system and its place.
pub(super) struct Volume {
    /// The number of its partition, unless it fills the disk.
    pub partition: Option<u32>,
    files: Box<dyn FileSystem>,
}

impl Volume {
    pub fn read(&self, path: &str) -> io::Result<Option<Vec<u8>>> {
        self.files.read(path, MOST_FILE_BYTES).map_err(|error| self.unreadable(path, &error))
    }

    pub fn read_text(&self, path: &str) -> io::Result<Option<String>> {
        let bytes = self.files.read(path, MOST_TEXT_BYTES);
        let bytes = bytes.map_err(|error| self.unreadable(path, &error))?;
        Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).into()))
    }

    /// The names in a folder, with the highest version first.
    pub fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let mut names = self.files.list(path).map_err(|error| self.unreadable(path, &error))?;
        names.retain(|name| !name.starts_with('.'));
        names.sort_by_cached_key(|name| std::cmp::Reverse(version_key(name)));
        Ok(names)
    }

    fn unreadable(&self, path: &str, error: &io::Error) -> io::Error {
        io::Error::other(format!("{path:?} on {} is unreadable: {error}", name(self.partition)))
    }
}

/// The volumes of a disk, and a remark on each file system that cannot be read.
pub(super) fn open(disk: &Rc<DiskFile>) -> io::Result<(Vec<Volume>, Vec<String>)> {
    let partitions = partitions::read(disk)
        .map_err(|error| io::Error::other(format!("its partition table is unreadable: {error}")))?;
    let mut places: Vec<_> =
        partitions.into_iter().map(|one| (Some(one.number), one.range)).collect();
    if places.is_empty() {
        places.push((None, 0..disk.size()));
    }
    let (mut volumes, mut remarks) = (Vec::new(), Vec::new());
    for (partition, range) in places {
        if range.start > range.end || range.end > disk.size() {
            let problem = format!("it is cut short, and ends before {} does", name(partition));
            return Err(io::Error::other(problem));
        }
        match file_system::open(Region::new(disk, range)) {
            Ok(files) => volumes.extend(files.map(|files| Volume { partition, files })),
            Err(error) => remarks.push(format!("{} is unreadable: {error}", name(partition))),
        }
    }
    Ok((volumes, remarks))
}

fn name(partition: Option<u32>) -> String {
    partition.map_or("the disk".into(), |number| format!("partition {number}"))
}

/// Orders names by the values of the numbers in them, so that 6.12 comes after 6.9.
fn version_key(name: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.into())).collect()
}

#[cfg(test)]
impl Volume {
    /// A partition that holds these files.
    pub fn of(partition: u32, files: &'static [(&str, &str)]) -> Self {
        struct Listed(&'static [(&'static str, &'static str)]);
        impl FileSystem for Listed {
            fn read(&self, path: &str, _: u64) -> io::Result<Option<Vec<u8>>> {
                Ok(self.0.iter().find(|file| file.0 == path).map(|file| file.1.into()))
            }

            fn list(&self, path: &str) -> io::Result<Vec<String>> {
                let inside = self.0.iter().filter_map(|file| file.0.strip_prefix(path));
                let names = inside.filter_map(|rest| rest.split('/').find(|name| !name.is_empty()));
                Ok(names.map(Into::into).collect())
            }
        }
        Self { partition: Some(partition), files: Box::new(Listed(files)) }
    }
}
