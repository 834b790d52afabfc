//! The consensus checker, the canary, and pipeline stages.

use baton_batch::Input;
use baton_hicache::{PageId, PageState, TREE_GROUP, Tier};
use baton_scheduler::{CanaryConfig, CanaryMode, Command, Config, Order};

use crate::cluster::{Cluster, Lane, config};
use crate::directed::{DECODE, PREFILL, request, started};
use crate::model::LAYERS;
use crate::tiers::serve;

/// Serves a second prompt, which evicts the first, while the orders of rank 1 of 3 are tampered with.
fn halted_by(mut tamper: impl FnMut(Order) -> Option<Order> + 'static) -> String {
    let mut cluster = Cluster::new([Config { steps_in_flight: 2, ..config(3, 4, 9) }]);
    serve(&mut cluster, 0, &request(0, 33, 1), None);
    cluster.tamper = Some(Box::new(move |rank, order| if rank == 1 { tamper(order) } else { Some(order) }));
    let id = cluster.submit(0, &request(1, 8, 3), None);
    cluster.run(|_| true);
    assert!(cluster.outputs[&id].is_empty(), "a token was sent");
    cluster.nodes[0].halted.take().expect("the worker stops")
}

#[test]
fn a_rank_that_evicts_another_page_is_named_with_the_command_and_both_pages() {
    let reason = halted_by(|mut order| {
        let evicted = order.transitions[Tier::Device as usize].iter_mut().rfind(|it| it.entry.state == PageState::Free);
        evicted.into_iter().for_each(|it| it.page = PageId(1));
        Some(order)
    });
    assert!(reason.starts_with("rank 1 diverged from the leader at command 5 (step): its pages differ"), "{reason}");
    assert!(reason.contains("L1 page 1 is unchanged on the leader and free in generation 1 on the rank"), "{reason}");
    assert!(reason.contains("L1 page 8 is filling in generation 2 on the leader and sealed as"), "{reason}");
}

#[test]
fn a_rank_that_skips_a_command_is_named_with_it() {
    let reason = halted_by(|order| (order.id.0 != 5).then_some(order));
    assert!(reason.starts_with("rank 1 diverged from the leader at command 5 (step): it skipped"), "{reason}");
}

#[test]
fn a_rank_writes_to_no_sealed_page() {
    let reason = halted_by(|mut order| {
        if let Command::Step { batch, .. } = &mut order.command {
            std::sync::Arc::make_mut(&mut batch.chunks[0].pages)[TREE_GROUP][0] = PageId(1);
        }
        Some(order)
    });
    assert!(reason.contains("command 5 (step): it would write L1 page 1, which is sealed as"), "{reason}");
}

/// A worker of two ranks that has cached 8 pages in both tiers. On one rank, the third in L1 is stale in one layer.
fn with_a_bad_page(mode: CanaryMode) -> Cluster {
    let canary = CanaryConfig { mode, interval_steps: 2, pages: 3 };
    let mut cluster = Cluster::new([Config { canary, host_pages: vec![32], ..config(2, 4, 32) }]);
    serve(&mut cluster, 0, &request(0, 33, 1), None);
    let tiles = &mut cluster.nodes[0].ranks[1].tiles;
    tiles.insert((TREE_GROUP, PageId(3), 2), tiles[&(TREE_GROUP, PageId(4), 2)].clone());
    cluster
}

#[test]
fn under_log_a_bad_page_and_its_descendants_are_dropped_and_computed_again() {
    let mut cluster = with_a_bad_page(CanaryMode::Log);
    serve(&mut cluster, 0, &request(1, 2, 30), None);
    assert_eq!(cluster.nodes[0].scheduler.stats().counters.damaged_pages, 1);
    assert_eq!(serve(&mut cluster, 0, &request(0, 33, 4), None).total(), 8);
}

#[test]
fn under_raise_a_bad_page_stops_the_worker() {
    let mut cluster = with_a_bad_page(CanaryMode::Raise);
    cluster.submit(0, &request(1, 2, 30), None);
    cluster.run(|_| true);
    assert!(cluster.nodes[0].halted.as_ref().unwrap().contains("a page cached in L1 is bad"));
}

#[test]
fn a_verification_checks_both_tiers_whole_even_with_the_canary_off() {
    let mut cluster = with_a_bad_page(CanaryMode::None);
    serve(&mut cluster, 0, &request(1, 2, 2), None);
    assert_eq!(cluster.nodes[0].scheduler.stats().counters.swept_pages, 0);
    assert_eq!(cluster.verify(0).faults, ["a page cached in L1 is bad: its tag is wrong"]);
    let report = cluster.verify(0);
    assert_eq!((report.checked, report.faults.len()), ([2, 2], 0));
}

#[test]
fn a_pipeline_keeps_a_step_in_each_stage_and_never_runs_ahead_of_a_sampled_token() {
    let mut cluster = Cluster::new([Config { stages: 2, steps_in_flight: 2, ..config(2, 4, 64) }]);
    let requests = [0, 1, 2, 3].map(|first| request(first, 2, 20));
    let ids = requests.each_ref().map(|request| cluster.submit(0, request, None));
    cluster.run(|_| true);
    ids.iter().zip(&requests).for_each(|(&id, request)| cluster.assert_answer(id, request, false));
    assert!(cluster.batches[6..30].iter().all(|(_, batch)| batch.chunks.len() == 2));
    let mut chunks = cluster.batches.iter().flat_map(|(_, batch)| &batch.chunks);
    assert!(chunks.all(|chunk| matches!(chunk.input, Input::Known(_))));
}

#[test]
fn no_layer_is_announced_until_a_later_stage_has_taken_the_grant() {
    let mut prefill = Config { stages: 2, ..config(2, 4, 64) };
    prefill.ranks[1].layouts[TREE_GROUP].layers = vec![LAYERS - 1];
    let (mut cluster, request) = (Cluster::new([prefill, config(1, 4, 64)]), request(0, 9, 2));
    let id = cluster.submit(DECODE, &request, Some(PREFILL));
    cluster.run(|lane| *lane != Lane::Rank(PREFILL, 1));
    assert_eq!(cluster.lanes(), [Lane::Rank(PREFILL, 1)]);
    cluster.run(|_| true);
    cluster.assert_answer(id, &request, false);
    assert_eq!(started(&cluster, id).transferred_tokens, 8);
}
