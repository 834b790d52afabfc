//! Starts an engine, and is the handle to it.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::task::{Context, Poll};

use baton_checkpoint::Checkpoint;
use baton_hicache::KeyRoot;
use baton_request::{Failure, Request};
use baton_scheduler::{Event, RequestId, Scheduler, Stats};
use baton_transfer::protocol::Holder;
use baton_transfer::{Control, Format};
use tokio::sync::oneshot;

use crate::device::{self, Loaded};
use crate::driver::{Driver, Message};
use crate::rank::Rank;
use crate::{EngineConfig, EngineError};

const KV_TYPE: &str = "bf16";

/// A running engine. Dropping it stops its threads.
pub struct Engine {
    inbox: Sender<Message>,
    control: Arc<Control>,
    control_address: SocketAddr,
    format: Format,
    device: String,
    next_request: AtomicU64,
}

impl Engine {
    /// Loads the model and binds the control and KV ports. It blocks, and must be called inside a tokio runtime.
    pub fn start(checkpoint: &Checkpoint, config: &EngineConfig) -> Result<Self, EngineError> {
        let (loaded, weights) = std::thread::scope(|scope| {
            let weights = scope.spawn(|| checkpoint.fingerprint());
            (device::load(checkpoint, config), weights.join().expect("hashing does not panic"))
        });
        let (loaded, weights, tokenizer) = (loaded?, weights?, checkpoint.tokenizer_fingerprint()?);
        let (numerics, page_size) = (loaded.backend.numerics(), loaded.limits.page_tokens.to_string());
        let kv_facts =
            [("weights", &*weights), ("numerics", &numerics), ("kv_type", KV_TYPE), ("page_size", &page_size)];
        let format = Format::new(kv_facts.into_iter().chain([("tokenizer", &*tokenizer)]));

        let (inbox, messages) = mpsc::channel();
        let control = Arc::new(config.peers.start_control(&format, &inbox)?);
        let (transport, holder) = config.peers.start_transport(&loaded.memory)?;
        let scheduler = scheduler(checkpoint, config, &loaded, KeyRoot::new(kv_facts), holder);
        let device = loaded.backend.describe();
        let reports = inbox.clone();
        let rank = Rank::start(loaded.backend, loaded.model, transport, move |report| {
            let _ = reports.send(Message::Event(Event::Rank(0, report)));
        });
        let driver = Driver::new(scheduler, rank, Arc::clone(&control));
        let thread = std::thread::Builder::new().name("sched".into());
        thread.spawn(move || driver.run(&messages)).expect("a thread can be started");
        let control_address = config.peers.advertised(control.address());
        Ok(Self { inbox, control, control_address, format, device, next_request: AtomicU64::new(0) })
    }

    /// Queues a request. If `prefill` is given, that worker computes what the cache lacks of the prompt.
    pub async fn submit(&self, request: Request, prefill: Option<SocketAddr>) -> Result<Answer, Failure> {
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

    /// Empties the cache, unless something is in progress.
    pub async fn flush(&self) -> Result<bool, Failure> {
        self.ask(Message::Flush).await
    }

    /// Where decode workers dial.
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

    /// Tells peers that this worker is going, so that their hand-offs fail at once.
    pub async fn say_goodbye(&self) {
        self.control.close().await;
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
    Loaded { memory, limits, model, .. }: &Loaded,
    key_root: KeyRoot,
    rank: Holder,
) -> Scheduler {
    Scheduler::new(baton_scheduler::Config {
        key_root,
        vocab_size: checkpoint.config().vocab as u32,
        context_length: config.context_length as u32,
        layers: model.layers(),
        page_tokens: limits.page_tokens,
        pages: memory.iter().map(|arena| arena.pages() - 1).collect(),
        max_running: limits.max_running,
        max_queued: config.max_queued,
        chunk_tokens: limits.chunk_tokens,
        steps_in_flight: limits.steps_in_flight,
        ranks: vec![rank],
        boot: RandomState::new().hash_one(std::process::id()),
        accepts_claims: config.accepts_claims,
        min_handoff_tokens: config.min_handoff_tokens.unwrap_or(limits.page_tokens),
        handoff_timeout: config.peers.timeout,
    })
}
