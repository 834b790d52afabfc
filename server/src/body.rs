//! Reads a request's body within limits of size and time.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::timeout;

use crate::error::ApiError;

const MAX_BODY_BYTES: usize = 8 << 20;
/// The longest that a client may fall silent in the middle of a body.
const MAX_SILENCE: Duration = Duration::from_secs(30);
const LINGER: Duration = Duration::from_secs(5);

pub(crate) async fn read(body: Body) -> Result<Vec<u8>, ApiError> {
    let declared = body.size_hint().lower();
    let mut chunks = body.into_data_stream();
    if declared > MAX_BODY_BYTES as u64 {
        return Err(too_large(chunks));
    }
    let mut bytes = Vec::with_capacity(declared as usize);
    let silent = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the rest of the body did not arrive");
    while let Some(chunk) = timeout(MAX_SILENCE, chunks.next()).await.map_err(silent)? {
        let chunk = chunk.map_err(|e| ApiError::new(StatusCode::BAD_REQUEST, format!("the body broke off: {e}")))?;
        if bytes.len() + chunk.len() > MAX_BODY_BYTES {
            return Err(too_large(chunks));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

/// Most clients read only after writing everything, so closing at once would show them a reset and not the reason.
pub(crate) fn discard(mut rest: BodyDataStream) {
    tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = rest.next().await {} }));
}

fn too_large(rest: BodyDataStream) -> ApiError {
    discard(rest);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is larger than {} MiB", MAX_BODY_BYTES >> 20))
}
