//! The table of routes, with the permission that each needs, and the function that serves them.

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use axum::routing::{any, get, post};
use axum::{Router, middleware};
use baton_budget::Budget;
use serde_json::{Map, Value};
use tokio::net::TcpListener;

use crate::access::{self, AccessGuard, Permission};
use crate::api::{self, Chat, Completions, Endpoint, Native, admin, generate, info};
use crate::error::ApiError;
use crate::fields::shorten;
use crate::frontend::Frontend;
use crate::origins::{self, OriginGuard, Origins};
use crate::{ClientLimits, Keys, Service, connections, link, telemetry};

/// The server's settings.
#[derive(Clone, Default)]
pub struct Options {
    /// What a router must present to use a worker's link. Both derive it from the cluster secret.
    pub link_token: String,
    /// The API keys.
    pub keys: Keys,
    /// The web pages that may call, and the names that they may use.
    pub origins: Origins,
    /// The limits on clients.
    pub limits: ClientLimits,
    /// Whether `/metrics` has SGLang's names too.
    pub sglang_metrics: bool,
    /// How the process was started, for `/server_info`.
    pub launch: Map<String, Value>,
    /// The budget for work outside the model. A worker shares it with its frontend.
    pub budget: Budget,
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
        never = telemetry::run_upkeep() => never,
    }
}

fn routes(service: Arc<dyn Service>, options: Options, is_local: bool) -> Router {
    let Options { link_token, keys, origins, limits, sglang_metrics, launch, budget: _ } = options;
    let link = service.is_worker().then(|| link::routes(Arc::clone(&service), &link_token, &keys));
    // SGLang's router polls a worker's load routes with no key. On Baton's router they need one, because they call
    // every worker.
    let load = (!service.is_worker()).then_some(Permission::Inspect);
    let frontend = Frontend::new(service, launch, sglang_metrics, limits.choices);
    let table = [
        (Some(Permission::Generate), Chat::ROUTE, post(generate::<Chat>)),
        (Some(Permission::Generate), Completions::ROUTE, post(generate::<Completions>)),
        (Some(Permission::Generate), Native::ROUTE, post(generate::<Native>).put(generate::<Native>)),
        (Some(Permission::Generate), "/v1/models", get(info::models)),
        (Some(Permission::Generate), "/probe", post(api::probe)),
        (Some(Permission::Generate), "/tokenize /v1/tokenize", post(api::tokenize)),
        (Some(Permission::Generate), "/detokenize /v1/detokenize", post(api::detokenize)),
        (Some(Permission::Inspect), "/status", get(admin::status)),
        (Some(Permission::Inspect), "/explain", get(api::explain)),
        (Some(Permission::Inspect), "/server_info /get_server_info", get(info::server_info)),
        (Some(Permission::Inspect), "/model_info /get_model_info", get(info::model_info)),
        (Some(Permission::AbortOwn), "/abort_request", post(api::abort)),
        (Some(Permission::Flush), "/flush_cache", get(admin::flush_cache).post(admin::flush_cache)),
        (Some(Permission::Operate), "/verify", post(admin::verify)),
        (Some(Permission::Operate), "/drain", post(admin::drain)),
        (Some(Permission::Operate), "/pd_role_switch", post(admin::switch_role)),
        (None, "/health /health_generate", get(admin::health)),
        (None, "/metrics", get(admin::metrics)),
        (load, "/get_load", get(info::get_load)),
        (load, "/v1/loads", get(info::loads)),
        (None, "/hicache/storage-backend /hicache/storage-backend/clear", any(admin::fixed_storage)),
    ];
    let mut router = Router::new();
    for (permission, paths, mut route) in table {
        if let Some(permission) = permission {
            let guard = AccessGuard { keys: keys.clone(), permission, is_local };
            route = route.route_layer(middleware::from_fn_with_state(guard, access::guard));
        }
        router = paths.split(' ').fold(router, |router, path| router.route(path, route.clone()));
    }
    let router = router.with_state(Arc::new(frontend)).merge(link.unwrap_or_default());
    let guard = middleware::from_fn_with_state(Arc::new(OriginGuard { origins, is_local }), origins::guard);
    // The origin guard wraps the whole router, so it runs before a route or a method is matched.
    Router::new().fallback_service(router.method_not_allowed_fallback(wrong_method).fallback(no_route)).layer(guard)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}

async fn no_route(uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", shorten(uri.path())))
}
