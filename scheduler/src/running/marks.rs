//! The boundaries of a running sequence at which a later prompt is likeliest to resume.

use baton_hicache::{PageKey, PrefixCache};

use super::RunningSequence;
use crate::cache::Tiers;
use crate::sequence::Sequence;

/// A chat template may end a prompt with this many tokens that the next turn leaves out, such as an empty `<think>` block.
const TEMPLATE_TAIL_TOKENS: usize = 4;

pub(super) struct Marks {
    /// Where the sequence parts from the pages that were cached when it was admitted.
    pub parting: usize,
    /// The boundaries at which it keeps a snapshot. Its answer's last one is kept by the check at its end.
    pub snapshots: [usize; 3],
    /// The boundaries whose pages are evicted last.
    pub landmarks: [usize; 2],
}

impl Marks {
    pub fn new(sequence: &Sequence, tiers: &Tiers) -> Self {
        let (keys, &Sequence { prompt_len, page_tokens, .. }) = (sequence.cacheable(), sequence);
        let parting = tiers.device.probe(keys).max(tiers.host.probe(keys)).max(sequence.sources.pages_on_peer);
        let before_tail = prompt_len.saturating_sub(TEMPLATE_TAIL_TOKENS) / page_tokens;
        Self { parting, snapshots: [parting, before_tail, keys.len()], landmarks: [parting, prompt_len / page_tokens] }
    }
}

impl RunningSequence {
    /// Whether it has yet to seal a snapshot, at a boundary after `hit`, from which a prompt with these `keys` could resume.
    pub fn will_snapshot(&self, keys: &[PageKey], hit: usize, device: &PrefixCache) -> bool {
        let is_shared = |page| keys.get(page).is_some_and(|key| self.sequence.cacheable().get(page) == Some(key));
        let is_ahead = |mark| mark > hit.max(device.sealed(&self.lease));
        self.marks.snapshots.iter().any(|&mark| is_ahead(mark) && is_shared(mark - 1))
    }

    /// The tokens after `cached_pages` that are computed although their K and V were cached, because no snapshot follows them.
    pub(super) fn tokens_without_snapshot(&self, device: &PrefixCache, cached_pages: usize) -> u32 {
        let matched = self.marks.parting.min(self.sequence.skippable().len());
        let pages = if device.groups().has_snapshots() { matched.saturating_sub(cached_pages) } else { 0 };
        (pages * self.sequence.page_tokens) as u32
    }
}
