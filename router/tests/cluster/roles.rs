//! Where a prompt is computed, and who may switch roles, when a router is not the only one.

use std::sync::Arc;
use std::time::Duration;

use baton_request::{Event, Phase, Started};
use baton_router::{HandoffPolicy, RouterConfig};
use baton_server::Role::{Decode, Prefill};
use baton_server::{Operation, Roster, Service, StepTotals, WorkerClient, WorkerStatus};
use futures_util::future::join_all;

use crate::rig::*;

fn link(worker: &FakeWorker) -> WorkerClient {
    WorkerClient::new(&worker.url, TOKEN, Duration::from_secs(30)).unwrap()
}

#[tokio::test]
async fn a_decode_worker_hands_a_long_prompt_off_if_it_has_a_stream_that_the_router_cannot_see() {
    let (prefill, decode) = (FakeWorker::start(Prefill).await, FakeWorker::start(Decode).await);
    prefill.state().status.steps = StepTotals { prompt_tokens: 1000, prompt_seconds: 1.0, ..StepTotals::default() };
    let phases = vec![(Phase::Transfer, Duration::from_millis(1))];
    let handed_off = Started { transferred_tokens: 100, phases, ..Started::default() };
    decode.state().behaviour = Behaviour::Sends(vec![Event::Started(handed_off.into())]);
    let router = ready(RouterConfig { handoff: HandoffPolicy::Auto, ..config(&[&prefill], &[&decode]) }).await;
    for (topic, other_requests) in [(0, 0), (1, 0), (2, 1)] {
        decode.state().status.requests = other_requests;
        started(&router, request(topic, 500)).await;
    }
    let handoffs = Vec::from_iter(decode.state().seen.iter().map(|placement| placement.prefill.is_some()));
    assert_eq!(handoffs, [true, false, true]);
}

/// Four idle prefill workers, of which the first is draining, and two decode workers that are full.
async fn short_of_decode() -> (Vec<Arc<FakeWorker>>, RouterConfig) {
    let workers = join_all([Prefill, Prefill, Prefill, Prefill, Decode, Decode].map(FakeWorker::start)).await;
    workers[0].state().status.draining = true;
    for worker in &workers[4..] {
        let status = &mut worker.state().status;
        *status = WorkerStatus { running: 8, max_running: 8, waiting: 24, ..status.clone() };
    }
    let all = Vec::from_iter(workers.iter().map(|worker| &**worker));
    let config = RouterConfig { auto_roles: true, ..config(&all[..4], &all[4..]) };
    (workers, config)
}

fn operations(workers: &[Arc<FakeWorker>]) -> Vec<Operation> {
    workers.iter().flat_map(|worker| worker.state().operations.clone()).collect()
}

#[tokio::test]
async fn two_routers_make_each_switch_once_and_leave_a_draining_worker_alone() {
    let (workers, config) = short_of_decode().await;
    let _routers = tokio::join!(ready(config.clone()), ready(config));
    until(async || operations(&workers).len() >= 2).await;
    let polls = workers[0].state().polls;
    until(async || workers[0].state().polls > polls + 80).await;
    assert_eq!(operations(&workers), [Operation::AutoSwitch(Decode); 2]);
    assert_eq!(operations(&workers[..1]), []);
}

#[tokio::test]
async fn nothing_is_switched_without_the_flag_or_while_another_router_holds_the_lease() {
    for auto_roles in [false, true] {
        let (workers, config) = short_of_decode().await;
        let links = Vec::from_iter(workers.iter().filter(|_| auto_roles).map(|worker| link(worker)));
        let hold_lease = async || {
            let grants = join_all(links.iter().map(|link| link.take_lease(1))).await;
            assert!(grants.into_iter().all(Result::unwrap));
        };
        hold_lease().await;
        let _router = ready(RouterConfig { auto_roles, ..config }).await;
        until(async || {
            hold_lease().await;
            workers[0].state().polls > 40
        })
        .await;
        assert_eq!(operations(&workers), []);
    }
}

#[tokio::test]
async fn a_router_takes_from_a_workers_roster_only_what_a_router_of_its_cluster_listed() {
    let [given, added, stranger] = &join_all([Decode; 3].map(FakeWorker::start)).await[..] else { unreachable!() };
    let mut roster = Roster::default();
    roster.set(link(added).url(), Some(Decode), TOKEN, 1);
    roster.set(link(stranger).url(), Some(Decode), "another token", 1);
    link(given).exchange_roster(&roster).await.unwrap();
    let router = ready(config(&[], &[given])).await;
    until(async || added.state().polls > 0).await;
    assert_eq!((router.status().await.workers.len(), stranger.state().polls), (2, 0));
}
