//! The requests in progress and the latest that have ended, for `/explain` and `/abort_request`.
//!
//! It keeps their tokens, within a bound, so that why a prompt missed the cache is worked out only if somebody asks.

mod account;
mod sources;
mod timeline;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use baton_request::{Failure, Namespace, REQUEST_LOG, Started, TokenId};
use futures_util::stream::AbortHandle;

pub use self::account::{Account, Explanation, KvPart, Stage};
pub use self::timeline::{Move, Trail};
use crate::choice::{Choice, Prompt};
use crate::tenants::Caller;

/// Of requests that have ended.
const MOST_STORIES: usize = 2048;
const MOST_TOKENS: usize = 1 << 20;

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
}

/// One prompt of a request. Its times and output are those of its first sample.
struct Story {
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
    trail: Trail,
    started: Option<(Instant, Started)>,
    ended: Option<(Instant, String)>,
    aborts: Vec<AbortHandle>,
}

#[derive(Clone, Default)]
pub(crate) struct Journal(Arc<Mutex<Stories>>);

#[derive(Default)]
struct Stories {
    /// By the order of their arrival.
    all: BTreeMap<u64, Story>,
    opened: u64,
    /// Oldest first.
    ended: VecDeque<u64>,
    ended_tokens: usize,
}

/// A story that is being written.
pub(crate) struct Entry {
    journal: Journal,
    number: u64,
}

impl Journal {
    fn stories(&self) -> MutexGuard<'_, Stories> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// `aborts` end the prompt's samples.
    pub fn open(&self, arrival: &Arrival, Prompt { request, samples, .. }: &Prompt, aborts: Vec<AbortHandle>) -> Entry {
        let story = Story {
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
            trail: Trail::default(),
            started: None,
            ended: None,
            aborts,
        };
        let mut stories = self.stories();
        stories.opened += 1;
        let number = stories.opened;
        stories.all.insert(number, story);
        Entry { journal: self.clone(), number }
    }

    /// Ends those of the caller's requests whose id starts with `prefix`.
    pub fn abort(&self, caller: &Caller, prefix: &str) {
        let stories = self.stories();
        let named = stories
            .all
            .values()
            .filter(|story| story.ids().any(|id| id.starts_with(prefix) || id.starts_with(bare(prefix))));
        named.filter(|story| caller.owns(&story.arrival.caller)).flat_map(|it| &it.aborts).for_each(AbortHandle::abort);
    }

    /// Each prompt of the caller's latest request with this id.
    pub fn explain(&self, caller: &Caller, id: &str) -> Vec<Account> {
        let is_named = |story: &Story| story.ids().any(|own| own == id || own == bare(id));
        let stories = self.stories();
        let named = stories.all.iter().filter(|(_, story)| is_named(story) && caller.owns(&story.arrival.caller));
        let latest = named.clone().next_back().map(|(_, story)| story.arrival.at);
        let account = |(number, story): (&u64, &Story)| {
            Account::of(story, sources::of(story, stories.all.range(..number).map(|(_, other)| other), caller))
        };
        named.filter(|(_, story)| Some(story.arrival.at) == latest).map(account).collect()
    }
}

/// Without what OpenAI's replies put before an id.
fn bare(id: &str) -> &str {
    ["chatcmpl-", "cmpl-"]
        .into_iter()
        .find_map(|prefix| id.strip_prefix(prefix))
        .filter(|rest| !rest.is_empty())
        .unwrap_or(id)
}

impl Story {
    fn ids(&self) -> impl Iterator<Item = &str> {
        [&*self.id, &self.arrival.id].into_iter()
    }

    fn prompt(&self) -> &[TokenId] {
        &self.tokens[..self.prompt_tokens]
    }
}

impl Entry {
    fn edit<T>(&self, change: impl FnOnce(&mut Story) -> T) -> T {
        change(self.journal.stories().all.get_mut(&self.number).expect("a story stays until it has ended"))
    }

    pub fn sent(&self, trail: Trail) {
        self.edit(|story| story.trail = trail);
    }

    pub fn started(&self, started: &Started, fingerprint: Arc<str>) {
        let Started { phases, fallback, .. } = started;
        let started =
            Started { prompt_scores: Vec::new(), phases: phases.clone(), fallback: fallback.clone(), ..*started };
        self.edit(|story| (story.started, story.fingerprint) = (Some((Instant::now(), started)), Some(fingerprint)));
    }

    /// `samples` are the prompt's, and `failure` is what ended the reply, if anything did.
    pub fn close(self, samples: &[Choice], failure: Option<&Failure>) {
        let (first, is_whole) = (&samples[0], samples.iter().all(|sample| sample.ending.is_some()));
        let outcome = match (&first.ending, failure) {
            (Some(ending), _) if is_whole => ending.name(),
            (_, Some(_)) => "failed",
            (_, None) => "disconnected",
        };
        let (tokens, Arrival { route, at, .. }, first_token) = self.edit(|story| {
            story.tokens.reserve_exact(first.tokens.len());
            story.tokens.extend(first.tokens.iter().map(|token| token.id));
            let cause = failure.filter(|_| !is_whole).map_or(String::new(), |failure| format!(": {failure}"));
            (story.ended, story.aborts) = (Some((Instant::now(), format!("{outcome}{cause}"))), Vec::new());
            (story.tokens.len(), story.arrival.clone(), story.started.as_ref().map(|&(at, _)| at))
        });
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
        self.journal.stories().retire(self.number, tokens);
    }
}

impl Stories {
    fn retire(&mut self, number: u64, tokens: usize) {
        self.ended.push_back(number);
        self.ended_tokens += tokens;
        while self.ended.len() > MOST_STORIES || self.ended_tokens > MOST_TOKENS && self.ended.len() > 1 {
            let oldest = self.ended.pop_front().and_then(|number| self.all.remove(&number));
            self.ended_tokens -= oldest.map_or(0, |story| story.tokens.len());
        }
    }
}
