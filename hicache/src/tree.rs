//! The prefix tree of sealed pages: one node a page, in a slab, evicted least recently used first.
//!
//! Whoever pins a node pins its ancestors, so every unpinned node can be reached by evicting unpinned leaves.

use std::collections::{BTreeSet, HashMap};

use slab::Slab;

use crate::{Block, PageKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeId(usize);

struct Node {
    key: PageKey,
    parent: Option<NodeId>,
    block: Block,
    children: u32,
    pins: u32,
    /// The logical time of its last unpinning.
    used: u64,
}

#[derive(Default)]
pub(crate) struct Tree {
    nodes: Slab<Node>,
    /// A key covers the whole prefix, so one map finds a child of any node.
    by_key: HashMap<PageKey, NodeId>,
    unpinned_leaves: BTreeSet<(u64, NodeId)>,
    pinned: usize,
    clock: u64,
}

impl Tree {
    pub fn pinned(&self) -> usize {
        self.pinned
    }

    pub fn unpinned(&self) -> usize {
        self.nodes.len() - self.pinned
    }

    pub fn is_pinned(&self, node: NodeId) -> bool {
        self.nodes[node.0].pins > 0
    }

    pub fn block(&self, node: NodeId) -> &Block {
        &self.nodes[node.0].block
    }

    pub fn find(&self, key: &PageKey) -> Option<NodeId> {
        self.by_key.get(key).copied()
    }

    /// The nodes of the longest cached prefix of `keys`.
    pub fn path<'a>(&'a self, keys: &'a [PageKey]) -> impl Iterator<Item = NodeId> + 'a {
        keys.iter().map_while(|key| self.find(key))
    }

    /// Adds a node, pinned once, under a parent that is pinned.
    pub fn insert(&mut self, parent: Option<NodeId>, key: PageKey, block: Block) -> NodeId {
        if let Some(parent) = parent {
            self.nodes[parent.0].children += 1;
        }
        let node = NodeId(self.nodes.insert(Node { key, parent, block, children: 0, pins: 1, used: 0 }));
        self.by_key.insert(key, node);
        self.pinned += 1;
        node
    }

    pub fn pin(&mut self, id: NodeId) {
        let node = &mut self.nodes[id.0];
        node.pins += 1;
        if node.pins == 1 {
            self.pinned += 1;
            if node.children == 0 {
                self.unpinned_leaves.remove(&(node.used, id));
            }
        }
    }

    pub fn unpin(&mut self, id: NodeId) {
        self.clock += 1;
        let node = &mut self.nodes[id.0];
        node.pins = node.pins.checked_sub(1).expect("a page was unpinned twice");
        node.used = self.clock;
        if node.pins == 0 {
            self.pinned -= 1;
            self.note_if_evictable(id);
        }
    }

    /// Removes the least recently used unpinned leaf.
    pub fn evict(&mut self) -> Option<Block> {
        let (_, id) = self.unpinned_leaves.pop_first()?;
        let node = self.nodes.remove(id.0);
        self.by_key.remove(&node.key);
        if let Some(parent) = node.parent {
            self.nodes[parent.0].children -= 1;
            self.note_if_evictable(parent);
        }
        Some(node.block)
    }

    fn note_if_evictable(&mut self, id: NodeId) {
        let node = &self.nodes[id.0];
        if node.pins == 0 && node.children == 0 {
            self.unpinned_leaves.insert((node.used, id));
        }
    }
}
