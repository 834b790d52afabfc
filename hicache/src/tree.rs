//! The prefix tree of sealed pages: one node a page, in a slab, evicted from the leaves.
//!
//! Whoever pins a node pins its ancestors, so every unpinned node can be reached by evicting unpinned leaves.

use std::collections::HashMap;
use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use slab::Slab;
use smallvec::SmallVec;

use crate::node_id::NodeId;
use crate::victims::{Place, Victims};
use crate::{PageId, PageKey, TenantId};

/// Which cached page is evicted first. Ties go to the least recently used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EvictionPolicy {
    /// The least recently used.
    #[default]
    Lru,
    /// The least often used.
    Lfu,
    /// Any that has been used only once.
    Slru,
}

pub(crate) struct Node {
    pub key: PageKey,
    pub tenant: TenantId,
    pub parent: Option<NodeId>,
    pub page: PageId,
    pub pins: u32,
    /// Tables that have used it, the one that filled it included.
    pub uses: u32,
    /// Whether lower tiers have been offered it since its last use.
    pub saved: bool,
    /// Whether it or an ancestor is bad. It cannot be found, and is evicted once it is unpinned.
    pub condemned: bool,
    /// The last round of the canary that took it.
    swept: u64,
    children: u32,
    /// The slot of its latest child. Most nodes have one child, so this saves a cache miss in the hash table.
    last_child: NodeId,
    /// The logical time of its last use.
    used: u64,
}

pub(crate) struct PrefixTree {
    eviction: EvictionPolicy,
    nodes: Slab<Node>,
    /// A key covers the whole prefix, so one map finds a child of any node. It holds only slots, to fit the CPU's cache.
    by_key: HashTable<NodeId>,
    hasher: RandomState,
    /// Only unpinned leaves can be evicted.
    pub victims: Victims,
    pinned: usize,
    clock: u64,
    round: u64,
    /// The round has yet to look at the slots below this.
    cursor: usize,
}

/// A key is a digest already, but one that a client could search for, so it is mixed with a secret.
fn hash(hasher: &RandomState, key: &PageKey) -> u64 {
    hasher.hash_one(u128::from_le_bytes(key.tag().0))
}

impl std::ops::Index<NodeId> for PrefixTree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.slot()]
    }
}

impl PrefixTree {
    pub fn new(eviction: EvictionPolicy, pool_pages: usize) -> Self {
        let ((nodes, by_key, hasher), victims) = (Default::default(), Victims::new(pool_pages));
        Self { eviction, nodes, by_key, hasher, victims, pinned: 0, clock: 0, round: 0, cursor: 0 }
    }

    pub fn pinned(&self) -> usize {
        self.pinned
    }

    pub fn unpinned(&self) -> usize {
        self.nodes.len() - self.pinned
    }

    pub fn find(&self, key: &PageKey) -> Option<NodeId> {
        self.by_key.find(hash(&self.hasher, key), |&id| self[id].key == *key).copied()
    }

    /// The nodes of the longest cached prefix of `keys`.
    pub fn path<'a>(&'a self, keys: &'a [PageKey]) -> impl Iterator<Item = NodeId> + 'a {
        let (mut last, mut stride) = (None::<NodeId>, 0);
        keys.iter().map_while(move |key| {
            let is_it = |id: &NodeId| self.nodes.get(id.slot()).is_some_and(|node| node.key == *key && !node.condemned);
            // A prompt's nodes tend to be evenly spaced. Guessing so lets the processor prefetch, unlike following `last_child`.
            let in_row = last.map(|last| NodeId(last.0.wrapping_add(stride))).filter(is_it);
            let id = in_row.or_else(|| {
                let id = last.map(|last| self[last].last_child).filter(is_it).or_else(|| self.find(key))?;
                stride = id.0.wrapping_sub(last.unwrap_or(id).0);
                Some(id)
            });
            last = id;
            id
        })
    }

    /// The nodes from the root to `id`.
    pub fn path_to(&self, id: NodeId) -> Vec<NodeId> {
        let mut path: Vec<NodeId> = std::iter::successors(Some(id), |&node| self[node].parent).collect();
        path.reverse();
        path
    }

    pub fn nodes(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.nodes.iter().map(|(id, node)| (NodeId::at(id), node))
    }

    /// Adds a node for each of `pages` to the end of `path`, which is pinned. Each is pinned once.
    pub fn extend(&mut self, path: &mut Vec<NodeId>, pages: impl Iterator<Item = (PageKey, PageId)>, tenant: TenantId) {
        let first = path.len();
        pages.for_each(|(key, page)| path.push(self.insert(path.last().copied(), key, page, tenant)));
        let holding = self.victims.of(tenant);
        holding.pages += path.len() - first;
        holding.pinned += path.len() - first;
        // A loop of its own lets the processor overlap the hash table's cache misses.
        let of_node = |id: &NodeId| hash(&self.hasher, &self.nodes[id.slot()].key);
        for id in path[first..].iter().filter(|id| !self.nodes[id.slot()].condemned) {
            self.by_key.insert_unique(of_node(id), *id, of_node);
        }
    }

    fn insert(&mut self, parent: Option<NodeId>, key: PageKey, page: PageId, tenant: TenantId) -> NodeId {
        let id = NodeId::at(self.nodes.vacant_key());
        if let Some(parent) = parent.map(|parent| &mut self.nodes[parent.slot()]) {
            (parent.children, parent.last_child) = (parent.children + 1, id);
        }
        let condemned = parent.is_some_and(|parent| self[parent].condemned);
        let node = Node {
            key,
            tenant,
            parent,
            page,
            pins: 1,
            uses: 1,
            saved: false,
            condemned,
            swept: 0,
            children: 0,
            last_child: id,
            used: 0,
        };
        self.nodes.insert(node);
        self.pinned += 1;
        id
    }

    pub fn pin(&mut self, id: NodeId, is_use: bool) {
        if self[id].pins == 0 {
            self.pinned += 1;
            self.victims.of(self.nodes[id.slot()].tenant).pinned += 1;
        }
        self.update(id, |node| {
            node.pins += 1;
            node.uses = node.uses.saturating_add(is_use.into());
            node.saved &= !is_use;
        });
    }

    pub fn unpin(&mut self, id: NodeId) {
        self.update(id, |node| node.pins = node.pins.checked_sub(1).expect("a page was unpinned twice"));
        if self[id].pins == 0 {
            self.pinned -= 1;
            self.victims.of(self.nodes[id.slot()].tenant).pinned -= 1;
        }
    }

    /// Makes it the most recently used.
    pub fn touch(&mut self, id: NodeId) {
        self.clock += 1;
        let now = self.clock;
        self.update(id, |node| node.used = now);
    }

    pub fn mark_saved(&mut self, id: NodeId) {
        self.nodes[id.slot()].saved = true;
    }

    /// Takes out the next `count` victims, and gives each to `evicted`. There must be so many unpinned nodes.
    pub fn evict(&mut self, count: usize, mut evicted: impl FnMut(NodeId, Node)) {
        let mut listed = SmallVec::<[(u64, NodeId); 32]>::new();
        for _ in 0..count {
            let id = self.victims.first().expect("an unpinned node has an unpinned leaf below it");
            let node = self.nodes.remove(id.slot());
            let holding = self.victims.of(node.tenant);
            holding.order.pop_first();
            holding.pages -= 1;
            listed.extend((!node.condemned).then(|| (hash(&self.hasher, &node.key), id)));
            if let Some(parent) = node.parent {
                self.update(parent, |parent| parent.children -= 1);
            }
            evicted(id, node);
        }
        // A loop of its own, as in `extend`.
        listed.into_iter().for_each(|(hash, id)| self.unlist(hash, id));
    }

    /// Condemns a node and its descendants, and gives their keys, each after its own descendants. Nodes do not list their
    /// children, so this looks at all of them; it is rare.
    pub fn condemn(&mut self, id: NodeId) -> Vec<PageKey> {
        let mut children = HashMap::<NodeId, Vec<NodeId>>::new();
        for (child, node) in self.nodes().filter(|(_, node)| !node.condemned) {
            node.parent.into_iter().for_each(|parent| children.entry(parent).or_default().push(child));
        }
        let (mut next, mut keys) = (vec![id], Vec::new());
        while let Some(id) = next.pop() {
            next.extend(children.remove(&id).unwrap_or_default());
            self.update(id, |node| node.condemned = true);
            let key = self[id].key;
            self.unlist(hash(&self.hasher, &key), id);
            keys.push(key);
        }
        keys.reverse();
        keys
    }

    pub fn start_round(&mut self) {
        (self.round, self.cursor) = (self.round + 1, self.nodes.capacity());
    }

    /// Takes up to `most` nodes that this round has not, which end a path. Gives the last, and their number.
    pub fn next_unswept(&mut self, most: usize) -> Option<(NodeId, usize)> {
        let round = self.round;
        let is_due = |node: &Node| !node.condemned && node.swept < round;
        // Children tend to lie after their parents, so going backwards finds long runs.
        self.cursor =
            (0..self.cursor).rfind(|&slot| self.nodes.get(slot).is_some_and(is_due)).map_or(0, |slot| slot + 1);
        let last = NodeId::at(self.cursor.checked_sub(1)?);
        let (mut next, mut count) = (Some(last), 0);
        while let Some(id) = next.filter(|&id| count < most && is_due(&self[id])) {
            self.nodes[id.slot()].swept = round;
            (next, count) = (self[id].parent, count + 1);
        }
        Some((last, count))
    }

    fn unlist(&mut self, hash: u64, id: NodeId) {
        if let Ok(entry) = self.by_key.find_entry(hash, |&listed| listed == id) {
            entry.remove();
        }
    }

    /// Changes a node, and keeps its place among the victims true.
    fn update(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let tenant = self[id].tenant;
        if let Some(place) = self.place(id) {
            self.victims.of(tenant).order.remove(&place);
        }
        change(&mut self.nodes[id.slot()]);
        if let Some(place) = self.place(id) {
            self.victims.of(tenant).order.insert(place);
        }
    }

    fn place(&self, id: NodeId) -> Option<Place> {
        let node = &self[id];
        let class = match self.eviction {
            _ if node.condemned => 0,
            EvictionPolicy::Lru => 1,
            EvictionPolicy::Lfu => node.uses,
            EvictionPolicy::Slru => node.uses.min(2),
        };
        (node.pins == 0 && node.children == 0).then_some((class, node.used, id))
    }
}
