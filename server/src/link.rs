//! Both ends of the link from a router to a worker: JSON over HTTP or HTTPS, under `/internal/`.
//!
//! An answer is one [`Event`] a line, and a [`CacheFeed`] is one update a line. A refusal is status 422 with the
//! [`Failure`] as its body. Every call carries a digest of the link token, because a call can name an address that the
//! worker will dial. It also says which kinds of key the router asks its clients for, because the link bypasses the
//! worker's own keys.

mod change;
mod charge;
mod handoff;
mod lease;
mod lines;
mod operate;
mod probe;
mod roster;
mod store;
mod verify;

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Extension, Json, Router};
use baton_budget::Share;
use baton_request::{Event, Failure, Lineage, ModelCard, Request, Started};
use futures_util::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::change::Participant;
pub use self::change::RESERVATION_TERM;
pub use self::handoff::Handoff;
use self::lease::Lease;
use self::lines::Lines;
use self::roster::RosterCopy;
use crate::connections::ToRouter;
use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::{CacheFeed, Generation, Keys, Placement, Service, Trust, WorkerStatus, body, model};

const CARD: &str = "/internal/card";
const STATUS: &str = "/internal/status";
const GENERATE: &str = "/internal/generate";
const FLUSH_CACHE: &str = "/internal/flush_cache";
const CACHE_FEED: &str = "/internal/cache_feed";
const TOKEN_HEADER: &str = "x-baton-link";
/// The lineage that an answer begins with.
const LINEAGE_HEADER: &str = "x-baton-lineage";
const KEYS_HEADER: &str = "x-baton-keys";
/// How long an idle connection is kept. It is well under the worker's own idle timeout, so a call never races that
/// close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_IDLE_CONNECTIONS: usize = 256;
const REFUSED: StatusCode = StatusCode::UNPROCESSABLE_ENTITY;

#[derive(Serialize, Deserialize)]
struct GenerateCall<R> {
    request: R,
    prefill: Option<SocketAddr>,
    local_limit: Option<usize>,
}

/// The form in which a token is sent. Any token fits in a header this way, and two digests compare in constant time.
fn digest(token: &str) -> blake3::Hash {
    blake3::derive_key("baton link token, as sent in a header", token.as_bytes()).into()
}

/// The worker's end of the link.
pub(crate) fn routes(frontend: &Frontend, token: &str) -> Router {
    let Frontend { service, responses, ledger, keys, .. } = frontend;
    Router::new()
        .route(CARD, get(card))
        .route(STATUS, get(status))
        .route(GENERATE, post(generate))
        .route(FLUSH_CACHE, post(flush_cache))
        .route(CACHE_FEED, get(cache_feed))
        .route(operate::ROUTE, post(operate::handle))
        .route(probe::ROUTE, post(probe::handle))
        .route(store::ROUTE, any(store::handle).with_state(Arc::clone(responses)))
        .route(charge::ROUTE, post(charge::handle).with_state(Arc::clone(ledger)))
        .route(verify::ROUTE, post(verify::handle))
        .route(lease::ROUTE, post(lease::handle))
        .route(roster::ROUTE, post(roster::handle))
        .route(change::ROUTE, get(change::record).post(change::handle))
        .route_layer(Extension(Arc::<Participant>::default()))
        .route_layer(Extension(Arc::<Lease>::default()))
        .route_layer(Extension(Arc::<RosterCopy>::default()))
        .route_layer(middleware::from_fn_with_state((digest(token), keys.clone()), guard))
        .with_state(Arc::clone(service))
}

async fn guard(
    State((expected, keys)): State<(blake3::Hash, Keys)>,
    request: axum::extract::Request,
    next: Next,
) -> Response {
    let headers = request.headers();
    let given = |name: &'static str| headers.get_all(name).into_iter();
    let refusal = if !given(TOKEN_HEADER).any(|token| blake3::Hash::from_hex(token).is_ok_and(|it| it == expected)) {
        Some(ApiError::new(StatusCode::UNAUTHORIZED, "this route is for routers with the cluster secret"))
    } else {
        keys.kinds().find(|(kind, _)| !given(KEYS_HEADER).any(|theirs| theirs == kind)).map(|(_, flag)| {
            let message = format!("the worker has {flag} and the router does not; give the router the same keys");
            ApiError::new(StatusCode::FORBIDDEN, message)
        })
    };
    match refusal {
        None => (Extension(ToRouter), next.run(request).await).into_response(),
        Some(refusal) => refusal.into_response(),
    }
}

struct Refusal(Failure);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (REFUSED, Json(self.0)).into_response()
    }
}

async fn card(State(service): State<Arc<dyn Service>>) -> Result<Json<Arc<ModelCard>>, Refusal> {
    model::card(&*service).await.map(Json).map_err(Refusal)
}

async fn status(
    State(service): State<Arc<dyn Service>>,
    Extension(roster): Extension<Arc<RosterCopy>>,
    Extension(participant): Extension<Arc<Participant>>,
) -> Json<WorkerStatus> {
    // Read first, so that the status is never older than the revision.
    let (revision, is_reserved) = participant.revision();
    let status = service.status().await.workers.pop().unwrap_or_default();
    Json(WorkerStatus { roster_digest: Some(roster.digest()), revision, is_reserved, ..status })
}

async fn flush_cache(State(service): State<Arc<dyn Service>>) -> Result<(), Refusal> {
    service.flush_cache().await.map_err(Refusal)
}

async fn generate(
    State(service): State<Arc<dyn Service>>,
    Extension(participant): Extension<Arc<Participant>>,
    Extension(share): Extension<Share>,
    body: Body,
) -> axum::response::Result<Response> {
    let GenerateCall::<Request> { request, mut prefill, local_limit } =
        serde_json::from_slice(&body::read(body, &share).await?).map_err(|error| {
            Refusal(Failure::Unavailable(format!("the job cannot be read; is the router the same version? {error}")))
        })?;
    if participant.revision().0 < request.revision {
        return Err(Refusal(Failure::Unavailable("it has restarted, and lacks the cluster's changes".into())).into());
    }
    if let Some((peers, prefill)) = service.allowed_peers().zip(prefill) {
        peers.add_member(prefill.ip());
    }
    if let Some(limit) = local_limit
        && handoff::can_compute_locally(&*service, &request, limit).await
    {
        prefill = None;
    }
    let generation = service.generate(request, Placement { beside: None, prefill }).await.map_err(Refusal)?;
    let lineage = generation.lineage.map(|Lineage(lineage)| [(LINEAGE_HEADER, lineage)]);
    Ok((lineage, lines::respond(generation.events.flat_map(split_prompt_logprobs))).into_response())
}

/// Sends the prompt logprobs ahead of `Started`, one `Token` each. As one line they could take a second to write, and
/// another to read.
fn split_prompt_logprobs(mut event: Event) -> impl Stream<Item = Event> {
    let scores =
        if let Event::Started(started) = &mut event { std::mem::take(&mut started.prompt_scores) } else { Vec::new() };
    stream::iter(scores.into_iter().map(Event::Token).chain([event]))
}

/// Undoes [`split_prompt_logprobs`] for the first event of a request that has scores.
async fn next_event(lines: &mut Lines, has_scores: bool) -> Result<Event, LinkError> {
    let mut prompt_scores = Vec::new();
    loop {
        match lines.next().await? {
            Event::Token(score) if has_scores => prompt_scores.push(score),
            Event::Started(started) => return Ok(Event::Started(Started { prompt_scores, ..*started }.into())),
            event => return Ok(event),
        }
        tokio::task::yield_now().await;
    }
}

async fn cache_feed(State(service): State<Arc<dyn Service>>) -> Result<Response, Refusal> {
    let feed = service.cache_feed().ok_or_else(|| Refusal(Failure::Unavailable("it has no cache feed".into())))?;
    Ok(lines::respond(feed))
}

/// Why a call to a worker failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum LinkError {
    /// No connection was made, so the worker cannot have seen the call.
    #[error("it cannot be reached: {0}")]
    Unreachable(String),
    /// The worker gave no whole answer in time.
    #[error("it stopped answering: {0}")]
    Lost(String),
    /// The link tokens differ.
    #[error("it refused the cluster secret; give the router and its workers the same one, and the same keys")]
    SecretRefused,
    /// The worker has keys that the router lacks, or does not answer to the name or the scheme in its URL.
    #[error("it refused the router: {0}")]
    Forbidden(String),
    /// Something else answers at that address.
    #[error("it does not answer like a Baton worker of this version: {0}")]
    Incompatible(String),
    /// The worker understood, and said no.
    #[error(transparent)]
    Refused(Failure),
}

/// Reqwest's own text only says which step failed; the last cause says why.
impl From<reqwest::Error> for LinkError {
    fn from(error: reqwest::Error) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        let cause = causes.last().unwrap_or(&error).to_string();
        if error.is_connect() { Self::Unreachable(cause) } else { Self::Lost(cause) }
    }
}

/// A router's end of the link to one worker.
pub struct WorkerClient {
    client: reqwest::Client,
    url: String,
    headers: HeaderMap,
    deadline: Duration,
}

impl WorkerClient {
    /// Dials nothing yet. `deadline` bounds connecting, and every call that does not give a stream.
    pub fn new(url: &reqwest::Url, token: &str, deadline: Duration) -> Result<Self, LinkError> {
        Self::trusting(&Trust::default(), url, token, deadline)
    }

    /// The same, for a worker whose certificate is checked by `trust`, and not against the system's authorities.
    pub fn trusting(trust: &Trust, url: &reqwest::Url, token: &str, deadline: Duration) -> Result<Self, LinkError> {
        let client = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .tls_backend_preconfigured(trust.client_config())
            .connect_timeout(deadline)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .build()?;
        let url = url.as_str().trim_end_matches('/').to_owned();
        Ok(Self { client, url, headers: HeaderMap::new(), deadline }.with_token(token))
    }

    /// Presents another link token too. The worker needs only one.
    pub fn with_token(mut self, token: &str) -> Self {
        self.headers.append(TOKEN_HEADER, digest(token).to_string().try_into().expect("it is hex"));
        self
    }

    /// Tells the worker which kinds of key the router asks its clients for.
    pub fn with_keys(mut self, keys: &Keys) -> Self {
        for (kind, _) in keys.kinds() {
            self.headers.append(KEYS_HEADER, HeaderValue::from_static(kind));
        }
        self
    }

    /// The worker's address, with no trailing slash.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The worker's model.
    pub async fn card(&self) -> Result<ModelCard, LinkError> {
        decode(self.get(CARD).await?).await
    }

    /// The worker's status.
    pub async fn status(&self) -> Result<WorkerStatus, LinkError> {
        let response = self.get(STATUS).await?;
        let reached = response.remote_addr();
        let mut status: WorkerStatus = decode(response).await?;
        // A worker that listens on every interface does not know which address others reach it by.
        if let (Some(control), Some(reached)) = (&mut status.control, reached)
            && control.ip().is_unspecified()
        {
            control.set_ip(reached.ip());
        }
        Ok(status)
    }

    /// Empties the worker's cache.
    pub async fn flush_cache(&self) -> Result<(), LinkError> {
        self.send(self.client.post(self.url.clone() + FLUSH_CACHE).timeout(self.deadline)).await.map(drop)
    }

    /// Returns once the worker has queued the request. The events always end with `Finished` or `Failed`.
    pub async fn generate(&self, request: &Request, handoff: Option<Handoff>) -> Result<Generation, LinkError> {
        let (prefill, local_limit) = (handoff.map(|it| it.prefill), handoff.and_then(|it| it.local_limit));
        let call = GenerateCall { request, prefill, local_limit };
        let response = self.send(self.client.post(self.url.clone() + GENERATE).json(&call)).await?;
        let lineage = response.headers().get(LINEAGE_HEADER).and_then(|it| it.to_str().ok()?.parse().ok()).map(Lineage);
        let events = stream::unfold(Some((Lines::new(response), request.prompt_scoring.is_some())), |state| async {
            let (mut lines, has_scores) = state?;
            let event = next_event(&mut lines, has_scores).await;
            let event = event.unwrap_or_else(|error| Event::Failed(Failure::Unavailable(error.to_string())));
            let ended = event.is_last();
            Some((event, (!ended).then_some((lines, false))))
        });
        Ok(Generation { lineage, ..Generation::of(events.fuse().boxed()) })
    }

    /// The worker's KV events, from a snapshot until the connection breaks.
    pub async fn cache_feed(&self) -> Result<CacheFeed, LinkError> {
        let lines = Lines::new(self.send(self.client.get(self.url.clone() + CACHE_FEED)).await?);
        Ok(stream::unfold(lines, |mut lines| async { Some((lines.next().await.ok()?, lines)) }).boxed())
    }

    async fn get(&self, path: &str) -> Result<reqwest::Response, LinkError> {
        self.send(self.client.get(self.url.clone() + path).timeout(self.deadline)).await
    }

    async fn post(&self, path: &str, body: &impl Serialize) -> Result<reqwest::Response, LinkError> {
        self.send(self.client.post(self.url.clone() + path).json(body).timeout(self.deadline)).await
    }

    /// A call that may take any time. It fails if the worker stops answering status polls.
    async fn post_patiently<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T, LinkError> {
        let watch = async {
            loop {
                self.status().await?;
                tokio::time::sleep(self.deadline).await;
            }
        };
        let call = async { decode(self.send(self.client.post(self.url.clone() + path).json(body)).await?).await };
        tokio::select! {
            reply = call => reply,
            failure = watch => failure,
        }
    }

    async fn send(&self, call: reqwest::RequestBuilder) -> Result<reqwest::Response, LinkError> {
        let response = call.headers(self.headers.clone()).send().await?;
        match response.status() {
            StatusCode::OK => Ok(response),
            StatusCode::UNAUTHORIZED => Err(LinkError::SecretRefused),
            StatusCode::FORBIDDEN => {
                let reply: serde_json::Value = decode(response).await?;
                Err(LinkError::Forbidden(reply["error"]["message"].as_str().unwrap_or_default().to_owned()))
            }
            REFUSED => Err(LinkError::Refused(decode(response).await?)),
            status => Err(LinkError::Incompatible(format!("HTTP {status}"))),
        }
    }
}

async fn decode<T: DeserializeOwned>(response: reqwest::Response) -> Result<T, LinkError> {
    serde_json::from_slice(&response.bytes().await?).map_err(|error| LinkError::Incompatible(error.to_string()))
}
