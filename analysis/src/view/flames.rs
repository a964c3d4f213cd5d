//! A profile as the page's flame graph takes it.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::data::shortened;
use crate::profile::{Code, Tree};

/// Templates make names of thousands of characters.
const NAME_CHARS: usize = 200;

#[derive(Serialize)]
pub(super) struct Flames {
    names: Vec<String>,
    /// For each frame in preorder: its depth, its name, its color and its microseconds.
    nodes: Vec<u64>,
}

impl Flames {
    /// Keeps at most the `most` widest frames.
    pub fn new(tree: &Tree, most: usize, omissions: &mut Vec<String>) -> Self {
        let nodes = tree.nodes();
        let mut times: Vec<u64> = nodes.iter().map(|node| node.own_time).collect();
        let mut total = 0u64;
        for (index, node) in nodes.iter().enumerate().rev() {
            let time = times[index];
            let above = node.parent.map_or(&mut total, |parent| &mut times[parent.0]);
            *above = above.saturating_add(time);
        }
        // A caller is at least as wide and has a lower index, so it is kept with what it calls.
        let mut widest: Vec<usize> = (0..nodes.len()).collect();
        widest.sort_by_key(|&index| Reverse(times[index]));
        if widest.len() > most {
            omissions.push(format!(
                "The {} narrowest frames of the flame graph are left out. relog profile has them all.",
                widest.drain(most..).len()
            ));
        }
        let mut children: FxHashMap<Option<usize>, Vec<usize>> = FxHashMap::default();
        for index in widest {
            children.entry(nodes[index].parent.map(|id| id.0)).or_default().push(index);
        }

        let mut flames = Self { names: vec!["all".into()], nodes: vec![0, 0, 0, total / 1000] };
        let mut names: FxHashMap<&str, usize> = FxHashMap::default();
        let below = |parent, depth: u64| {
            children.get(&parent).into_iter().flatten().rev().map(move |&index| (index, depth))
        };
        let mut stack: Vec<_> = below(None, 1).collect();
        while let Some((index, depth)) = stack.pop() {
            let node = &nodes[index];
            let name = *names.entry(&node.name).or_insert_with(|| {
                flames.names.push(shortened(node.name.clone(), NAME_CHARS));
                flames.names.len() - 1
            });
            flames.nodes.extend([depth, name as u64, color(node.code), times[index] / 1000]);
            stack.extend(below(Some(index), depth + 1));
        }
        flames
    }
}

/// An index into the colors of `page/flame.js`.
fn color(code: Code) -> u64 {
    match code {
        Code::Process => 0,
        Code::Native => 1,
        Code::Script => 2,
        Code::Kernel => 3,
    }
}
