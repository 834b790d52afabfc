//! Pages that were accepted for saving and have not reached the store. They can already be read.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use baton_hicache::PageKey;
use bytes::Bytes;
use metrics::Counter;
use tokio::sync::watch;

use crate::store::Recency;

struct Page {
    /// `None` until the page has been copied out of the arena.
    object: watch::Receiver<Option<Bytes>>,
    recency: Recency,
}

pub(crate) struct PendingPages {
    pages: Mutex<HashMap<PageKey, Page>>,
    emptied: Condvar,
    dropped: Counter,
}

/// The claim to write one page. Dropping it before [`Self::mark_stored`] counts the page as dropped.
pub(crate) struct PendingWrite {
    pub key: PageKey,
    object: watch::Sender<Option<Bytes>>,
    pending: Arc<PendingPages>,
    is_stored: bool,
}

impl PendingPages {
    pub fn new(dropped: Counter) -> Arc<Self> {
        Arc::new(Self { pages: Mutex::default(), emptied: Condvar::new(), dropped })
    }

    /// Records that `chain` was used at `used`, and accepts its pages from `from` on. A page that is already pending
    /// gives `None`.
    pub fn accept(self: &Arc<Self>, chain: &[PageKey], from: usize, used: Recency) -> Vec<Option<PendingWrite>> {
        let mut pages = self.pages.lock().unwrap();
        let accept = |(depth, &key): (usize, &PageKey)| match pages.entry(key) {
            Entry::Occupied(mut page) => {
                page.get_mut().recency = used.at_depth(depth);
                None
            }
            Entry::Vacant(place) => (depth >= from).then(|| {
                let (sender, object) = watch::channel(None);
                place.insert(Page { object, recency: used.at_depth(depth) });
                PendingWrite { key, object: sender, pending: self.clone(), is_stored: false }
            }),
        };
        chain.iter().enumerate().map(accept).collect::<Vec<_>>().split_off(from.min(chain.len()))
    }

    pub fn contains(&self, key: &PageKey) -> bool {
        self.pages.lock().unwrap().contains_key(key)
    }

    /// This rank's object for `key`, once it has been copied. `None` if the page is not pending.
    pub async fn object(&self, key: &PageKey) -> Option<Bytes> {
        let mut object = self.pages.lock().unwrap().get(key)?.object.clone();
        object.wait_for(Option::is_some).await.ok()?.clone()
    }

    /// Waits until `key` has been stored or dropped, if it is pending.
    pub async fn until_gone(&self, key: &PageKey) {
        let object = self.pages.lock().unwrap().get(key).map(|page| page.object.clone());
        if let Some(mut object) = object {
            while object.changed().await.is_ok() {}
        }
    }

    /// Blocks for at most `timeout`, and returns whether no page is left.
    pub fn wait_until_empty(&self, timeout: Duration) -> bool {
        let pages = self.pages.lock().unwrap();
        self.emptied.wait_timeout_while(pages, timeout, |pages| !pages.is_empty()).unwrap().0.is_empty()
    }
}

impl PendingWrite {
    /// Makes the copied page available to loads.
    pub fn publish(&self, object: Bytes) {
        self.object.send_replace(Some(object));
    }

    /// The recency of the chain's latest use, which may be later than the save that brought the page.
    pub fn recency(&self) -> Recency {
        self.pending.pages.lock().unwrap()[&self.key].recency
    }

    /// Records that the store has the page.
    pub fn mark_stored(mut self) {
        self.is_stored = true;
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        if !self.is_stored {
            self.pending.dropped.increment(1);
        }
        let mut pages = self.pending.pages.lock().unwrap();
        pages.remove(&self.key);
        if pages.is_empty() {
            self.pending.emptied.notify_all();
        }
    }
}
