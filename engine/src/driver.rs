//! The scheduler's event loop, on the `sched` thread. It feeds events to the scheduler and dispatches its actions.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use baton_hicache::{Change, PageKey};
use baton_request::{CachedTokens, Failure, Guide, Lineage, Namespace, REQUEST_LOG, Request, TokenId};
use baton_scheduler::{
    Action, Command, Event, Intake, MemoryCommand, Outcome, RequestId, Scheduler, Stats, VerifyReport,
};
use baton_transfer::Control;
use baton_transfer::protocol::ToPrefill;
use tokio::sync::oneshot;

use crate::output::OutputSender;
use crate::rank::Rank;
use crate::ranks::RankSupervisor;
use crate::telemetry::Telemetry;
use crate::watchdog::Watchdog;

/// The most events that are handled before the scheduler acts. More than one lets a burst of requests share a step.
const EVENTS_AT_ONCE: usize = 256;
pub(crate) const STALLED: &str = "a step has stalled: no rank has computed within --stall-timeout";

pub(crate) enum Message {
    Submit {
        id: RequestId,
        request: Box<Request>,
        prefill: Option<SocketAddr>,
        guide: Option<Box<dyn Guide>>,
        output: OutputSender,
        admitted: oneshot::Sender<Result<Lineage, Failure>>,
    },
    Check(Box<Request>, oneshot::Sender<Result<Lineage, Failure>>),
    Event(Event),
    /// The reply also says whether the worker has stalled.
    Stats(oneshot::Sender<(Stats, bool)>),
    Intake(Intake),
    Flush(oneshot::Sender<bool>),
    Probe(Vec<TokenId>, Namespace, oneshot::Sender<(CachedTokens, Vec<PageKey>)>),
    Verify(oneshot::Sender<VerifyReport>),
    Memory(MemoryCommand, oneshot::Sender<Outcome>),
    Stop,
}

pub(crate) struct Driver {
    scheduler: Scheduler,
    rank: Rank,
    supervisor: Arc<RankSupervisor>,
    control: Arc<Control>,
    outputs: HashMap<RequestId, OutputSender>,
    /// The callers that wait for the cache verification in progress, and those that wait for the next one. Starting a
    /// verification during another would restart it.
    verifiers: [Vec<oneshot::Sender<VerifyReport>>; 2],
    /// The caller that waits for the change to memory in progress.
    memory_reply: Option<oneshot::Sender<Outcome>>,
    on_change: Box<dyn FnMut(Change) + Send>,
    started: Instant,
    watchdog: Watchdog,
    /// The intake that the operator has set. A stall overrides it while it lasts.
    intake: Intake,
    is_stalled: bool,
    telemetry: Telemetry,
}

impl Driver {
    pub fn new(
        scheduler: Scheduler,
        rank: Rank,
        supervisor: Arc<RankSupervisor>,
        control: Arc<Control>,
        on_change: Box<dyn FnMut(Change) + Send>,
        watchdog: Watchdog,
        intake: Intake,
    ) -> Self {
        Self {
            scheduler,
            rank,
            supervisor,
            control,
            outputs: HashMap::new(),
            verifiers: Default::default(),
            memory_reply: None,
            on_change,
            started: Instant::now(),
            watchdog,
            intake,
            is_stalled: false,
            telemetry: Telemetry::new(),
        }
    }

    /// Runs until [`Message::Stop`]. `outbox` is a sender for `inbox`.
    pub fn run(mut self, inbox: &Receiver<Message>, outbox: Sender<Message>) {
        loop {
            self.telemetry.publish(&self.scheduler.stats());
            let deadline = self.scheduler.deadline().map(|tick| self.started + tick);
            let wakes = [deadline, self.watchdog.expires_at(), self.watchdog.stalls_at().filter(|_| !self.is_stalled)];
            let wait = wakes.into_iter().flatten().min().map(|at| at.saturating_duration_since(Instant::now()));
            let first = match inbox.recv_timeout(wait.unwrap_or(Duration::MAX)) {
                Ok(message) => Some(message),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            for message in first.into_iter().chain(inbox.try_iter().take(EVENTS_AT_ONCE)) {
                if !self.handle_message(message) {
                    return;
                }
            }
            if has_passed(deadline) {
                self.handle(Event::Timeout);
            }
            self.check_watchdog();
            let mut has_published = false;
            while let Some(action) = self.scheduler.poll() {
                // A client that has its whole answer must find it counted in `/metrics`.
                if !has_published && matches!(&action, Action::Output(_, event) if event.is_last()) {
                    self.telemetry.publish(&self.scheduler.stats());
                    has_published = true;
                }
                self.act(action, &outbox);
            }
        }
    }

    fn check_watchdog(&mut self) {
        if has_passed(self.watchdog.expires_at()) {
            self.supervisor.halt("no rank has finished a layer within --watchdog-timeout");
        }
        if self.is_stalled != has_passed(self.watchdog.stalls_at()) {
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
        self.scheduler.handle(self.started.elapsed(), event);
    }

    /// Returns whether the loop should go on. A caller may have left, so failed replies are ignored.
    fn handle_message(&mut self, message: Message) -> bool {
        match message {
            Message::Submit { id, request, prefill, guide, output, admitted } => {
                let verdict = self.scheduler.check(&request);
                if verdict.is_ok() {
                    self.outputs.insert(id, output);
                    self.handle(Event::Submit { id, request, prefill, guide });
                }
                let _ = admitted.send(verdict);
            }
            Message::Check(request, reply) => _ = reply.send(self.scheduler.check(&request)),
            Message::Event(event) => {
                match &event {
                    Event::Abort(id) => _ = self.outputs.remove(id),
                    Event::Rank(_, report) => self.watchdog.on_report(report, Instant::now()),
                    Event::FromDecode(_, ToPrefill::Claim(claim)) => {
                        tracing::debug!(target: REQUEST_LOG, id = claim.id, prompt_tokens = claim.prompt.len(), "claimed");
                    }
                    _ => {}
                }
                self.handle(event);
            }
            Message::Stats(reply) => {
                // Published first, so that `/metrics` is never behind a status that was read before it.
                let stats = self.scheduler.stats();
                self.telemetry.publish(&stats);
                let _ = reply.send((stats, self.is_stalled));
            }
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
            Message::Memory(command, reply) => {
                assert!(self.memory_reply.replace(reply).is_none(), "memory is changed by one command at a time");
                self.handle(Event::Memory(command));
            }
            Message::Stop => return false,
        }
        true
    }

    fn act(&mut self, action: Action, outbox: &Sender<Message>) {
        match action {
            Action::ToRanks(order) => {
                if matches!(order.command, Command::Step { .. } | Command::Draft(_)) {
                    self.watchdog.on_step_issued(order.id, Instant::now());
                }
                self.supervisor.send(&order);
                self.rank.run(order);
            }
            Action::Open(room, peer) => self.control.open(room, peer),
            Action::ToPrefill(room, message) => self.control.to_prefill(room, *message),
            Action::ToDecode(room, message) => self.control.to_decode(room, message),
            Action::Advance(id, guide, advance) => {
                let outbox = outbox.clone();
                let done = move |guide| _ = outbox.send(Message::Event(Event::Advanced(id, guide)));
                guide.advance(*advance, Box::new(done));
            }
            Action::Changed(change) => (self.on_change)(change),
            Action::Damaged(message) => tracing::error!("{message}"),
            Action::Verified(verdict) => {
                self.verifiers[0].drain(..).for_each(|reply| _ = reply.send(verdict.clone()));
                self.start_verifying();
            }
            Action::Done(outcome) => _ = self.memory_reply.take().map(|reply| reply.send(*outcome)),
            Action::Halt(reason) => self.supervisor.halt(&reason),
            Action::Output(id, event) => {
                let last = event.is_last();
                let is_cut_off = self.outputs.get(&id).is_some_and(|output| !output.send(event));
                if last || is_cut_off {
                    self.outputs.remove(&id);
                }
                if is_cut_off {
                    self.handle(Event::Abort(id));
                }
            }
        }
    }
}

fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|at| at <= Instant::now())
}
