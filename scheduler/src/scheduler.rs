//! The scheduler's interface. It routes each event to the part that it concerns, and then plans.
//!
//! What spans several parts is in `reports`, for events from the ranks, in `rooms`, for events from peers, and in `operator`.

mod finish;
mod operator;
mod reports;
mod rooms;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use baton_hicache::{KeyChain, PageKey, TenantId};
use baton_request::{AdmissionClass, CachedTokens, Failure, Guide, Lineage, Namespace, Request, TokenId};

use crate::admission::Admission;
use crate::answer::Answer;
use crate::cache::{CacheManager, Tiers};
use crate::canary::Canary;
use crate::catalog::{Variant, Variants};
use crate::config::token_limit;
use crate::exports::Exports;
use crate::ids::SeqId;
use crate::imports::Imports;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::queue::Queue;
use crate::sequence::{Goal, Sequence};
use crate::steps::Steps;
use crate::{Action, Catalog, Command, Config, Event, Intake, Loadable, RequestId, Stats, Tick};

/// One worker's scheduler. Give it events with [`handle`](Self::handle), then [`poll`](Self::poll) until it has no action.
pub struct Scheduler {
    config: Arc<Config>,
    variants: Variants,
    queue: Queue,
    admission: Admission,
    steps: Steps,
    cache: CacheManager,
    imports: Imports,
    exports: Exports,
    canary: Canary,
    out: Outbox,
    /// The sequence of each answer that has not ended.
    requests: HashMap<RequestId, SeqId>,
    intake: Intake,
    is_paused: bool,
    /// Whether anything has happened since the last planning.
    has_changed: bool,
}

impl Scheduler {
    /// An idle scheduler with an empty cache.
    pub fn new(config: Config) -> Self {
        let config = Arc::new(config);
        Self {
            variants: Variants::new(Catalog::new(config.epoch.clone())),
            queue: Queue::new(&config),
            admission: Admission::new(&config),
            steps: Steps::new(&config),
            cache: CacheManager::new(&config),
            imports: Imports::new(&config),
            exports: Exports::new(&config),
            canary: Canary::new(config.canary),
            out: Outbox::new(&config),
            requests: HashMap::new(),
            intake: config.intake,
            is_paused: false,
            has_changed: false,
            config,
        }
    }

    /// Whether `request` may be submitted now: it is valid, it can fit, and the queue has room. Gives the lineage that it
    /// would have.
    pub fn check(&self, request: &Request) -> Result<Lineage, Failure> {
        token_limit(&self.config, request)?;
        let lineage = self.variant_of(request)?.lineage();
        let Config { max_running, max_queued, policies, .. } = *self.config;
        if request.priority != 0 && policies.priority.is_none() {
            let message = "priority needs workers that were started with --enable-priority-scheduling";
            return Err(Failure::invalid("priority", message));
        }
        let is_full = match request.admission {
            AdmissionClass::First { .. } => {
                let places = max_running + max_queued;
                self.queue.len() + self.queue.expected() >= places
                    && !self.queue.tenants.is_owed_a_place(TenantId::of(&request.namespace), places)
            }
            AdmissionClass::Migration => self.queue.len() >= max_running,
            AdmissionClass::Sibling | AdmissionClass::Failover => false,
        };
        if is_full {
            return Err(Failure::Overloaded(format!(
                "the worker is full: it runs {max_running} requests (--max-running-requests) and queues {max_queued} \
                 (--max-queued-requests)"
            )));
        }
        Ok(lineage)
    }

    fn variant_of(&self, Request { namespace, lineage, .. }: &Request) -> Result<Variant, Failure> {
        let Some(lineage) = lineage else { return self.variants.current(&namespace.adapter) };
        let gone = || Failure::Unavailable("the answer was begun with other weights or numerics".into());
        self.variants.of_lineage(&namespace.adapter, *lineage).ok_or_else(gone)
    }

    /// Takes an event that happened at `now`.
    pub fn handle(&mut self, now: Tick, event: Event) {
        self.out.now = now;
        self.has_changed = true;
        match event {
            Event::Submit { id, request, prefill, guide } => self.submit(id, *request, prefill, guide),
            Event::Abort(id) => self.abort(id),
            Event::Advanced(id, guide) => self.advanced(id, guide),
            Event::Rank(rank, report) => self.on_report(rank, report),
            Event::FromPrefill(room, message) => self.on_prefill_message(room, message),
            Event::FromDecode(room, message) => self.on_decode_message(room, message),
            Event::Intake(intake) => self.set_intake(intake),
            Event::Serve(catalog) => self.serve(*catalog),
            Event::Memory(it) => _ = self.cache.tiers.issue(Command::Memory(it), Purpose::Memory, &mut self.out),
            Event::Pause(is_paused) => self.set_paused(is_paused),
            Event::Retract => self.retract(),
            Event::AbortAll => self.abort_all(),
            Event::Verify => self.canary.request(),
            Event::Timeout => {
                self.expire_waits(now);
                self.expire_rooms(now);
            }
        }
    }

    /// The next thing to do, if there is any.
    pub fn poll(&mut self) -> Option<Action> {
        if std::mem::take(&mut self.has_changed) && !self.out.is_halted() {
            self.schedule();
        }
        self.out.pop()
    }

    /// When to send [`Event::Timeout`].
    pub fn deadline(&self) -> Option<Tick> {
        let rooms = self.imports.deadlines().chain(self.exports.deadlines()).map(|(_, deadline)| deadline);
        let waits = self.queue.waits().filter_map(|(_, wait)| wait.deadline);
        let unloads = self.variants.retired().filter_map(|loadable| self.variants.expected_until(loadable));
        rooms.chain(waits).chain(self.steps.deadlines()).chain(unloads).min()
    }

    /// How much of `prompt` L1 and L2 each hold, and the keys to ask L3 for. It changes nothing.
    pub fn probe(&self, prompt: &[TokenId], namespace: &Namespace) -> (CachedTokens, Vec<PageKey>) {
        let (Tiers { device, host, .. }, page_tokens) = (&self.cache.tiers, self.config.page_tokens());
        let Ok(variant) = self.variants.current(&namespace.adapter) else { return Default::default() };
        let mut chain = KeyChain::new(&variant.root(), namespace, page_tokens);
        chain.extend(prompt);
        let [device, host] = [device, host].map(|tier| (tier.hit(chain.keys()) * page_tokens) as u32);
        (CachedTokens { device, host, ..CachedTokens::default() }, chain.keys().to_vec())
    }

    /// Empties L1 and L2, unless something is in progress. Requests that cannot be admitted are not in progress.
    pub fn flush(&mut self) -> bool {
        let (stats, is_stopped) = (self.stats(), self.is_paused || !self.variants.catalog.has_pool);
        let is_clean = Stats { requests: if is_stopped { stats.running } else { stats.requests }, ..stats }.is_clean();
        if is_clean {
            self.cache.tiers.flush(&mut self.out);
        }
        is_clean
    }

    /// How things stand. It also checks that no page has been lost.
    pub fn stats(&self) -> Stats {
        let Tiers { device, host, .. } = &self.cache.tiers;
        Stats {
            requests: self.requests.len(),
            rooms: self.imports.len() + self.exports.len(),
            running: self.queue.running.len(),
            waiting: self.queue.len() - self.queue.running.len(),
            waiting_tokens: self.queue.waiting_tokens(),
            steps: self.steps.in_flight(),
            retired: self.variants.retired().filter(|it| matches!(it, Loadable::Weights(_))).count(),
            unloading: self.out.pending.count(|purpose| matches!(purpose, Purpose::Unload)),
            pages: device.counts(),
            group_pages: device.group_counts(),
            host_pages: host.counts(),
            counters: self.out.counters,
        }
    }

    /// Admits sequences and issues steps until no more can be.
    fn schedule(&mut self) {
        if self.cache.take_condemned() {
            self.abandon_tainted();
        }
        let Self { variants, queue, admission, steps, cache, imports, exports, canary, out, requests, .. } = self;
        let mut has_retried = false;
        loop {
            if self.is_paused {
                break;
            }
            admission.admit(variants, queue, imports, exports, cache, out);
            let before = (out.counters.preemptions, queue.is_short_of_pages);
            let is_planned = steps.plan(queue, imports, cache, out);
            // What was preempted may fit now. If not, exports have the room, and their end is an event.
            let retries = before != (out.counters.preemptions, queue.is_short_of_pages) && !has_retried;
            if is_planned {
                admission.refresh(out.counters.steps, queue, &mut cache.tiers);
            } else if !retries {
                break;
            }
            has_retried = !is_planned;
        }
        for request in std::mem::take(&mut out.unguided) {
            let least_chance = steps.least_chance(queue);
            let sequence = requests.get(&request).and_then(|&id| queue.admitted_mut(id));
            if let Some(Goal::Generate(answer)) = sequence.map(|sequence| &mut sequence.goal) {
                answer.catch_up_guide(least_chance, out);
            }
        }
        steps.send_deferred(queue, imports, cache, out);
        canary.poll(&mut cache.tiers, out);
        cache.tiers.announce_rest(out);
        self.unload_unused();
    }

    fn submit(&mut self, id: RequestId, request: Request, prefill: Option<SocketAddr>, guide: Option<Box<dyn Guide>>) {
        let limit = token_limit(&self.config, &request).expect("the request was checked");
        let variant = self.variant_of(&request).expect("the request was checked");
        let answer = Answer::new(id, &request, limit, guide, &variant, &self.config);
        let sequence = Sequence::new(request, variant, Goal::Generate(Box::new(answer)), prefill, &self.config);
        self.requests.insert(id, self.queue.push(sequence, &mut self.cache.tiers, &self.config, &mut self.out));
    }

    fn abort(&mut self, request: RequestId) {
        if let Some(&id) = self.requests.get(&request) {
            self.out.counters.aborts += 1;
            if let Some(sequence) =
                self.queue.get(id).filter(|it| it.answer().is_some_and(|answer| answer.wants_experts))
            {
                self.variants.expect(sequence.variant.clone(), self.out.now);
            }
            self.remove(id);
        }
    }

    fn advanced(&mut self, request: RequestId, guide: Result<Box<dyn Guide>, Failure>) {
        let Some(&id) = self.requests.get(&request) else { return };
        match (guide, self.queue.admitted_mut(id)) {
            (Ok(guide), Some(Sequence { goal: Goal::Generate(answer), tokens, .. })) => {
                answer.return_guide(guide, tokens.len());
            }
            (Ok(_), _) => unreachable!("only an answer that has had a token lends its guide"),
            (Err(failure), _) => {
                self.out.push(Action::Output(request, baton_request::Event::Failed(failure)));
                self.remove(id);
            }
        }
    }

    /// Takes a sequence's table away, and has it wait again.
    fn requeue(&mut self, id: SeqId) -> Option<&mut Sequence> {
        self.queue.requeue(id, &mut self.imports, &mut self.cache, &mut self.out)
    }

    /// Forgets a sequence, unless it has gone already.
    fn remove(&mut self, id: SeqId) {
        let sequence = self.queue.remove(id, &mut self.imports, &mut self.cache, &mut self.out);
        let Some((sequence, answer)) = sequence.as_ref().and_then(|it| Some((it, it.answer()?))) else { return };
        self.requests.remove(&answer.id);
        let is_alone = sequence.admission == AdmissionClass::First { others: 0 };
        if let Some(sent) = answer.first_sample_at.filter(|_| !is_alone) {
            self.variants.expect(sequence.variant.clone(), sent);
        }
    }
}
