//! A router's `/workers`, which lists, adds and removes workers. Its fields are those of SGLang's router.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use baton_budget::Share;
use baton_request::Failure;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::fields::Fields;
use crate::frontend::Frontend;
use crate::{Operation, Role, WorkerStatus, body};

/// A worker's id has the form of a UUID. It follows from the URL, so every router gives the same one.
fn id_of(url: &str) -> String {
    let hex = blake3::hash(url.as_bytes()).to_hex();
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-")
}

fn describe(worker: &WorkerStatus) -> Value {
    json!({
        "id": id_of(&worker.url),
        "url": worker.url,
        "model_id": worker.model,
        "worker_type": worker.role,
        "is_healthy": worker.healthy,
        "draining": worker.draining,
        "load": worker.load,
        "connection_mode": "Http",
        "bootstrap_port": worker.control.map(|control| control.port()),
        "error": worker.error,
    })
}

pub(crate) async fn list(State(frontend): State<Arc<Frontend>>) -> Json<Value> {
    let workers = frontend.service.status().await.workers;
    let count = |role| workers.iter().filter(|worker| worker.role == role).count();
    let stats = json!({"prefill_count": count(Role::Prefill), "decode_count": count(Role::Decode), "regular_count": 0});
    Json(json!({"workers": Vec::from_iter(workers.iter().map(describe)), "total": workers.len(), "stats": stats}))
}

pub(crate) async fn show(
    State(frontend): State<Arc<Frontend>>,
    Path(name): Path<String>,
) -> Result<Json<Value>, ApiError> {
    Ok(Json(describe(&find(&frontend, &name).await?)))
}

pub(crate) async fn add(
    State(frontend): State<Arc<Frontend>>,
    Extension(share): Extension<Share>,
    body: Body,
) -> Result<impl IntoResponse, ApiError> {
    let body = body::read(body, &share).await?;
    let mut fields = Fields::of_body(&body)?;
    let url: String = fields.get("url")?.ok_or_else(|| Failure::invalid("url", "url must be the worker's URL"))?;
    let role = match fields.get::<String>("worker_type")?.as_deref() {
        Some("prefill") => Role::Prefill,
        None | Some("decode" | "regular") => Role::Decode,
        Some(_) => Err(Failure::invalid("worker_type", "worker_type must be \"prefill\", \"decode\" or \"regular\""))?,
    };
    // A worker reports its own model and port, the link needs no API key, and labels steer nothing.
    for ignored in ["model_id", "bootstrap_port", "api_key", "labels"] {
        fields.tree(ignored)?;
    }
    fields.refuse_unknown("the body")?;
    change(&frontend, Operation::Add(role), &url).await
}

pub(crate) async fn remove(
    State(frontend): State<Arc<Frontend>>,
    Path(name): Path<String>,
) -> Result<impl IntoResponse, ApiError> {
    change(&frontend, Operation::Remove, &find(&frontend, &name).await?.url).await
}

/// The worker with this id or URL.
async fn find(frontend: &Frontend, name: &str) -> Result<WorkerStatus, ApiError> {
    let is_named = |worker: &WorkerStatus| worker.url == name.trim_end_matches('/') || id_of(&worker.url) == name;
    let worker = frontend.service.status().await.workers.into_iter().find(is_named);
    worker.ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "no worker has that id or URL; GET /workers lists them"))
}

async fn change(frontend: &Frontend, operation: Operation, url: &str) -> Result<impl IntoResponse + use<>, ApiError> {
    let url = frontend.service.operate(operation, Some(url)).await?.remove(0).url;
    let id = id_of(&url);
    let location = format!("/workers/{id}");
    let reply = json!({"status": "accepted", "worker_id": id, "url": url, "location": location, "message": ""});
    Ok((StatusCode::ACCEPTED, [(header::LOCATION, location)], Json(reply)))
}
