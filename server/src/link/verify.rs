//! The call with which a router has a worker check its cache.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;

use super::{Link, LinkError, Refusal, decode};
use crate::{Scope, Service, WorkerVerdict};

pub(super) const ROUTE: &str = "/internal/verify";

pub(super) async fn answer(
    State(service): State<Arc<dyn Service>>,
    Json(scope): Json<Scope>,
) -> Result<Json<WorkerVerdict>, Refusal> {
    Ok(Json(service.verify(scope).await.map_err(Refusal)?.pop().unwrap_or_default()))
}

impl Link {
    /// Has the worker check `scope`. That takes as long as the cache is large, so the worker's health bounds it.
    pub async fn verify(&self, scope: Scope) -> Result<WorkerVerdict, LinkError> {
        let watch = async {
            loop {
                self.status().await?;
                tokio::time::sleep(self.deadline).await;
            }
        };
        let call = async { decode(self.send(self.client.post(self.url.clone() + ROUTE).json(&scope)).await?).await };
        tokio::select! {
            verdict = call => verdict,
            failure = watch => failure,
        }
    }
}
