//! A scheduler's settings, and the limits that they put on a request.

use std::time::Duration;

use baton_hicache::{CacheGroups, TREE_GROUP};
use baton_request::{Failure, Request};
use baton_transfer::protocol::Holder;

use crate::{Epoch, Policies};

/// A worker's limits and identity.
#[derive(Clone, Debug)]
pub struct Config {
    /// The weights that the ranks start with, until an [`Event::Serve`](crate::Event::Serve).
    pub epoch: Epoch,
    /// The model's vocabulary size.
    pub vocab_size: u32,
    /// The most tokens in a sequence.
    pub context_length: u32,
    /// The model's number of layers.
    pub layers: u32,
    /// The model's cache groups, and the tokens in a page.
    pub groups: CacheGroups,
    /// Set if a group holds the experts that each token was routed to.
    pub routes: Option<RoutesConfig>,
    /// Each group's pages in L1, without the scratch page. A group needs at least its [`CacheGroups::peak_pages`].
    pub pages: Vec<usize>,
    /// Each group's pages in L2, which may be none.
    pub host_pages: Vec<usize>,
    /// Whether the ranks have an L3.
    pub has_storage: bool,
    /// Whether L3 gives a page in less time than a few tokens take to compute.
    pub has_near_storage: bool,
    /// How it orders requests and keeps pages.
    pub policies: Policies,
    /// How it checks cached pages.
    pub canary: CanaryConfig,
    /// How it drafts tokens.
    pub speculation: SpeculationConfig,
    /// How many tokens a sequence computes between two checks of the pages that it reads. Each costs what a step pays to
    /// read them, and the new pages are shared only after it.
    pub check_tokens: usize,
    /// The most sequences that hold pages at once.
    pub max_running: usize,
    /// How many more sequences are accepted, to wait for their turn.
    pub max_queued: usize,
    /// The most tokens of prompts and drafts in a step. Decode tokens come on top.
    pub chunk_tokens: usize,
    /// How many steps may be issued before the first has finished.
    pub steps_in_flight: usize,
    /// Whether a step may wait briefly for L2 or L3 while others queue. It needs one step in flight, and suits tiers that
    /// keep the step's own cores busy.
    pub pauses_for_tiers: bool,
    /// The ranks' pipeline stages. With more than one, the answers are dealt out among the steps in flight.
    pub stages: usize,
    /// Each rank's addresses and part of a page.
    pub ranks: Vec<Holder>,
    /// A random number for this run of the worker; see [`ExportId`](baton_transfer::protocol::ExportId).
    pub boot: u64,
    /// What peers may ask of it, until an [`Event::Intake`](crate::Event::Intake).
    pub intake: Intake,
    /// A prompt that lacks fewer tokens than this is computed here, even if a prefill worker is named.
    pub min_handoff_tokens: usize,
    /// How long a hand-off may wait for bytes, for a release or for a verdict.
    pub handoff_timeout: Duration,
}

/// Where routed experts are cached.
#[derive(Clone, Copy, Debug)]
pub struct RoutesConfig {
    /// Their cache group, which keeps every page.
    pub group: usize,
    /// How many experts a token has in a layer.
    pub top_k: usize,
}

/// What peers may ask of a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intake {
    /// Prompts to compute, and cached pages: it is a prefill worker.
    Claims,
    /// Cached pages alone.
    Fetches,
    /// Nothing new. Open rooms go on.
    Draining,
    /// Nothing, and open rooms are revoked, because its ranks make no progress.
    Stalled,
}

/// What is done about a cached page that has gone bad.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CanaryMode {
    /// There is no sweep. A page that another check finds bad is treated as under `Log`.
    #[default]
    None,
    /// It and its descendants are dropped, and whatever was using them is computed again.
    Log,
    /// The worker stops.
    Raise,
}

/// The canary's settings.
#[derive(Clone, Copy, Debug, Default)]
pub struct CanaryConfig {
    /// What it does about a bad page.
    pub mode: CanaryMode,
    /// Forward passes between two sweeps; 0 is never. So an idle worker does nothing.
    pub interval_steps: u64,
    /// The most pages in one sweep.
    pub pages: usize,
}

/// The settings of speculative decoding. The default is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpeculationConfig {
    /// The most tokens in a draft.
    pub max_draft: usize,
    /// About how many rows take as long as a step's reading of the weights. It stands in until steps have been timed.
    pub free_rows: usize,
    /// Whether every draft is checked, even if that cannot pay. Tests set it.
    pub ignores_costs: bool,
    /// Set if the first rank has a draft model.
    pub model: Option<DraftModelConfig>,
}

/// What a draft model can hold.
#[derive(Clone, Copy, Debug)]
pub struct DraftModelConfig {
    /// Whether it is a layer for multi-token prediction, which is given hidden states. That needs a single stage.
    pub is_mtp: bool,
    /// How many sequences it has contexts for.
    pub slots: usize,
    /// The most tokens in a context and its draft.
    pub context_tokens: usize,
    /// The most tokens in all the jobs of one command.
    pub max_rows: usize,
}

impl Config {
    /// Tokens in a page.
    #[inline]
    pub fn page_tokens(&self) -> usize {
        self.groups.page_tokens()
    }

    /// Pages that hold `tokens` tokens.
    pub(crate) fn pages_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.page_tokens())
    }

    /// The longest sequence that the pool can hold.
    pub(crate) fn pool_tokens(&self) -> usize {
        self.pages[TREE_GROUP] * self.page_tokens()
    }
}

/// Checks `request` against the model and the pool, and gives the most tokens that its answer may have.
pub(crate) fn token_limit(config: &Config, request: &Request) -> Result<usize, Failure> {
    request.validate(config.vocab_size, config.context_length)?;
    if request.wants_experts && config.routes.is_none() {
        let message = "return_routed_experts needs workers that were started with --enable-return-routed-experts";
        return Err(Failure::invalid("return_routed_experts", message));
    }
    let (prompt, pool) = (request.prompt.len(), config.pool_tokens());
    // The last token of an answer needs no KV.
    let most = (pool + 1).saturating_sub(prompt);
    let promised = request.resume.as_ref().map_or(usize::MAX, |resume| resume.token_limit as usize);
    let unasked = most.min(config.context_length as usize - prompt);
    let limit = request.stop.max_tokens.map_or(unasked, |asked| asked as usize).min(promised);
    let needed = limit.max(request.output().len() + 1);
    if needed > most || (needed > limit && !request.output().is_empty()) {
        let rest = format_args!(
            " on this worker, whose KV pool holds {pool} tokens, but the prompt has {prompt} and the answer may \
             have {needed}; shorten the prompt, lower max_tokens or raise --max-total-tokens"
        );
        return Err(Failure::too_long(if most == 0 { "prompt" } else { "max_tokens" }, pool, rest));
    }
    Ok(limit)
}
