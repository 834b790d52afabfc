//! The table of routes, with the permission that each needs, and the function that serves them.

use std::sync::Arc;

use axum::routing::{any, get, post};
use axum::{Router, middleware};
use tokio::net::TcpListener;

use crate::access::{self, AccessGuard, Permission};
use crate::api::{
    self, Chat, Completions, Endpoint, Messages, Native, Responses, admin, changes, count_tokens, generate, info,
    stored, workers,
};
use crate::frontend::Frontend;
use crate::origins::{self, OriginGuard};
use crate::{Options, Service, body, connections, error, link, paths, telemetry};

/// Serves HTTP until `shutdown` completes, and then until the replies in progress have ended. Dropping it cuts them off.
pub async fn serve(
    listener: TcpListener,
    service: Arc<dyn Service>,
    options: Options,
    shutdown: impl Future<Output = ()>,
) {
    let is_local = listener.local_addr().is_ok_and(|address| address.ip().to_canonical().is_loopback());
    let Options { limits, budget, tls, traces, .. } = options.clone();
    tokio::select! {
        () = connections::serve(listener, tls, routes(service, options, is_local), limits, budget, shutdown) => {}
        never = telemetry::run_upkeep() => never,
    }
    if let Some(traces) = traces {
        traces.flush().await;
    }
}

fn routes(service: Arc<dyn Service>, options: Options, is_local: bool) -> Router {
    let Options { link_token, keys, origins, .. } = options.clone();
    let frontend = Frontend::new(Arc::clone(&service), options);
    let link = service.is_worker().then(|| link::routes(&frontend, &link_token));
    // SGLang's router polls a worker's load routes with no key. On Baton's router they need one, because they call
    // every worker.
    let load = (!service.is_worker()).then_some(Permission::Inspect);
    let table = [
        (Some(Permission::Generate), Chat::ROUTE, post(generate::<Chat>)),
        (Some(Permission::Generate), Completions::ROUTE, post(generate::<Completions>)),
        (Some(Permission::Generate), Native::ROUTE, post(generate::<Native>).put(generate::<Native>)),
        (Some(Permission::Generate), Responses::ROUTE, post(generate::<Responses>)),
        (Some(Permission::Generate), "/v1/responses/input_tokens", post(count_tokens::<Responses>)),
        (Some(Permission::Generate), "/v1/responses/{id}", get(stored::retrieve).delete(stored::delete)),
        (Some(Permission::Generate), Messages::ROUTE, post(generate::<Messages>)),
        (Some(Permission::Generate), "/v1/messages/count_tokens", post(count_tokens::<Messages>)),
        (Some(Permission::Generate), "/v1/models", get(info::models)),
        (Some(Permission::Generate), "/v1/models/{*id}", get(info::model)),
        (Some(Permission::Generate), "/probe", post(api::probe)),
        (Some(Permission::Generate), "/tokenize /v1/tokenize", post(api::tokenize)),
        (Some(Permission::Generate), "/detokenize /v1/detokenize", post(api::detokenize)),
        (Some(Permission::Inspect), "/status", get(admin::status)),
        (Some(Permission::Inspect), "/explain", get(api::explain)),
        (Some(Permission::Inspect), "/server_info /get_server_info", get(info::server_info)),
        (Some(Permission::Inspect), "/model_info /get_model_info", get(info::model_info)),
        (Some(Permission::Inspect), "/get_weight_version /weight_version", get(info::get_weight_version)),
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
        (None, "/update_weights_from_tensor /update_weights_from_distributed", any(changes::only_from_disk)),
        (None, "/init_weights_update_group /update_weights_from_ipc", any(changes::only_from_disk)),
    ];
    let table =
        table.into_iter().chain(changes::routes().map(|(paths, route)| (Some(Permission::Operate), paths, route)));
    let routers_own = [
        (Some(Permission::Operate), "/workers", get(workers::list).post(workers::add)),
        (Some(Permission::Operate), "/workers/{id}", get(workers::show).delete(workers::remove)),
    ];
    let mut router = Router::new();
    for (permission, paths, mut route) in table.chain(routers_own.into_iter().filter(|_| link.is_none())) {
        if let Some(permission) = permission {
            let guard = AccessGuard { keys: keys.clone(), permission, is_local };
            route = route.route_layer(middleware::from_fn_with_state(guard, access::guard));
        }
        router = paths.split(' ').fold(router, |router, path| router.route(path, route.clone()));
    }
    let router = router.with_state(Arc::new(frontend)).merge(link.unwrap_or_default());
    let guard = middleware::from_fn_with_state(Arc::new(OriginGuard { origins, is_local }), origins::guard);
    // These layers wrap the whole router, so they run before a route or a method is matched. The last runs first.
    Router::new()
        .fallback_service(router.method_not_allowed_fallback(paths::wrong_method).fallback(paths::no_route))
        .layer(middleware::map_request(body::refuse_encoded))
        .layer(guard)
        .layer(middleware::from_fn(error::reshape))
        .layer(middleware::map_request(paths::tidy))
}
