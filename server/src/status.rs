//! What `GET /status` and `baton status --json` report.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use baton_request::Lineage;
use serde::{Deserialize, Serialize};

use crate::{Memory, Source};

/// The workers behind one address.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClusterStatus {
    /// From a router, prefill workers and then decode workers, each in the order given.
    pub workers: Vec<WorkerStatus>,
}

/// One worker. One that cannot be reached has only its `url`, `role`, `load` and `error`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkerStatus {
    /// Its HTTP address, with no trailing slash. A router reports the one that it was given.
    pub url: String,
    /// Its role.
    pub role: Role,
    /// Whether it has been switched from the role that it was started in.
    pub switched: bool,
    /// Whether it takes no new work. It is drained once `requests` and `rooms` are zero.
    pub draining: bool,
    /// Its process id.
    pub pid: Option<u32>,
    /// Whether it can serve.
    pub healthy: bool,
    /// Why it is not healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The name of its model.
    pub model: String,
    /// The `system_fingerprint` of its own replies.
    pub system_fingerprint: String,
    /// The name of the weights that new requests get.
    pub weight_version: String,
    /// Where those weights came from.
    pub model_path: String,
    /// Its model's layers and widths, which no update changes.
    pub architecture: String,
    /// Its LoRA adapters, by name.
    pub adapters: BTreeMap<String, Source>,
    /// Whether it is paused.
    pub paused: bool,
    /// The memory that it has given back.
    pub released: Memory,
    /// The device that it computes on.
    pub device: String,
    /// Its processes, by rank. The first is the one that serves.
    pub ranks: Vec<RankStatus>,
    /// Requests in any state.
    pub requests: usize,
    /// Requests that take part in steps.
    pub running: usize,
    /// Requests in the queue.
    pub waiting: usize,
    /// The tokens of the requests in the queue.
    pub waiting_tokens: usize,
    /// The most requests that can be running.
    pub max_running: usize,
    /// Hand-offs in progress.
    pub rooms: usize,
    /// L1, for the layers that attend to the whole context.
    pub pages: PageCounts,
    /// L1, for sliding-window layers. The total is zero if the model has none.
    pub window_pages: PageCounts,
    /// L1, for recurrent layers: live states and snapshots. The total is zero if the model has none.
    pub snapshot_pages: PageCounts,
    /// L2, whose total is zero if there is none.
    pub host_pages: PageCounts,
    /// Its counters since it started.
    pub totals: WorkerTotals,
    /// Its forward passes since it started.
    pub steps: StepTotals,
    /// Output tokens a second, over the last few seconds.
    pub tokens_per_second: f64,
    /// Its QUIC address, which hand-offs and hints name.
    pub control: Option<SocketAddr>,
    /// `protocol`, `weights`, `tokenizer`, `numerics`, `kv_type` and `page_size`. Two workers can hand off only if
    /// these are equal.
    pub format: BTreeMap<String, String>,
    /// Its `--disaggregation-min-tokens`, if it was given one. A router then leaves the choice of a hand-off to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_handoff_tokens: Option<usize>,
    /// Over the link: the digest of its copy of the [`Roster`](crate::Roster).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub roster_digest: Option<u64>,
    /// Over the link: the revision of its [`ClusterRecord`](crate::ClusterRecord).
    #[serde(skip_serializing_if = "is_default")]
    pub revision: u64,
    /// Over the link: whether a router has reserved it for a change.
    #[serde(skip_serializing_if = "is_default")]
    pub is_reserved: bool,
    /// For routers: the lineages that it can go on with an answer under, beside that of its `format`.
    #[serde(skip_serializing_if = "is_default")]
    pub other_lineages: Vec<Lineage>,
    /// From a router: the requests that it has in flight on this worker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<usize>,
    /// From a router: the field, with both values, that keeps this worker from pairing with any of the other role.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mismatch: Option<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl WorkerStatus {
    /// Tokens in a page, or 0 if it has not said.
    pub fn page_tokens(&self) -> usize {
        self.format.get("page_size").and_then(|size| size.parse().ok()).unwrap_or(0)
    }
}

/// What a worker has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkerTotals {
    /// Tokens whose KV it computed, output tokens included.
    pub computed_tokens: u64,
    /// Tokens that it sent to clients.
    pub output_tokens: u64,
    /// Tokens that it found in L1.
    pub device_tokens: u64,
    /// Tokens that it restored from L2.
    pub host_tokens: u64,
    /// Tokens that it restored from L3.
    pub storage_tokens: u64,
    /// Tokens that it fetched from hinted peers.
    pub peer_tokens: u64,
    /// Tokens whose KV it pulled from prefill workers.
    pub transferred_tokens: u64,
    /// The bytes of KV that it pulled from prefill workers and fetched from peers.
    pub transferred_bytes: u64,
}

impl WorkerTotals {
    /// The share of prompt tokens that it neither computed nor pulled from a prefill worker.
    pub fn hit_rate(&self) -> f64 {
        let hits = self.device_tokens + self.host_tokens + self.storage_tokens + self.peer_tokens;
        let misses = self.computed_tokens.saturating_sub(self.output_tokens) + self.transferred_tokens;
        hits as f64 / (hits + misses).max(1) as f64
    }
}

/// How long a worker's forward passes have taken. A router works out the worker's costs from how these grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepTotals {
    /// Steps that had only tokens of answers.
    pub decode_steps: u64,
    /// The time of those steps.
    pub decode_seconds: f64,
    /// The time of the shortest of them, which is about what a step costs however small it is.
    pub shortest_step_seconds: f64,
    /// Steps that had tokens of both prompts and answers.
    pub mixed_steps: u64,
    /// Tokens of prompts in all steps.
    pub prompt_tokens: u64,
    /// The time of the steps that had any, mixed steps included.
    pub prompt_seconds: f64,
    /// How long the step in progress has run, if it has tokens of prompts. One step can outlast many polls.
    pub unfinished_prompt_seconds: f64,
}

/// One rank of a worker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankStatus {
    /// Its host's `--node-rank`.
    pub node: usize,
    /// Its process id on that host.
    pub pid: u32,
    /// The device that it computes on.
    pub device: String,
}

/// A pool's pages: `total = free + cached + held`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageCounts {
    /// The size of the pool.
    pub total: usize,
    /// Pages that hold nothing.
    pub free: usize,
    /// Pages that can be reused or evicted.
    pub cached: usize,
    /// Pages that a lease holds.
    pub held: usize,
}

impl PageCounts {
    /// The share that is held.
    pub fn usage(&self) -> f64 {
        self.held as f64 / self.total.max(1) as f64
    }
}

/// A worker's part in a hand-off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Computes prompts for others.
    Prefill,
    /// Generates answers, and computes prompts that nobody hands it.
    #[default]
    Decode,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        })
    }
}
