//! The `sched` thread: feeds the scheduler its events and carries its actions to where they belong.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use baton_hicache::{Change, PageKey};
use baton_request::{CachedTokens, Failure, Guide, Namespace, REQUEST_LOG, Request, TokenId};
use baton_scheduler::{Action, Command, Event, Intake, RequestId, Scheduler, Stats, Verdict};
use baton_transfer::Control;
use baton_transfer::protocol::ToPrefill;
use tokio::sync::oneshot;

use crate::outlet::Outlet;
use crate::pulse::Pulse;
use crate::rank::Rank;
use crate::ranks::Crew;
use crate::telemetry::Telemetry;

/// Events that are taken before the scheduler acts. More than one lets a burst of requests share a step.
const EVENTS_AT_ONCE: usize = 256;
/// Each mask has a thread to itself, so that none waits behind a costly one. They start when they are needed.
const MAX_MASK_THREADS: usize = baton_budget::job::MAX_THREADS;
pub(crate) const STALLED: &str = "a step has stalled: no rank has computed within --stall-timeout";

pub(crate) enum Message {
    Submit {
        id: RequestId,
        request: Box<Request>,
        prefill: Option<SocketAddr>,
        guide: Option<Box<dyn Guide>>,
        outlet: Outlet,
        admitted: oneshot::Sender<Result<(), Failure>>,
    },
    Check(Box<Request>, oneshot::Sender<Result<(), Failure>>),
    Event(Event),
    /// The reply says too whether the worker has stalled.
    Stats(oneshot::Sender<(Stats, bool)>),
    Intake(Intake),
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
    /// Who waits for the verification in progress, and who for the one after it: a new one would start it over.
    verifiers: [Vec<oneshot::Sender<Verdict>>; 2],
    on_change: Box<dyn FnMut(Change) + Send>,
    epoch: Instant,
    pulse: Pulse,
    /// The operator's, which a stall overrides while it lasts.
    intake: Intake,
    is_stalled: bool,
}

impl Driver {
    pub fn new(
        scheduler: Scheduler,
        rank: Rank,
        crew: Arc<Crew>,
        control: Arc<Control>,
        on_change: Box<dyn FnMut(Change) + Send>,
        pulse: Pulse,
        intake: Intake,
    ) -> Self {
        Self {
            scheduler,
            rank,
            crew,
            control,
            outlets: HashMap::new(),
            verifiers: Default::default(),
            on_change,
            epoch: Instant::now(),
            pulse,
            intake,
            is_stalled: false,
        }
    }

    /// `outbox` leads to `inbox`.
    pub fn run(mut self, inbox: &Receiver<Message>, outbox: Sender<Message>) {
        let (telemetry, masks) = (Telemetry::new(), Masks::new(outbox));
        loop {
            telemetry.publish(&self.scheduler.stats());
            let deadline = self.scheduler.deadline().map(|tick| self.epoch + tick);
            let wakes = [deadline, self.pulse.ends_at(), self.pulse.stalls_at().filter(|_| !self.is_stalled)];
            let wait = wakes.into_iter().flatten().min().map(|at| at.saturating_duration_since(Instant::now()));
            let first = match inbox.recv_timeout(wait.unwrap_or(Duration::MAX)) {
                Ok(message) => Some(message),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            for message in first.into_iter().chain(inbox.try_iter().take(EVENTS_AT_ONCE)) {
                if !self.take(message) {
                    return;
                }
            }
            if has_passed(deadline) {
                self.handle(Event::Timeout);
            }
            self.check_pulse();
            while let Some(action) = self.scheduler.poll() {
                self.act(action, &masks);
            }
        }
    }

    fn check_pulse(&mut self) {
        if has_passed(self.pulse.ends_at()) {
            self.crew.halt("no rank has finished a layer within --watchdog-timeout");
        }
        if self.is_stalled != has_passed(self.pulse.stalls_at()) {
            self.is_stalled = !self.is_stalled;
            if self.is_stalled {
                tracing::warn!("the worker is unhealthy: {STALLED}");
            } else {
                tracing::info!("the worker makes progress again");
            }
            self.announce_intake();
        }
    }

    fn start_verifying(&mut self) {
        if self.verifiers[0].is_empty() && !self.verifiers[1].is_empty() {
            self.verifiers.reverse();
            self.handle(Event::Verify);
        }
    }

    fn announce_intake(&mut self) {
        self.handle(Event::Intake(if self.is_stalled { Intake::Stalled } else { self.intake }));
    }

    fn handle(&mut self, event: Event) {
        self.scheduler.handle(self.epoch.elapsed(), event);
    }

    /// Says whether to go on. Whoever asked a question may have left, so replies can fail.
    fn take(&mut self, message: Message) -> bool {
        match message {
            Message::Submit { id, request, prefill, guide, outlet, admitted } => {
                let verdict = self.scheduler.check(&request);
                if verdict.is_ok() {
                    self.outlets.insert(id, outlet);
                    self.handle(Event::Submit { id, request, prefill, guide });
                }
                let _ = admitted.send(verdict);
            }
            Message::Check(request, reply) => _ = reply.send(self.scheduler.check(&request)),
            Message::Event(event) => {
                match &event {
                    Event::Abort(id) => _ = self.outlets.remove(id),
                    Event::Rank(_, report) => self.pulse.heard(report, Instant::now()),
                    Event::FromDecode(_, ToPrefill::Claim(claim)) => {
                        tracing::debug!(target: REQUEST_LOG, id = claim.id, prompt_tokens = claim.prompt.len(), "claimed");
                    }
                    _ => {}
                }
                self.handle(event);
            }
            Message::Stats(reply) => _ = reply.send((self.scheduler.stats(), self.is_stalled)),
            Message::Intake(intake) => {
                self.intake = intake;
                self.announce_intake();
            }
            Message::Flush(reply) => _ = reply.send(self.scheduler.flush()),
            Message::Probe(prompt, namespace, reply) => _ = reply.send(self.scheduler.probe(&prompt, &namespace)),
            Message::Verify(reply) => {
                self.verifiers[1].push(reply);
                self.start_verifying();
            }
            Message::Stop => return false,
        }
        true
    }

    fn act(&mut self, action: Action, masks: &Masks) {
        match action {
            Action::ToRanks(order) => {
                if matches!(order.command, Command::Step { .. }) {
                    self.pulse.issued(order.id, Instant::now());
                }
                self.crew.send(&order);
                self.rank.run(order);
            }
            Action::Open(room, peer) => self.control.open(room, peer),
            Action::ToPrefill(room, message) => self.control.to_prefill(room, *message),
            Action::ToDecode(room, message) => self.control.to_decode(room, message),
            Action::Advance(id, guide, token) => masks.advance(id, guide, token),
            Action::Changed(change) => (self.on_change)(change),
            Action::Damaged(message) => tracing::error!("{message}"),
            Action::Verified(verdict) => {
                self.verifiers[0].drain(..).for_each(|reply| _ = reply.send(verdict.clone()));
                self.start_verifying();
            }
            Action::Halt(reason) => self.crew.halt(&reason),
            Action::Output(id, event) => {
                let last = event.is_last();
                let is_cut_off = self.outlets.get(&id).is_some_and(|outlet| !outlet.send(event));
                if last || is_cut_off {
                    self.outlets.remove(&id);
                }
                if is_cut_off {
                    self.handle(Event::Abort(id));
                }
            }
        }
    }
}

/// Moves guides past their tokens, beside the forward pass.
struct Masks {
    threads: tokio::runtime::Runtime,
    outbox: Sender<Message>,
}

impl Masks {
    fn new(outbox: Sender<Message>) -> Self {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let threads = builder.thread_name("mask").max_blocking_threads(MAX_MASK_THREADS).build();
        Self { threads: threads.expect("a runtime with no I/O needs nothing from the system"), outbox }
    }

    fn advance(&self, id: RequestId, mut guide: Box<dyn Guide>, token: TokenId) {
        let outbox = self.outbox.clone();
        self.threads.spawn_blocking(move || {
            let advanced = guide.accept(token).map(|()| guide);
            let _ = outbox.send(Message::Event(Event::Advanced(id, advanced)));
        });
    }
}

fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|at| at <= Instant::now())
}
