//! The host's side of the sampler in sample.cu: what a step's logits requests ask for, and what comes back.
//!
//! Results are (token, logprob) pairs: one for each logits request, then the top logprobs (alternatives) of each
//! request that has any.

use baton_batch::{Batch, NextToken, SamplingParams};
use baton_request::{Logprob, MAX_TOP_LOGPROBS, Scored};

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
    max_rows * (1 + MAX_TOP_LOGPROBS as usize) * PAIR_BYTES
}

/// For each logits request of a step, how many alternatives it has, if it has a logprob.
#[derive(Default)]
pub(super) struct ResultLayout(Vec<Option<u32>>);

/// Adds the logits requests of `batch` to its plan.
pub(super) fn plan(plan: &mut Plan, batch: &Batch, vocab: usize) -> ResultLayout {
    let most = MAX_TOP_LOGPROBS.min(vocab as u32);
    let top_counts: Vec<_> =
        batch.logits_requests().map(|request| request.logprobs.map(|count| count.min(most))).collect();
    let mut records: Vec<[u32; RECORD_WORDS]> = Vec::with_capacity(top_counts.len());
    let mut top = top_counts.len() as u32;
    for (index, chunk) in batch.chunks.iter().enumerate() {
        for request in &chunk.logits_requests {
            let alternatives = top_counts[records.len()];
            let mut record = [0; RECORD_WORDS];
            record[..4].copy_from_slice(&[
                plan.qo_indptr[index] + request.row,
                NONE,
                alternatives.unwrap_or(NONE),
                top,
            ]);
            let mut sample =
                |params| record[4..14].copy_from_slice(&plan_params(plan, params, chunk.start + request.row));
            match &request.next_token {
                NextToken::Given(token) => record[1] = *token,
                NextToken::Sampled(params) => sample(params),
                NextToken::Deferred(deferred) => sample(deferred.wait()),
            }
            top += alternatives.unwrap_or(0);
            records.push(record);
        }
    }
    plan.set(Section::Logits, &records);
    ResultLayout(top_counts)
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
        self.0.iter().map(|alternatives| 1 + alternatives.unwrap_or(0) as usize).sum::<usize>() * PAIR_BYTES
    }

    pub fn read(&self, results: &[u8]) -> Vec<Scored> {
        let pair = |&[a, b, c, d, e, f, g, h]: &[u8; PAIR_BYTES]| Logprob {
            id: u32::from_le_bytes([a, b, c, d]),
            logprob: f32::from_le_bytes([e, f, g, h]),
        };
        let (chosen, others) = results.as_chunks().0.split_at(self.0.len());
        let mut others = others.iter().map(pair);
        let scored = |(Logprob { id, logprob }, alternatives): (Logprob, &Option<u32>)| Scored {
            id,
            logprob: alternatives.map(|_| logprob),
            top: others.by_ref().take(alternatives.unwrap_or(0) as usize).collect(),
            asked: Vec::new(),
        };
        chosen.iter().map(pair).zip(&self.0).map(scored).collect()
    }
}
