//! Penalties and grammars, whose sampling parameters follow their steps.

use std::sync::Arc;
use std::time::Duration;

use baton_batch::{Input, NextToken};
use baton_request::{Accepted, Advance, Event as Output, Failure, Grammar, Guide, GuidedToken, Request, Sampling};
use baton_scheduler::Config;

use crate::cluster::{Cluster, Lane, config};
use crate::directed::request;

pub fn any_grammar() -> Grammar {
    Grammar { field: "regex".into(), lark: "".into() }
}

fn guided(request: Request) -> Request {
    Request { grammar: Some(any_grammar()), ..request }
}

fn is_mask(lane: &Lane) -> bool {
    matches!(lane, Lane::Mask(..))
}

#[test]
fn a_penalty_and_a_grammar_leave_every_step_overlapped_and_whole() {
    let mut cluster = Cluster::new([Config { steps_in_flight: 2, ..config(2, 4, 64) }]);
    let sampling = Sampling { frequency_penalty: 1.0, ..Sampling::default() };
    let requests = [request(0, 3, 30), Request { sampling, ..request(1, 3, 30) }, guided(request(2, 3, 30))];
    let ids = requests.each_ref().map(|request| cluster.submit(0, request, None));
    cluster.run(|_| true);
    ids.iter().zip(&requests).for_each(|(&id, request)| cluster.assert_answer(id, request, false));
    for (_, batch) in &cluster.batches[6..30] {
        let overlapped = batch.chunks.iter().filter(|chunk| matches!(chunk.input, Input::SampledBy { .. }));
        assert_eq!((overlapped.count(), batch.deferred_params().count()), (3, 2));
    }
}

#[test]
fn a_step_starts_while_its_mask_is_worked_out() {
    let mut cluster = Cluster::new([config(1, 4, 64)]);
    let id = cluster.submit(0, &guided(request(0, 3, 2)), None);
    cluster.run(|lane| !is_mask(lane));
    assert_eq!((cluster.batches.len(), cluster.outputs[&id].len()), (2, 2));
    cluster.run(|_| true);
    cluster.assert_answer(id, &guided(request(0, 3, 2)), false);
    assert_eq!(cluster.batches.len(), 2);
}

#[test]
fn a_slow_mask_holds_up_others_once_and_for_a_moment() {
    for steps_in_flight in [1, 2] {
        let mut cluster = Cluster::new([Config { steps_in_flight, ..config(1, 4, 64) }]);
        let requests = [guided(request(0, 3, 12)), request(1, 3, 100)];
        let [slow, free] = requests.each_ref().map(|request| cluster.submit(0, request, None));
        cluster.run(|lane| !is_mask(lane));
        assert!(cluster.outputs[&free].len() < 5);
        cluster.pass_time(Duration::from_millis(10));
        // From here on no time passes, and each mask takes as long as several steps.
        for turn in 0.. {
            let lanes = cluster.lanes();
            let Some(&lane) = lanes.iter().find(|lane| is_mask(lane) == (turn % 20 == 19)).or(lanes.first()) else {
                break;
            };
            cluster.advance(lane, false);
            assert_eq!(cluster.nodes[0].scheduler.deadline(), None);
        }
        [slow, free].iter().zip(&requests).for_each(|(&id, request)| cluster.assert_answer(id, request, false));
        cluster.assert_clean();
    }
}

/// Its mask is the last token that it was given, and it fails at the third.
#[derive(Debug)]
struct Echo(Arc<[u32]>, usize);

impl Guide for Echo {
    fn allowed(&self) -> &Arc<[u32]> {
        &self.0
    }

    fn draft(&self) -> &[GuidedToken] {
        &[]
    }

    fn advance(mut self: Box<Self>, advance: Advance, done: Accepted) {
        *self = Self(advance.tokens.into(), self.1 + 1);
        done(if self.1 < 3 { Ok(self) } else { Err(Failure::invalid("regex", "too costly")) });
    }
}

#[test]
fn each_token_waits_for_its_mask_and_a_guide_that_fails_ends_only_its_answer() {
    let mut cluster = Cluster::new([Config { steps_in_flight: 2, ..config(1, 4, 32) }]);
    cluster.next_guide = Some(Box::new(Echo([0].into(), 0)));
    let (guided, free) = (cluster.submit(0, &request(0, 5, 8), None), cluster.submit(0, &request(1, 5, 8), None));
    cluster.run(|_| true);
    let [_, Output::Token(first), Output::Token(second), Output::Token(_), Output::Failed(_)] =
        &cluster.outputs[&guided][..]
    else {
        panic!("{:?}", cluster.outputs[&guided])
    };
    let masks = cluster.batches.iter().flat_map(|(_, batch)| batch.logits_requests()).filter_map(|request| {
        match &request.next_token {
            NextToken::Sampled(params) => Some(params.allowed.as_ref()?[0]),
            NextToken::Deferred(deferred) => Some(deferred.get()?.allowed.as_ref()?[0]),
            NextToken::Given(_) => None,
        }
    });
    assert_eq!(masks.collect::<Vec<_>>(), [0, first.id, second.id]);
    assert!(matches!(cluster.outputs[&free].last(), Some(Output::Finished(_))));
    assert!(cluster.nodes[0].scheduler.stats().is_clean());
}
