//! The `sched` thread: feeds the scheduler its events and carries its actions to where they belong.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use baton_hicache::{Change, PageKey};
use baton_request::{CachedTokens, Failure, Namespace, Request, Started, TokenId};
use baton_scheduler::{Action, Event, RequestId, Scheduler, Stats, Verdict};
use baton_transfer::Control;
use tokio::sync::{mpsc, oneshot};

use crate::rank::Rank;
use crate::ranks::Crew;
use crate::telemetry::Telemetry;

/// Events that are taken before the scheduler acts. More than one lets a burst of requests share a step.
const EVENTS_AT_ONCE: usize = 256;

/// An answer's events. Its token limit bounds it, so a client that does not read holds up nothing and no page.
pub(crate) type Outlet = mpsc::UnboundedSender<baton_request::Event>;

pub(crate) enum Message {
    Submit {
        id: RequestId,
        request: Box<Request>,
        prefill: Option<SocketAddr>,
        outlet: Outlet,
        admitted: oneshot::Sender<Result<(), Failure>>,
    },
    Event(Event),
    Stats(oneshot::Sender<Stats>),
    Flush(oneshot::Sender<bool>),
    Probe(Vec<TokenId>, Namespace, oneshot::Sender<(CachedTokens, Vec<PageKey>)>),
    Verify(oneshot::Sender<Verdict>),
    Stop,
}

pub(crate) struct Driver {
    scheduler: Scheduler,
    rank: Rank,
    crew: Arc<Crew>,
    control: Arc<Control>,
    outlets: HashMap<RequestId, Outlet>,
    /// Who waits for the next verdict.
    verifiers: Vec<oneshot::Sender<Verdict>>,
    on_change: Box<dyn FnMut(Change) + Send>,
    epoch: Instant,
}

impl Driver {
    pub fn new(
        scheduler: Scheduler,
        rank: Rank,
        crew: Arc<Crew>,
        control: Arc<Control>,
        on_change: Box<dyn FnMut(Change) + Send>,
    ) -> Self {
        Self {
            scheduler,
            rank,
            crew,
            control,
            outlets: HashMap::new(),
            verifiers: Vec::new(),
            on_change,
            epoch: Instant::now(),
        }
    }

    pub fn run(mut self, inbox: &Receiver<Message>) {
        let telemetry = Telemetry::new();
        loop {
            telemetry.publish(&self.scheduler.stats());
            let deadline = self.scheduler.deadline();
            let first = match inbox
                .recv_timeout(deadline.map_or(Duration::MAX, |at| at.saturating_sub(self.epoch.elapsed())))
            {
                Ok(message) => Some(message),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            for message in first.into_iter().chain(inbox.try_iter().take(EVENTS_AT_ONCE)) {
                if !self.take(message) {
                    return;
                }
            }
            if deadline.is_some_and(|at| at <= self.epoch.elapsed()) {
                self.handle(Event::Timeout);
            }
            while let Some(action) = self.scheduler.poll() {
                self.act(action);
            }
        }
    }

    fn handle(&mut self, event: Event) {
        self.scheduler.handle(self.epoch.elapsed(), event);
    }

    /// Says whether to go on. Whoever asked a question may have left, so replies can fail.
    fn take(&mut self, message: Message) -> bool {
        match message {
            Message::Submit { id, request, prefill, outlet, admitted } => {
                let verdict = self.scheduler.check(&request);
                if verdict.is_ok() {
                    self.outlets.insert(id, outlet);
                    self.handle(Event::Submit { id, request, prefill });
                }
                let _ = admitted.send(verdict);
            }
            Message::Event(event) => {
                if let Event::Abort(id) = &event {
                    self.outlets.remove(id);
                }
                self.handle(event);
            }
            Message::Stats(reply) => _ = reply.send(self.scheduler.stats()),
            Message::Flush(reply) => _ = reply.send(self.scheduler.flush()),
            Message::Probe(prompt, namespace, reply) => _ = reply.send(self.scheduler.probe(&prompt, &namespace)),
            Message::Verify(reply) => {
                self.verifiers.push(reply);
                self.handle(Event::Verify);
            }
            Message::Stop => return false,
        }
        true
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::ToRanks(order) => {
                self.crew.send(&order);
                self.rank.run(order);
            }
            Action::Open(room, peer) => self.control.open(room, peer),
            Action::ToPrefill(room, message) => self.control.to_prefill(room, message),
            Action::ToDecode(room, message) => self.control.to_decode(room, message),
            Action::Changed(change) => (self.on_change)(change),
            Action::Damaged(message) => tracing::error!("{message}"),
            Action::Verified(verdict) => self.verifiers.drain(..).for_each(|reply| _ = reply.send(verdict.clone())),
            Action::Halt(reason) => self.crew.halt(&reason),
            Action::Output(id, event) => {
                if let baton_request::Event::Started(Started { fallback: Some(reason), .. }) = &event {
                    tracing::warn!("a hand-off failed, so the prompt was computed here: {reason}");
                }
                let last = matches!(event, baton_request::Event::Finished(_));
                if let Some(outlet) = self.outlets.get(&id) {
                    let _ = outlet.send(event);
                }
                if last {
                    self.outlets.remove(&id);
                }
            }
        }
    }
}
