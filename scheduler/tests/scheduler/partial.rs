//! Reuse of the page in which a prompt parts from an earlier one.

use std::time::Duration;

use baton_hicache::{PageId, TREE_GROUP};
use baton_request::{CachedTokens, Namespace, PromptScoring, Request};
use baton_scheduler::{Config, Policies, PrefetchPolicy};

use crate::cluster::{Cluster, Lane, config};
use crate::directed::{DECODE, PREFILL, is_transfer, request, started};
use crate::model::VOCAB;
use crate::tiers::serve;

/// Pages have four tokens.
fn reusing(pages: usize) -> Config {
    Config { policies: Policies { partial_pages: true, ..Policies::default() }, ..config(2, 4, pages) }
}

/// A prompt of 21 tokens, of which the first `shared` are those of `request(0, ..)`.
fn fork(shared: usize) -> Request {
    let mut request = request(0, 21, 3);
    request.prompt[shared..].iter_mut().for_each(|token| *token = (*token + 5) % VOCAB);
    request
}

fn computed(cluster: &Cluster, node: usize) -> u64 {
    cluster.nodes[node].scheduler.stats().counters.computed_tokens
}

#[test]
fn a_prefix_of_a_page_or_more_is_reused_to_the_token_only_if_that_is_asked_for() {
    for shared in 0..20 {
        let whole = shared / 4 * 4;
        for (config, reused) in [(reusing(32), if whole > 0 { shared } else { 0 }), (config(2, 4, 32), whole)] {
            let mut cluster = Cluster::new([config]);
            serve(&mut cluster, 0, &request(0, 21, 1), None);
            assert_eq!(serve(&mut cluster, 0, &fork(shared), None).device as usize, reused);
            assert_eq!(computed(&cluster, 0) as usize, 21 + 23 - reused);
            assert_eq!(
                serve(&mut cluster, 0, &request(0, 21, 3), None).device,
                20,
                "the page that was copied is unchanged"
            );
        }
    }
}

#[test]
fn the_page_comes_from_l2_or_a_near_l3_and_a_missing_one_costs_only_its_tokens() {
    let storage = |has_near_storage| Config { has_storage: true, has_near_storage, ..reusing(6) };
    let none = CachedTokens::default();
    for (config, is_lost, expected) in [
        (Config { host_pages: vec![32], ..reusing(6) }, false, CachedTokens { host: 11, ..none }),
        (storage(true), false, CachedTokens { storage: 11, ..none }),
        (storage(true), true, CachedTokens { storage: 8, ..none }),
        (storage(false), false, CachedTokens { storage: 8, ..none }),
    ] {
        let (mut cluster, first) = (Cluster::new([config]), request(0, 21, 1));
        serve(&mut cluster, 0, &first, None);
        serve(&mut cluster, 0, &request(1, 24, 1), None);
        let source = cluster.nodes[0].scheduler.probe(&first.prompt, &first.namespace).1[2];
        cluster.store.retain(|(key, _), _| !is_lost || *key != source);
        assert_eq!(serve(&mut cluster, 0, &fork(11), None), expected);
    }
}

#[test]
fn the_child_that_shares_most_is_taken_and_never_that_of_another_namespace() {
    let mut cluster = Cluster::new([reusing(64)]);
    let salted = |it: Request| Request { namespace: Namespace { cache_salt: "a".into(), ..it.namespace }, ..it };
    serve(&mut cluster, 0, &request(0, 21, 1), None);
    serve(&mut cluster, 0, &fork(9), None);
    serve(&mut cluster, 0, &salted(request(0, 9, 1)), None);
    assert_eq!(serve(&mut cluster, 0, &salted(fork(11)), None).total(), 8);
    assert_eq!(serve(&mut cluster, 0, &fork(11), None).total(), 11);
}

#[test]
fn the_last_token_and_those_that_are_scored_are_computed() {
    let mut cluster = Cluster::new([reusing(32)]);
    serve(&mut cluster, 0, &request(0, 21, 1), None);
    assert_eq!(serve(&mut cluster, 0, &request(0, 12, 1), None).total(), 11);
    let scored = Request { prompt_scoring: Some(PromptScoring { from: 11, top: 0 }), ..request(0, 21, 1) };
    assert_eq!(serve(&mut cluster, 0, &scored, None).total(), 10);
}

#[test]
fn a_prefill_worker_hands_off_a_page_that_it_began_from_another() {
    let mut cluster = Cluster::new([reusing(32), config(1, 4, 32)]);
    serve(&mut cluster, PREFILL, &request(0, 21, 1), None);
    assert_eq!(serve(&mut cluster, DECODE, &fork(11), Some(PREFILL)).total(), 11);
    assert_eq!((computed(&cluster, PREFILL), computed(&cluster, DECODE)), (21 + 9, 3));
}

#[test]
fn a_page_that_is_bad_on_one_rank_is_dropped_and_none_of_it_is_used() {
    let mut cluster = Cluster::new([reusing(32)]);
    serve(&mut cluster, 0, &request(0, 21, 1), None);
    let tiles = &mut cluster.nodes[0].ranks[1].tiles;
    tiles.insert((TREE_GROUP, PageId(3), 2), tiles[&(TREE_GROUP, PageId(4), 2)].clone());
    assert_eq!(serve(&mut cluster, 0, &fork(11), None).total(), 8);
    assert_eq!(cluster.nodes[0].scheduler.stats().counters.damaged_pages, 1);
}

#[test]
fn a_twin_waits_for_the_pages_of_a_prompt_whose_part_is_on_its_way() {
    let mut cluster = Cluster::new([Config { chunk_tokens: 64, ..reusing(32) }]);
    serve(&mut cluster, 0, &request(0, 21, 1), None);
    let ids = [(); 2].map(|()| cluster.submit(0, &fork(11), None));
    cluster.run(|_| true);
    ids.into_iter().for_each(|id| cluster.assert_answer(id, &fork(11), false));
    assert_eq!(computed(&cluster, 0), 21 + (23 - 11) + (23 - 20));
}

/// L1 and L3 have two pages of `request(0, ..)`, and the page of `fork(9)` after them. Only L3 has its own third.
fn with_the_best_page_in_l3() -> Cluster {
    let mut config = Config { has_storage: true, has_near_storage: true, chunk_tokens: 4, ..reusing(12) };
    config.policies.prefetch = PrefetchPolicy::WaitComplete;
    let mut cluster = Cluster::new([config]);
    for request in [request(0, 21, 1), request(1, 48, 1), fork(9)] {
        serve(&mut cluster, 0, &request, None);
    }
    cluster
}

#[test]
fn a_page_that_l3_lacks_gives_way_to_the_best_in_memory() {
    for (is_lost, reused) in [(false, 11), (true, 9)] {
        let mut cluster = with_the_best_page_in_l3();
        cluster.store.retain(|_, _| !is_lost);
        assert_eq!(serve(&mut cluster, 0, &fork(11), None).total(), reused);
    }
}

#[test]
fn a_slow_l3_is_waited_for_only_a_moment_whatever_the_policy() {
    let mut cluster = with_the_best_page_in_l3();
    let id = cluster.submit(0, &fork(11), None);
    // Its lookup.
    cluster.lanes().into_iter().for_each(|lane| cluster.advance(lane, false));
    let loads: Vec<Lane> = cluster.lanes();
    assert!(loads.len() == 2 && loads.iter().all(is_transfer));
    cluster.pass_time(Duration::from_millis(50));
    assert_eq!(cluster.lanes().len(), 4, "each rank's load is cancelled");
    loads.into_iter().for_each(|lane| cluster.advance(lane, true));
    cluster.run(|_| true);
    cluster.assert_answer(id, &fork(11), false);
    assert_eq!(started(&cluster, id).cached.total(), 9);
}
