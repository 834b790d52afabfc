//! What one rank's lookups, loads, saves and removals share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use baton_hicache::{KvMemory, Layout, PageKey};
use tokio::sync::watch;

use crate::client::StoreClient;
use crate::counters::Counters;
use crate::part::Part;
use crate::pending::PendingPages;

/// The state that one rank's reads and writes share.
pub(crate) struct StorageContext {
    pub memory: Arc<dyn KvMemory>,
    /// The cache group's layout in the whole model.
    pub model: Layout,
    /// The layout of `memory`.
    pub own: Layout,
    /// The name of this rank's part of a page.
    pub part: Part,
    pub client: StoreClient,
    pub pending: Arc<PendingPages>,
    pub blocklist: Blocklist,
    pub counters: Counters,
    /// How many lookups and loads are running.
    pub reads: watch::Sender<usize>,
}

/// Pages that this rank must not load, each with the number of removals that have yet to succeed.
#[derive(Default)]
pub(crate) struct Blocklist(Mutex<HashMap<PageKey, usize>>);

impl Blocklist {
    pub fn contains(&self, key: &PageKey) -> bool {
        self.0.lock().unwrap().contains_key(key)
    }

    pub fn add(&self, key: PageKey) {
        *self.0.lock().unwrap().entry(key).or_default() += 1;
    }

    /// Undoes one [`Self::add`].
    pub fn remove(&self, key: &PageKey) {
        let mut blocklist = self.0.lock().unwrap();
        let removals = blocklist.get_mut(key).expect("each key that was added is removed once");
        *removals -= 1;
        if *removals == 0 {
            blocklist.remove(key);
        }
    }
}
