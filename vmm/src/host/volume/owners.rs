//! Who owns each file in the guest's eyes. On the host, no owner ever changes.

use std::collections::HashMap;

use super::protocol::ROOT;

/// A user and a group of the guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Owner {
    pub uid: u32,
    pub gid: u32,
}

/// A file belongs to the owner of the top folder, unless the guest made it as or gave it to
/// somebody else.
#[derive(Default)]
pub(super) struct Owners {
    top: Owner,
    others: HashMap<u64, Owner>,
}

impl Owners {
    pub fn of(&self, node: u64) -> Owner {
        self.others.get(&node).copied().unwrap_or(self.top)
    }

    pub fn set(&mut self, node: u64, owner: Owner) {
        if node == ROOT {
            self.top = owner;
        } else if owner == self.top {
            self.forget(node);
        } else {
            self.others.insert(node, owner);
        }
    }

    pub fn forget(&mut self, node: u64) {
        self.others.remove(&node);
    }
}
