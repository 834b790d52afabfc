//! Drafts: what they gain, when they are left out, and a draft model that cheats.

use std::time::Duration;

use baton_batch::Input;
use baton_hicache::{CacheGroups, Retention};
use baton_request::{Request, Sampling, Scored};
use baton_scheduler::{Config, Counters, DraftJob, DraftModelConfig, Outcome, SpeculationConfig};
use rand::Rng;
use rand::rngs::SmallRng;

use crate::cluster::{Cluster, Lane, config};
use crate::deferred::any_grammar;
use crate::directed::request;
use crate::model::{VOCAB, answer, hash};

const NGRAM: SpeculationConfig = SpeculationConfig { max_draft: 7, free_rows: 8, ignores_costs: false, model: None };

pub fn random_speculation(rng: &mut SmallRng, stages: usize) -> SpeculationConfig {
    let model = DraftModelConfig {
        is_mtp: stages == 1 && rng.random(),
        slots: rng.random_range(1..4),
        context_tokens: rng.random_range(4..80),
        max_rows: rng.random_range(20..60),
    };
    SpeculationConfig {
        max_draft: if rng.random_bool(0.3) { 0 } else { rng.random_range(1..10) },
        free_rows: rng.random_range(1..64),
        ignores_costs: rng.random_bool(0.4),
        model: rng.random_bool(0.4).then_some(model),
    }
}

/// Nothing, or the right answer with some tokens changed and some left out.
pub fn random_prediction(request: &Request, rng: &mut SmallRng) -> Vec<u32> {
    let right = if rng.random_bool(0.6) { answer(request) } else { Vec::new() };
    let spoil = |token| match rng.random_range(0..16) {
        0 => None,
        1 => Some((token + 1) % VOCAB),
        _ => Some(token),
    };
    right.into_iter().filter_map(spoil).collect()
}

impl Cluster {
    /// Checks that each job fits its slot, and drafts mostly what follows the slot's last tokens in some request's text.
    pub fn draft(&mut self, node: usize, jobs: &[DraftJob]) -> Outcome {
        let (node, texts) = (&mut self.nodes[node], &self.texts);
        let limits = node.config.speculation.model.unwrap();
        assert!(jobs.iter().map(|job| job.tokens.len()).sum::<usize>() <= limits.max_rows);
        let draft = |job: &DraftJob| {
            let context = node.draft_slots.entry(job.slot).or_default();
            assert!(job.slot < limits.slots && !job.tokens.is_empty() && [0, context.len()].contains(&job.start));
            context.truncate(job.start);
            context.extend(&job.tokens);
            assert!(context.len() + job.most <= limits.context_tokens);
            if limits.is_mtp {
                let rows = &node.ranks[0].last_rows[job.hidden_row..][..job.tokens.len()];
                assert!(rows.windows(2).all(|pair| pair[1].0 == pair[0].0 + 1), "the rows are of two sequences");
                assert!(
                    rows[1..].iter().zip(&job.tokens).all(|(row, token)| row.1 == *token),
                    "a token follows another row"
                );
            }
            let tail = &context[context.len().saturating_sub(6)..];
            let after = |text: &Vec<u32>| {
                Some(text[text.windows(tail.len()).position(|it| it == tail)? + tail.len()..].to_vec())
            };
            let (rest, mut draft) = (texts.iter().rev().find_map(after).unwrap_or_default(), Vec::new());
            while job.wants_more(&draft) {
                let luck = hash((tail, draft.len())) % 8;
                let id = rest.get(draft.len()).filter(|_| luck > 0).map_or(1, |&id| id);
                draft.push(Scored {
                    id,
                    logprob: Some((0.3 + luck as f32 / 10.0).ln()),
                    top: Vec::new(),
                    asked: Vec::new(),
                });
            }
            draft
        };
        Outcome::Drafted(jobs.iter().map(draft).collect())
    }
}

fn predicted(request: Request) -> Request {
    Request { prediction: answer(&request), ..request }
}

/// Serves `requests` at once, and checks their answers.
fn serve(config: Config, requests: &[Request]) -> (Cluster, Counters) {
    let mut cluster = Cluster::new([config]);
    let ids = Vec::from_iter(requests.iter().map(|request| cluster.submit(0, request, None)));
    // Checks go first, as they take less time than a step.
    while let Some(&lane) = cluster.lanes().last() {
        cluster.advance(lane, false);
    }
    ids.iter().zip(requests).for_each(|(&id, request)| cluster.assert_answer(id, request, false));
    cluster.assert_clean();
    let counters = cluster.nodes[0].scheduler.stats().counters;
    (cluster, counters)
}

#[test]
fn right_drafts_save_most_steps_under_penalties_grammars_windows_states_and_overlap() {
    let penalty = Sampling { frequency_penalty: 1.0, ..Sampling::default() };
    let plain = request(0, 5, 100);
    let ways = [
        Request { sampling: penalty, ..plain.clone() },
        Request { grammar: Some(any_grammar()), ..plain.clone() },
        plain,
    ];
    for request in ways.map(predicted) {
        for retention in [Retention::Full, Retention::Window(5), Retention::Snapshot] {
            for steps_in_flight in [1, 2] {
                let groups = CacheGroups::new(8, [Retention::Full, retention]);
                let (pages, host_pages) = (vec![32; 2], vec![0; 2]);
                let config =
                    Config { groups, pages, host_pages, steps_in_flight, speculation: NGRAM, ..config(2, 8, 32) };
                let (_, counters) = serve(config, std::slice::from_ref(&request));
                assert!(counters.steps < 35, "{} steps with {retention:?}", counters.steps);
            }
        }
    }
}

#[test]
fn an_answer_that_ends_in_a_draft_leaves_every_whole_page_cached() {
    for tokens in 10..30 {
        for retention in [Retention::Full, Retention::Snapshot] {
            let (groups, request) =
                (CacheGroups::new(4, [Retention::Full, retention]), predicted(request(0, 5, tokens)));
            let (pages, host_pages) = (vec![32; 2], vec![0; 2]);
            let config = Config { groups, pages, host_pages, speculation: NGRAM, ..config(1, 4, 32) };
            let (cluster, counters) = serve(config, std::slice::from_ref(&request));
            let next_turn = [request.prompt, request.prediction].concat();
            let (cached, _) = cluster.nodes[0].scheduler.probe(&next_turn, &request.namespace);
            assert!(counters.accepted_draft_tokens > 0);
            assert_eq!(cached.device as usize, (next_turn.len() - 1) / 4 * 4, "{tokens} tokens with {retention:?}");
        }
    }
}

#[test]
fn drafts_that_fail_are_given_up_and_steps_overlap_again() {
    let (cluster, counters) =
        serve(Config { steps_in_flight: 2, speculation: NGRAM, ..config(1, 4, 256) }, &[request(0, 5, 900)]);
    let is_overlapped = |batch: &&(usize, baton_batch::Batch)| matches!(batch.1.chunks[..], [ref only] if matches!(only.input, Input::SampledBy { .. }));
    assert!(counters.draft_tokens < 150, "{counters:?}");
    assert!(cluster.batches.iter().filter(is_overlapped).count() > 700);
}

#[test]
fn a_busy_worker_drafts_nothing() {
    let requests = Vec::from_iter((0..64).map(|seed| predicted(request(seed, 2, 12))));
    let config = Config { max_running: 64, chunk_tokens: 128, speculation: NGRAM, ..config(1, 4, 256) };
    let (cluster, _) = serve(config, &requests);
    let mut full = cluster.batches.iter().filter(|(_, batch)| batch.chunks.len() == 64).peekable();
    assert!(full.peek().is_some() && full.flat_map(|(_, batch)| &batch.chunks).all(|it| it.kept_rows() == it.rows()));
}

#[test]
fn a_draft_model_and_an_mtp_layer_save_steps() {
    for is_mtp in [false, true] {
        let model = Some(DraftModelConfig { is_mtp, slots: 2, context_tokens: 48, max_rows: 40 });
        let config =
            Config { steps_in_flight: 2, speculation: SpeculationConfig { model, ..NGRAM }, ..config(2, 4, 128) };
        let (_, counters) = serve(config, &[request(0, 40, 120), request(1, 9, 120)]);
        assert!(counters.steps < 70, "{counters:?}");
    }
}

#[test]
fn a_grammars_slow_draft_holds_up_others_for_a_moment() {
    let mut cluster = Cluster::new([Config { speculation: NGRAM, ..config(1, 4, 64) }]);
    let requests = [Request { grammar: Some(any_grammar()), ..request(0, 3, 12) }, request(1, 3, 100)];
    let [slow, free] = requests.each_ref().map(|request| cluster.submit(0, request, None));
    for milliseconds in [1, 10, 0] {
        cluster.run(|lane| !matches!(lane, Lane::Mask(..)));
        cluster.pass_time(Duration::from_millis(milliseconds));
    }
    cluster.assert_answer(free, &requests[1], false);
    cluster.run(|_| true);
    cluster.assert_answer(slow, &requests[0], false);
}
