//! One request's way through the cluster: to a worker, and on to another whenever that one is lost or leaves.

use std::sync::Arc;
use std::time::Duration;

use baton_request::{AdmissionClass, Event, Failure, REQUEST_LOG, Request};
use baton_server::{Events, Generation, LinkError, Move, Trail, WorkerId};
use futures_util::{StreamExt, stream};
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use crate::attempt::{Attempt, Trouble};
use crate::cluster::Cluster;
use crate::losses::Losses;
use crate::placer::{Prompt, Route, Wanted};
use crate::roster::Roster;
use crate::worker::Standing;

/// How long a new request waits if no decode worker is up. It covers a quick restart, and is still a prompt refusal.
const NEW_REQUEST_WAIT: Duration = Duration::from_millis(1500);
/// Between two rounds of offers.
const PAUSE: Duration = Duration::from_millis(50);
const MOVES: &str = "baton_router_moves_total";
const GIVEN_UP: &str = "baton_router_given_up_total";

pub(crate) async fn generate(
    cluster: Arc<Cluster>,
    mut request: Request,
    beside: Option<WorkerId>,
) -> Result<Generation, Failure> {
    let client_hinted = request.hint.as_ref().is_some_and(|hint| {
        let ours = cluster.roster().members().any(|it| it.verdict.healthy && it.heard.control == Some(hint.peer));
        count_hint(if ours { "kept" } else { "dropped" });
        ours
    });
    request.tokenizer = cluster.roster().tokenizer();
    let (is_owed, losses) = (request.admission == AdmissionClass::Sibling, Losses::default());
    let trail = Trail::default();
    let mut dispatch = Dispatch { cluster, request, client_hinted, beside, is_owed, losses, turn: None, trail };
    let attempt = dispatch.submit(None).await?;
    dispatch.record(&attempt, None);
    let (worker, trail) = (WorkerId(attempt.route.decode), dispatch.trail.clone());
    let events = stream::unfold(Some((dispatch, attempt)), |state| async { Some(next(state?).await) });
    Ok(Generation { events: events.fuse().boxed(), worker, trail })
}

type State = (Dispatch, Attempt);

async fn next((mut dispatch, mut attempt): State) -> (Event, Option<State>) {
    let (event, mut state) = match attempt.next(&mut dispatch.request).await {
        Ok(event) => (event, Some((dispatch, attempt))),
        Err(trouble) => {
            // In a task, so that a client that stops reading cannot keep the turn of the suspects. Dropping the set ends it.
            let mut task = JoinSet::from_iter([dispatch.recover(attempt, trouble)]);
            let outcome = task.join_next().await.expect("it has a task");
            let outcome = outcome.unwrap_or_else(|error| Err(Failure::Unavailable(error.to_string())));
            outcome.unwrap_or_else(|failure| {
                metrics::counter!(GIVEN_UP).increment(1);
                (Event::Failed(failure), None)
            })
        }
    };
    if let (Event::Token(_), Some((dispatch, _))) = (&event, &mut state) {
        dispatch.losses.progressed();
    }
    let state = state.filter(|_| !event.is_last());
    (event, state)
}

/// A counter that first appears at 1 shows no increase, so an alert would miss that event.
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
    /// It follows the answer.
    request: Request,
    /// Whether the request came with a hint that names one of our workers. Any other is replaced before it is sent.
    client_hinted: bool,
    beside: Option<WorkerId>,
    /// Whether it or its first sample was accepted, or a worker kept it waiting. It is then refused only after a long wait.
    is_owed: bool,
    losses: Losses,
    /// See [`Cluster::suspects`].
    turn: Option<OwnedMutexGuard<Instant>>,
    trail: Trail,
}

impl Dispatch {
    /// Notes where the request has gone. A `cause` of its moving is a label for metrics, and the same in words.
    fn record(&self, Attempt { route, .. }: &Attempt, cause: Option<(&'static str, String)>) {
        let (label, cause) = cause.unzip();
        label.into_iter().for_each(|label| metrics::counter!(MOVES, "cause" => label).increment(1));
        let decode = route.decode_load.link().url().to_owned();
        let prefill = route.prefill.as_ref().map(|(_, load)| load.link().url().to_owned());
        tracing::debug!(target: REQUEST_LOG, id = self.request.id, decode, prefill, cause, "routed");
        self.trail.add(Move { decode, prefill, cause });
    }

    /// Moves the request until it has its next event.
    async fn recover(mut self, mut attempt: Attempt, mut trouble: Trouble) -> Result<(Event, Option<State>), Failure> {
        loop {
            if let Some(finish) = self.request.finish() {
                return Ok((Event::Finished(finish), None));
            }
            attempt = match trouble {
                Trouble::Lost(why) => self.replace(attempt, &why).await?,
                Trouble::Leaving => self.improve(attempt, ("leaving", "its decode worker began to leave")).await,
                Trouble::PrefillLost => {
                    self.losses.lost_prefill();
                    attempt.route.end_prefill();
                    self.improve(attempt, ("prefill_lost", "its prefill worker was lost")).await
                }
            };
            trouble = match attempt.next(&mut self.request).await {
                Ok(event) => {
                    self.turn = None;
                    return Ok((event, Some((self, attempt))));
                }
                Err(trouble) => trouble,
            };
        }
    }

    async fn replace(&mut self, lost: Attempt, why: &str) -> Result<Attempt, Failure> {
        lost.route.decode_load.suspect();
        let (worker, url) = (lost.route.decode, lost.route.decode_load.link().url().to_owned());
        drop(lost);
        self.losses.lost_decode();
        self.request.admission = AdmissionClass::Failover;
        let attempt = self.submit(Some(worker)).await.map_err(|failure| {
            tracing::warn!(id = self.request.id, "gave a request up: {failure}");
            Failure::Unavailable(format!("decode worker {url} was lost ({why}), and {failure}"))
        })?;
        self.record(&attempt, Some(("lost", format!("its decode worker was lost ({why})"))));
        Ok(attempt)
    }

    /// Keeps `attempt` unless another worker takes the request.
    async fn improve(&mut self, mut attempt: Attempt, (label, cause): (&'static str, &str)) -> Attempt {
        self.request.admission = AdmissionClass::Migration;
        match self.offer_around(Vec::new()).await {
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

    /// Offers the request around until a worker queues it or its time is up. `lost` is the worker that last had it.
    async fn submit(&mut self, lost: Option<usize>) -> Result<Attempt, Failure> {
        let (mut since, mut tried) = (Instant::now(), Vec::from_iter(lost));
        loop {
            self.losses.check()?;
            // Only a task may hold the turn, and a first offer is not made in one.
            if lost.is_some() && self.losses.is_suspect() && self.turn.is_none() {
                since = since.max(**self.turn.insert(Arc::clone(&self.cluster.suspects).lock_owned().await));
            }
            let failure = match self.offer_around(std::mem::take(&mut tried)).await {
                Ok(attempt) => return Ok(attempt),
                Err(failure) => failure,
            };
            let patience = match failure {
                Failure::Invalid { .. } if lost.is_none() => return Err(failure),
                _ if self.is_owed => self.cluster.worker_wait,
                Failure::Unavailable(_) if self.cluster.roster().card().is_some() => NEW_REQUEST_WAIT,
                _ => return Err(failure),
            };
            let a_worker_is_up = async {
                sleep(PAUSE).await;
                self.cluster.until(|roster| roster.decoders().next().is_some()).await;
            };
            if timeout_at(since + patience.min(self.cluster.worker_wait), a_worker_is_up).await.is_err() {
                return Err(failure);
            }
        }
    }

    /// Gives each decode worker that has not been `tried` one chance.
    async fn offer_around(&mut self, mut tried: Vec<usize>) -> Result<Attempt, Failure> {
        let mut failure = None;
        while let Some(route) = self.route(&tried) {
            tried.push(route.decode);
            match self.offer(&route).await {
                Ok(events) => {
                    (self.is_owed, self.beside) = (true, None);
                    self.turn.iter_mut().for_each(|accepted| **accepted = Instant::now());
                    return Ok(Attempt::new(route, events));
                }
                Err(LinkError::Refused(refusal @ Failure::Invalid { .. })) if self.request.resume.is_none() => {
                    return Err(refusal);
                }
                // A full worker is the better news: it is worth coming back soon.
                Err(LinkError::Refused(refusal @ Failure::Overloaded(_))) => failure = Some(refusal),
                Err(error) => {
                    route.decode_load.suspect();
                    let url = route.decode_load.link().url();
                    failure.get_or_insert_with(|| Failure::Unavailable(format!("decode worker {url}: {error}")));
                    if matches!(error, LinkError::Lost(_)) {
                        self.losses.lost_decode();
                        self.losses.check()?;
                    }
                }
            }
        }
        Err(failure.unwrap_or_else(|| self.cluster.roster().outage()))
    }

    /// A frozen worker accepts connections and never answers, so the wait ends when polling gives up on it.
    async fn offer(&mut self, route: &Route) -> Result<Events, LinkError> {
        let prefill = route.prefill.as_ref().map(|(address, _)| *address);
        tokio::select! {
            biased;
            answer = route.decode_load.link().generate(&self.request, prefill) => answer,
            () = route.decode_load.until(Standing::is_down) => {
                self.is_owed = true;
                Err(LinkError::Unreachable("it went down before it took the request".into()))
            }
        }
    }

    /// Chooses the workers for the next attempt, and sets its hint.
    fn route(&mut self, tried: &[usize]) -> Option<Route> {
        let wanted = Wanted { request: &self.request, tried, prefill: self.losses.may_use_prefill() };
        let beside = self.beside.map(|WorkerId(seat)| seat).filter(|seat| !tried.contains(seat));
        let stay = || Route::beside(&self.cluster, beside?, |roster, seat| wanted.decoders(roster).contains(&seat));
        let choose = || Route::choose(&self.cluster, &Prompt::of(&self.request, &self.cluster), &wanted);
        // A worker that is leaving still takes the siblings of what it has, if no other will.
        let stay_anyway = || Route::beside(&self.cluster, beside?, Roster::is_up);
        let mut route = stay().or_else(choose).or_else(stay_anyway)?;
        if !self.client_hinted {
            self.request.hint = route.hint.take().inspect(|_| count_hint("made"));
        }
        Some(route)
    }
}
