//! The KV indexer: which workers hold which pages. A page's id covers its whole prefix, so no radix tree is needed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

const SHARD: usize = u64::BITS as usize;

#[derive(Default)]
pub(crate) struct PrefixIndex {
    /// For each 64 workers, a mask of each page's holders. A prefix that they all hold costs one look-up a page.
    shards: Vec<HashMap<u64, u64>>,
    /// How many pages each worker holds.
    counts: Vec<usize>,
}

impl PrefixIndex {
    /// Makes room for so many workers in all.
    pub fn grow(&mut self, workers: usize) {
        self.shards.resize_with(workers.div_ceil(SHARD), HashMap::new);
        self.counts.resize(workers, 0);
    }

    pub fn pages_of(&self, worker: usize) -> usize {
        self.counts[worker]
    }

    pub fn holds(&self, worker: usize, id: u64) -> bool {
        self.shards[worker / SHARD].get(&id).is_some_and(|holders| holders & bit(worker) != 0)
    }

    pub fn store(&mut self, worker: usize, ids: &[u64]) {
        for &id in ids {
            let holders = self.shards[worker / SHARD].entry(id).or_default();
            self.counts[worker] += usize::from(*holders & bit(worker) == 0);
            *holders |= bit(worker);
        }
    }

    pub fn remove(&mut self, worker: usize, ids: &[u64]) {
        for &id in ids {
            if let Entry::Occupied(mut holders) = self.shards[worker / SHARD].entry(id) {
                self.counts[worker] -= usize::from(holders.get() & bit(worker) != 0);
                *holders.get_mut() &= !bit(worker);
                if *holders.get() == 0 {
                    holders.remove();
                }
            }
        }
    }

    pub fn clear(&mut self, worker: usize) {
        if std::mem::take(&mut self.counts[worker]) > 0 {
            self.shards[worker / SHARD].retain(|_, holders| {
                *holders &= !bit(worker);
                *holders != 0
            });
        }
    }

    /// Calls `found` with each worker that holds the first of `ids`, and the length of its unbroken run.
    pub fn runs(&self, ids: &[u64], mut found: impl FnMut(usize, usize)) {
        for (shard, pages) in self.shards.iter().enumerate() {
            let holders = |at: usize| ids.get(at).and_then(|id| pages.get(id)).copied().unwrap_or(0);
            let (mut going, mut run) = (holders(0), 1);
            while going != 0 {
                let mut ended = going & !holders(run);
                going ^= ended;
                while ended != 0 {
                    found(shard * SHARD + ended.trailing_zeros() as usize, run);
                    ended &= ended - 1;
                }
                run += 1;
            }
        }
    }
}

fn bit(worker: usize) -> u64 {
    1 << (worker % SHARD)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(index: &PrefixIndex, ids: &[u64]) -> Vec<(usize, usize)> {
        let mut runs = Vec::new();
        index.runs(ids, |worker, run| runs.push((worker, run)));
        runs.sort_unstable();
        runs
    }

    #[test]
    fn a_run_ends_at_the_first_missing_page_and_workers_come_and_go_alone() {
        let mut index = PrefixIndex::default();
        index.grow(130);
        for (worker, ids) in [(0, &[1, 2, 3][..]), (1, &[1, 1, 3]), (63, &[2, 3]), (129, &[1, 2, 3, 4])] {
            index.store(worker, ids);
        }
        assert_eq!(runs(&index, &[1, 2, 3]), [(0, 3), (1, 1), (129, 3)]);
        assert_eq!(runs(&index, &[]), []);
        index.remove(129, &[3, 9]);
        index.remove(1, &[2]);
        index.clear(0);
        assert_eq!(runs(&index, &[1, 2, 3]), [(1, 1), (129, 2)]);
        assert_eq!([0, 1, 63, 129].map(|worker| index.pages_of(worker)), [0, 2, 2, 3]);
        [1, 63, 129].into_iter().for_each(|worker| index.clear(worker));
        assert!(index.shards.iter().all(HashMap::is_empty));
    }
}
