//! The listener, and the routes that do not generate.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::IntoResponse;
use axum::routing::{any, get, post};
use axum::{Json, Router, middleware};
use baton_budget::Budget;
use baton_request::Failure;
use serde_json::{Map, Value};
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::access::{self, Guard, Right};
use crate::api::{self, Chat, Completions, Dialect, Native, generate};
use crate::error::ApiError;
use crate::fields::shorten;
use crate::journal::Journal;
use crate::model::ModelSlot;
use crate::origins::{self, OriginGuard, Origins};
use crate::{
    ClientLimits, ClusterStatus, ClusterVerdict, Keys, Scope, Service, connections, info, link, operate, telemetry,
};

/// How to serve.
#[derive(Clone, Default)]
pub struct Options {
    /// What a router must present to use a worker's link. Both derive it from the cluster secret.
    pub link_token: String,
    /// Who may call.
    pub keys: Keys,
    /// The web pages that may call, and the names that they may use.
    pub origins: Origins,
    /// On clients.
    pub limits: ClientLimits,
    /// Whether `/metrics` has SGLang's names too.
    pub sglang_metrics: bool,
    /// How the process was started, for `/server_info`.
    pub launch: Map<String, Value>,
    /// For work outside the model. A worker shares it with the edge.
    pub budget: Budget,
}

/// What handlers share.
pub(crate) struct Edge {
    pub service: Arc<dyn Service>,
    pub model: ModelSlot,
    pub journal: Journal,
    pub launch: Map<String, Value>,
    sglang_metrics: bool,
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
    let is_local = listener.local_addr().is_ok_and(|address| address.ip().to_canonical().is_loopback());
    let (limits, budget) = (options.limits, options.budget.clone());
    tokio::select! {
        () = connections::serve(listener, routes(service, options, is_local), limits, budget, shutdown) => {}
        never = telemetry::keep_up() => never,
    }
}

fn routes(service: Arc<dyn Service>, options: Options, is_local: bool) -> Router {
    let Options { link_token, keys, origins, limits, sglang_metrics, launch, budget: _ } = options;
    let link = service.is_worker().then(|| link::routes(Arc::clone(&service), &link_token, &keys));
    // SGLang's router polls a worker's with no key. Our router's would let anybody make it call every worker.
    let load = (!service.is_worker()).then_some(Right::Look);
    let places = (Arc::new(Semaphore::new(limits.choices)), limits.choices);
    let (model, journal) = (ModelSlot::default(), Journal::default());
    let edge = Edge { service, model, journal, launch, sglang_metrics, places };
    let table = [
        (Some(Right::Generate), Chat::ROUTE, post(generate::<Chat>)),
        (Some(Right::Generate), Completions::ROUTE, post(generate::<Completions>)),
        (Some(Right::Generate), Native::ROUTE, post(generate::<Native>).put(generate::<Native>)),
        (Some(Right::Generate), "/v1/models", get(info::models)),
        (Some(Right::Generate), "/probe", post(api::probe)),
        (Some(Right::Generate), "/tokenize /v1/tokenize", post(api::tokenize)),
        (Some(Right::Generate), "/detokenize /v1/detokenize", post(api::detokenize)),
        (Some(Right::Look), "/status", get(status)),
        (Some(Right::Look), "/explain", get(api::explain)),
        (Some(Right::Look), "/server_info /get_server_info", get(info::server_info)),
        (Some(Right::Look), "/model_info /get_model_info", get(info::model_info)),
        (Some(Right::Own), "/abort_request", post(api::abort)),
        (Some(Right::Tidy), "/flush_cache", get(flush_cache).post(flush_cache)),
        (Some(Right::Operate), "/verify", post(verify)),
        (Some(Right::Operate), "/drain", post(operate::drain)),
        (Some(Right::Operate), "/pd_role_switch", post(operate::switch_role)),
        (None, "/health /health_generate", get(health)),
        (None, "/metrics", get(metrics)),
        (load, "/get_load", get(info::get_load)),
        (load, "/v1/loads", get(info::loads)),
        (None, "/hicache/storage-backend /hicache/storage-backend/clear", any(fixed_storage)),
    ];
    let mut router = Router::new();
    for (right, paths, mut route) in table {
        if let Some(right) = right {
            let guard = Guard { keys: keys.clone(), right, is_local };
            route = route.route_layer(middleware::from_fn_with_state(guard, access::guard));
        }
        router = paths.split(' ').fold(router, |router, path| router.route(path, route.clone()));
    }
    let router = router.with_state(Arc::new(edge)).merge(link.unwrap_or_default());
    let guard = middleware::from_fn_with_state(Arc::new(OriginGuard { origins, is_local }), origins::guard);
    // Around the whole router, so that it comes before the choice of a route or of a method.
    Router::new().fallback_service(router.method_not_allowed_fallback(wrong_method).fallback(no_route)).layer(guard)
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

async fn metrics(State(edge): State<Arc<Edge>>) -> impl IntoResponse {
    metrics::counter!("baton_log_lines_dropped_total").absolute(baton_budget::stderr::dropped());
    let mut text = telemetry::render();
    if let Some(card) = edge.service.card().filter(|_| edge.sglang_metrics) {
        let worker = if edge.service.is_worker() { edge.service.status().await.workers.pop() } else { None };
        text += &telemetry::sglang::render(&text, &card.name, worker.as_ref());
    }
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

async fn status(State(edge): State<Arc<Edge>>) -> Json<ClusterStatus> {
    Json(edge.service.status().await)
}

async fn fixed_storage() -> ApiError {
    ApiError::new(StatusCode::NOT_IMPLEMENTED, "L3 is set at the start, by --hicache-storage, and no route empties it")
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}

async fn no_route(uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", shorten(uri.path())))
}
