//! Which workers give the same bits.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A digest of the weights, the tokenizer, the numerics and any adapter. One lineage gives a request the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage(pub u64);

impl Lineage {
    /// The lineage of a worker with this `format`. The page size and the protocol are left out, because they change no
    /// answer.
    pub fn of(format: &BTreeMap<String, String>) -> Self {
        let facts = ["weights", "tokenizer", "numerics", "kv_type"].map(|name| format.get(name));
        Self::of_text(&format!("{facts:?}"))
    }

    /// The same weights, with the adapter that has this `digest`.
    pub fn with_adapter(self, digest: &str) -> Self {
        Self::of_text(&format!("{} {digest}", self.0))
    }

    fn of_text(text: &str) -> Self {
        Self(u64::from_le_bytes(*blake3::hash(text.as_bytes()).as_bytes().first_chunk().expect("it has 32 bytes")))
    }
}
