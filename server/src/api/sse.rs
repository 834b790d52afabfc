//! A reply as server-sent events.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use baton_budget::{Share, Spool};
use baton_request::Failure;
use futures_util::{FutureExt, stream};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use tokio::time::{Instant, timeout_at};

use super::{Endpoint, Streaming, output, refusal};
use crate::choice::Cursor;
use crate::error::ApiError;
use crate::reply::Reply;

/// Events that are ready together share a write, up to about this size.
const WRITE_BYTES: usize = 16 << 10;
/// A cumulative event repeats its whole answer, so writing one for each token would take time that grows with the square of
/// the length. One of over `UNPACED_BYTES` therefore delays the next by this much for each byte, and tokens gather meanwhile.
const PAUSE_PER_BYTE: Duration = Duration::from_nanos(100);
const UNPACED_BYTES: usize = 16 << 10;
const IN_MEMORY: &str = "events are plain data, written to memory";

/// Streams `reply`. `advanced` is the choice whose first event the caller has already applied, if any.
pub(super) fn respond<D: Endpoint>(
    endpoint: D,
    reply: Reply,
    advanced: Option<usize>,
    share: Share,
    keep_alive: Duration,
) -> Response {
    let sent = vec![Cursor::default(); reply.choices.len()];
    let deferred = advanced.into_iter().collect();
    let (next_choice, pace) = (0, Pace::default());
    let writer = EventWriter {
        endpoint,
        reply,
        share,
        sent,
        deferred,
        next_choice,
        pace,
        keep_alive,
        large: None,
        outcome: None,
    };
    let writes = stream::try_unfold(State::Writing(Box::new(writer)), State::next);
    // The last header keeps nginx from holding events back.
    let headers = [
        ("content-type", "text/event-stream; charset=utf-8"),
        ("cache-control", "no-cache"),
        ("x-accel-buffering", "no"),
    ];
    (headers, Body::from_stream(writes)).into_response()
}

enum State<D> {
    Writing(Box<EventWriter<D>>),
    /// A job on another thread has the writer, to write large events. It gives back the state that follows.
    Spooling(Spool<Self>),
    Over,
}

impl<D: Endpoint> State<D> {
    async fn next(mut self) -> Result<Option<(Vec<u8>, Self)>, Failure> {
        loop {
            self = match self {
                Self::Writing(mut writer) => match writer.large.take() {
                    Some(large) => {
                        let share = writer.share.clone();
                        Self::Spooling(share.spool(move |mut out| match large {
                            Large::Update(index) => writer.write(index, &mut out).map(|()| Self::Writing(writer)),
                            Large::End => writer.write_end(&mut out).map(|()| Self::Over),
                        }))
                    }
                    None => {
                        let mut out = Vec::with_capacity(512);
                        let more = writer.fill(&mut out).await;
                        // A stream that always has output ready must not starve the thread's other tasks.
                        if out.len() >= WRITE_BYTES {
                            tokio::task::yield_now().await;
                        }
                        return Ok(Some((out, if more { Self::Writing(writer) } else { Self::Over })));
                    }
                },
                Self::Spooling(mut spool) => match spool.next().await {
                    Some(chunk) => return Ok(Some((chunk, Self::Spooling(spool)))),
                    None => spool.finish().await?,
                },
                Self::Over => return Ok(None),
            }
        }
    }
}

/// Events that are too large to write on the runtime's thread.
enum Large {
    /// Those of this choice.
    Update(usize),
    End,
}

struct EventWriter<D> {
    endpoint: D,
    reply: Reply,
    share: Share,
    /// How much of each choice has been sent.
    sent: Vec<Cursor>,
    /// Choices that have advanced, and whose event is not written yet.
    deferred: BTreeSet<usize>,
    /// Where the round-robin over `deferred` goes on.
    next_choice: usize,
    pace: Pace,
    keep_alive: Duration,
    /// What comes next, if it is large.
    large: Option<Large>,
    /// How the reply ended, while events are left to write.
    outcome: Option<Result<(), Failure>>,
}

impl<D: Endpoint> EventWriter<D> {
    /// Waits for output, and writes all the events that are ready. Returns false when the stream is over.
    async fn fill(&mut self, out: &mut Vec<u8>) -> bool {
        let began = Instant::now();
        while self.outcome.is_none() {
            if self.is_full(out) {
                return true;
            }
            let step = match self.reply.advance().now_or_never() {
                Some(step) => step,
                None if let Some(until) = self.pace.pause(Instant::now()).filter(|_| !self.deferred.is_empty()) => {
                    let Ok(step) = timeout_at(until, self.reply.advance()).await else { continue };
                    step
                }
                None => {
                    self.write_deferred(out);
                    if !out.is_empty() || self.large.is_some() {
                        return true;
                    }
                    match D::KEEP_ALIVE {
                        None => self.reply.advance().await,
                        Some(event) => {
                            let Ok(step) = timeout_at(began + self.keep_alive, self.reply.advance()).await else {
                                out.extend_from_slice(event.as_bytes());
                                return true;
                            };
                            step
                        }
                    }
                }
            };
            match step {
                Ok(Some(index)) if self.is_cumulative() => drop(self.deferred.insert(index)),
                Ok(Some(index)) => self.update(index, out),
                last => self.outcome = Some(last.map(drop)),
            }
        }
        self.write_deferred(out);
        if !self.deferred.is_empty() || self.large.is_some() {
            return true;
        }
        if self.outcome == Some(Ok(())) {
            self.endpoint.complete(&self.reply.choices).await;
        }
        if self.endpoint.repeated_bytes(&self.reply.choices[0]) > output::INLINE_BYTES {
            self.large = Some(Large::End);
            return true;
        }
        self.write_end(out).expect(IN_MEMORY);
        false
    }

    fn is_cumulative(&self) -> bool {
        self.endpoint.streaming() == Streaming::Cumulative
    }

    fn is_full(&self, out: &[u8]) -> bool {
        out.len() >= WRITE_BYTES || self.large.is_some()
    }

    /// Writes deferred events, round-robin, until `out` is full.
    fn write_deferred(&mut self, out: &mut Vec<u8>) {
        while !self.is_full(out)
            && let Some(&index) = self.deferred.range(self.next_choice..).next().or(self.deferred.first())
        {
            self.deferred.remove(&index);
            self.next_choice = index + 1;
            self.update(index, out);
        }
    }

    fn update(&mut self, index: usize, out: &mut Vec<u8>) {
        let choice = &self.reply.choices[index];
        let (sent, now) = (self.sent[index], choice.cursor());
        let shows_tokens = self.endpoint.streaming() != Streaming::Text || choice.has_logprobs();
        if choice.awaits_experts
            || sent == (Cursor { tokens: if shows_tokens { now.tokens } else { sent.tokens }, ..now })
        {
            return;
        }
        let mut bytes = output::estimate(choice, if self.is_cumulative() { Cursor::default() } else { sent });
        if now.blocks > sent.blocks || now.ended {
            bytes += self.endpoint.repeated_bytes(choice);
        }
        if self.is_cumulative() {
            self.pace.count(bytes, Instant::now());
        }
        if bytes > output::INLINE_BYTES {
            self.large = Some(Large::Update(index));
        } else {
            self.write(index, out).expect(IN_MEMORY);
        }
    }

    fn write(&mut self, index: usize, out: &mut impl Write) -> io::Result<()> {
        let choice = &self.reply.choices[index];
        let sent = std::mem::replace(&mut self.sent[index], choice.cursor());
        self.endpoint.write_update(&self.reply.model, choice, sent, out)?;
        if !self.is_cumulative() {
            self.reply.free_top_logprobs(index, sent.tokens);
        }
        Ok(())
    }

    fn write_end(&mut self, out: &mut impl Write) -> io::Result<()> {
        let error = self.outcome.take().and_then(Result::err).map(refusal::<D>);
        self.endpoint.write_end(&self.reply.choices, error, out)
    }
}

/// When a stream's next cumulative event is due. The events that end a stream do not wait for it.
#[derive(Default)]
struct Pace(Option<Instant>);

impl Pace {
    /// The end of the pause in progress, if there is one.
    fn pause(&self, now: Instant) -> Option<Instant> {
        self.0.filter(|&until| now < until)
    }

    fn count(&mut self, event_bytes: usize, now: Instant) {
        if event_bytes > UNPACED_BYTES {
            self.0 = Some(self.pause(now).unwrap_or(now) + PAUSE_PER_BYTE * event_bytes as u32);
        }
    }
}

/// Ends a stream of unnamed events: with `error` or else any `last` event, and then `[DONE]`.
pub(super) fn write_done(
    last: Option<impl Serialize>,
    error: Option<ApiError>,
    out: &mut impl Write,
) -> io::Result<()> {
    match (error, last) {
        (Some(error), _) => write_event(&error.to_json(), out)?,
        (None, Some(last)) => write_event(&last, out)?,
        (None, None) => {}
    }
    out.write_all(b"data: [DONE]\n\n")
}

/// Writes an event that has `name` as its name, and as the `type` before its `fields`.
pub(super) fn write_named(name: &str, fields: impl Serialize, out: &mut impl Write) -> io::Result<()> {
    #[derive(Serialize)]
    struct Named<'a, T> {
        r#type: &'a str,
        #[serde(flatten)]
        fields: T,
    }
    writeln!(out, "event: {name}")?;
    write_event(&Named { r#type: name, fields }, out)
}

pub(super) fn write_event(event: &impl Serialize, out: &mut impl Write) -> io::Result<()> {
    out.write_all(b"data: ")?;
    event.serialize(&mut Serializer::with_formatter(&mut *out, EscapeDone))?;
    out.write_all(b"\n\n")
}

/// Escapes `data: [DONE]` inside JSON strings, because SGLang's router ends a stream wherever it sees those bytes.
struct EscapeDone;

impl Formatter for EscapeDone {
    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        match text.contains("data: [DONE]") {
            true => out.write_all(text.replace("data: [DONE]", "data: \\u005bDONE]").as_bytes()),
            false => out.write_all(text.as_bytes()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_large_events_delay_the_next_and_their_delays_add_up() {
        let (mut pace, now) = (Pace::default(), Instant::now());
        pace.count(UNPACED_BYTES, now);
        assert_eq!(pace.pause(now), None);
        pace.count(100_000, now);
        pace.count(200_000, now);
        let until = now + Duration::from_millis(30);
        assert_eq!((pace.pause(now), pace.pause(until)), (Some(until), None));
    }
}
