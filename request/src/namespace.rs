//! The tenant that a request's KV belongs to.

use serde::{Deserialize, Serialize};

/// Requests share cached pages only within one namespace. An empty string is the same as none.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Namespace {
    /// The request's `cache_salt`.
    pub cache_salt: String,
    /// The request's `extra_key`.
    pub extra_key: String,
}

/// A salt is a secret, so it never reaches a log.
impl std::fmt::Debug for Namespace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::default() { "Namespace(default)" } else { "Namespace(private)" })
    }
}
