//! The routes that say what is served and how loaded it is, in OpenAI's and SGLang's shapes.

use std::collections::BTreeSet;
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
use crate::{Service, WorkerStatus, model};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(crate) async fn models(State(frontend): State<Arc<Frontend>>) -> Result<Json<Value>, ApiError> {
    let card = model::card(&*frontend.service).await?;
    let data = describe_all(&card, &*frontend.service);
    let [first, last] = [&data[0], &data[data.len() - 1]].map(|model| &model["id"]);
    Ok(Json(json!({"object": "list", "data": data, "has_more": false, "first_id": first, "last_id": last})))
}

/// `/v1/models/{id}`. The slash in a hub name may be escaped or not.
pub(crate) async fn model(State(frontend): State<Arc<Frontend>>, uri: Uri) -> Result<Json<Value>, ApiError> {
    let card = model::card(&*frontend.service).await?;
    let id = percent_decode_str(uri.path().trim_start_matches("/v1/models/")).decode_utf8_lossy();
    let is_named = |model: &Value| model["id"].as_str().is_some_and(|it| it.trim_matches('/') == id.trim_matches('/'));
    describe_all(&card, &*frontend.service).into_iter().find(is_named).map(Json).ok_or_else(|| {
        let message = format!("there is no model {:?}; this server has {:?}", shorten(&id), card.name);
        ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found")
    })
}

/// The model, and then the model with each adapter.
fn describe_all(card: &ModelCard, service: &dyn Service) -> Vec<Value> {
    let adapted = |name| {
        let mut model = describe(card, &format!("{}:{name}", card.name));
        model["parent"] = json!(card.name);
        model
    };
    [describe(card, &card.name)].into_iter().chain(service.adapters().into_iter().map(adapted)).collect()
}

/// The model, with OpenAI's fields, then vLLM's, then Anthropic's.
fn describe(card: &ModelCard, id: &str) -> Value {
    json!({
        "id": id,
        "object": "model",
        "created": 0,
        "owned_by": "baton",
        "root": card.name,
        "max_model_len": card.context_length,
        "type": "model",
        "display_name": id,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": card.context_length,
    })
}

pub(crate) async fn model_info(State(frontend): State<Arc<Frontend>>) -> Result<Json<Value>, ApiError> {
    let card = model::card(&*frontend.service).await?;
    let path = frontend.launch.get("model_path").cloned().unwrap_or_else(|| json!(card.name));
    Ok(Json(json!({
        "model_path": path,
        "tokenizer_path": path,
        "served_model_name": card.name,
        "is_generation": true,
        "weight_version": weight_version(&*frontend.service).await,
    })))
}

pub(crate) async fn get_weight_version(State(frontend): State<Arc<Frontend>>) -> Json<Value> {
    Json(json!({"weight_version": weight_version(&*frontend.service).await}))
}

/// The name of the weights that new requests get, if the healthy workers agree on one.
pub(super) async fn weight_version(service: &dyn Service) -> Option<String> {
    let workers = service.status().await.workers.into_iter().filter(|worker| worker.healthy);
    let mut versions = BTreeSet::from_iter(workers.map(|worker| worker.weight_version));
    versions.pop_first().filter(|_| versions.is_empty())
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
