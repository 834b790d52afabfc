//! The record of the changes that routers have made to the cluster.
//!
//! Every router and every worker keeps a copy of the latest that it has seen. A worker whose copy is older than a router's
//! gets no requests from it, and is told to catch up.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::change::{Memory, ModelChange, PauseMode, Source};
use crate::status::WorkerStatus;

/// The sum of the changes that routers have made. What is `None` is as each worker's own flags have it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterRecord {
    /// It rises with each change, from 0 for none.
    pub revision: u64,
    /// The revision before.
    pub parent: u64,
    /// The [`architecture`](WorkerStatus::architecture) of the workers that it binds.
    pub architecture: String,
    weights: Option<Source>,
    version: Option<String>,
    /// The digest of the weights that `version` was given to. No others get that name.
    named: Option<String>,
    adapters: Option<BTreeMap<String, Source>>,
    is_paused: bool,
    released: Memory,
    /// A router's proof that it made this record, as in the [`Roster`](crate::Roster).
    signature: String,
}

impl ClusterRecord {
    /// The record that follows when `change` is made to `workers`, of which there is at least one. `token` is the router's
    /// link token. `now_millis` is the time of day, which orders only records that have no ancestor in common.
    pub fn after(&self, change: &ModelChange, workers: &[WorkerStatus], token: &str, now_millis: u64) -> Self {
        let mut next = match workers.iter().any(|worker| worker.architecture == self.architecture) {
            true => self.clone(),
            false => Self { architecture: workers[0].architecture.clone(), ..Self::default() },
        };
        (next.parent, next.revision) = (self.revision, now_millis.max(self.revision + 1));
        let common_adapters = || {
            let mut adapters = workers[0].adapters.clone();
            adapters.retain(|name, source| workers.iter().all(|worker| worker.adapters.get(name) == Some(source)));
            adapters
        };
        match change.clone() {
            ModelChange::Weights { source, version, pauses, .. } => {
                (next.named, next.weights, next.version) = (source.digest.clone(), Some(source), version);
                (next.is_paused, next.released.weights) = (next.is_paused || pauses, false);
            }
            ModelChange::Version { version, .. } => {
                (next.version, next.named) = (Some(version), workers[0].format.get("weights").cloned());
            }
            ModelChange::LoadAdapter(name, source) => {
                next.adapters.get_or_insert_with(common_adapters).insert(name, source);
            }
            ModelChange::UnloadAdapter(name) => _ = next.adapters.get_or_insert_with(common_adapters).remove(&name),
            ModelChange::Pause(_) => next.is_paused = true,
            ModelChange::Continue => next.is_paused = false,
            ModelChange::Release(memory) | ModelChange::Resume(memory) => {
                let is_released = matches!(change, ModelChange::Release(_));
                let Memory { weights, kv_cache } = &mut next.released;
                *weights = if memory.weights { is_released } else { *weights };
                *kv_cache = if memory.kv_cache { is_released } else { *kv_cache };
            }
        }
        Self { signature: next.sign(token).to_string(), ..next }
    }

    /// The changes that bring `worker` in line with it.
    pub fn changes_for(&self, worker: &WorkerStatus) -> Vec<ModelChange> {
        let mut changes = Vec::new();
        let digest = self.weights.as_ref().map_or(worker.format.get("weights"), |source| source.digest.as_ref());
        match (self.weights.clone(), self.version.clone().filter(|_| digest == self.named.as_ref())) {
            (Some(source), version) if source.digest.as_ref() != worker.format.get("weights") || version.is_none() => {
                changes.push(ModelChange::Weights { source, version, aborts: false, pauses: false });
            }
            (_, Some(version)) => changes.push(ModelChange::Version { version, aborts: false }),
            (_, None) => {}
        }
        if let Some(adapters) = &self.adapters {
            let surplus = worker.adapters.keys().filter(|&name| !adapters.contains_key(name));
            changes.extend(surplus.cloned().map(ModelChange::UnloadAdapter));
            let lacking = adapters.iter().filter(|&(name, source)| worker.adapters.get(name) != Some(source));
            changes.extend(lacking.map(|(name, source)| ModelChange::LoadAdapter(name.clone(), source.clone())));
        }
        let held = Memory { weights: !self.released.weights, kv_cache: !self.released.kv_cache };
        let pause = if self.is_paused { ModelChange::Pause(PauseMode::InPlace) } else { ModelChange::Continue };
        changes.extend([ModelChange::Release(self.released), ModelChange::Resume(held), pause]);
        changes
    }

    /// Whether a router with this link token made it.
    pub fn is_signed_with(&self, token: &str) -> bool {
        blake3::Hash::from_hex(&self.signature).is_ok_and(|given| given == self.sign(token))
    }

    fn sign(&self, token: &str) -> blake3::Hash {
        let unsigned = serde_json::to_vec(&Self { signature: String::new(), ..self.clone() });
        blake3::keyed_hash(
            &blake3::derive_key("baton cluster record", token.as_bytes()),
            &unsigned.expect("it is plain data"),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(name: &str) -> Source {
        Source { path: format!("/{name}"), digest: Some(name.into()) }
    }

    fn worker(adapters: &[&str]) -> WorkerStatus {
        let adapters = adapters.iter().map(|&name| (name.into(), source(name))).collect();
        WorkerStatus { adapters, architecture: "tiny".into(), ..WorkerStatus::default() }
    }

    #[test]
    fn a_restarted_worker_is_given_the_net_effect_of_every_change() {
        let weights = |name| ModelChange::Weights { source: source(name), version: None, aborts: false, pauses: false };
        let changes = [
            weights("first"),
            ModelChange::LoadAdapter("new".into(), source("new")),
            ModelChange::UnloadAdapter("gone".into()),
            ModelChange::Release(Memory { weights: true, kv_cache: true }),
            weights("second"),
            ModelChange::Pause(PauseMode::Abort),
        ];
        let launched = [worker(&["kept", "gone"])];
        let record =
            changes.iter().fold(ClusterRecord::default(), |it, change| it.after(change, &launched, "token", 5));
        assert_eq!((record.parent, record.revision), (9, 10));
        let expected = [
            weights("second"),
            ModelChange::UnloadAdapter("gone".into()),
            ModelChange::LoadAdapter("new".into(), source("new")),
            ModelChange::Release(Memory { weights: false, kv_cache: true }),
            ModelChange::Resume(Memory { weights: true, kv_cache: false }),
            ModelChange::Pause(PauseMode::InPlace),
        ];
        assert_eq!(record.changes_for(&launched[0]), expected);
    }

    #[test]
    fn a_version_is_given_only_to_the_weights_that_it_named() {
        let on = |digest: &str| WorkerStatus { format: [("weights".into(), digest.into())].into(), ..worker(&[]) };
        let rename = ModelChange::Version { version: "7".into(), aborts: false };
        let record = ClusterRecord::default().after(&rename, &[on("trained")], "token", 1);
        assert!(record.changes_for(&on("trained")).contains(&rename));
        assert!(!record.changes_for(&on("base")).contains(&rename));
    }

    #[test]
    fn a_record_counts_only_as_a_router_with_the_same_token_signed_it() {
        let record = ClusterRecord::default().after(&ModelChange::Continue, &[worker(&[])], "token", 1);
        assert!(record.is_signed_with("token") && !record.is_signed_with("other"));
        assert!(!ClusterRecord { weights: Some(source("planted")), ..record }.is_signed_with("token"));
    }
}
