//! A request's stay on one decode worker, and what can end it early.

use std::time::Duration;

use baton_request::{Event, Failure, Request};
use baton_server::{Events, Role};
use futures_util::future::{BoxFuture, pending};
use futures_util::{FutureExt, StreamExt};

use crate::gather::gather;
use crate::placer::Route;
use crate::worker::Standing;

/// How long a request that nobody else would take stays, before it is offered around again.
const STAY: Duration = Duration::from_secs(1);

/// Why a request should go elsewhere.
pub(crate) enum Trouble {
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
    events: Events,
    trouble: BoxFuture<'static, Trouble>,
}

impl Attempt {
    pub fn new(route: Route, events: Events) -> Self {
        Self { trouble: watch(&route, Duration::ZERO), route, events: gather(events) }
    }

    /// The next event that is news to the client, which `request` then takes in.
    pub async fn next(&mut self, request: &mut Request) -> Result<Event, Trouble> {
        loop {
            let event = tokio::select! {
                biased;
                event = self.events.next() => event.expect("a link's events end with `Finished` or `Failed`"),
                trouble = &mut self.trouble => return Err(trouble),
            };
            match &event {
                // No other worker would do better.
                Event::Failed(Failure::Invalid { .. }) => {}
                Event::Failed(failure) => return Err(Trouble::Lost(failure.to_string())),
                Event::Started(started) => {
                    if let Some((_, prefill)) = self.route.prefill.as_ref().filter(|_| started.fallback.is_some()) {
                        prefill.suspect();
                    }
                    self.route.end_prefill();
                    self.trouble = watch(&self.route, Duration::ZERO);
                }
                _ => {}
            }
            if request.follow(&event) {
                return Ok(event);
            }
        }
    }

    /// Goes on after a trouble that was not a loss.
    pub fn stay(&mut self) {
        self.trouble = watch(&self.route, STAY);
    }
}

/// Only a loss is reported before `quiet` has passed.
fn watch(route: &Route, quiet: Duration) -> BoxFuture<'static, Trouble> {
    let lost = route.decode_load.until(Standing::is_down);
    let leaving = route.decode_load.until(|standing| standing != Standing::Serves(Role::Decode));
    let prefill_lost = route.prefill.as_ref().map(|(_, load)| load.until(Standing::is_down));
    let lesser = async move {
        if !quiet.is_zero() {
            tokio::time::sleep(quiet).await;
        }
        tokio::select! {
            () = leaving => Trouble::Leaving,
            () = prefill_lost.map_or(pending().right_future(), FutureExt::left_future) => Trouble::PrefillLost,
        }
    };
    Box::pin(async move {
        tokio::select! {
            biased;
            () = lost => Trouble::Lost("it is down".into()),
            trouble = lesser => trouble,
        }
    })
}
