//! Removes pages that pass their checks, but may have been computed from a damaged page.

use std::sync::Arc;

use baton_hicache::PageKey;

use crate::client::batches;
use crate::context::StorageContext;

/// One listing finds the whole page, one its parts and one nothing. The rest are for a page that is written meanwhile.
const MAX_LISTINGS: usize = 5;

/// Blocklists `keys` now, and returns the future that removes them. A page that cannot be removed stays blocklisted.
pub(crate) fn forget(context: Arc<StorageContext>, keys: Vec<PageKey>) -> impl Future<Output = ()> {
    keys.iter().for_each(|&key| context.blocklist.add(key));
    async move {
        for batch in batches(&keys) {
            for key in batch {
                context.pending.until_gone(key).await;
            }
            remove(&context, batch).await;
        }
    }
}

/// Unblocks each page once the store lists nothing of it. One listing is not enough: a whole page may hide its parts.
async fn remove(context: &StorageContext, keys: &[PageKey]) {
    let mut left = keys.to_vec();
    for _ in 0..MAX_LISTINGS {
        let listed = context.client.list(&left).await.unwrap_or_default();
        for (key, parts) in std::mem::take(&mut left).into_iter().zip(listed) {
            let mut removed = true;
            for part in &parts {
                removed &= context.client.remove(&key, part).await;
            }
            if parts.is_empty() {
                context.blocklist.remove(&key);
            } else if removed {
                left.push(key);
            }
        }
        if left.is_empty() {
            return;
        }
    }
}
