//! The routes that say what is served and how loaded it is, in OpenAI's and SGLang's shapes.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use baton_request::ModelCard;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::fields::shorten;
use crate::frontend::Frontend;
use crate::{WorkerStatus, model};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(crate) async fn models(State(frontend): State<Arc<Frontend>>) -> Result<Json<Value>, ApiError> {
    let card = model::card(&*frontend.service).await?;
    let (name, data) = (&card.name, [describe(&card)]);
    Ok(Json(json!({"object": "list", "data": data, "has_more": false, "first_id": name, "last_id": name})))
}

/// `/v1/models/{id}`. The slash in a hub name may be escaped or not.
pub(crate) async fn model(State(frontend): State<Arc<Frontend>>, uri: Uri) -> Result<Json<Value>, ApiError> {
    let card = model::card(&*frontend.service).await?;
    let id = percent_decode_str(uri.path().trim_start_matches("/v1/models/")).decode_utf8_lossy();
    if id.trim_matches('/') != card.name.trim_matches('/') {
        let message = format!("there is no model {:?}; this server has {:?}", shorten(&id), card.name);
        return Err(ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found"));
    }
    Ok(Json(describe(&card)))
}

/// The model, with OpenAI's fields, then vLLM's, then Anthropic's.
fn describe(card: &ModelCard) -> Value {
    json!({
        "id": card.name,
        "object": "model",
        "created": 0,
        "owned_by": "baton",
        "root": card.name,
        "max_model_len": card.context_length,
        "type": "model",
        "display_name": card.name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": card.context_length,
    })
}

pub(crate) async fn model_info(State(frontend): State<Arc<Frontend>>) -> Result<Json<Value>, ApiError> {
    let card = model::card(&*frontend.service).await?;
    let path = frontend.launch.get("model_path").cloned().unwrap_or_else(|| json!(card.name));
    Ok(Json(json!({"model_path": path, "tokenizer_path": path, "served_model_name": card.name, "is_generation": true})))
}

pub(crate) async fn server_info(State(frontend): State<Arc<Frontend>>) -> Result<Json<Value>, ApiError> {
    let card = model::card(&*frontend.service).await?;
    let workers = frontend.service.status().await.workers;
    let mut info = json!({
        "version": VERSION,
        "model_path": card.name,
        "served_model_name": card.name,
        "context_length": card.context_length,
        "dp_size": 1,
        "kv_events": null,
        "internal_states": workers.iter().map(load).collect::<Value>(),
    });
    frontend.launch.iter().for_each(|(name, value)| info[name] = value.clone());
    if let Some(worker) = workers.first().filter(|_| frontend.service.is_worker()) {
        info["disaggregation_mode"] = json!(worker.role);
        info["page_size"] = json!(worker.page_tokens());
        info["max_total_tokens"] = json!(worker.pages.total * worker.page_tokens());
    }
    Ok(Json(info))
}

pub(crate) async fn loads(State(frontend): State<Arc<Frontend>>) -> Json<Value> {
    let loads: Value = frontend.service.status().await.workers.iter().map(load).collect();
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Json(json!({"timestamp": now.as_secs_f64(), "version": VERSION, "loads": loads}))
}

/// `/get_load`, the older form of `/v1/loads`, which `sglang-router` 0.3 polls.
pub(crate) async fn get_load(State(frontend): State<Arc<Frontend>>) -> Json<Value> {
    let load = |worker: &WorkerStatus| {
        json!({
            "dp_rank": null,
            "num_reqs": worker.running + worker.waiting,
            "num_waiting_reqs": worker.waiting,
            "num_tokens": worker.pages.held * worker.page_tokens() + worker.waiting_tokens,
        })
    };
    Json(frontend.service.status().await.workers.iter().map(load).collect())
}

fn load(worker: &WorkerStatus) -> Value {
    let used = worker.pages.held * worker.page_tokens();
    json!({
        "dp_rank": 0,
        "num_running_reqs": worker.running,
        "num_waiting_reqs": worker.waiting,
        "num_used_tokens": used,
        "num_total_tokens": used + worker.waiting_tokens,
        "max_total_num_tokens": worker.pages.total * worker.page_tokens(),
        "token_usage": worker.pages.usage(),
        "gen_throughput": worker.tokens_per_second,
        "cache_hit_rate": worker.totals.hit_rate(),
    })
}
