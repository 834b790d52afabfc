//! Lends an answer's guide out to follow the answer's tokens and to look ahead, and takes it back.

use std::sync::Arc;

use baton_request::{Advance, Guide, TokenId};

use super::Answer;
use crate::Action;
use crate::drafts::Stage;
use crate::outbox::Outbox;

impl Answer {
    /// Has the guide pass the tokens that have been sent, if it has yet to. No step waits for a draft. But if forced tokens
    /// would pay, at the `least_chance` of a load that allows drafts, the guide also says whether it has come to any.
    pub fn catch_up_guide(&mut self, least_chance: Option<f32>, out: &mut Outbox) {
        if !self.unguided.is_empty() {
            let looks_ahead = least_chance.is_some_and(|chance| self.drafts.forced_tokens_pay(chance));
            self.lend_guide(Vec::new(), looks_ahead.into(), out);
        }
    }

    /// Finishes its draft of at most `most` tokens. Under a grammar, only the guide has a draft's masks, so that takes time.
    pub fn guide_draft(&mut self, least_chance: f32, most: usize, out: &mut Outbox) {
        if !self.is_guided {
            self.drafts.stage = Stage::Ready;
            return;
        }
        let (proposed, most) = (self.likely_draft(least_chance), most.min(self.draft_room()));
        let is_quick = self.guide.is_some() && self.len >= self.undrafted_until.max(self.unoverlapped_until);
        let draft_len = if self.drafts.expects_forced(least_chance) { most } else { proposed.len() };
        if is_quick && draft_len > 0 {
            self.drafts.stage = Stage::WithGuide;
            self.lend_guide(proposed, draft_len, out);
        } else {
            self.drafts.give_up();
        }
    }

    /// Stops waiting for its grammar's draft, and asks for none for its next `tokens`.
    pub fn go_without_drafts(&mut self, tokens: usize) {
        self.drafts.give_up();
        self.undrafted_until = self.len + tokens;
    }

    fn lend_guide(&mut self, proposed: Vec<TokenId>, draft_len: usize, out: &mut Outbox) {
        let guide = self.guide.take().expect("no token is sampled while the guide is away");
        let advance = Advance { tokens: std::mem::take(&mut self.unguided), proposed, draft_len };
        out.push(Action::Advance(self.id, guide, Box::new(advance)));
    }

    /// Takes the guide back. The answer's sequence has `len` tokens.
    pub fn return_guide(&mut self, guide: Box<dyn Guide>, len: usize) {
        self.drafts.take_guided(guide.draft(), len);
        self.guide = Some(guide);
    }

    /// The mask after `token`, which is number `at` of its draft.
    pub(super) fn mask_after(&self, at: usize, token: TokenId) -> Option<Arc<[u32]>> {
        self.is_guided.then(|| {
            let guided = self.guide.as_ref().and_then(|guide| guide.draft().get(at)).filter(|it| it.id == token);
            Arc::clone(&guided.expect("a draft under a grammar is its guide's").allowed)
        })
    }
}
