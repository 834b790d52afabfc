//! One sequence, waiting or running: its tokens, their page keys, and where cached pages for it may be.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use baton_hicache::{KeyChain, KeyRoot, Owner, PageKey, SealedPages, TenantId};
use baton_request::{
    AdmissionClass, CachedTokens, Namespace, PeerHint, Phase, PromptScoring, Request, Scored, Started, TokenId,
};
use baton_transfer::protocol::RoomId;

use crate::answer::Answer;
use crate::catalog::Variant;
use crate::{Config, Epoch, Tick};

/// What a sequence is computed for.
pub(crate) enum Goal {
    Generate(Box<Answer>),
    /// The KV of all but the last token, for a peer.
    Export(RoomId),
}

pub(crate) struct Sequence {
    /// The prompt, then the answer so far.
    pub tokens: Vec<TokenId>,
    pub namespace: Arc<Namespace>,
    pub owner: Owner,
    pub priority: i32,
    pub variant: Variant,
    /// The root of `chain`, which follows from `variant`.
    pub root: KeyRoot,
    pub chain: KeyChain,
    pub sources: Box<Sources>,
    /// The prompt tokens that still need logprobs.
    pub scoring: Option<PromptScoring>,
    /// The tokens whose logprobs go with each one that it is given.
    pub asked_tokens: Option<Arc<[TokenId]>>,
    pub goal: Goal,
    pub admission: AdmissionClass,
    /// The prefill worker that computes the prompt, until that has been done or has failed.
    pub prefill: Option<SocketAddr>,
    pub prompt_len: usize,
    pub page_tokens: usize,
}

/// A place beyond L1 that cached pages can come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Host,
    Peer(SocketAddr),
    Storage,
}

/// What a sequence knows of the places beyond L1.
#[derive(Default)]
pub(crate) struct Sources {
    pub hint: Option<PeerHint>,
    /// The end of the pages that a lookup found in L3.
    pub stored_pages: usize,
    /// The end of the pages that a peer was asked for, if it had a snapshot only before that.
    pub pages_on_peer: usize,
    /// The sources that have fallen short.
    pub tried: Vec<Source>,
    /// The tokens that each source has given.
    pub restored: CachedTokens,
    /// What its claim tells the prefill worker of its tenant: see [`Tenants::report`](crate::tenants::Tenants::report).
    pub tenant_tokens: u32,
}

impl Sources {
    /// Says where `tokens` tokens that are in L1 came from.
    pub fn account(&self, tokens: usize) -> CachedTokens {
        let mut left = tokens as u32;
        let CachedTokens { host, storage, peer, .. } = self.restored;
        let [host, storage, peer] = [host, storage, peer].map(|restored| {
            let kept = restored.min(left);
            left -= kept;
            kept
        });
        CachedTokens { device: left, host, storage, peer }
    }
}

impl Sequence {
    pub fn new(request: Request, variant: Variant, goal: Goal, prefill: Option<SocketAddr>, config: &Config) -> Self {
        let root = variant.root();
        let mut chain = KeyChain::new(&root, &request.namespace, config.page_tokens());
        let tokens = request.tokens();
        chain.extend(&tokens);
        // What the prefill worker holds comes with the hand-off.
        let hint = request.hint.filter(|hint| Some(hint.peer) != prefill);
        Self {
            owner: Owner { tenant: TenantId::of(&request.namespace), limit: request.cache_share },
            priority: request.priority,
            namespace: Arc::new(request.namespace),
            variant,
            root,
            chain,
            asked_tokens: (!request.asked_tokens.is_empty()).then(|| request.asked_tokens.into()),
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

    /// Has an answer that holds no pages go on under `epoch`. It keeps the tokens that it has sent, and nothing else.
    pub fn switch_to(&mut self, epoch: &Arc<Epoch>) {
        let Goal::Generate(answer) = &mut self.goal else { unreachable!("an export's peer chooses its weights") };
        self.variant.epoch = Arc::clone(epoch);
        self.scoring = answer.switch_to(&self.variant).filter(|scoring| (scoring.from as usize) < self.prompt_len);
        self.root = self.variant.root();
        self.chain = KeyChain::new(&self.root, &self.namespace, self.page_tokens);
        self.chain.extend(&self.tokens);
        *self.sources = Sources::default();
    }

    /// How many more sequences of its request, samples or prompts, have yet to be submitted here.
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

    /// The tokens that it need not compute. It keeps a row at the least, as an export must for its last page's trailers.
    pub fn skippable_tokens(&self) -> &[TokenId] {
        let most = self.wanted().len().saturating_sub(1);
        &self.tokens[..self.scoring.map_or(most, |scoring| most.min(scoring.from as usize - 1))]
    }

    /// Those of `pages` that are full, to be sealed.
    pub fn pages(&self, pages: Range<usize>) -> SealedPages {
        let whole = self.wanted().len() / self.page_tokens;
        let (start, end, keys) = (pages.start.min(whole), pages.end.min(whole), self.chain.keys());
        SealedPages {
            root: self.root,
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
        // The token at this index is sampled from the first row that has no place.
        let beyond = (pages * self.page_tokens + 1).saturating_sub(self.prompt_len);
        self.answer().is_some_and(|answer| answer.allows(beyond))
    }

    /// The answer's first event, which describes the prompt, unless it has been sent.
    pub fn started(&mut self) -> Option<&mut Started> {
        match &mut self.goal {
            Goal::Generate(answer) => answer.started.as_deref_mut(),
            Goal::Export(_) => None,
        }
    }

    /// Notes that it has been in `phase` since `since`, for `baton explain`.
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

    /// Takes a sampled token, unless the answer has ended before it.
    #[inline]
    pub fn push_sampled(&mut self, token: Scored) {
        let Goal::Generate(answer) = &mut self.goal else { unreachable!("an export samples nothing") };
        if !answer.has_ended() {
            answer.drafts.judge(self.tokens.len(), token.id);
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
