//! What a running sequence puts in a step: its next chunk of tokens, and the trailers of the pages that they finish.

use std::ops::Range;
use std::sync::Arc;

use baton_batch::{Chunk, DeferredParams, Input, LogitsRequest, LogitsRequests, NextToken, TrailerWrite};
use baton_hicache::PrefixCache;
use baton_request::{PromptScoring, TokenId};

use super::RunningSequence;
use crate::answer::Answer;
use crate::cache::CacheManager;
use crate::outbox::Outbox;
use crate::sequence::{Goal, Sequence};
use crate::tenants::Tenants;

/// How far a sequence will be once the steps in flight have finished.
pub(super) struct Planned {
    /// Tokens whose KV is there or is in a step. It passes the sequence's length when a step's input is yet to be sampled.
    pub tokens: usize,
    /// Pages whose trailers are written, or will be by a step.
    pub pages: usize,
    /// The number of the step that samples its latest token, and the token's index among that step's logits requests.
    /// None if that depends on a draft.
    pub last_sample: Option<(u64, u32)>,
    /// The draft for the step that is being planned.
    pub draft: Vec<TokenId>,
}

impl RunningSequence {
    /// Known tokens that this worker has yet to put in a step.
    pub fn backlog(&self) -> usize {
        if self.computes() { self.sequence.wanted().len().saturating_sub(self.planned.tokens) } else { 0 }
    }

    /// Whether it has a stretch of a prompt to put in a step.
    pub fn has_prompt_left(&self) -> bool {
        self.backlog() > 1 && !self.is_prompt_checked()
    }

    /// Takes the pages for its next `rows` tokens. Says whether there was room.
    pub fn allocate(&self, rows: usize, tenants: &Tenants, cache: &mut CacheManager, out: &mut Outbox) -> bool {
        cache.allocate(&self.lease, self.next_pages(rows), self.sequence.owner.tenant, tenants, out)
    }

    /// Whether it is an answer whose tokens so far are all known and sent.
    pub fn may_draft(&self) -> bool {
        self.is_prompt_checked() && self.backlog() > 0 && self.sequence.answer().is_some_and(|it| !it.has_ended())
    }

    /// Has `draft` follow its backlog in the step that is being planned. It must have the pages.
    pub fn plan_draft(&mut self, draft: Vec<TokenId>) {
        self.planned.draft = draft;
    }

    /// The draft that was planned, if a chunk of `rows` tokens reaches it.
    #[inline]
    pub fn take_draft(&mut self, rows: usize) -> Vec<TokenId> {
        let draft = std::mem::take(&mut self.planned.draft);
        if draft.is_empty() || rows == self.backlog() { draft } else { Vec::new() }
    }

    /// The position of its next row.
    pub fn next_position(&self) -> usize {
        self.planned.tokens
    }

    /// Whether it is an export that needs no further step.
    pub fn is_planned_export(&self) -> bool {
        matches!(self.sequence.goal, Goal::Export(_)) && !self.is_loading() && self.backlog() == 0
    }

    /// Whether its next input is a token that a step in flight is sampling.
    fn awaits_sample(&self) -> bool {
        let (Sequence { tokens, prompt_len, .. }, planned) = (&self.sequence, self.planned.tokens);
        planned >= tokens.len() && self.sequence.answer().is_some_and(|answer| answer.allows(planned + 1 - prompt_len))
    }

    /// The index in its answer of the token that is sampled from the row before `position`.
    fn answer_index(&self, position: usize) -> usize {
        position - self.sequence.prompt_len
    }

    /// The index in its answer of the token that its last planned row samples.
    pub fn last_sample_index(&self) -> usize {
        self.answer_index(self.planned.tokens)
    }

    /// The most tokens that it can put in the next step, which can take as input what step `previous` samples.
    pub fn ready_rows(&self, previous: Option<u64>) -> usize {
        let rows = match self.is_loading() {
            true => 0,
            false
                if self.planned.last_sample.is_some_and(|(step, _)| previous == Some(step)) && self.awaits_sample() =>
            {
                1
            }
            false => self.backlog(),
        };
        let may_sample = |answer: &Answer| {
            answer.may_sample(self.answer_index(self.planned.tokens + rows), self.is_prompt_checked())
        };
        if rows > 0 && self.sequence.answer().is_none_or(may_sample) { rows } else { 0 }
    }

    /// Its share of the steps in flight has been thrown away. Those steps began with its last token, which is computed
    /// again. A recurrent state does not allow that.
    pub fn replan_last_token(&mut self) {
        (self.planned.tokens, self.planned.pages) = (self.sequence.tokens.len() - 1, self.computed.pages);
    }

    /// The pages that its next `rows` tokens go in.
    pub fn next_pages(&self, rows: usize) -> Range<usize> {
        let (start, page_tokens) = (self.planned.tokens, self.sequence.page_tokens);
        start / page_tokens..(start + rows).div_ceil(page_tokens)
    }

    /// Whether its next `rows` tokens are sure to need no more pages than it has, recurrent states aside.
    pub fn has_room_for(&self, rows: usize, device: &PrefixCache) -> bool {
        !device.groups().has_windows()
            && self.planned.tokens + rows <= device.len(&self.lease) * self.sequence.page_tokens
    }

    /// Takes the recurrent states that its next `rows` tokens write. Those that it can do without leave room for `reserved`.
    pub fn take_states(&self, rows: usize, reserved: usize, device: &mut PrefixCache) {
        device.cover_states(&self.lease, self.next_pages(rows), &self.marks.snapshots, reserved);
    }

    /// Its next `rows` tokens and then `draft`, for step number `step`, which has `requests_before` logits requests so far.
    #[inline]
    pub fn take_chunk(
        &mut self,
        rows: usize,
        draft: &[TokenId],
        (step, requests_before): (u64, usize),
        device: &PrefixCache,
    ) -> Chunk {
        let sequence = &self.sequence;
        let (start, end) = (self.planned.tokens, self.planned.tokens + rows);
        let input = match sequence.tokens.get(start..end) {
            Some(tokens) if draft.is_empty() => Input::Known(tokens.to_vec()),
            Some(tokens) => Input::Speculative { tokens: [tokens, draft].concat(), draft_len: draft.len() as u32 },
            None => Input::SampledBy { index: self.planned.last_sample.expect("a step is sampling it").1 },
        };
        let request = |at: usize, next_token, logprobs: Option<u32>| LogitsRequest {
            row: (at - start) as u32,
            next_token,
            logprobs,
            token_ids: logprobs.and_then(|_| sequence.asked_tokens.clone()),
        };
        let mut logits_requests = LogitsRequests::new();
        if let Some(PromptScoring { from, top }) = sequence.scoring {
            let positions = start.max(from as usize - 1)..end.min(sequence.prompt_len - 1);
            logits_requests
                .extend(positions.map(|at| request(at, NextToken::Given(sequence.tokens[at + 1]), Some(top))));
        }
        if let Some(answer) = sequence.answer().filter(|_| end >= sequence.tokens.len()) {
            self.planned.last_sample =
                draft.is_empty().then_some((step, (requests_before + logits_requests.len()) as u32));
            let index = self.answer_index(end);
            let next_token = if answer.knows_params(index) {
                NextToken::Sampled(answer.sampling_params(index))
            } else {
                NextToken::Deferred(DeferredParams::default())
            };
            logits_requests.push(request(end - 1, next_token, answer.logprobs));
            for (at, params) in (end..).zip(answer.params_after(draft)) {
                logits_requests.push(request(at, NextToken::Sampled(params), answer.logprobs));
            }
        }
        let ends_in_last_page =
            end + draft.len() + sequence.page_tokens > device.len(&self.lease) * sequence.page_tokens;
        let pages = if !device.groups().has_windows() && ends_in_last_page {
            device.all_pages(&self.lease)
        } else {
            let pages = self.next_pages(rows + draft.len());
            Arc::new(device.chunk_pages(&self.lease, pages.start, pages.end))
        };
        self.planned.tokens = end;
        let adapter = sequence.variant.adapter.as_ref().map(|adapter| adapter.id);
        Chunk { start: start as u32, input, pages, logits_requests, adapter }
    }

    /// Adds to `writes` the pages that will be finished once its planned tokens have KV, and says which they are. A page
    /// whose last token is still being sampled has no key yet, so it waits for a later step.
    #[inline]
    pub fn take_trailer_writes(&mut self, writes: &mut Vec<TrailerWrite>, device: &PrefixCache) -> Range<usize> {
        let Sequence { chain, page_tokens, .. } = &self.sequence;
        let wanted = self.sequence.wanted();
        let tokens = &wanted[..self.planned.tokens.min(wanted.len())];
        let least_rows = if self.is_planned_export() { 1 } else { *page_tokens };
        let (from, page) = (self.planned.pages, &mut self.planned.pages);
        while *page * page_tokens + least_rows <= tokens.len() {
            writes.push(TrailerWrite {
                pages: device.block(&self.lease, *page),
                rows: (tokens.len() - *page * page_tokens).min(*page_tokens) as u32,
                tag: chain.tag(*page, tokens),
            });
            *page += 1;
        }
        from..*page
    }
}
