//! The call with which a router has a worker check its cache.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;

use super::{LinkError, Refusal, WorkerClient, decode};
use crate::{Service, VerifyScope, WorkerVerifyReport};

pub(super) const ROUTE: &str = "/internal/verify";

pub(super) async fn handle(
    State(service): State<Arc<dyn Service>>,
    Json(scope): Json<VerifyScope>,
) -> Result<Json<WorkerVerifyReport>, Refusal> {
    Ok(Json(service.verify(scope).await.map_err(Refusal)?.pop().unwrap_or_default()))
}

impl WorkerClient {
    /// Has the worker check `scope`. The time grows with the cache, so there is no deadline: the call fails if the
    /// worker stops answering status polls.
    pub async fn verify(&self, scope: VerifyScope) -> Result<WorkerVerifyReport, LinkError> {
        let watch = async {
            loop {
                self.status().await?;
                tokio::time::sleep(self.deadline).await;
            }
        };
        let call = async { decode(self.send(self.client.post(self.url.clone() + ROUTE).json(&scope)).await?).await };
        tokio::select! {
            report = call => report,
            failure = watch => failure,
        }
    }
}
