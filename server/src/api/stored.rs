//! Stored responses: what a record holds, how a request finds the one that it goes on from, and `/v1/responses/{id}`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use baton_budget::{Hold, MemoryPool, Share};
use baton_request::Failure;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::run_off_thread;
use crate::body::BufferedBody;
use crate::error::ApiError;
use crate::fields::{Fields, shorten, unsupported};
use crate::frontend::Frontend;
use crate::tenants::Caller;
use crate::{ResponseKey, ResponseRecord, StoreCall};

pub(super) const PREVIOUS: &str = "previous_response_id";

/// A record has the whole conversation, so a response outlives those before it.
#[derive(Serialize, Deserialize)]
pub(super) struct Record<'a, R> {
    /// The chat that the response answers, without its `instructions`.
    #[serde(borrow)]
    pub messages: &'a RawValue,
    pub response: R,
}

impl<'a> Record<'a, &'a RawValue> {
    pub fn parse(record: &'a [u8]) -> Result<Self, Failure> {
        let unreadable = |_| Failure::Unavailable("the stored response cannot be read by this version".into());
        serde_json::from_slice(record).map_err(unreadable)
    }
}

/// A record that counts against its reader's memory until it is dropped.
struct HeldRecord {
    record: ResponseRecord,
    _memory: Hold,
}

impl AsRef<[u8]> for HeldRecord {
    fn as_ref(&self) -> &[u8] {
        &self.record
    }
}

async fn get(frontend: &Frontend, caller: &Caller, share: &Share, id: &str) -> Result<Option<ResponseRecord>, Failure> {
    let Some(record) = frontend.store(&ResponseKey::new(caller, id), StoreCall::Get).await? else { return Ok(None) };
    let memory = share.hold(MemoryPool::Bodies);
    memory.grow(record.len())?;
    Ok(Some(Bytes::from_owner(HeldRecord { record, _memory: memory })))
}

/// The record that `body` names, if it names one.
pub(super) async fn previous(
    frontend: &Frontend,
    caller: &Caller,
    share: &Share,
    body: &Arc<BufferedBody>,
) -> Result<Option<ResponseRecord>, ApiError> {
    let (size, body) = (body.len(), Arc::clone(body));
    let id = run_off_thread(share, size, move || Fields::of_body(&body)?.get::<String>(PREVIOUS)).await??;
    let Some(id) = id.filter(|id| !id.is_empty()) else { return Ok(None) };
    let missing = || {
        let message = format!("{}; send the whole conversation as input", not_stored(&id));
        ApiError::from(Failure::invalid(PREVIOUS, message)).with_code("previous_response_not_found")
    };
    get(frontend, caller, share, &id).await?.map(Some).ok_or_else(missing)
}

pub(crate) async fn retrieve(
    State(frontend): State<Arc<Frontend>>,
    Extension(caller): Extension<Caller>,
    Extension(share): Extension<Share>,
    uri: Uri,
) -> Result<Response, ApiError> {
    if uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(unsupported("stream", "streaming a stored response").into());
    }
    let record = get(&frontend, &caller, &share, id_in(&uri)).await?.ok_or_else(|| not_found(&uri))?;
    let size = record.len();
    let response = move || Record::parse(&record).map(|parsed| record.slice_ref(parsed.response.get().as_bytes()));
    Ok(([(header::CONTENT_TYPE, "application/json")], run_off_thread(&share, size, response).await??).into_response())
}

pub(crate) async fn delete(
    State(frontend): State<Arc<Frontend>>,
    Extension(caller): Extension<Caller>,
    uri: Uri,
) -> Result<Json<Value>, ApiError> {
    let id = id_in(&uri);
    frontend.store(&ResponseKey::new(&caller, id), StoreCall::Delete).await?.ok_or_else(|| not_found(&uri))?;
    Ok(Json(json!({"id": id, "object": "response.deleted", "deleted": true})))
}

fn id_in(uri: &Uri) -> &str {
    uri.path().rsplit('/').next().unwrap_or_default()
}

fn not_found(uri: &Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, not_stored(id_in(uri)))
}

fn not_stored(id: &str) -> String {
    format!("no response of yours is stored under the id {:?}", shorten(id))
}
