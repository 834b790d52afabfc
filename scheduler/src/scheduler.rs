//! Routes each event to the part that it concerns.

use std::collections::HashMap;
use std::net::SocketAddr;

use baton_request::{Failure, Request, Stop};
use baton_transfer::protocol::{Claim, RoomId, ToDecode, ToPrefill};

use crate::answer::Answer;
use crate::api::token_limit;
use crate::exports::Exports;
use crate::imports::{Ending, Imports};
use crate::queue::Queue;
use crate::ranks::{Purpose, Worker};
use crate::sequence::{Goal, SeqId, Sequence};
use crate::steps::Steps;
use crate::{Action, Config, Counters, Event, Report, RequestId, Stats, Tick};

/// One worker's scheduler. Give it events with [`handle`](Self::handle), then [`poll`](Self::poll) until it has no action.
pub struct Scheduler {
    worker: Worker,
    queue: Queue,
    steps: Steps,
    imports: Imports,
    exports: Exports,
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
            requests: HashMap::new(),
            changed: false,
        }
    }

    /// Whether `request` may be submitted now: it is valid, it can fit, and the queue has room.
    pub fn check(&self, request: &Request) -> Result<(), Failure> {
        let config = &self.worker.config;
        token_limit(config, request)?;
        let Config { max_running, max_queued, .. } = *config;
        if self.queue.running.len() + self.queue.waiting.len() >= max_running + max_queued {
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
            Event::Submit { id, request, prefill } => self.submit(id, *request, prefill),
            Event::Abort(id) => {
                if let Some(&sequence) = self.requests.get(&id) {
                    self.worker.counters.aborts += 1;
                    self.end(sequence);
                }
            }
            Event::Rank(rank, report) => self.report(rank, report),
            Event::FromPrefill(room, message) => {
                let ending = self.imports.message(room, message, &mut self.worker);
                self.import_ended(ending);
            }
            Event::FromDecode(room, ToPrefill::Claim(claim)) => {
                if let Err(refusal) = self.claim(room, claim) {
                    self.refuse(room, refusal);
                }
            }
            Event::FromDecode(room, ToPrefill::Release) if self.exports.contains(room) => {
                self.close_export(room, ToDecode::Intact);
            }
            Event::FromDecode(room, _) => self.refuse(room, "the room has ended".into()),
            Event::Timeout => self.expire(now),
        }
    }

    /// The next thing to do, if there is any.
    pub fn poll(&mut self) -> Option<Action> {
        if std::mem::take(&mut self.changed) {
            loop {
                self.queue.admit(&mut self.imports, &mut self.exports, &mut self.worker);
                let preemptions = self.worker.counters.preemptions;
                let planned = self.steps.plan(&mut self.queue, &mut self.imports, &mut self.worker);
                if !planned && self.worker.counters.preemptions == preemptions {
                    break;
                }
            }
        }
        self.worker.actions.pop_front()
    }

    /// When to send [`Event::Timeout`].
    pub fn deadline(&self) -> Option<Tick> {
        self.imports.deadlines().chain(self.exports.deadlines()).map(|(_, deadline)| deadline).min()
    }

    /// Empties the cache, unless something is in progress.
    pub fn flush(&mut self) -> bool {
        let clean = self.stats().is_clean();
        if clean {
            self.worker.cache.flush();
        }
        clean
    }

    /// How things stand. It also checks that no page has been lost.
    pub fn stats(&self) -> Stats {
        Stats {
            requests: self.requests.len(),
            rooms: self.imports.len() + self.exports.len(),
            running: self.queue.running.len(),
            waiting: self.queue.waiting.len(),
            pages: self.worker.cache.counts(),
            counters: Counters { evicted_pages: self.worker.cache.evicted_pages(), ..self.worker.counters },
        }
    }

    fn submit(&mut self, id: RequestId, request: Request, prefill: Option<SocketAddr>) {
        let config = &self.worker.config;
        let answer = Answer::new(id, &request, token_limit(config, &request).expect("the request was checked"));
        let sequence = Sequence::new(request, Goal::Generate(Box::new(answer)), prefill, config);
        self.requests.insert(id, self.queue.push(sequence));
    }

    fn claim(&mut self, room: RoomId, Claim { prompt, namespace, have_pages, scoring }: Claim) -> Result<(), String> {
        let config = &self.worker.config;
        if !config.accepts_claims {
            return Err("it is not a prefill worker".into());
        }
        let stop = Stop { max_tokens: Some(0), ..Stop::default() };
        let request = Request { prompt, namespace, prompt_scoring: scoring, stop, ..Request::default() };
        self.check(&request).map_err(|refusal| refusal.to_string())?;
        let sequence = Sequence::new(request, Goal::Export(room), None, config);
        if self.exports.contains(room) || have_pages as usize > sequence.cacheable().len() {
            return Err("the claim broke the protocol".into());
        }
        self.exports.open(room, self.queue.push(sequence), have_pages as usize);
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
        let sequence = self.exports.close(room, verdict, &mut self.worker);
        self.end(sequence);
    }

    fn report(&mut self, rank: usize, report: Report) {
        match self.worker.gather(rank, report) {
            Some((command, Purpose::Step, outcome)) => {
                let picks = outcome.expect("a rank that cannot run a step ends the worker");
                for id in self.steps.finish(command, picks, &mut self.queue, &mut self.exports, &mut self.worker) {
                    self.end(id);
                }
            }
            Some((_, Purpose::Grant(room), _)) => self.exports.granted(room, &mut self.worker),
            Some((_, Purpose::Revoke(lease), _)) => self.worker.cache.release(lease),
            Some((_, Purpose::Read(room, lease), outcome)) => {
                self.worker.cache.release(lease);
                let ending = self.imports.read_finished(room, outcome, &mut self.worker);
                self.import_ended(ending);
            }
            Some((_, Purpose::Fence, _)) | None => {}
        }
        self.steps.announce(&mut self.exports, &mut self.worker);
    }

    fn import_ended(&mut self, ending: Option<Ending>) {
        match ending {
            Some((id, Ok(landed))) => {
                self.worker.counters.imports += 1;
                self.worker.counters.imported_tokens += landed.tokens as u64;
                self.queue
                    .running
                    .get_mut(&id)
                    .expect("a room ends with its sequence")
                    .imported(landed, &mut self.worker);
            }
            Some((id, Err(reason))) => {
                self.worker.counters.failed_imports += 1;
                let sequence = self.queue.requeue(id, &mut self.imports, &mut self.worker);
                sequence.expect("a room ends with its sequence").fall_back(reason);
            }
            None => {}
        }
    }

    fn expire(&mut self, now: Tick) {
        let timeout = self.worker.config.handoff_timeout;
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
