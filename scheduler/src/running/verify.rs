//! What a running sequence takes of the tokens that a step has sampled for it.

use baton_request::{Scored, TokenId};

use super::RunningSequence;
use crate::outbox::Outbox;
use crate::sequence::Goal;

impl RunningSequence {
    /// Takes the first of `sampled`, and each further one for as long as `draft` has foretold those before it. Says how
    /// many it took.
    #[inline]
    pub fn verify(
        &mut self,
        draft: &[TokenId],
        sampled: impl Iterator<Item = Scored>,
        is_recurrent: bool,
        out: &mut Outbox,
    ) -> usize {
        let before = self.sequence.tokens.len();
        for (at, token) in sampled.enumerate() {
            let is_foretold = draft.get(at) == Some(&token.id);
            if at > 0 && self.would_lose_a_page(token.id) {
                break;
            }
            self.sequence.push_sampled(token);
            if !is_foretold || self.sequence.has_ended() {
                break;
            }
        }
        let taken = self.sequence.tokens.len() - before;
        let accepted = taken.saturating_sub(1);
        if is_recurrent {
            // The state has yet to take the accepted tokens, so the next step computes them again.
            self.computed.lag = accepted;
        } else {
            self.planned.tokens += accepted;
            out.counters.computed_tokens += accepted as u64;
        }
        out.counters.accepted_draft_tokens += accepted as u64;
        if let Goal::Generate(answer) = &mut self.sequence.goal {
            answer.speculated += accepted;
        }
        taken
    }

    /// Whether `token` would end the answer while a page that its draft has filled has no trailer. The next step writes
    /// that trailer and samples the token again, so the page stays cached for the conversation's next turn.
    fn would_lose_a_page(&self, token: TokenId) -> bool {
        self.sequence.tokens.len() / self.sequence.page_tokens > self.planned.pages
            && self.sequence.answer().is_some_and(|answer| answer.would_end_at(token))
    }
}
