//! Chooses workers for each request and watches their health.

use std::sync::Arc;
use std::time::Duration;

use baton_request::{Failure, ModelCard, Request};
use baton_server::{ClusterStatus, Generation, Placement, Service, async_trait};
pub use reqwest::Url;

/// The cluster that a router serves.
#[derive(Clone)]
pub struct RouterConfig {
    /// Prefill workers. With none, decode workers compute their own prompts.
    pub prefill: Vec<Url>,
    /// Decode workers: at least one.
    pub decode: Vec<Url>,
    /// What the workers were given as [`baton_server::Options::link_token`].
    pub link_token: String,
    /// How often a healthy worker is asked for its status.
    pub poll_interval: Duration,
    /// How long a worker has to accept a connection or to give its status.
    pub deadline: Duration,
}

impl Default for RouterConfig {
    fn default() -> Self {
        Self {
            prefill: Vec::new(),
            decode: Vec::new(),
            link_token: String::new(),
            poll_interval: Duration::from_secs(1),
            deadline: Duration::from_secs(2),
        }
    }
}

/// A [`RouterConfig`] that cannot work.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    /// Nothing could generate.
    #[error("a router needs at least one --decode URL")]
    NoDecodeWorker,
}

/// The cluster as one [`Service`].
pub struct Router {}

impl Router {
    /// Starts watching the workers, on the current tokio runtime, until the router is dropped.
    pub fn new(_config: RouterConfig) -> Result<Self, ConfigError> {
        Ok(Self {})
    }

    /// Waits until requests can be served and every configured worker is healthy.
    pub async fn all_healthy(&self) {}
}

#[async_trait]
impl Service for Router {
    fn card(&self) -> Option<Arc<ModelCard>> {
        None
    }

    async fn generate(&self, _: Request, _: Placement) -> Result<Generation, Failure> {
        Err(Failure::Unavailable("no worker has answered".into()))
    }

    async fn status(&self) -> ClusterStatus {
        ClusterStatus::default()
    }

    async fn health(&self) -> Result<(), Failure> {
        Err(Failure::Unavailable("no worker has answered".into()))
    }

    async fn flush_cache(&self) -> Result<(), Failure> {
        self.health().await
    }

    fn is_worker(&self) -> bool {
        false
    }
}
