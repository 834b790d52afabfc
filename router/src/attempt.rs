//! One attempt to run a request on a decode worker, and what can interrupt it.

use std::time::Duration;

use baton_request::{Event, Failure, Lineage, Phase, Request};
use baton_server::{Events, Generation, Role};
use futures_util::future::{BoxFuture, pending};
use futures_util::{FutureExt, StreamExt};

use crate::coalesce::coalesce;
use crate::route::Route;
use crate::worker::Availability;

/// How long a request that no other worker took stays where it is, before it tries to migrate again.
const MIGRATION_RETRY: Duration = Duration::from_secs(1);

/// Why a request should move to other workers.
pub(crate) enum Interruption {
    /// Its worker died, froze or broke off, for this reason.
    Lost(String),
    /// Its worker is draining or has changed its role, but would still finish it.
    Leaving,
    /// Its prefill worker is down. Its decode worker would find that out too, and compute the prompt.
    PrefillLost,
}

/// A request that a decode worker has queued.
pub(crate) struct Attempt {
    pub route: Route,
    /// The lineage that the worker admitted it under.
    pub lineage: Option<Lineage>,
    events: Events,
    interruption: BoxFuture<'static, Interruption>,
}

impl Attempt {
    pub fn new(route: Route, Generation { events, lineage, .. }: Generation) -> Self {
        Self { interruption: watch(&route, Duration::ZERO), route, lineage, events: coalesce(events) }
    }

    /// The next event for the client. It is recorded in `request` too, so that the answer can be resumed.
    pub async fn next(&mut self, request: &mut Request) -> Result<Event, Interruption> {
        loop {
            let event = tokio::select! {
                biased;
                event = self.events.next() => event.expect("a link's events end with `Finished` or `Failed`"),
                interruption = &mut self.interruption => return Err(interruption),
            };
            match &event {
                // No other worker would do better.
                Event::Failed(Failure::Invalid { .. }) => {}
                Event::Failed(failure) => return Err(Interruption::Lost(failure.to_string())),
                Event::Started(started) => {
                    if let Some(prefill) = self.route.prefill_load.as_ref().filter(|_| started.fallback.is_some()) {
                        prefill.poll_soon();
                    }
                    if let Some(&(_, tail)) = started.phases.iter().find(|(phase, _)| *phase == Phase::Transfer) {
                        self.route.decode_load.costs().observe_transfer(started.transferred_tokens as usize, tail);
                    }
                    self.route.end_prefill();
                    self.interruption = watch(&self.route, Duration::ZERO);
                }
                _ => {}
            }
            if request.follow(&event) {
                return Ok(event);
            }
        }
    }

    /// Keeps the request on this worker, after an interruption that did not lose it.
    pub fn stay(&mut self) {
        self.interruption = watch(&self.route, MIGRATION_RETRY);
    }
}

/// Completes at the route's next interruption. Until `quiet` has passed, only a lost worker counts.
fn watch(route: &Route, quiet: Duration) -> BoxFuture<'static, Interruption> {
    let lost = route.decode_load.until(Availability::is_down);
    let leaving = route.decode_load.until(|availability| availability != Availability::Serves(Role::Decode));
    let prefill_lost = route.prefill_load.as_ref().map(|load| load.until(Availability::is_down));
    let non_fatal = async move {
        if !quiet.is_zero() {
            tokio::time::sleep(quiet).await;
        }
        tokio::select! {
            () = leaving => Interruption::Leaving,
            () = prefill_lost.map_or(pending().right_future(), FutureExt::left_future) => Interruption::PrefillLost,
        }
    };
    Box::pin(async move {
        tokio::select! {
            biased;
            () = lost => Interruption::Lost("it is down".into()),
            interruption = non_fatal => interruption,
        }
    })
}
