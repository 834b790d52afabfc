//! Fake workers behind the real frontend.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_hicache::{EventChain, EventForm, EventId};
use baton_request::{CacheUpdate, Event, Failure, ModelCard, PeerHint, Request};
use baton_router::{HandoffPolicy, Router, RouterConfig, Url};
use baton_server::{
    CacheFeed, ClusterStatus, Generation, Operation, OperationResult, Options, PageCounts, Placement, Role, Service,
    WorkerStatus, async_trait,
};
use futures_util::{StreamExt, stream};
use tokio::net::TcpListener;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

pub const TOKEN: &str = "token";
pub const PAGE: usize = 4;
/// Only a failing test waits this long.
const TEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub enum Behaviour {
    /// Sends these and then keeps the stream open.
    Sends(Vec<Event>),
    /// Breaks off this many times for each prompt, and then sends nothing.
    DiesTimes(usize),
    Refuses(Failure),
    /// Accepts connections and answers nothing.
    Freezes,
}

pub struct State {
    pub status: WorkerStatus,
    pub behaviour: Behaviour,
    pub seen: Vec<Placement>,
    /// The requests that it got, one for each of `seen`.
    pub requests: Vec<Request>,
    pub cache: FakeCache,
    pub operations: Vec<Operation>,
    pub polls: usize,
}

/// A fake worker's cache. Replacing it acts as a restart: it holds nothing, counts from 0, and the old feeds end.
#[derive(Default)]
pub struct FakeCache {
    held: BTreeSet<u64>,
    sequence: u64,
    /// Every feed that was ever opened.
    pub feeds: Vec<UnboundedSender<CacheUpdate>>,
}

impl FakeCache {
    pub fn change(&mut self, stored: &[u64], removed: &[u64]) {
        let update = self.change_silently(stored, removed);
        self.feeds.iter().for_each(|feed| _ = feed.send(update.clone()));
    }

    pub fn change_silently(&mut self, stored: &[u64], removed: &[u64]) -> CacheUpdate {
        self.held.extend(stored);
        removed.iter().for_each(|id| _ = self.held.remove(id));
        self.sequence += 1;
        CacheUpdate {
            sequence: self.sequence,
            stored: stored.into(),
            removed: removed.into(),
            ..CacheUpdate::default()
        }
    }
}

pub struct FakeWorker {
    pub url: Url,
    state: Mutex<State>,
    /// Each open stream holds a clone.
    streams: Arc<()>,
}

impl FakeWorker {
    pub async fn start(role: Role) -> Arc<Self> {
        baton_server::install_metrics();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let status = WorkerStatus {
            role,
            healthy: true,
            pid: Some(1),
            pages: PageCounts { total: 1000, ..PageCounts::default() },
            control: Some(address),
            format: [("weights".into(), "w1".into()), ("tokenizer".into(), "t1".into())].into(),
            ..Default::default()
        };
        let behaviour = Behaviour::Sends(vec![Event::Started(Box::default())]);
        let state = Mutex::new(State {
            status,
            behaviour,
            seen: Vec::new(),
            requests: Vec::new(),
            cache: FakeCache::default(),
            operations: Vec::new(),
            polls: 0,
        });
        let worker = Arc::new(Self { url: url(address), state, streams: Arc::default() });
        worker.set_format("page_size", &PAGE.to_string());
        serve(listener, worker.clone());
        worker
    }

    pub fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn set_format(&self, field: &str, value: &str) {
        self.state().status.format.insert(field.into(), value.into());
    }

    /// The metrics, which all the servers of this process share.
    pub async fn metrics(&self) -> String {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        client.get(self.url.join("metrics").unwrap()).send().await.unwrap().text().await.unwrap()
    }

    /// Waits until the router's index has `pages` pages for it.
    pub async fn until_indexed(&self, pages: usize) {
        let (role, url) = (self.state().status.role, self.url.as_str().trim_end_matches('/'));
        let line = format!("baton_router_worker_indexed_pages{{role=\"{role}\",worker=\"{url}\"}} {pages}\n");
        until(async || self.metrics().await.contains(&line)).await;
    }

    /// Stores the first `pages` pages of a prompt, and waits until the router knows.
    pub async fn hold(&self, request: &Request, pages: usize) {
        self.state().cache.change(&ids(request)[..pages], &[]);
        let held = self.state().cache.held.len();
        self.until_indexed(held).await;
    }

    /// As [`hold`](Self::hold), for pages that it lacked. Of the boundaries among them, `stored` get a snapshot and
    /// `removed` lose theirs.
    pub async fn hold_with_snapshots(&self, request: &Request, pages: usize, stored: &[usize], removed: &[usize]) {
        let ids = ids(request);
        let [snapshots_stored, snapshots_removed] =
            [stored, removed].map(|ends| ends.iter().map(|end| ids[end - 1]).collect());
        let held = {
            let cache = &mut self.state().cache;
            let update =
                CacheUpdate { snapshots_stored, snapshots_removed, ..cache.change_silently(&ids[..pages], &[]) };
            cache.feeds.iter().for_each(|feed| _ = feed.send(update.clone()));
            cache.held.len()
        };
        self.until_indexed(held).await;
    }

    pub fn last_hint(&self) -> Option<PeerHint> {
        self.state().requests.last().expect("it has had a request").hint.clone()
    }

    /// A hint that this worker holds the first `pages` pages of a prompt.
    pub fn as_holder(&self, request: &Request, pages: usize) -> Option<PeerHint> {
        Some(PeerHint { peer: self.state().status.control.unwrap(), ids: ids(request)[..pages].to_vec() })
    }

    pub fn open_streams(&self) -> usize {
        Arc::strong_count(&self.streams) - 1
    }
}

#[async_trait]
impl Service for FakeWorker {
    fn card(&self) -> Option<Arc<ModelCard>> {
        Some(Arc::new(ModelCard {
            name: self.state().status.format["tokenizer"].clone(),
            tokenizer: include_str!("../../../fixtures/common/tokenizer.json").into(),
            chat_template: None,
            tool_use_template: None,
            tool_call_parser: None,
            reasoning_parser: None,
            special_tokens: Default::default(),
            eos_ids: vec![2],
            vocab_size: 320,
            context_length: 2048,
            sampling: Default::default(),
        }))
    }

    async fn generate(&self, request: Request, placement: Placement) -> Result<Generation, Failure> {
        let earlier = self.state().requests.iter().filter(|other| other.prompt == request.prompt).count();
        self.state().requests.push(request);
        self.state().seen.push(placement);
        let (behaviour, open) = (self.state().behaviour.clone(), self.streams.clone());
        let mut events = match behaviour {
            Behaviour::Sends(events) => events,
            Behaviour::DiesTimes(times) if earlier < times => vec![Event::Failed(Failure::Unavailable("dead".into()))],
            Behaviour::DiesTimes(_) => Vec::new(),
            Behaviour::Refuses(failure) => return Err(failure),
            Behaviour::Freezes => std::future::pending().await,
        };
        if let Some(Event::Started(started)) = events.first_mut() {
            started.lineage = baton_request::Lineage::of(&self.state().status.format);
        }
        let events = stream::iter(events).chain(stream::pending()).inspect(move |_| _ = &open);
        Ok(Generation::of(events.boxed()))
    }

    async fn status(&self) -> ClusterStatus {
        if matches!(self.state().behaviour, Behaviour::Freezes) {
            std::future::pending::<()>().await;
        }
        self.state().polls += 1;
        ClusterStatus { workers: vec![self.state().status.clone()] }
    }

    /// Its commit then fails, as that of a worker that has restarted does.
    async fn prepare(&self, _: baton_server::ModelChange) -> Result<Option<String>, Failure> {
        Ok(None)
    }

    async fn operate(&self, operation: Operation, _: Option<&str>) -> Result<Vec<OperationResult>, Failure> {
        let State { status, operations, .. } = &mut *self.state();
        operations.push(operation);
        let Operation::AutoSwitch(new_role) = operation else { return Err(Failure::Unavailable("it is fake".into())) };
        let old_role = std::mem::replace(&mut status.role, new_role);
        status.switched = true;
        Ok(vec![OperationResult { url: String::new(), old_role, new_role, draining: false }])
    }

    fn cache_feed(&self) -> Option<CacheFeed> {
        let (cache, (feed, mut updates)) = (&mut self.state().cache, unbounded_channel());
        let stored = cache.held.iter().copied().collect();
        feed.send(CacheUpdate { sequence: cache.sequence, cleared: true, stored, ..CacheUpdate::default() }).unwrap();
        cache.feeds.push(feed);
        Some(stream::poll_fn(move |context| updates.poll_recv(context)).boxed())
    }

    async fn health(&self) -> Result<(), Failure> {
        Ok(())
    }

    async fn flush_cache(&self) -> Result<(), Failure> {
        if self.open_streams() == 0 { Ok(()) } else { Err(Failure::invalid("", "requests are running")) }
    }
}

pub fn url(address: SocketAddr) -> Url {
    format!("http://{address}").parse().unwrap()
}

pub fn serve(listener: TcpListener, service: Arc<dyn Service>) {
    tokio::spawn(baton_server::serve(
        listener,
        service,
        Options { link_token: TOKEN.into(), ..Options::default() },
        std::future::pending(),
    ));
}

pub fn config(prefill: &[&FakeWorker], decode: &[&FakeWorker]) -> RouterConfig {
    let urls = |workers: &[&FakeWorker]| workers.iter().map(|worker| worker.url.clone()).collect();
    RouterConfig {
        prefill: urls(prefill),
        decode: urls(decode),
        handoff: HandoffPolicy::Always,
        link_token: TOKEN.into(),
        poll_interval: Duration::from_millis(20),
        deadline: TEST_TIMEOUT,
        ..RouterConfig::default()
    }
}

pub async fn ready(config: RouterConfig) -> Router {
    let router = Router::new(config).unwrap();
    tokio::time::timeout(TEST_TIMEOUT, router.all_healthy()).await.unwrap();
    router
}

pub async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(TEST_TIMEOUT, wait).await.unwrap();
}

/// A prompt of `length` tokens that starts like no other topic's.
pub fn request(topic: u32, length: u32) -> Request {
    Request { prompt: (0..length).map(|at| topic + at).collect(), ..Default::default() }
}

/// The event ids of the prompt's whole pages.
pub fn ids(request: &Request) -> Vec<u64> {
    EventChain::new(&request.namespace).ids(EventForm::Dynamo, PAGE, &request.prompt).map(EventId::unsigned).collect()
}

/// A request that has had its `Started`.
pub async fn started(router: &Router, request: Request) -> Generation {
    let mut generation = router.generate(request, Placement::default()).await.unwrap();
    let first = generation.events.next().await;
    assert!(matches!(first, Some(Event::Started(_))), "{first:?}");
    generation
}

pub async fn loads(router: &Router) -> Vec<usize> {
    router.status().await.workers.iter().map(|worker| worker.load.unwrap()).collect()
}
