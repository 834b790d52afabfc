//! The requests in progress and the latest that have ended, for `/explain` and `/abort_request`.
//!
//! It keeps their tokens, within a bound, so that why a prompt missed the cache is worked out only if somebody asks.

mod explanation;
mod handoff;
mod otlp;
mod sources;
mod timeline;
mod traces;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use baton_request::{Failure, Namespace, REQUEST_LOG, Started, TokenId};
use futures_util::stream::AbortHandle;

pub use self::explanation::{Explanation, KvPart, PromptExplanation, Stage};
pub use self::handoff::{HandoffDecision, HandoffEstimate, HandoffReason};
pub use self::timeline::{Hop, RouteHistory};
use self::traces::RequestTrace;
pub use self::traces::Traces;
use crate::choice::{Choice, Prompt};
use crate::tenants::Caller;

/// The limits on records of requests that have ended.
const MAX_RECORDS: usize = 2048;
const MAX_TOKENS: usize = 1 << 20;

/// How an HTTP request came in.
#[derive(Clone)]
pub(crate) struct Arrival {
    /// Its `x-request-id`, or one that was made for it.
    pub id: String,
    pub route: &'static str,
    pub caller: Caller,
    pub at: Instant,
    /// Whether this is a router.
    pub is_routed: bool,
    /// Its span. A record gives it up as it ends.
    pub trace: Option<RequestTrace>,
}

/// One prompt of a request. Its times and output are those of its first sample.
struct RequestRecord {
    arrival: Arrival,
    /// The prompt's own id, which differs from the request's if it has a `rid`.
    id: String,
    namespace: Namespace,
    /// The prompt and, once it has ended, the output.
    tokens: Vec<TokenId>,
    prompt_tokens: usize,
    /// The first position whose logprob was asked for.
    scored_from: Option<u32>,
    samples: u32,
    seed: u64,
    fingerprint: Option<Arc<str>>,
    submitted: Instant,
    route_history: RouteHistory,
    started: Option<(Instant, Started)>,
    ended: Option<(Instant, String)>,
    aborts: Vec<AbortHandle>,
}

#[derive(Clone, Default)]
pub(crate) struct Journal(Arc<Mutex<Records>>);

#[derive(Default)]
struct Records {
    /// Every record, keyed by its number in order of arrival.
    all: BTreeMap<u64, RequestRecord>,
    opened: u64,
    /// The numbers of the records that have ended, oldest first.
    ended: VecDeque<u64>,
    ended_tokens: usize,
}

/// A handle on the record of a prompt in progress.
pub(crate) struct JournalEntry {
    journal: Journal,
    number: u64,
}

impl Journal {
    fn records(&self) -> MutexGuard<'_, Records> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// Starts a record for a prompt. `aborts` end the prompt's samples.
    pub fn open(
        &self,
        arrival: &Arrival,
        Prompt { request, samples, .. }: &Prompt,
        aborts: Vec<AbortHandle>,
    ) -> JournalEntry {
        let record = RequestRecord {
            arrival: arrival.clone(),
            id: request.id.clone(),
            namespace: request.namespace.clone(),
            tokens: request.prompt.clone(),
            prompt_tokens: request.prompt.len(),
            scored_from: request.prompt_scoring.map(|scoring| scoring.from),
            samples: *samples,
            seed: request.sampling.seed,
            fingerprint: None,
            submitted: Instant::now(),
            route_history: RouteHistory::default(),
            started: None,
            ended: None,
            aborts,
        };
        let mut records = self.records();
        records.opened += 1;
        let number = records.opened;
        records.all.insert(number, record);
        JournalEntry { journal: self.clone(), number }
    }

    /// Ends those of the caller's requests whose id starts with `prefix`.
    pub fn abort(&self, caller: &Caller, prefix: &str) {
        let records = self.records();
        let named = records
            .all
            .values()
            .filter(|record| record.ids().any(|id| id.starts_with(prefix) || id.starts_with(strip_id_prefix(prefix))));
        named
            .filter(|record| caller.owns(&record.arrival.caller))
            .flat_map(|it| &it.aborts)
            .for_each(AbortHandle::abort);
    }

    /// Each prompt of the caller's latest request with this id.
    pub fn explain(&self, caller: &Caller, id: &str) -> Vec<PromptExplanation> {
        let is_named = |record: &RequestRecord| record.ids().any(|own| own == id || own == strip_id_prefix(id));
        let records = self.records();
        let named = records.all.iter().filter(|(_, record)| is_named(record) && caller.owns(&record.arrival.caller));
        let latest = named.clone().next_back().map(|(_, record)| record.arrival.at);
        let explanation = |(number, record): (&u64, &RequestRecord)| {
            PromptExplanation::of(
                record,
                sources::of(record, records.all.range(..number).map(|(_, other)| other), caller),
            )
        };
        named.filter(|(_, record)| Some(record.arrival.at) == latest).map(explanation).collect()
    }
}

/// The id without the prefix that OpenAI's replies add.
fn strip_id_prefix(id: &str) -> &str {
    ["chatcmpl-", "cmpl-", "resp_", "msg_"]
        .into_iter()
        .find_map(|prefix| id.strip_prefix(prefix))
        .filter(|rest| !rest.is_empty())
        .unwrap_or(id)
}

impl RequestRecord {
    fn ids(&self) -> impl Iterator<Item = &str> {
        [&*self.id, &self.arrival.id].into_iter()
    }

    fn prompt(&self) -> &[TokenId] {
        &self.tokens[..self.prompt_tokens]
    }
}

impl PromptExplanation {
    fn of(record: &RequestRecord, kv: Vec<KvPart>) -> Self {
        let started = record.started.as_ref();
        Self {
            id: record.id.clone(),
            route: record.arrival.route.to_owned(),
            age_seconds: record.arrival.at.elapsed().as_secs_f64(),
            outcome: record.ended.as_ref().map_or("running", |(_, outcome)| outcome).to_owned(),
            prompt_tokens: record.prompt_tokens,
            completion_tokens: record.ended.as_ref().map(|_| record.tokens.len() - record.prompt_tokens),
            samples: record.samples,
            seed: record.seed as i64,
            system_fingerprint: record.fingerprint.as_deref().map(str::to_owned),
            first_token_seconds: started.map(|&(at, _)| (at - record.arrival.at).as_secs_f64()),
            timeline: timeline::of(record),
            kv,
            handoff_decision: record.route_history.decision_before(started.map(|&(at, _)| at)),
            transferred_tokens: started.map_or(0, |(_, started)| started.transferred_tokens),
            handoff_fallback: started.and_then(|(_, started)| started.fallback.clone()),
        }
    }
}

impl JournalEntry {
    fn edit<T>(&self, change: impl FnOnce(&mut RequestRecord) -> T) -> T {
        change(self.journal.records().all.get_mut(&self.number).expect("a record stays until it has ended"))
    }

    pub fn sent(&self, route_history: RouteHistory) {
        self.edit(|record| record.route_history = route_history);
    }

    pub fn started(&self, started: &Started, fingerprint: Arc<str>) {
        let Started { phases, restores, fallback, .. } = started;
        let (phases, restores, fallback) = (phases.clone(), restores.clone(), fallback.clone());
        let weight_version = started.weight_version.clone();
        let started = Started { prompt_scores: Vec::new(), phases, restores, fallback, weight_version, ..*started };
        self.edit(|record| (record.started, record.fingerprint) = (Some((Instant::now(), started)), Some(fingerprint)));
    }

    /// Ends the record. `samples` are the prompt's choices, and `failure` is what ended the reply, if anything did.
    pub fn close(self, samples: &[Choice], failure: Option<&Failure>) {
        let (first, is_whole) = (&samples[0], samples.iter().all(|sample| sample.finish_reason.is_some()));
        let outcome = match (&first.finish_reason, failure) {
            (Some(finish_reason), _) if is_whole => finish_reason.name(),
            (_, Some(_)) => "failed",
            (_, None) => "disconnected",
        };
        let (tokens, Arrival { route, at, .. }, first_token) = self.edit(|record| {
            record.tokens.reserve_exact(first.tokens.len());
            record.tokens.extend(first.tokens.iter().map(|token| token.id));
            let cause = failure.filter(|_| !is_whole).map_or(String::new(), |failure| format!(": {failure}"));
            (record.ended, record.aborts) = (Some((Instant::now(), format!("{outcome}{cause}"))), Vec::new());
            (record.tokens.len(), record.arrival.clone(), record.started.as_ref().map(|&(at, _)| at))
        });
        if let Some(trace) = self.edit(|record| record.arrival.trace.take()).filter(RequestTrace::is_sampled) {
            let (prompt, restores) = self.edit(|record| {
                let prompt = PromptExplanation::of(record, Vec::new());
                let restores = timeline::restores(record, &prompt.timeline);
                (prompt, restores)
            });
            trace.add_prompt(&prompt, outcome, first.started.cached, &restores);
        }
        tracing::debug!(
            target: REQUEST_LOG,
            id = first.prompt.request.id,
            route,
            outcome,
            prompt_tokens = first.prompt.request.prompt.len(),
            cached_tokens = first.started.cached.total(),
            completion_tokens = samples.iter().map(|sample| sample.tokens.len()).sum::<usize>(),
            first_token_ms = first_token.map(|time| (time - at).as_millis() as u64),
            total_ms = at.elapsed().as_millis() as u64,
            "request ended"
        );
        crate::telemetry::count_ended(outcome, at.elapsed());
        self.journal.records().retire(self.number, tokens);
    }
}

impl Records {
    fn retire(&mut self, number: u64, tokens: usize) {
        self.ended.push_back(number);
        self.ended_tokens += tokens;
        while self.ended.len() > MAX_RECORDS || self.ended_tokens > MAX_TOKENS && self.ended.len() > 1 {
            let oldest = self.ended.pop_front().and_then(|number| self.all.remove(&number));
            self.ended_tokens -= oldest.map_or(0, |record| record.tokens.len());
        }
    }
}
