//! The index of the workers' caches, and the choices and hints that come of it.

use baton_request::{Namespace, PeerHint, PromptScoring, Request};
use baton_router::{Policy, Router, RouterConfig};
use baton_server::Role::{Decode, Prefill};
use baton_server::{Generation, Placement, Service, WorkerId};

use crate::rig::*;

/// A request whose prompt has 100 whole pages.
fn document(topic: u32) -> Request {
    request(topic, 100 * PAGE as u32 + 1)
}

/// Requests that load one decode worker until they are dropped.
async fn occupy(router: &Router, worker: usize, load: usize) -> Vec<Generation> {
    let mut open = Vec::new();
    for _ in 0..load {
        let beside = Placement { beside: Some(WorkerId(worker)), prefill: None };
        open.push(router.generate(request(0, 1), beside).await.unwrap());
    }
    open
}

#[tokio::test]
async fn a_prompt_goes_to_the_worker_of_each_role_that_holds_most_of_it() {
    let prefill = [FakeWorker::start(Prefill).await, FakeWorker::start(Prefill).await];
    let decode = [FakeWorker::start(Decode).await, FakeWorker::start(Decode).await];
    let router = ready(config(&[&prefill[0], &prefill[1]], &[&decode[0], &decode[1]])).await;
    for (topic, (p, d)) in (0..).zip([(1, 1), (1, 0), (1, 0), (0, 0), (0, 1)]) {
        let document = document(topic);
        for (worker, pages) in [(&prefill[p], 80), (&prefill[1 - p], 40), (&decode[d], 60), (&decode[1 - d], 30)] {
            worker.hold(&document, pages).await;
        }
        assert_eq!(started(&router, document).await.worker, WorkerId(prefill.len() + d));
        assert_eq!(decode[d].state().seen.last().unwrap().prefill, prefill[p].state().status.control);
        assert_eq!(decode[d].last_hint(), None);
    }
}

#[tokio::test]
async fn a_holder_that_is_clearly_busier_is_passed_over_and_named_in_a_hint() {
    let (holder, other) = (FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
    let router = ready(config(&[], &[&holder, &other])).await;
    holder.hold(&document(0), 90).await;
    holder.hold(&document(1), 90).await;
    let mut open = occupy(&router, 0, 3).await;
    open.push(started(&router, document(1)).await);
    assert_eq!((loads(&router).await, holder.last_hint()), (vec![4, 0], None));
    assert_eq!(started(&router, document(0)).await.worker, WorkerId(1));
    assert_eq!(other.last_hint(), holder.as_holder(&document(0), 90));
}

#[tokio::test]
async fn prefill_is_told_of_a_decode_worker_that_holds_more_but_not_of_one_page_or_of_scored_ones() {
    let (prefill, decode) = (FakeWorker::start(Prefill).await, FakeWorker::start(Decode).await);
    let router = ready(config(&[&prefill], &[&decode])).await;
    let scored = Request { prompt_scoring: Some(PromptScoring { from: 60 * PAGE as u32, top: 0 }), ..document(0) };
    prefill.hold(&document(0), 50).await;
    for (held, request, hinted) in [(51, document(0), None), (70, document(0), Some(70)), (70, scored, Some(60))] {
        decode.hold(&request, held).await;
        started(&router, request).await;
        assert_eq!(decode.last_hint(), hinted.and_then(|pages| decode.as_holder(&document(0), pages)));
    }
}

#[tokio::test]
async fn a_recurrent_models_pages_count_as_far_as_their_last_snapshot() {
    let workers = [FakeWorker::start(Decode).await, FakeWorker::start(Decode).await, FakeWorker::start(Decode).await];
    let [fresh, longer, resumable] = &workers;
    workers.iter().for_each(|worker| worker.state().status.snapshot_pages.total = 8);
    let router = ready(config(&[], &[fresh, longer, resumable])).await;
    for topic in 0..3 {
        longer.hold_with_snapshots(&document(topic), 100, &[20], &[]).await;
        resumable.hold_with_snapshots(&document(topic), 70, &[30, 60], &[]).await;
    }
    assert_eq!(started(&router, document(0)).await.worker, WorkerId(2));
    // With no snapshot anywhere, the worker that has the pages is to take one.
    longer.hold_with_snapshots(&document(3), 50, &[], &[]).await;
    longer.hold_with_snapshots(&document(4), 50, &[], &[]).await;
    for topic in [3, 4] {
        assert_eq!((started(&router, document(topic)).await.worker, longer.last_hint()), (WorkerId(1), None));
    }

    let _open = (occupy(&router, 1, 6).await, occupy(&router, 2, 6).await);
    started(&router, document(1)).await;
    assert_eq!(fresh.last_hint(), resumable.as_holder(&document(1), 70));
    resumable.hold_with_snapshots(&document(2), 71, &[], &[30, 60]).await;
    started(&router, document(2)).await;
    assert_eq!(fresh.last_hint(), longer.as_holder(&document(2), 100));
    longer.hold_with_snapshots(&document(5), 100, &[], &[]).await;
    started(&router, document(5)).await;
    assert_eq!(fresh.last_hint(), None);
}

#[tokio::test]
async fn a_holder_with_other_weights_is_never_hinted() {
    let (stranger, decode) = (FakeWorker::start(Prefill).await, FakeWorker::start(Decode).await);
    stranger.set_format("weights", "w2");
    let router = ready(config(&[&stranger], &[&decode])).await;
    stranger.hold(&document(0), 100).await;
    started(&router, document(0)).await;
    assert_eq!(decode.last_hint(), None);
}

#[tokio::test]
async fn pages_held_or_being_computed_in_one_namespace_steer_no_request_of_another() {
    let spaces = [("", ""), ("a", ""), ("b", ""), ("", "a"), ("a", "x"), ("a", "y"), ("ax", "")];
    let within = |(salt, extra): (&str, &str)| Request {
        namespace: Namespace { cache_salt: salt.into(), extra_key: extra.into(), ..Namespace::default() },
        ..document(0)
    };
    for owner in spaces {
        let (holder, other) = (FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
        let router = ready(config(&[], &[&holder, &other])).await;
        holder.hold(&within(owner), 50).await;
        let _computing = router.generate(within(owner), Placement::default()).await.unwrap();
        for space in spaces {
            let expected = WorkerId(usize::from(space != owner));
            assert_eq!(started(&router, within(space)).await.worker, expected, "{space:?} after {owner:?}");
        }
        assert!(other.state().requests.iter().all(|it| it.hint.is_none()));
    }
}

#[tokio::test]
async fn a_burst_of_one_prompt_waits_for_one_worker_to_compute_it_until_that_is_much_busier() {
    let (a, b) = (FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
    let router = ready(config(&[], &[&a, &b])).await;
    let mut open = Vec::new();
    for _ in 0..9 {
        open.push(router.generate(document(0), Placement::default()).await.unwrap());
    }
    assert_eq!(loads(&router).await, [8, 1]);
    // Neither has the pages yet, so there is nothing to fetch.
    assert_eq!(b.last_hint(), None);
}

#[tokio::test]
async fn a_preamble_that_every_prompt_shares_draws_none_of_them() {
    let (a, b) = (FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
    let router = ready(config(&[], &[&a, &b])).await;
    a.hold(&document(0), 10).await;
    for topic in 1..=10 {
        let mut request = document(topic);
        request.prompt[..10 * PAGE].copy_from_slice(&document(0).prompt[..10 * PAGE]);
        started(&router, request).await;
    }
    assert_eq!([&a, &b].map(|worker| worker.state().seen.len()), [5, 5]);
}

/// How many pages of `request` the index has for `holder`, a decode worker. The prefill worker is empty, so they show
/// as a hint.
async fn indexed_pages(router: &Router, holder: &FakeWorker, request: Request) -> usize {
    started(router, request).await;
    holder.last_hint().map_or(0, |hint| hint.ids.len())
}

#[tokio::test]
async fn the_index_holds_only_what_the_worker_does_however_much_has_passed_through() {
    let (prefill, holder) = (FakeWorker::start(Prefill).await, FakeWorker::start(Decode).await);
    let router = ready(config(&[&prefill], &[&holder])).await;
    holder.hold(&document(0), 100).await;
    for topic in 1..200 {
        holder.state().cache.change(&ids(&document(topic)), &ids(&document(topic - 1)));
    }
    holder.state().cache.change(&[], &ids(&document(199))[70..]);
    holder.until_indexed(70).await;
    assert_eq!(indexed_pages(&router, &holder, document(198)).await, 0);
    assert_eq!(indexed_pages(&router, &holder, document(199)).await, 70);
    assert_eq!(holder.state().cache.feeds.len(), 1);
}

#[tokio::test]
async fn a_gap_a_restart_and_an_outage_each_end_in_a_true_index() {
    let (prefill, holder) = (FakeWorker::start(Prefill).await, FakeWorker::start(Decode).await);
    // Before the router starts, and more than goes in under one lock.
    (0..50).for_each(|topic| holder.state().cache.change(&ids(&document(topic)), &[]));
    let router = ready(config(&[&prefill], &[&holder])).await;
    holder.until_indexed(5000).await;
    let indexed_pages = async |topic| indexed_pages(&router, &holder, document(topic)).await;

    holder.state().cache.change_silently(&ids(&document(50))[..20], &ids(&document(0)));
    holder.hold(&document(51), 30).await;
    assert_eq!(
        [indexed_pages(0).await, indexed_pages(1).await, indexed_pages(50).await, indexed_pages(51).await],
        [0, 100, 20, 30]
    );
    assert_eq!(holder.state().cache.feeds.len(), 2);

    holder.state().cache = FakeCache::default();
    holder.hold(&document(52), 40).await;
    assert_eq!([indexed_pages(1).await, indexed_pages(52).await], [0, 40]);

    holder.state().status.healthy = false;
    holder.until_indexed(0).await;
    holder.state().status.healthy = true;
    holder.until_indexed(40).await;
    assert_eq!(indexed_pages(52).await, 40);
}

#[tokio::test]
async fn a_clients_hint_is_passed_on_only_if_it_names_one_of_the_workers() {
    let (prefill, decode) = (FakeWorker::start(Prefill).await, FakeWorker::start(Decode).await);
    let router = ready(config(&[&prefill], &[&decode])).await;
    let ours = prefill.as_holder(&document(0), 5);
    let foreign = Some(PeerHint { peer: "127.0.0.1:9".parse().unwrap(), ids: ids(&document(0)) });
    for (given, sent) in [(ours.clone(), ours), (foreign, None)] {
        started(&router, Request { hint: given, ..document(0) }).await;
        assert_eq!(decode.last_hint(), sent);
    }
}

#[tokio::test]
async fn round_robin_takes_turns_whatever_is_cached_or_loaded_and_reads_no_feed() {
    let (a, b) = (FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
    a.state().cache.change(&ids(&document(0)), &[]);
    let router = ready(RouterConfig { policy: Policy::RoundRobin, ..config(&[], &[&a, &b]) }).await;
    let _open = occupy(&router, 1, 10).await;
    for turn in 0..6 {
        assert_eq!(started(&router, document(0)).await.worker, WorkerId(turn % 2));
    }
    assert!(b.state().requests.iter().all(|it| it.hint.is_none()) && a.state().cache.feeds.is_empty());
}
