//! The KV event publisher: a thread between the scheduler and the subscribers.

use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use baton_hicache::Change;
use baton_request::CacheUpdate;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use tokio::sync::broadcast;
use tokio::task::JoinSet;

use crate::tracker::PageTracker;
use crate::zmq::{self, ReplayBuffer};
use crate::{BindError, EventsConfig};

/// The most changes in one batch. A batch takes only those that are already queued, and never waits for more.
const BATCH_CHANGES: usize = 256;
/// Updates that a router may fall behind before its feed ends.
const FEED_UPDATES: usize = 1024;

/// Publishes one worker's cache. Make it before the engine, so that it sees every change.
pub struct Publisher {
    queue: SyncSender<Change>,
    state: Arc<Mutex<FeedState>>,
    /// The sockets' tasks. Dropping the set closes the sockets.
    _sockets: JoinSet<()>,
}

/// One lock covers the tracker and the channel, so no update falls between a snapshot and its feed.
struct FeedState {
    tracker: PageTracker,
    /// None once the feeds have been ended.
    updates: Option<broadcast::Sender<CacheUpdate>>,
}

impl Publisher {
    /// Opens the sockets that `config` names, on the current tokio runtime.
    pub async fn start(config: &EventsConfig) -> Result<Self, BindError> {
        let buffer = config.enabled.then(|| Arc::new(ReplayBuffer::new(config)));
        let tracker = PageTracker::new(config.enabled.then_some(config.format));
        let state = Arc::new(Mutex::new(FeedState { tracker, updates: Some(broadcast::Sender::new(FEED_UPDATES)) }));
        // A subscriber that knew an earlier process at this address must forget that process's pages.
        publish([Change::Flushed], &state, buffer.as_deref());
        let sockets = match &buffer {
            Some(buffer) => zmq::open(config, buffer).await?,
            None => JoinSet::new(),
        };

        let (queue, changes) = sync_channel(config.max_queue_size);
        let (thread, shared) = (std::thread::Builder::new().name("kv-events".into()), Arc::clone(&state));
        thread.spawn(move || run(&changes, &shared, buffer.as_deref())).expect("a thread can be started");
        Ok(Self { queue, state, _sockets: sockets })
    }

    /// The callback that the engine calls with each change. It only queues the change. On a full queue it blocks until
    /// one batch is hashed, which takes no I/O. It cannot drop a change, because a page's id derives from its parent's.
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
    pub fn feed(&self) -> Option<BoxStream<'static, CacheUpdate>> {
        let state = lock(&self.state);
        let updates = stream::unfold(state.updates.as_ref()?.subscribe(), |mut updates| async {
            Some((updates.recv().await.ok()?, updates))
        });
        Some(stream::iter([state.tracker.snapshot()]).chain(updates).boxed())
    }

    /// Ends every feed, so that none holds up a shutdown.
    pub fn end_feeds(&self) {
        lock(&self.state).updates = None;
    }
}

fn lock(state: &Mutex<FeedState>) -> MutexGuard<'_, FeedState> {
    state.lock().expect("nothing panics under this lock")
}

fn run(changes: &Receiver<Change>, state: &Mutex<FeedState>, buffer: Option<&ReplayBuffer>) {
    while let Ok(first) = changes.recv() {
        publish(std::iter::once(first).chain(changes.try_iter()).take(BATCH_CHANGES), state, buffer);
    }
}

fn publish(changes: impl IntoIterator<Item = Change>, state: &Mutex<FeedState>, buffer: Option<&ReplayBuffer>) {
    let mut state = lock(state);
    let (update, zmq_batch) = state.tracker.record(changes);
    if let Some((update, updates)) = update.zip(state.updates.as_ref()) {
        // No router need be listening.
        let _ = updates.send(update);
    }
    drop(state);
    if let Some(buffer) = buffer
        && let Some(bytes) = zmq_batch.encode(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64())
    {
        buffer.push(bytes.into());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use baton_request::Namespace;

    use super::*;
    use crate::tracker::tests::pages;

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
