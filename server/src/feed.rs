//! What a worker tells its routers of its cache.

use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};

/// A snapshot, which is an update that is `cleared`, and then each later update. After its end, ask for another.
pub type CacheFeed = BoxStream<'static, CacheUpdate>;

/// A change to the pages that a worker holds in L1 or L2. Pages are named by their event ids in the dynamo form.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheUpdate {
    /// One more than that of the update before.
    pub sequence: u64,
    /// Whether the worker holds nothing but `stored`.
    pub cleared: bool,
    /// Pages that it holds now.
    pub stored: Vec<u64>,
    /// Pages that it does not.
    pub removed: Vec<u64>,
}
