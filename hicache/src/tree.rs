//! The prefix tree of sealed pages: one node a page, in a slab, evicted from the leaves.
//!
//! Whoever pins a node pins its ancestors, so every unpinned node can be reached by evicting unpinned leaves.

use std::collections::{BTreeSet, HashMap};

use slab::Slab;

use crate::{Block, PageKey};

/// Which cached page goes first. Ties go to the least recently used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Eviction {
    /// The least recently used.
    #[default]
    Lru,
    /// The least often used.
    Lfu,
    /// Any that has been used only once.
    Slru,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeId(usize);

pub(crate) struct Node {
    pub key: PageKey,
    pub parent: Option<NodeId>,
    pub block: Block,
    pub pins: u32,
    /// Tables that have used it, the one that filled it included.
    pub uses: u32,
    /// Whether lower tiers have been offered it since its last use.
    pub saved: bool,
    children: u32,
    /// The logical time of its last use.
    used: u64,
}

#[derive(Default)]
pub(crate) struct Tree {
    eviction: Eviction,
    nodes: Slab<Node>,
    /// A key covers the whole prefix, so one map finds a child of any node.
    by_key: HashMap<PageKey, NodeId>,
    /// The unpinned leaves, first to go first.
    victims: BTreeSet<(u32, u64, NodeId)>,
    pinned: usize,
    clock: u64,
}

impl std::ops::Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}

impl Tree {
    pub fn new(eviction: Eviction) -> Self {
        Self { eviction, ..Self::default() }
    }

    pub fn pinned(&self) -> usize {
        self.pinned
    }

    pub fn unpinned(&self) -> usize {
        self.nodes.len() - self.pinned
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
        let node = Node { key, parent, block, pins: 1, uses: 1, saved: false, children: 0, used: 0 };
        let id = NodeId(self.nodes.insert(node));
        self.by_key.insert(key, id);
        self.pinned += 1;
        id
    }

    pub fn pin(&mut self, id: NodeId, is_use: bool) {
        self.pinned += usize::from(self[id].pins == 0);
        self.update(id, |node| {
            node.pins += 1;
            node.uses = node.uses.saturating_add(is_use.into());
            node.saved &= !is_use;
        });
    }

    pub fn unpin(&mut self, id: NodeId) {
        self.update(id, |node| node.pins = node.pins.checked_sub(1).expect("a page was unpinned twice"));
        self.pinned -= usize::from(self[id].pins == 0);
    }

    /// Makes it the most recently used.
    pub fn touch(&mut self, id: NodeId) {
        self.clock += 1;
        let now = self.clock;
        self.update(id, |node| node.used = now);
    }

    pub fn mark_saved(&mut self, id: NodeId) {
        self.nodes[id.0].saved = true;
    }

    /// The next node to be evicted.
    pub fn victim(&self) -> Option<NodeId> {
        self.victims.first().map(|&(.., id)| id)
    }

    pub fn evict(&mut self) -> Option<Node> {
        let (.., id) = self.victims.pop_first()?;
        let node = self.nodes.remove(id.0);
        self.by_key.remove(&node.key);
        if let Some(parent) = node.parent {
            self.update(parent, |parent| parent.children -= 1);
        }
        Some(node)
    }

    /// Changes a node, and keeps its place among the victims true.
    fn update(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        if let Some(place) = self.place(id) {
            self.victims.remove(&place);
        }
        change(&mut self.nodes[id.0]);
        self.victims.extend(self.place(id));
    }

    fn place(&self, id: NodeId) -> Option<(u32, u64, NodeId)> {
        let node = &self[id];
        let class = match self.eviction {
            Eviction::Lru => 0,
            Eviction::Lfu => node.uses,
            Eviction::Slru => node.uses.min(2),
        };
        (node.pins == 0 && node.children == 0).then_some((class, node.used, id))
    }
}
