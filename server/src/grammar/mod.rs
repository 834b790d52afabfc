//! Structured output, through llguidance. The frontend writes a [`Grammar`], and the worker that answers compiles it.

mod cache;
mod calls;
mod compiler;
mod forced;
mod gaps;
mod gemma;
mod guide;
mod keywords;
mod lark;
mod lookaround;
mod matcher;
mod members;
mod negation;
mod one_of;
mod process;
mod refusal;
mod rules;
mod schema;
mod sets;
mod strings;
mod tags;
#[cfg(test)]
mod tests;
mod tokens;
mod values;

use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_budget::{Lane, Share};
use baton_request::{Failure, Grammar, Guide, ModelCard, Request, TokenId};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use self::cache::{Compiled, GrammarCache};
#[cfg(test)]
pub(crate) use self::compiler::Compiler;
use self::guide::{GrammarLease, ProcessGuide};
pub(crate) use self::lark::{Constraints, OutputFormat};
#[cfg(test)]
pub(crate) use self::matcher::allows;
pub use self::process::serve_grammars_if_asked;
use self::process::{GrammarProcess, to_words};
use self::refusal::refusal;

/// llguidance's own counts refuse most costly grammars. These limits catch the work that it does not count.
const MAX_COMPILE_TIME: Duration = Duration::from_secs(5);
const MAX_MASK_TIME: Duration = Duration::from_secs(1);
/// For a compiled grammar, and again for each answer.
const MAX_MEMORY_BYTES: usize = 128 << 20;
/// A larger grammar is known to be long work.
const SHORT_GRAMMAR_BYTES: usize = 64 << 10;

/// A worker's grammars. A program that makes one must call [`serve_grammars_if_asked`] as it starts.
pub struct Grammars {
    card: Arc<ModelCard>,
    program: fn() -> Command,
    /// The root process, which is started for the first request that has a grammar.
    root: Arc<tokio::sync::Mutex<Root>>,
    cache: Arc<Mutex<GrammarCache>>,
}

/// The root process, or why the model can have no grammar.
type Root = Option<Result<Arc<GrammarProcess>, String>>;

impl Grammars {
    /// Starts no process yet. `program` runs this same program again.
    pub fn new(card: Arc<ModelCard>, program: fn() -> Command) -> Self {
        Self { card, program, root: Arc::default(), cache: Arc::default() }
    }

    /// A matcher for `grammar` that has already consumed the request's output so far. It abandons a mask once the
    /// receiver of `cancelled` is dropped.
    pub async fn guide(
        self: &Arc<Self>,
        grammar: &Grammar,
        request: &Request,
        share: Share,
        cancelled: oneshot::Sender<()>,
    ) -> Result<Box<dyn Guide>, Failure> {
        let key = cache::key(&request.namespace, grammar);
        let make = Arc::clone(self).make_guide(key, grammar.clone(), request.output().to_vec(), share, cancelled);
        // This runs in a task, which ends with this future. A stream is polled only as its client reads, so the future
        // itself must hold no turn.
        let made = JoinSet::from_iter([make]).join_next().await.expect("it has a task");
        made.unwrap_or_else(|error| Err(Failure::Unavailable(error.to_string())))
    }

    async fn make_guide(
        self: Arc<Self>,
        key: blake3::Hash,
        grammar: Grammar,
        output: Vec<TokenId>,
        share: Share,
        cancelled: oneshot::Sender<()>,
    ) -> Result<Box<dyn Guide>, Failure> {
        let slot = self.cache.lock().unwrap().slot(key);
        let compiled = slot.get_or_try_init(|| self.compile(&grammar, &share)).await?;
        self.cache.lock().unwrap().keep(&slot);
        compiled.as_ref().map_err(|why| refusal(&grammar.field, why))?;
        let lease = GrammarLease { cache: Arc::clone(&self.cache), key, slot, share, field: grammar.field };
        Ok(Box::new(ProcessGuide::new(lease, output, cancelled).await?))
    }

    async fn compile(&self, grammar: &Grammar, share: &Share) -> Result<Result<Compiled, String>, Failure> {
        let root = self.root(share).await?.map_err(|why| refusal(&grammar.field, &why))?;
        let lane = if grammar.lark.len() <= SHORT_GRAMMAR_BYTES { Lane::Short } else { Lane::Long };
        let mut process = root.fork(share.clone(), lane).await?;
        metrics::counter!("baton_grammar_compiles_total").increment(1);
        let mask = process.work(grammar.lark.as_bytes(), MAX_COMPILE_TIME).await?;
        Ok(mask.map(|mask| Compiled { process, first_mask: to_words(&mask) }))
    }

    async fn root(&self, share: &Share) -> Result<Result<Arc<GrammarProcess>, String>, Failure> {
        let mut root = Arc::clone(&self.root).lock_owned().await;
        if let Some(root) = root.as_ref().filter(|root| !root.as_ref().is_ok_and(|root| root.has_ended())) {
            return Ok(root.clone());
        }
        // The task holds the lock and fills the slot, so its work is kept even if this client leaves.
        let (program, card, share) = ((self.program)(), Arc::clone(&self.card), share.clone());
        let start =
            async move { Ok(root.insert(GrammarProcess::start(program, &card, share).await?.map(Arc::new)).clone()) };
        tokio::spawn(start).await.unwrap_or_else(|error| Err(Failure::Unavailable(error.to_string())))
    }
}
