//! The call with which a router drains a worker or switches its role.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;

use super::{LinkError, Refusal, WorkerClient, decode};
use crate::{Operation, OperationResult, Service};

pub(super) const ROUTE: &str = "/internal/operate";

pub(super) async fn handle(
    State(service): State<Arc<dyn Service>>,
    Json(operation): Json<Operation>,
) -> Result<Json<Option<OperationResult>>, Refusal> {
    Ok(Json(service.operate(operation, None).await.map_err(Refusal)?.pop()))
}

impl WorkerClient {
    /// Returns once the worker has changed.
    pub async fn operate(&self, operation: Operation) -> Result<OperationResult, LinkError> {
        decode(self.post(ROUTE, &operation).await?).await
    }
}
