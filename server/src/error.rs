//! Errors in OpenAI's shape.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use baton_request::Failure;
use serde_json::{Value, json};

/// An error as a client sees it.
pub(crate) struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    /// OpenAI's `code`, where it does not follow from the status.
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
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
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        let code = failure.is_too_long().then_some("context_length_exceeded");
        match failure {
            Failure::Invalid { field, message } => {
                let param = Some(field).filter(|field| !field.is_empty());
                Self { status: StatusCode::BAD_REQUEST, message, param, code }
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
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
