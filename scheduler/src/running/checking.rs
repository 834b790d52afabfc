//! When a running sequence has its pages checked, and so when its tokens may be sent. `cache::checks` says why.

use std::ops::Range;

use baton_hicache::PrefixCache;
use baton_request::Scored;

use super::RunningSequence;
use crate::cache::{CacheManager, NewPages};
use crate::outbox::Outbox;
use crate::sequence::Goal;

/// How far a sequence has come since it was last admitted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Prompt,
    /// A step has finished its prompt, and no check has passed since.
    Unchecked,
    /// Its tokens are sent as they are sampled.
    Checked,
}

/// What a sequence's finished steps have made.
pub(super) struct Computed {
    /// Whole pages that have their trailers, from the sequence's first.
    pub pages: usize,
    stage: Stage,
    /// If a check is in flight, the stage at which it began.
    checking: Option<Stage>,
    /// Logprobs of its prompt, until they are checked.
    scores: Vec<Scored>,
    /// The end of the pages of its last check.
    checked_pages: usize,
    /// The accepted draft tokens that its recurrent state has yet to take.
    pub lag: usize,
}

impl Computed {
    pub fn new(pages: usize) -> Self {
        Self { pages, stage: Stage::Prompt, checking: None, scores: Vec::new(), checked_pages: 0, lag: 0 }
    }
}

impl RunningSequence {
    /// Whether its prompt has been computed and has passed a check.
    pub fn is_prompt_checked(&self) -> bool {
        self.computed.stage == Stage::Checked
    }

    /// Whether all that it was to compute is computed and sent.
    pub fn is_over(&self) -> bool {
        self.is_prompt_checked() && (self.sequence.answer().is_none() || self.sequence.has_ended())
    }

    /// A step has finished that wrote the trailers of `pages`, and that may have reached the end of its prompt.
    #[inline]
    pub fn step_finished(&mut self, pages: Range<usize>, is_past_prompt: bool, device: &mut PrefixCache) {
        if !pages.is_empty() {
            self.computed.pages = pages.end.min(self.whole_pages());
            // No step in flight uses a state before the last whole page's. That one is kept in case the answer ends.
            let passed = self.computed.checked_pages..self.computed.pages.saturating_sub(1);
            device.discard_states(&self.lease, passed, &self.marks.snapshots);
        }
        if is_past_prompt && self.computed.stage == Stage::Prompt {
            self.computed.stage = Stage::Unchecked;
        }
    }

    /// Keeps logprobs of its prompt until they are checked.
    pub fn hold_scores(&mut self, scores: Vec<Scored>) {
        self.computed.scores.extend(scores);
    }

    /// Starts a check if one is due, and sends what may be sent. Says whether the sequence has ended.
    #[inline]
    pub fn send_and_check(&mut self, cache: &mut CacheManager, out: &mut Outbox) -> bool {
        let stage = self.computed.stage;
        if let (Stage::Checked, Goal::Generate(answer)) = (stage, &mut self.sequence.goal) {
            answer.send(out);
        }
        if self.computed.checking.is_some() {
            return false;
        }
        let (unsealed, is_over) = (self.unsealed_pages(cache), self.is_over());
        if stage == Stage::Unchecked && self.computed.pages == 0 {
            self.pass_prompt();
            return self.send_and_check(cache, out);
        }
        if stage == Stage::Unchecked || is_over && unsealed > 0 {
            self.check(self.computed.pages, cache, out);
            return false;
        }
        // A routine check leaves out the last whole page, so as not to seal a state that is only passed through.
        let left_out = usize::from(cache.tiers.device.groups().has_snapshots());
        if unsealed >= cache.check_pages() + left_out {
            self.check(self.computed.pages - left_out, cache, out);
            return false;
        }
        // A step in flight may still finish a whole page.
        is_over && self.planned.pages.min(self.whole_pages()) <= self.computed.pages
    }

    /// Starts a check of the pages that it has computed and not yet sealed, if it has any. Says whether one is in flight.
    pub fn check_unsealed(&mut self, cache: &mut CacheManager, out: &mut Outbox) -> bool {
        let is_due = self.computed.checking.is_none() && self.unsealed_pages(cache) > 0;
        if is_due && !cache.tiers.device.is_tainted(&self.lease) {
            self.check(self.computed.pages, cache, out);
        }
        self.computed.checking.is_some()
    }

    /// Its check in flight has passed.
    pub fn check_passed(&mut self) {
        if self.computed.checking.take() == Some(Stage::Unchecked) {
            self.pass_prompt();
        }
    }

    fn whole_pages(&self) -> usize {
        self.sequence.wanted().len() / self.sequence.page_tokens
    }

    /// It saturates, because a restore seals pages that no step has made.
    fn unsealed_pages(&self, cache: &CacheManager) -> usize {
        self.computed.pages.saturating_sub(cache.tiers.device.sealed(&self.lease))
    }

    /// Starts a check of its first `end` pages.
    fn check(&mut self, end: usize, cache: &mut CacheManager, out: &mut Outbox) {
        let (Self { sequence, computed, .. }, is_prompt) = (&*self, !self.is_prompt_checked());
        let pages = sequence.pages(cache.tiers.device.sealed(&self.lease)..end);
        let is_past = end < computed.pages
            || computed.stage != Stage::Prompt
                && end * sequence.page_tokens + computed.lag < sequence.all_but_last().len();
        let new_pages = NewPages { sequence: self.id, pages, is_prompt, is_past, landmarks: self.marks.landmarks };
        (self.computed.checking, self.computed.checked_pages) = (Some(self.computed.stage), end);
        cache.check(&self.lease, new_pages, out);
    }

    fn pass_prompt(&mut self) {
        self.computed.stage = Stage::Checked;
        self.sequence.scored(std::mem::take(&mut self.computed.scores));
    }
}
