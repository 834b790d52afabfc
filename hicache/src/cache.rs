//! The prefix cache of one tier: page tables, the leases that hold them, and the prefix tree that outlives them.
//!
//! A lease holds a whole page table, so that taking one for a step costs the same for any length of sequence.

mod groups;
mod shares;
mod snapshots;
mod sweep;

use std::ops::Range;
use std::sync::Arc;

use slab::Slab;
use smallvec::SmallVec;

pub use self::sweep::Sweep;
use crate::independent::IndependentGroup;
use crate::node_id::NodeId;
use crate::pool::PagePool;
use crate::table::PageTable;
use crate::tree::PrefixTree;
use crate::{
    Block, CacheGroups, EvictionPolicy, Lease, PageCounts, PageId, PageKey, PageStates, PageTransition, PerGroup,
    TREE_GROUP, TenantId,
};

/// Allocates, shares and evicts the pages of one tier, as SGLang's radix cache does. It never touches their bytes.
pub struct PrefixCache {
    groups: CacheGroups,
    /// The page ids of the tree, and of every group that is not independent.
    pool: PagePool,
    tree: PrefixTree,
    independent: Vec<IndependentGroup>,
    tables: Slab<PageTable>,
    /// Pages of `pool` that a table holds and no node owns.
    private_pages: usize,
    evicted: Vec<PageKey>,
}

impl PrefixCache {
    /// `pages` has the size of each group's pool, without the scratch page. Only an independent group's may differ from
    /// the first.
    pub fn new(groups: &CacheGroups, pages: &[usize], eviction: EvictionPolicy) -> Self {
        let with_tree = || groups.all().filter(|&group| !groups.is_independent(group));
        let fits = pages.len() == groups.all().len() && with_tree().all(|group| pages[group] == pages[TREE_GROUP]);
        assert!(fits, "pools of {pages:?} pages do not suit {groups:?}");
        let independent = |group| IndependentGroup::new(group, pages[group], groups.is_snapshot(group));
        Self {
            groups: groups.clone(),
            pool: PagePool::new(with_tree(), pages[TREE_GROUP]),
            tree: PrefixTree::new(eviction, pages[TREE_GROUP]),
            independent: groups.independent().map(independent).collect(),
            tables: Slab::new(),
            private_pages: 0,
            evicted: Vec::new(),
        }
    }

    /// How many of `keys`, from the first, are in the tree, tombstones included. It changes nothing.
    pub fn probe(&self, keys: &[PageKey]) -> usize {
        self.tree.path(keys).count()
    }

    /// How many of `keys`, from the first, are cached and have been used more than once.
    pub fn probe_reused(&self, keys: &[PageKey]) -> usize {
        self.tree.path(keys).take_while(|&node| self.tree[node].uses > 1).count()
    }

    /// Whether the tree has this page.
    pub fn contains(&self, key: &PageKey) -> bool {
        self.tree.find(key).is_some()
    }

    /// Makes the cached prefix of `keys` the most recently used.
    pub fn touch(&mut self, keys: &[PageKey]) {
        let path: Vec<NodeId> = self.tree.path(keys).collect();
        path.iter().for_each(|&node| self.tree.touch(node));
        for independent in &mut self.independent {
            let boundary = match self.groups.is_snapshot(independent.group) {
                true => path.iter().rposition(|&node| independent.page_of(node).is_some()).map_or(0, |last| last + 1),
                false => path.len(),
            };
            let needed = self.groups.needed(independent.group, boundary);
            path[needed].iter().for_each(|&node| independent.touch(node));
        }
    }

    /// The most pages that a table which starts with the cached prefix of `keys` could have.
    pub fn room_for(&self, keys: &[PageKey]) -> usize {
        self.room() + self.tree.path(keys).take_while(|&node| self.tree[node].pins > 0).count()
    }

    /// Opens a table of `len` pages that starts with the cached prefix of `keys`. It holds no page of an
    /// independent group until it is told to [`cover`](Self::cover) some. On failure nothing is evicted.
    pub fn open(&mut self, keys: &[PageKey], len: usize) -> Option<Lease> {
        (len <= self.room_for(keys)).then(|| {
            let lease = self.table(self.tree.path(keys).collect(), true);
            assert!(self.grow(&lease, len), "the room was counted");
            lease
        })
    }

    /// Holds the cached prefix of `keys` in place, without making it any more recent or popular.
    pub fn hold(&mut self, keys: &[PageKey]) -> Lease {
        self.table(self.tree.path(keys).collect(), false)
    }

    fn table(&mut self, sealed: Vec<NodeId>, is_use: bool) -> Lease {
        let mut table = PageTable::new(&self.groups, is_use);
        sealed.iter().for_each(|&node| self.tree.pin(node, is_use));
        table.extend(&self.groups, &sealed.iter().map(|&node| self.tree[node].page).collect::<Vec<_>>());
        Lease(self.tables.insert(PageTable { sealed, ..table }))
    }

    /// Grows a table to at least `len` pages, evicting if it must. All or nothing.
    #[must_use]
    pub fn grow(&mut self, lease: &Lease, len: usize) -> bool {
        let missing = len.saturating_sub(self.len(lease));
        if missing > self.room() {
            return false;
        }
        self.evict(missing.saturating_sub(self.pool.free()));
        let new: SmallVec<[PageId; 4]> = (0..missing).map(|_| self.pool.take()).collect();
        self.tables[lease.0].extend(&self.groups, &new);
        self.private_pages += missing;
        true
    }

    /// Another lease on the same table.
    #[inline]
    pub fn share(&mut self, lease: &Lease) -> Lease {
        self.tables[lease.0].leases += 1;
        Lease(lease.0)
    }

    /// Ends a lease. After a table's last one, its sealed pages can be evicted and the rest are free.
    #[inline]
    pub fn release(&mut self, lease: Lease) {
        self.tables[lease.0].leases -= 1;
        if self.tables[lease.0].leases == 0 {
            self.close(lease);
        }
    }

    fn close(&mut self, lease: Lease) {
        let mut table = self.tables.remove(lease.0);
        let len = table.len;
        self.independent.iter_mut().for_each(|independent| independent.release(&mut table, len, |_| true));
        for page in table.private() {
            self.pool.give_back(page);
            self.private_pages -= 1;
        }
        for node in table.sealed {
            if table.is_use {
                self.tree.touch(node);
            }
            self.tree.unpin(node);
        }
        self.evict_condemned();
    }

    /// Seals the table's next pages, which are full and have their trailers. It says whether others can find them,
    /// which they cannot if the table [is tainted](Self::is_tainted).
    pub fn seal(&mut self, lease: &Lease, keys: &[PageKey], tenant: TenantId) -> bool {
        let is_sound = !self.is_tainted(lease);
        let table = &mut self.tables[lease.0];
        let first = table.sealed.len();
        if is_sound {
            // The tree has no page without its parent, so those that it has come first.
            table.sealed.extend(self.tree.path(keys));
        }
        let known = first..table.sealed.len();
        table.sealed[known.clone()].iter().for_each(|&node| self.tree.pin(node, true));
        let new = &table.pages[TREE_GROUP][known.end..first + keys.len()];
        let new = keys[known.len()..].iter().copied().zip(new.iter().copied());
        table.duplicates.extend(known);
        self.private_pages -= new.len();
        new.clone().for_each(|(key, page)| self.pool.seal(page, key.tag()));
        self.tree.extend(&mut table.sealed, new, tenant);
        for independent in &mut self.independent {
            (first..).zip(keys).for_each(|(index, &key)| independent.seal(table, index, key, tenant));
        }
        is_sound
    }

    /// Swaps the table's copies of pages that the tree already had for the tree's own, which have the same bits. It does
    /// nothing while another lease, whose holder may be using the copies, remains.
    #[inline]
    pub fn drop_duplicates(&mut self, lease: &Lease) {
        let table = &mut self.tables[lease.0];
        if table.leases > 1 || table.duplicates.is_empty() {
            return;
        }
        for index in std::mem::take(&mut table.duplicates) {
            let page = self.tree[table.sealed[index]].page;
            self.pool.give_back(table.pages[TREE_GROUP][index]);
            for group in self.groups.all().filter(|&group| !self.groups.is_independent(group)) {
                table.group_mut(group)[index] = page;
            }
            self.private_pages -= 1;
        }
    }

    /// How many pages the table has.
    #[inline]
    pub fn len(&self, lease: &Lease) -> usize {
        self.tables[lease.0].len
    }

    /// The keys of the table's sealed pages.
    pub fn keys(&self, lease: &Lease) -> Vec<PageKey> {
        self.tables[lease.0].sealed.iter().map(|&node| self.tree[node].key).collect()
    }

    /// How many of the table's pages are sealed.
    pub fn sealed(&self, lease: &Lease) -> usize {
        self.tables[lease.0].sealed.len()
    }

    /// Some of the table's pages, in each cache group.
    pub fn pages(&self, lease: &Lease, range: Range<usize>) -> PerGroup<Vec<PageId>> {
        self.tables[lease.0].pages.iter().map(|pages| pages[range.clone()].to_vec()).collect()
    }

    /// All of the table's pages as they are now, without a copy.
    #[inline]
    pub fn all_pages(&self, lease: &Lease) -> Arc<PerGroup<Vec<PageId>>> {
        Arc::clone(&self.tables[lease.0].pages)
    }

    /// One of the table's pages, in each cache group.
    pub fn block(&self, lease: &Lease, index: usize) -> Block {
        self.tables[lease.0].pages.iter().map(|pages| pages[index]).collect()
    }

    /// Frees every page that is under no lease.
    pub fn flush(&mut self) {
        self.evict(self.tree.unpinned());
    }

    /// For a write-back tier: evicts until `pages` are free, but stops at a page that lower tiers have not been offered.
    /// It then returns the keys from the root to that page, which the caller must offer them.
    pub fn evict_saved(&mut self, pages: usize) -> Option<Vec<PageKey>> {
        while self.pool.free() < pages {
            let victim = self.tree.victims.first()?;
            if !self.tree[victim].saved {
                let path = self.tree.path_to(victim);
                path.iter().for_each(|&node| self.tree.mark_saved(node));
                return Some(path.iter().map(|&node| self.tree[node].key).collect());
            }
            self.evict(1);
        }
        None
    }

    /// The pages that have been evicted since the last call.
    pub fn take_evicted(&mut self) -> Vec<PageKey> {
        std::mem::take(&mut self.evicted)
    }

    /// The journal of page transitions since the last call, in order within each group.
    pub fn take_transitions(&mut self) -> Vec<PageTransition> {
        let mut transitions: Vec<PageTransition> = self.pool.transitions.drain(..).collect();
        self.independent.iter_mut().for_each(|independent| transitions.append(&mut independent.pool.transitions));
        transitions
    }

    /// A digest of every page's state.
    pub fn digest(&self) -> u64 {
        PageStates::digest_of(self.groups.all().map(|group| self.pool_of(group).states.digest()))
    }

    /// Counts the pages of the tree's pool, and panics if one has been lost.
    pub fn counts(&self) -> PageCounts {
        self.pool.counts(self.tree.unpinned(), self.tree.pinned() + self.private_pages)
    }

    /// Pages that can be had without evicting.
    pub fn free(&self) -> usize {
        self.pool.free()
    }

    /// Pages that can be had, by evicting if need be.
    pub fn room(&self) -> usize {
        self.pool.free() + self.tree.unpinned()
    }

    fn evict(&mut self, count: usize) {
        self.tree.evict(count, |id, node| {
            self.pool.give_back(node.page);
            self.independent.iter_mut().for_each(|independent| independent.evict(id));
            self.evicted.extend((!node.condemned).then_some(node.key));
        });
    }
}

#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;
