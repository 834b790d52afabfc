//! Paths as clients make them, by joining a base URL to a route.

use axum::extract::Request;
use axum::http::{Method, StatusCode, Uri};

use crate::body;
use crate::error::ApiError;
use crate::fields::shorten;

/// The routes that clients join to a base URL, which users give with or without `/v1`.
const JOINED: [&str; 5] = ["/chat/completions", "/completions", "/responses", "/messages", "/models"];

/// Drops doubled and final slashes from a path under `/v1/`. Other paths stay exact, because a proxy may guard an
/// operator's route by its path.
pub(crate) async fn tidy(mut request: Request) -> Request {
    let (path, query) = (request.uri().path(), request.uri().query());
    if path.contains("//") || path.ends_with('/') {
        let path: String = path.split('/').filter(|part| !part.is_empty()).flat_map(|part| ["/", part]).collect();
        if path.starts_with("/v1/")
            && let Ok(uri) = query.map_or(path.clone(), |query| format!("{path}?{query}")).parse()
        {
            *request.uri_mut() = uri;
        }
    }
    request
}

pub(crate) async fn wrong_method(method: Method, uri: Uri, request: Request) -> ApiError {
    body::discard(request.into_body().into_data_stream());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", shorten(uri.path())))
}

pub(crate) async fn no_route(uri: Uri, request: Request) -> ApiError {
    body::discard(request.into_body().into_data_stream());
    let meant = JOINED.iter().find(|route| uri.path().ends_with(**route));
    let advice = meant.map(|route| format!("; for /v1{route}, correct the client's base URL")).unwrap_or_default();
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}{advice}", shorten(uri.path())))
}
