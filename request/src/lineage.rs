//! Which workers give the same bits.

use serde::{Deserialize, Serialize};

/// A digest of a worker's weights, tokenizer and numerics. Workers of one lineage give a request the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage(pub u64);
