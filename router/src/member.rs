//! What the router has heard from one worker, and what it makes of that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use baton_server::{Role, WorkerStatus};

use crate::worker::{Standing, Worker};

pub(crate) struct Member {
    pub worker: Arc<Worker>,
    /// What it last said, or why it said nothing.
    pub heard: WorkerStatus,
    pub asked: Instant,
    /// False once its DNS record has gone. It is then treated as draining.
    pub listed: bool,
    pub verdict: Verdict,
    /// Why it pairs with no worker of the other role.
    pub mismatch: Option<String>,
    /// Its place among the roster's families, if it takes work.
    pub family: Option<usize>,
}

/// These overrule the fields of the same names in what it said.
#[derive(Default, PartialEq)]
pub(crate) struct Verdict {
    pub role: Role,
    pub healthy: bool,
    pub draining: bool,
    pub error: Option<String>,
}

impl Member {
    pub fn new(worker: Arc<Worker>) -> Self {
        let (role, error) = (worker.origin.role, Some("it has not answered yet".to_owned()));
        let heard = WorkerStatus { role, error: error.clone(), ..Default::default() };
        let verdict = Verdict { role, error, ..Verdict::default() };
        Self { worker, heard, asked: Instant::now(), listed: true, verdict, mismatch: None, family: None }
    }

    pub fn url(&self) -> &str {
        self.worker.link.url()
    }

    pub fn tokenizer(&self) -> Option<&String> {
        self.heard.format.get("tokenizer")
    }

    /// Whether the router has no more use for it.
    pub fn is_done(&self) -> bool {
        !self.listed && self.worker.load() == 0
    }

    pub fn status(&self) -> WorkerStatus {
        let Verdict { healthy, draining, ref error, .. } = self.verdict;
        let (url, load) = (self.url().to_owned(), Some(self.worker.load()));
        let (error, mismatch) = (error.clone(), self.mismatch.clone());
        WorkerStatus { url, healthy, draining, error, load, mismatch, ..self.heard.clone() }
    }

    /// An answer as the router takes it.
    pub fn interpret(&self, answer: Result<WorkerStatus, String>) -> WorkerStatus {
        let silent = |why| WorkerStatus { role: self.heard.role, error: Some(why), ..Default::default() };
        let (mut new, given) = (answer.unwrap_or_else(silent), self.worker.origin.role);
        if new.healthy && new.role != given && !new.switched {
            new.error = Some(format!("it was given as --{given}, but it is a {} worker", new.role));
            (new.role, new.healthy) = (given, false);
        }
        if !new.healthy {
            new.error.get_or_insert_with(|| "it says that it is not healthy".to_owned());
        }
        new
    }

    /// Judges it against the tokenizer that the router has `adopted`, if it has a card, and tells its requests.
    pub fn judge(&mut self, adopted: Option<&Option<String>>, quiet: bool) {
        let WorkerStatus { role, healthy, draining, ref error, .. } = self.heard;
        let mut new = Verdict { role, healthy, draining: draining || !self.listed, error: error.clone() };
        if let Some(ours) = adopted.filter(|ours| healthy && role == Role::Decode && ours.as_ref() != self.tokenizer())
        {
            let (theirs, ours) = (shown(self.tokenizer()), shown(ours.as_ref()));
            new.error = Some(format!("its tokenizer is {theirs}, but this router serves tokenizer {ours}"));
            new.healthy = false;
        }
        if new == self.verdict {
            return;
        }
        if !quiet {
            self.log_change(&new);
        }
        self.worker.stand(match new {
            Verdict { healthy: false, .. } => Standing::Down,
            Verdict { draining: true, .. } => Standing::Draining,
            Verdict { role, .. } => Standing::Serves(role),
        });
        self.verdict = new;
    }

    fn log_change(&self, new: &Verdict) {
        let (old, url, role) = (&self.verdict, self.url(), new.role);
        match &new.error {
            _ if new.healthy && !old.healthy => tracing::info!("{role} worker {url} is up"),
            None if new.draining && !old.draining => tracing::info!("{role} worker {url} is draining"),
            None if (old.draining && !new.draining) || old.role != role => tracing::info!("{url} serves as {role}"),
            Some(why) if old.draining && old.healthy => tracing::info!("{role} worker {url} has left: {why}"),
            Some(why) if old.healthy && !new.healthy => tracing::warn!("{role} worker {url} is down: {why}"),
            Some(why) if new.error != old.error => tracing::info!("waiting for {role} worker {url}: {why}"),
            _ => {}
        }
    }

    /// How its format differs from that of a worker of the other role.
    pub fn against(&self, other: &Self) -> String {
        let (prefill, decode) = if self.heard.role == Role::Prefill { (self, other) } else { (other, self) };
        let differences = differences(&prefill.heard.format, &decode.heard.format);
        format!("prefill {} and decode {} differ in {differences}", prefill.url(), decode.url())
    }
}

fn shown(value: Option<&String>) -> &str {
    value.map_or("unknown", String::as_str)
}

fn differences(a: &BTreeMap<String, String>, b: &BTreeMap<String, String>) -> String {
    let fields: BTreeSet<&String> = a.keys().chain(b.keys()).filter(|&field| a.get(field) != b.get(field)).collect();
    let describe = |field: &String| format!("{field} ({} against {})", shown(a.get(field)), shown(b.get(field)));
    fields.into_iter().map(describe).collect::<Vec<_>>().join(", ")
}
