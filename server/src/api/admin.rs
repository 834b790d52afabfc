//! The routes for operators: health, status, metrics, flushing, verifying, draining and role switches.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, Uri, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use baton_budget::Share;
use baton_request::Failure;
use serde_json::{Value, json};

use crate::edge::Edge;
use crate::error::ApiError;
use crate::fields::Fields;
use crate::{ClusterStatus, Operation, OperationResult, VerifyReport, VerifyScope, body, telemetry};

/// `/health` loads the tokenizer too. Nothing can be served without it, and a client that waited for health expects no
/// further delay.
pub(crate) async fn health(State(edge): State<Arc<Edge>>) -> Result<(), ApiError> {
    let checks = async {
        edge.service.health().await?;
        edge.model.get(&*edge.service).await.map(drop)
    };
    checks.await.map_err(|failure| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, failure.to_string()))
}

pub(crate) async fn flush_cache(State(edge): State<Arc<Edge>>) -> Result<&'static str, ApiError> {
    edge.service.flush_cache().await?;
    Ok("Cache flushed.\n")
}

pub(crate) async fn verify(State(edge): State<Arc<Edge>>, uri: Uri) -> Result<Json<VerifyReport>, ApiError> {
    let storage = match uri.query().unwrap_or_default() {
        "" | "storage=true" => true,
        "storage=false" => false,
        _ => return Err(ApiError::new(StatusCode::BAD_REQUEST, "the query must be storage=true or storage=false")),
    };
    Ok(Json(edge.service.verify(VerifyScope { memory: true, storage }).await?.into()))
}

pub(crate) async fn metrics(State(edge): State<Arc<Edge>>) -> impl IntoResponse {
    metrics::counter!("baton_log_lines_dropped_total").absolute(baton_budget::stderr::dropped());
    let mut text = telemetry::render();
    if let Some(card) = edge.service.card().filter(|_| edge.sglang_metrics) {
        let worker = if edge.service.is_worker() { edge.service.status().await.workers.pop() } else { None };
        text += &telemetry::sglang::render(&text, &card.name, worker.as_ref());
    }
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

pub(crate) async fn status(State(edge): State<Arc<Edge>>) -> Json<ClusterStatus> {
    Json(edge.service.status().await)
}

pub(crate) async fn fixed_storage() -> ApiError {
    ApiError::new(StatusCode::NOT_IMPLEMENTED, "L3 is set at the start, by --hicache-storage, and no route empties it")
}

pub(crate) async fn drain(
    State(edge): State<Arc<Edge>>,
    Extension(share): Extension<Share>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let read = |fields: &mut Fields| Ok(if fields.flag("undo")? { Operation::Undrain } else { Operation::Drain });
    Ok(Json(json!({"workers": operate(&edge, &share, body, read).await?})))
}

/// The route and the first four fields of its reply are SGLang's.
pub(crate) async fn switch_role(
    State(edge): State<Arc<Edge>>,
    Extension(share): Extension<Share>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let read = |fields: &mut Fields| {
        fields.refuse(&["prepare_only"])?;
        // SGLang's fields, which are ignored: in either role, graphs are captured at the first step of each size.
        fields.tree("decode_cuda_graph_bs")?;
        fields.tree("decode_cuda_graph_memory_gb")?;
        let missing = || Failure::invalid("new_role", "new_role must be \"prefill\" or \"decode\"");
        fields.get("new_role")?.map(Operation::Switch).ok_or_else(missing)
    };
    let workers = operate(&edge, &share, body, read).await?;
    let (old_role, new_role) = workers.first().map(|first| (first.old_role, first.new_role)).unzip();
    Ok(Json(json!({"success": true, "message": "", "old_role": old_role, "new_role": new_role, "workers": workers})))
}

async fn operate(
    edge: &Edge,
    share: &Share,
    body: Body,
    read: impl FnOnce(&mut Fields) -> Result<Operation, Failure>,
) -> Result<Vec<OperationResult>, ApiError> {
    let body = body::read(body, share).await?;
    let mut fields = if body.trim_ascii().is_empty() { Fields::default() } else { Fields::of_body(&body)? };
    let (operation, worker) = (read(&mut fields)?, fields.get::<String>("worker")?);
    // A misspelt `worker` must not mean all of them.
    fields.refuse_unknown("the body")?;
    Ok(edge.service.operate(operation, worker.as_deref()).await?)
}
