//! Removes pages that pass their checks, but may have been computed from one that did not.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use baton_hicache::PageKey;

use crate::link::batches;
use crate::storage::Rank;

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
            for (key, parts) in batch.iter().zip(rank.link.list(batch).await.unwrap_or_default()) {
                let mut removed = true;
                for part in &parts {
                    removed &= rank.link.remove(key, part).await;
                }
                if removed {
                    rank.banned.lift(key);
                }
            }
        }
    }
}
