//! The simulated cluster: a router that calls the real policies, its workers, and a queue of events.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use baton_server::{Role, WorkerStatus};

use super::load::{Arrival, Machine, Scenario};
use super::worker::{Prompt, RequestId, Worker};
use crate::costs::WorkerCosts;
use crate::handoff::{HandoffPolicy, Pairing, Side};
use crate::policy::{Cached, Candidate, Policy};
use crate::roles::balancer::{Balancer, Ratio, Switch};
use crate::roles::demand::{DemandMeter, Reading};

pub const WORKERS: usize = 16;
const POLL: Duration = Duration::from_secs(1);
/// A stream that moves computes this many tokens again, which its old worker had not yet shared. It fetches the rest.
const UNSHARED_TOKENS: usize = 256;
/// Pages move while the prompt is computed, so only this share of the transfer comes after it.
const TRANSFER_TAIL: f64 = 0.25;

#[derive(Default)]
pub struct Outcome {
    pub offered: usize,
    /// The requests that met both limits on latency.
    pub good: usize,
    /// The times at which a worker changed its role.
    pub switches: Vec<f64>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Arrives(RequestId),
    StepEnds(usize),
    /// The last pages of a hand-off have arrived, after this long.
    Pulled(RequestId, Duration),
    Poll,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    decode: usize,
    /// The worker that computes its prompt, which may be the decode worker.
    computer: usize,
    /// The tokens that it computes.
    uncached_tokens: usize,
    tokens_left: usize,
    first_token: Option<f64>,
}

/// What the router keeps for one worker.
#[derive(Default)]
struct RouterView {
    status: WorkerStatus,
    costs: WorkerCosts,
    load: usize,
    queued_tokens: usize,
    last_chosen: u64,
}

struct Simulation<'a> {
    machine: Machine,
    patience_seconds: f64,
    arrivals: &'a [Arrival],
    requests: Vec<Progress>,
    workers: Vec<Worker>,
    views: Vec<RouterView>,
    routed: u64,
    meter: DemandMeter,
    balancer: Option<Balancer>,
    events: BinaryHeap<Reverse<(Duration, Event)>>,
    now: f64,
    outcome: Outcome,
}

/// Serves `arrivals` on a cluster that starts with `prefill` prefill workers.
pub fn run(scenario: &Scenario, arrivals: &[Arrival], prefill: usize, auto_roles: bool) -> Outcome {
    let role = |worker| if worker < prefill { Role::Prefill } else { Role::Decode };
    let mut simulation = Simulation {
        machine: scenario.machine,
        patience_seconds: scenario.patience * scenario.machine.first_token_limit,
        arrivals,
        requests: vec![Progress::default(); arrivals.len()],
        workers: (0..WORKERS).map(|worker| Worker::new(role(worker))).collect(),
        views: (0..WORKERS).map(|_| RouterView::default()).collect(),
        routed: 0,
        meter: DemandMeter::default(),
        balancer: auto_roles.then(Balancer::default),
        events: BinaryHeap::new(),
        now: arrivals[0].at,
        outcome: Outcome { offered: arrivals.len(), ..Outcome::default() },
    };
    simulation.after(0.0, Event::Arrives(0));
    simulation.after(0.0, Event::Poll);
    while let Some(Reverse((at, event))) = simulation.events.pop() {
        simulation.now = at.as_secs_f64();
        simulation.handle(event);
    }
    assert!(simulation.views.iter().all(|view| view.load + view.queued_tokens == 0), "a request never ended");
    simulation.outcome
}

impl Simulation<'_> {
    fn after(&mut self, seconds: f64, event: Event) {
        self.events.push(Reverse((Duration::from_secs_f64(self.now + seconds), event)));
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Arrives(id) => {
                let shape = self.arrivals[id].shape;
                self.requests[id].tokens_left = shape.answer_tokens;
                self.route(id, self.choose(Role::Decode, |_| true).expect("one is left"), shape.prompt_tokens);
                if let Some(next) = self.arrivals.get(id + 1) {
                    self.after(next.at - self.now, Event::Arrives(id + 1));
                }
            }
            Event::StepEnds(worker) => self.end_step(worker),
            Event::Pulled(id, tail) => {
                let (decode, tokens) = (self.requests[id].decode, self.context_tokens(id));
                self.views[decode].costs.observe_transfer(tokens, tail);
                self.end_prompt(id);
                self.workers[decode].join(id, tokens, self.requests[id].tokens_left);
                self.advance(decode);
            }
            Event::Poll => {
                self.poll();
                if !self.events.is_empty() {
                    self.after(POLL.as_secs_f64(), Event::Poll);
                }
            }
        }
    }

    fn all_tokens(&self, id: RequestId) -> usize {
        self.arrivals[id].shape.prompt_tokens + self.arrivals[id].shape.answer_tokens
    }

    fn context_tokens(&self, id: RequestId) -> usize {
        self.all_tokens(id) - self.requests[id].tokens_left
    }

    /// The router's choice among the workers of a role. No two prompts start alike.
    fn choose(&self, role: Role, will_do: impl Fn(&Worker) -> bool) -> Option<usize> {
        let candidate = |worker: usize| {
            let RouterView { load, last_chosen, .. } = self.views[worker];
            Candidate { worker, load, cached: Cached::default(), computes: true, last_chosen }
        };
        let workers = (0..WORKERS).filter(|&at| self.workers[at].role == role && will_do(&self.workers[at]));
        Policy::CacheAware.choose(1, &Vec::from_iter(workers.map(candidate)))
    }

    /// Sends a request to `decode`. A hint lets a worker fetch all but `uncached_tokens` of its context.
    fn route(&mut self, id: RequestId, decode: usize, uncached_tokens: usize) {
        let tokens = self.context_tokens(id);
        let pays = |&prefill: &usize| {
            let (ours, theirs) = (&self.views[decode], &self.views[prefill]);
            let queued_tokens = theirs.queued_tokens.max(theirs.status.waiting_tokens);
            let pairing = Pairing {
                decode: Side { costs: ours.costs, uncached_tokens: tokens, queued_tokens: ours.queued_tokens },
                prefill: Side { costs: theirs.costs, uncached_tokens, queued_tokens },
                streams: ours.load,
                page_tokens: 16,
            };
            pairing.decide(HandoffPolicy::Auto).reason.hands_off()
        };
        let computer = self.choose(Role::Prefill, |_| true).filter(pays).unwrap_or(decode);
        self.requests[id] = Progress { decode, computer, uncached_tokens, ..self.requests[id] };
        self.routed += 1;
        (self.views[decode].last_chosen, self.views[computer].last_chosen) = (self.routed, self.routed);
        self.views[decode].load += 1;
        self.views[computer].load += usize::from(computer != decode);
        self.views[computer].queued_tokens += uncached_tokens;
        self.workers[decode].waiting.push_back((id, tokens));
        self.advance(decode);
    }

    fn is_abandoned(&self, id: RequestId) -> bool {
        self.requests[id].first_token.is_none() && self.now > self.arrivals[id].at + self.patience_seconds
    }

    /// Lets a worker admit what it has room for, and begin a step.
    fn advance(&mut self, worker: usize) {
        while let Some(&(id, _)) = self.workers[worker].waiting.front()
            && (self.is_abandoned(id) || self.workers[worker].has_room(self.all_tokens(id), &self.machine))
        {
            self.workers[worker].waiting.pop_front();
            let Progress { computer, uncached_tokens, .. } = self.requests[id];
            self.workers[worker].running += 1;
            self.workers[worker].held_tokens += self.all_tokens(id);
            self.workers[worker].imports += usize::from(computer != worker);
            if self.is_abandoned(id) {
                self.end_prompt(id);
                self.release(id);
            } else {
                self.workers[computer].prompts.push_back(Prompt { id, tokens_left: uncached_tokens, has_begun: false });
                self.begin_step(computer);
            }
        }
        self.begin_step(worker);
    }

    fn begin_step(&mut self, worker: usize) {
        if let Some(seconds) = self.workers[worker].begin_step(&self.machine) {
            self.after(seconds, Event::StepEnds(worker));
        }
    }

    fn end_step(&mut self, worker: usize) {
        let step = self.workers[worker].end_step();
        for id in step.started {
            self.requests[id].first_token.get_or_insert(self.now);
        }
        while let Some((id, _)) = self.workers[worker].take_stream(false) {
            self.finish(id);
        }
        for id in step.computed {
            let (Progress { decode, first_token, tokens_left, .. }, tokens) =
                (self.requests[id], self.context_tokens(id));
            if decode == worker {
                self.end_prompt(id);
                self.workers[worker].join(id, tokens, tokens_left);
            } else {
                // A stream that moves has little to compute, so its transfer is not hidden.
                let share = if first_token.is_some() { 1.0 } else { TRANSFER_TAIL };
                let seconds = share * self.machine.moved_token * tokens as f64;
                self.after(seconds, Event::Pulled(id, Duration::from_secs_f64(seconds)));
            }
        }
        let mut freed = Vec::new();
        while let Some(&Prompt { id, has_begun: false, .. }) = self.workers[worker].prompts.front()
            && self.is_abandoned(id)
        {
            self.workers[worker].prompts.pop_front();
            self.end_prompt(id);
            self.release(id);
            freed.push(self.requests[id].decode);
        }
        freed.into_iter().chain([worker]).for_each(|worker| self.advance(worker));
    }

    fn end_prompt(&mut self, id: RequestId) {
        let Progress { decode, computer, uncached_tokens, .. } = self.requests[id];
        self.views[computer].queued_tokens -= uncached_tokens;
        self.views[computer].load -= usize::from(computer != decode);
        self.workers[decode].imports -= usize::from(computer != decode);
    }

    fn release(&mut self, id: RequestId) {
        let decode = self.requests[id].decode;
        self.views[decode].load -= 1;
        self.workers[decode].running -= 1;
        self.workers[decode].held_tokens -= self.all_tokens(id);
    }

    fn finish(&mut self, id: RequestId) {
        self.release(id);
        let (Arrival { at, shape }, first_token) =
            (self.arrivals[id], self.requests[id].first_token.unwrap_or(self.now));
        let is_good = first_token - at <= self.machine.first_token_limit
            && self.now - first_token <= self.machine.token_gap_limit * (shape.answer_tokens - 1) as f64;
        self.outcome.good += usize::from(is_good);
    }

    fn poll(&mut self) {
        let readings = self.views.iter_mut().zip(&self.workers).map(|(view, worker)| {
            let earlier = view.costs.prompt_seconds();
            view.status = worker.status(&self.machine);
            view.costs.observe(&view.status, POLL);
            let prompt_share = (view.costs.prompt_seconds() - earlier) / POLL.as_secs_f64();
            Reading { status: &view.status, costs: view.costs, prompt_share }
        });
        let demand = self.meter.observe(&Vec::from_iter(readings), POLL);
        let prefill = self.workers.iter().filter(|worker| worker.role == Role::Prefill).count();
        let ratio = Ratio { prefill, decode: WORKERS - prefill };
        if let Some(Switch { to, workers }) = self.balancer.as_mut().and_then(|it| it.poll(demand, ratio)) {
            let mut others = Vec::from_iter(self.workers.iter_mut().filter(|worker| worker.role != to));
            others.sort_by_key(|worker| worker.running + worker.waiting.len() + worker.prompts.len());
            others.into_iter().take(workers).for_each(|worker| worker.role = to);
            self.outcome.switches.extend(std::iter::repeat_n(self.now, workers));
        }
        (0..WORKERS).for_each(|worker| self.move_streams(worker));
    }

    /// Moves a prefill worker's streams to decode workers that have no queue, as a router does after a switch.
    fn move_streams(&mut self, worker: usize) {
        while self.workers[worker].role == Role::Prefill
            && let Some(decode) = self.choose(Role::Decode, |worker| worker.waiting.is_empty())
            && let Some((id, tokens_left)) = self.workers[worker].take_stream(true)
        {
            if tokens_left == 0 {
                self.finish(id);
            } else {
                self.release(id);
                self.requests[id].tokens_left = tokens_left;
                self.route(id, decode, self.context_tokens(id).min(UNSHARED_TOKENS));
            }
        }
        self.advance(worker);
    }
}
