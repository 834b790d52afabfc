//! What routing decisions are made from: cached pages, prompts in progress, and when each worker was last chosen.

use std::time::Instant;

use crate::index::PrefixIndex;
use crate::pending::PendingPrefixes;
use crate::policy::Cached;

/// One lock covers a whole routing decision, so each request of a burst sees those before it.
#[derive(Default)]
pub(crate) struct RoutingState {
    pub index: PrefixIndex,
    /// The pages that have a snapshot of the recurrent state.
    pub snapshots: PrefixIndex,
    pub pending: PendingPrefixes,
    /// The tokens that each worker has been asked to compute, of prompts whose first token has not come.
    pub queued_tokens: Vec<usize>,
    /// When each worker was last chosen.
    pub last_chosen: Vec<u64>,
    pub clock: u64,
}

impl RoutingState {
    /// Makes room for a new worker.
    pub fn admit(&mut self, slot: usize) {
        self.last_chosen.resize(self.last_chosen.len().max(slot + 1), 0);
        self.queued_tokens.resize(self.last_chosen.len(), 0);
        self.index.grow(self.last_chosen.len());
        self.snapshots.grow(self.last_chosen.len());
    }

    /// For each slot, how many of a prompt's leading tokens its worker holds or will hold.
    pub fn cached(
        &mut self,
        prompt_tokens: usize,
        ids_by_page_size: &[(usize, Vec<u64>)],
        is_recurrent: impl Fn(usize) -> bool,
    ) -> Vec<Cached> {
        self.pending.expire(Instant::now());
        let mut all = vec![Cached::default(); self.last_chosen.len()];
        for (page_tokens, ids) in ids_by_page_size {
            // The last token is always computed, so a snapshot after it is of no use.
            let resumable = prompt_tokens.saturating_sub(1) / page_tokens;
            self.index.runs(ids, |worker, run| {
                let has_snapshot = |&id: &u64| self.snapshots.holds(worker, id);
                let hit = match is_recurrent(worker) {
                    true => ids[..run.min(resumable)].iter().rposition(has_snapshot).map_or(0, |last| last + 1),
                    false => run,
                };
                (all[worker].held, all[worker].hit) = (run * page_tokens, hit * page_tokens);
            });
            self.pending.runs(ids, |worker, run| all[worker].pending = run * page_tokens);
        }
        all
    }
}
