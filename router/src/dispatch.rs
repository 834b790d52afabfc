//! One request's way through the cluster.

use std::sync::Arc;

use baton_request::{Event, Failure, Request};
use baton_server::{Events, Generation, LinkError, WorkerId};
use futures_util::{StreamExt, stream};

use crate::cluster::Cluster;
use crate::placer::{Prompt, Route};

pub(crate) async fn generate(
    cluster: Arc<Cluster>,
    request: Request,
    beside: Option<WorkerId>,
) -> Result<Generation, Failure> {
    let client_hinted = request.hint.as_ref().is_some_and(|hint| {
        let ours = cluster.roster().workers().iter().any(|worker| worker.healthy && worker.control == Some(hint.peer));
        count_hint(if ours { "kept" } else { "dropped" });
        ours
    });
    let mut dispatch = Dispatch { client_hinted, cluster, request, beside, tried: Vec::new() };
    let attempt = dispatch.submit(None).await?;
    let worker = WorkerId(attempt.route.decode);
    Ok(Generation { events: stream::once(dispatch.see_started(attempt)).flatten().boxed(), worker })
}

fn count_hint(outcome: &'static str) {
    metrics::counter!("baton_router_hints_total", "outcome" => outcome).increment(1);
}

struct Dispatch {
    cluster: Arc<Cluster>,
    request: Request,
    /// Whether the request came with a hint that names one of our workers. Any other is replaced before it is sent.
    client_hinted: bool,
    beside: Option<WorkerId>,
    /// Decode workers, each of which gets one chance.
    tried: Vec<usize>,
}

/// A request that a decode worker has queued.
struct Attempt {
    route: Route,
    events: Events,
}

impl Dispatch {
    /// Offers the request to decode workers until one queues it. `failure` is why the last one gave it up.
    async fn submit(&mut self, mut failure: Option<Failure>) -> Result<Attempt, Failure> {
        while !matches!(failure, Some(Failure::Invalid { .. }))
            && let Some(route) = self.route()
        {
            self.tried.push(route.decode);
            match self.offer(&route).await {
                Ok(events) => return Ok(Attempt { route, events }),
                Err(LinkError::Refused(refusal)) => failure = Some(refusal),
                Err(error) => {
                    route.decode_load.suspect();
                    let url = route.decode_load.link().url();
                    failure = Some(Failure::Unavailable(format!("decode worker {url}: {error}")));
                }
            }
        }
        Err(failure.unwrap_or_else(|| self.cluster.roster().outage()))
    }

    /// A frozen worker accepts connections and never answers, so the wait ends when polling gives up on it.
    async fn offer(&self, route: &Route) -> Result<Events, LinkError> {
        let prefill = route.prefill.as_ref().map(|(address, _)| *address);
        tokio::select! {
            biased;
            answer = route.decode_load.link().generate(&self.request, prefill) => answer,
            () = self.cluster.until(|roster| !roster.workers()[route.decode].healthy) => {
                Err(LinkError::Unreachable("it went down before it took the request".into()))
            }
        }
    }

    /// Chooses the workers for the next attempt, and sets its hint.
    fn route(&mut self) -> Option<Route> {
        let usable =
            |&index: &usize| !self.tried.contains(&index) && self.cluster.roster().decoders().any(|it| it == index);
        let mut route = match self.beside.map(|WorkerId(index)| index).filter(usable) {
            Some(decode) => Route::beside(&self.cluster, decode),
            None => Route::choose(&self.cluster, &Prompt::of(&self.request, &self.cluster), &self.tried)?,
        };
        if !self.client_hinted {
            self.request.hint = route.hint.take().inspect(|_| count_hint("made"));
        }
        Some(route)
    }

    /// Waits for the first event, moving on from workers that fail before it, and returns the whole answer.
    async fn see_started(mut self, mut attempt: Attempt) -> Events {
        loop {
            let first = attempt.events.next().await;
            let Some(Event::Failed(failure)) = first else { return attempt.relay(first) };
            attempt.route.decode_load.suspect();
            drop(attempt);
            attempt = match self.submit(Some(failure)).await {
                Ok(attempt) => attempt,
                Err(failure) => return stream::iter([Event::Failed(failure)]).boxed(),
            };
        }
    }
}

impl Attempt {
    /// The prefill worker's part is over. The decode worker stays loaded until the stream is dropped.
    fn relay(self, first: Option<Event>) -> Events {
        let Route { decode_load, prefill, .. } = self.route;
        if let (Some(Event::Started(started)), Some((_, prefill))) = (&first, prefill)
            && started.fallback.is_some()
        {
            prefill.suspect();
        }
        let rest = self.events.inspect(move |event| {
            if matches!(event, Event::Failed(_)) {
                decode_load.suspect();
            }
        });
        stream::iter(first).chain(rest).boxed()
    }
}
