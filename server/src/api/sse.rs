//! A reply as server-sent events.

use std::collections::BTreeSet;
use std::convert::Infallible;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, stream};
use serde::Serialize;

use super::{Dialect, refusal};
use crate::choice::Mark;
use crate::reply::Reply;

/// Events that are ready together share a write, up to about this size.
const WRITE_BYTES: usize = 16 << 10;

/// `moved` is the choice that the reply has already advanced.
pub(super) fn respond<D: Dialect>(dialect: D, reply: Reply, moved: Option<usize>) -> Response {
    let sent = vec![Mark::default(); reply.choices.len()];
    let writer = Writer { dialect, reply, sent, stale: moved.into_iter().collect() };
    let writes = stream::unfold(Some(writer), |writer| async {
        let (mut writer, mut out) = (writer?, Vec::with_capacity(512));
        let more = writer.fill(&mut out).await;
        Some((Ok::<_, Infallible>(out), more.then_some(writer)))
    });
    let headers = [(header::CONTENT_TYPE, "text/event-stream; charset=utf-8"), (header::CACHE_CONTROL, "no-cache")];
    (headers, Body::from_stream(writes)).into_response()
}

struct Writer<D> {
    dialect: D,
    reply: Reply,
    /// By choice.
    sent: Vec<Mark>,
    /// Choices that have moved and whose event has been put off.
    stale: BTreeSet<usize>,
}

impl<D: Dialect> Writer<D> {
    /// Waits for something to say and says all that is ready. False when the stream is over.
    async fn fill(&mut self, out: &mut Vec<u8>) -> bool {
        let last = loop {
            if out.len() >= WRITE_BYTES {
                return true;
            }
            let step = match self.reply.advance().now_or_never() {
                Some(step) => step,
                None => {
                    self.catch_up(out);
                    if !out.is_empty() {
                        return true;
                    }
                    self.reply.advance().await
                }
            };
            match step {
                Ok(Some(index)) if D::CUMULATIVE => drop(self.stale.insert(index)),
                Ok(Some(index)) => self.update(index, out),
                last => break last,
            }
        };
        self.catch_up(out);
        match last {
            Ok(_) => self.dialect.last_event(&self.reply.choices).iter().for_each(|event| write_event(event, out)),
            Err(failure) => write_event(&refusal::<D>(failure).to_json(), out),
        }
        out.extend_from_slice(b"data: [DONE]\n\n");
        false
    }

    fn catch_up(&mut self, out: &mut Vec<u8>) {
        while let Some(index) = self.stale.pop_first() {
            self.update(index, out);
        }
    }

    fn update(&mut self, index: usize, out: &mut Vec<u8>) {
        let choice = &self.reply.choices[index];
        let (sent, now) = (self.sent[index], choice.mark());
        let shows_tokens = D::CUMULATIVE || choice.has_logprobs();
        if now.text_bytes > sent.text_bytes || now.ended != sent.ended || (shows_tokens && now.tokens > sent.tokens) {
            write_event(&self.dialect.event(&self.reply.model, choice, sent), out);
            self.sent[index] = now;
        }
    }
}

fn write_event(event: &impl Serialize, out: &mut Vec<u8>) {
    out.extend_from_slice(b"data: ");
    serde_json::to_writer(&mut *out, event).expect("events are plain data, written to memory");
    out.extend_from_slice(b"\n\n");
}
