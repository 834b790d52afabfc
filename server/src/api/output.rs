//! Writes replies as JSON. A large one is written by a job, only as fast as its client reads, and is never whole in memory.

use std::io::{self, Write};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use baton_budget::Share;
use baton_request::Request;
use futures_util::stream;
use serde::{Serialize, Serializer};

use crate::choice::{Choice, Cursor};

/// Output up to this size is written on the runtime's own thread: that takes about as long as waking another.
pub(super) const INLINE_BYTES: usize = 64 << 10;
/// The rough size in JSON of a token id, and of a logprob.
pub(super) const TOKEN_BYTES: usize = 8;
const LOGPROB_BYTES: usize = 64;

/// A list whose items are made as they are written.
pub(super) struct Lazy<'a, T>(Box<dyn Fn() -> Box<dyn Iterator<Item = T> + 'a> + 'a>);

impl<'a, T> Lazy<'a, T> {
    pub fn new(items: impl Iterator<Item = T> + Clone + 'a) -> Self {
        Self(Box::new(move || Box::new(items.clone())))
    }
}

impl<T: Serialize> Serialize for Lazy<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}

/// About how much JSON it takes to bring a client from `sent` up to date with `choice`.
pub(super) fn estimate(choice: &Choice, sent: Cursor) -> usize {
    let scores = if sent == Cursor::default() { choice.started.prompt_scores.len() } else { 0 };
    let Request { logprobs, asked_tokens, .. } = &choice.prompt.request;
    let token_bytes = logprobs.map_or(TOKEN_BYTES, |top| LOGPROB_BYTES * (1 + top as usize + asked_tokens.len()));
    (scores + choice.tokens.len() - sent.tokens) * token_bytes + choice.routed_experts().map_or(0, |it| it.bytes())
}

/// A reply of about `bytes`.
pub(super) fn respond(
    share: &Share,
    bytes: usize,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> Response {
    let body = if bytes <= INLINE_BYTES {
        let mut out = Vec::with_capacity(512);
        write(&mut out).expect("replies are plain data, written to memory");
        Body::from(out)
    } else {
        Body::from_stream(stream::try_unfold(share.spool(write), |mut spool| async {
            match spool.next().await {
                Some(chunk) => Ok(Some((chunk, spool))),
                None => spool.finish().await.map(|()| None),
            }
        }))
    };
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}
