//! Recurrent states: where snapshots are taken, how few are held and moved, and what a bad or missing one costs.

use std::time::Duration;

use baton_hicache::Retention::{Full, Snapshot};
use baton_hicache::{CacheGroups, CacheSpec, Layout, Tier};
use baton_request::{CachedTokens, Namespace, Request};
use baton_scheduler::{Config, RequestId};

use crate::cluster::{Cluster, Lane, config};
use crate::deferred::any_grammar;
use crate::directed::{DECODE, PREFILL, request, started};
use crate::groups::count_arrivals;
use crate::tiers::serve;

const STATE: usize = 1;

/// Pages have four tokens, and there is a snapshot after every 64.
fn recurrent(snapshots: usize) -> Config {
    let groups = CacheGroups::new(4, [Full, Snapshot]).with_snapshot_interval(64);
    Config { groups, pages: vec![200, snapshots], host_pages: vec![0, 0], ..config(1, 4, 200) }
}

fn tiered() -> Config {
    Config { pages: vec![50, 16], host_pages: vec![200, 32], has_storage: true, ..recurrent(16) }
}

/// A prompt of `len` tokens that shares its first `shared` with `request(0, ..)`, and then repeats `token`.
fn branch(shared: u32, token: u32, len: usize) -> Request {
    let mut branch = request(0, shared, 2);
    branch.prompt.resize(len, token);
    branch
}

/// Serves a request, and gives the tokens that it found cached and those that a missing snapshot cost it.
fn hit(cluster: &mut Cluster, node: usize, request: &Request, prefill: Option<usize>) -> (u32, u32) {
    let cached = serve(cluster, node, request, prefill).total();
    (cached, started(cluster, RequestId(cluster.outputs.len() as u64 - 1)).tokens_without_snapshot)
}

/// The boundaries of `request`'s prompt, in tokens, at which L3 has a snapshot.
fn stored(cluster: &Cluster, request: &Request) -> Vec<usize> {
    let keys = cluster.nodes[0].scheduler.probe(&request.prompt, &request.namespace).1;
    (1..=keys.len()).filter(|end| cluster.store.contains_key(&(keys[end - 1], STATE))).map(|end| 4 * end).collect()
}

/// The prompt and the answer of the last request.
fn transcript(cluster: &Cluster, asked: &Request) -> Request {
    let mut followed = asked.clone();
    cluster.outputs.values().last().unwrap().iter().for_each(|event| _ = followed.follow(event));
    Request { prompt: followed.tokens(), ..asked.clone() }
}

#[test]
fn the_next_turn_hits_all_but_the_last_page_of_the_turn_before() {
    for (steps_in_flight, answer) in [1, 2].into_iter().flat_map(|steps| (1..40).map(move |answer| (steps, answer))) {
        let mut cluster = Cluster::new([Config { steps_in_flight, ..recurrent(8) }]);
        let (mut turn, mut before) = (request(0, 21, answer), 0_usize);
        for _ in 0..4 {
            let cached = serve(&mut cluster, 0, &turn, None).device as usize;
            assert_eq!(cached, before.saturating_sub(1) / 4 * 4, "answers of {answer} tokens");
            turn = transcript(&cluster, &turn);
            before = turn.prompt.len();
            turn.prompt.extend([3; 9]);
        }
    }
}

#[test]
fn a_turn_that_drops_the_answer_and_the_templates_tail_hits_where_the_prompt_ended() {
    for len in 40..48 {
        let mut cluster = Cluster::new([recurrent(8)]);
        serve(&mut cluster, 0, &request(0, len, 30), None);
        assert_eq!(hit(&mut cluster, 0, &request(0, len, 1), None), ((len - 1) / 4 * 4, 0));
        assert_eq!(hit(&mut cluster, 0, &branch(len - 4, 11, 60), None), ((len - 4) / 4 * 4, 0));
    }
}

#[test]
fn a_prompt_that_parts_from_a_cached_one_hits_the_last_snapshot_before_the_parting_and_leaves_one_there() {
    for prefill in [None, Some(PREFILL)] {
        let mut cluster = Cluster::new([recurrent(16), recurrent(16)]);
        serve(&mut cluster, DECODE, &request(0, 170, 2), prefill);
        assert_eq!(hit(&mut cluster, DECODE, &branch(150, 1, 180), prefill), (128, 20));
        assert_eq!(hit(&mut cluster, DECODE, &branch(150, 2, 180), prefill), (148, 0));
        assert_eq!(hit(&mut cluster, DECODE, &branch(50, 1, 180), prefill), (0, 48));
    }
}

#[test]
fn a_prompt_that_parts_inside_an_answer_is_told_of_the_missing_snapshot_after_a_hand_off_too() {
    for prefill in [None, Some(PREFILL)] {
        let (mut cluster, first) = (Cluster::new([recurrent(16), recurrent(16)]), request(0, 21, 30));
        serve(&mut cluster, DECODE, &first, prefill);
        let mut second = transcript(&cluster, &first);
        second.prompt.truncate(40);
        second.prompt.extend([1; 30]);
        assert_eq!(hit(&mut cluster, DECODE, &second, prefill), (20, 20));
    }
}

#[test]
fn of_prompts_that_share_an_opening_and_arrive_together_two_compute_it() {
    let mut cluster = Cluster::new([recurrent(32)]);
    let requests = [7, 8, 9, 10].map(|token| branch(40, token, 50));
    let ids = requests.each_ref().map(|request| cluster.submit(0, request, None));
    cluster.run(|_| true);
    ids.iter().zip(&requests).for_each(|(&id, request)| cluster.assert_answer(id, request, false));
    assert_eq!(ids.map(|id| started(&cluster, id).cached.device), [0, 0, 40, 40]);
}

#[test]
fn a_long_sequence_holds_a_few_states_and_seals_and_stores_only_the_chosen_ones() {
    for chunk_tokens in [1, 16, 37, 400] {
        let node = Config { has_storage: true, chunk_tokens, steps_in_flight: 2, ..recurrent(100) };
        let (mut cluster, asked, mut most) = (Cluster::new([node]), request(0, 200, 199), 0);
        let id = cluster.submit(0, &asked, None);
        while let Some(&lane) = cluster.lanes().last() {
            most = most.max(cluster.nodes[0].scheduler.stats().group_pages.of_snapshots().held);
            cluster.advance(lane, false);
        }
        cluster.assert_answer(id, &asked, false);
        // The stride, the page before the prompt's last token, the prompt's end and the answer's.
        let chosen = [64, 128, 192, 196, 200, 256, 320, 384, 396];
        assert_eq!(stored(&cluster, &transcript(&cluster, &asked)), chosen, "chunks of {chunk_tokens}");
        assert_eq!(cluster.nodes[0].scheduler.stats().group_pages.of_snapshots().cached, chosen.len());
        // A backup holds those that it copies, which here are all of them.
        assert!(most <= chosen.len(), "{most} states were held, with chunks of {chunk_tokens}");
    }
}

#[test]
fn three_states_for_each_request_let_all_run_and_the_smallest_pool_still_answers_all() {
    for (snapshots, steps_in_flight) in [(3 * 8 + 1, 1), (3 * 8 + 1, 2), (4, 1), (4, 2)] {
        let mut cluster = Cluster::new([Config { max_running: 8, steps_in_flight, ..recurrent(snapshots) }]);
        let requests: Vec<_> = (0..8).map(|first| request(first, 10 + first, 70)).collect();
        let ids: Vec<_> = requests.iter().map(|request| cluster.submit(0, request, None)).collect();
        while let Some(&lane) = cluster.lanes().last() {
            cluster.advance(lane, false);
        }
        ids.iter().zip(&requests).for_each(|(&id, request)| cluster.assert_answer(id, request, false));
        cluster.assert_clean();
        let widest = cluster.batches.iter().map(|(_, batch)| batch.chunks.len()).max().unwrap();
        let preemptions = cluster.nodes[0].scheduler.stats().counters.preemptions;
        assert!(snapshots == 4 || (widest, preemptions) == (8, 0), "{widest} ran, with {preemptions} preemptions");
    }
}

#[test]
fn as_many_conversations_as_may_run_all_hit_after_a_full_batch_of_others() {
    let max_running = recurrent(30).groups.max_running(&[200, 30]);
    let mut cluster = Cluster::new([Config { max_running, steps_in_flight: 2, ..recurrent(30) }]);
    let firsts = |from: u32| (from..).take(max_running).map(|first| request(first, 10, 1)).collect::<Vec<_>>();
    for request in firsts(0) {
        serve(&mut cluster, 0, &request, None);
    }
    for first in (100..).take(max_running) {
        cluster.submit(0, &request(first, 3, 40), None);
    }
    while let Some(&lane) = cluster.lanes().last() {
        cluster.advance(lane, false);
    }
    assert_eq!(cluster.batches.iter().map(|(_, batch)| batch.chunks.len()).max(), Some(max_running));
    for request in firsts(0) {
        assert_eq!(hit(&mut cluster, 0, &request, None), (8, 0));
    }
}

#[test]
fn each_tier_a_peer_and_a_hand_off_move_one_state() {
    let mut cluster = Cluster::new([tiered(), tiered(), recurrent(4), recurrent(4)]);
    let (arrivals, mut prompt) = (count_arrivals(&mut cluster), request(0, 171, 2));
    serve(&mut cluster, 0, &prompt, None);
    serve(&mut cluster, 0, &request(1, 199, 1), None);
    let (none, needed) = (CachedTokens::default(), [42, 1, 0, 0]);
    assert_eq!((serve(&mut cluster, 0, &prompt, None), arrivals.take()), (CachedTokens { host: 168, ..none }, needed));
    assert_eq!((serve(&mut cluster, 1, &prompt, None).storage, arrivals.take()), (168, needed));
    assert_eq!((serve(&mut cluster, 3, &prompt, Some(1)).device, arrivals.take()), (168, [43, 1, 0, 0]));
    prompt.hint = Some(cluster.hint(1, &prompt));
    assert_eq!((serve(&mut cluster, 2, &prompt, None), arrivals.take()), (CachedTokens { peer: 168, ..none }, needed));
}

#[test]
fn a_snapshot_at_a_parting_reaches_the_tiers_that_had_its_pages_already() {
    let mut cluster = Cluster::new([tiered()]);
    serve(&mut cluster, 0, &request(0, 60, 1), None);
    serve(&mut cluster, 0, &branch(30, 1, 60), None);
    serve(&mut cluster, 0, &request(1, 199, 1), None);
    assert_eq!(stored(&cluster, &request(0, 60, 1)), [28, 56, 60]);
    assert_eq!(serve(&mut cluster, 0, &branch(30, 2, 60), None).host, 28);
}

#[test]
fn a_peer_gives_the_pages_up_to_its_last_snapshot_and_none_under_another_salt() {
    let salted = |salt: &str, request| Request {
        namespace: Namespace { cache_salt: salt.into(), ..Namespace::default() },
        ..request
    };
    let mut cluster = Cluster::new([recurrent(16), recurrent(16), recurrent(16)]);
    let arrivals = count_arrivals(&mut cluster);
    serve(&mut cluster, 0, &salted("ours", request(0, 170, 2)), None);
    let hint = Some(cluster.hint(0, &salted("ours", request(0, 170, 2))));

    let ours = Request { hint: hint.clone(), ..salted("ours", branch(150, 1, 180)) };
    assert_eq!((hit(&mut cluster, 1, &ours, None), arrivals.take()), ((128, 20), [32, 1, 0, 0]));
    assert_eq!(cluster.nodes[1].scheduler.stats().counters.short_restores, 0);
    let theirs = Request { hint, ..salted("theirs", request(0, 170, 2)) };
    assert_eq!((hit(&mut cluster, 2, &theirs, None), arrivals.take()), ((0, 0), [0; 4]));
}

#[test]
fn a_large_snapshot_is_not_fetched_to_save_a_few_pages() {
    // A snapshot is as large as 80 pages, so it must bring 5.
    let spec = |retention, heads| CacheSpec {
        layout: Layout { page_tokens: 4, head_dim: 8, layers: vec![0], heads: 0..heads },
        retention,
    };
    let groups = CacheGroups::of(&[spec(Full, 1), spec(Snapshot, 80)]);
    for (has_storage, (len, fetched)) in [false, true].into_iter().flat_map(|l3| [(l3, (60, 0)), (l3, (64, 20))]) {
        let node = || Config { groups: groups.clone(), has_storage, ..recurrent(16) };
        let (mut cluster, mut longer) = (Cluster::new([node(), node()]), request(0, len, 1));
        serve(&mut cluster, 1, &request(0, 41, 1), None);
        serve(&mut cluster, 0, &request(0, len - 1, 1), None);
        longer.hint = (!has_storage).then(|| cluster.hint(0, &longer));
        let cached = serve(&mut cluster, 1, &longer, None);
        assert_eq!((cached.device, cached.peer + cached.storage), (40, fetched), "{len}, {has_storage}");
    }
}

#[test]
fn a_snapshot_that_l3_has_lost_shortens_the_hit_to_the_one_before() {
    let (mut cluster, prompt) = (Cluster::new([tiered(), tiered()]), request(0, 172, 2));
    serve(&mut cluster, 0, &prompt, None);
    let keys = cluster.nodes[0].scheduler.probe(&prompt.prompt, &prompt.namespace).1;
    cluster.store.remove(&(keys[41], STATE)).unwrap();
    assert_eq!(serve(&mut cluster, 1, &prompt, None).storage, 128);
}

#[test]
fn a_flipped_bit_in_a_snapshot_or_before_it_shortens_the_hit_and_changes_no_token() {
    for (group, index, cached) in [(STATE, 41, 128), (0, 35, 128), (0, 20, 64)] {
        let (mut cluster, prompt) = (Cluster::new([recurrent(16)]), request(0, 171, 5));
        serve(&mut cluster, 0, &request(0, 172, 1), None);
        let page = cluster.batches.iter().flat_map(|(_, batch)| &batch.trailer_writes).nth(index).unwrap().pages[group];
        cluster.flip(0, 0, (Tier::Device as usize, group, page), crate::model::LAYERS - 1);
        assert_eq!(serve(&mut cluster, 0, &prompt, None).device, cached);
        assert_eq!(cluster.damaged_pages(0), 1);
    }
}

#[test]
fn a_late_mask_costs_a_page_and_takes_no_token_into_a_state_twice() {
    for steps_in_flight in [1, 2] {
        let mut cluster = Cluster::new([Config { steps_in_flight, ..recurrent(8) }]);
        let guided = Request { grammar: Some(any_grammar()), ..request(0, 30, 40) };
        let id = cluster.submit(0, &guided, None);
        while cluster.outputs[&id].len() < 20 {
            cluster.advance(*cluster.lanes().last().unwrap(), false);
        }
        cluster.run(|lane| !matches!(lane, Lane::Mask(..)));
        cluster.pass_time(Duration::from_millis(10));
        cluster.run(|_| true);
        cluster.assert_answer(id, &guided, false);
        let counters = cluster.nodes[0].scheduler.stats().counters;
        assert_eq!(counters.late_masks, 1);
        assert!(counters.computed_tokens <= 69 + 4 + steps_in_flight as u64, "{counters:?}");
    }
}
