//! Reads a request's body within limits of size and time.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use baton_budget::{Hold, MemoryPool, Share};
use futures_util::StreamExt;
use tokio::time::{Instant, timeout, timeout_at};

use crate::error::ApiError;
use crate::fields::shorten;

const MAX_BODY_BYTES: usize = 8 << 20;
/// The longest that a client may fall silent in the middle of a body.
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// After [`MAX_SILENCE`], a body must have kept up this rate.
const MIN_BYTES_PER_SECOND: usize = 8 << 10;
const LINGER: Duration = Duration::from_secs(5);

/// A body in memory. It counts against its client's budget.
pub(crate) struct BufferedBody {
    bytes: Vec<u8>,
    memory: Hold,
}

impl std::ops::Deref for BufferedBody {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

pub(crate) async fn read(body: Body, share: &Share) -> Result<BufferedBody, ApiError> {
    let (declared, began) = (body.size_hint().lower(), Instant::now());
    let mut chunks = body.into_data_stream();
    if declared > MAX_BODY_BYTES as u64 {
        return Err(too_large(chunks));
    }
    let mut buffered =
        BufferedBody { bytes: Vec::with_capacity(declared as usize), memory: share.hold(MemoryPool::Bodies) };
    loop {
        let earned = Duration::from_secs((buffered.len() / MIN_BYTES_PER_SECOND) as u64);
        let next = timeout_at(Instant::now().min(began + earned) + MAX_SILENCE, chunks.next()).await;
        let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the rest of the body did not arrive in time");
        let Some(chunk) = next.map_err(late)? else { return Ok(buffered) };
        let chunk = chunk.map_err(|e| ApiError::new(StatusCode::BAD_REQUEST, format!("the body broke off: {e}")))?;
        let size = buffered.len() + chunk.len();
        if size > MAX_BODY_BYTES {
            return Err(too_large(chunks));
        }
        if let Err(failure) = buffered.memory.grow(chunk.len()) {
            discard(chunks);
            return Err(failure.into());
        }
        buffered.bytes.extend_from_slice(&chunk);
    }
}

/// Refuses a compressed body by the name of its encoding. It would otherwise be reported as malformed JSON.
pub(crate) async fn refuse_encoded(request: Request) -> Result<Request, Response> {
    let encodings = request.headers().get_all(header::CONTENT_ENCODING).iter();
    let mut encodings = encodings.map(|name| name.to_str().unwrap_or("?").to_ascii_lowercase());
    // Some clients put the character set here.
    let Some(name) = encodings.find(|name| !matches!(name.as_str(), "" | "identity" | "utf-8" | "utf8")) else {
        return Ok(request);
    };
    discard(request.into_body().into_data_stream());
    let message = format!("Content-Encoding {:?} is not supported; send the body uncompressed", shorten(&name));
    let error = ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message);
    Err(([(header::ACCEPT_ENCODING, "identity")], error).into_response())
}

/// Reads and drops the rest of a refused body. Most clients read only after they have written everything, so closing at
/// once would show them a reset in place of the error.
pub(crate) fn discard(mut rest: BodyDataStream) {
    tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = rest.next().await {} }));
}

fn too_large(rest: BodyDataStream) -> ApiError {
    discard(rest);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is larger than {} MiB", MAX_BODY_BYTES >> 20))
}
