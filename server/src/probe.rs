//! What `POST /probe` and `baton probe --json` report.

use baton_request::CachedTokens;
use serde::{Deserialize, Serialize};

use crate::Role;

/// How much of one prompt the workers behind an address hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterProbe {
    /// The prompt's length.
    pub prompt_tokens: usize,
    /// In the order of [`ClusterStatus`](crate::ClusterStatus).
    pub workers: Vec<WorkerProbe>,
}

/// One worker's answer. It has either `cached_tokens` or `error`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerProbe {
    /// Its HTTP address.
    pub url: String,
    /// Its role.
    pub role: Role,
    /// How much of the prompt it holds.
    pub cached_tokens: Option<CachedPrefixes>,
    /// Why it did not answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// For each tier, the length in tokens of the prompt's prefix that it can supply. They overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CachedPrefixes {
    /// L1.
    pub device: u32,
    /// L2.
    pub host: u32,
    /// L3.
    pub storage: u32,
}

impl From<CachedTokens> for CachedPrefixes {
    fn from(CachedTokens { device, host, storage, .. }: CachedTokens) -> Self {
        Self { device, host, storage }
    }
}
