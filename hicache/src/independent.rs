//! The pages of one independent cache group.
//!
//! A table holds only those that it is told to cover. A sealed page belongs to a node of the prefix tree, but is pinned
//! and evicted by itself. A node without its page is a tombstone in this group: it still leads to its descendants.

use std::collections::HashMap;
use std::ops::Range;

use crate::node_id::NodeId;
use crate::pool::PagePool;
use crate::table::PageTable;
use crate::victims::{Place, Victims};
use crate::{PageCounts, PageId, PageKey, TenantId};

/// A node's page in this group.
struct SealedPage {
    page: PageId,
    key: PageKey,
    tenant: TenantId,
    pins: u32,
    /// Whether a sequence has started or ended just after it. Pages that were only passed through are evicted first.
    is_valued: bool,
    /// The logical time of its last use.
    used: u64,
}

impl SealedPage {
    fn place(&self, node: NodeId) -> Option<Place> {
        (self.pins == 0).then_some((self.is_valued.into(), self.used, node))
    }
}

pub(crate) struct IndependentGroup {
    /// The group's index.
    pub group: usize,
    pub pool: PagePool,
    /// The keys of the pages that have been sealed or evicted, if the group reports them.
    pub changed: Option<Vec<PageKey>>,
    sealed: HashMap<NodeId, SealedPage>,
    pub victims: Victims,
    /// The sealed pages under no lease.
    unpinned: usize,
    private_pages: usize,
    clock: u64,
}

impl IndependentGroup {
    pub fn new(group: usize, pages: usize, reports_changes: bool) -> Self {
        let (pool, changed) = (PagePool::new([group], pages), reports_changes.then(Vec::new));
        let (sealed, victims) = (HashMap::new(), Victims::new(pages));
        Self { group, pool, changed, sealed, victims, unpinned: 0, private_pages: 0, clock: 0 }
    }

    pub fn page_of(&self, node: NodeId) -> Option<PageId> {
        self.sealed.get(&node).map(|sealed| sealed.page)
    }

    /// Pages that can be had, by evicting if need be.
    pub fn room(&self) -> usize {
        self.pool.free() + self.unpinned
    }

    pub fn counts(&self) -> PageCounts {
        self.pool.counts(self.unpinned, self.sealed.len() - self.unpinned + self.private_pages)
    }

    /// Makes a tombstone of a node whose page is unpinned.
    pub fn evict(&mut self, node: NodeId) {
        if let Some(sealed) = self.sealed.remove(&node) {
            let holding = self.victims.of(sealed.tenant);
            holding.order.remove(&sealed.place(node).expect("a page was evicted under a lease"));
            holding.pages -= 1;
            self.unpinned -= 1;
            self.pool.give_back(sealed.page);
            self.changed.iter_mut().for_each(|changed| changed.push(sealed.key));
        }
    }

    /// Makes a node's page, if it has one, the last to be evicted.
    pub fn touch(&mut self, node: NodeId) {
        self.update(node, |sealed, now| (sealed.is_valued, sealed.used) = (true, now));
    }

    /// Has `table` hold the pages of `range`: those that its sealed nodes have, and new ones after them. It takes all of the
    /// new ones or none, and says which.
    pub fn cover(&mut self, table: &mut PageTable, range: Range<usize>) -> bool {
        table.first_held[self.group] = table.first_held[self.group].min(range.start);
        let mut missing = Vec::new();
        for index in range {
            match table.sealed.get(index) {
                _ if table.pages[self.group][index].is_real() => {}
                Some(&node) => {
                    let page = self.update(node, |sealed, _| sealed.pins += 1);
                    table.group_mut(self.group)[index] = page.unwrap_or(PageId::SCRATCH);
                }
                None => missing.push(index),
            }
        }
        let fits = missing.len() <= self.room();
        for index in missing.into_iter().filter(|_| fits) {
            table.group_mut(self.group)[index] = self.take();
        }
        fits
    }

    /// Takes from `table` its pages before `end`. Sealed ones stay cached, and private ones are freed.
    pub fn release(&mut self, table: &mut PageTable, end: usize, is_valued: impl Fn(usize) -> bool) {
        for index in table.first_held[self.group]..end {
            let page = std::mem::replace(&mut table.group_mut(self.group)[index], PageId::SCRATCH);
            if !page.is_real() {
                continue;
            }
            let node = table.sealed.get(index).copied();
            if node.and_then(|node| self.page_of(node)) != Some(page) {
                self.private_pages -= 1;
                self.pool.give_back(page);
            }
            let Some(node) = node else { continue };
            self.update(node, |sealed, now| {
                sealed.pins -= u32::from(sealed.page == page);
                if table.is_use {
                    (sealed.is_valued, sealed.used) = (sealed.is_valued || is_valued(index), now);
                }
            });
        }
        table.first_held[self.group] = table.first_held[self.group].max(end);
    }

    /// Frees the table's page `index`, which is private, if it holds one.
    pub fn discard(&mut self, table: &mut PageTable, index: usize) {
        if table.pages[self.group][index].is_real() {
            self.private_pages -= 1;
            self.pool.give_back(std::mem::replace(&mut table.group_mut(self.group)[index], PageId::SCRATCH));
        }
    }

    /// Gives the table's page `index` to the node that has just been sealed there, unless the node has a page.
    pub fn seal(&mut self, table: &PageTable, index: usize, key: PageKey, tenant: TenantId) {
        let (node, page) = (table.sealed[index], table.pages[self.group][index]);
        if page.is_real() && !self.sealed.contains_key(&node) {
            self.sealed.insert(node, SealedPage { page, key, tenant, pins: 1, is_valued: false, used: 0 });
            self.victims.of(tenant).pages += 1;
            self.private_pages -= 1;
            self.pool.seal(page, key.tag());
            self.changed.iter_mut().for_each(|changed| changed.push(key));
        }
    }

    fn take(&mut self) -> PageId {
        if self.pool.free() == 0 {
            let victim = self.victims.first().expect("the room was counted");
            self.evict(victim);
        }
        self.private_pages += 1;
        self.pool.take()
    }

    /// Changes a node's page, if it has one, and keeps its place among the victims true. `change` is given the time.
    fn update(&mut self, node: NodeId, change: impl FnOnce(&mut SealedPage, u64)) -> Option<PageId> {
        let sealed = self.sealed.get_mut(&node)?;
        let order = &mut self.victims.of(sealed.tenant).order;
        self.unpinned -= usize::from(sealed.place(node).is_some_and(|place| order.remove(&place)));
        self.clock += 1;
        change(sealed, self.clock);
        self.unpinned += usize::from(sealed.place(node).is_some_and(|place| order.insert(place)));
        Some(sealed.page)
    }
}
