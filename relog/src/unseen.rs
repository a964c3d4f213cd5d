//! Warns of what a listing of files or connections may lack.

use std::path::Path;

use relog_analysis::io::Unseen;
use relog_replay::time::ranges_text;

pub fn warn(file: &Path, unseen: &Unseen) {
    let file = file.display();
    if !unseen.gaps.is_empty() {
        tracing::warn!("{file} has gaps, and shows nothing of {}", ranges_text(&unseen.gaps));
    }
    if unseen.memory {
        tracing::warn!("{file} lacks parts of the kernel's memory, so it may not show everything");
    }
}
