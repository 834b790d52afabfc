//! The call with which a router has a worker check its cache.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;

use super::{LinkError, Refusal, WorkerClient};
use crate::{Service, VerifyScope, WorkerVerifyReport};

pub(super) const ROUTE: &str = "/internal/verify";

pub(super) async fn handle(
    State(service): State<Arc<dyn Service>>,
    Json(scope): Json<VerifyScope>,
) -> Result<Json<WorkerVerifyReport>, Refusal> {
    Ok(Json(service.verify(scope).await.map_err(Refusal)?.pop().unwrap_or_default()))
}

impl WorkerClient {
    /// Has the worker check `scope`. The time grows with the cache.
    pub async fn verify(&self, scope: VerifyScope) -> Result<WorkerVerifyReport, LinkError> {
        self.post_patiently(ROUTE, &scope).await
    }
}
