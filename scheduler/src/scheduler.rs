//! Routes each event to the part that it concerns.

use std::collections::HashMap;
use std::net::SocketAddr;

use baton_hicache::{KeyChain, PageKey};
use baton_request::{AdmissionClass, CachedTokens, Failure, Guide, Namespace, Phase, Request, Stop, TokenId};
use baton_transfer::protocol::{Claim, RoomId, ToDecode, ToPrefill};

use crate::answer::Answer;
use crate::api::token_limit;
use crate::canary::Canary;
use crate::exports::Exports;
use crate::imports::{Ending, Imports};
use crate::queue::{self, Queue};
use crate::ranks::{Pending, Purpose};
use crate::restore::{Coming, Job, Progress};
use crate::sequence::{Goal, Handoff, SeqId, Sequence};
use crate::steps::Steps;
use crate::worker::Worker;
use crate::{Action, CommandId, Config, Event, Intake, Outcome, PrefetchPolicy, Report, RequestId, Stats, Tick};

const STALLED: &str = "it has stalled";
const BAD_PAGE: &str = "a cached page was bad";

/// One worker's scheduler. Give it events with [`handle`](Self::handle), then [`poll`](Self::poll) until it has no action.
pub struct Scheduler {
    worker: Worker,
    queue: Queue,
    steps: Steps,
    imports: Imports,
    exports: Exports,
    canary: Canary,
    requests: HashMap<RequestId, SeqId>,
    /// Whether anything has happened since the last planning.
    changed: bool,
}

impl Scheduler {
    /// An idle scheduler with an empty cache.
    pub fn new(config: Config) -> Self {
        Self {
            worker: Worker::new(config),
            queue: Queue::default(),
            steps: Steps::default(),
            imports: Imports::default(),
            exports: Exports::default(),
            canary: Canary::default(),
            requests: HashMap::new(),
            changed: false,
        }
    }

    /// Whether `request` may be submitted now: it is valid, it can fit, and the queue has room.
    pub fn check(&self, request: &Request) -> Result<(), Failure> {
        let config = &self.worker.config;
        token_limit(config, request)?;
        let Config { max_running, max_queued, .. } = *config;
        let is_full = match request.admission {
            AdmissionClass::First { .. } => self.queue.len() + self.queue.expected() >= max_running + max_queued,
            AdmissionClass::Migration => self.queue.len() >= max_running,
            AdmissionClass::Sibling | AdmissionClass::Failover => false,
        };
        if is_full {
            return Err(Failure::Overloaded(format!(
                "the worker is full: it runs {max_running} requests (--max-running-requests) and queues {max_queued} \
                 (--max-queued-requests)"
            )));
        }
        Ok(())
    }

    /// Takes an event that happened at `now`.
    pub fn handle(&mut self, now: Tick, event: Event) {
        self.worker.now = now;
        self.changed = true;
        match event {
            Event::Verify => self.canary.request(),
            Event::Submit { id, request, prefill, guide } => self.submit(id, *request, prefill, guide),
            Event::Abort(id) => {
                if let Some(&sequence) = self.requests.get(&id) {
                    self.worker.counters.aborts += 1;
                    self.end(sequence);
                }
            }
            Event::Advanced(id, guide) => self.advanced(id, guide),
            Event::Intake(intake) => {
                self.worker.config.intake = intake;
                if intake == Intake::Stalled {
                    self.exports.rooms().into_iter().for_each(|room| self.refuse(room, STALLED.into()));
                }
            }
            Event::Rank(rank, report) => self.report(rank, report),
            Event::FromPrefill(room, message) => {
                let ending = self.imports.message(room, message, &mut self.worker);
                self.import_ended(ending);
            }
            Event::FromDecode(room, ToPrefill::Claim(_) | ToPrefill::Fetch(_))
                if let Some(reason) = self.closed_because() =>
            {
                self.refuse(room, reason.into());
            }
            Event::FromDecode(room, ToPrefill::Claim(claim)) => {
                if let Err(refusal) = self.claim(room, claim) {
                    self.refuse(room, refusal);
                }
            }
            Event::FromDecode(room, ToPrefill::Fetch(fetch)) => {
                if self.exports.contains(room) || !self.exports.fetch(room, &fetch, &mut self.worker) {
                    self.refuse(room, "it does not hold the pages".into());
                }
            }
            Event::FromDecode(room, ToPrefill::Release) if self.exports.contains(room) => {
                // A sequence that still runs has yet to pass its check.
                if !self.exports.release(room).is_some_and(|id| self.queue.running.contains_key(&id)) {
                    self.close_export(room, ToDecode::Intact);
                }
            }
            Event::FromDecode(room, _) => {
                self.exports.check_offered(room, &mut self.worker);
                self.refuse(room, "the room has ended".into());
            }
            Event::Timeout => self.expire(now),
        }
    }

    /// The next thing to do, if there is any.
    pub fn poll(&mut self) -> Option<Action> {
        if std::mem::take(&mut self.changed) && !self.worker.is_halted {
            if std::mem::take(&mut self.worker.is_tainted) {
                self.abandon_tainted();
            }
            let mut has_retried = false;
            loop {
                self.queue.admit(&mut self.imports, &mut self.exports, &mut self.worker);
                let before = (self.worker.counters.preemptions, self.queue.is_short);
                let planned = self.steps.plan(&mut self.queue, &mut self.imports, &mut self.worker);
                // What was preempted may fit now. If not, exports have the room, and their end is an event.
                let retries = before != (self.worker.counters.preemptions, self.queue.is_short) && !has_retried;
                if !planned && !retries {
                    break;
                }
                has_retried = !planned;
            }
            self.steps.send_late_draws(&mut self.queue, &mut self.worker);
            self.canary.poll(&mut self.worker);
            self.worker.announce_evictions();
        }
        self.worker.actions.pop_front()
    }

    /// When to send [`Event::Timeout`].
    pub fn deadline(&self) -> Option<Tick> {
        let rooms = self.imports.deadlines().chain(self.exports.deadlines()).map(|(_, deadline)| deadline);
        let steps = [self.steps.pause.deadline, self.steps.mask_deadline].into_iter().flatten();
        rooms.chain(self.queue.waits().filter_map(|(_, wait)| wait.deadline)).chain(steps).min()
    }

    /// How much of `prompt` L1 and L2 each hold, and the keys to ask L3 for. It changes nothing.
    pub fn probe(&self, prompt: &[TokenId], namespace: &Namespace) -> (CachedTokens, Vec<PageKey>) {
        let Worker { config, cache, host, .. } = &self.worker;
        let mut chain = KeyChain::new(&config.key_root, namespace, config.page_tokens());
        chain.extend(prompt);
        let [device, host] = [cache, host].map(|tier| (tier.hit(chain.keys()) * config.page_tokens()) as u32);
        (CachedTokens { device, host, ..CachedTokens::default() }, chain.keys().to_vec())
    }

    /// Empties L1 and L2, unless something is in progress.
    pub fn flush(&mut self) -> bool {
        let clean = self.stats().is_clean();
        if clean {
            self.worker.flush();
        }
        clean
    }

    /// How things stand. It also checks that no page has been lost.
    pub fn stats(&self) -> Stats {
        Stats {
            requests: self.requests.len(),
            rooms: self.imports.len() + self.exports.len(),
            running: self.queue.running.len(),
            waiting: self.queue.len() - self.queue.running.len(),
            waiting_tokens: self.queue.waiting_tokens(),
            pages: self.worker.cache.counts(),
            group_pages: self.worker.cache.group_counts(),
            host_pages: self.worker.host.counts(),
            counters: self.worker.counters,
        }
    }

    fn submit(&mut self, id: RequestId, request: Request, prefill: Option<SocketAddr>, guide: Option<Box<dyn Guide>>) {
        let config = &self.worker.config;
        let limit = token_limit(config, &request).expect("the request was checked");
        let answer = Answer::new(id, &request, limit, guide, config);
        let sequence = Sequence::new(request, Goal::Generate(Box::new(answer)), prefill, config);
        self.requests.insert(id, self.queue.push(sequence, &mut self.worker));
    }

    fn advanced(&mut self, request: RequestId, guide: Result<Box<dyn Guide>, Failure>) {
        let Some(&id) = self.requests.get(&request) else { return };
        match (guide, self.queue.admitted_mut(id).map(|sequence| &mut sequence.goal)) {
            (Ok(guide), Some(Goal::Generate(answer))) => answer.guide = Some(guide),
            (Ok(_), _) => unreachable!("only an answer that has had a token lends its guide"),
            (Err(failure), _) => {
                self.worker.act(Action::Output(request, baton_request::Event::Failed(failure)));
                self.end(id);
            }
        }
    }

    fn closed_because(&self) -> Option<&'static str> {
        match self.worker.config.intake {
            Intake::Claims | Intake::Fetches => None,
            Intake::Draining => Some("it is draining"),
            Intake::Stalled => Some(STALLED),
        }
    }

    fn claim(
        &mut self,
        room: RoomId,
        Claim { prompt, namespace, have_pages, scoring, hint, .. }: Claim,
    ) -> Result<(), String> {
        let config = &self.worker.config;
        if config.intake != Intake::Claims {
            return Err("it is not a prefill worker".into());
        }
        let stop = Stop { max_tokens: Some(0), ..Stop::default() };
        let request = Request { prompt, namespace, prompt_scoring: scoring, stop, hint, ..Request::default() };
        self.check(&request).map_err(|refusal| refusal.to_string())?;
        let sequence = Sequence::new(request, Goal::Export(room), None, config);
        if self.exports.contains(room) || have_pages as usize > sequence.cacheable().len() {
            return Err("the claim broke the protocol".into());
        }
        let boundary = sequence.cacheable().len();
        self.exports.open(room, Some(self.queue.push(sequence, &mut self.worker)), have_pages as usize, boundary);
        Ok(())
    }

    /// Ends a room that a peer opened, whether or not it got as far as an export.
    fn refuse(&mut self, room: RoomId, reason: String) {
        let verdict = ToDecode::Revoked(format!("the prefill worker gave up: {reason}"));
        if self.exports.contains(room) {
            self.close_export(room, verdict);
        } else {
            self.worker.act(Action::ToDecode(room, verdict));
        }
    }

    fn close_export(&mut self, room: RoomId, verdict: ToDecode) {
        if let Some(sequence) = self.exports.close(room, verdict, &mut self.worker) {
            self.end(sequence);
        }
    }

    /// Has whatever holds a condemned page start again without it.
    fn abandon_tainted(&mut self) {
        for room in self.exports.tainted(&self.worker) {
            self.refuse(room, BAD_PAGE.into());
        }
        let tainted = self.queue.running.iter().filter(|(_, resident)| self.worker.cache.is_tainted(&resident.lease));
        tainted.map(|(&id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.abandon(id));
    }

    /// Takes from a running sequence a table that has a bad page.
    fn abandon(&mut self, id: SeqId) {
        let resident = self.queue.running.get_mut(&id).expect("it runs");
        let (is_over, is_granted) = (resident.is_over(), resident.computes() && resident.restore.is_none());
        match &mut resident.sequence.goal {
            &mut Goal::Export(room) if is_granted => return self.refuse(room, BAD_PAGE.into()),
            Goal::Generate(_) if is_over => return self.complete(id),
            Goal::Generate(answer) => answer.uncount_cached(),
            Goal::Export(_) => {}
        }
        self.queue.requeue(id, &mut self.imports, &mut self.worker);
    }

    fn checked(&mut self, command: CommandId, bad: &[(usize, String)]) {
        let check = self.worker.checks.remove(&command).expect("the check is in flight");
        let id = check.owner.as_ref().map(|owner| owner.id);
        let mut resident = id.and_then(|id| self.queue.running.get_mut(&id)).filter(|resident| check.is_of(resident));
        let is_sound = check.end(bad, resident.as_deref_mut(), &mut self.worker);
        let Some((id, resident)) = id.zip(resident) else { return };
        if !is_sound {
            self.abandon(id);
        } else if resident.review(id, &mut self.worker) {
            self.complete(id);
        }
    }

    /// Ends a running sequence that has nothing left to do.
    fn complete(&mut self, id: SeqId) {
        match &mut self.queue.running.get_mut(&id).expect("it runs").sequence.goal {
            Goal::Generate(answer) => answer.finish(&mut self.worker),
            &mut Goal::Export(room) if self.exports.is_released(room) => self.close_export(room, ToDecode::Intact),
            Goal::Export(_) => {}
        }
        self.end(id);
    }

    fn report(&mut self, rank: usize, report: Report) {
        let ended = match self.worker.ranks.gather(rank, report) {
            Ok(ended) => ended,
            Err(divergence) => return self.worker.halt(divergence),
        };
        if let Some(Pending { order, purpose, leases, outcome, .. }) = ended {
            let command = order.id;
            leases.into_iter().for_each(|(tier, lease)| self.worker.tier(tier).release(lease));
            match purpose {
                Purpose::Step => {
                    let Outcome::Sampled(tokens) = outcome else { panic!("a step ended with {outcome:?}") };
                    for id in self.steps.finish(command, tokens, &mut self.queue, &mut self.exports, &mut self.worker) {
                        self.complete(id);
                    }
                }
                Purpose::Grant(room) => self.exports.granted(room, &mut self.worker),
                Purpose::Stage(room) => self.exports.staged(room, outcome.pages(), &mut self.worker),
                Purpose::Read(room) => {
                    let ending = self.imports.read_finished(room, outcome, &mut self.worker);
                    self.import_ended(ending);
                }
                Purpose::Lookup(id) => self.queue.looked_up(id, outcome.pages(), &self.worker),
                Purpose::Restore(id) if self.queue.awaits(id, &[Job::Copy(command), Job::Store(command)]) => {
                    self.restored(id, outcome.pages());
                }
                Purpose::BackUp => self.worker.backed_up(outcome.pages()),
                Purpose::Save => self.worker.saved(command, &outcome),
                Purpose::Sweep => self.canary.checked(outcome.bad_pages(), &mut self.worker),
                Purpose::Check => self.checked(command, &outcome.bad_pages()),
                Purpose::Restore(_) | Purpose::None => {}
            }
        }
        self.steps.announce(&mut self.exports, &mut self.worker);
    }

    /// The source that a sequence was waiting for gave `good` pages.
    fn restored(&mut self, id: SeqId, good: usize) {
        let (imports, worker) = (&mut self.imports, &mut self.worker);
        let resident = self.queue.running.get_mut(&id).expect("it is restoring");
        let plan = match resident.restore.take().expect("it is restoring").what {
            Coming::Pages(plan) => plan,
            Coming::Part(loan) => {
                if good == 0
                    && let Some(next) = loan.replace(id, resident, worker)
                {
                    return resident.restore = Some(next);
                }
                resident.sequence.enter(Phase::Compute, worker.now);
                return queue::begin(resident, loan.end(good == 1, worker), &mut self.exports, worker);
            }
        };
        match plan.advance(good, (id, &mut resident.sequence, &resident.lease), imports, worker) {
            Progress::Continues(restore) => resident.restore = Some(restore),
            Progress::Complete if resident.handoff.is_some() => resident.settle(worker),
            // A hand-off that counted on the missing pages is cancelled, and claimed again with them.
            Progress::Complete | Progress::Short => _ = self.queue.requeue(id, imports, worker),
        }
    }

    fn import_ended(&mut self, ending: Option<Ending>) {
        let Some((room, id, result)) = ending else { return };
        if self.queue.awaits(id, &[Job::Room(room)]) {
            return self.restored(id, result.map_or(0, |landed| landed.pages));
        }
        match result {
            Ok(landed) => {
                let resident = self.queue.running.get_mut(&id).expect("a room ends with its sequence");
                resident.handoff = Some(Handoff::Landed(Box::new(landed)));
                resident.settle(&mut self.worker);
            }
            Err(reason) => {
                self.worker.counters.failed_imports += 1;
                let sequence = self.queue.requeue(id, &mut self.imports, &mut self.worker);
                sequence.expect("a room ends with its sequence").fall_back(reason);
            }
        }
    }

    /// A lookup or a restore has had its time.
    fn give_up(&mut self, id: SeqId) {
        let prefetch = self.worker.config.policies.prefetch;
        let costs_nothing = prefetch == PrefetchPolicy::BestEffort && self.queue.has_backlog(id, &self.worker);
        let Some(wait) = self.queue.wait_mut(id) else { return };
        if costs_nothing {
            wait.deadline = prefetch.patience(0).map(|patience| self.worker.now + patience);
            return;
        }
        wait.cancel(&mut self.imports, &mut self.worker);
        if let Job::Room(_) = wait.job {
            self.restored(id, 0);
        }
    }

    fn expire(&mut self, now: Tick) {
        let timeout = self.worker.config.handoff_timeout;
        let overdue = self.queue.waits().filter(|(_, wait)| wait.deadline.is_some_and(|deadline| deadline <= now));
        overdue.map(|(id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.give_up(id));
        let late = |(room, deadline): (RoomId, Tick)| (deadline <= now).then_some(room);
        for room in self.imports.deadlines().filter_map(late).collect::<Vec<_>>() {
            let ending = self.imports.fail(room, format!("the transfer stalled for {timeout:?}"), &mut self.worker);
            self.import_ended(ending);
        }
        for room in self.exports.deadlines().filter_map(late).collect::<Vec<_>>() {
            self.refuse(room, format!("the pages were not pulled within {timeout:?}"));
        }
    }

    /// Forgets a sequence, unless it has gone already.
    fn end(&mut self, id: SeqId) {
        let sequence = self.queue.remove(id, &mut self.imports, &mut self.worker);
        if let Some(answer) = sequence.as_ref().and_then(Sequence::answer) {
            self.requests.remove(&answer.id);
        }
    }
}
