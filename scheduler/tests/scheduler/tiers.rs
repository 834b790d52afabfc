//! L2, L3, hinted peers, and the policies that decide what stays cached.

use std::time::Duration;

use baton_request::{CachedTokens, Request};
use baton_scheduler::{Command, Config, Policies, PrefetchPolicy, RequestId, SchedulePolicy, WritePolicy};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::cluster::{Cluster, Lane, config};
use crate::directed::{DECODE, PREFILL, is_transfer, request, started};
use crate::model::{VOCAB, hash};

/// L1 holds one prompt of 33 tokens, and L2 four.
fn tiered(policies: Policies, has_storage: bool) -> Config {
    Config { host_pages: vec![32], has_storage, policies, ..config(1, 4, 9) }
}

pub fn serve(cluster: &mut Cluster, node: usize, request: &Request, prefill: Option<usize>) -> CachedTokens {
    let id = cluster.submit(node, request, prefill);
    cluster.run(|_| true);
    cluster.assert_answer(id, request, false);
    cluster.assert_clean();
    started(cluster, id).cached
}

#[test]
fn each_write_policy_copies_a_page_down_when_it_says() {
    // What L2 holds after a prompt's first and second use, and after another prompt has pushed it out of L1.
    for (write, held) in
        [(WritePolicy::Through, [32, 32, 32]), (WritePolicy::Selective, [0, 32, 32]), (WritePolicy::Back, [0, 0, 32])]
    {
        let mut cluster = Cluster::new([tiered(Policies { write, ..Policies::default() }, true)]);
        let prompt = request(0, 33, 1);
        for (next, held) in [&prompt, &prompt, &request(1, 33, 1)].into_iter().zip(held) {
            serve(&mut cluster, 0, next, None);
            let (tiers, keys) = cluster.nodes[0].scheduler.probe(&prompt.prompt, &prompt.namespace);
            assert_eq!((tiers.host, cluster.store.contains_key(&(keys[7], 0))), (held, held > 0), "{write:?}");
        }
        assert_eq!(serve(&mut cluster, 0, &prompt, None), CachedTokens { host: 32, ..CachedTokens::default() });
    }
}

#[test]
fn one_prefix_is_pieced_together_from_every_tier_and_a_peer() {
    let node = |has_storage| Config { host_pages: vec![64], has_storage, ..config(1, 4, 12) };
    let mut cluster = Cluster::new([node(true), node(true), node(false)]);
    serve(&mut cluster, 0, &request(0, 41, 1), None);
    serve(&mut cluster, 2, &request(0, 29, 1), None);
    // Node 1 keeps 16 tokens in L2, of which 4 stay in L1.
    serve(&mut cluster, 1, &request(0, 17, 1), None);
    serve(&mut cluster, 1, &request(5, 43, 1), None);
    let mut whole = request(0, 42, 1);
    whole.hint = Some(cluster.hint(2, &whole));
    assert_eq!(
        serve(&mut cluster, 1, &whole, Some(PREFILL)),
        CachedTokens { device: 4, host: 12, peer: 12, storage: 12 }
    );
    assert_eq!(cluster.nodes[1].scheduler.stats().counters.imports, 0, "prefill was not needed");
}

#[test]
fn decode_restores_its_part_while_prefill_computes_the_rest() {
    let mut cluster = Cluster::new([config(1, 4, 32), Config { host_pages: vec![32], ..config(1, 4, 12) }]);
    serve(&mut cluster, DECODE, &request(0, 17, 1), None);
    serve(&mut cluster, DECODE, &request(1, 48, 1), None);
    let longer = request(0, 40, 1);
    let id = cluster.submit(DECODE, &longer, Some(PREFILL));
    let restore = cluster.lanes().into_iter().find(is_transfer).unwrap();
    cluster.run(|lane| *lane != restore);
    assert_eq!(cluster.nodes[PREFILL].scheduler.stats().counters.exports, 1);
    assert!(cluster.outputs[&id].is_empty());
    cluster.run(|_| true);
    cluster.assert_answer(id, &longer, false);
    assert_eq!(started(&cluster, id).transferred_tokens, 39 - 16);
}

#[test]
fn a_peer_that_never_answers_costs_one_request_its_deadline_and_others_nothing() {
    let mut cluster = Cluster::new([config(1, 4, 32), config(1, 4, 32)]);
    let mut hinted = request(0, 20, 2);
    hinted.hint = Some(cluster.hint(0, &hinted));
    let ids = [&hinted, &request(1, 20, 2)].map(|request| cluster.submit(1, request, None));
    let reachable = |lane: &Lane| !matches!(lane, Lane::Room(..));
    cluster.run(reachable);
    assert_eq!(ids.map(|id| cluster.outputs[&id].len()), [0, 4]);
    cluster.pass_time(Duration::from_millis(1100));
    cluster.run(reachable);
    cluster.assert_answer(ids[0], &hinted, false);
}

#[test]
fn each_prefetch_policy_waits_for_the_store_as_long_as_it_says() {
    for (prefetch, millis) in [
        (PrefetchPolicy::BestEffort, Some(50)),
        (PrefetchPolicy::Timeout, Some(1007)),
        (PrefetchPolicy::WaitComplete, None),
    ] {
        let mut cluster = Cluster::new([tiered(Policies { prefetch, ..Policies::default() }, true)]);
        cluster.submit(0, &request(0, 33, 1), None);
        assert_eq!(cluster.nodes[0].scheduler.deadline().map(|deadline| deadline.as_millis()), millis);
        cluster.pass_time(Duration::from_secs(2));
        assert_eq!(cluster.lanes().len(), 1 + usize::from(millis.is_some()), "the lookup, and its cancellation");
    }
}

#[test]
fn lpm_runs_a_cached_request_before_an_older_cold_one() {
    for (order, expected) in [(SchedulePolicy::Fcfs, [true, false]), (SchedulePolicy::Lpm, [false, true])] {
        let policies = Policies { order, ..Policies::default() };
        let mut cluster = Cluster::new([Config { max_running: 1, policies, ..config(1, 4, 32) }]);
        let ids = [0, 1, 0].map(|first| cluster.submit(0, &request(first, 9, 1), None));
        while ids[1..].iter().all(|id| cluster.outputs[id].is_empty()) {
            cluster.advance(*cluster.lanes().last().unwrap(), false);
        }
        assert_eq!([1, 2].map(|at| !cluster.outputs[&ids[at]].is_empty()), expected);
    }
}

/// Requests that arrive at once, eight to a prefix, at a worker with 4 slots and room for 16 prefixes. Gives each one's
/// cached tokens, with `pause` between any two calls.
fn backed_up_load(requests: usize, no_refresh: bool, mut pause: impl FnMut() -> Duration) -> Vec<u32> {
    let policies = Policies { no_refresh, ..Policies::default() };
    let mut cluster =
        Cluster::new([Config { max_queued: requests, chunk_tokens: 64, policies, ..config(1, 8, 16 * 9) }]);
    let mut prefixes: Vec<usize> = (0..requests).map(|at| at / 8).collect();
    rand::seq::SliceRandom::shuffle(&mut prefixes[..], &mut SmallRng::seed_from_u64(1));
    let submit = |(at, prefix): (usize, usize)| {
        let token = |position| (hash((position, prefix, (position >= PREFIX).then_some(at))) % u64::from(VOCAB)) as u32;
        cluster.submit(0, &Request { prompt: (0..PREFIX + 8).map(token).collect(), ..request(0, 0, 16) }, None)
    };
    let ids: Vec<RequestId> = prefixes.into_iter().enumerate().map(submit).collect();
    while let Some(&lane) = cluster.lanes().first() {
        cluster.pass_time(pause());
        cluster.advance(lane, false);
    }
    ids.iter().map(|&id| started(&cluster, id).cached.total()).collect()
}

const PREFIX: usize = 64;

#[test]
fn the_refresh_keeps_the_prefixes_of_waiting_requests_whatever_the_clock_does() {
    for requests in [128, 512] {
        let [on, off] = [false, true].map(|no_refresh| backed_up_load(requests, no_refresh, || Duration::ZERO));
        let percent = |cached: &[u32]| 100.0 * f64::from(cached.iter().sum::<u32>()) / (requests * (PREFIX + 8)) as f64;
        println!(
            "{requests} requests: {:.1}% of tokens hit with the refresh, {:.1}% without",
            percent(&on),
            percent(&off)
        );
        assert!(percent(&on) >= percent(&off) + 10.0);
        let mut rng = SmallRng::seed_from_u64(2);
        assert_eq!(backed_up_load(requests, false, || Duration::from_millis(rng.random_range(0..100_000))), on);
    }
}

#[test]
fn a_prefix_that_is_evicted_between_its_restore_and_its_turn_is_restored_again() {
    let mut cluster = Cluster::new([Config { host_pages: vec![64], has_storage: true, ..config(1, 4, 12) }]);
    let (cached, older) = (request(0, 33, 1), request(2, 48, 1));
    serve(&mut cluster, 0, &cached, None);
    serve(&mut cluster, 0, &request(1, 48, 1), None);
    // The older request waits for L3, so the other starts its restore. Then the older one needs the whole pool.
    let ids = [&older, &cached].map(|request| cluster.submit(0, request, None));
    cluster.run(|_| true);
    cluster.assert_answer(ids[1], &cached, false);
    assert_eq!(
        (started(&cluster, ids[1]).cached.host, cluster.nodes[0].scheduler.stats().counters.host_tokens),
        (32, 64)
    );
}

#[test]
fn a_restored_request_does_not_wait_for_a_younger_cold_prompt() {
    let mut cluster = Cluster::new([Config { host_pages: vec![256], chunk_tokens: 4, ..config(1, 4, 64) }]);
    let cached = request(0, 33, 1);
    serve(&mut cluster, 0, &cached, None);
    serve(&mut cluster, 0, &request(1, 256, 1), None);
    let ids = [&cached, &request(2, 200, 1)].map(|request| cluster.submit(0, request, None));
    let before = cluster.batches.len();
    while cluster.outputs[&ids[0]].is_empty() {
        cluster.run(is_transfer);
        cluster.advance(Lane::Rank(0, 0), false);
    }
    assert_eq!(started(&cluster, ids[0]).cached.host, 32);
    assert!(cluster.batches.len() - before <= 3, "the cold prompt takes 50 steps");
}

#[test]
fn a_step_that_needs_a_page_tells_the_saves_that_hold_it_not_to_wait_for_l3() {
    let policies = Policies { write: WritePolicy::Back, ..Policies::default() };
    let mut cluster = Cluster::new([Config { has_storage: true, policies, ..config(1, 4, 5) }]);
    serve(&mut cluster, 0, &request(0, 17, 1), None);
    cluster.submit(0, &request(1, 2, 8), None);
    cluster.run(|lane| matches!(lane, Lane::Rank(..)));
    let orders = cluster.waiting_orders();
    let [save, cancel] = &orders[..] else { panic!("{orders:?}") };
    assert!(matches!(save.command, Command::Save(..)) && cancel.command == Command::Cancel(save.id), "{orders:?}");
}
