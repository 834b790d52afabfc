//! The cache of one tier: page tables, the leases that hold them, and the tree that outlives them.
//!
//! A lease holds a whole page table, so that taking one for a step costs the same for any length of sequence.

use slab::Slab;

use crate::pool::Pools;
use crate::tree::{NodeId, Tree};
use crate::{Block, Eviction, PageId, PageKey, PerGroup};

/// One holder's claim on a page table. Requests, steps, reads and exports each have their own, and no page of the table
/// is reused until all are released. Dropping one frees nothing.
#[derive(Debug)]
#[must_use = "a lease holds its pages until it is released"]
pub struct Lease(usize);

/// A sequence's pages: sealed ones, then private ones that are still filling.
struct Table {
    pages: PerGroup<Vec<PageId>>,
    /// The pinned node of each sealed page.
    sealed: Vec<NodeId>,
    /// Sealed pages that the tree already had, where the table still names its own copy.
    duplicates: Vec<usize>,
    leases: u32,
    /// Whether holding the pages counts as using them.
    is_use: bool,
}

impl Table {
    fn len(&self) -> usize {
        self.pages[0].len()
    }

    fn block(&self, index: usize) -> Block {
        self.pages.iter().map(|pages| pages[index]).collect()
    }

    fn push(&mut self, block: &Block) {
        self.pages.iter_mut().zip(block).for_each(|(pages, &page)| pages.push(page));
    }

    fn private(&self) -> impl Iterator<Item = usize> + '_ {
        self.duplicates.iter().copied().chain(self.sealed.len()..self.len())
    }
}

/// Pages over all layer groups. `total = free + cached + held`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageCounts {
    /// Without the scratch pages.
    pub total: usize,
    /// Holding nothing.
    pub free: usize,
    /// Sealed, and under no lease.
    pub cached: usize,
    /// Under any lease.
    pub held: usize,
}

/// Places pages. It never touches their bytes.
pub struct Cache {
    pools: Pools,
    tree: Tree,
    tables: Slab<Table>,
    private_blocks: usize,
    evicted: Vec<PageKey>,
}

impl Cache {
    /// `pages` counts each layer group's pages, without its scratch page.
    pub fn new(pages: &[usize], eviction: Eviction) -> Self {
        let (pools, tree) = (Pools::new(pages), Tree::new(eviction));
        Self { pools, tree, tables: Slab::new(), private_blocks: 0, evicted: Vec::new() }
    }

    /// How many of `keys`, from the first, are cached. It changes nothing.
    pub fn probe(&self, keys: &[PageKey]) -> usize {
        self.tree.path(keys).count()
    }

    /// How many of `keys`, from the first, are cached and have been used more than once.
    pub fn probe_reused(&self, keys: &[PageKey]) -> usize {
        self.tree.path(keys).take_while(|&node| self.tree[node].uses > 1).count()
    }

    /// Makes the cached prefix of `keys` the most recently used.
    pub fn touch(&mut self, keys: &[PageKey]) {
        for node in self.tree.path(keys).collect::<Vec<_>>() {
            self.tree.touch(node);
        }
    }

    /// The most pages that a table which starts with the cached prefix of `keys` could have.
    pub fn room_for(&self, keys: &[PageKey]) -> usize {
        self.room() + self.tree.path(keys).take_while(|&node| self.tree[node].pins > 0).count()
    }

    /// Opens a table of `len` pages that starts with the cached prefix of `keys`. All or nothing: on failure nothing is
    /// evicted.
    pub fn open(&mut self, keys: &[PageKey], len: usize) -> Option<Lease> {
        (len <= self.room_for(keys)).then(|| {
            let lease = self.table(keys, true);
            assert!(self.grow(&lease, len), "the room was counted");
            lease
        })
    }

    /// Holds the cached prefix of `keys` in place, without making it any more recent or popular.
    pub fn hold(&mut self, keys: &[PageKey]) -> Lease {
        self.table(keys, false)
    }

    fn table(&mut self, keys: &[PageKey], is_use: bool) -> Lease {
        let sealed: Vec<NodeId> = self.tree.path(keys).collect();
        let pages = (0..self.pools.groups()).map(|_| Vec::new()).collect();
        let mut table = Table { pages, sealed: Vec::new(), duplicates: Vec::new(), leases: 1, is_use };
        for &node in &sealed {
            self.tree.pin(node, is_use);
            table.push(&self.tree[node].block);
        }
        Lease(self.tables.insert(Table { sealed, ..table }))
    }

    /// Grows a table to at least `len` pages, evicting if it must. All or nothing.
    #[must_use]
    pub fn grow(&mut self, lease: &Lease, len: usize) -> bool {
        let missing = len.saturating_sub(self.len(lease));
        if missing > self.room() {
            return false;
        }
        for _ in 0..missing {
            if self.pools.free_blocks() == 0 {
                self.evict();
            }
            self.tables[lease.0].push(&self.pools.take());
        }
        self.private_blocks += missing;
        true
    }

    /// Another lease on the same table.
    pub fn share(&mut self, lease: &Lease) -> Lease {
        self.tables[lease.0].leases += 1;
        Lease(lease.0)
    }

    /// Ends a lease. After a table's last one, its sealed pages can be evicted and the rest are free.
    pub fn release(&mut self, lease: Lease) {
        self.tables[lease.0].leases -= 1;
        if self.tables[lease.0].leases > 0 {
            return;
        }
        let table = self.tables.remove(lease.0);
        for index in table.private() {
            self.pools.give_back(table.block(index));
            self.private_blocks -= 1;
        }
        for node in table.sealed {
            if table.is_use {
                self.tree.touch(node);
            }
            self.tree.unpin(node);
        }
    }

    /// Seals the table's next pages, which are full and stamped, so that others can find them.
    pub fn seal(&mut self, lease: &Lease, keys: &[PageKey]) {
        let table = &mut self.tables[lease.0];
        for key in keys {
            let index = table.sealed.len();
            let node = if let Some(node) = self.tree.find(key) {
                self.tree.pin(node, true);
                table.duplicates.push(index);
                node
            } else {
                self.private_blocks -= 1;
                self.tree.insert(table.sealed.last().copied(), *key, table.block(index))
            };
            table.sealed.push(node);
        }
    }

    /// Swaps the table's copies of pages that the tree already had for the tree's own, which have the same bits. It does
    /// nothing while another lease, whose holder may be using the copies, remains.
    pub fn drop_duplicates(&mut self, lease: &Lease) {
        let table = &mut self.tables[lease.0];
        if table.leases > 1 {
            return;
        }
        for index in std::mem::take(&mut table.duplicates) {
            self.pools.give_back(table.block(index));
            self.private_blocks -= 1;
            for (pages, &page) in table.pages.iter_mut().zip(&self.tree[table.sealed[index]].block) {
                pages[index] = page;
            }
        }
    }

    /// How many pages the table has.
    pub fn len(&self, lease: &Lease) -> usize {
        self.tables[lease.0].len()
    }

    /// The keys of the table's sealed pages.
    pub fn keys(&self, lease: &Lease) -> Vec<PageKey> {
        self.tables[lease.0].sealed.iter().map(|&node| self.tree[node].key).collect()
    }

    /// How many of the table's pages are sealed.
    pub fn sealed(&self, lease: &Lease) -> usize {
        self.tables[lease.0].sealed.len()
    }

    /// Some of the table's pages, in each layer group.
    pub fn pages(&self, lease: &Lease, range: std::ops::Range<usize>) -> PerGroup<Vec<PageId>> {
        self.tables[lease.0].pages.iter().map(|pages| pages[range.clone()].to_vec()).collect()
    }

    /// One of the table's pages, in each layer group.
    pub fn block(&self, lease: &Lease, index: usize) -> Block {
        self.tables[lease.0].block(index)
    }

    /// Frees every page that is under no lease.
    pub fn flush(&mut self) {
        while self.tree.unpinned() > 0 {
            self.evict();
        }
    }

    /// For a write-back tier: evicts until `pages` are free, but stops at a page that lower tiers have not been offered.
    /// It then gives the keys from the root to that page, and takes it that they will be.
    pub fn evict_saved(&mut self, pages: usize) -> Option<Vec<PageKey>> {
        while self.pools.free_blocks() < pages {
            let victim = self.tree.victim()?;
            if !self.tree[victim].saved {
                let path: Vec<NodeId> = std::iter::successors(Some(victim), |&node| self.tree[node].parent).collect();
                path.iter().for_each(|&node| self.tree.mark_saved(node));
                return Some(path.iter().rev().map(|&node| self.tree[node].key).collect());
            }
            self.evict();
        }
        None
    }

    /// The pages that have been evicted since the last call.
    pub fn take_evicted(&mut self) -> Vec<PageKey> {
        std::mem::take(&mut self.evicted)
    }

    /// Counts the pages, each kind from its own books, and panics if one has been lost.
    pub fn counts(&self) -> PageCounts {
        let groups = self.pools.groups();
        let counts = PageCounts {
            total: self.pools.total_pages(),
            free: self.pools.free_pages(),
            cached: self.tree.unpinned() * groups,
            held: (self.tree.pinned() + self.private_blocks) * groups,
        };
        assert_eq!(counts.total, counts.free + counts.cached + counts.held, "pages were lost: {counts:?}");
        counts
    }

    /// Pages that can be had in every group without evicting.
    pub fn free(&self) -> usize {
        self.pools.free_blocks()
    }

    fn room(&self) -> usize {
        self.pools.free_blocks() + self.tree.unpinned()
    }

    fn evict(&mut self) {
        let node = self.tree.evict().expect("an unpinned node has an unpinned leaf below it");
        self.pools.give_back(node.block);
        self.evicted.push(node.key);
    }
}

#[cfg(test)]
mod tests;
