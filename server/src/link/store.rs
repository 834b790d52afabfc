//! The call with which a router uses a worker's store of responses.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use baton_budget::Share;
use bytes::Bytes;

use super::{LinkError, WorkerClient};
use crate::body;
use crate::error::ApiError;
use crate::store::{ResponseKey, ResponseRecord, ResponseStore, StoreCall};

pub(super) const ROUTE: &str = "/internal/responses";
/// A reply has this header if the call had a result.
const FOUND_HEADER: &str = "x-baton-found";

pub(super) async fn handle(
    State(store): State<Arc<ResponseStore>>,
    Extension(share): Extension<Share>,
    Query(key): Query<ResponseKey>,
    method: Method,
    body: Body,
) -> Result<Response, ApiError> {
    let call = match method {
        Method::PUT => StoreCall::Put(Bytes::copy_from_slice(&body::read(body, &share).await?)),
        Method::DELETE => StoreCall::Delete,
        _ => StoreCall::Get,
    };
    Ok(store.call(&key, call).map(|record| ([(FOUND_HEADER, "1")], record).into_response()).unwrap_or_default())
}

impl WorkerClient {
    /// Applies `call` to the worker's own store.
    pub async fn store(&self, key: &ResponseKey, call: StoreCall) -> Result<Option<ResponseRecord>, LinkError> {
        let url = format!("{}{ROUTE}?owner={}&digest={}", self.url, key.owner, key.digest);
        let call = match call {
            StoreCall::Put(record) => self.client.put(url).body(record),
            StoreCall::Get => self.client.get(url),
            StoreCall::Delete => self.client.delete(url),
        };
        let response = self.send(call.timeout(self.deadline)).await?;
        let is_found = response.headers().contains_key(FOUND_HEADER);
        Ok(is_found.then_some(response.bytes().await?))
    }
}
