//! What happened to files, and what they held.
//!
//! # The idea
//!
//! However a file is written, its bytes end up in the kernel's page cache, which a replay has in its
//! RAM. So no write is copied. A version of a file is the page cache at that instant, and whatever
//! pages the kernel had dropped by then, which are saved as it drops them.
//!
//! ```text
//! the kernel's hooks ------+                      +--> FileEvent: the listing
//!                          +--> FileWatcher --Note+--> Recall: one version of one file
//! stores to mapped pages --+                      +--> lineage
//! ```
//!
//! A file is an inode, whatever its names. Nothing is assumed across a gap: every file is then new.

mod contents;
mod mapped;
mod recall;
mod table;
mod watcher;

use std::ops::Range;

use relog_introspect::Text;
use relog_replay::Timestamp;
use serde::{Deserialize, Serialize};

use crate::io::Actor;
pub use contents::Contents;
pub(crate) use recall::Recall;
pub use recall::{RecallError, recall};
pub(crate) use table::FileId;
pub(crate) use watcher::{FileWatcher, NewBytes, Note};

/// Something that a process did to a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEvent {
    /// The file's path as that process saw it. After a rename, the new one.
    pub path: Text,
    /// What it did.
    pub change: FileChange,
    /// When that was complete.
    pub at: Timestamp,
    /// The process.
    pub by: Actor,
}

/// What can be done to a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileChange {
    /// It was made, or got this name as a hard link.
    Create,
    /// These bytes were written. For a mapping they are the whole pages that were stored to.
    Write(Range<u64>),
    /// It was cut or extended to this size.
    Truncate(u64),
    /// It was renamed from this path. A folder's rename is one event.
    Rename(Text),
    /// This name was removed.
    Delete,
}

impl FileChange {
    /// Its kind, in one word.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Write(_) => "write",
            Self::Truncate(_) => "truncate",
            Self::Rename(_) => "rename",
            Self::Delete => "delete",
        }
    }
}

/// Makes one event of the writes that follow each other in a file.
pub fn join_writes(events: &mut Vec<FileEvent>) {
    events.dedup_by(|later, earlier| {
        let (FileChange::Write(first), FileChange::Write(second)) =
            (&mut earlier.change, &later.change)
        else {
            return false;
        };
        let goes_on =
            first.end == second.start && earlier.path == later.path && earlier.by == later.by;
        if goes_on {
            (first.end, earlier.at) = (second.end, later.at);
        }
        goes_on
    });
}
