//! Removes pages that pass their checks, but may have been computed from one that did not.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use baton_hicache::PageKey;

use crate::link::batches;
use crate::storage::Rank;

/// One finds the whole page, one its parts and one nothing. The rest are for a page that is written meanwhile.
const MAX_LISTINGS: usize = 5;

/// Pages that this rank must not load, each with the number of removals that have yet to succeed.
#[derive(Default)]
pub(crate) struct Banned(Mutex<HashMap<PageKey, usize>>);

impl Banned {
    pub fn contains(&self, key: &PageKey) -> bool {
        self.0.lock().unwrap().contains_key(key)
    }

    fn lift(&self, key: &PageKey) {
        let mut banned = self.0.lock().unwrap();
        let removals = banned.get_mut(key).expect("each ban is lifted once");
        *removals -= 1;
        if *removals == 0 {
            banned.remove(key);
        }
    }
}

/// Bans `keys` now, and gives the work of removing them. One that the store does not give up stays banned.
pub(crate) fn forget(rank: Arc<Rank>, keys: Vec<PageKey>) -> impl Future<Output = ()> {
    keys.iter().for_each(|&key| *rank.banned.0.lock().unwrap().entry(key).or_default() += 1);
    async move {
        for batch in batches(&keys) {
            for key in batch {
                rank.pending.until_gone(key).await;
            }
            remove(&rank, batch).await;
        }
    }
}

/// Lifts the ban on each page once the store lists nothing of it. One listing is not enough: a whole page may hide parts.
async fn remove(rank: &Rank, keys: &[PageKey]) {
    let mut left = keys.to_vec();
    for _ in 0..MAX_LISTINGS {
        let listed = rank.link.list(&left).await.unwrap_or_default();
        for (key, parts) in std::mem::take(&mut left).into_iter().zip(listed) {
            let mut removed = true;
            for part in &parts {
                removed &= rank.link.remove(&key, part).await;
            }
            if parts.is_empty() {
                rank.banned.lift(&key);
            } else if removed {
                left.push(key);
            }
        }
        if left.is_empty() {
            return;
        }
    }
}
