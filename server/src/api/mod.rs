//! The handlers of the public routes. Those that generate share [`generate`], and differ only in their JSON, which
//! an [`Endpoint`] reads and writes.

mod adapters;
pub(crate) mod admin;
mod blocks;
mod bootstrap;
mod by_id;
pub(crate) mod changes;
pub(crate) mod chat;
mod chat_messages;
mod completions;
mod conversation;
mod hints;
pub(crate) mod info;
mod media;
mod messages;
mod native;
mod openai;
mod output;
mod params;
mod prediction;
mod probe;
mod response_format;
mod responses;
mod sse;
pub(crate) mod stored;
mod template_variables;
mod tokenize;
mod translation;
mod unsupported;
pub(crate) mod workers;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use baton_budget::Share;
use baton_budget::job::Work;
use baton_request::{Failure, REQUEST_LOG};
use serde::Serialize;

pub use self::adapters::check_adapter_name;
use self::bootstrap::Bootstrap;
pub use self::bootstrap::DEFAULT_BOOTSTRAP_PORT;
pub(crate) use self::by_id::{abort, explain};
pub use self::changes::check_version;
pub(crate) use self::chat::Chat;
pub(crate) use self::completions::Completions;
use self::hints::Hints;
pub(crate) use self::messages::Messages;
pub(crate) use self::native::Native;
pub(crate) use self::probe::probe;
pub(crate) use self::responses::Responses;
pub(crate) use self::tokenize::{detokenize, tokenize};
pub(crate) use self::translation::count_tokens;
use crate::body::BufferedBody;
use crate::choice::{Choice, Cursor, Prompt};
use crate::error::ApiError;
use crate::fields::Fields;
use crate::frontend::Frontend;
use crate::journal::Arrival;
use crate::meter::Meter;
use crate::model::Model;
use crate::random::random;
use crate::reply::Reply;
use crate::tenants::Caller;
use crate::{ResponseRecord, Role, body};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const ANTHROPIC_REQUEST_ID: HeaderName = HeaderName::from_static("request-id");
const MAX_ID_BYTES: usize = 128;
/// A body up to this size is read on the runtime's own thread: that takes about as long as waking another.
const INLINE_SIZE: usize = 1024;

/// The JSON protocol of one route that generates. A value holds what a request said about the form of its reply.
pub(crate) trait Endpoint: Sized + Send + 'static {
    const ROUTE: &'static str;
    /// Whether a request may name a stored response, to go on from it.
    const HAS_PREVIOUS: bool = false;
    /// What a silent stream sends, so that no client or proxy gives up on it.
    const KEEP_ALIVE: Option<&'static str> = None;

    fn read(fields: &mut Fields, context: &Context) -> Result<(Self, Vec<Prompt>), Failure>;

    /// This route's name for a field of a [`baton_request::Request`], if it has its own.
    fn rename(field: &str) -> Option<&'static str>;

    fn streaming(&self) -> Streaming {
        Streaming::Text
    }

    /// About how much of the request and of `choice` is repeated in the whole reply, and where a block or the stream
    /// begins or ends.
    fn repeated_bytes(&self, _choice: &Choice) -> usize {
        0
    }

    /// Writes the events that bring a client from `sent` up to date with `choice`.
    fn write_update(&mut self, model: &Model, choice: &Choice, sent: Cursor, out: &mut impl Write) -> io::Result<()>;

    /// Runs once every choice has ended, before the client hears so.
    fn complete(&mut self, _choices: &[Choice]) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Writes the events that end a stream, which `error` may have cut short.
    fn write_end(&mut self, choices: &[Choice], error: Option<ApiError>, out: &mut impl Write) -> io::Result<()>;

    fn whole<'a>(&'a self, model: &'a Model, choices: &'a [Choice]) -> impl Serialize;
}

/// What the events of a stream hold.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Streaming {
    /// The new text. A token that adds none makes no event, unless it has a logprob.
    Text,
    /// The new tokens.
    Tokens,
    /// Everything so far, so only the latest event need be sent.
    Cumulative,
}

/// What a body is read with.
pub(crate) struct Context {
    frontend: Arc<Frontend>,
    model: Arc<Model>,
    caller: Caller,
    share: Share,
    id: String,
    /// The stored response that the body names.
    previous: Option<ResponseRecord>,
}

impl Context {
    /// Waits for the model, and for any stored response that `body` names.
    async fn new<D: Endpoint>(
        frontend: Arc<Frontend>,
        caller: Caller,
        share: Share,
        id: String,
        body: &Arc<BufferedBody>,
    ) -> Result<Self, ApiError> {
        let model = frontend.model.get(&*frontend.service).await?;
        let previous = if D::HAS_PREVIOUS { stored::previous(&frontend, &caller, &share, body).await? } else { None };
        Ok(Self { frontend, model, caller, share, id, previous })
    }

    /// The bytes of JSON that there are to read.
    fn size_with(&self, body: &[u8]) -> usize {
        body.len() + self.previous.as_ref().map_or(0, |record| record.len())
    }
}

pub(crate) async fn generate<D: Endpoint>(
    State(frontend): State<Arc<Frontend>>,
    Extension(caller): Extension<Caller>,
    Extension(share): Extension<Share>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let (id, is_routed) = (request_id(&headers), !frontend.service.is_worker());
    let trace = frontend.traces.as_ref().map(|traces| traces.begin(D::ROUTE, &id, &caller, &headers));
    let arrival = Arrival { id, route: D::ROUTE, caller, at: Instant::now(), is_routed, trace };
    let mut response = respond::<D>(&frontend, &arrival, share, body).await.unwrap_or_else(IntoResponse::into_response);
    let (Arrival { id, at: arrived, trace, .. }, status) = (arrival, response.status().as_u16());
    trace.inspect(|trace| trace.set_status(response.status()));
    if !response.status().is_success() {
        tracing::debug!(target: REQUEST_LOG, id, route = D::ROUTE, status, "request refused");
    }
    metrics::counter!("baton_http_requests_total", "route" => D::ROUTE, "status" => status.to_string()).increment(1);
    metrics::histogram!("baton_http_response_seconds", "route" => D::ROUTE).record(arrived.elapsed());
    if let Ok(id) = HeaderValue::try_from(id) {
        response.headers_mut().extend([(ANTHROPIC_REQUEST_ID, id.clone()), (REQUEST_ID, id)]);
    }
    response
}

async fn respond<D: Endpoint>(
    frontend: &Arc<Frontend>,
    arrival: &Arrival,
    share: Share,
    body: Body,
) -> Result<Response, ApiError> {
    let (body, role) = (body::read(body, &share).await?, frontend.service.bootstrap_role());
    let body = if role == Some(Role::Prefill) {
        match run_off_thread(&share, body.len(), move || (bootstrap::prefill_reply(&body), body)).await? {
            (Some(prefill_reply), _) => return Ok(Json(prefill_reply).into_response()),
            (None, body) => body,
        }
    } else {
        body
    };
    let (Arrival { caller, id, .. }, body) = (arrival.clone(), Arc::new(body));
    let context = Context::new::<D>(Arc::clone(frontend), caller, share.clone(), id, &body).await?;
    let (model, peers) = (Arc::clone(&context.model), frontend.service.allowed_peers());
    let (size, takes_bootstrap) = (context.size_with(&body), role == Some(Role::Decode));
    let parsed = run_off_thread(&share, size, move || read::<D>(&body, &context, takes_bootstrap)).await?;
    let ParsedRequest { mut endpoint, mut prompts, bootstrap, hints, stream } = parsed.map_err(refusal::<D>)?;
    let prefills = if let Some(peers) = peers { bootstrap.resolve(peers).await? } else { Vec::new() };
    hints.attach(&mut prompts, peers).await;
    let tokens = prompts.iter().map(|prompt| prompt.request.prompt.len() as u64).sum();
    let choices = prompts.iter().map(|prompt| u64::from(prompt.samples)).sum();
    let meter = Meter::open(frontend, &arrival.caller, tokens, choices).await?;
    let reply = Reply::start(frontend, model, arrival, &share, meter, prompts, &prefills).await;
    let mut reply = reply.map_err(refusal::<D>)?;
    if stream {
        // An early failure gets its status, unless the stream must begin first in order to stay alive.
        let advanced = match D::KEEP_ALIVE {
            Some(_) => tokio::time::timeout(frontend.keep_alive, reply.advance()).await.unwrap_or(Ok(None)),
            None => reply.advance().await,
        };
        let advanced = advanced.map_err(refusal::<D>)?;
        return Ok(sse::respond(endpoint, reply, advanced, share, frontend.keep_alive));
    }
    while reply.advance().await.map_err(refusal::<D>)?.is_some() {}
    endpoint.complete(&reply.choices).await;
    let bytes = |choice: &Choice| {
        let prompt_bytes = choice.prompt.request.prompt.len() * output::TOKEN_BYTES;
        prompt_bytes + output::estimate(choice, Cursor::default()) + endpoint.repeated_bytes(choice)
    };
    let bytes = reply.choices.iter().map(bytes).sum();
    Ok(output::respond(&share, bytes, move |out| {
        let reply = reply;
        Ok(serde_json::to_writer(out, &endpoint.whole(&reply.model, &reply.choices))?)
    }))
}

/// A request's body, parsed and validated.
struct ParsedRequest<D> {
    endpoint: D,
    prompts: Vec<Prompt>,
    bootstrap: Bootstrap,
    hints: Hints,
    stream: bool,
}

fn read<D: Endpoint>(body: &[u8], context: &Context, takes_bootstrap: bool) -> Result<ParsedRequest<D>, Failure> {
    let Context { model, caller, frontend, .. } = context;
    let mut fields = Fields::of_body(body)?;
    let stream = fields.flag("stream")?;
    let priority = fields.integer("priority", i32::MIN..=i32::MAX)?.unwrap_or(0);
    let (endpoint, mut prompts) = D::read(&mut fields, context)?;
    let adapters = adapters::read(&mut fields, &model.card.name, &*frontend.service, prompts.len())?;
    let wants_experts = fields.flag("return_routed_experts")?;
    let first_routed = fields.integer("routed_experts_start_len", 0..=u32::MAX)?.unwrap_or(0) as usize;
    for (Prompt { request, experts_from, .. }, adapter) in prompts.iter_mut().zip(adapters) {
        caller.confine(&mut request.namespace)?;
        (request.priority, request.namespace.adapter) = (priority, adapter);
        (request.wants_experts, *experts_from) = (wants_experts, first_routed);
    }
    params::check_totals(&prompts, &model.card)?;
    let bootstrap = if takes_bootstrap { Bootstrap::read(&mut fields, &prompts)? } else { Bootstrap::default() };
    let hints = Hints::read(&mut fields, prompts.len())?;
    Ok(ParsedRequest { endpoint, prompts, bootstrap, hints, stream })
}

/// Runs `work`, which reads a body of `size` bytes, where it cannot hold up other clients' streams.
async fn run_off_thread<T: Send + 'static>(
    share: &Share,
    size: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    if size <= INLINE_SIZE { Ok(work()) } else { share.run(Work::json(size), work).await }
}

fn refusal<D: Endpoint>(mut failure: Failure) -> ApiError {
    if let Failure::Invalid { field, .. } = &mut failure
        && let Some(name) = D::rename(field)
    {
        name.clone_into(field);
    }
    failure.into()
}

fn request_id(headers: &HeaderMap) -> String {
    match headers.get(REQUEST_ID).and_then(|value| value.to_str().ok()) {
        Some(id) if is_valid_id(id) => id.to_owned(),
        _ => random_id(),
    }
}

fn random_id() -> String {
    format!("{:016x}{:016x}", random(), random())
}

/// Makes an error about the prompt name the field `name`, in which the client gave it.
fn rename_prompt(failure: Failure, name: &str) -> Failure {
    match failure {
        Failure::Invalid { field, message } if field == "prompt" => Failure::invalid(name, message),
        other => other,
    }
}

fn check_id(name: &str, id: &str) -> Result<(), Failure> {
    let invalid = || Failure::invalid(name, format!("{name} must be 1 to {MAX_ID_BYTES} visible ASCII characters"));
    is_valid_id(id).then_some(()).ok_or_else(invalid)
}

/// An id goes into headers and logs as it is.
fn is_valid_id(id: &str) -> bool {
    (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic())
}

/// A logprob is printed as the f64 of the same value, so that a reader gets its bits back at either width.
fn to_f64(logprob: f32) -> f64 {
    logprob.into()
}
