//! What goes into a scheduler and what comes out.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use baton_hicache::{CacheGroups, Change, GroupCounts, KeyRoot, PageCounts, TREE_GROUP};
use baton_request::{Failure, Guide, Request, TokenId};
use baton_transfer::protocol::{Holder, RoomId, ToDecode, ToPrefill};

use crate::{CanaryConfig, Order, Policies, Report, VerifyReport};

/// Time since any fixed moment. Only deadlines use it; recency is a logical counter.
pub type Tick = Duration;

/// Chosen by whoever submits a request, and never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// A worker's limits and identity.
#[derive(Clone, Debug)]
pub struct Config {
    /// Roots every page key.
    pub key_root: KeyRoot,
    /// The model's.
    pub vocab_size: u32,
    /// The model's.
    pub context_length: u32,
    /// The model's.
    pub layers: u32,
    /// The model's cache groups, and the tokens in a page.
    pub groups: CacheGroups,
    /// Each group's pages in L1, without the scratch page. A group needs at least its [`CacheGroups::peak_pages`].
    pub pages: Vec<usize>,
    /// Each group's pages in L2, which may be none.
    pub host_pages: Vec<usize>,
    /// Whether the ranks have an L3.
    pub has_storage: bool,
    /// Whether that gives a page in less time than a few tokens take to compute.
    pub has_near_storage: bool,
    /// How it orders requests and keeps pages.
    pub policies: Policies,
    /// How it checks cached pages.
    pub canary: CanaryConfig,
    /// How many tokens a sequence computes between two checks of the pages that it reads. Each costs what a step pays to
    /// read them, and the new pages are shared only after it.
    pub check_tokens: usize,
    /// The most sequences that hold pages at once.
    pub max_running: usize,
    /// How many more are accepted, to wait for their turn.
    pub max_queued: usize,
    /// The most prompt tokens in a step. Decode tokens come on top.
    pub chunk_tokens: usize,
    /// How many steps may be issued before the first has finished.
    pub steps_in_flight: usize,
    /// Whether a step may wait briefly for L2 or L3 while others queue. It needs one step in flight, and suits tiers that
    /// keep the step's own cores busy.
    pub pauses_for_tiers: bool,
    /// The ranks' pipeline stages. With more than one, the answers are dealt out among the steps in flight.
    pub stages: usize,
    /// One for each rank.
    pub ranks: Vec<Holder>,
    /// Drawn at start; see [`ExportId`](baton_transfer::protocol::ExportId).
    pub boot: u64,
    /// Until an [`Event::Intake`].
    pub intake: Intake,
    /// A prompt that lacks fewer tokens than this is computed here, even if a prefill worker is named.
    pub min_handoff_tokens: usize,
    /// How long a hand-off may wait for bytes, for a release or for a verdict.
    pub handoff_timeout: Duration,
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

impl Config {
    /// Tokens in a page.
    #[inline]
    pub fn page_tokens(&self) -> usize {
        self.groups.page_tokens()
    }

    /// How many new pages make a check due.
    pub(crate) fn check_pages(&self) -> usize {
        (self.check_tokens / self.page_tokens()).min(self.groups.max_unchecked_pages()).max(1)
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

/// Something that happened.
#[derive(Debug)]
pub enum Event {
    /// A request that [`Scheduler::check`](crate::Scheduler::check) has just accepted.
    Submit {
        /// Its name from now on.
        id: RequestId,
        /// What it asks.
        request: Box<Request>,
        /// The worker that computes what the cache lacks of its prompt.
        prefill: Option<SocketAddr>,
        /// Its grammar, if it has one, past the output that it has.
        guide: Option<Box<dyn Guide>>,
    },
    /// Its client has left. Unknown and finished requests are ignored.
    Abort(RequestId),
    /// Answers an [`Action::Advance`]. Unknown and finished requests are ignored.
    Advanced(RequestId, Result<Box<dyn Guide>, Failure>),
    /// From the rank with this index.
    Rank(usize, Report),
    /// In a room that this worker opened.
    FromPrefill(RoomId, ToDecode),
    /// In a room that a peer opened.
    FromDecode(RoomId, ToPrefill),
    /// The worker has changed its role or its state.
    Intake(Intake),
    /// Check every cached page, and audit the books. One [`Action::Verified`] answers all who have asked by then.
    Verify,
    /// [`Scheduler::deadline`](crate::Scheduler::deadline) may have passed.
    Timeout,
}

/// Something to do. There is one for every token, so what is large and rare is boxed.
#[derive(Debug)]
pub enum Action {
    /// Send this to every rank, in order.
    ToRanks(Arc<Order>),
    /// Open a room with the worker at this address.
    Open(RoomId, SocketAddr),
    /// Send this in a room that this worker opened.
    ToPrefill(RoomId, Box<ToPrefill>),
    /// Send this in a room that a peer opened.
    ToDecode(RoomId, ToDecode),
    /// The next item of an answer.
    Output(RequestId, baton_request::Event),
    /// Have a request's guide accept this token, on another thread, and give it back in an [`Event::Advanced`].
    Advance(RequestId, Box<dyn Guide>, TokenId),
    /// The cache has changed.
    Changed(Change),
    /// Log this: a cached page was bad, and has been dropped.
    Damaged(String),
    /// A verification has ended.
    Verified(VerifyReport),
    /// End the worker, for this reason. Nothing follows it.
    Halt(String),
}

/// A snapshot. The worker is clean when it has no request, room or held page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Answers that have not ended.
    pub requests: usize,
    /// Open hand-offs, in either direction.
    pub rooms: usize,
    /// Sequences that hold pages.
    pub running: usize,
    /// Sequences that wait for their turn.
    pub waiting: usize,
    /// Their tokens.
    pub waiting_tokens: usize,
    /// L1's pages in each cache group.
    pub group_pages: GroupCounts,
    /// L1's pages in the first group. No other group's page is held unless one of these is.
    pub pages: PageCounts,
    /// L2's.
    pub host_pages: PageCounts,
    /// Since the start.
    pub counters: Counters,
}

impl Stats {
    /// Whether nothing is in progress.
    pub fn is_clean(&self) -> bool {
        self.requests == 0 && self.rooms == 0 && self.pages.held == 0 && self.host_pages.held == 0
    }
}

/// Totals that only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Steps issued.
    pub steps: u64,
    /// Steps that had both a prompt chunk and a decode token.
    pub mixed_steps: u64,
    /// Tokens whose KV was computed here.
    pub computed_tokens: u64,
    /// Tokens whose KV was found in L1 when their sequence was admitted.
    pub cached_tokens: u64,
    /// Tokens whose KV was restored from L2.
    pub host_tokens: u64,
    /// Tokens whose KV was restored from L3.
    pub storage_tokens: u64,
    /// Tokens whose KV was fetched from a hinted peer.
    pub peer_tokens: u64,
    /// Tokens whose KV came from the start of another prompt's page. Each is also counted under its tier.
    pub partial_page_tokens: u64,
    /// Restores that brought fewer pages than were thought to be there.
    pub short_restores: u64,
    /// Tokens whose KV was copied to L2.
    pub backed_up_tokens: u64,
    /// Cached pages that the canary has checked.
    pub swept_pages: u64,
    /// Pages that were checked because a sequence had read them, or because a copy of them was bad.
    pub checked_pages: u64,
    /// Pages that any check found bad.
    pub damaged_pages: u64,
    /// Tokens sent to clients.
    pub generated_tokens: u64,
    /// Masks that missed their step, whose token was then drawn again.
    pub late_masks: u64,
    /// Sequences that gave their pages back, to be computed again.
    pub preemptions: u64,
    /// Requests whose client left.
    pub aborts: u64,
    /// Pages evicted from L1 to make room, counting a page of each cache group as one.
    pub evicted_pages: u64,
    /// Hand-offs that this worker pulled.
    pub imports: u64,
    /// Tokens whose KV they brought.
    pub imported_tokens: u64,
    /// Hand-offs that failed, so that the prompt was computed here.
    pub failed_imports: u64,
    /// Hand-offs that a peer pulled from this worker.
    pub exports: u64,
}

/// Checks `request` against the model and the pool, and gives the most tokens that its answer may have.
pub(crate) fn token_limit(config: &Config, request: &Request) -> Result<usize, Failure> {
    request.validate(config.vocab_size, config.context_length)?;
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
