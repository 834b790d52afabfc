//! An answer's place in a compiled grammar, and the draft beyond it. All of this runs in a grammar's process.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use baton_request::{GuidedToken, TokenId};
use llguidance::TokenParser;

use super::forced;
use super::refusal::cause;
use super::sets::SetKeys;

/// Clones share a lexer, which builds its states as masks need them and keeps them.
#[derive(Clone)]
pub(crate) struct Matcher {
    /// It stands after the draft.
    parser: TokenParser,
    set_keys: Arc<SetKeys>,
    /// The mask before the draft.
    allowed: Arc<[u32]>,
    draft: Vec<GuidedToken>,
    /// The lexer's work before the first mask, in llguidance's units.
    compile_fuel: u64,
}

impl Matcher {
    /// Works out the first mask.
    pub(super) fn new(mut parser: TokenParser, set_keys: SetKeys) -> Result<Self, String> {
        parser.start_without_prompt();
        let compile_fuel = parser.parser.lexer_stats().total_fuel_spent as u64;
        let mut matcher =
            Self { parser, set_keys: set_keys.into(), allowed: [].into(), draft: Vec::new(), compile_fuel };
        matcher.allowed = guarded(|| matcher.consume(&[]))?;
        Ok(matcher)
    }

    pub fn allowed(&self) -> &Arc<[u32]> {
        &self.allowed
    }

    pub(super) fn draft(&self) -> &[GuidedToken] {
        &self.draft
    }

    /// How many tokens it has moved past.
    pub(super) fn position(&self) -> usize {
        self.parser.num_tokens() - self.draft.len()
    }

    /// Moves past `tokens`, and drops the rest of the draft. Drop the matcher after an error.
    pub fn advance(&mut self, tokens: &[TokenId]) -> Result<(), String> {
        guarded(|| {
            let drafted = self.draft.iter().zip(tokens).take_while(|(token, id)| token.id == **id).count();
            if drafted < self.draft.len() {
                self.parser.rollback(self.draft.len() - drafted).map_err(cause)?;
                // llguidance remembers its last mask by the number of its row, which other text may now take.
                self.parser.invalidate_bias_cache();
            }
            if let Some(last) = self.draft.drain(..).take(drafted).next_back() {
                self.allowed = last.allowed;
            }
            if drafted < tokens.len() {
                self.allowed = self.consume(&tokens[drafted..])?;
            }
            Ok(())
        })
    }

    /// Makes a draft of at most `draft_len` tokens: those of `proposed` that are allowed, and then forced ones. It asks
    /// `has_time` before each. Drop the matcher after an error.
    pub(super) fn look_ahead(
        &mut self,
        proposed: &[TokenId],
        draft_len: usize,
        mut has_time: impl FnMut() -> bool,
    ) -> Result<(), String> {
        if !self.parser.parser.grammar().lexer_spec().can_rollback() {
            return Ok(());
        }
        let tokenizer = Arc::clone(&self.parser.token_env);
        let (mut proposed, mut guessed) = (proposed.iter().copied(), Vec::new().into_iter());
        guarded(|| {
            while self.draft.len() < draft_len && has_time() {
                let allowed = self.draft.last().map_or(&self.allowed, |last| &last.allowed);
                let fits = |id: &TokenId| allows(allowed, *id) && !tokenizer.tok_trie().eos_tokens().contains(id);
                let followed = proposed.next().filter(fits);
                if followed.is_none() {
                    proposed = [].iter().copied();
                }
                let next = followed.or_else(|| guessed.next().filter(fits)).or_else(|| {
                    guessed = match only_token(allowed) {
                        Some(only) => vec![only].into_iter(),
                        None => forced::likely_tokens(&mut self.parser).into_iter(),
                    };
                    guessed.next().filter(fits)
                });
                let Some(id) = next else { break };
                let allowed = self.consume(&[id])?;
                self.draft.push(GuidedToken { id, is_forced: followed.is_none(), allowed });
            }
            Ok(())
        })
    }

    /// Consumes `tokens`, and returns the mask after the last.
    fn consume(&mut self, tokens: &[TokenId]) -> Result<Arc<[u32]>, String> {
        let parser = &mut self.parser;
        for &token in tokens {
            parser.consume_token(token).and_then(|_| parser.check_stop()).map_err(cause)?;
        }
        let mut mask = match parser.stopped() {
            true => parser.token_env.tok_trie().eos_token_set(),
            false => parser.compute_mask().map_err(cause)?,
        };
        self.set_keys.bar_repeats(parser, &mut mask);
        if mask.is_zero() {
            return Err("an array with uniqueItems needs more items than can differ".into());
        }
        // llguidance's masks have a spare bit.
        Ok(mask.as_slice()[..parser.token_env.tok_trie().vocab_size().div_ceil(u32::BITS as usize)].into())
    }

    /// Whether all that the lexer has ever done is well within llguidance's limits for one mask.
    ///
    /// A lexer that has seen other text has more states than the answer's own would have, and needs less work for the
    /// next. So it can meet a limit sooner, or later. While it is light, the answer's own lexer would have met none.
    pub(super) fn is_light(&self) -> bool {
        let (limits, lexer) = (&self.parser.limits, self.parser.parser.lexer_stats());
        2 * self.compile_fuel < limits.initial_lexer_fuel
            && 2 * (lexer.total_fuel_spent as u64 - self.compile_fuel) < limits.step_lexer_fuel
            && 2 * lexer.num_states < limits.max_lexer_states
            && 2 * self.parser.max_step_stats().all_items < limits.step_max_items
    }
}

pub(crate) fn allows(mask: &[u32], id: TokenId) -> bool {
    mask.get((id / u32::BITS) as usize).is_some_and(|word| word >> (id % u32::BITS) & 1 == 1)
}

fn only_token(mask: &[u32]) -> Option<TokenId> {
    let mut words = (0..).zip(mask).filter(|(_, word)| **word != 0);
    let (at, word) = words.next()?;
    (word.is_power_of_two() && words.next().is_none()).then(|| at * u32::BITS + word.trailing_zeros())
}

/// llguidance panics on some grammars that it cannot follow.
fn guarded<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(cause(llguidance::panic_utils::mk_panic_error(&panic))))
}
