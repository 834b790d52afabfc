//! One request's way through the cluster.

use std::net::SocketAddr;
use std::sync::Arc;

use baton_request::{Event, Failure, Request};
use baton_server::{Events, Generation, LinkError, WorkerId};
use futures_util::{StreamExt, stream};

use crate::cluster::{Cluster, Load};
use crate::policy::{self, Affinity, Candidate};

pub(crate) async fn generate(
    cluster: Arc<Cluster>,
    request: Request,
    beside: Option<WorkerId>,
) -> Result<Generation, Failure> {
    let mut dispatch = Dispatch { affinity: Affinity::of(&request), cluster, request, beside, tried: Vec::new() };
    let attempt = dispatch.submit(None).await?;
    let worker = WorkerId(attempt.route.decode);
    Ok(Generation { events: stream::once(dispatch.see_started(attempt)).flatten().boxed(), worker })
}

struct Dispatch {
    cluster: Arc<Cluster>,
    request: Request,
    affinity: Affinity,
    beside: Option<WorkerId>,
    /// Decode workers, each of which gets one chance.
    tried: Vec<usize>,
}

struct Route {
    decode: usize,
    decode_load: Load,
    prefill: Option<(SocketAddr, Load)>,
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

    fn route(&self) -> Option<Route> {
        let (roster, workers) = (self.cluster.roster(), &self.cluster.workers);
        let candidate = |index: usize| Candidate { index, url: workers[index].link.url(), load: workers[index].load() };
        let untried = roster.decoders().filter(|index| !self.tried.contains(index));
        if let Some(decode) = untried.clone().find(|&index| self.beside == Some(WorkerId(index))) {
            return Some(Route { decode, decode_load: Load::new(&workers[decode]), prefill: None });
        }
        let decode = policy::choose(self.affinity, untried.map(candidate))?;
        let prefill = policy::choose(self.affinity, roster.partners(decode).map(candidate))
            .and_then(|index| Some((roster.workers()[index].control?, Load::new(&workers[index]))));
        Some(Route { decode, decode_load: Load::new(&workers[decode]), prefill })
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
