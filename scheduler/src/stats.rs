//! What a scheduler reports about itself.

use baton_hicache::{GroupCounts, PageCounts};

/// A snapshot. The worker is clean when it has no request, room or held page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Answers that have not ended.
    pub requests: usize,
    /// Open hand-offs, in either direction.
    pub rooms: usize,
    /// Sequences that hold pages.
    pub running: usize,
    /// Sequences that wait for their turn.
    pub waiting: usize,
    /// The tokens of the waiting sequences.
    pub waiting_tokens: usize,
    /// Forward passes in flight.
    pub steps: usize,
    /// Sets of weights that have left the catalog, and that sequences still use.
    pub retired: usize,
    /// Sets of weights and adapters that nothing uses, and that the ranks have yet to free.
    pub unloading: usize,
    /// L1's pages in each cache group.
    pub group_pages: GroupCounts,
    /// L1's pages in the first group. No other group's page is held unless one of these is.
    pub pages: PageCounts,
    /// L2's pages in the first group.
    pub host_pages: PageCounts,
    /// Totals since the start.
    pub counters: Counters,
}

impl Stats {
    /// Whether nothing is in progress.
    pub fn is_clean(&self) -> bool {
        self.requests == 0 && self.rooms == 0 && self.pages.held == 0 && self.host_pages.held == 0
    }
}

/// Totals that only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Steps issued.
    pub steps: u64,
    /// Steps that had both a prompt chunk and a decode token.
    pub mixed_steps: u64,
    /// Tokens whose KV was computed here.
    pub computed_tokens: u64,
    /// Tokens whose KV was found in L1 when their sequence was admitted.
    pub cached_tokens: u64,
    /// Tokens whose KV was restored from L2.
    pub host_tokens: u64,
    /// Tokens whose KV was restored from L3.
    pub storage_tokens: u64,
    /// Tokens whose KV was fetched from a hinted peer.
    pub peer_tokens: u64,
    /// Tokens whose KV came from the start of another prompt's page. Each is also counted under its tier.
    pub partial_page_tokens: u64,
    /// Restores that brought fewer pages than were thought to be there.
    pub short_restores: u64,
    /// Tokens whose KV was copied to L2.
    pub backed_up_tokens: u64,
    /// Cached pages that the canary has checked.
    pub swept_pages: u64,
    /// Pages that were checked because a sequence had read them, or because a copy of them was bad.
    pub checked_pages: u64,
    /// Pages that any check found bad.
    pub damaged_pages: u64,
    /// Tokens sent to clients.
    pub generated_tokens: u64,
    /// Draft tokens that steps have checked.
    pub draft_tokens: u64,
    /// Tokens that took no step of their own, because a draft was right.
    pub accepted_draft_tokens: u64,
    /// Masks that missed their step, whose token was then sampled again.
    pub late_masks: u64,
    /// Sequences that gave their pages back, to be computed again.
    pub preemptions: u64,
    /// Requests whose client left.
    pub aborts: u64,
    /// Pages evicted from L1 to make room, counting a page of each cache group as one.
    pub evicted_pages: u64,
    /// Hand-offs that this worker pulled.
    pub imports: u64,
    /// Tokens whose KV those hand-offs brought.
    pub imported_tokens: u64,
    /// Hand-offs that failed, so that the prompt was computed here.
    pub failed_imports: u64,
    /// Hand-offs that a peer pulled from this worker.
    pub exports: u64,
}

/// The result of checking every cached page and auditing the page states.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VerifyReport {
    /// Pages that were checked in L1 and in L2.
    pub checked: [usize; 2],
    /// What was wrong. Bad pages have been dropped.
    pub faults: Vec<String>,
}
