//! What the frontend needs of whatever is behind it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use async_trait::async_trait;
use baton_request::{CacheUpdate, Event, Failure, Lineage, ModelCard, Namespace, Request, TokenId};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};

use crate::{
    AllowedPeers, Charge, ClusterStatus, ModelChange, Operation, OperationResult, OverLimit, ResponseKey,
    ResponseRecord, Role, RouteHistory, StoreCall, VerifyScope, WorkerProbe, WorkerVerifyReport,
};

/// The answer to one request. Dropping it aborts the request.
pub type Events = Pin<Box<dyn Stream<Item = Event> + Send>>;

/// A worker's KV events for a router: first a snapshot, which is an update with `cleared` set, and then every later
/// update. If the stream ends, ask for a new one.
pub type CacheFeed = BoxStream<'static, CacheUpdate>;

/// A worker, as one [`Service`] numbers them. A service that is itself a worker uses the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WorkerId(pub usize);

/// Where a request should run. A public request sets it only on a decode worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// For a router: the worker that has just processed this prompt for an earlier sample.
    pub beside: Option<WorkerId>,
    /// For a worker: the control address of the prefill worker that should compute the prompt.
    pub prefill: Option<SocketAddr>,
}

/// A request that has been admitted.
pub struct Generation {
    /// Its answer.
    pub events: Events,
    /// The worker that runs it.
    pub worker: WorkerId,
    /// The workers that a router has sent it to.
    pub route_history: RouteHistory,
    /// The lineage that it was admitted under, if its worker has said.
    pub lineage: Option<Lineage>,
}

impl Generation {
    /// An answer of which nothing else is known.
    pub fn of(events: Events) -> Self {
        Self { events, worker: WorkerId::default(), route_history: RouteHistory::default(), lineage: None }
    }
}

/// A tokenized request in, a stream of tokens out. A worker implements it with its engine, a router with the cluster.
#[async_trait]
pub trait Service: Send + Sync + 'static {
    /// The model, or none while a router has heard from no worker. The frontend loads the tokenizer again whenever this is
    /// a different `Arc`, so keep one and clone it.
    fn card(&self) -> Option<Arc<ModelCard>>;

    /// Returns once the request is in a queue.
    async fn generate(&self, request: Request, placement: Placement) -> Result<Generation, Failure>;

    /// The names of the adapters that requests can use, as far as it knows.
    fn adapters(&self) -> BTreeSet<String> {
        BTreeSet::new()
    }

    /// Every worker as it is now. A worker lists only itself.
    async fn status(&self) -> ClusterStatus;

    /// Succeeds only when requests can be served.
    async fn health(&self) -> Result<(), Failure>;

    /// Empties L1 and L2. A service that is busy refuses with [`Failure::Invalid`].
    async fn flush_cache(&self) -> Result<(), Failure>;

    /// How much of `prompt` each worker holds. It changes nothing, not even what would be evicted next.
    async fn probe(&self, _prompt: Vec<TokenId>, _namespace: Namespace) -> Result<Vec<WorkerProbe>, Failure> {
        Err(Failure::Unavailable("this service has no cache to probe".into()))
    }

    /// Checks what each worker has cached, and drops what is damaged. Requests go on meanwhile.
    async fn verify(&self, _scope: VerifyScope) -> Result<Vec<WorkerVerifyReport>, Failure> {
        Err(Failure::Unavailable("this service has no cache to verify".into()))
    }

    /// Drains a worker or changes its role. A router takes the URL of one of its workers, or none for all.
    async fn operate(&self, _operation: Operation, _worker: Option<&str>) -> Result<Vec<OperationResult>, Failure> {
        Err(Failure::Unavailable("this service has no worker to operate on".into()))
    }

    /// Makes `change` on a worker, or on all of a router's. Gives the number of requests that are paused afterwards.
    async fn change(&self, _change: ModelChange) -> Result<usize, Failure> {
        Err(Failure::Unavailable("this service has no model to change".into()))
    }

    /// For a worker: loads what `change` needs, so that making it is quick and will not fail. Gives the digest of that.
    async fn prepare(&self, _change: ModelChange) -> Result<Option<String>, Failure> {
        Err(Failure::Unavailable("this service has no model to change".into()))
    }

    /// For a worker: frees what it has prepared for a change that will not be made.
    async fn discard(&self) {}

    /// For a router: uses the responses that its workers store. A worker's own store is in its frontend.
    async fn store(&self, _key: &ResponseKey, _call: StoreCall) -> Result<Option<ResponseRecord>, Failure> {
        Ok(None)
    }

    /// For a router: charges a tenant in the ledgers of its workers. A worker's own ledger is in its frontend.
    async fn charge(&self, _charge: &Charge) -> Result<(), OverLimit> {
        Ok(())
    }

    /// What a worker holds in L1 and L2, for a router's index.
    fn cache_feed(&self) -> Option<CacheFeed> {
        None
    }

    /// The hosts that a public request may make it dial. A service without them gets [`Request::hint`] unchecked.
    fn allowed_peers(&self) -> Option<&AllowedPeers> {
        None
    }

    /// Its role in a hand-off that a public request arranges with `bootstrap_*` fields. With `None`, those fields are
    /// ignored.
    fn bootstrap_role(&self) -> Option<Role> {
        None
    }

    /// Whether routers may send it work over the link. A router says no.
    fn is_worker(&self) -> bool {
        true
    }
}

/// The answer to a request that goes to `worker` if it can. The request is submitted when the answer is first polled.
pub(crate) fn beside(service: Arc<dyn Service>, request: Request, worker: WorkerId) -> Events {
    let submit = async move {
        match service.generate(request, Placement { beside: Some(worker), prefill: None }).await {
            Ok(generation) => generation.events,
            Err(failure) => stream::iter([Event::Failed(failure)]).boxed(),
        }
    };
    submit.flatten_stream().boxed()
}
