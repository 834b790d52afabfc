//! One sequence: its tokens, how many of them have KV, and what its next chunk is.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use baton_batch::{Chunk, DeferredParams, Input, LogitsRequest, LogitsRequests, NextToken, TrailerWrite};
use baton_hicache::{KeyChain, Lease, PageKey, Pages};
use baton_request::{AdmissionClass, Namespace, Phase, PromptScoring, Request, Scored, Started, TokenId};
use baton_transfer::protocol::RoomId;

use crate::answer::Answer;
use crate::checks::{Computed, Stage};
use crate::imports::Landed;
use crate::restore::{Coming, Restore, Sources};
use crate::worker::Worker;
use crate::{Config, Tick};

/// Sequences are numbered as they arrive, stranded ones before all others, and a lower number goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SeqId(pub u64);

pub(crate) enum Goal {
    Generate(Box<Answer>),
    /// The KV of all but the last token, for a peer.
    Export(RoomId),
}

pub(crate) struct Sequence {
    /// The prompt, then the answer so far.
    pub tokens: Vec<TokenId>,
    pub namespace: Arc<Namespace>,
    pub chain: KeyChain,
    pub sources: Box<Sources>,
    /// The prompt tokens that still need logprobs.
    pub scoring: Option<PromptScoring>,
    pub goal: Goal,
    pub admission: AdmissionClass,
    /// Who computes the prompt, until that has been done or has failed.
    pub prefill: Option<SocketAddr>,
    prompt_len: usize,
    page_tokens: usize,
}

/// A sequence that holds pages. Every step goes over them all, so what is large and rarely read is boxed.
pub(crate) struct Resident {
    pub sequence: Sequence,
    pub lease: Lease,
    /// Its cached prefix, on the way to L1.
    pub restore: Option<Box<Restore>>,
    /// The rest of its prompt, on the way from prefill at the same time.
    pub handoff: Option<Handoff>,
    /// Tokens whose KV is there or is in a step. It passes `tokens.len()` when a step takes a token not yet drawn.
    planned: usize,
    /// Pages that are stamped or are in a step's stamps.
    stamped: usize,
    pub computed: Computed,
    /// The number of the step that has its latest draw, and the draw's index among that step's picks.
    last_draw: (u64, u32),
    /// Where, in pages, a later prompt is likeliest to part from this one: where this parted from the cache, and its end.
    pub landmarks: [usize; 2],
}

pub(crate) enum Handoff {
    Open(RoomId),
    /// It has ended well, before the restore.
    Landed(Box<Landed>),
}

impl Sequence {
    pub fn new(request: Request, goal: Goal, prefill: Option<SocketAddr>, config: &Config) -> Self {
        let mut chain = KeyChain::new(&config.key_root, &request.namespace, config.page_tokens());
        let tokens = request.tokens();
        chain.extend(&tokens);
        // What the prefill worker holds comes with the hand-off.
        let hint = request.hint.filter(|hint| Some(hint.peer) != prefill);
        Self {
            namespace: Arc::new(request.namespace),
            chain,
            sources: Box::new(Sources { hint, ..Sources::default() }),
            scoring: request.prompt_scoring.filter(|scoring| (scoring.from as usize) < request.prompt.len()),
            goal,
            admission: request.admission,
            prefill,
            prompt_len: request.prompt.len(),
            page_tokens: config.page_tokens(),
            tokens,
        }
    }

    /// The samples and prompts that are yet to follow it here.
    pub fn expected(&self) -> usize {
        match self.admission {
            AdmissionClass::First { others } if self.tokens.len() == self.prompt_len => others as usize,
            _ => 0,
        }
    }

    /// The tokens whose KV is wanted, as far as is known.
    pub fn wanted(&self) -> &[TokenId] {
        match self.goal {
            Goal::Generate(_) => &self.tokens,
            Goal::Export(_) => self.all_but_last(),
        }
    }

    pub fn all_but_last(&self) -> &[TokenId] {
        &self.tokens[..self.tokens.len() - 1]
    }

    /// The pages that a cache could supply. The last token is always computed, for its logits.
    pub fn cacheable(&self) -> &[PageKey] {
        &self.chain.keys()[..self.all_but_last().len() / self.page_tokens]
    }

    /// As [`cacheable`](Self::cacheable), for the worker that computes the prompt: logprobs cannot come from cached KV.
    pub fn skippable(&self) -> &[PageKey] {
        self.scoring
            .map_or(self.cacheable(), |scoring| &self.chain.keys()[..(scoring.from as usize - 1) / self.page_tokens])
    }

    /// The tokens that it need not compute. It keeps a row at the least, as an export must for its last page's stamp.
    pub fn skippable_tokens(&self) -> &[TokenId] {
        let most = self.wanted().len().saturating_sub(1);
        &self.tokens[..self.scoring.map_or(most, |scoring| most.min(scoring.from as usize - 1))]
    }

    /// Those of `pages` that are full, to be sealed.
    pub fn pages(&self, pages: Range<usize>) -> Pages {
        let whole = self.wanted().len() / self.page_tokens;
        let (start, end, keys) = (pages.start.min(whole), pages.end.min(whole), self.chain.keys());
        Pages {
            namespace: Arc::clone(&self.namespace),
            parent: keys[..start].last().copied(),
            keys: keys[start..end].to_vec(),
            tokens: self.tokens[start * self.page_tokens..end * self.page_tokens].to_vec(),
        }
    }

    pub fn answer(&self) -> Option<&Answer> {
        match &self.goal {
            Goal::Generate(answer) => Some(answer),
            Goal::Export(_) => None,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.answer().is_some_and(Answer::has_ended)
    }

    /// Whether it is an answer that may come to need more than `pages` pages.
    pub fn may_outgrow(&self, pages: usize) -> bool {
        // The token at this index is drawn from the first row that has no place.
        let beyond = (pages * self.page_tokens + 1).saturating_sub(self.prompt_len);
        self.answer().is_some_and(|answer| answer.allows(beyond))
    }

    /// What will be said of the prompt, unless it has been said.
    pub fn started(&mut self) -> Option<&mut Started> {
        match &mut self.goal {
            Goal::Generate(answer) => answer.started.as_deref_mut(),
            Goal::Export(_) => None,
        }
    }

    /// Notes what it has been doing since `since`, for whoever asks where its time went.
    pub fn enter(&mut self, phase: Phase, since: Tick) {
        if let Goal::Generate(answer) = &mut self.goal {
            answer.enter(phase, since);
        }
    }

    /// Gives up on the prefill worker, so that the prompt is computed here.
    pub fn fall_back(&mut self, reason: String) {
        self.prefill = None;
        if let Some(started) = self.started() {
            started.fallback = Some(reason);
            let wasted = started.phases.iter_mut().filter(|(phase, _)| *phase == Phase::PrefillQueue);
            wasted.for_each(|(phase, _)| *phase = Phase::FailedHandoff);
        }
    }

    /// Notes the logprobs of the next prompt tokens.
    pub fn scored(&mut self, scores: Vec<Scored>) {
        let rest = self.scoring.map(|scoring| PromptScoring { from: scoring.from + scores.len() as u32, ..scoring });
        self.scoring = rest.filter(|scoring| (scoring.from as usize) < self.prompt_len);
        if let Some(started) = self.started() {
            started.prompt_scores.extend(scores);
        }
    }

    /// Takes a drawn token, unless the answer has ended before it.
    #[inline]
    pub fn drawn(&mut self, token: Scored) {
        let Goal::Generate(answer) = &mut self.goal else { unreachable!("an export draws nothing") };
        if !answer.has_ended() {
            self.tokens.push(token.id);
            self.chain.extend(&self.tokens);
            answer.accept(token);
        }
    }

    /// Forgets the tokens that have not been sent.
    pub fn rewind(&mut self) {
        if let Goal::Generate(answer) = &mut self.goal {
            self.tokens.truncate(self.prompt_len + answer.rewind());
            self.chain.truncate(self.tokens.len());
        }
    }
}

impl Resident {
    /// `sequence`, with a table that has just been opened on its cached pages.
    pub fn new(sequence: Sequence, lease: Lease, worker: &Worker) -> Self {
        let (stamped, page_tokens) = (worker.cache.sealed(&lease), sequence.page_tokens);
        let landmarks = [worker.cache.probe(sequence.cacheable()), sequence.prompt_len / page_tokens];
        let (planned, mut computed) = (stamped * page_tokens, Computed::default());
        computed.pages = stamped;
        Self { sequence, lease, restore: None, handoff: None, planned, stamped, computed, last_draw: (0, 0), landmarks }
    }

    /// Seals the pages that a hand-off has filled, once they and all before them are there. The partly filled last one
    /// stays private.
    pub fn settle(&mut self, worker: &mut Worker) {
        let ready = |handoff: &mut Handoff| self.restore.is_none() && matches!(handoff, Handoff::Landed(_));
        let Some(Handoff::Landed(landed)) = self.handoff.take_if(ready) else { return };
        let Landed { cached, tokens, scores, offered, computed, .. } = *landed;
        for (phase, since) in [(Phase::Prefill, offered), (Phase::Transfer, computed), (Phase::Compute, worker.now)] {
            self.sequence.enter(phase, since);
        }
        worker.counters.imports += 1;
        worker.counters.imported_tokens += tokens as u64;
        if let Goal::Generate(answer) = &mut self.sequence.goal {
            answer.count_cached(cached);
        }
        if let Some(started) = self.sequence.started() {
            started.transferred_tokens = tokens as u32;
        }
        self.sequence.scored(scores);
        (self.planned, self.stamped) = (self.sequence.all_but_last().len(), self.sequence.cacheable().len());
        worker.seal(&self.lease, self.sequence.pages(worker.cache.sealed(&self.lease)..self.stamped));
        self.computed.pages = self.stamped;
        // Only now, before any step: later, the first token's check would miss the tree's pages or the table's own.
        worker.cache.drop_duplicates(&self.lease);
        worker.write_through(&self.lease);
        self.sequence.prefill = None;
    }

    /// Whether its KV is on the way, so that it takes no part in steps.
    pub fn is_arriving(&self) -> bool {
        self.restore.is_some() || self.handoff.is_some()
    }

    /// Whether this worker is sure to compute the rest of it, at once or when part of a page has come.
    pub fn computes(&self) -> bool {
        self.handoff.is_none() && self.restore.as_ref().is_none_or(|restore| matches!(restore.what, Coming::Part(_)))
    }

    /// Its first private page has been given the KV of `tokens` tokens.
    pub fn skip(&mut self, tokens: usize) {
        self.planned += tokens;
    }

    /// Known tokens that this worker has yet to put in a step.
    pub fn backlog(&self) -> usize {
        if self.computes() { self.sequence.wanted().len().saturating_sub(self.planned) } else { 0 }
    }

    /// The answer, if its next input is a token that a step in flight is drawing.
    fn awaiting_draw(&self) -> Option<&Answer> {
        let next = (self.planned + 1).checked_sub(self.sequence.prompt_len)?;
        self.sequence.answer().filter(|answer| self.planned >= self.sequence.tokens.len() && answer.allows(next))
    }

    /// The index in its answer of the token that is drawn from the row before `position`.
    fn draw_index(&self, position: usize) -> usize {
        position - self.sequence.prompt_len
    }

    /// The index in its answer of the token that its last planned row draws.
    pub fn last_draw_index(&self) -> usize {
        self.draw_index(self.planned)
    }

    /// The most tokens that it can put in the next step. A pipeline's first stage cannot know what its last has drawn.
    pub fn ready_rows(&self, worker: &Worker) -> usize {
        let follows_draw = worker.config.stages == 1 && self.last_draw.0 + 1 == worker.counters.steps;
        let rows = match self.is_arriving() {
            true => 0,
            false if follows_draw && self.awaiting_draw().is_some() => 1,
            false => self.backlog(),
        };
        let is_checked = self.computed.stage == Stage::Checked;
        let may_draw = |answer: &Answer| answer.may_draw(self.draw_index(self.planned + rows), is_checked);
        if rows > 0 && self.sequence.answer().is_none_or(may_draw) { rows } else { 0 }
    }

    /// What the steps in flight do for it has been thrown away. They began with its last token.
    pub fn replan_last_token(&mut self) {
        (self.planned, self.stamped) = (self.sequence.tokens.len() - 1, self.computed.pages);
    }

    /// Pages whose every token has KV or is in a step.
    pub fn planned_pages(&self) -> usize {
        self.planned / self.sequence.page_tokens
    }

    /// The pages that its next `rows` tokens go in.
    pub fn next_pages(&self, rows: usize) -> Range<usize> {
        self.planned_pages()..(self.planned + rows).div_ceil(self.sequence.page_tokens)
    }

    /// Whether its next `rows` tokens need no more pages than it has.
    pub fn has_room_for(&self, rows: usize, worker: &Worker) -> bool {
        !worker.config.groups.has_independent()
            && self.planned + rows <= worker.cache.len(&self.lease) * self.sequence.page_tokens
    }

    /// Its next `rows` tokens, for step number `step`, which has `picks_before` picks so far.
    #[inline]
    pub fn take_chunk(&mut self, rows: usize, step: u64, picks_before: usize, worker: &Worker) -> Chunk {
        let sequence = &self.sequence;
        let (start, end) = (self.planned, self.planned + rows);
        let input = match sequence.tokens.get(start..end) {
            Some(tokens) => Input::Known(tokens.to_vec()),
            None => Input::SampledBy { index: self.last_draw.1 },
        };
        let pick = |position: usize, next_token, logprobs| LogitsRequest {
            row: (position - start) as u32,
            next_token,
            logprobs,
        };
        let mut logits_requests = LogitsRequests::new();
        if let Some(PromptScoring { from, top }) = sequence.scoring {
            let positions = start.max(from as usize - 1)..end.min(sequence.prompt_len - 1);
            logits_requests.extend(positions.map(|at| pick(at, NextToken::Given(sequence.tokens[at + 1]), Some(top))));
        }
        if let Some(answer) = sequence.answer().filter(|_| end >= sequence.tokens.len()) {
            self.last_draw = (step, (picks_before + logits_requests.len()) as u32);
            let index = self.draw_index(end);
            let next_token = if answer.knows_draw(index) {
                NextToken::Sampled(answer.draw(index))
            } else {
                NextToken::Deferred(DeferredParams::default())
            };
            logits_requests.push(pick(end - 1, next_token, answer.logprobs));
        }
        let ends_in_last_page = end + sequence.page_tokens > worker.cache.len(&self.lease) * sequence.page_tokens;
        let pages = if !worker.config.groups.has_independent() && ends_in_last_page {
            worker.cache.all_pages(&self.lease)
        } else {
            let pages = self.next_pages(rows);
            Arc::new(worker.cache.needed_pages(&self.lease, pages.start, 0..pages.end))
        };
        self.planned = end;
        Chunk { start: start as u32, input, pages, logits_requests }
    }

    /// Adds to `trailer_writes` the pages that will be finished once its planned tokens have KV, and says which they are. A page
    /// whose last token is still being drawn has no key yet, so it waits for a later step.
    #[inline]
    pub fn take_stamps(&mut self, trailer_writes: &mut Vec<TrailerWrite>, worker: &Worker) -> Range<usize> {
        let Sequence { chain, page_tokens, .. } = &self.sequence;
        let wanted = self.sequence.wanted();
        let tokens = &wanted[..self.planned.min(wanted.len())];
        let least_rows = if self.is_planned_export() { 1 } else { *page_tokens };
        let from = self.stamped;
        while self.stamped * page_tokens + least_rows <= tokens.len() {
            trailer_writes.push(TrailerWrite {
                pages: worker.cache.block(&self.lease, self.stamped),
                rows: (tokens.len() - self.stamped * page_tokens).min(*page_tokens) as u32,
                tag: chain.tag(self.stamped, tokens),
            });
            self.stamped += 1;
        }
        from..self.stamped
    }

    /// A step that stamped `pages` has finished.
    pub fn finish_stamps(&mut self, pages: Range<usize>) {
        if !pages.is_empty() {
            self.computed.pages = pages.end.min(self.sequence.wanted().len() / self.sequence.page_tokens);
        }
    }

    /// Whether a step in flight stamps a whole page of it.
    pub fn has_stamps_in_flight(&self) -> bool {
        self.stamped.min(self.sequence.wanted().len() / self.sequence.page_tokens) > self.computed.pages
    }

    /// Whether it is an export that needs no further step.
    pub fn is_planned_export(&self) -> bool {
        matches!(self.sequence.goal, Goal::Export(_)) && !self.is_arriving() && self.backlog() == 0
    }
}
