//! The thread between the scheduler and those who listen.

use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use baton_hicache::Change;
use baton_server::{CacheFeed, CacheUpdate};
use futures_util::{StreamExt, stream};
use tokio::sync::broadcast;
use tokio::task::JoinSet;

use crate::ledger::Ledger;
use crate::zmq::{self, Log};
use crate::{BindError, EventsConfig};

/// Changes that are waiting together share a batch, up to this many. None waits for company.
const BATCH_CHANGES: usize = 256;
/// Updates that a router may fall behind before its feed ends.
const FEED_UPDATES: usize = 1024;

/// Publishes one worker's cache. Make it before the engine, so that it sees every change.
pub struct Publisher {
    queue: SyncSender<Change>,
    books: Arc<Mutex<Books>>,
    /// Dropping it closes them.
    _sockets: JoinSet<()>,
}

/// One lock covers both, so no update falls between a snapshot and its feed.
struct Books {
    ledger: Ledger,
    /// None once the feeds have been ended.
    updates: Option<broadcast::Sender<CacheUpdate>>,
}

impl Publisher {
    /// Opens the sockets that `config` names, on the current tokio runtime.
    pub async fn start(config: &EventsConfig) -> Result<Self, BindError> {
        let log = config.enabled.then(|| Arc::new(Log::new(config)));
        let ledger = Ledger::new(config.enabled.then_some(config.format));
        let books = Arc::new(Mutex::new(Books { ledger, updates: Some(broadcast::Sender::new(FEED_UPDATES)) }));
        // Whoever remembers an earlier process at this address must forget its pages.
        publish([Change::Flushed], &books, log.as_deref());
        let sockets = match &log {
            Some(log) => zmq::open(config, log).await?,
            None => JoinSet::new(),
        };

        let (queue, changes) = sync_channel(config.max_queue_size);
        let (thread, shared) = (std::thread::Builder::new().name("kv-events".into()), Arc::clone(&books));
        thread.spawn(move || run(&changes, &shared, log.as_deref())).expect("a thread can be started");
        Ok(Self { queue, books, _sockets: sockets })
    }

    /// What the engine calls with each change. It only queues. If the queue is ever full, it waits for one batch to be
    /// hashed: that takes no I/O, and a lost change would leave every page below it without a name.
    pub fn on_change(&self) -> Box<dyn FnMut(Change) + Send> {
        let (queue, stalls) = (self.queue.clone(), metrics::counter!("baton_kv_events_stalls_total"));
        Box::new(move |change| {
            if let Err(TrySendError::Full(change)) = queue.try_send(change) {
                stalls.increment(1);
                queue.send(change).expect("the thread outlives every sender");
            }
        })
    }

    /// A snapshot, and then every update. It ends, rather than skip one, if its reader falls too far behind.
    pub fn feed(&self) -> Option<CacheFeed> {
        let books = lock(&self.books);
        let updates = stream::unfold(books.updates.as_ref()?.subscribe(), |mut updates| async {
            Some((updates.recv().await.ok()?, updates))
        });
        Some(stream::iter([books.ledger.snapshot()]).chain(updates).boxed())
    }

    /// Ends every feed, so that none holds up a shutdown.
    pub fn end_feeds(&self) {
        lock(&self.books).updates = None;
    }
}

fn lock(books: &Mutex<Books>) -> MutexGuard<'_, Books> {
    books.lock().expect("nothing panics under this lock")
}

fn run(changes: &Receiver<Change>, books: &Mutex<Books>, log: Option<&Log>) {
    while let Ok(first) = changes.recv() {
        publish(std::iter::once(first).chain(changes.try_iter()).take(BATCH_CHANGES), books, log);
    }
}

fn publish(changes: impl IntoIterator<Item = Change>, books: &Mutex<Books>, log: Option<&Log>) {
    let mut books = lock(books);
    let (update, payload) = books.ledger.record(changes);
    if let Some((update, updates)) = update.zip(books.updates.as_ref()) {
        // No router need be listening.
        let _ = updates.send(update);
    }
    drop(books);
    if let Some(log) = log
        && let Some(bytes) = payload.encode(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64())
    {
        log.push(bytes.into());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use baton_request::Namespace;

    use super::*;
    use crate::ledger::tests::pages;

    fn sealed(token: u32) -> Change {
        Change::Sealed(pages(&Namespace::default(), &[token, token], 0))
    }

    #[tokio::test]
    async fn a_queue_of_one_loses_nothing_and_a_late_feed_starts_from_a_snapshot() {
        let publisher = Publisher::start(&r#"{"max_queue_size": 1}"#.parse().unwrap()).await.unwrap();
        let mut on_change = publisher.on_change();
        (0..500).for_each(|token| on_change(sealed(token)));
        let mut feed = publisher.feed().unwrap();
        (500..1000).for_each(|token| on_change(sealed(token)));

        let snapshot = feed.next().await.unwrap();
        assert!(snapshot.cleared);
        let (mut sequence, mut held) = (snapshot.sequence, HashSet::<u64>::from_iter(snapshot.stored));
        while held.len() < 1000 {
            let update = feed.next().await.unwrap();
            sequence += 1;
            assert_eq!(update.sequence, sequence);
            assert!(update.stored.into_iter().all(|id| held.insert(id)));
        }
        publisher.end_feeds();
        assert!(feed.next().await.is_none() && publisher.feed().is_none());
    }

    #[tokio::test]
    async fn a_feed_that_falls_behind_ends_without_skipping_and_holds_up_no_other() {
        let publisher = Publisher::start(&EventsConfig::default()).await.unwrap();
        let (slow, mut quick) = (publisher.feed().unwrap(), publisher.feed().unwrap());
        let mut on_change = publisher.on_change();
        quick.next().await;
        for token in 0..=FEED_UPDATES as u32 {
            on_change(sealed(token));
            assert_eq!(quick.next().await.unwrap().stored.len(), 1);
        }
        assert_eq!(slow.count().await, 1);
        assert_eq!(publisher.feed().unwrap().next().await.unwrap().stored.len(), FEED_UPDATES + 1);
    }
}
