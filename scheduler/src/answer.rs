//! The state of one answer: how its next token is sampled, and when it ends.

mod guide;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use baton_batch::{LogitAdjustment, SamplingParams};
use baton_request::{
    CachedTokens, Event, Finish, Guide, LowerTier, Phase, PromptScoring, Request, Sampling, Scored, Started, TokenId,
    WeightVersion,
};
use smallvec::SmallVec;

use crate::catalog::Variant;
use crate::drafts::Drafts;
use crate::outbox::Outbox;
use crate::{Action, Config, RequestId, Tick};

/// The most waits for tiers that an answer reports.
const MAX_RESTORES: usize = 8;

/// All that changes one token's logit.
#[derive(Clone, Default)]
struct TokenStats {
    bias: f32,
    in_prompt: bool,
    in_output: u32,
}

pub(crate) struct Answer {
    pub id: RequestId,
    /// The id that its client knows it by.
    pub name: String,
    pub logprobs: Option<u32>,
    /// The prompt logprobs that were asked for.
    scoring: Option<PromptScoring>,
    pub wants_experts: bool,
    /// Whether another worker has sent its first event.
    is_resumed: bool,
    /// The weights of its next token, if its client has heard of others.
    switched: Option<Box<WeightVersion>>,
    /// What is known of the prompt, until it is sent with the first token.
    pub started: Option<Box<Started>>,
    /// When it was sent, if this is a prompt's first sample. Any others are sent for then.
    pub first_sample_at: Option<Tick>,
    /// Whether `started` has its cached tokens. After a preemption, a sequence finds pages that it computed itself.
    counted: bool,
    /// Its current phase and when that began, until its first token.
    phase: Option<(Phase, Tick)>,
    sampling: Sampling,
    /// The stop tokens, sorted and distinct.
    stop_ids: SmallVec<[TokenId; 4]>,
    min_tokens: usize,
    max_tokens: usize,
    /// The number of its tokens so far, the unsent ones included.
    len: usize,
    /// Tokens that wait for a check of the pages that they were sampled from.
    unsent: Vec<Scored>,
    /// How it ends, once that is known.
    last: Option<Finish>,
    token_stats: BTreeMap<TokenId, TokenStats>,
    pub is_guided: bool,
    /// The grammar's state. None while another thread computes its next mask.
    guide: Option<Box<dyn Guide>>,
    /// The tokens that have been sent, and that the guide has yet to pass.
    unguided: Vec<TokenId>,
    /// Until it has this many tokens, it enters a step only with its mask.
    unoverlapped_until: usize,
    /// Until it has this many tokens, no step waits for its grammar's draft.
    undrafted_until: usize,
    pub drafts: Box<Drafts>,
    /// How many of the unsent tokens took no step of their own.
    pub speculated: usize,
    counts_drafts: bool,
}

impl Answer {
    pub fn new(
        id: RequestId,
        request: &Request,
        max_tokens: usize,
        guide: Option<Box<dyn Guide>>,
        variant: &Variant,
        config: &Config,
    ) -> Self {
        let mut token_stats = BTreeMap::<TokenId, TokenStats>::new();
        for &(token, bias) in &request.sampling.logit_bias {
            token_stats.entry(token).or_default().bias = bias;
        }
        if request.sampling.repetition_penalty != 1.0 {
            request.prompt.iter().for_each(|&token| token_stats.entry(token).or_default().in_prompt = true);
        }
        if request.stop.min_tokens > 0 {
            request.stop.ids.iter().for_each(|&token| _ = token_stats.entry(token).or_default());
        }
        let (token_limit, page_tokens) = (max_tokens as u32, config.page_tokens() as u32);
        let (lineage, weight_version) = (variant.lineage(), variant.epoch.label.clone());
        let mut answer = Self {
            id,
            name: request.id.clone(),
            phase: None,
            logprobs: request.logprobs,
            scoring: request.prompt_scoring,
            wants_experts: request.wants_experts,
            is_resumed: request.resume.is_some(),
            switched: None,
            started: Some(Box::new(Started {
                token_limit,
                page_tokens,
                lineage,
                weight_version,
                ..Started::default()
            })),
            first_sample_at: None,
            counted: false,
            sampling: request.sampling.clone(),
            stop_ids: BTreeSet::from_iter(&request.stop.ids).into_iter().copied().collect(),
            min_tokens: request.stop.min_tokens as usize,
            max_tokens,
            len: 0,
            unsent: Vec::new(),
            last: None,
            token_stats,
            is_guided: guide.is_some(),
            guide,
            unguided: Vec::new(),
            unoverlapped_until: 0,
            undrafted_until: 0,
            drafts: Box::new(Drafts::new(&request.prediction)),
            speculated: 0,
            counts_drafts: request.counts_drafts,
        };
        request.output().iter().for_each(|&token| answer.count(token));
        answer
    }

    fn count(&mut self, token: TokenId) {
        if self.has_penalties() {
            self.token_stats.entry(token).or_default().in_output += 1;
        }
        self.len += 1;
    }

    /// Notes that its next token comes from `variant`. Gives the prompt logprobs that must then be computed afresh.
    pub fn switch_to(&mut self, variant: &Variant) -> Option<PromptScoring> {
        let version = WeightVersion { lineage: variant.lineage(), label: variant.epoch.label.clone() };
        self.switched = (self.started.is_none() || self.is_resumed).then(|| Box::new(version.clone()));
        let started = self.started.as_mut()?;
        (started.lineage, started.weight_version, started.follows_update) = (version.lineage, version.label, true);
        (started.prompt_scores, started.transferred_tokens, self.counted) = (Vec::new(), 0, false);
        self.scoring
    }

    /// Notes what was found in the cache by the first worker to compute the prompt.
    pub fn count_cached(&mut self, cached: CachedTokens, without_snapshot: u32) {
        if let Some(started) = self.started.as_mut().filter(|_| !self.counted) {
            (started.cached, started.tokens_without_snapshot) = (cached, without_snapshot);
        }
        self.counted = true;
    }

    /// Its cached pages were bad, so its cached tokens will be counted again.
    pub fn uncount_cached(&mut self) {
        self.counted = false;
    }

    /// Notes that it has been in `phase` since `since`.
    pub fn enter(&mut self, phase: Phase, since: Tick) {
        let Some(Started { phases, .. }) = self.started.as_deref_mut() else { return };
        let Some((last, began)) = self.phase.replace((phase, since)) else { return };
        let time = since.saturating_sub(began);
        match phases.iter_mut().find(|(other, _)| *other == last) {
            Some((_, total)) => *total += time,
            None => phases.push((last, time)),
        }
    }

    /// Notes that it has waited for `tier` during `wait`, which ends in its current phase.
    pub fn note_restore(&mut self, tier: LowerTier, wait: Range<Tick>) {
        let (Some(started), Some((_, since))) = (self.started.as_deref_mut(), self.phase) else { return };
        let origin = since.saturating_sub(started.phases.iter().map(|&(_, time)| time).sum());
        if started.restores.len() < MAX_RESTORES {
            started.restores.push((tier, wait.start.saturating_sub(origin)..wait.end.saturating_sub(origin)));
        }
    }

    /// Whether the sampling parameters of its token at `index` are known. A guide cannot go back, so it passes only tokens that
    /// have been sent.
    pub fn knows_params(&self, index: usize) -> bool {
        match self.is_guided {
            true => index == self.len && self.guide.is_some() && self.unsent.is_empty() && self.unguided.is_empty(),
            false => index == self.len || !self.has_penalties(),
        }
    }

    /// Whether a step may sample its token at `index`. A mask that waits for a check, or that tends to be slow, would hold
    /// the step up.
    pub fn may_sample(&self, index: usize, is_checked: bool) -> bool {
        !self.has_ended()
            && (!self.is_guided || is_checked && self.len >= self.unoverlapped_until || self.knows_params(index))
    }

    /// Has its next `tokens` enter a step only with their masks.
    pub fn wait_for_masks(&mut self, tokens: usize) {
        self.unoverlapped_until = self.len + tokens;
    }

    fn has_penalties(&self) -> bool {
        let Sampling { frequency_penalty, presence_penalty, repetition_penalty, .. } = self.sampling;
        frequency_penalty != 0.0 || presence_penalty != 0.0 || repetition_penalty != 1.0
    }

    fn stops_at(&self, token: TokenId) -> bool {
        self.stop_ids.binary_search(&token).is_ok()
    }

    /// Whether the answer may have a token at `index`.
    pub fn allows(&self, index: usize) -> bool {
        index < self.max_tokens
    }

    /// Whether `token`, if it came next, would be the answer's last.
    pub fn would_end_at(&self, token: TokenId) -> bool {
        self.stops_at(token) || !self.allows(self.len + 1)
    }

    /// The longest draft whose every row could give the answer a token.
    pub fn draft_room(&self) -> usize {
        self.max_tokens.saturating_sub(self.len + 1)
    }

    /// The part of its draft in which each token has `least_chance`. Nothing follows a stop token.
    pub fn likely_draft(&self, least_chance: f32) -> Vec<TokenId> {
        self.drafts.likely(least_chance).take_while(|&token| !self.stops_at(token)).take(self.draft_room()).collect()
    }

    /// The sampling parameters of the answer's token at `index`.
    #[inline]
    pub fn sampling_params(&self, index: usize) -> SamplingParams {
        self.params_with(index, &self.token_stats, self.guide.as_ref().map(|guide| Arc::clone(guide.allowed())))
    }

    /// For each token of `draft`, the sampling parameters that the token after it has if the draft is right so far.
    #[inline]
    pub fn params_after(&self, draft: &[TokenId]) -> impl Iterator<Item = SamplingParams> {
        let mut token_stats = Cow::Borrowed(&self.token_stats);
        draft.iter().enumerate().map(move |(at, &token)| {
            if self.has_penalties() {
                token_stats.to_mut().entry(token).or_default().in_output += 1;
            }
            self.params_with(self.len + at + 1, &token_stats, self.mask_after(at, token))
        })
    }

    #[inline]
    fn params_with(
        &self,
        index: usize,
        token_stats: &BTreeMap<TokenId, TokenStats>,
        allowed: Option<Arc<[u32]>>,
    ) -> SamplingParams {
        let Sampling { temperature, top_k, top_p, min_p, seed, sample, .. } = self.sampling;
        let params =
            SamplingParams { temperature, top_k, top_p, min_p, seed, sample, adjustments: Vec::new(), allowed };
        let must_go_on = index < self.min_tokens && !self.allows_only_stops(&params);
        let adjustment = |(&token, stats): (&TokenId, &TokenStats)| {
            let seen = stats.in_prompt || stats.in_output > 0;
            let presence = if stats.in_output > 0 { self.sampling.presence_penalty } else { 0.0 };
            let add = stats.bias - self.sampling.frequency_penalty * stats.in_output as f32 - presence;
            let banned = must_go_on && self.stops_at(token);
            LogitAdjustment {
                token,
                penalty: if seen { self.sampling.repetition_penalty } else { 1.0 },
                add: if banned { f32::NEG_INFINITY } else { add },
            }
        };
        SamplingParams { adjustments: token_stats.iter().map(adjustment).collect(), ..params }
    }

    /// A grammar that is complete ends its answer, however short that is.
    fn allows_only_stops(&self, params: &SamplingParams) -> bool {
        let stops = || self.stop_ids.iter().filter(|&&token| params.allows(token)).count() as u32;
        params.allowed.as_ref().is_some_and(|words| words.iter().map(|word| word.count_ones()).sum::<u32>() == stops())
    }

    pub fn has_ended(&self) -> bool {
        self.last.is_some()
    }

    /// Takes the next token.
    #[inline]
    pub fn accept(&mut self, token: Scored) {
        let stop = (self.allows(self.len) && self.stops_at(token.id)).then_some(Finish::Stop(token.id));
        if self.allows(self.len) {
            self.count(token.id);
            self.unsent.push(token);
        }
        self.last = stop.or((!self.allows(self.len)).then_some(Finish::Length));
    }

    /// Forgets the tokens that have not been sent, and says how many it has left.
    pub fn rewind(&mut self) -> usize {
        for token in std::mem::take(&mut self.unsent) {
            if self.has_penalties() {
                self.token_stats.entry(token.id).or_default().in_output -= 1;
            }
            self.len -= 1;
        }
        self.last = None;
        self.len
    }

    /// Sends the tokens that have not been sent, and before the first what is known of the prompt.
    #[inline]
    pub fn send(&mut self, out: &mut Outbox) {
        if self.started.is_some() {
            self.enter(Phase::Compute, out.now);
            self.first_sample_at = (self.sampling.sample == 0).then_some(out.now);
            self.started
                .take()
                .into_iter()
                .for_each(|started| out.push(Action::Output(self.id, Event::Started(started))));
        }
        if let Some(version) = self.switched.take() {
            out.push(Action::Output(self.id, Event::Switched(version)));
        }
        if self.is_guided && self.last.is_none() && !self.unsent.is_empty() {
            self.unguided.extend(self.unsent.iter().map(|token| token.id));
            out.unguided.push(self.id);
        }
        for token in self.unsent.drain(..) {
            out.counters.generated_tokens += 1;
            out.push(Action::Output(self.id, Event::Token(token)));
        }
        let speculated = std::mem::take(&mut self.speculated);
        if speculated > 0 && self.counts_drafts {
            out.push(Action::Output(self.id, Event::Speculated(speculated as u32)));
        }
    }

    /// How it has ended, if it has.
    pub fn finish(&self) -> Option<Finish> {
        self.last
    }
}
