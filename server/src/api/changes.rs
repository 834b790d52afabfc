//! The routes that change weights, adapters, memory and pausing, in SGLang's shapes.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{MethodRouter, post};
use axum::{Extension, Json};
use baton_budget::Share;
use baton_request::Failure;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::unsupported::refuse_settings;
use super::{check_adapter_name, check_id};
use crate::error::ApiError;
use crate::fields::{Fields, at_most, shorten};
use crate::frontend::Frontend;
use crate::{Memory, ModelChange, PauseMode, Service, Source, body};

const MAX_PATH_BYTES: usize = 4096;

/// Reads a route's body.
type Read = fn(&mut Fields) -> Result<ModelChange, Failure>;

/// Each route's paths, and how its body is read.
const ROUTES: [(&str, Read); 8] = [
    ("/update_weights_from_disk", read_weights),
    ("/update_weight_version", read_version),
    ("/load_lora_adapter /v1/load_lora_adapter", read_adapter),
    ("/unload_lora_adapter /v1/unload_lora_adapter", |fields| Ok(ModelChange::UnloadAdapter(read_name(fields)?))),
    ("/pause_generation", |fields| Ok(ModelChange::Pause(fields.get("mode")?.unwrap_or(PauseMode::Abort)))),
    ("/continue_generation", |fields| fields.flag("torch_empty_cache").map(|_| ModelChange::Continue)),
    ("/release_memory_occupation", |fields| read_tags(fields).map(ModelChange::Release)),
    ("/resume_memory_occupation", |fields| read_tags(fields).map(ModelChange::Resume)),
];

/// Each route's paths and its handler.
pub(crate) fn routes() -> impl Iterator<Item = (&'static str, MethodRouter<Arc<Frontend>>)> {
    let handler = |read| post(move |State(frontend), Extension(share), body| respond(frontend, share, body, read));
    ROUTES.into_iter().map(move |(paths, read)| (paths, handler(read)))
}

pub(crate) async fn only_from_disk() -> ApiError {
    ApiError::new(StatusCode::NOT_IMPLEMENTED, "weights are read from files; call /update_weights_from_disk")
}

/// A name for weights goes into logs and replies as it is.
pub fn check_version(field: &str, version: &str) -> Result<(), Failure> {
    check_id(field, version)
}

async fn respond(
    frontend: Arc<Frontend>,
    share: Share,
    body: Body,
    read: Read,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let body = body::read(body, &share).await?;
    let parse = || {
        let mut fields = if body.trim_ascii().is_empty() { Fields::default() } else { Fields::of_body(&body)? };
        let change = read(&mut fields)?;
        fields.refuse_unknown("the body").map(|()| change)
    };
    let made = match parse() {
        Ok(change) => make(&*frontend.service, change).await,
        Err(failure) => Err(failure),
    };
    Ok(match made {
        Ok(reply) => (StatusCode::OK, Json(reply)),
        Err(failure) => {
            let (message, mut reply) = (json!(failure.to_string()), ApiError::from(failure).to_json());
            (reply["success"], reply["error_message"], reply["message"]) = (json!(false), message.clone(), message);
            (StatusCode::BAD_REQUEST, Json(reply))
        }
    })
}

async fn make(service: &dyn Service, change: ModelChange) -> Result<Value, Failure> {
    if let ModelChange::UnloadAdapter(name) = &change
        && !loaded_adapters(service).await.contains_key(name)
    {
        return Err(Failure::invalid("lora_name", format!("no adapter named {:?} is loaded", shorten(name))));
    }
    let paused_requests = service.change(change.clone()).await?;
    let mut reply = json!({"success": true, "message": "", "num_paused_requests": paused_requests});
    match change {
        ModelChange::Weights { .. } => reply["weight_version"] = json!(super::info::weight_version(service).await),
        ModelChange::Version { version, .. } => reply["new_version"] = json!(version),
        ModelChange::LoadAdapter(..) | ModelChange::UnloadAdapter(_) => {
            (reply["error_message"], reply["loaded_adapters"]) = (json!(""), loaded_adapters(service).await.into());
        }
        _ => reply["status"] = json!("ok"),
    }
    Ok(reply)
}

/// The path of each adapter that any worker has, by name.
async fn loaded_adapters(service: &dyn Service) -> Map<String, Value> {
    let adapters = service.status().await.workers.into_iter().flat_map(|worker| worker.adapters);
    adapters.map(|(name, source)| (name, source.path.into())).collect()
}

fn required<'a, T: Deserialize<'a>>(fields: &mut Fields<'a>, name: &str) -> Result<T, Failure> {
    fields.get(name)?.ok_or_else(|| Failure::invalid(name, format!("{name} is required")))
}

fn read_source(fields: &mut Fields, name: &str) -> Result<Source, Failure> {
    let path: String = required(fields, name)?;
    at_most(name, path.len(), MAX_PATH_BYTES, "bytes").map(|()| Source { path, digest: None })
}

fn read_weights(fields: &mut Fields) -> Result<ModelChange, Failure> {
    refuse_settings(fields, &[("load_format", &[r#""gguf""#, r#""safetensors""#, r#""auto""#])])?;
    // No page can be stale, so nothing need be flushed. The others tune PyTorch, or are the trainer's own.
    for name in ["flush_cache", "is_async", "torch_empty_cache", "recapture_cuda_graph", "token_step"] {
        fields.tree(name)?;
    }
    let version: Option<String> = fields.get("weight_version")?;
    version.iter().try_for_each(|version| check_version("weight_version", version))?;
    let (aborts, pauses) = (fields.flag("abort_all_requests")?, fields.flag("keep_pause")?);
    Ok(ModelChange::Weights { source: read_source(fields, "model_path")?, version, aborts, pauses })
}

fn read_version(fields: &mut Fields) -> Result<ModelChange, Failure> {
    let version: String = required(fields, "new_version")?;
    check_version("new_version", &version)?;
    Ok(ModelChange::Version { version, aborts: fields.flag("abort_all_requests")? })
}

fn read_name(fields: &mut Fields) -> Result<String, Failure> {
    let name: String = required(fields, "lora_name")?;
    check_adapter_name("lora_name", &name).map(|()| name)
}

fn read_adapter(fields: &mut Fields) -> Result<ModelChange, Failure> {
    // Every adapter stays in memory until it is unloaded, and a new one always takes the place of its namesake.
    fields.flag("pinned")?;
    fields.flag("load_inplace")?;
    Ok(ModelChange::LoadAdapter(read_name(fields)?, read_source(fields, "lora_path")?))
}

fn read_tags(fields: &mut Fields) -> Result<Memory, Failure> {
    #[derive(Deserialize, PartialEq)]
    #[serde(rename_all = "snake_case")]
    enum Tag {
        Weights,
        KvCache,
        /// Graphs go with their weights.
        CudaGraph,
    }
    let tags: Vec<Tag> = fields.list("tags", 16)?;
    let has = |tag| tags.is_empty() || tags.contains(&tag);
    Ok(Memory { weights: has(Tag::Weights), kv_cache: has(Tag::KvCache) })
}
