//! The frontend's [`Service`], answered by this worker's engine.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use baton_budget::{Budget, MemoryPool};
use baton_engine::{Counters, Engine, RankInfo};
use baton_events::Publisher;
use baton_request::{AdmissionClass, Event, Failure, ModelCard, Namespace, REQUEST_LOG, Request, Started, TokenId};
use baton_server::{
    AllowedPeers, CacheFeed, ClusterStatus, Generation, Grammars, Memory, ModelChange, Operation, OperationResult,
    PageCounts, Placement, RankStatus, Role, Service, StepTotals, VerifyScope, WorkerProbe, WorkerStatus, WorkerTotals,
    WorkerVerifyReport, async_trait,
};
use futures_util::{StreamExt, stream};

use crate::live::{LiveModel, Served};
use crate::role::{RoleState, draining};
use crate::throughput::Throughput;
use crate::verify::Verifier;

/// A request whose client has just left is gone within a step, so a flush waits a little before it refuses.
const FLUSH_TRIES: u32 = 50;
/// How often a flush or a drain looks whether the work has ended.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct WorkerService {
    pub engine: Arc<Engine>,
    pub publisher: Publisher,
    pub verifier: Verifier,
    pub card: Arc<ModelCard>,
    pub grammars: Arc<Grammars>,
    pub budget: Budget,
    pub live: Arc<LiveModel>,
    pub architecture: String,
    pub role_state: Mutex<RoleState>,
    pub url: String,
    pub peers: AllowedPeers,
    pub throughput: Mutex<Throughput>,
    pub min_handoff_tokens: Option<usize>,
}

impl WorkerService {
    fn role_state(&self) -> RoleState {
        *self.role_state.lock().unwrap()
    }

    /// Applies `change`, and returns the state before and after. The lock is held while the engine is told, so the
    /// engine sees changes in order.
    fn change_role_state(&self, change: impl FnOnce(&mut RoleState)) -> (RoleState, RoleState) {
        let mut role_state = self.role_state.lock().unwrap();
        let old = *role_state;
        change(&mut role_state);
        self.engine.set_intake(role_state.intake());
        if (role_state.role, role_state.is_draining()) != (old.role, old.is_draining()) {
            tracing::info!(
                "now {} as a {} worker",
                if role_state.is_draining() { "draining" } else { "serving" },
                role_state.role
            );
        }
        (old, *role_state)
    }

    pub async fn own_status(&self) -> WorkerStatus {
        let (stats, health) = self.engine.stats().await;
        let (error, role_state) = (health.err().as_ref().map(Failure::to_string), self.role_state());
        let [pages, window_pages, snapshot_pages, host_pages] =
            [stats.pages, stats.group_pages.of_windows(), stats.group_pages.of_snapshots(), stats.host_pages].map(
                |pages| PageCounts { total: pages.total, free: pages.free, cached: pages.cached, held: pages.held },
            );
        let Counters { computed_tokens, generated_tokens, host_tokens, storage_tokens, peer_tokens, .. } =
            stats.counters;
        let totals = WorkerTotals {
            computed_tokens,
            output_tokens: generated_tokens,
            device_tokens: stats.counters.cached_tokens,
            host_tokens,
            storage_tokens,
            peer_tokens,
            transferred_tokens: stats.counters.imported_tokens,
            transferred_bytes: baton_engine::bytes_read(),
        };
        let Served { catalog, weights, adapters, is_paused } = self.live.served().clone();
        let lineage = catalog.epoch.lineage;
        WorkerStatus {
            weight_version: catalog.epoch.label.clone(),
            model_path: weights.path,
            architecture: self.architecture.clone(),
            adapters,
            paused: is_paused,
            released: Memory { weights: !catalog.has_weights, kv_cache: !catalog.has_pool },
            other_lineages: catalog.lineages().filter(|&other| other != lineage).collect(),
            url: self.url.clone(),
            role: role_state.role,
            switched: role_state.is_switched(),
            draining: role_state.is_draining(),
            pid: Some(std::process::id()),
            healthy: error.is_none(),
            error,
            model: self.card.name.clone(),
            system_fingerprint: baton_server::system_fingerprint(&self.card, lineage),
            device: self.engine.ranks()[0].device.clone(),
            ranks: self
                .engine
                .ranks()
                .iter()
                .cloned()
                .map(|RankInfo { node, pid, device }| RankStatus { node, pid, device })
                .collect(),
            requests: stats.requests,
            running: stats.running,
            waiting: stats.waiting,
            waiting_tokens: stats.waiting_tokens,
            max_running: self.engine.max_running(),
            totals,
            steps: step_totals(),
            min_handoff_tokens: self.min_handoff_tokens,
            tokens_per_second: self.throughput.lock().unwrap().read(Instant::now(), generated_tokens),
            rooms: stats.rooms,
            pages,
            window_pages,
            snapshot_pages,
            host_pages,
            control: Some(self.engine.control_address()),
            format: self.engine.format_with(&weights.digest.unwrap_or_default()).fields().clone(),
            ..WorkerStatus::default()
        }
    }

    /// Takes no new work from now on, and returns once it has none.
    pub async fn drain(&self) {
        self.change_role_state(RoleState::shut_down);
        while !matches!(self.engine.stats().await, (stats, Ok(())) if stats.requests + stats.rooms == 0) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

fn step_totals() -> StepTotals {
    let times = baton_engine::step_times();
    StepTotals {
        decode_steps: times.decode_steps,
        decode_seconds: times.decode_seconds,
        shortest_step_seconds: times.shortest_step_seconds,
        mixed_steps: times.mixed_steps,
        prompt_tokens: times.prompt_tokens,
        prompt_seconds: times.prompt_seconds,
        unfinished_prompt_seconds: times.unfinished_prompt_seconds,
    }
}

fn log_start(id: &str, Started { cached, transferred_tokens, fallback, .. }: &Started) {
    if let Some(reason) = fallback {
        tracing::warn!(id, "a hand-off failed, so the prompt was computed here: {reason}");
    }
    tracing::debug!(target: REQUEST_LOG, id, cached_tokens = cached.total(), transferred_tokens, "first token");
}

#[async_trait]
impl Service for WorkerService {
    fn card(&self) -> Option<Arc<ModelCard>> {
        Some(Arc::clone(&self.card))
    }

    async fn generate(&self, request: Request, placement: Placement) -> Result<Generation, Failure> {
        if self.role_state().is_draining() && request.admission != AdmissionClass::Sibling {
            return Err(draining());
        }
        if request.tokenizer.as_ref().is_some_and(|used| Some(used) != self.engine.format().fields().get("tokenizer")) {
            return Err(Failure::Unavailable("the prompt was made with another tokenizer".into()));
        }
        let id = request.id.clone();
        let (share, mut guide) = (self.budget.share(request.client), None);
        let (cancelled, cancel_on_drop) = tokio::sync::oneshot::channel();
        if let Some(grammar) = &request.grammar {
            self.engine.check(request.clone()).await?;
            guide = Some(self.grammars.guide(grammar, &request, share.clone(), cancelled).await?);
        }
        let (mut answer, lineage) =
            self.engine.submit(request, placement.prefill, guide, share.hold(MemoryPool::Replies)).await?;
        let events = stream::poll_fn(move |context| answer.poll_next(context)).inspect(move |event| {
            let _ = &cancel_on_drop;
            if let Event::Started(started) = event {
                log_start(&id, started);
            }
        });
        Ok(Generation { lineage: Some(lineage), ..Generation::of(events.boxed()) })
    }

    fn adapters(&self) -> BTreeSet<String> {
        self.live.served().adapters.keys().cloned().collect()
    }

    async fn change(&self, change: ModelChange) -> Result<usize, Failure> {
        Arc::clone(&self.live).change(change).await
    }

    async fn prepare(&self, change: ModelChange) -> Result<Option<String>, Failure> {
        Arc::clone(&self.live).prepare(change).await
    }

    async fn discard(&self) {
        self.live.discard().await;
    }

    async fn probe(&self, prompt: Vec<TokenId>, namespace: Namespace) -> Result<Vec<WorkerProbe>, Failure> {
        let cached_tokens = Some(self.engine.probe(prompt, namespace).await?.into());
        Ok(vec![WorkerProbe { url: self.url.clone(), role: self.role_state().role, cached_tokens, error: None }])
    }

    async fn verify(&self, scope: VerifyScope) -> Result<Vec<WorkerVerifyReport>, Failure> {
        let report = self.verifier.verify(&self.engine, scope).await?;
        Ok(vec![WorkerVerifyReport { url: self.url.clone(), role: self.role_state().role, ..report }])
    }

    async fn operate(&self, operation: Operation, worker: Option<&str>) -> Result<Vec<OperationResult>, Failure> {
        if worker.is_some_and(|url| url.trim_end_matches('/') != self.url) {
            return Err(Failure::invalid("worker", "this is a worker, and only a router can reach another"));
        }
        let mut outcome = Ok(());
        let (old, new) = self.change_role_state(|role_state| outcome = role_state.apply(operation));
        outcome?;
        Ok(vec![OperationResult {
            url: self.url.clone(),
            old_role: old.role,
            new_role: new.role,
            draining: new.is_draining(),
        }])
    }

    fn cache_feed(&self) -> Option<CacheFeed> {
        self.publisher.feed()
    }

    fn allowed_peers(&self) -> Option<&AllowedPeers> {
        Some(&self.peers)
    }

    fn bootstrap_role(&self) -> Option<Role> {
        Some(self.role_state().role)
    }

    async fn status(&self) -> ClusterStatus {
        ClusterStatus { workers: vec![self.own_status().await] }
    }

    async fn health(&self) -> Result<(), Failure> {
        if self.role_state().is_draining() { Err(draining()) } else { self.engine.stats().await.1 }
    }

    async fn flush_cache(&self) -> Result<(), Failure> {
        for _ in 0..FLUSH_TRIES {
            if self.engine.flush().await? {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Err(Failure::invalid("", "the cache was not flushed, because requests are in progress"))
    }
}
