//! The KV events that a worker sends to Baton's router.

use serde::{Deserialize, Serialize};

/// A change to the pages that a worker holds in L1 or L2. Pages are named by their event ids, in Dynamo's form.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheUpdate {
    /// The sequence number, which rises by one with each update.
    pub sequence: u64,
    /// Whether the worker holds nothing but `stored`.
    pub cleared: bool,
    /// Pages that the worker now holds.
    pub stored: Vec<u64>,
    /// Pages that the worker no longer holds.
    pub removed: Vec<u64>,
    /// Pages that now have a snapshot of the recurrent state. Only at those can a recurrent model resume.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub snapshots_stored: Vec<u64>,
    /// Pages that no longer have one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub snapshots_removed: Vec<u64>,
}
