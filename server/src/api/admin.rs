//! The routes for operators: health, status, metrics, flushing, verifying, draining and role switches.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use baton_budget::Share;
use baton_request::Failure;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::fields::Fields;
use crate::frontend::Frontend;
use crate::{ClusterStatus, Operation, OperationResult, VerifyReport, VerifyScope, body, telemetry};

/// `/health` loads the tokenizer too. Nothing can be served without it, and a client that waited for health expects no
/// further delay.
pub(crate) async fn health(State(frontend): State<Arc<Frontend>>) -> Result<(), ApiError> {
    let checks = async {
        frontend.service.health().await?;
        frontend.model.get(&*frontend.service).await.map(drop)
    };
    checks.await.map_err(|failure| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, failure.to_string()))
}

pub(crate) async fn flush_cache(State(frontend): State<Arc<Frontend>>) -> Result<&'static str, ApiError> {
    frontend.service.flush_cache().await?;
    Ok("Cache flushed.\n")
}

pub(crate) async fn verify(State(frontend): State<Arc<Frontend>>, uri: Uri) -> Result<Json<VerifyReport>, ApiError> {
    let storage = match uri.query().unwrap_or_default() {
        "" | "storage=true" => true,
        "storage=false" => false,
        _ => return Err(ApiError::new(StatusCode::BAD_REQUEST, "the query must be storage=true or storage=false")),
    };
    Ok(Json(frontend.service.verify(VerifyScope { memory: true, storage }).await?.into()))
}

pub(crate) async fn metrics(State(frontend): State<Arc<Frontend>>, headers: HeaderMap) -> impl IntoResponse {
    metrics::counter!("baton_log_lines_dropped_total").absolute(baton_budget::stderr::dropped());
    let mut text = telemetry::render();
    if let Some(card) = frontend.service.card().filter(|_| frontend.sglang_metrics) {
        let worker = if frontend.service.is_worker() { frontend.service.status().await.workers.pop() } else { None };
        text += &telemetry::sglang::render(&text, &card.name, worker.as_ref());
    }
    text += &frontend.accounts.render(&frontend.keys.observer(&headers));
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

pub(crate) async fn status(State(frontend): State<Arc<Frontend>>) -> Json<ClusterStatus> {
    Json(frontend.service.status().await)
}

pub(crate) async fn fixed_storage() -> ApiError {
    ApiError::new(StatusCode::NOT_IMPLEMENTED, "L3 is set at the start, by --hicache-storage, and no route empties it")
}

pub(crate) async fn drain(
    State(frontend): State<Arc<Frontend>>,
    Extension(share): Extension<Share>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let read = |fields: &mut Fields| Ok(if fields.flag("undo")? { Operation::Undrain } else { Operation::Drain });
    Ok(Json(json!({"workers": operate(&frontend, &share, body, read).await?})))
}

/// The route and the first four fields of its reply are SGLang's.
pub(crate) async fn switch_role(
    State(frontend): State<Arc<Frontend>>,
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
    let workers = operate(&frontend, &share, body, read).await?;
    let (old_role, new_role) = workers.first().map(|first| (first.old_role, first.new_role)).unzip();
    Ok(Json(json!({"success": true, "message": "", "old_role": old_role, "new_role": new_role, "workers": workers})))
}

async fn operate(
    frontend: &Frontend,
    share: &Share,
    body: Body,
    read: impl FnOnce(&mut Fields) -> Result<Operation, Failure>,
) -> Result<Vec<OperationResult>, ApiError> {
    let body = body::read(body, share).await?;
    let mut fields = if body.trim_ascii().is_empty() { Fields::default() } else { Fields::of_body(&body)? };
    let (operation, worker) = (read(&mut fields)?, fields.get::<String>("worker")?);
    // A misspelt `worker` must not mean all of them.
    fields.refuse_unknown("the body")?;
    Ok(frontend.service.operate(operation, worker.as_deref()).await?)
}
