//! Dispatches a request to a worker, and fails it over to another if that one is lost or leaves.

use std::sync::Arc;
use std::time::Duration;

use baton_request::{AdmissionClass, Event, Failure, REQUEST_LOG, Request};
use baton_server::{Generation, Hop, LinkError, RouteHistory, WorkerId};
use futures_util::{StreamExt, stream};
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use crate::attempt::{Attempt, Interruption};
use crate::cluster::Cluster;
use crate::registry::WorkerRegistry;
use crate::retries::Retries;
use crate::route::{PromptIds, Requirements, Route};
use crate::worker::Availability;

/// How long a new request waits if no decode worker is up. It covers a quick restart, and is still a prompt refusal.
const NEW_REQUEST_WAIT: Duration = Duration::from_millis(1500);
/// The pause between two rounds over the workers.
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const MOVES: &str = "baton_router_moves_total";
const DECISIONS: &str = "baton_router_handoff_decisions_total";
const GIVEN_UP: &str = "baton_router_given_up_total";

pub(crate) async fn generate(
    cluster: Arc<Cluster>,
    mut request: Request,
    beside: Option<WorkerId>,
) -> Result<Generation, Failure> {
    let client_hinted = request.hint.as_ref().is_some_and(|hint| {
        let ours =
            cluster.registry().entries().any(|it| it.effective.healthy && it.reported.control == Some(hint.peer));
        count_hint(if ours { "kept" } else { "dropped" });
        ours
    });
    check_adapter(&cluster, &request).await?;
    request.tokenizer = cluster.registry().tokenizer();
    let (is_committed, retries) = (request.admission == AdmissionClass::Sibling, Retries::default());
    let route_history = RouteHistory::default();
    let mut dispatch = Dispatch {
        cluster,
        request,
        client_hinted,
        beside,
        is_committed,
        retries,
        quarantine_turn: None,
        route_history,
    };
    let attempt = dispatch.submit(None).await?;
    dispatch.record(&attempt, None);
    let (worker, route_history) = (WorkerId(attempt.route.decode), dispatch.route_history.clone());
    let lineage = attempt.lineage;
    let events = stream::unfold(Some((dispatch, attempt)), |state| async { Some(next(state?).await) });
    Ok(Generation { events: events.fuse().boxed(), worker, route_history, lineage })
}

/// Refuses a new request for an adapter that no worker has. One may have loaded it since it was last polled.
async fn check_adapter(cluster: &Cluster, request: &Request) -> Result<(), Failure> {
    let adapter = &request.namespace.adapter;
    let is_lacking = || {
        let registry = cluster.registry();
        registry.health().is_ok() && registry.adapters().all(|name| name != adapter)
    };
    if !adapter.is_empty() && request.lineage.is_none() && is_lacking() {
        cluster.refresh_all().await;
        if is_lacking() {
            return Err(Failure::no_adapter(adapter));
        }
    }
    Ok(())
}

type State = (Dispatch, Attempt);

async fn next((mut dispatch, mut attempt): State) -> (Event, Option<State>) {
    let (event, mut state) = match attempt.next(&mut dispatch.request).await {
        Ok(event) => (event, Some((dispatch, attempt))),
        Err(interruption) => {
            // Recovery runs in a task, so that a client that stops reading cannot keep the quarantine lock. Dropping
            // the set ends the task.
            let mut task = JoinSet::from_iter([dispatch.recover(attempt, interruption)]);
            let outcome = task.join_next().await.expect("it has a task");
            let outcome = outcome.unwrap_or_else(|error| Err(Failure::Unavailable(error.to_string())));
            outcome.unwrap_or_else(|failure| {
                metrics::counter!(GIVEN_UP).increment(1);
                (Event::Failed(failure), None)
            })
        }
    };
    if let (Event::Token(_), Some((dispatch, _))) = (&event, &mut state) {
        dispatch.retries.progressed();
    }
    let state = state.filter(|_| !event.is_last());
    (event, state)
}

/// Registers the counters at 0. One that first appears at 1 shows no increase, so an alert would miss that event.
pub(crate) fn start_counters() {
    metrics::counter!(GIVEN_UP).increment(0);
    for cause in ["lost", "leaving", "prefill_lost"] {
        metrics::counter!(MOVES, "cause" => cause).increment(0);
    }
}

fn count_hint(outcome: &'static str) {
    metrics::counter!("baton_router_hints_total", "outcome" => outcome).increment(1);
}

struct Dispatch {
    cluster: Arc<Cluster>,
    /// The request, which records the answer so far.
    request: Request,
    /// Whether the request came with a hint that names one of our workers. Any other is replaced before it is sent.
    client_hinted: bool,
    beside: Option<WorkerId>,
    /// Whether the request or its first sample was accepted, or a worker kept it waiting. Such a request is refused
    /// only after the long `worker_wait`.
    is_committed: bool,
    retries: Retries,
    /// The lock on [`Cluster::quarantine`], while this request holds it.
    quarantine_turn: Option<OwnedMutexGuard<Instant>>,
    route_history: RouteHistory,
}

impl Dispatch {
    /// Records where the request has gone. `cause` is why it moved, as a metric's label and in words.
    fn record(&self, Attempt { route, .. }: &Attempt, cause: Option<(&'static str, String)>) {
        let (label, cause) = cause.unzip();
        label.into_iter().for_each(|label| metrics::counter!(MOVES, "cause" => label).increment(1));
        let decode = route.decode_load.link().url().to_owned();
        let prefill = route.prefill_load.as_ref().map(|load| load.link().url().to_owned());
        let reason = route.decision.map(|decision| decision.reason.name());
        reason.into_iter().for_each(|reason| metrics::counter!(DECISIONS, "reason" => reason).increment(1));
        tracing::debug!(target: REQUEST_LOG, id = self.request.id, decode, prefill, reason, cause, "routed");
        self.route_history.add(Hop { decode, prefill, decision: route.decision, cause });
    }

    /// Moves the request until it has its next event.
    async fn recover(
        mut self,
        mut attempt: Attempt,
        mut interruption: Interruption,
    ) -> Result<(Event, Option<State>), Failure> {
        loop {
            if let Some(finish) = self.request.finish() {
                return Ok((Event::Finished(finish), None));
            }
            attempt = match interruption {
                Interruption::Lost(why) => self.fail_over(attempt, &why).await?,
                Interruption::Leaving => self.migrate(attempt, ("leaving", "its decode worker began to leave")).await,
                Interruption::PrefillLost => {
                    self.retries.lost_prefill();
                    attempt.route.end_prefill();
                    self.migrate(attempt, ("prefill_lost", "its prefill worker was lost")).await
                }
            };
            interruption = match attempt.next(&mut self.request).await {
                Ok(event) => {
                    self.quarantine_turn = None;
                    return Ok((event, Some((self, attempt))));
                }
                Err(interruption) => interruption,
            };
        }
    }

    async fn fail_over(&mut self, lost: Attempt, why: &str) -> Result<Attempt, Failure> {
        lost.route.decode_load.poll_soon();
        let (worker, url) = (lost.route.decode, lost.route.decode_load.link().url().to_owned());
        drop(lost);
        self.retries.lost_decode();
        self.request.admission = AdmissionClass::Failover;
        let attempt = self.submit(Some(worker)).await.map_err(|failure| {
            tracing::warn!(id = self.request.id, "gave a request up: {failure}");
            Failure::Unavailable(format!("decode worker {url} was lost ({why}), and {failure}"))
        })?;
        self.record(&attempt, Some(("lost", format!("its decode worker was lost ({why})"))));
        Ok(attempt)
    }

    /// Moves the request if another worker can run it at once. Otherwise it keeps `attempt`.
    async fn migrate(&mut self, mut attempt: Attempt, (label, cause): (&'static str, &str)) -> Attempt {
        self.request.admission = AdmissionClass::Migration;
        match self.try_workers(Vec::new()).await {
            Ok(better) => {
                self.record(&better, Some((label, cause.to_owned())));
                better
            }
            Err(_) => {
                attempt.stay();
                attempt
            }
        }
    }

    /// Tries the workers until one queues the request or its time is up. `lost` is the worker that last had it.
    async fn submit(&mut self, lost: Option<usize>) -> Result<Attempt, Failure> {
        let (mut since, mut tried) = (Instant::now(), Vec::from_iter(lost));
        loop {
            self.retries.check()?;
            // Only a task may hold the quarantine lock, and a request's first submission does not run in one.
            if lost.is_some() && self.retries.is_suspect() && self.quarantine_turn.is_none() {
                since =
                    since.max(**self.quarantine_turn.insert(Arc::clone(&self.cluster.quarantine).lock_owned().await));
            }
            let failure = match self.try_workers(std::mem::take(&mut tried)).await {
                Ok(attempt) => return Ok(attempt),
                Err(failure) => failure,
            };
            let max_wait = match failure {
                Failure::Invalid { .. } if lost.is_none() => return Err(failure),
                _ if self.is_committed => self.cluster.worker_wait,
                Failure::Unavailable(_) if self.cluster.registry().card().is_some() => NEW_REQUEST_WAIT,
                _ => return Err(failure),
            };
            let a_worker_is_up = async {
                sleep(RETRY_PAUSE).await;
                self.cluster.until(|registry| registry.decoders().next().is_some()).await;
            };
            if timeout_at(since + max_wait.min(self.cluster.worker_wait), a_worker_is_up).await.is_err() {
                return Err(failure);
            }
        }
    }

    /// Gives each decode worker that has not been `tried` one chance.
    async fn try_workers(&mut self, mut tried: Vec<usize>) -> Result<Attempt, Failure> {
        let mut failure = None;
        while let Some(route) = self.route(&tried) {
            tried.push(route.decode);
            match self.offer(&route).await {
                Ok(generation) => {
                    (self.is_committed, self.beside) = (true, None);
                    self.quarantine_turn.iter_mut().for_each(|accepted| **accepted = Instant::now());
                    return Ok(Attempt::new(route, generation));
                }
                Err(LinkError::Refused(refusal @ Failure::Invalid { .. })) if self.request.resume.is_none() => {
                    return Err(refusal);
                }
                // A 429 wins over other failures, because it tells the client to come back soon.
                Err(LinkError::Refused(refusal @ Failure::Overloaded(_))) => failure = Some(refusal),
                Err(error) => {
                    route.decode_load.poll_soon();
                    let url = route.decode_load.link().url();
                    failure.get_or_insert_with(|| Failure::Unavailable(format!("decode worker {url}: {error}")));
                    if matches!(error, LinkError::Lost(_)) {
                        self.retries.lost_decode();
                        self.retries.check()?;
                    }
                }
            }
        }
        Err(failure.unwrap_or_else(|| self.cluster.registry().outage()))
    }

    /// A frozen worker accepts connections and never answers, so the wait ends when polling gives up on it.
    async fn offer(&mut self, route: &Route) -> Result<Generation, LinkError> {
        tokio::select! {
            biased;
            answer = route.decode_load.link().generate(&self.request, route.handoff) => answer,
            () = route.decode_load.until(Availability::is_down) => {
                self.is_committed = true;
                Err(LinkError::Unreachable("it went down before it took the request".into()))
            }
        }
    }

    /// Chooses the workers for the next attempt, and sets its hint.
    fn route(&mut self, tried: &[usize]) -> Option<Route> {
        let requirements = Requirements { request: &self.request, tried, prefill: self.retries.may_use_prefill() };
        let beside = self.beside.map(|WorkerId(slot)| slot).filter(|slot| !tried.contains(slot));
        let stay =
            || Route::beside(&self.cluster, beside?, |registry, slot| requirements.decoders(registry).contains(&slot));
        let choose = || Route::choose(&self.cluster, &PromptIds::of(&self.request, &self.cluster), &requirements);
        // A draining worker still takes the siblings of its own requests, if no other worker will.
        let stay_anyway = || Route::beside(&self.cluster, beside?, WorkerRegistry::is_up);
        let mut route = stay().or_else(choose).or_else(stay_anyway)?;
        self.request.revision = self.cluster.registry().entry(route.decode).reported.revision;
        if !self.client_hinted {
            self.request.hint = route.hint.take().inspect(|_| count_hint("made"));
        }
        Some(route)
    }
}
