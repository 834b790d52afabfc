//! One worker's entry in the registry: the status that it reported, and the status that the router gives it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use baton_request::Lineage;
use baton_server::{ClusterRecord, Role, WorkerStatus};

use crate::worker::{Availability, WorkerHandle};

pub(crate) struct WorkerEntry {
    pub worker: Arc<WorkerHandle>,
    /// The status that it last reported, or why it did not answer.
    pub reported: WorkerStatus,
    pub asked: Instant,
    /// False once its DNS record has gone, or it has been removed. It is then treated as draining.
    pub listed: bool,
    /// Whether it is up, but lacks a change that was made to the cluster. It then gets no requests.
    pub is_behind: bool,
    /// Why it last failed to catch up.
    pub obstacle: Option<String>,
    pub effective: EffectiveStatus,
    /// Why it pairs with no worker of the other role.
    pub mismatch: Option<String>,
    /// The index of its format group in the registry, if it takes work.
    pub group: Option<usize>,
}

/// The router's view of a worker. Each field overrides the reported field of the same name.
#[derive(Default, PartialEq)]
pub(crate) struct EffectiveStatus {
    pub role: Role,
    pub healthy: bool,
    pub draining: bool,
    pub error: Option<String>,
}

impl WorkerEntry {
    pub fn new(worker: Arc<WorkerHandle>) -> Self {
        let (role, error) = (worker.origin.role, Some("it has not answered yet".to_owned()));
        let reported = WorkerStatus { role, error: error.clone(), ..Default::default() };
        let effective = EffectiveStatus { role, error, ..EffectiveStatus::default() };
        Self {
            worker,
            reported,
            asked: Instant::now(),
            listed: true,
            is_behind: false,
            obstacle: None,
            effective,
            mismatch: None,
            group: None,
        }
    }

    pub fn url(&self) -> &str {
        self.worker.link.url()
    }

    pub fn tokenizer(&self) -> Option<&String> {
        self.reported.format.get("tokenizer")
    }

    /// Whether it is not listed and has no request, and so can be forgotten.
    pub fn is_unused(&self) -> bool {
        !self.listed && self.worker.load() == 0
    }

    pub fn status(&self) -> WorkerStatus {
        let EffectiveStatus { healthy, draining, ref error, .. } = self.effective;
        let (url, load) = (self.url().to_owned(), Some(self.worker.load()));
        let (error, mismatch) = (error.clone(), self.mismatch.clone());
        let (roster_digest, revision, is_reserved, other_lineages) = Default::default();
        let reported = WorkerStatus { roster_digest, revision, is_reserved, other_lineages, ..self.reported.clone() };
        WorkerStatus { url, healthy, draining, error, load, mismatch, ..reported }
    }

    /// Whether it can run a request that names `adapter`, under `pinned` if that is given. `own` is its format's lineage.
    pub fn can_run(&self, adapter: &str, pinned: Option<Lineage>, own: Lineage) -> bool {
        match pinned {
            Some(pinned) => pinned == own || self.reported.other_lineages.contains(&pinned),
            None => adapter.is_empty() || self.reported.adapters.contains_key(adapter),
        }
    }

    /// Works out whether it is behind `record`, which the router took at `adopted`, and says whether that has changed. One
    /// that lacks only the last change is not behind while it is making that change, or may be.
    pub fn compare(&mut self, record: &ClusterRecord, adopted: Option<Instant>) -> bool {
        let WorkerStatus { healthy, revision, is_reserved, ref architecture, .. } = self.reported;
        let is_changing = revision == record.parent && (is_reserved || Some(self.asked) < adopted);
        let is_behind = healthy && *architecture == record.architecture && revision < record.revision && !is_changing;
        self.worker.is_behind.send_if_modified(|was| std::mem::replace(was, is_behind) != is_behind);
        std::mem::replace(&mut self.is_behind, is_behind) != is_behind
    }

    /// Turns the result of a poll into a status. A worker in the wrong role counts as unhealthy.
    pub fn interpret(&self, answer: Result<WorkerStatus, String>) -> WorkerStatus {
        let silent = |why| WorkerStatus { role: self.reported.role, error: Some(why), ..Default::default() };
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

    /// Works out the effective status, and tells the worker's requests if it changed. `served` is the tokenizer of the
    /// router's model, if it has one yet.
    pub fn reassess(&mut self, served: Option<&Option<String>>, quiet: bool) {
        let WorkerStatus { role, healthy, draining, ref error, .. } = self.reported;
        let mut new = EffectiveStatus { role, healthy, draining: draining || !self.listed, error: error.clone() };
        if let Some(ours) = served.filter(|ours| healthy && role == Role::Decode && ours.as_ref() != self.tokenizer()) {
            let (theirs, ours) = (shown(self.tokenizer()), shown(ours.as_ref()));
            new.error = Some(format!("its tokenizer is {theirs}, but this router serves tokenizer {ours}"));
            new.healthy = false;
        }
        if self.is_behind {
            let failed = |why| format!("it cannot take the cluster's weights and adapters: {why}");
            new.error =
                Some(self.obstacle.as_ref().map_or("it is taking the cluster's weights and adapters".into(), failed));
            new.healthy = false;
        }
        if new == self.effective {
            return;
        }
        if !quiet {
            self.log_change(&new);
        }
        self.worker.set_availability(match new {
            EffectiveStatus { healthy: false, .. } => Availability::Down,
            EffectiveStatus { draining: true, .. } => Availability::Draining,
            EffectiveStatus { role, .. } => Availability::Serves(role),
        });
        self.effective = new;
    }

    fn log_change(&self, new: &EffectiveStatus) {
        let (old, url, role) = (&self.effective, self.url(), new.role);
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
    pub fn describe_mismatch(&self, other: &Self) -> String {
        let (prefill, decode) = if self.reported.role == Role::Prefill { (self, other) } else { (other, self) };
        let differences = differences(&prefill.reported.format, &decode.reported.format);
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
