//! Errors in OpenAI's shape, or in Anthropic's for its clients.

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use baton_request::Failure;
use serde_json::{Value, json};

const TOO_LONG: &str = "context_length_exceeded";

/// An error as a client sees it.
#[derive(Clone)]
pub(crate) struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    /// OpenAI's `code`, where it does not follow from the status.
    code: Option<&'static str>,
    /// The `Retry-After` of a 429.
    retry_seconds: u64,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None, retry_seconds: 1 }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn retry_after(self, seconds: u64) -> Self {
        Self { retry_seconds: seconds, ..self }
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let code = match self.status {
            StatusCode::UNAUTHORIZED => Some("invalid_api_key".to_owned()),
            _ if self.code.is_some() => self.code.map(str::to_owned),
            status => status.canonical_reason().map(|reason| reason.to_lowercase().replace(' ', "_")),
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": code}})
    }

    pub fn to_anthropic_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        // This shape has no code. Claude Code looks for these words, and then compacts its conversation.
        let opening = if self.code == Some(TOO_LONG) { "prompt is too long: " } else { "" };
        let message = format!("{opening}{}", self.message);
        json!({"type": "error", "error": {"type": kind, "message": message, "param": self.param}})
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        let code = failure.is_too_long().then_some(TOO_LONG);
        match failure {
            Failure::Invalid { field, message } => {
                let param = Some(field).filter(|field| !field.is_empty());
                Self { param, code, ..Self::new(StatusCode::BAD_REQUEST, message) }
            }
            Failure::Overloaded(message) => Self::new(StatusCode::TOO_MANY_REQUESTS, message),
            Failure::Unavailable(message) => Self::new(StatusCode::SERVICE_UNAVAILABLE, message),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.to_json())).into_response();
        if self.status == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(self.retry_seconds));
        }
        response.extensions_mut().insert(self);
        response
    }
}

/// Gives Anthropic's clients their own shape of error, whichever guard or handler refused them.
pub(crate) async fn reshape(request: Request, next: Next) -> Response {
    let is_anthropic =
        request.uri().path().starts_with("/v1/messages") || request.headers().contains_key("anthropic-version");
    let mut response = next.run(request).await;
    if is_anthropic && let Some(error) = response.extensions_mut().remove::<ApiError>() {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = Body::from(error.to_anthropic_json().to_string());
    }
    response
}
