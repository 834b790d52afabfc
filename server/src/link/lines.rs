//! A body that is a stream of JSON values, one a line.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::LinkError;

/// Values that are ready together share a write, up to about this size.
const WRITE_BYTES: usize = 16 << 10;

pub(super) fn respond(values: impl Stream<Item: Serialize + Send> + Send + Unpin + 'static) -> Response {
    let writes = stream::unfold(values.fuse(), |mut values| async {
        let mut lines = Vec::with_capacity(128);
        let mut next = Some(values.next().await?);
        while let Some(value) = next {
            serde_json::to_writer(&mut lines, &value).expect("plain data can be written to memory");
            lines.push(b'\n');
            next = if lines.len() < WRITE_BYTES { values.next().now_or_never().flatten() } else { None };
        }
        // A stream that always has output ready must not starve the thread's other tasks.
        if lines.len() >= WRITE_BYTES {
            tokio::task::yield_now().await;
        }
        Some((Ok::<_, Infallible>(lines), values))
    });
    ([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(writes)).into_response()
}

pub(super) struct Lines {
    chunks: BoxStream<'static, reqwest::Result<Bytes>>,
    /// `buffer[start..]` is unread, and `buffer[start..searched]` has no end of line.
    buffer: Vec<u8>,
    start: usize,
    searched: usize,
}

impl Lines {
    pub fn new(response: reqwest::Response) -> Self {
        Self { chunks: response.bytes_stream().boxed(), buffer: Vec::new(), start: 0, searched: 0 }
    }

    /// The end of the body is an error, because a reader knows from the values when to stop.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T, LinkError> {
        loop {
            if let Some(length) = self.buffer[self.searched..].iter().position(|&byte| byte == b'\n') {
                self.searched += length + 1;
                let line = &self.buffer[std::mem::replace(&mut self.start, self.searched)..self.searched];
                return serde_json::from_slice(line).map_err(|error| LinkError::Incompatible(error.to_string()));
            }
            self.buffer.drain(..std::mem::take(&mut self.start));
            self.searched = self.buffer.len();
            // One long line must not cost its size for the life of the stream.
            self.buffer.shrink_to(WRITE_BYTES.max(4 * self.searched));
            let chunk = self.chunks.next().await;
            self.buffer.extend_from_slice(&chunk.ok_or_else(|| LinkError::Lost("it hung up".into()))??);
        }
    }
}
