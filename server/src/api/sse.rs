//! A reply as server-sent events.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use baton_request::Failure;
use futures_util::{FutureExt, stream};
use memchr::memmem::Finder;
use serde::Serialize;

use super::{Dialect, refusal};
use crate::choice::Mark;
use crate::reply::Reply;

/// Events that are ready together share a write, up to about this size.
const WRITE_BYTES: usize = 16 << 10;
/// Events that repeat all before them can grow huge. After one this large a stream rests, for a multiple of the time that
/// the event took, so that it cannot take the thread from other clients.
const HUGE_BYTES: usize = 256 << 10;
const RESTS_PER_WORK: u32 = 4;

static DONE: LazyLock<Finder> = LazyLock::new(|| Finder::new("data: [DONE]"));

/// `moved` is the choice that the reply has already advanced.
pub(super) fn respond<D: Dialect>(dialect: D, reply: Reply, moved: Option<usize>) -> Response {
    let sent = vec![Mark::default(); reply.choices.len()];
    let stale = moved.into_iter().collect();
    let writer = Writer { dialect, reply, sent, stale, turn: 0, rest: Duration::ZERO, outcome: None };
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
    /// The choice whose turn is next.
    turn: usize,
    rest: Duration,
    /// How the reply ended, while events are left to write.
    outcome: Option<Result<(), Failure>>,
}

impl<D: Dialect> Writer<D> {
    /// Waits for something to say and says all that is ready. False when the stream is over.
    async fn fill(&mut self, out: &mut Vec<u8>) -> bool {
        if !self.rest.is_zero() {
            tokio::time::sleep(std::mem::take(&mut self.rest)).await;
        }
        while self.outcome.is_none() {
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
                last => self.outcome = Some(last.map(drop)),
            }
        }
        self.catch_up(out);
        if !self.stale.is_empty() {
            return true;
        }
        match self.outcome.take() {
            Some(Err(failure)) => write_event(&refusal::<D>(failure).to_json(), out),
            _ => self.dialect.last_event(&self.reply.choices).iter().for_each(|event| write_event(event, out)),
        }
        out.extend_from_slice(b"data: [DONE]\n\n");
        false
    }

    /// Writes one write's worth of the events that were put off, taking the choices in turn.
    fn catch_up(&mut self, out: &mut Vec<u8>) {
        let began = Instant::now();
        while out.len() < WRITE_BYTES
            && let Some(&index) = self.stale.range(self.turn..).next().or(self.stale.first())
        {
            self.stale.remove(&index);
            self.turn = index + 1;
            self.update(index, out);
        }
        if out.len() > HUGE_BYTES {
            self.rest = began.elapsed() * RESTS_PER_WORK;
        }
    }

    fn update(&mut self, index: usize, out: &mut Vec<u8>) {
        let choice = &self.reply.choices[index];
        let (sent, now) = (self.sent[index], choice.mark());
        let shows_tokens = D::CUMULATIVE || choice.has_logprobs();
        if sent != (Mark { tokens: if shows_tokens { now.tokens } else { sent.tokens }, ..now }) {
            write_event(&self.dialect.event(&self.reply.model, choice, sent), out);
            self.sent[index] = now;
        }
    }
}

fn write_event(event: &impl Serialize, out: &mut Vec<u8>) {
    out.extend_from_slice(b"data: ");
    let start = out.len();
    serde_json::to_writer(&mut *out, event).expect("events are plain data, written to memory");
    // SGLang's router ends a stream at these bytes wherever they are, and they can only be in a string.
    if DONE.find(&out[start..]).is_some() {
        let event = String::from_utf8_lossy(&out.split_off(start)).replace("data: [DONE]", "data: \\u005bDONE]");
        out.extend_from_slice(event.as_bytes());
    }
    out.extend_from_slice(b"\n\n");
}
