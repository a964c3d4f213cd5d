//! Warnings that the guest can cause at will.

use std::collections::HashSet;

const MAX_NOTICES: usize = 20;

/// Gives each warning once, and only so many in all.
#[derive(Default)]
pub(super) struct Notices(HashSet<String>);

impl Notices {
    pub fn give(&mut self, notice: String) {
        if self.0.len() == MAX_NOTICES || self.0.contains(&notice) {
            return tracing::debug!("{notice}");
        }
        tracing::warn!("{notice}");
        self.0.insert(notice);
        if self.0.len() == MAX_NOTICES {
            tracing::warn!("further warnings about the guest's network are shown only with -v");
        }
    }
}
