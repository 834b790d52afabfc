//! Finds and drops damaged pages: the canary's sweep over a cache, the removal of a bad page, and the audit of page states.

use std::collections::HashMap;

use super::PrefixCache;
use crate::node_id::NodeId;
use crate::{Block, Lease, PageId, PageKey, PageState};

/// Holding a page costs as much as its path is long, so one sweep takes pages from only so many paths.
const PATHS_IN_A_SWEEP: usize = 8;

/// Cached pages to be checked.
#[derive(Default)]
pub struct Sweep {
    /// Each page's key and place. A tombstone has the scratch page in its group.
    pub pages: Vec<(PageKey, Block)>,
    /// Leases that keep the pages from being evicted meanwhile.
    pub leases: Vec<Lease>,
}

impl PrefixCache {
    /// Starts a round, in which [`sweep`](Self::sweep) gives each page once.
    pub fn start_round(&mut self) {
        self.tree.start_round();
    }

    /// Up to `budget` more pages of this round, or none at its end.
    /// Sealed pages do not change, so those in use are among them.
    pub fn sweep(&mut self, budget: usize) -> Sweep {
        let mut runs: Vec<(NodeId, usize)> = Vec::new();
        let mut left = budget;
        while left > 0
            && runs.len() < PATHS_IN_A_SWEEP
            && let Some((last, count)) = self.tree.next_unswept(left)
        {
            runs.push((last, count));
            left -= count;
        }
        let mut sweep = Sweep::default();
        for (last, count) in runs {
            let path = self.tree.path_to(last);
            let (run, lease) = (path.len() - count..path.len(), self.table(path.clone(), false));
            assert!(self.cover(&lease, run.clone()), "sealed pages take no room");
            sweep.pages.extend(run.map(|index| (self.tree[path[index]].key, self.block(&lease, index))));
            sweep.leases.push(lease);
        }
        sweep
    }

    /// Holds a page and those before it in place, in every group that has them.
    pub fn hold_through(&mut self, key: &PageKey) -> Option<Lease> {
        let lease = self.table(self.tree.path_to(self.tree.find(key)?), false);
        assert!(self.cover(&lease, 0..self.len(&lease)), "sealed pages take no room");
        Some(lease)
    }

    /// Drops a bad page and its descendants. From now on none can be found, and each is freed once no lease holds it.
    /// Gives their keys.
    pub fn condemn(&mut self, key: &PageKey) -> Vec<PageKey> {
        let keys = self.tree.find(key).map(|node| self.tree.condemn(node)).unwrap_or_default();
        self.evicted.extend(&keys);
        self.evict_condemned();
        keys
    }

    /// Whether the table has a page that has been condemned.
    pub fn is_tainted(&self, lease: &Lease) -> bool {
        self.tables[lease.0].sealed.last().is_some_and(|&node| self.tree[node].condemned)
    }

    pub(super) fn evict_condemned(&mut self) {
        while self.tree.victims.first().is_some_and(|node| self.tree[node].condemned) {
            self.evict(1);
        }
    }

    /// Works out from the tree and the tables what every page should be, and lists where the pools say otherwise.
    pub fn audit(&self) -> Vec<String> {
        let (mut expected, mut faults) = (HashMap::new(), Vec::new());
        let mut claim = |group: usize, page: PageId, state| {
            if expected.insert((group, page), state).is_some() {
                faults.push(format!("page {} of group {group} has two owners", page.0));
            }
        };
        for group in self.groups.all() {
            let independent = self.independent_group(group);
            let page_of = |node| independent.map_or(Some(self.tree[node].page), |it| it.page_of(node));
            for (id, node) in self.tree.nodes() {
                page_of(id).into_iter().for_each(|page| claim(group, page, PageState::Sealed(node.key.tag())));
            }
            for (_, table) in &self.tables {
                for (index, &page) in table.pages[group].iter().enumerate() {
                    if page.is_real() && table.sealed.get(index).and_then(|&node| page_of(node)) != Some(page) {
                        claim(group, page, PageState::Filling);
                    }
                }
            }
        }
        for (group, pool) in self.groups.all().map(|group| (group, self.pool_of(group))) {
            for page in (1..=pool.total() as u32).map(PageId) {
                let entry = pool.states.get(page);
                if entry.state != expected.get(&(group, page)).copied().unwrap_or_default() {
                    faults.push(format!("page {} of group {group} is {entry}, which no owner accounts for", page.0));
                }
            }
        }
        faults
    }
}
