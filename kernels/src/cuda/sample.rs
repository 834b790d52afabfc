//! The host's side of the sampler in sample.cu: what a step's logits requests ask for, and what comes back.
//!
//! Results are (token, logprob) pairs: one for each logits request, then the extras of each request. Those are its
//! top logprobs (alternatives), and then the logprobs of the tokens that it asks for by id, two to a pair.

use baton_batch::{Batch, LogitsRequest, NextToken, SamplingParams};
use baton_request::{Logprob, MAX_ASKED_TOKENS, MAX_TOP_LOGPROBS, Scored};

use super::compiler::Source;
use super::plan::{NONE, Plan, Section};
use super::weights::ROW_MULTIPLE;
use crate::reference::sample::{FULL_WEIGHT, random, share, sharpness};

pub(super) const RECORD_WORDS: usize = 16;
const PAIR_BYTES: usize = 8;

/// Threads in a block. Any number gives the same results.
pub(super) fn threads(vocab: usize) -> usize {
    (vocab / 16).next_power_of_two().clamp(MAX_TOP_LOGPROBS as usize, 1024)
}

pub(super) fn source(vocab: usize) -> Source {
    let defines = vec![
        ("VOCAB", vocab),
        ("PITCH", vocab.next_multiple_of(ROW_MULTIPLE)),
        ("MAX_TOP", MAX_TOP_LOGPROBS as usize),
        ("RADIX_BITS", threads(vocab).ilog2() as usize),
    ];
    Source { name: "sample", text: include_str!("../../cuda/sample.cu"), defines }
}

/// The most that a step's results can take.
pub(super) fn most_result_bytes(max_rows: usize) -> usize {
    max_rows * (1 + MAX_TOP_LOGPROBS as usize + MAX_ASKED_TOKENS / 2) * PAIR_BYTES
}

/// What a logits request gets beside its own token's logprob.
#[derive(Clone, Copy)]
struct Extras {
    alternatives: usize,
    asked: usize,
}

impl Extras {
    fn of(request: &LogitsRequest, vocab: usize) -> Option<Self> {
        let alternatives = vocab.min(request.logprobs?.min(MAX_TOP_LOGPROBS) as usize);
        Some(Self { alternatives, asked: request.token_ids.as_ref().map_or(0, |ids| ids.len()) })
    }

    fn pairs(self) -> usize {
        self.alternatives + self.asked.div_ceil(2)
    }
}

/// The extras of each logits request of a step, if it has a logprob.
#[derive(Default)]
pub(super) struct ResultLayout(Vec<Option<Extras>>);

/// Adds the logits requests of `batch` to its plan.
pub(super) fn plan(plan: &mut Plan, batch: &Batch, vocab: usize) -> ResultLayout {
    let extras = Vec::from_iter(batch.logits_requests().map(|request| Extras::of(request, vocab)));
    let mut records: Vec<[u32; RECORD_WORDS]> = Vec::with_capacity(extras.len());
    let mut top = extras.len() as u32;
    // The rows of a prompt all ask for the same tokens, so the plan has those once.
    let (mut asked, mut asked_place): (&[u32], _) = (&[], 0);
    for (index, chunk) in batch.chunks.iter().enumerate() {
        for request in &chunk.logits_requests {
            let own = extras[records.len()];
            let mut record = [0; RECORD_WORDS];
            let alternatives = own.map_or(NONE, |own| own.alternatives as u32);
            record[..4].copy_from_slice(&[plan.qo_indptr[index] + request.row, NONE, alternatives, top]);
            if let Some(ids) = own.and(request.token_ids.as_deref()) {
                if ids != asked {
                    (asked, asked_place) = (ids, plan.append(ids.iter().copied()));
                }
                record[14..].copy_from_slice(&[asked_place, ids.len() as u32]);
            }
            let mut sample =
                |params| record[4..14].copy_from_slice(&plan_params(plan, params, chunk.start + request.row));
            match &request.next_token {
                NextToken::Given(token) => record[1] = *token,
                NextToken::Sampled(params) => sample(params),
                NextToken::Deferred(deferred) => sample(deferred.wait()),
            }
            top += own.map_or(0, Extras::pairs) as u32;
            records.push(record);
        }
    }
    plan.set(Section::Logits, &records);
    ResultLayout(extras)
}

fn plan_params(plan: &mut Plan, params: &SamplingParams, position: u32) -> [u32; 10] {
    let adjustments = params.adjustments.iter().flat_map(|x| [x.token, x.penalty.to_bits(), x.add.to_bits(), 0]);
    let sharpness = if params.temperature == 0.0 { 0.0 } else { sharpness(params.temperature) };
    let (random, least_weight) = (random(params.seed, params.sample, position), share(FULL_WEIGHT, params.min_p));
    [
        sharpness.to_bits(),
        params.top_k,
        params.top_p.to_bits(),
        params.adjustments.len() as u32,
        random as u32,
        (random >> 32) as u32,
        least_weight as u32,
        (least_weight >> 32) as u32,
        plan.append(adjustments),
        params.allowed.as_ref().map_or(NONE, |words| plan.append(words.iter().copied())),
    ]
}

impl ResultLayout {
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|extras| 1 + extras.map_or(0, Extras::pairs)).sum::<usize>() * PAIR_BYTES
    }

    pub fn read(&self, results: &[u8]) -> Vec<Scored> {
        let pair = |&[a, b, c, d, e, f, g, h]: &[u8; PAIR_BYTES]| Logprob {
            id: u32::from_le_bytes([a, b, c, d]),
            logprob: f32::from_le_bytes([e, f, g, h]),
        };
        let (chosen, mut others) = results.as_chunks().0.split_at(self.0.len());
        let scored = |(Logprob { id, logprob }, extras): (Logprob, &Option<Extras>)| {
            let Some(extras) = extras else { return Scored { id, logprob: None, top: Vec::new(), asked: Vec::new() } };
            let own = others.split_off(..extras.pairs()).expect("the results have this layout");
            let (top, asked) = own.split_at(extras.alternatives);
            let asked = asked.as_flattened().as_chunks().0[..extras.asked].iter().copied().map(f32::from_le_bytes);
            Scored { id, logprob: Some(logprob), top: top.iter().map(pair).collect(), asked: asked.collect() }
        };
        chosen.iter().map(pair).zip(&self.0).map(scored).collect()
    }
}
