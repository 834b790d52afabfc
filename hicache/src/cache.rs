//! The cache of one tier: page tables, the leases that hold them, and the tree that outlives them.
//!
//! A lease holds a whole page table, so that taking one for a step costs the same for any length of sequence.

mod sweep;
mod window;

use std::ops::Range;
use std::sync::Arc;

use slab::Slab;
use smallvec::SmallVec;

pub use self::sweep::Sweep;
use self::window::Window;
pub use self::window::WindowSize;
use crate::pool::Pool;
use crate::tree::{NodeId, Tree};
use crate::{Block, Entries, Eviction, FULL, Move, PageId, PageKey, PerGroup};

/// One holder's claim on a page table. Requests, steps, reads and exports each have their own, and no page of the table
/// is reused until all are released. Dropping one frees nothing. Two are equal if they hold the same table.
#[derive(Debug, PartialEq, Eq)]
#[must_use = "a lease holds its pages until it is released"]
pub struct Lease(usize);

/// A sequence's pages: sealed ones, then private ones that are still filling.
struct Table {
    /// Steps share them, and a change makes a copy.
    pages: Arc<PerGroup<Vec<PageId>>>,
    /// Of each group's pages. Every step asks, and need not follow that pointer.
    len: usize,
    /// The pinned node of each sealed page.
    sealed: Vec<NodeId>,
    /// Sealed pages that the tree already had, where the table still names its own copy.
    duplicates: Vec<usize>,
    /// It holds no window page before this one.
    window_start: usize,
    leases: u32,
    /// Whether holding the pages counts as using them.
    is_use: bool,
}

impl Table {
    fn group_mut(&mut self, group: usize) -> &mut Vec<PageId> {
        &mut Arc::make_mut(&mut self.pages)[group]
    }

    /// Adds `new` pages, as yet with no window pages.
    fn extend(&mut self, new: &[PageId]) {
        if new.is_empty() {
            return;
        }
        self.len += new.len();
        let pages = self.pages.iter().enumerate().map(|(group, old)| {
            let mut pages = [&old[..], if group == FULL { new } else { &[] }].concat();
            pages.resize(self.len, PageId::SCRATCH);
            pages
        });
        self.pages = Arc::new(pages.collect());
    }

    fn private(&self) -> impl Iterator<Item = PageId> + '_ {
        self.duplicates.iter().copied().chain(self.sealed.len()..self.len).map(|index| self.pages[FULL][index])
    }
}

/// The pages of one pool. `total = free + cached + held`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageCounts {
    /// Without the scratch page.
    pub total: usize,
    /// Holding nothing.
    pub free: usize,
    /// Sealed, and under no lease.
    pub cached: usize,
    /// Under any lease.
    pub held: usize,
}

impl PageCounts {
    /// Each kind comes from its own books, so it panics if a page has been lost.
    fn of(pool: &Pool, cached: usize, held: usize) -> Self {
        let counts = Self { total: pool.total(), free: pool.free(), cached, held };
        assert_eq!(counts.total, counts.free + cached + held, "pages were lost: {counts:?}");
        counts
    }
}

/// Places pages. It never touches their bytes.
pub struct Cache {
    pool: Pool,
    tree: Tree,
    window: Option<Window>,
    tables: Slab<Table>,
    private_pages: usize,
    evicted: Vec<PageKey>,
}

impl Cache {
    /// `pages` is without the scratch page.
    pub fn new(pages: usize, window: Option<WindowSize>, eviction: Eviction) -> Self {
        let (pool, tree, window) = (Pool::new(FULL, pages), Tree::new(eviction), window.map(Window::new));
        Self { pool, tree, window, tables: Slab::new(), private_pages: 0, evicted: Vec::new() }
    }

    /// How many of `keys`, from the first, are in the tree, with their window pages or without. It changes nothing.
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
        self.touch_window(&path);
    }

    /// The most pages that a table which starts with the cached prefix of `keys` could have.
    pub fn room_for(&self, keys: &[PageKey]) -> usize {
        self.room() + self.tree.path(keys).take_while(|&node| self.tree[node].pins > 0).count()
    }

    /// Opens a table of `len` pages that starts with the cached prefix of `keys`, as yet with no window pages. All or
    /// nothing: on failure nothing is evicted.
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
        let pages = Arc::new(self.pools().map(|_| Vec::new()).collect());
        let mut table =
            Table { pages, len: 0, sealed: Vec::new(), duplicates: Vec::new(), window_start: 0, leases: 1, is_use };
        sealed.iter().for_each(|&node| self.tree.pin(node, is_use));
        table.extend(&sealed.iter().map(|&node| self.tree[node].page).collect::<Vec<_>>());
        Lease(self.tables.insert(Table { sealed, ..table }))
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
        self.tables[lease.0].extend(&new);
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
        self.release_window(&lease);
        let table = self.tables.remove(lease.0);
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

    /// Seals the table's next pages, which are full and stamped. It says whether others can find them, which they cannot
    /// if the table [is tainted](Self::is_tainted).
    pub fn seal(&mut self, lease: &Lease, keys: &[PageKey]) -> bool {
        let is_sound = !self.is_tainted(lease);
        let table = &mut self.tables[lease.0];
        let first = table.sealed.len();
        if is_sound {
            // The tree has no page without its parent, so those that it has come first.
            table.sealed.extend(self.tree.path(keys));
        }
        let known = first..table.sealed.len();
        table.sealed[known.clone()].iter().for_each(|&node| self.tree.pin(node, true));
        let new = &table.pages[FULL][known.end..first + keys.len()];
        let new = keys[known.len()..].iter().copied().zip(new.iter().copied());
        table.duplicates.extend(known);
        self.private_pages -= new.len();
        new.clone().for_each(|(key, page)| self.pool.seal(page, key.tag()));
        self.tree.extend(&mut table.sealed, new);
        (first..first + keys.len()).for_each(|index| self.seal_window(lease, index));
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
            self.pool.give_back(std::mem::replace(&mut table.group_mut(FULL)[index], page));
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

    /// Some of the table's pages, in each layer group.
    pub fn pages(&self, lease: &Lease, range: Range<usize>) -> PerGroup<Vec<PageId>> {
        self.tables[lease.0].pages.iter().map(|pages| pages[range.clone()].to_vec()).collect()
    }

    /// All of the table's pages as they are now, without a copy.
    #[inline]
    pub fn all_pages(&self, lease: &Lease) -> Arc<PerGroup<Vec<PageId>>> {
        Arc::clone(&self.tables[lease.0].pages)
    }

    /// One of the table's pages, in each layer group.
    pub fn block(&self, lease: &Lease, index: usize) -> Block {
        self.tables[lease.0].pages.iter().map(|pages| pages[index]).collect()
    }

    /// Frees every page that is under no lease.
    pub fn flush(&mut self) {
        self.evict(self.tree.unpinned());
    }

    /// For a write-back tier: evicts until `pages` are free, but stops at a page that lower tiers have not been offered.
    /// It then gives the keys from the root to that page, and takes it that they will be.
    pub fn evict_saved(&mut self, pages: usize) -> Option<Vec<PageKey>> {
        while self.pool.free() < pages {
            let victim = self.tree.victim()?;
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

    /// What has become of pages since the last call, in order within each layer group.
    pub fn take_moves(&mut self) -> Vec<Move> {
        let mut moves: Vec<Move> = self.pool.moves.drain(..).collect();
        moves.extend(self.window.iter_mut().flat_map(|window| window.pool.moves.drain(..)));
        moves
    }

    /// Of what every page is now.
    pub fn digest(&self) -> u64 {
        Entries::digest_of(self.pools().map(|pool| pool.entries.digest()))
    }

    /// Counts the pages of the group [`FULL`], and panics if one has been lost.
    pub fn counts(&self) -> PageCounts {
        PageCounts::of(&self.pool, self.tree.unpinned(), self.tree.pinned() + self.private_pages)
    }

    /// Pages that can be had without evicting.
    pub fn free(&self) -> usize {
        self.pool.free()
    }

    fn pools(&self) -> impl Iterator<Item = &Pool> {
        std::iter::once(&self.pool).chain(self.window.as_ref().map(|window| &window.pool))
    }

    fn room(&self) -> usize {
        self.pool.free() + self.tree.unpinned()
    }

    fn evict(&mut self, count: usize) {
        self.tree.evict(count, |id, node| {
            self.pool.give_back(node.page);
            self.window.iter_mut().for_each(|window| window.evict(id));
            self.evicted.extend((!node.condemned).then_some(node.key));
        });
    }
}

#[cfg(test)]
mod tests;
