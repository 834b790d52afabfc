//! Compiles grammars with llguidance. All of this runs in a grammar's process.

use std::collections::BTreeSet;
use std::sync::Arc;

use baton_request::ModelCard;
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokEnv;

use super::matcher::Matcher;
use super::refusal::cause;
use super::sets::SetKeys;
use super::tokens::GrammarTokenizer;
use super::{gaps, keywords, lark, one_of};
use crate::fields::shorten;
use crate::model::Model;

/// This limit bounds an answer's memory long before its process would be killed for it.
const MAX_LEXER_STATES: usize = 50_000;
/// The lexer's work for one mask, which is about 0.1 s. Half of it covers all the masks of many ordinary answers.
const MAX_MASK_FUEL: u64 = 1_000_000;

/// What all of a model's grammars share.
pub(crate) struct Compiler {
    factory: ParserFactory,
}

impl Compiler {
    pub fn new(card: ModelCard) -> Result<Self, String> {
        let tokens: TokEnv = Arc::new(GrammarTokenizer::new(&Model::new(card.into())?)?);
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        let limits = factory.quiet().limits_mut();
        // A verbose error quotes the answer.
        (limits.verbose_errors, limits.max_lexer_states) = (false, MAX_LEXER_STATES);
        limits.step_lexer_fuel = MAX_MASK_FUEL;
        Ok(Self { factory })
    }

    pub fn compile(&self, lark: &str) -> Result<Matcher, String> {
        let (mut overlap, mut counts_free_names, mut set_names, mut has_schema) = (None, false, BTreeSet::new(), false);
        let lark = lark::map_schemas(lark, |schema| {
            overlap = one_of::narrow(schema).or(overlap.take());
            // After the narrowing, which must keep a branch from all that the others allow as they were written.
            keywords::rewrite(schema, &mut set_names);
            has_schema = true;
            counts_free_names |= schema.as_object_mut().is_some_and(gaps::counts_free_names);
            gaps::close(schema);
        });
        if counts_free_names {
            return Err("minProperties can be enforced only up to one more than the names in required".into());
        }
        match (self.factory.create_parser(TopLevelGrammar::from_lark(lark)), overlap) {
            (Ok(parser), _) => Matcher::new(parser, SetKeys::new(set_names)),
            (Err(error), Some(place)) if error.to_string().contains("Unsatisfiable") => Err(format!(
                "the branches of the oneOf at {:?} overlap, so an answer could match two; make them differ, or use anyOf",
                shorten(&place)
            )),
            (Err(error), _)
                if has_schema
                    && ["regex parse error", "lookarounds"].iter().any(|it| error.to_string().contains(it)) =>
            {
                Err(format!("a pattern cannot be enforced: {}", cause(error)))
            }
            (Err(error), _) => Err(cause(error)),
        }
    }
}
