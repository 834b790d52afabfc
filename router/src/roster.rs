//! What the router believes about its workers. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use baton_request::{Failure, ModelCard};
use baton_server::{Role, WorkerStatus};

/// Workers are named by their place in the configuration.
pub(crate) struct Roster {
    /// What each worker last said, or why it said nothing, and when it was asked.
    heard: Vec<(WorkerStatus, Instant)>,
    /// The same, judged against the card and the other workers.
    judged: Vec<WorkerStatus>,
    /// The role in which each was given.
    given: Vec<Role>,
    /// Each worker's place in `families`, if it takes work.
    family_of: Vec<Option<usize>>,
    families: Vec<Family>,
    adopted: Option<Adopted>,
    logged_mismatches: BTreeSet<String>,
    /// The workers are being ended on purpose, so their going is no news.
    pub ending: bool,
}

/// The workers of one format that take work, which can exchange pages.
#[derive(Default)]
struct Family {
    page_tokens: Option<usize>,
    prefill: Vec<usize>,
    decode: Vec<usize>,
}

/// The model that the router serves.
struct Adopted {
    card: Arc<ModelCard>,
    tokenizer: Option<String>,
    /// The worker that it came from, until that worker goes down or is replaced.
    source: Option<usize>,
}

impl Roster {
    pub fn new(workers: impl Iterator<Item = (Role, String)>) -> Self {
        let error = Some("it has not answered yet".to_owned());
        let judged: Vec<_> =
            workers.map(|(role, url)| WorkerStatus { url, role, error: error.clone(), ..Default::default() }).collect();
        let heard = judged.iter().map(|status| (status.clone(), Instant::now())).collect();
        let (given, family_of) = (judged.iter().map(|status| status.role).collect(), vec![None; judged.len()]);
        let (families, logged_mismatches) = Default::default();
        Self { heard, judged, given, family_of, families, adopted: None, logged_mismatches, ending: false }
    }

    pub fn workers(&self) -> &[WorkerStatus] {
        &self.judged
    }

    pub fn card(&self) -> Option<Arc<ModelCard>> {
        self.adopted.as_ref().map(|adopted| Arc::clone(&adopted.card))
    }

    /// The fingerprint of the card's tokenizer.
    pub fn tokenizer(&self) -> Option<String> {
        self.adopted.as_ref()?.tokenizer.clone()
    }

    pub fn health(&self) -> Result<(), Failure> {
        if self.adopted.is_some() && self.decoders().next().is_some() { Ok(()) } else { Err(self.outage()) }
    }

    /// Why nothing can be served.
    pub fn outage(&self) -> Failure {
        let reasons = self.judged.iter().filter(|worker| worker.role == Role::Decode).map(|worker| {
            let otherwise = match (worker.draining, &self.adopted) {
                (true, _) => "it is draining",
                (false, None) => "its model is being fetched",
                (false, Some(_)) => "its weights or numerics are not those that began the answer",
            };
            format!("{}: {}", worker.url, worker.error.as_deref().unwrap_or(otherwise))
        });
        Failure::Unavailable(format!("no decode worker is ready ({})", reasons.collect::<Vec<_>>().join("; ")))
    }

    /// The decode workers that can take a request.
    pub fn decoders(&self) -> impl Iterator<Item = usize> {
        self.families.iter().flat_map(|family| &family.decode).copied()
    }

    /// The prefill workers that can hand off to `decode`.
    pub fn partners(&self, decode: usize) -> impl Iterator<Item = usize> {
        self.family(decode).into_iter().flat_map(|family| &family.prefill).copied()
    }

    /// The workers of either role whose pages `worker` can use, itself included.
    pub fn alike(&self, worker: usize) -> impl Iterator<Item = usize> {
        self.family(worker).into_iter().flat_map(|family| family.prefill.iter().chain(&family.decode)).copied()
    }

    pub fn page_tokens(&self, worker: usize) -> Option<usize> {
        self.family(worker)?.page_tokens
    }

    /// Those of the healthy workers.
    pub fn page_sizes(&self) -> BTreeSet<usize> {
        self.families.iter().filter_map(|family| family.page_tokens).collect()
    }

    fn family(&self, worker: usize) -> Option<&Family> {
        self.family_of[worker].map(|family| &self.families[family])
    }

    /// Takes in a worker's answer to a question put at `asked`, unless a later one has been answered.
    pub fn record(&mut self, index: usize, asked: Instant, answer: Result<WorkerStatus, String>) {
        let (old, last_asked) = &self.heard[index];
        if asked < *last_asked {
            return;
        }
        let mut new =
            answer.unwrap_or_else(|why| WorkerStatus { role: old.role, error: Some(why), ..Default::default() });
        let given = self.given[index];
        if new.healthy && new.role != given && !new.switched {
            new.error = Some(format!("it was given as --{given}, but it is a {} worker", new.role));
            (new.role, new.healthy) = (given, false);
        }
        if !new.healthy {
            new.error.get_or_insert_with(|| "it says that it is not healthy".to_owned());
        }
        new.url.clone_from(&old.url);
        let replaced = (new.pid, &new.model, &new.format) != (old.pid, &old.model, &old.format);
        if let Some(adopted) = self.adopted.as_mut().filter(|adopted| adopted.source == Some(index))
            && (replaced || !new.healthy || new.draining)
        {
            adopted.source = None;
        }
        // Most polls change only counts, and judging costs time for every worker.
        let is_alike = (new.healthy, new.draining, new.role) == (old.healthy, old.draining, old.role);
        if is_alike && (&new.error, &new.format) == (&old.error, &old.format) {
            let WorkerStatus { healthy, error, mismatch, .. } = std::mem::take(&mut self.judged[index]);
            self.judged[index] = WorkerStatus { healthy, error, mismatch, ..new.clone() };
            self.heard[index] = (new, asked);
        } else {
            self.heard[index] = (new, asked);
            self.judge();
        }
    }

    /// The worker whose card should be fetched, if any. The tokenizer changes only when no worker has the old one.
    pub fn card_wanted(&self) -> Option<usize> {
        if self.adopted.as_ref().is_some_and(|adopted| adopted.source.is_some()) {
            return None;
        }
        // Streams on a draining worker still need its tokenizer.
        let is_busy = |worker: &WorkerStatus| worker.healthy && worker.draining && worker.requests > 0;
        if self.adopted.is_some() && self.judged.iter().any(is_busy) {
            return None;
        }
        let is_up =
            |(worker, _): &(WorkerStatus, Instant)| worker.healthy && !worker.draining && worker.role == Role::Decode;
        self.decoders().next().or_else(|| self.heard.iter().position(is_up))
    }

    pub fn adopt(&mut self, source: usize, card: ModelCard) {
        // An equal card keeps its `Arc`, and so the edge keeps its loaded tokenizer.
        let card = self.card().filter(|old| **old == card).unwrap_or_else(|| Arc::new(card));
        let (worker, _) = &self.heard[source];
        if worker.healthy {
            self.adopted = Some(Adopted { card, tokenizer: tokenizer(worker).cloned(), source: Some(source) });
            self.judge();
        }
    }

    fn judge(&mut self) {
        let mut judged: Vec<WorkerStatus> = self.heard.iter().map(|(worker, _)| worker.clone()).collect();
        for worker in judged.iter_mut().filter(|worker| worker.healthy && worker.role == Role::Decode) {
            if let Some(adopted) =
                self.adopted.as_ref().filter(|adopted| adopted.tokenizer.as_ref() != tokenizer(worker))
            {
                let (theirs, ours) = (shown(tokenizer(worker)), shown(adopted.tokenizer.as_ref()));
                worker.error = Some(format!("its tokenizer is {theirs}, but this router serves tokenizer {ours}"));
                worker.healthy = false;
            }
        }
        for index in 0..judged.len() {
            judged[index].mismatch = mismatch(&judged[index], &judged);
            self.log_change(&self.judged[index].clone(), &judged[index]);
        }
        self.judged = judged;
        self.sort_into_families();
    }

    fn sort_into_families(&mut self) {
        let mut places = BTreeMap::new();
        self.families.clear();
        self.family_of.fill(None);
        for (index, worker) in self.judged.iter().enumerate().filter(|(_, worker)| worker.healthy && !worker.draining) {
            let place = *places.entry(&worker.format).or_insert_with(|| {
                let page_tokens = worker.format.get("page_size").and_then(|size| size.parse().ok());
                self.families.push(Family { page_tokens: page_tokens.filter(|&size| size > 0), ..Family::default() });
                self.families.len() - 1
            });
            self.family_of[index] = Some(place);
            match worker.role {
                Role::Prefill => self.families[place].prefill.push(index),
                Role::Decode => self.families[place].decode.push(index),
            }
        }
    }

    fn log_change(&mut self, old: &WorkerStatus, new: &WorkerStatus) {
        let WorkerStatus { url, role, .. } = new;
        match &new.error {
            _ if self.ending => {}
            _ if new.healthy && !old.healthy => tracing::info!("{role} worker {url} is up"),
            None if new.draining && !old.draining => tracing::info!("{role} worker {url} is draining"),
            None if (old.draining && !new.draining) || old.role != *role => tracing::info!("{url} serves as {role}"),
            Some(why) if old.draining => tracing::info!("{role} worker {url} has left: {why}"),
            Some(why) if old.healthy && !new.healthy => tracing::warn!("{role} worker {url} is down: {why}"),
            Some(why) if new.error != old.error => tracing::info!("waiting for {role} worker {url}: {why}"),
            _ => {}
        }
        if let Some(mismatch) = &new.mismatch
            && self.logged_mismatches.insert(mismatch.clone())
        {
            tracing::warn!("no hand-off is possible, and decode will compute its own prompts: {mismatch}");
        }
    }
}

fn tokenizer(worker: &WorkerStatus) -> Option<&String> {
    worker.format.get("tokenizer")
}

fn shown(value: Option<&String>) -> &str {
    value.map_or("unknown", String::as_str)
}

/// How `worker` differs from a worker of the other role, if there are some and it matches none.
fn mismatch(worker: &WorkerStatus, all: &[WorkerStatus]) -> Option<String> {
    let mut others = all.iter().filter(|other| worker.healthy && other.healthy && other.role != worker.role);
    if others.clone().any(|other| other.format == worker.format) {
        return None;
    }
    let other = others.next()?;
    let (prefill, decode) = if worker.role == Role::Prefill { (worker, other) } else { (other, worker) };
    Some(format!(
        "prefill {} and decode {} differ in {}",
        prefill.url,
        decode.url,
        differences(&prefill.format, &decode.format)
    ))
}

fn differences(a: &BTreeMap<String, String>, b: &BTreeMap<String, String>) -> String {
    let fields: BTreeSet<&String> = a.keys().chain(b.keys()).filter(|&field| a.get(field) != b.get(field)).collect();
    let describe = |field: &String| format!("{field} ({} against {})", shown(a.get(field)), shown(b.get(field)));
    fields.into_iter().map(describe).collect::<Vec<_>>().join(", ")
}
