//! Starts an engine, and is the handle to it.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::task::{Context, Poll};
use std::time::Duration;

use baton_checkpoint::Checkpoint;
use baton_hicache::{Change, FULL, KeyRoot, Layout};
use baton_kernels::Split;
use baton_request::{CachedTokens, Failure, Namespace, Request, TokenId};
use baton_scheduler::{CanaryConfig, Event, Ledger, RequestId, Scheduler, Stats, Verdict};
use baton_transfer::protocol::Holder;
use baton_transfer::{Control, Format};
use tokio::sync::oneshot;

use crate::device::{self, Loaded};
use crate::driver::{Driver, Message};
use crate::rank::Rank;
use crate::stores::Stores;
use crate::tiers::Tiers;
use crate::{EngineConfig, EngineError};

const KV_TYPE: &str = "bf16";
/// How long a probe, or the end of the worker, waits for L3.
const STORAGE_PATIENCE: Duration = Duration::from_secs(2);
/// A sweep checks about this much of the whole model's pages, in at most this many pages.
const SWEEP_BYTES: usize = 4 << 20;
const MAX_SWEEP_PAGES: usize = 64;

/// A running engine. Dropping it stops its threads.
pub struct Engine {
    inbox: Sender<Message>,
    control: Arc<Control>,
    control_address: SocketAddr,
    storage: Option<Arc<Stores>>,
    page_tokens: usize,
    format: Format,
    device: String,
    next_request: AtomicU64,
}

impl Engine {
    /// Loads the model and binds the control and KV ports. It blocks, and must be called inside a tokio runtime.
    /// `on_change` is called on the scheduler's thread, so it must not block.
    pub fn start(
        checkpoint: &Checkpoint,
        config: &EngineConfig,
        on_change: Box<dyn FnMut(Change) + Send>,
    ) -> Result<Self, EngineError> {
        let (loaded, weights) = std::thread::scope(|scope| {
            let weights = scope.spawn(|| checkpoint.fingerprint());
            (device::load(checkpoint, config, Split::WHOLE, 1), weights.join().expect("hashing does not panic"))
        });
        let (mut loaded, weights, tokenizer) = (loaded?, weights?, checkpoint.tokenizer_fingerprint()?);
        let (numerics, page_size) = (loaded.backend.numerics(), loaded.limits.page_tokens.to_string());
        let kv_facts =
            [("weights", &*weights), ("numerics", &numerics), ("kv_type", KV_TYPE), ("page_size", &page_size)];
        let format = Format::new(kv_facts.into_iter().chain([("tokenizer", &*tokenizer)]));

        let (inbox, messages) = mpsc::channel();
        let control = Arc::new(config.peers.start_control(&format, &inbox)?);
        let memory = loaded.allocate(&loaded.pools.clone())?;
        let (transport, holder) = config.peers.start_transport(&memory)?;
        let span = loaded.paging.window_span;
        let tiers =
            Tiers::start(&config.tiers, &memory, &loaded.paging.layouts, &loaded.pools.host, span.unwrap_or(0))?;
        let (storage, page_tokens) = (tiers.stores.clone(), loaded.limits.page_tokens);
        let scheduler = scheduler(checkpoint, config, &loaded, &tiers, KeyRoot::new(kv_facts), holder);
        let device = loaded.backend.describe();
        let reports = inbox.clone();
        let rank = Rank::start(
            loaded.backend,
            loaded.model,
            transport,
            tiers,
            Ledger::new(page_tokens, span),
            move |report| {
                let _ = reports.send(Message::Event(Event::Rank(0, report)));
            },
        );
        let driver = Driver::new(scheduler, rank, Arc::clone(&control), on_change);
        let thread = std::thread::Builder::new().name("sched".into());
        thread.spawn(move || driver.run(&messages)).expect("a thread can be started");
        let control_address = config.peers.advertised(control.address());
        Ok(Self {
            inbox,
            control,
            control_address,
            storage,
            page_tokens,
            format,
            device,
            next_request: AtomicU64::new(0),
        })
    }

    /// Queues a request. If `prefill` is given, that worker computes what the cache lacks of the prompt.
    pub async fn submit(&self, mut request: Request, prefill: Option<SocketAddr>) -> Result<Answer, Failure> {
        // The prefill worker can use a hint that names this one.
        request.hint.take_if(|hint| hint.peer == self.control_address && prefill.is_none());
        let id = RequestId(self.next_request.fetch_add(1, Ordering::Relaxed));
        let (outlet, events) = tokio::sync::mpsc::unbounded_channel();
        // Made first, so that the request is aborted even if this future is dropped.
        let answer = Answer { id, events, inbox: self.inbox.clone() };
        self.ask(|admitted| Message::Submit { id, request: Box::new(request), prefill, outlet, admitted }).await??;
        Ok(answer)
    }

    /// How things stand, from the scheduler itself.
    pub async fn stats(&self) -> Result<Stats, Failure> {
        self.ask(Message::Stats).await
    }

    /// The length of the prefix of `prompt` that each tier can supply. It changes nothing.
    pub async fn probe(&self, prompt: Vec<TokenId>, namespace: Namespace) -> Result<CachedTokens, Failure> {
        let (held, keys) = self.ask(|reply| Message::Probe(prompt, namespace, reply)).await?;
        let Some(storage) = &self.storage else { return Ok(held) };
        // The scheduler's jobs are numbered from the other end.
        let job = u64::MAX - self.next_request.fetch_add(1, Ordering::Relaxed);
        let (reply, mut found) = oneshot::channel();
        storage.lookup(job, keys, Box::new(move |pages| _ = reply.send(pages)));
        let pages = match tokio::time::timeout(STORAGE_PATIENCE, &mut found).await {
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
    pub async fn verify(&self) -> Result<Verdict, Failure> {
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

    /// What it computes on.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// Tells peers that this worker is going, so that their hand-offs fail at once, and lets pending writes to L3 end.
    pub async fn say_goodbye(&self) {
        self.control.close().await;
        if let Some(storage) = self.storage.clone() {
            let _ = tokio::task::spawn_blocking(move || storage.flush(STORAGE_PATIENCE)).await;
        }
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
    events: tokio::sync::mpsc::UnboundedReceiver<baton_request::Event>,
    inbox: Sender<Message>,
}

impl Answer {
    /// The next event, or `None` after the last.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<baton_request::Event>> {
        self.events.poll_recv(context)
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        let _ = self.inbox.send(Message::Event(Event::Abort(self.id)));
    }
}

fn scheduler(
    checkpoint: &Checkpoint,
    config: &EngineConfig,
    Loaded { limits, model, paging, pools, .. }: &Loaded,
    tiers: &Tiers,
    key_root: KeyRoot,
    rank: Holder,
) -> Scheduler {
    let page_bytes: usize = paging.layouts.iter().map(Layout::page_bytes).sum();
    let sweep_pages = (SWEEP_BYTES / page_bytes).clamp(1, MAX_SWEEP_PAGES);
    Scheduler::new(baton_scheduler::Config {
        key_root,
        vocab_size: checkpoint.config().vocab as u32,
        context_length: config.context_length as u32,
        layers: model.layers(),
        page_tokens: limits.page_tokens,
        pages: pools.device[FULL],
        host_pages: pools.host[FULL],
        window: paging.window(pools),
        has_storage: tiers.stores.is_some(),
        canary: CanaryConfig { mode: config.canary, interval_steps: config.sweep_interval, pages: sweep_pages },
        policies: config.policies,
        max_running: limits.max_running,
        max_queued: config.max_queued,
        chunk_tokens: limits.chunk_tokens,
        steps_in_flight: limits.steps_in_flight,
        stages: 1,
        ranks: vec![rank],
        boot: RandomState::new().hash_one(std::process::id()),
        accepts_claims: config.accepts_claims,
        min_handoff_tokens: config.min_handoff_tokens.unwrap_or(limits.page_tokens),
        handoff_timeout: config.peers.timeout,
    })
}
