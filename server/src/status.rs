//! What `GET /status` and `baton status --json` report.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use baton_request::Lineage;
use serde::{Deserialize, Serialize};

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
    /// What it does in a hand-off.
    pub role: Role,
    /// Whether that is not the role that it was started in.
    pub switched: bool,
    /// Whether it takes no new work. It is drained once `requests` and `rooms` are zero.
    pub draining: bool,
    /// Its process.
    pub pid: Option<u32>,
    /// Whether it can serve.
    pub healthy: bool,
    /// Why it cannot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The name of its model.
    pub model: String,
    /// What it computes on.
    pub device: String,
    /// Its processes, by rank. The first is the one that serves.
    pub ranks: Vec<RankStatus>,
    /// Requests in any state.
    pub requests: usize,
    /// Requests that take part in steps.
    pub running: usize,
    /// Requests in the queue.
    pub waiting: usize,
    /// Hand-offs in progress.
    pub rooms: usize,
    /// L1, for the layers that attend to the whole context.
    pub pages: Pages,
    /// L1, for sliding-window layers. The total is zero if the model has none.
    pub window_pages: Pages,
    /// L2, whose total is zero if there is none.
    pub host_pages: Pages,
    /// Its QUIC address, which hand-offs and hints name.
    pub control: Option<SocketAddr>,
    /// `protocol`, `weights`, `tokenizer`, `numerics`, `kv_type` and `page_size`. Two workers can hand off only if
    /// these are equal.
    pub format: BTreeMap<String, String>,
    /// From a router: the requests that it has in flight on this worker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<usize>,
    /// From a router: the field, with both values, that keeps this worker from pairing with any of the other role.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mismatch: Option<String>,
}

/// Of a worker with this `format`. The page size and the protocol change no bit of an answer.
pub fn lineage(format: &BTreeMap<String, String>) -> Lineage {
    let facts = ["weights", "tokenizer", "numerics", "kv_type"].map(|name| format.get(name));
    let digest = blake3::hash(format!("{facts:?}").as_bytes());
    Lineage(u64::from_le_bytes(*digest.as_bytes().first_chunk().expect("a digest has 32 bytes")))
}

/// One rank of a worker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankStatus {
    /// Its host's `--node-rank`.
    pub node: usize,
    /// Its process on that host.
    pub pid: u32,
    /// What it computes on.
    pub device: String,
}

/// A pool's pages: `total = free + cached + held`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pages {
    /// The size of the pool.
    pub total: usize,
    /// Empty.
    pub free: usize,
    /// Reusable and evictable.
    pub cached: usize,
    /// Under any lease.
    pub held: usize,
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
