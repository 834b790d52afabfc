//! A reply as server-sent events.

use std::collections::BTreeSet;
use std::io::{self, Write};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use baton_budget::{Share, Spool};
use baton_request::Failure;
use futures_util::{FutureExt, stream};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use super::{Dialect, output, refusal};
use crate::choice::Mark;
use crate::reply::Reply;

/// Events that are ready together share a write, up to about this size.
const WRITE_BYTES: usize = 16 << 10;
const IN_MEMORY: &str = "events are plain data, written to memory";

/// `moved` is the choice that the reply has already advanced.
pub(super) fn respond<D: Dialect>(dialect: D, reply: Reply, moved: Option<usize>, share: Share) -> Response {
    let sent = vec![Mark::default(); reply.choices.len()];
    let stale = moved.into_iter().collect();
    let writer = Writer { dialect, reply, share, sent, stale, turn: 0, large: None, outcome: None };
    let writes = stream::try_unfold(State::Writing(Box::new(writer)), State::next);
    let headers = [(header::CONTENT_TYPE, "text/event-stream; charset=utf-8"), (header::CACHE_CONTROL, "no-cache")];
    (headers, Body::from_stream(writes)).into_response()
}

enum State<D> {
    Writing(Box<Writer<D>>),
    /// A job has the writer, for one large event.
    Spooling(Spool<Box<Writer<D>>>),
    Over,
}

impl<D: Dialect> State<D> {
    async fn next(mut self) -> Result<Option<(Vec<u8>, Self)>, Failure> {
        loop {
            self = match self {
                Self::Writing(mut writer) => match writer.large.take() {
                    Some(index) => {
                        let share = writer.share.clone();
                        Self::Spooling(share.spool(move |out| writer.write(index, out).map(|()| writer)))
                    }
                    None => {
                        let mut out = Vec::with_capacity(512);
                        let more = writer.fill(&mut out).await;
                        // A stream that always has more to say must not keep the thread from the others.
                        if out.len() >= WRITE_BYTES {
                            tokio::task::yield_now().await;
                        }
                        return Ok(Some((out, if more { Self::Writing(writer) } else { Self::Over })));
                    }
                },
                Self::Spooling(mut spool) => match spool.next().await {
                    Some(chunk) => return Ok(Some((chunk, Self::Spooling(spool)))),
                    None => Self::Writing(spool.finish().await?),
                },
                Self::Over => return Ok(None),
            }
        }
    }
}

struct Writer<D> {
    dialect: D,
    reply: Reply,
    share: Share,
    /// By choice.
    sent: Vec<Mark>,
    /// Choices that have moved and whose event has been put off.
    stale: BTreeSet<usize>,
    /// The choice whose turn is next.
    turn: usize,
    /// A choice whose event comes next, and is too large to write here.
    large: Option<usize>,
    /// How the reply ended, while events are left to write.
    outcome: Option<Result<(), Failure>>,
}

impl<D: Dialect> Writer<D> {
    /// Waits for something to say and says all that is ready. False when the stream is over.
    async fn fill(&mut self, out: &mut Vec<u8>) -> bool {
        while self.outcome.is_none() {
            if self.is_full(out) {
                return true;
            }
            let step = match self.reply.advance().now_or_never() {
                Some(step) => step,
                None => {
                    self.catch_up(out);
                    if !out.is_empty() || self.large.is_some() {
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
        if !self.stale.is_empty() || self.large.is_some() {
            return true;
        }
        let last = match self.outcome.take() {
            Some(Err(failure)) => write_event(&refusal::<D>(failure).to_json(), out),
            _ => self.dialect.last_event(&self.reply.choices).iter().try_for_each(|event| write_event(event, out)),
        };
        last.expect(IN_MEMORY);
        out.extend_from_slice(b"data: [DONE]\n\n");
        false
    }

    fn is_full(&self, out: &[u8]) -> bool {
        out.len() >= WRITE_BYTES || self.large.is_some()
    }

    /// Writes one write's worth of the events that were put off, taking the choices in turn.
    fn catch_up(&mut self, out: &mut Vec<u8>) {
        while !self.is_full(out)
            && let Some(&index) = self.stale.range(self.turn..).next().or(self.stale.first())
        {
            self.stale.remove(&index);
            self.turn = index + 1;
            self.update(index, out);
        }
    }

    fn update(&mut self, index: usize, out: &mut Vec<u8>) {
        let choice = &self.reply.choices[index];
        let (sent, now) = (self.sent[index], choice.mark());
        let shows_tokens = D::CUMULATIVE || choice.has_logprobs();
        if sent == (Mark { tokens: if shows_tokens { now.tokens } else { sent.tokens }, ..now }) {
            return;
        }
        if output::estimate(choice, if D::CUMULATIVE { Mark::default() } else { sent }) > output::INLINE_BYTES {
            self.large = Some(index);
        } else {
            self.write(index, out).expect(IN_MEMORY);
        }
    }

    fn write(&mut self, index: usize, out: &mut (impl Write + ?Sized)) -> io::Result<()> {
        let choice = &self.reply.choices[index];
        let sent = std::mem::replace(&mut self.sent[index], choice.mark());
        write_event(&self.dialect.event(&self.reply.model, choice, sent), out)?;
        if !D::CUMULATIVE {
            self.reply.forget_alternatives(index, sent.tokens);
        }
        Ok(())
    }
}

fn write_event(event: &impl Serialize, out: &mut (impl Write + ?Sized)) -> io::Result<()> {
    out.write_all(b"data: ")?;
    event.serialize(&mut Serializer::with_formatter(&mut *out, WithoutDone))?;
    out.write_all(b"\n\n")
}

/// SGLang's router ends a stream at `data: [DONE]` wherever it is, and that can only be in a string.
struct WithoutDone;

impl Formatter for WithoutDone {
    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        match text.contains("data: [DONE]") {
            true => out.write_all(text.replace("data: [DONE]", "data: \\u005bDONE]").as_bytes()),
            false => out.write_all(text.as_bytes()),
        }
    }
}
