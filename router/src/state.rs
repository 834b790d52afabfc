//! What routing decisions are made from: cached pages, pending prefixes, and when each worker was last chosen.

use std::time::Instant;

use crate::index::PrefixIndex;
use crate::pending::PendingPrefixes;
use crate::policy::Cached;

/// One lock covers a whole routing decision, so each request of a burst sees those before it.
#[derive(Default)]
pub(crate) struct RoutingState {
    pub index: PrefixIndex,
    pub pending: PendingPrefixes,
    /// When each worker was last chosen.
    pub last_chosen: Vec<u64>,
    pub clock: u64,
}

impl RoutingState {
    /// Makes room for a new worker.
    pub fn admit(&mut self, slot: usize) {
        self.last_chosen.resize(self.last_chosen.len().max(slot + 1), 0);
        self.index.grow(self.last_chosen.len());
    }

    /// For each slot, how many of a prompt's leading tokens its worker holds or will hold.
    pub fn cached(&mut self, ids_by_page_size: &[(usize, Vec<u64>)]) -> Vec<Cached> {
        self.pending.expire(Instant::now());
        let mut all = vec![Cached::default(); self.last_chosen.len()];
        for (page_tokens, ids) in ids_by_page_size {
            self.index.runs(ids, |worker, run| all[worker].held = run * page_tokens);
            self.pending.runs(ids, |worker, run| all[worker].pending = run * page_tokens);
        }
        all
    }
}
