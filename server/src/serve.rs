//! The listener, and the routes that do not generate.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router, middleware};
use baton_request::Failure;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::admin::{self, Right};
use crate::api::{Chat, Completions, Dialect, Native, generate, probe};
use crate::error::ApiError;
use crate::fields::shorten;
use crate::model::{self, ModelSlot};
use crate::{
    AdminKey, ClientLimits, ClusterStatus, ClusterVerdict, Scope, Service, Tenants, connections, link, operate,
    telemetry, tenants,
};

/// Bodies that are tokenized, or replies that are written, on other threads at once. It bounds their memory.
const LONG_JOBS: usize = 4;

/// How to serve.
#[derive(Clone, Default)]
pub struct Options {
    /// What a router must present to use a worker's link. Both derive it from the cluster secret.
    pub link_token: String,
    /// If there are any, every public route but `/health` and `/metrics` needs an API key.
    pub tenants: Option<Arc<Tenants>>,
    /// If there is one, only it may flush, verify, drain or switch a role.
    pub admin_key: Option<AdminKey>,
    /// On clients.
    pub limits: ClientLimits,
}

/// What handlers share.
pub(crate) struct Edge {
    pub service: Arc<dyn Service>,
    pub model: ModelSlot,
    pub long_jobs: Arc<Semaphore>,
    /// One for each choice that may be in progress, and how many there are in all.
    places: (Arc<Semaphore>, usize),
}

impl Edge {
    pub fn take_places(&self, choices: u32) -> Result<OwnedSemaphorePermit, Failure> {
        let (free, most) = &self.places;
        Arc::clone(free).try_acquire_many_owned(choices).map_err(|_| {
            let limit = format!("the server answers {most} choices at once (--max-concurrent-requests)");
            if choices as usize > *most {
                Failure::invalid("n", format!("{limit}, but the request has {choices}"))
            } else {
                Failure::Overloaded(format!("{limit}, and is full"))
            }
        })
    }
}

/// Serves HTTP until `shutdown` completes, and then until the replies in progress have ended. Dropping it cuts them off.
pub async fn serve(
    listener: TcpListener,
    service: Arc<dyn Service>,
    options: Options,
    shutdown: impl Future<Output = ()>,
) {
    tokio::select! {
        () = connections::serve(listener, routes(service, &options), options.limits, shutdown) => {}
        never = telemetry::keep_up() => never,
    }
}

fn routes(service: Arc<dyn Service>, options: &Options) -> Router {
    let link = service.is_worker().then(|| link::routes(Arc::clone(&service), &options.link_token));
    let places = (Arc::new(Semaphore::new(options.limits.choices)), options.limits.choices);
    let edge = Edge { service, model: ModelSlot::default(), long_jobs: Arc::new(Semaphore::new(LONG_JOBS)), places };
    let guarded = |right, route: MethodRouter<_>| {
        route.route_layer(middleware::from_fn_with_state(
            (right, options.admin_key, options.tenants.clone()),
            admin::guard,
        ))
    };
    Router::new()
        .route(Chat::ROUTE, post(generate::<Chat>))
        .route(Completions::ROUTE, post(generate::<Completions>))
        .route(Native::ROUTE, post(generate::<Native>).put(generate::<Native>))
        .route("/v1/models", get(models))
        .route("/probe", post(probe))
        // This guards the routes above it.
        .route_layer(middleware::from_fn_with_state(options.tenants.clone(), tenants::guard))
        .route("/status", guarded(Right::Look, get(status)))
        .route("/flush_cache", guarded(Right::Tidy, get(flush_cache).post(flush_cache)))
        .route("/verify", guarded(Right::Tidy, post(verify)))
        .route("/drain", guarded(Right::Operate, post(operate::drain)))
        .route("/pd_role_switch", guarded(Right::Operate, post(operate::switch_role)))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .with_state(Arc::new(edge))
        .merge(link.unwrap_or_default())
        .method_not_allowed_fallback(wrong_method)
        .fallback(no_route)
}

async fn models(State(edge): State<Arc<Edge>>) -> Result<Json<Value>, ApiError> {
    let card = model::card(&*edge.service).await?;
    let model = json!({
        "id": card.name,
        "object": "model",
        "created": 0,
        "owned_by": "baton",
        "root": card.name,
        "max_model_len": card.context_length,
    });
    Ok(Json(json!({"object": "list", "data": [model]})))
}

/// Loads the tokenizer too: without it nothing can be served, and whoever waited for health expects no more delay.
async fn health(State(edge): State<Arc<Edge>>) -> Result<(), ApiError> {
    let checks = async {
        edge.service.health().await?;
        edge.model.get(&*edge.service).await.map(drop)
    };
    checks.await.map_err(|failure| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, failure.to_string()))
}

async fn flush_cache(State(edge): State<Arc<Edge>>) -> Result<&'static str, ApiError> {
    edge.service.flush_cache().await?;
    Ok("Cache flushed.\n")
}

async fn verify(State(edge): State<Arc<Edge>>, uri: Uri) -> Result<Json<ClusterVerdict>, ApiError> {
    let storage = match uri.query().unwrap_or_default() {
        "" | "storage=true" => true,
        "storage=false" => false,
        _ => return Err(ApiError::new(StatusCode::BAD_REQUEST, "the query must be storage=true or storage=false")),
    };
    Ok(Json(edge.service.verify(Scope { memory: true, storage }).await?.into()))
}

async fn metrics() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], telemetry::render())
}

async fn status(State(edge): State<Arc<Edge>>) -> Json<ClusterStatus> {
    Json(edge.service.status().await)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}

async fn no_route(uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", shorten(uri.path())))
}
