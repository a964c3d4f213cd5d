//! Call stacks that share their outer frames.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// What a frame of a profile is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Code {
    /// Not code, but the name of the process or kernel thread that ran it.
    Process,
    /// A compiled function in user mode.
    Native,
    /// A function of a script.
    Script,
    /// A function of the kernel, or the way in which that was entered.
    Kernel,
}

/// Names a node of one tree. A node comes after its parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeId(pub usize);

/// A function, as called from one stack.
#[derive(Debug, Serialize, Deserialize)]
pub struct Node {
    /// Its caller. A process has none.
    pub parent: Option<NodeId>,
    /// What it is.
    pub code: Code,
    /// Its name, which is printable and on one line.
    pub name: String,
    /// The nanoseconds spent in it, and not in what it called.
    pub own_time: u64,
}

/// Call stacks and their times.
#[derive(Default, Serialize, Deserialize)]
pub struct Tree {
    nodes: Vec<Node>,
    /// A tree that was read back is only ever added to others.
    #[serde(skip)]
    index: FxHashMap<(Option<NodeId>, Code, String), NodeId>,
}

impl Tree {
    /// Every node, by its id.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The nodes from a process down to `leaf`.
    pub fn path(&self, leaf: NodeId) -> Vec<NodeId> {
        let up = std::iter::successors(Some(leaf), |id| self.nodes[id.0].parent);
        let mut path: Vec<_> = up.collect();
        path.reverse();
        path
    }

    /// The node for a call from `parent`, which is made if it is new.
    pub(crate) fn child(&mut self, parent: Option<NodeId>, code: Code, name: String) -> NodeId {
        *self.index.entry((parent, code, name)).or_insert_with_key(|(_, _, name)| {
            self.nodes.push(Node { parent, code, name: name.clone(), own_time: 0 });
            NodeId(self.nodes.len() - 1)
        })
    }

    pub(crate) fn charge(&mut self, node: NodeId, time: u64) {
        let own_time = &mut self.nodes[node.0].own_time;
        *own_time = own_time.saturating_add(time);
    }

    pub(super) fn add(&mut self, other: &Self) {
        let mut ours: Vec<NodeId> = Vec::new();
        for node in &other.nodes {
            let id = self.child(node.parent.map(|id| ours[id.0]), node.code, node.name.clone());
            self.charge(id, node.own_time);
            ours.push(id);
        }
    }
}
