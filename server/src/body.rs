//! Reads a request's body within limits of size and time.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use baton_budget::{Hold, MemoryPool, Share};
use futures_util::StreamExt;
use tokio::time::{Instant, timeout, timeout_at};

use crate::error::ApiError;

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

/// Reads and drops the rest of a refused body. Most clients read only after they have written everything, so closing at
/// once would show them a reset in place of the error.
pub(crate) fn discard(mut rest: BodyDataStream) {
    tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = rest.next().await {} }));
}

fn too_large(rest: BodyDataStream) -> ApiError {
    discard(rest);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is larger than {} MiB", MAX_BODY_BYTES >> 20))
}
