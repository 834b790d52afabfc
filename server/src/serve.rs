//! The listener and its routes.

use std::sync::Arc;

use axum::routing::get;
use tokio::net::TcpListener;

use crate::{Service, telemetry};

/// How to serve.
#[derive(Clone, Default)]
pub struct Options {
    /// What a router must present to use a worker's link. Both derive it from the cluster secret.
    pub link_token: String,
}

/// Serves HTTP until `shutdown` completes.
pub async fn serve(
    listener: TcpListener,
    service: Arc<dyn Service>,
    _options: Options,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> std::io::Result<()> {
    let routes = axum::Router::new()
        .route("/status", get(|| async move { axum::Json(service.status().await) }))
        .route("/metrics", get(|| async { telemetry::render() }));
    tokio::select! {
        result = axum::serve(listener, routes).with_graceful_shutdown(shutdown) => result,
        never = telemetry::keep_up() => never,
    }
}
