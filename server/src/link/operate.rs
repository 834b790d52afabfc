//! The call with which a router drains a worker or switches its role.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;

use super::{Link, LinkError, Refusal, decode};
use crate::{Operated, Operation, Service};

pub(super) const ROUTE: &str = "/internal/operate";

pub(super) async fn answer(
    State(service): State<Arc<dyn Service>>,
    Json(operation): Json<Operation>,
) -> Result<Json<Option<Operated>>, Refusal> {
    Ok(Json(service.operate(operation, None).await.map_err(Refusal)?.pop()))
}

impl Link {
    /// Returns once the worker has changed.
    pub async fn operate(&self, operation: Operation) -> Result<Operated, LinkError> {
        decode(self.send(self.client.post(self.url.clone() + ROUTE).json(&operation).timeout(self.deadline)).await?)
            .await
    }
}
