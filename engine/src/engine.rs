//! Starts an engine, and is the handle to it.

mod operator;

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::task::{Context, Poll};
use std::time::Duration;

use baton_batch::WeightsId;
use baton_budget::Hold;
use baton_hicache::Change;
use baton_models::Model;
use baton_request::{CachedTokens, Failure, Guide, Lineage, Namespace, Request, TokenId};
use baton_scheduler::{
    CanaryConfig, Epoch, Event, Intake, RequestId, RoutesConfig, Scheduler, SpeculationConfig, Stats, VerifyReport,
};
use baton_storage::Location;
use baton_transfer::{Control, Format};
use tokio::sync::oneshot;

pub use self::operator::Loaded;
use crate::config::STORAGE_TIMEOUT;
use crate::device;
use crate::driver::{Driver, Message, STALLED};
use crate::limits::Limits;
use crate::output::{self, OutputReceiver};
use crate::pools::{Paging, Pools};
use crate::rank::ReadyRank;
use crate::ranks::{RankSupervisor, Rendezvous};
use crate::stores::Stores;
use crate::watchdog::Watchdog;
use crate::{DraftConfig, EngineConfig, EngineError, RankInfo, threads};

/// The scheduler waits for nothing, so this long without an answer means that it is stuck.
const SCHEDULER_TIMEOUT: Duration = Duration::from_secs(3);
/// A sweep checks about this much of the whole model's pages, in at most this many pages.
const SWEEP_BYTES: usize = 4 << 20;
const MAX_SWEEP_PAGES: usize = 64;
/// A check reads what one step's attention does, so one in so many tokens costs decoding less than 0.4%.
const CHECK_TOKENS: usize = 256;

/// A running engine. Dropping it stops its threads.
pub struct Engine {
    inbox: Sender<Message>,
    control: Arc<Control>,
    control_address: SocketAddr,
    storage: Option<Arc<Stores>>,
    page_tokens: usize,
    max_running: usize,
    /// The weights are not in it, because each hand-off names its own.
    format: Format,
    first_weights: String,
    supervisor: Arc<RankSupervisor>,
    ranks: Vec<RankInfo>,
    next_request: AtomicU64,
}

impl Engine {
    /// Gathers the ranks, loads the model and binds the control and KV ports. It blocks, and must be called inside a tokio
    /// runtime. `on_change` is called on the scheduler's thread, so it must not block.
    ///
    /// Once another rank has connected, any failure is logged, told to the ranks, and ends the process.
    pub fn start(
        model: &Arc<Model>,
        config: &EngineConfig,
        on_change: Box<dyn FnMut(Change) + Send>,
    ) -> Result<Self, EngineError> {
        let supervisor = Arc::new(RankSupervisor::default());
        Self::lead(&supervisor, model, config, on_change).map_err(|error| supervisor.fail_startup(error))
    }

    fn lead(
        supervisor: &Arc<RankSupervisor>,
        model: &Arc<Model>,
        config: &EngineConfig,
        on_change: Box<dyn FnMut(Change) + Send>,
    ) -> Result<Self, EngineError> {
        let split = config.ranks.split(0);
        model.architecture().check_split(split)?;
        let (inbox, messages) = mpsc::channel();
        let reports = inbox.clone();
        let rendezvous = Rendezvous::gather(supervisor, config, move |rank, report| {
            _ = reports.send(Message::Event(Event::Rank(rank, report)))
        })?;

        let (loaded, weights) = device::load(model, config, split)?;
        let (weights, tokenizer) =
            (weights.expect("rank 0 is its host's first"), model.checkpoint().tokenizer_fingerprint()?);
        let (limits, paging) = (loaded.limits, loaded.paging.clone());
        let DraftConfig { max_draft, ignores_costs, .. } = config.drafts;
        let (free_rows, draft_model) = (limits.free_rows, loaded.drafter.as_ref().map(|drafter| drafter.config));
        let speculation = SpeculationConfig { max_draft, free_rows, ignores_costs, model: draft_model };
        let (numerics, page_size) = (loaded.backend.numerics(), limits.page_tokens.to_string());
        let kv_type = model.architecture().kv_type();
        let facts = [("numerics", &*numerics), ("kv_type", kv_type.name()), ("page_size", &page_size)];
        let format = Format::new(facts.into_iter().chain([("tokenizer", &*tokenizer)]));
        let epoch = operator::epoch(&format, WeightsId::default(), &weights, config.weight_version.clone());
        let (rank, members, pools) = rendezvous.start(loaded, config, kv_type, &weights)?;
        let limits = Limits { max_running: paging.max_running(&pools, limits.max_running), ..limits };

        let from_peers = inbox.clone();
        let control = config.peers.start_control(&format, move |event| _ = from_peers.send(Message::Event(event)))?;
        let control = Arc::new(control);
        let scheduler = scheduler(model, config, (&limits, &paging, &pools), speculation, epoch, &members);
        let storage = rank.stores().cloned();
        let watchdog = Watchdog::new(config.timeouts, members.len());
        let driver = Driver::new(
            scheduler,
            rank,
            Arc::clone(supervisor),
            Arc::clone(&control),
            on_change,
            watchdog,
            config.intake,
        );
        let outbox = inbox.clone();
        threads::spawn("sched", move || driver.run(&messages, outbox));
        Ok(Self {
            inbox,
            control_address: config.peers.advertised(control.address()),
            control,
            storage,
            page_tokens: limits.page_tokens,
            max_running: limits.max_running,
            format,
            first_weights: weights,
            supervisor: Arc::clone(supervisor),
            ranks: members.into_iter().map(|member| member.info).collect(),
            next_request: AtomicU64::new(0),
        })
    }

    /// Whether a request would be queued now.
    pub async fn check(&self, request: Request) -> Result<(), Failure> {
        self.ask(|reply| Message::Check(Box::new(request), reply)).await?.map(drop)
    }

    /// Queues a request. If `prefill` is given, that worker computes what the cache lacks of the prompt. Events
    /// count in `unread` until they are taken. It also gives the lineage that the answer begins with.
    pub async fn submit(
        &self,
        mut request: Request,
        prefill: Option<SocketAddr>,
        guide: Option<Box<dyn Guide>>,
        unread: Hold,
    ) -> Result<(Answer, Lineage), Failure> {
        // The prefill worker can use a hint that names this one.
        request.hint.take_if(|hint| hint.peer == self.control_address && prefill.is_none());
        let id = RequestId(self.next_request.fetch_add(1, Ordering::Relaxed));
        let (output, events) = output::channel(unread);
        // Made first, so that the request is aborted even if this future is dropped.
        let answer = Answer { id, events, inbox: self.inbox.clone() };
        let submit = |admitted| Message::Submit { id, request: Box::new(request), prefill, guide, output, admitted };
        Ok((answer, self.ask(submit).await??))
    }

    /// How things stand, from the scheduler itself, and whether requests are making progress.
    pub async fn stats(&self) -> (Stats, Result<(), Failure>) {
        let unhealthy = |why: &str| Err(Failure::Unavailable(why.into()));
        match tokio::time::timeout(SCHEDULER_TIMEOUT, self.ask(Message::Stats)).await {
            Ok(Ok((stats, is_stalled))) => (stats, if is_stalled { unhealthy(STALLED) } else { Ok(()) }),
            Ok(Err(stopped)) => (Stats::default(), Err(stopped)),
            Err(_) => (Stats::default(), unhealthy("its scheduler does not answer")),
        }
    }

    /// Changes what peers may ask of it. Any later call sees the change.
    pub fn set_intake(&self, intake: Intake) {
        let _ = self.inbox.send(Message::Intake(intake));
    }

    /// The length of the prefix of `prompt` that each tier can supply. It changes nothing.
    pub async fn probe(&self, prompt: Vec<TokenId>, namespace: Namespace) -> Result<CachedTokens, Failure> {
        let (held, keys) = self.ask(|reply| Message::Probe(prompt, namespace, reply)).await?;
        let Some(storage) = &self.storage else { return Ok(held) };
        // The scheduler's jobs are numbered from the other end.
        let job = u64::MAX - self.next_request.fetch_add(1, Ordering::Relaxed);
        let (reply, mut found) = oneshot::channel();
        storage.lookup(job, keys, Box::new(move |pages| _ = reply.send(pages)));
        let pages = match tokio::time::timeout(STORAGE_TIMEOUT, &mut found).await {
            Ok(pages) => pages,
            Err(_) => {
                storage.fence(job);
                found.await
            }
        };
        Ok(CachedTokens { storage: (pages.unwrap_or(0) * self.page_tokens) as u32, ..held })
    }

    /// Empties L1 and L2, unless something is in progress.
    pub async fn flush(&self) -> Result<bool, Failure> {
        self.ask(Message::Flush).await
    }

    /// Checks every cached page of L1 and L2 on every rank, and audits the page counts. Bad pages are dropped.
    pub async fn verify(&self) -> Result<VerifyReport, Failure> {
        self.ask(Message::Verify).await
    }

    /// Where peers dial.
    pub fn control_address(&self) -> SocketAddr {
        self.control_address
    }

    /// What a peer must match.
    pub fn format(&self) -> &Format {
        &self.format
    }

    /// The digest of the weights that it started with.
    pub fn first_weights(&self) -> &str {
        &self.first_weights
    }

    /// The most requests that it runs at once: the configured limit, or its device's.
    pub fn max_running(&self) -> usize {
        self.max_running
    }

    /// Its ranks, by number. This process is the first.
    pub fn ranks(&self) -> &[RankInfo] {
        &self.ranks
    }

    /// Tells peers that this worker is going, so that their hand-offs fail at once, lets pending writes to L3 end, and
    /// ends the other ranks.
    pub async fn say_goodbye(&self) {
        self.control.close().await;
        let (storage, supervisor) = (self.storage.clone(), Arc::clone(&self.supervisor));
        let flushed = tokio::task::spawn_blocking(move || storage.map(|storage| storage.flush(STORAGE_TIMEOUT)));
        let _ = tokio::join!(flushed, tokio::task::spawn_blocking(move || supervisor.shut_down()));
    }

    async fn ask<T>(&self, question: impl FnOnce(oneshot::Sender<T>) -> Message) -> Result<T, Failure> {
        let (reply, answer) = oneshot::channel();
        let _ = self.inbox.send(question(reply));
        answer.await.map_err(|_| Failure::Unavailable("the engine has stopped".into()))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.inbox.send(Message::Stop);
    }
}

/// A request in progress. Dropping it aborts the request.
pub struct Answer {
    id: RequestId,
    events: OutputReceiver,
    inbox: Sender<Message>,
}

impl Answer {
    /// The next event, or `None` after the last.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<baton_request::Event>> {
        self.events.poll_next(context)
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        let _ = self.inbox.send(Message::Event(Event::Abort(self.id)));
    }
}

fn scheduler(
    model: &Model,
    config: &EngineConfig,
    (limits, paging, pools): (&Limits, &Paging, &Pools),
    speculation: SpeculationConfig,
    epoch: Epoch,
    members: &[ReadyRank],
) -> Scheduler {
    let sweep_pages = (SWEEP_BYTES / paging.page_bytes(paging.layouts.iter())).clamp(1, MAX_SWEEP_PAGES);
    Scheduler::new(baton_scheduler::Config {
        epoch,
        routes: model.architecture().routes().map(|it| RoutesConfig { group: it.group, top_k: it.top_k }),
        vocab_size: model.config().vocab as u32,
        context_length: config.context_length as u32,
        layers: model.config().layers as u32,
        groups: paging.groups.clone(),
        pages: pools.device.to_vec(),
        host_pages: pools.host.to_vec(),
        has_storage: config.tiers.storage.is_some(),
        has_near_storage: config.tiers.storage.as_ref().is_some_and(Location::is_folder),
        canary: CanaryConfig { mode: config.canary, interval_steps: config.sweep_interval, pages: sweep_pages },
        speculation,
        check_tokens: CHECK_TOKENS,
        policies: config.policies,
        max_running: limits.max_running,
        max_queued: config.max_queued,
        chunk_tokens: limits.chunk_tokens,
        steps_in_flight: limits.steps_in_flight,
        pauses_for_tiers: limits.shares_cores && config.tiers.storage.as_ref().is_none_or(Location::is_folder),
        stages: config.ranks.pp,
        ranks: members.iter().map(|member| member.holder.clone()).collect(),
        boot: RandomState::new().hash_one(std::process::id()),
        intake: config.intake,
        min_handoff_tokens: config.min_handoff_tokens.unwrap_or(limits.page_tokens),
        handoff_timeout: config.peers.timeout,
    })
}
