//! Insertions into a cache and evictions from it, from which KV events are made.

use std::sync::Arc;

use baton_request::{Namespace, TokenId};
use serde::{Deserialize, Serialize};

use crate::{KeyRoot, PageKey};

/// A tier that belongs to one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tier {
    /// L1.
    Device,
    /// L2.
    Host,
}

/// Consecutive whole pages of one sequence, with all that is needed to derive their event ids.
#[derive(Clone, Debug, PartialEq)]
pub struct SealedPages {
    /// The root of their keys.
    pub root: KeyRoot,
    /// The namespace that the pages belong to.
    pub namespace: Arc<Namespace>,
    /// The page before the first, which is in L1.
    pub parent: Option<PageKey>,
    /// The key of each page.
    pub keys: Vec<PageKey>,
    /// The tokens of all the pages.
    pub tokens: Vec<TokenId>,
}

/// One change to L1 or L2, in the order that they happen. A page may be announced in a tier that has it already.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// These pages have been added to L1.
    Sealed(SealedPages),
    /// These consecutive pages, which are in L1, are in L2 as well.
    BackedUp(Vec<PageKey>),
    /// These have left a tier, each after its descendants.
    Evicted(Tier, Vec<PageKey>),
    /// Whether a tier now has the snapshot after each of these pages. A snapshot also leaves with its page.
    Snapshots(Tier, Vec<(PageKey, bool)>),
    /// New requests can use only the pages under these roots, because the weights or the adapters have changed.
    Roots(Vec<KeyRoot>),
    /// Both tiers are empty.
    Flushed,
}
