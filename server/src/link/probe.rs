//! The call with which a router asks a worker how much of a prompt it holds.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::{Extension, Json};
use baton_budget::Share;
use baton_request::{Failure, Namespace, TokenId};

use super::{LinkError, Refusal, WorkerClient, decode};
use crate::{CachedPrefixes, Service, body};

pub(super) const ROUTE: &str = "/internal/probe";

pub(super) async fn handle(
    State(service): State<Arc<dyn Service>>,
    Extension(share): Extension<Share>,
    body: Body,
) -> axum::response::Result<Json<CachedPrefixes>> {
    let unavailable = |why: &str| Refusal(Failure::Unavailable(why.into()));
    let (prompt, namespace) = serde_json::from_slice(&body::read(body, &share).await?)
        .map_err(|_| unavailable("the probe cannot be read; is the router the same version?"))?;
    let own = service.probe(prompt, namespace).await.map_err(Refusal)?.pop().and_then(|own| own.cached_tokens);
    Ok(Json(own.ok_or_else(|| unavailable("it has no cache to probe"))?))
}

impl WorkerClient {
    /// How much of `prompt` each of the worker's tiers holds.
    pub async fn probe(&self, prompt: &[TokenId], namespace: &Namespace) -> Result<CachedPrefixes, LinkError> {
        let call = self.client.post(self.url.clone() + ROUTE).json(&(prompt, namespace)).timeout(self.deadline);
        decode(self.send(call).await?).await
    }
}
