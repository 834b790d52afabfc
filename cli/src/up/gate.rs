//! Answers "starting" on the router's port until there is a router, which needs the ports that workers choose.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use baton_request::{Failure, ModelCard, Namespace, Request, TokenId};
use baton_router::Router;
use baton_server::{
    AllowedPeers, CacheFeed, Charge, ClusterStatus, Generation, ModelChange, Operation, OperationResult, OverLimit,
    Placement, ResponseKey, ResponseRecord, Role, Service, StoreCall, VerifyScope, WorkerProbe, WorkerVerifyReport,
    async_trait,
};

#[derive(Default)]
pub struct StartupGate(OnceLock<Router>);

impl StartupGate {
    pub fn open(&self, router: Router) {
        assert!(self.0.set(router).is_ok(), "the gate opens once");
    }

    pub fn expect_end(&self) {
        if let Some(router) = self.0.get() {
            router.expect_end();
        }
    }

    fn router(&self) -> Result<&Router, Failure> {
        self.0.get().ok_or_else(|| Failure::Unavailable("the cluster is starting".into()))
    }
}

// A method left to its default would never reach the router.
#[deny(clippy::missing_trait_methods)]
#[async_trait]
impl Service for StartupGate {
    fn card(&self) -> Option<Arc<ModelCard>> {
        self.0.get()?.card()
    }

    async fn generate(&self, request: Request, placement: Placement) -> Result<Generation, Failure> {
        self.router()?.generate(request, placement).await
    }

    fn adapters(&self) -> BTreeSet<String> {
        self.0.get().map(Router::adapters).unwrap_or_default()
    }

    async fn status(&self) -> ClusterStatus {
        match self.0.get() {
            Some(router) => router.status().await,
            None => ClusterStatus::default(),
        }
    }

    async fn health(&self) -> Result<(), Failure> {
        self.router()?.health().await
    }

    async fn flush_cache(&self) -> Result<(), Failure> {
        self.router()?.flush_cache().await
    }

    async fn probe(&self, prompt: Vec<TokenId>, namespace: Namespace) -> Result<Vec<WorkerProbe>, Failure> {
        self.router()?.probe(prompt, namespace).await
    }

    async fn verify(&self, scope: VerifyScope) -> Result<Vec<WorkerVerifyReport>, Failure> {
        self.router()?.verify(scope).await
    }

    async fn operate(&self, operation: Operation, worker: Option<&str>) -> Result<Vec<OperationResult>, Failure> {
        self.router()?.operate(operation, worker).await
    }

    async fn change(&self, change: ModelChange) -> Result<usize, Failure> {
        self.router()?.change(change).await
    }

    async fn prepare(&self, change: ModelChange) -> Result<Option<String>, Failure> {
        self.router()?.prepare(change).await
    }

    async fn discard(&self) {}

    async fn store(&self, key: &ResponseKey, call: StoreCall) -> Result<Option<ResponseRecord>, Failure> {
        self.router()?.store(key, call).await
    }

    async fn charge(&self, charge: &Charge) -> Result<(), OverLimit> {
        match self.0.get() {
            Some(router) => router.charge(charge).await,
            None => Ok(()),
        }
    }

    fn cache_feed(&self) -> Option<CacheFeed> {
        None
    }

    fn allowed_peers(&self) -> Option<&AllowedPeers> {
        self.0.get()?.allowed_peers()
    }

    fn bootstrap_role(&self) -> Option<Role> {
        None
    }

    fn is_worker(&self) -> bool {
        false
    }
}
