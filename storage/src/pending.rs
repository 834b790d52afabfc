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
    /// `None` until it has been copied out of the arena.
    object: watch::Receiver<Option<Bytes>>,
    recency: Recency,
}

pub(crate) struct Pending {
    pages: Mutex<HashMap<PageKey, Page>>,
    emptied: Condvar,
    dropped: Counter,
}

/// The duty to store one page. Dropping it unsettled gives the page up.
pub(crate) struct Ticket {
    pub key: PageKey,
    object: watch::Sender<Option<Bytes>>,
    pending: Arc<Pending>,
    settled: bool,
}

impl Pending {
    pub fn new(dropped: Counter) -> Arc<Self> {
        Arc::new(Self { pages: Mutex::default(), emptied: Condvar::new(), dropped })
    }

    /// Notes that `chain` was used at `used`, and accepts its pages from `from` on, but for those already accepted.
    pub fn accept(self: &Arc<Self>, chain: &[PageKey], from: usize, used: Recency) -> Vec<Option<Ticket>> {
        let mut pages = self.pages.lock().unwrap();
        let accept = |(depth, &key): (usize, &PageKey)| match pages.entry(key) {
            Entry::Occupied(mut page) => {
                page.get_mut().recency = used.at_depth(depth);
                None
            }
            Entry::Vacant(place) => (depth >= from).then(|| {
                let (sender, object) = watch::channel(None);
                place.insert(Page { object, recency: used.at_depth(depth) });
                Ticket { key, object: sender, pending: self.clone(), settled: false }
            }),
        };
        chain.iter().enumerate().map(accept).collect::<Vec<_>>().split_off(from.min(chain.len()))
    }

    pub fn contains(&self, key: &PageKey) -> bool {
        self.pages.lock().unwrap().contains_key(key)
    }

    /// This rank's object for `key`, once it is copied.
    pub async fn object(&self, key: &PageKey) -> Option<Bytes> {
        let mut object = self.pages.lock().unwrap().get(key)?.object.clone();
        object.wait_for(Option::is_some).await.ok()?.clone()
    }

    /// Waits until `key` has been stored or given up, if it is pending.
    pub async fn until_gone(&self, key: &PageKey) {
        let object = self.pages.lock().unwrap().get(key).map(|page| page.object.clone());
        if let Some(mut object) = object {
            while object.changed().await.is_ok() {}
        }
    }

    /// Blocks for at most `patience`, and says whether no page is left.
    pub fn wait_until_empty(&self, patience: Duration) -> bool {
        let pages = self.pages.lock().unwrap();
        self.emptied.wait_timeout_while(pages, patience, |pages| !pages.is_empty()).unwrap().0.is_empty()
    }
}

impl Ticket {
    /// Lets loads have the page.
    pub fn publish(&self, object: Bytes) {
        self.object.send_replace(Some(object));
    }

    /// As of its chain's latest use, which may be later than the save that brought it.
    pub fn recency(&self) -> Recency {
        self.pending.pages.lock().unwrap()[&self.key].recency
    }

    /// Says that the store has the page.
    pub fn settle(mut self) {
        self.settled = true;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.settled {
            self.pending.dropped.increment(1);
        }
        let mut pages = self.pending.pages.lock().unwrap();
        pages.remove(&self.key);
        if pages.is_empty() {
            self.pending.emptied.notify_all();
        }
    }
}
