//! Structured output, through llguidance. The edge writes a [`Grammar`], and the worker that answers compiles it.

mod lark;
mod schema;
mod tokens;

use std::sync::Arc;
use std::{fmt, thread};

use baton_request::{Failure, Grammar, Guide, TokenId};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};

pub(crate) use self::lark::{Format, Shape};
use self::tokens::Tokens;
use crate::fields::shorten;
use crate::model::Model;

/// llguidance recurses through a schema's references, so only a grammar's size bounds its depth. This is address space:
/// memory is taken as it is reached.
const STACK_BYTES: usize = 4096 * lark::MAX_GRAMMAR_BYTES;

/// They bound an answer's memory, and the text that a grammar may force, which is tokenized again at each step.
const MAX_LEXER_STATES: usize = 50_000;

/// What all of a model's grammars share.
pub(crate) struct Compiler {
    factory: ParserFactory,
    words: usize,
}

impl Compiler {
    pub fn new(model: &Model) -> Result<Self, String> {
        let tokens: TokEnv = Arc::new(Tokens::new(model)?);
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        let limits = factory.quiet().limits_mut();
        // A verbose error quotes the answer.
        (limits.verbose_errors, limits.max_lexer_states) = (false, MAX_LEXER_STATES);
        Ok(Self { factory, words: model.card.vocab_size.div_ceil(u32::BITS) as usize })
    }

    /// A guide that has passed `output`.
    pub fn guide(&self, grammar: &Grammar, output: &[TokenId]) -> Result<Box<dyn Guide>, Failure> {
        let compile = || Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(grammar.lark.to_string())));
        let thread = thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        let matcher = thread::scope(|scope| thread.spawn_scoped(scope, compile).ok()?.join().ok());
        let matcher = matcher.ok_or_else(|| Failure::Overloaded("no thread could compile the grammar".into()))?;
        let mut guide = Follower { matcher, field: grammar.field.clone(), allowed: vec![0; self.words].into() };
        guide.pass(output)?;
        Ok(Box::new(guide))
    }
}

struct Follower {
    matcher: Matcher,
    field: String,
    allowed: Arc<[u32]>,
}

impl Follower {
    fn pass(&mut self, tokens: &[TokenId]) -> Result<(), Failure> {
        let Self { matcher, field, allowed } = self;
        let mask = tokens.iter().try_for_each(|&token| matcher.consume_token(token));
        let mask = mask.and_then(|()| matcher.compute_mask_or_eos()).map_err(|error| {
            Failure::invalid(field, format!("{field} cannot be used: {}", cause(&error.to_string())))
        })?;
        *allowed = mask.as_slice()[..allowed.len()].into();
        Ok(())
    }
}

/// Without the lines of our own Lark text that llguidance points at, which the client never saw.
fn cause(error: &str) -> String {
    // Its advice here is about settings that a client does not have.
    if ["fuel", "too many", "too large", "row has"].iter().any(|sign| error.contains(sign)) {
        return "it is too complex".to_owned();
    }
    let placed = error.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    let lines = placed.map_or(error, |(_, rest)| rest).lines().map(str::trim);
    let is_excerpt = |line: &&str| line.trim_start_matches(|c: char| c.is_ascii_digit() || c == ' ').starts_with('|');
    let told: Vec<&str> = lines.take_while(|line| !line.starts_with('<') && !is_excerpt(line)).map(shorten).collect();
    told[..told.len().min(4)].join(" ")
}

impl Guide for Follower {
    fn allowed(&self) -> &Arc<[u32]> {
        &self.allowed
    }

    fn accept(&mut self, token: TokenId) -> Result<(), Failure> {
        self.pass(&[token])
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a guide for {}", self.field)
    }
}
