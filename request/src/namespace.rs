//! The part of the cache that a request's KV belongs to.
//!
//! A tenant's salt is `TENANT_PREFIX`, its name, `SEPARATOR`, and then the request's own salt. No name holds the
//! separator, so the salt gives back both parts. Pages in L3 are filed under these salts: the encoding must never change.

use serde::{Deserialize, Serialize};

const TENANT_PREFIX: &str = "\u{1f}baton-tenant\u{1f}";
const SEPARATOR: char = '\u{1f}';

/// Requests share cached pages only within one namespace. An empty string is the same as none.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Namespace {
    /// The request's `cache_salt`.
    pub cache_salt: String,
    /// The request's `extra_key`.
    pub extra_key: String,
    /// The name of the request's LoRA adapter.
    #[serde(default)]
    pub adapter: String,
}

impl Namespace {
    /// Moves it into the namespaces of the tenant called `name`.
    pub fn confine_to(&mut self, name: &str) {
        self.cache_salt = format!("{TENANT_PREFIX}{name}{SEPARATOR}{}", self.cache_salt);
    }

    /// The name of the tenant that it belongs to, if any.
    pub fn tenant(&self) -> Option<&str> {
        self.cache_salt.strip_prefix(TENANT_PREFIX)?.split(SEPARATOR).next()
    }
}

/// A salt is a secret, so it never reaches a log.
impl std::fmt::Debug for Namespace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::default() { "Namespace(default)" } else { "Namespace(private)" })
    }
}
