//! A sequence's page table, and the leases that hold it.

use std::sync::Arc;

use crate::node_id::NodeId;
use crate::{CacheGroups, MAX_GROUPS, PageId, PerGroup, TREE_GROUP};

/// One holder's claim on a page table. Requests, steps, reads and exports each have their own, and no page of the table
/// is reused until all are released. Dropping one frees nothing. Two are equal if they hold the same table.
#[derive(Debug, PartialEq, Eq)]
#[must_use = "a lease holds its pages until it is released"]
pub struct Lease(pub(crate) usize);

/// A sequence's pages: sealed ones, then private ones that are still filling.
pub(crate) struct PageTable {
    /// Steps share this, and a change makes a copy.
    pub pages: Arc<PerGroup<Vec<PageId>>>,
    /// The length of each group's list. It is kept here so that a step need not follow the pointer above.
    pub len: usize,
    /// The pinned node of each sealed page.
    pub sealed: Vec<NodeId>,
    /// Sealed pages that the tree already had, where the table still names its own copy.
    pub duplicates: Vec<usize>,
    /// In each independent group, the table holds no page before this one.
    pub first_held: [usize; MAX_GROUPS],
    pub leases: u32,
    /// Whether holding the pages counts as using them, for the eviction policy.
    pub is_use: bool,
}

impl PageTable {
    /// An empty table under one lease.
    pub fn new(groups: &CacheGroups, is_use: bool) -> Self {
        let pages = Arc::new(groups.all().map(|_| Vec::new()).collect());
        let (sealed, duplicates, first_held) = Default::default();
        Self { pages, len: 0, sealed, duplicates, first_held, leases: 1, is_use }
    }

    pub fn group_mut(&mut self, group: usize) -> &mut Vec<PageId> {
        &mut Arc::make_mut(&mut self.pages)[group]
    }

    /// Adds `new` pages of the tree's pool. Independent groups get the scratch page in their place.
    pub fn extend(&mut self, groups: &CacheGroups, new: &[PageId]) {
        if new.is_empty() {
            return;
        }
        self.len += new.len();
        let pages = self.pages.iter().enumerate().map(|(group, old)| {
            let mut pages = [&old[..], if groups.is_independent(group) { &[] } else { new }].concat();
            pages.resize(self.len, PageId::SCRATCH);
            pages
        });
        self.pages = Arc::new(pages.collect());
    }

    /// The table's pages in the tree's pool that no node owns.
    pub fn private(&self) -> impl Iterator<Item = PageId> + '_ {
        self.duplicates.iter().copied().chain(self.sealed.len()..self.len).map(|index| self.pages[TREE_GROUP][index])
    }
}
