//! Which recurrent states a table holds. [`Retention::Snapshot`](crate::Retention::Snapshot) says what its entries mean.
//!
//! A state is far larger than a page of K and V. So a step is given one for the end of each chunk, and for the few
//! boundaries where a snapshot is wanted. The states that a sequence only passes through are freed without being sealed.

use std::ops::Range;

use super::PrefixCache;
use crate::{Lease, PageKey};

impl PrefixCache {
    /// Whether a chunk that ends in one of `pages` may need a new state.
    pub fn may_need_state(&self, lease: &Lease, pages: Range<usize>) -> bool {
        self.groups.snapshots().any(|group| !pages.clone().all(|page| self.covers(lease, group, page)))
    }

    /// Whether so many new `states` can be had, by evicting snapshots if need be.
    pub fn has_room_for_states(&self, states: usize) -> bool {
        self.groups_have_room(|group| if self.groups.is_snapshot(group) { states } else { 0 })
    }

    /// Gives a chunk that computes `pages` the state that it ends with, for which there must be room. It also gets a
    /// snapshot at each of its sequence's `marks` and at the stride, as far as that leaves room for `reserved` states.
    pub fn cover_states(&mut self, lease: &Lease, pages: Range<usize>, marks: &[usize], reserved: usize) {
        let last = pages.end - 1;
        self.cover_state(lease, last);
        // A later snapshot saves more.
        for page in (pages.start..last).rev() {
            if self.groups.keeps_snapshot(page, marks) && self.has_room_for_states(reserved + 1) {
                self.cover_state(lease, page);
            }
        }
    }

    fn cover_state(&mut self, lease: &Lease, page: usize) {
        for independent in self.independent.iter_mut().filter(|it| self.groups.is_snapshot(it.group)) {
            assert!(independent.cover(&mut self.tables[lease.0], page..page + 1), "the room was counted");
        }
    }

    /// Frees the table's unsealed states of `pages`, but for those at its sequence's `marks` and at the stride. No command
    /// may be using them.
    pub fn discard_states(&mut self, lease: &Lease, pages: Range<usize>, marks: &[usize]) {
        let table = &mut self.tables[lease.0];
        for independent in self.independent.iter_mut().filter(|it| self.groups.is_snapshot(it.group)) {
            for page in pages.start.max(table.sealed.len())..pages.end {
                if !self.groups.keeps_snapshot(page, marks) {
                    independent.discard(table, page);
                }
            }
        }
    }

    /// Moves the table's state of `group` from page `from` to an earlier page `to`, which has none. Neither is sealed, and
    /// nothing has been written to the state.
    pub fn move_state(&mut self, lease: &Lease, group: usize, from: usize, to: usize) {
        let table = &mut self.tables[lease.0];
        table.group_mut(group).swap(from, to);
        table.first_held[group] = table.first_held[group].min(to);
    }

    /// The pages whose snapshot has been sealed or evicted since the last call, and whether each has one now.
    pub fn take_snapshot_changes(&mut self) -> Vec<(PageKey, bool)> {
        let changed = self.independent.iter_mut().filter_map(|it| it.changed.as_mut());
        let keys: Vec<PageKey> = changed.flat_map(|keys| keys.drain(..)).collect();
        keys.into_iter().map(|key| (key, self.has_snapshot(&key))).collect()
    }

    fn has_snapshot(&self, key: &PageKey) -> bool {
        let mut groups = self.independent.iter().filter(|it| self.groups.is_snapshot(it.group));
        self.tree.find(key).is_some_and(|node| groups.all(|it| it.page_of(node).is_some()))
    }

    /// The first page of the cached prefix of `keys` that lacks a snapshot which another tier `has`, by group and page.
    pub fn first_lacking_snapshot(&self, keys: &[PageKey], has: impl Fn(usize, usize) -> bool) -> Option<usize> {
        let first = |group| {
            let own = self.independent_group(group)?;
            self.tree.path(keys).enumerate().position(|(page, node)| has(group, page) && own.page_of(node).is_none())
        };
        self.groups.snapshots().filter_map(first).min()
    }
}
