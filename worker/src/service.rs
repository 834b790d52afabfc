//! The edge's [`Service`], answered by this worker's engine.

use std::sync::Arc;
use std::time::Duration;

use baton_engine::{Engine, RankInfo};
use baton_events::Publisher;
use baton_request::{Failure, ModelCard, Namespace, Request, TokenId};
use baton_server::{
    AllowedPeers, CacheFeed, ClusterStatus, Generation, Pages, Placement, RankStatus, Role, Scope, Service, WorkerId,
    WorkerProbe, WorkerStatus, WorkerVerdict, async_trait,
};

use crate::verify::Verifier;

/// A request whose client has just left is gone within a step, so a flush waits a little before it refuses.
const FLUSH_TRIES: u32 = 50;
const FLUSH_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct Worker {
    pub engine: Engine,
    pub publisher: Publisher,
    pub verifier: Verifier,
    pub card: Arc<ModelCard>,
    pub role: Role,
    pub url: String,
    pub peers: AllowedPeers,
}

#[async_trait]
impl Service for Worker {
    fn card(&self) -> Option<Arc<ModelCard>> {
        Some(Arc::clone(&self.card))
    }

    async fn generate(&self, request: Request, placement: Placement) -> Result<Generation, Failure> {
        let mut answer = self.engine.submit(request, placement.prefill).await?;
        let events = Box::pin(futures_util::stream::poll_fn(move |context| answer.poll_next(context)));
        Ok(Generation { events, worker: WorkerId::default() })
    }

    async fn probe(&self, prompt: Vec<TokenId>, namespace: Namespace) -> Result<Vec<WorkerProbe>, Failure> {
        let cached_tokens = Some(self.engine.probe(prompt, namespace).await?.into());
        Ok(vec![WorkerProbe { url: self.url.clone(), role: self.role, cached_tokens, error: None }])
    }

    async fn verify(&self, scope: Scope) -> Result<Vec<WorkerVerdict>, Failure> {
        let verdict = self.verifier.verify(&self.engine, scope).await?;
        Ok(vec![WorkerVerdict { url: self.url.clone(), role: self.role, ..verdict }])
    }

    fn cache_feed(&self) -> Option<CacheFeed> {
        self.publisher.feed()
    }

    fn allowed_peers(&self) -> Option<&AllowedPeers> {
        Some(&self.peers)
    }

    fn takes_bootstrap(&self) -> bool {
        self.role == Role::Decode
    }

    async fn status(&self) -> ClusterStatus {
        let stats = self.engine.stats().await;
        let error = stats.as_ref().err().map(Failure::to_string);
        let stats = stats.unwrap_or_default();
        let [pages, window_pages, host_pages] = [stats.pages, stats.window_pages, stats.host_pages]
            .map(|pages| Pages { total: pages.total, free: pages.free, cached: pages.cached, held: pages.held });
        let status = WorkerStatus {
            url: self.url.clone(),
            role: self.role,
            pid: Some(std::process::id()),
            healthy: error.is_none(),
            error,
            model: self.card.name.clone(),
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
            rooms: stats.rooms,
            pages,
            window_pages,
            host_pages,
            control: Some(self.engine.control_address()),
            format: self.engine.format().fields().clone(),
            ..WorkerStatus::default()
        };
        ClusterStatus { workers: vec![status] }
    }

    async fn health(&self) -> Result<(), Failure> {
        self.engine.stats().await.map(drop)
    }

    async fn flush_cache(&self) -> Result<(), Failure> {
        for _ in 0..FLUSH_TRIES {
            if self.engine.flush().await? {
                return Ok(());
            }
            tokio::time::sleep(FLUSH_INTERVAL).await;
        }
        Err(Failure::invalid("", "the cache was not flushed, because requests are in progress"))
    }
}
