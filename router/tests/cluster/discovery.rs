//! Workers that come and go with their DNS records.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_request::{Event, Failure, Started};
use baton_router::{Discover, Resolver, Router, RouterConfig};
use baton_server::Role::{Decode, Prefill};
use baton_server::{Placement, Service, WorkerId, async_trait};
use futures_util::StreamExt;

use crate::rig::*;

/// A resolver whose names end in `zone`, because all tests share one set of metrics.
#[derive(Default)]
struct FakeDns {
    zone: &'static str,
    records: Mutex<HashMap<String, Vec<SocketAddr>>>,
    lookups: AtomicUsize,
}

#[async_trait]
impl Resolver for FakeDns {
    async fn resolve(&self, host: &str, _: u16) -> io::Result<Vec<SocketAddr>> {
        self.lookups.fetch_add(1, Ordering::SeqCst);
        self.records.lock().unwrap().get(host).cloned().ok_or_else(|| io::Error::other("no such name"))
    }
}

impl FakeDns {
    fn start(zone: &'static str, given: RouterConfig) -> (Arc<Self>, Router) {
        baton_server::install_metrics();
        let dns = Arc::new(Self { zone, ..Self::default() });
        let discover = [Decode, Prefill].map(|role| format!("{role}={role}.{zone}:1").parse().unwrap()).into();
        let poll_interval = Duration::from_millis(5);
        let router = Router::new(RouterConfig { discover, resolver: dns.clone(), poll_interval, ..given });
        (dns, router.unwrap())
    }

    fn set(&self, name: &str, workers: &[&FakeWorker]) {
        let addresses = workers.iter().map(|worker| address(worker)).collect();
        self.records.lock().unwrap().insert(format!("{name}.{}", self.zone), addresses);
    }

    async fn until_asked(&self, times: usize) {
        let due = self.lookups.load(Ordering::SeqCst) + 2 * times;
        until(async || self.lookups.load(Ordering::SeqCst) >= due).await;
    }

    /// Waits for a value of one of the router's metrics about its decode workers.
    async fn until_metric(&self, through: &FakeWorker, name: &str, value: usize) {
        let line = format!("baton_router_{name}{{role=\"decode\",worker=\"decode.{}:1\"}} {value}\n", self.zone);
        until(async || through.metrics().await.contains(&line)).await;
    }
}

fn address(worker: &FakeWorker) -> SocketAddr {
    worker.state().status.control.unwrap()
}

/// Waits until these are all the router's workers, and all take requests.
async fn until_serving(router: &Router, workers: &[&FakeWorker]) {
    let mut expected: Vec<_> = workers.iter().map(|worker| (format!("http://{}", address(worker)), true)).collect();
    expected.sort();
    until(async || {
        let workers = router.status().await.workers.into_iter();
        let mut actual: Vec<_> = workers.map(|it| (it.url, it.healthy && !it.draining)).collect();
        actual.sort();
        actual == expected
    })
    .await;
}

#[tokio::test]
async fn a_router_starts_with_no_record_and_pairs_the_workers_that_appear() {
    let (dns, router) = FakeDns::start("empty", config(&[], &[]));
    dns.until_asked(2).await;
    assert!(router.health().await.unwrap_err().to_string().contains("none has been discovered"));

    let (prefill, decode) = (FakeWorker::start(Prefill).await, FakeWorker::start(Decode).await);
    dns.set("decode", &[&decode]);
    until(async || router.health().await.is_ok()).await;
    dns.set("prefill", &[&prefill]);
    until_serving(&router, &[&prefill, &decode]).await;
    assert_eq!(router.status().await.workers[0].role, Prefill);
    started(&router, request(0, 9)).await;
    assert_eq!(decode.state().seen[0].prefill, Some(address(&prefill)));
}

#[tokio::test]
async fn a_worker_without_a_record_keeps_its_stream_gets_no_other_and_then_leaves_no_trace() {
    let (old, new) = (FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
    let (dns, router) = FakeDns::start("leaving", config(&[], &[]));
    old.state().behaviour =
        Behaviour::Sends(vec![Event::Started(Box::new(Started { token_limit: 9, ..Default::default() }))]);
    old.state().cache.change(&ids(&request(0, 64)), &[]);
    dns.set("decode", &[&old]);
    until(async || router.health().await.is_ok()).await;
    dns.until_metric(&old, "worker_indexed_pages", 16).await;
    let mut stream = started(&router, request(0, 64)).await;

    // Its stream would move to a worker with no queue.
    new.state().status.waiting = 1;
    dns.set("decode", &[&new]);
    until(async || {
        router.status().await.workers.iter().map(|it| (it.healthy, it.draining)).eq([(true, true), (true, false)])
    })
    .await;
    assert_eq!(started(&router, request(0, 64)).await.worker, WorkerId(1));
    tokio::select! {
        event = stream.events.next() => panic!("{event:?}"),
        () = dns.until_asked(10) => {}
    }
    assert_eq!((old.open_streams(), loads(&router).await), (1, vec![1, 0]));

    drop(stream);
    until_serving(&router, &[&new]).await;
    for (name, value) in [("worker_indexed_pages", 0), ("worker_healthy", 1), ("discovered_workers", 1)] {
        dns.until_metric(&new, name, value).await;
    }
    // A later sample that names the old worker's slot goes elsewhere.
    let beside = Placement { beside: Some(WorkerId(0)), prefill: None };
    assert_eq!(router.generate(request(0, 64), beside).await.unwrap().worker, WorkerId(1));
    assert_eq!(new.last_hint(), None);
}

#[tokio::test]
async fn failed_lookups_drop_only_workers_that_stay_down() {
    let (live, dead) = (FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
    let (dns, router) = FakeDns::start("failing", config(&[], &[]));
    dns.set("decode", &[&live, &dead]);
    until_serving(&router, &[&live, &dead]).await;
    dns.records.lock().unwrap().clear();
    dead.state().status.healthy = false;
    until_serving(&router, &[&live]).await;
    dns.until_asked(40).await;
    started(&router, request(0, 9)).await;

    // An answer with no address is not a failure.
    dns.set("decode", &[]);
    until_serving(&router, &[]).await;
    assert!(matches!(router.health().await, Err(Failure::Unavailable(_))));
}

#[tokio::test]
async fn a_record_that_comes_back_revives_its_worker_and_an_address_can_change_its_role() {
    let (worker, other) = (FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
    let (dns, router) = FakeDns::start("reused", config(&[], &[]));
    dns.set("decode", &[&worker]);
    until(async || router.health().await.is_ok()).await;
    let stream = started(&router, request(0, 9)).await;
    dns.set("decode", &[]);
    until(async || router.health().await.is_err()).await;
    dns.set("decode", &[&worker]);
    until_serving(&router, &[&worker]).await;
    assert_eq!((worker.open_streams(), loads(&router).await), (1, vec![1]));
    drop(stream);

    worker.state().status.role = Prefill;
    dns.set("prefill", &[&worker]);
    dns.set("decode", &[&other]);
    until(async || {
        router.status().await.workers.iter().map(|it| (it.role, it.healthy)).eq([(Prefill, true), (Decode, true)])
    })
    .await;
    started(&router, request(0, 9)).await;
    assert_eq!(other.state().seen[0].prefill, Some(address(&worker)));
}

#[tokio::test]
async fn churn_reuses_slots_and_leaves_no_task_or_feed_behind() {
    let (dns, router) = FakeDns::start("churn", config(&[], &[]));
    let mut all = Vec::new();
    for topic in 0..20 {
        let worker = FakeWorker::start(Decode).await;
        dns.set("decode", &[&worker]);
        until_serving(&router, &[&worker]).await;
        until(async || !worker.state().cache.feeds.is_empty()).await;
        assert!(started(&router, request(topic, 9)).await.worker.0 < 2);
        all.push(worker);
    }
    dns.set("decode", &[]);
    until(async || all.iter().all(|worker| worker.state().cache.feeds.iter().all(|feed| feed.is_closed()))).await;
    // What is left is each fake worker's listener, and the router's tasks: one for each name, the roster and the load.
    until(async || tokio::runtime::Handle::current().metrics().num_alive_tasks() == all.len() + 4).await;
}

#[tokio::test]
async fn a_worker_counts_once_if_it_is_also_given_or_has_two_families_of_address() {
    let (given, found) = (FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
    let (dns, router) = FakeDns::start("twice", config(&[], &[&given]));
    let v6 = SocketAddr::new(Ipv6Addr::LOCALHOST.into(), address(&found).port());
    let records = vec![address(&given), v6, address(&found), address(&found)];
    dns.records.lock().unwrap().insert("decode.twice".into(), records);
    until_serving(&router, &[&given, &found]).await;
    dns.set("decode", &[]);
    until_serving(&router, &[&given]).await;
}

#[test]
fn a_name_that_cannot_work_is_refused() {
    for (text, cause) in [
        ("pods:1", "prefill=HOST:PORT"),
        ("both=pods:1", "prefill=HOST:PORT"),
        ("decode=pods", "needs the workers' port"),
        ("decode=http://pods:1", "no scheme"),
        ("decode=:1", "DNS name"),
        ("decode=pods:0", "from 1 to 65535"),
    ] {
        assert!(text.parse::<Discover>().unwrap_err().contains(cause), "{text}");
    }
    for (names, cause) in
        [(&["prefill=pods:1"][..], "--discover decode="), (&["prefill=pods:1", "decode=Pods:1"], "pods:1 twice")]
    {
        let discover = names.iter().map(|name| name.parse().unwrap()).collect();
        let error = Router::new(RouterConfig { discover, ..Default::default() }).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
