//! Drives llguidance. All of this runs in a grammar's process.

use std::sync::Arc;

use baton_request::{ModelCard, TokenId};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};

use super::tokens::GrammarTokenizer;
use super::{gaps, lark, one_of};
use crate::fields::shorten;
use crate::model::Model;

/// This limit bounds an answer's memory long before its process would be killed for it.
const MAX_LEXER_STATES: usize = 50_000;

/// What all of a model's grammars share.
pub(crate) struct Compiler {
    factory: ParserFactory,
    words: usize,
}

impl Compiler {
    pub fn new(card: ModelCard) -> Result<Self, String> {
        let words = card.vocab_size.div_ceil(u32::BITS) as usize;
        let tokens: TokEnv = Arc::new(GrammarTokenizer::new(&Model::new(card.into())?)?);
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        let limits = factory.quiet().limits_mut();
        // A verbose error quotes the answer.
        (limits.verbose_errors, limits.max_lexer_states) = (false, MAX_LEXER_STATES);
        Ok(Self { factory, words })
    }

    pub fn compile(&self, lark: &str) -> Result<Matcher, String> {
        let (mut overlap, mut counts_free_names) = (None, false);
        let lark = lark::map_schemas(lark, |schema| {
            overlap = one_of::narrow(schema).or(overlap.take());
            counts_free_names |= schema.as_object_mut().is_some_and(gaps::counts_free_names);
            gaps::close(schema);
        });
        if counts_free_names {
            return Err("minProperties can be enforced only up to one more than the names in required".into());
        }
        let matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(lark)));
        match (matcher.get_error(), overlap) {
            (None, _) => Ok(matcher),
            (Some(error), Some(place)) if error.contains("Unsatisfiable") => Err(format!(
                "the branches of the oneOf at {:?} overlap, so an answer could match two; make them differ, or use anyOf",
                shorten(&place)
            )),
            (Some(error), _) => Err(cause(&error)),
        }
    }

    /// Consumes `tokens`, and returns the bitmask of the tokens that may follow.
    pub fn advance(&self, matcher: &mut Matcher, tokens: &[TokenId]) -> Result<Vec<u32>, String> {
        let passed = tokens.iter().try_for_each(|&token| matcher.consume_token(token));
        let mask = passed.and_then(|()| matcher.compute_mask_or_eos()).map_err(|error| cause(&error.to_string()))?;
        Ok(mask.as_slice()[..self.words].to_vec())
    }
}

/// An llguidance error for the client, without the excerpts of our own Lark text, which the client never saw.
fn cause(error: &str) -> String {
    // Its advice here is about settings that a client does not have.
    if ["fuel", "too many", "Too many", "too large", "row has", "Unable to determine"]
        .iter()
        .any(|sign| error.contains(sign))
    {
        return "it is too complex".to_owned();
    }
    let placed = error.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    let lines = placed.map_or(error, |(_, rest)| rest).lines().map(str::trim);
    let is_excerpt = |line: &&str| line.trim_start_matches(|c: char| c.is_ascii_digit() || c == ' ').starts_with('|');
    let told: Vec<&str> = lines.take_while(|line| !line.starts_with('<') && !is_excerpt(line)).map(shorten).collect();
    told[..told.len().min(4)].join(" ")
}
