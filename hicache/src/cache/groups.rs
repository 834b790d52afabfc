//! The part of a cache that goes over its groups: what is a hit, and which of their pages a table holds.

use std::ops::Range;

use super::PrefixCache;
use crate::independent::IndependentGroup;
use crate::node_id::NodeId;
use crate::pool::PagePool;
use crate::{CacheGroups, GroupCounts, HitSearch, Lease, PageId, PageKey, PerGroup};

impl PrefixCache {
    /// The model's cache groups.
    #[inline]
    pub fn groups(&self) -> &CacheGroups {
        &self.groups
    }

    /// The longest prefix of `keys` at which a sequence can resume, because every group has the pages that it needs.
    pub fn hit(&self, keys: &[PageKey]) -> usize {
        if !self.groups.has_independent() {
            return self.probe(keys);
        }
        let path: Vec<NodeId> = self.tree.path(keys).collect();
        let mut search = HitSearch::new(&self.groups, path.len());
        while let Some(question) = search.question() {
            let independent = self.independent_group(question.group);
            search.answer(question.count(|page| independent.is_none_or(|it| it.page_of(path[page]).is_some())));
        }
        search.boundary()
    }

    /// How many of `keys`, from the first, this tier can supply to a sequence that will resume at `boundary`. The sequence
    /// has its first `have` pages from elsewhere, so a tombstone among those does not matter.
    pub fn reach(&self, keys: &[PageKey], boundary: usize, have: usize) -> usize {
        let reach_in = |reach: usize, it: &IndependentGroup| {
            let first = self.groups.needed(it.group, boundary).start.max(have);
            let path = self.tree.path(&keys[..reach]).enumerate();
            path.take_while(|&(index, node)| index < first || it.page_of(node).is_some()).count()
        };
        self.independent.iter().fold(self.probe(keys), reach_in)
    }

    /// Whether each independent group can give `pages(group)` pages, by evicting if need be.
    pub fn groups_have_room(&self, pages: impl Fn(usize) -> usize) -> bool {
        self.independent.iter().all(|it| pages(it.group) <= it.room())
    }

    /// Has the table hold `group`'s pages of `range`: those that its sealed nodes have, and new ones after them. It takes
    /// all of the new ones or none. A table always holds the pages of a group that is not independent.
    #[must_use]
    pub fn cover_group(&mut self, lease: &Lease, group: usize, range: Range<usize>) -> bool {
        let independent = self.independent.iter_mut().find(|it| it.group == group);
        independent.is_none_or(|it| it.cover(&mut self.tables[lease.0], range))
    }

    /// As [`cover_group`](Self::cover_group), in every group. It stops at the first that has no room.
    #[must_use]
    pub fn cover(&mut self, lease: &Lease, range: Range<usize>) -> bool {
        self.independent.iter_mut().all(|it| it.cover(&mut self.tables[lease.0], range.clone()))
    }

    /// As [`cover`](Self::cover), for a step that will write `range`. It leaves out the recurrent states, which depend on
    /// where the step's chunk ends: see [`cover_states`](Self::cover_states).
    #[must_use]
    pub fn cover_written(&mut self, lease: &Lease, range: Range<usize>) -> bool {
        let mut written = self.independent.iter_mut().filter(|it| !self.groups.is_snapshot(it.group));
        written.all(|it| it.cover(&mut self.tables[lease.0], range.clone()))
    }

    /// As [`cover`](Self::cover), without the pages that a sequence no longer needs at `boundary`.
    #[must_use]
    pub fn cover_needed(&mut self, lease: &Lease, boundary: usize, range: Range<usize>) -> bool {
        let needed = |group| self.groups.needed_among(group, boundary, range.clone());
        self.independent.iter_mut().all(|it| it.cover(&mut self.tables[lease.0], needed(it.group)))
    }

    /// Whether the table holds `group`'s page `index`.
    pub fn covers(&self, lease: &Lease, group: usize, index: usize) -> bool {
        self.tables[lease.0].pages[group][index].is_real()
    }

    /// As [`pages`](Self::pages), with the scratch page for each that a sequence no longer needs at `boundary`.
    pub fn needed_pages(&self, lease: &Lease, boundary: usize, range: Range<usize>) -> PerGroup<Vec<PageId>> {
        let mut pages = self.pages(lease, range.clone());
        for group in self.groups.independent() {
            let unneeded = range.len() - self.groups.needed_among(group, boundary, range.clone()).len();
            pages[group][..unneeded].fill(PageId::SCRATCH);
        }
        pages
    }

    /// The table's first `len` pages, for a chunk that starts in page `first`. Those that it cannot need are the scratch page.
    pub fn chunk_pages(&self, lease: &Lease, first: usize, len: usize) -> PerGroup<Vec<PageId>> {
        let mut pages = self.pages(lease, 0..len);
        for group in self.groups.independent() {
            pages[group][..self.groups.needed(group, first).start].fill(PageId::SCRATCH);
        }
        pages
    }

    /// Releases the pages that a table does not need to resume after its sealed ones, or to go on if it `is_past` them.
    /// They stay cached until their room is wanted, and longest if a sequence would need them at one of `landmarks`.
    #[inline]
    pub fn release_unneeded(&mut self, lease: &Lease, is_past: bool, landmarks: &[usize]) {
        for independent in &mut self.independent {
            let (table, group) = (&mut self.tables[lease.0], independent.group);
            let is_valued = |page| landmarks.iter().any(|&mark| self.groups.serves_landmark(group, page, mark));
            independent.release(table, self.groups.first_needed(group, table.sealed.len(), is_past), is_valued);
        }
    }

    /// Counts each group's pages, and panics if one has been lost.
    pub fn group_counts(&self) -> GroupCounts {
        let mut counts = GroupCounts::default();
        for (group, &retention) in self.groups.retentions().iter().enumerate() {
            let pages = self.independent_group(group).map_or_else(|| self.counts(), IndependentGroup::counts);
            counts.0[group] = Some((retention, pages));
        }
        counts
    }

    pub(super) fn independent_group(&self, group: usize) -> Option<&IndependentGroup> {
        self.independent.iter().find(|it| it.group == group)
    }

    pub(super) fn pool_of(&self, group: usize) -> &PagePool {
        self.independent_group(group).map_or(&self.pool, |it| &it.pool)
    }
}
