//! Particular orders of events, and the decisions that they must lead to.

use baton_batch::{Batch, Chunk, Input, LogitAdjustment, NextToken};
use baton_request::{AdmissionClass, Event as Output, Failure, Request, Sampling, Started, Stop};
use baton_scheduler::{Config, Event, RequestId};
use baton_transfer::protocol::{Ready, RoomId, ToDecode};

use crate::cluster::{Cluster, Lane, TIMEOUT, config};
use crate::model::{LAYERS, VOCAB};

pub const PREFILL: usize = 0;
pub const DECODE: usize = 1;

pub fn request(first: u32, len: u32, max_tokens: u32) -> Request {
    let stop = Stop { max_tokens: Some(max_tokens), ..Stop::default() };
    Request { prompt: (0..len).map(|at| (first + at) % VOCAB).collect(), stop, ..Request::default() }
}

/// Two nodes with pages of four tokens.
pub fn pair(pages: usize) -> Cluster {
    Cluster::new([config(1, 4, pages), config(1, 4, pages)])
}

pub fn started(cluster: &Cluster, id: RequestId) -> &Started {
    let Output::Started(started) = &cluster.outputs[&id][0] else { panic!("{id:?} has not started") };
    started
}

fn rows(cluster: &Cluster) -> Vec<Vec<usize>> {
    cluster.batches.iter().map(|(_, batch)| batch.chunks.iter().map(Chunk::rows).collect()).collect()
}

pub fn is_transfer(lane: &Lane) -> bool {
    matches!(lane, Lane::Transfer(..))
}

#[test]
fn a_long_prompt_is_chunked_beside_the_tokens_of_a_running_answer() {
    let mut cluster = pair(32);
    cluster.submit(DECODE, &request(0, 3, 5), None);
    cluster.submit(DECODE, &request(1, 40, 1), None);
    cluster.run(|_| true);
    assert_eq!(rows(&cluster), [vec![3], vec![1, 16], vec![1, 16], vec![1, 8], vec![1]]);
}

#[test]
fn a_page_is_spared_only_for_an_answer_that_may_outgrow_its_own() {
    // The prompts fill the pool. A fourth token is sampled from the last row that fits, and a fifth needs another page.
    for (max_tokens, running) in [([4, 4], 2), ([5, 4], 1), ([4, 5], 1)] {
        let mut cluster = Cluster::new([config(1, 4, 4)]);
        cluster.submit(0, &request(0, 5, max_tokens[0]), None);
        cluster.submit(0, &request(9, 5, max_tokens[1]), None);
        assert_eq!(cluster.nodes[0].scheduler.stats().running, running);
        cluster.run(|_| true);
        assert_eq!(cluster.nodes[0].scheduler.stats().counters.preemptions, 0);
    }
}

#[test]
fn requests_that_arrive_together_compute_their_shared_prefix_once() {
    let mut cluster = Cluster::new([Config { chunk_tokens: 100, ..config(1, 4, 32) }]);
    let ids = [21, 22, 23].map(|len| cluster.submit(0, &request(0, len, 1), None));
    cluster.run(|_| true);
    assert_eq!(ids.map(|id| started(&cluster, id).cached.device), [0, 20, 20]);
}

#[test]
fn a_second_step_is_issued_before_the_first_has_its_token() {
    let mut cluster = Cluster::new([Config { steps_in_flight: 2, ..config(1, 4, 32) }]);
    cluster.submit(0, &request(0, 3, 2), None);
    assert_eq!(cluster.batches[1].1.chunks[0].input, Input::SampledBy { index: 0 });
    cluster.run(|_| true);
    assert_eq!(rows(&cluster).concat(), [3, 1], "no step is spent past the token limit");
}

#[test]
fn pages_are_pulled_while_prefill_still_computes_their_later_layers() {
    let mut cluster = pair(32);
    cluster.submit(DECODE, &request(0, 40, 1), Some(PREFILL));
    let prefill_rank = Lane::Rank(PREFILL, 0);
    cluster.run(|lane| *lane != prefill_rank);
    // The grant, then the first layer of the first chunk.
    (0..2).for_each(|_| cluster.advance(prefill_rank, false));
    cluster.run(|lane| matches!(lane, Lane::Room(..)));
    assert!(cluster.lanes().iter().any(is_transfer));
    assert_eq!(cluster.batches.len(), 1);
}

#[test]
fn a_stalled_read_keeps_its_pages_past_the_timeout_and_the_answer_is_still_right() {
    // Room for the prompt once, so computing it locally has to wait for the read.
    let mut cluster = pair(10);
    let request = request(0, 38, 3);
    let id = cluster.submit(DECODE, &request, Some(PREFILL));
    cluster.run(|lane| !is_transfer(lane));
    cluster.pass_time(TIMEOUT);
    cluster.run(|lane| !is_transfer(lane));
    let stats = cluster.nodes[DECODE].scheduler.stats();
    assert_eq!((stats.rooms, stats.pages.held, stats.counters.steps), (0, 10, 0));
    cluster.run(|_| true);
    cluster.assert_answer(id, &request, false);
    assert!(started(&cluster, id).fallback.as_ref().unwrap().contains("stalled"));
    cluster.assert_clean();
}

#[test]
fn decode_runs_nothing_until_prefill_says_intact() {
    let mut cluster = pair(32);
    cluster.submit(DECODE, &request(0, 12, 1), Some(PREFILL));
    let to_prefill = Lane::Room(DECODE, RoomId(0), true);
    cluster.advance(to_prefill, false);
    cluster.run(|lane| *lane != to_prefill);
    assert_eq!(cluster.lanes(), [to_prefill], "only the release is left");
    assert_eq!(cluster.nodes[DECODE].scheduler.stats().counters.steps, 0);
    cluster.run(|_| true);
    assert_eq!(cluster.nodes[DECODE].scheduler.stats().counters.imports, 1);
}

#[test]
fn a_peer_that_skips_or_invents_tiles_is_not_believed() {
    let ready = |pages, layers| ToDecode::Ready(Ready { pages, layers });
    for lie in [ToDecode::Intact, ready(1..3, 0..LAYERS), ready(0..3, 1..LAYERS), ready(0..4, 0..1), ready(0..3, 0..9)]
    {
        let mut cluster = pair(32);
        let request = request(0, 12, 2);
        let id = cluster.submit(DECODE, &request, Some(PREFILL));
        let offer = [Lane::Room(DECODE, RoomId(0), true), Lane::Rank(PREFILL, 0), Lane::Room(DECODE, RoomId(0), false)];
        offer.into_iter().for_each(|lane| cluster.advance(lane, false));
        cluster.handle(DECODE, Event::FromPrefill(RoomId(0), lie));
        cluster.run(|_| true);
        assert!(started(&cluster, id).fallback.as_ref().unwrap().contains("protocol"));
        cluster.assert_answer(id, &request, false);
        cluster.assert_clean();
    }
}

#[test]
fn a_full_worker_refuses_and_a_busy_one_does_not_flush() {
    let mut cluster = Cluster::new([Config { max_running: 1, max_queued: 1, ..config(1, 4, 32) }]);
    (0..2).for_each(|first| _ = cluster.submit(0, &request(first, 9, 2), None));
    assert!(matches!(cluster.nodes[0].scheduler.check(&request(3, 9, 2)), Err(Failure::Overloaded(_))));
    assert!(!cluster.nodes[0].scheduler.flush());
    cluster.run(|_| true);
    assert_eq!(cluster.nodes[0].scheduler.stats().pages.cached, 4);
    assert!(cluster.nodes[0].scheduler.flush());
    assert_eq!(cluster.nodes[0].scheduler.stats().pages.free, 32);
}

#[test]
fn penalties_bias_and_early_stop_tokens_become_logit_adjustments() {
    let mut cluster = pair(32);
    let sampling = Sampling {
        frequency_penalty: 0.5,
        presence_penalty: 0.25,
        repetition_penalty: 1.5,
        logit_bias: vec![(7, 2.0)],
        ..Sampling::default()
    };
    let stop = Stop { max_tokens: Some(8), min_tokens: 1, ids: vec![9] };
    let id = cluster.submit(DECODE, &Request { sampling, stop, ..request(3, 1, 0) }, None);
    cluster.run(|_| true);
    let adjustments = |(_, batch): &(usize, Batch)| match &batch.chunks[0].logits_requests[0].next_token {
        NextToken::Sampled(params) => params.adjustments.clone(),
        other => unreachable!("{other:?}"),
    };
    let adjustment = |token, penalty, add| LogitAdjustment { token, penalty, add };
    assert_eq!(
        adjustments(&cluster.batches[0]),
        [adjustment(3, 1.5, 0.0), adjustment(7, 1.0, 2.0), adjustment(9, 1.0, f32::NEG_INFINITY)]
    );
    let Output::Token(first) = &cluster.outputs[&id][1] else { panic!("no token") };
    let second = adjustments(&cluster.batches[1]);
    assert!(second.contains(&adjustment(first.id, 1.5, if first.id == 7 { 1.25 } else { -0.75 })), "{second:?}");
    assert!(second.contains(&adjustment(9, 1.0, 0.0)), "{second:?}");
}

#[test]
fn samples_count_against_the_queue_before_they_come_and_a_failover_request_goes_first() {
    let mut cluster = Cluster::new([Config { max_running: 1, max_queued: 3, ..config(1, 4, 32) }]);
    let with = |admission| Request { admission, ..request(0, 5, 2) };
    let takes = |cluster: &Cluster| {
        [AdmissionClass::default(), AdmissionClass::Migration, AdmissionClass::Sibling]
            .map(|it| cluster.nodes[0].scheduler.check(&with(it)).is_ok())
    };
    assert_eq!(takes(&cluster), [true; 3]);
    cluster.submit(0, &with(AdmissionClass::default()), None);
    assert_eq!(takes(&cluster), [true, false, true]);
    let queued = cluster.submit(0, &with(AdmissionClass::First { others: 2 }), None);
    assert_eq!(takes(&cluster), [false, false, true]);
    let failover = cluster.submit(0, &with(AdmissionClass::Failover), None);
    while cluster.outputs[&failover].is_empty() {
        cluster.advance(*cluster.lanes().last().unwrap(), false);
    }
    assert!(cluster.outputs[&queued].is_empty());
}
