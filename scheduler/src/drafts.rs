//! One answer's drafts: guesses at its next tokens, which one step then checks together.
//!
//! A step samples every position exactly as plain decoding would, and a draft token counts only if it is equal. So nothing
//! here can change an answer. Nothing here sees another request either, because the time that an answer takes would
//! tell on that request's text.

mod acceptance;
mod ngram;

use baton_request::{GuidedToken, Scored, TokenId};

use self::acceptance::Acceptance;
use self::ngram::NgramDrafter;
use crate::draft_job::{CONFIDENCE_CLASSES, confidence_class};

/// The acceptance that is expected of a draft model's tokens, in each class of confidence and in all.
const CONFIDENCE_PRIORS: [f32; CONFIDENCE_CLASSES] = [0.25, 0.4, 0.55, 0.7, 0.9];
const MODEL_PRIOR: f32 = 0.6;
/// The same for the tokens that a grammar forces.
const FORCED_PRIOR: f32 = 0.85;
/// What such a token must be expected to gain, for the wait and for its mask.
const MIN_FORCED_GAIN: f32 = 0.2;
/// A grammar that has forced nothing for this many tokens is not waited for.
const MAX_UNFORCED: usize = 12;

#[derive(Clone, Copy)]
enum Source {
    Ngram,
    Grammar,
    Model { confidence: usize },
}

#[derive(Clone, Copy)]
struct DraftToken {
    id: TokenId,
    source: Source,
    /// The chance that it is right if the tokens before it are.
    rate: f32,
}

/// What a draft waits for. It passes through these in order, and may skip any but the last.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// It has the n-gram drafter's guess.
    Guessed,
    WithModel,
    /// It has yet to be offered to the answer's grammar, if there is one.
    Unguided,
    WithGuide,
    Ready,
}

pub(crate) struct Drafts {
    /// The length of the sequence that the draft follows.
    after: usize,
    tokens: Vec<DraftToken>,
    pub stage: Stage,
    ngram: NgramDrafter,
    forced: Acceptance,
    /// The guide's advances since it last forced a token.
    unforced: usize,
    model: Acceptance,
    by_confidence: [Acceptance; CONFIDENCE_CLASSES],
    /// The sequence's length when the draft model last drafted.
    pub last_model_draft: usize,
}

/// For each token, the chance that it and all before it are right.
fn chances(tokens: &[DraftToken]) -> impl Iterator<Item = f32> {
    tokens.iter().scan(1.0, |chance, token| {
        *chance *= token.rate;
        Some(*chance)
    })
}

fn gain(tokens: &[DraftToken], least_chance: f32) -> f32 {
    chances(tokens).map(|chance| (chance - least_chance).max(0.0)).sum()
}

impl Drafts {
    pub fn new(prediction: &[TokenId]) -> Self {
        Self {
            after: 0,
            tokens: Vec::new(),
            stage: Stage::Ready,
            ngram: NgramDrafter::new(prediction),
            forced: Acceptance::expecting(FORCED_PRIOR),
            unforced: 0,
            model: Acceptance::expecting(MODEL_PRIOR),
            by_confidence: CONFIDENCE_PRIORS.map(Acceptance::expecting),
            last_model_draft: 0,
        }
    }

    /// Begins a draft of up to `most` tokens to follow a sequence, unless it has one.
    pub fn guess(&mut self, sequence: &[TokenId], prompt_len: usize, most: usize) {
        if std::mem::replace(&mut self.after, sequence.len()) != sequence.len() {
            self.ngram.follow(sequence, prompt_len);
            self.tokens.clear();
            let guesses = self.ngram.guesses().take(most);
            self.tokens.extend(guesses.map(|(id, rate)| DraftToken { id, source: Source::Ngram, rate }));
            self.stage = Stage::Guessed;
        }
    }

    /// Whether the draft follows a sequence of `len` tokens, and is at `stage`.
    pub fn is_at(&self, len: usize, stage: Stage) -> bool {
        self.after == len && self.stage == stage
    }

    /// The draft's tokens, for as long as each has `least_chance` to be accepted.
    pub fn likely(&self, least_chance: f32) -> impl Iterator<Item = TokenId> {
        let tokens = self.tokens.iter().zip(chances(&self.tokens));
        tokens.take_while(move |&(_, chance)| chance >= least_chance).map(|(token, _)| token.id)
    }

    /// The tokens that those are expected to give, less `least_chance` for each.
    pub fn gain(&self, least_chance: f32) -> f32 {
        gain(&self.tokens, least_chance)
    }

    /// The acceptance rate of the draft model's tokens: of all, and in each class of confidence.
    pub fn model_acceptance(&self) -> (f32, [f32; CONFIDENCE_CLASSES]) {
        (self.model.rate(), self.by_confidence.map(Acceptance::rate))
    }

    /// Takes the draft model's tokens, if they promise more than the guess that it has.
    pub fn offer(&mut self, drafted: &[Scored], least_chance: f32) {
        let token = |token: &Scored| {
            let confidence = confidence_class(token);
            DraftToken {
                id: token.id,
                source: Source::Model { confidence },
                rate: self.by_confidence[confidence].rate(),
            }
        };
        let drafted: Vec<_> = drafted.iter().map(token).collect();
        if gain(&drafted, least_chance) >= self.gain(least_chance) {
            self.tokens = drafted;
        }
        self.stage = Stage::Unguided;
    }

    /// Whether the tokens that the answer's grammar forces are accepted often enough to wait for them.
    pub fn forced_tokens_pay(&self, least_chance: f32) -> bool {
        self.forced.rate() >= least_chance + MIN_FORCED_GAIN
    }

    /// Whether they do, and the grammar has forced one lately.
    pub fn expects_forced(&self, least_chance: f32) -> bool {
        self.unforced < MAX_UNFORCED && self.forced_tokens_pay(least_chance)
    }

    /// The guide has come back with `guided`. If it was waited for, that becomes the draft.
    pub fn take_guided(&mut self, guided: &[GuidedToken], len: usize) {
        self.unforced = if guided.iter().any(|token| token.is_forced) { 0 } else { self.unforced + 1 };
        if self.is_at(len, Stage::WithGuide) {
            let token = |(at, guided): (usize, &GuidedToken)| {
                let proposed = self.tokens.get(at).filter(|token| token.id == guided.id && !guided.is_forced);
                proposed.copied().unwrap_or(DraftToken {
                    id: guided.id,
                    source: Source::Grammar,
                    rate: self.forced.rate(),
                })
            };
            (self.tokens, self.stage) = (guided.iter().enumerate().map(token).collect(), Stage::Ready);
        }
    }

    /// Goes on with no draft.
    pub fn give_up(&mut self) {
        self.tokens.clear();
        self.stage = Stage::Ready;
    }

    /// Learns from the token that was sampled at `position`. Any draft tokens before it were right.
    #[inline]
    pub fn judge(&mut self, position: usize, sampled: TokenId) {
        let Some(&DraftToken { id, source, .. }) = self.tokens.get(position.wrapping_sub(self.after)) else { return };
        match source {
            Source::Ngram => {}
            Source::Grammar => self.forced.record(id == sampled),
            Source::Model { confidence } => {
                self.model.record(id == sampled);
                self.by_confidence[confidence].record(id == sampled);
            }
        }
        if id != sampled {
            self.tokens.clear();
        }
    }
}
