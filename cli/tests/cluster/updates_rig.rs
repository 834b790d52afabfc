//! Checkpoints to update to, the answers that fresh servers give on them, and switches that slow a worker down.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::harness::{Api, Process, bits, eventually, fixture, prompt, sampled, server};

pub const UPDATE: &str = "/update_weights_from_disk";

/// A tiny model, and the same after further training. The first is version "default", and the others are named by index.
pub struct Versions {
    pub paths: Vec<PathBuf>,
    _folder: tempfile::TempDir,
}

impl Versions {
    pub fn of(name: &str, count: u32) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let reseeded = |seed: u32| {
            let path = folder.path().join(seed.to_string());
            baton_fixtures::reseeded(name, seed, &path);
            path
        };
        Self { paths: [fixture(name)].into_iter().chain((1..count).map(reseeded)).collect(), _folder: folder }
    }

    pub fn body(&self, version: usize) -> Value {
        json!({"model_path": self.paths[version], "weight_version": version.to_string()})
    }

    pub async fn update(&self, server: &Api, version: usize) -> Value {
        let reply = server.ask(UPDATE, &self.body(version)).await;
        assert_eq!((&reply["success"], &reply["weight_version"]), (&json!(true), &json!(version.to_string())));
        reply
    }

    /// By version, what a fresh unified server with `flags` replies to each of `bodies`.
    pub async fn references(&self, flags: &str, bodies: &[Value]) -> Vec<Vec<Value>> {
        let mut all = Vec::new();
        for path in &self.paths {
            let (fresh, mut replies) = (Process::serving("decode", path, flags).await, Vec::new());
            for body in bodies {
                replies.push(fresh.generate(body).await);
            }
            all.push(replies);
        }
        all
    }
}

/// The version that a reply says all its tokens came from.
pub fn version_of(reply: &Value) -> usize {
    let meta = &reply["meta_info"];
    let whole = json!([{"version": meta["weight_version"], "start": 0, "end": meta["completion_tokens"]}]);
    assert_eq!(meta["weight_versions"], whole);
    meta["weight_version"].as_str().unwrap().parse().unwrap_or(0)
}

pub fn assert_same(reply: &Value, reference: &Value) {
    assert_eq!(bits(reply), bits(reference));
    assert_eq!(reply["meta_info"]["system_fingerprint"], reference["meta_info"]["system_fingerprint"]);
}

/// A request that takes some seconds on a [slow](Switches) worker.
pub fn long_answer() -> Value {
    sampled(&prompt(9, 70), 200)
}

/// The folder of a worker's `BATON_FAULTS`.
pub struct Switches(tempfile::TempDir);

impl Switches {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub async fn serving(&self, command: &str, model: &Path, flags: &str) -> Process {
        Process::start(server(command, model, flags).env("BATON_FAULTS", self.0.path())).await
    }

    pub fn set(&self, name: &str, is_on: bool) {
        let path = self.0.path().join(name);
        if is_on { std::fs::write(path, "") } else { std::fs::remove_file(path) }.unwrap();
    }
}

/// Sends `body` from another task, and returns once some decode worker has sent a few tokens more than it had.
pub async fn begin(server: &Api, body: Value) -> tokio::task::JoinHandle<Value> {
    let sent = async || {
        server.workers().await.iter().map(|worker| worker["totals"]["output_tokens"].as_u64().unwrap()).sum::<u64>()
    };
    let (before, client) = (sent().await, Api::new(server.url().into()));
    let reply = tokio::spawn(async move { client.generate(&body).await });
    eventually("the answer has begun", async || sent().await >= before + 3).await;
    reply
}

pub async fn call(server: &Api, route: &str, body: Value) -> Value {
    let reply = server.ask(route, &body).await;
    assert_eq!(reply["success"], true);
    reply
}
