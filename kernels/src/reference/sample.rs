//! Defines sampling and logprobs: penalties and masks, temperature, top-k, top-p (nucleus) and min-p.
//!
//! Probabilities are integer [`weight`]s, so their sums are exact in any order. Tokens have a total order, [`rank`],
//! and every filter keeps the tokens at or above some rank. This definition sorts to find that rank; a back end can
//! select it any way that it likes. Sampling then walks the kept tokens in the order of their ids.

use std::cmp::Reverse;
use std::f32::consts::LOG2_E;

use baton_batch::{LogitAdjustment, LogitsRequest, NextToken, SamplingParams};
use baton_request::{Logprob, Scored, TokenId};

use super::arithmetic::exp2;

/// The weight of the likeliest token. A sum over fewer than [`MAX_VOCAB`] tokens fits in 63 bits.
pub const FULL_WEIGHT: u64 = 1 << 40;
/// Vocabularies are smaller than this.
pub const MAX_VOCAB: usize = 1 << 23;

/// Serves `request` from the logits of the row at `position` in its sequence.
pub fn sample_and_score(logits: &[f32], request: &LogitsRequest, position: u32) -> Scored {
    let logits: Vec<f32> = logits.iter().map(|&logit| clean(logit)).collect();
    let id = match &request.next_token {
        NextToken::Given(id) => *id,
        NextToken::Sampled(params) => sample_token(logits.clone(), params, position),
        NextToken::Deferred(deferred) => sample_token(logits.clone(), deferred.wait(), position),
    };
    let Some(alternatives) = request.logprobs else {
        return Scored { id, logprob: None, top: Vec::new(), asked: Vec::new() };
    };
    let ranked = ranked(&logits);
    let max = logits[ranked[0]];
    let log_total = log_total(logits.iter().map(|&logit| weight(logit, max, LOG2_E)).sum());
    let score = |id: usize| Logprob { id: id as TokenId, logprob: logprob(logits[id], max, log_total) };
    let top = ranked.into_iter().take(alternatives as usize).map(score).collect();
    let asked = request.token_ids.iter().flat_map(|ids| &**ids).map(|&id| score(id as usize).logprob).collect();
    Scored { id, logprob: Some(score(id as usize).logprob), top, asked }
}

fn sample_token(mut logits: Vec<f32>, params: &SamplingParams, position: u32) -> TokenId {
    for adjustment in &params.adjustments {
        logits[adjustment.token as usize] = adjust(logits[adjustment.token as usize], adjustment);
    }
    for (logit, _) in logits.iter_mut().zip(0..).filter(|&(_, id)| !params.allows(id)) {
        *logit = f32::NEG_INFINITY;
    }
    let mut kept = ranked(&logits);
    let (best, max) = (kept[0], logits[kept[0]]);
    if params.temperature == 0.0 || max == f32::NEG_INFINITY {
        return best as TokenId;
    }
    let weights: Vec<u64> = logits.iter().map(|&logit| weight(logit, max, sharpness(params.temperature))).collect();
    let mass = |ids: &[usize]| ids.iter().map(|&id| weights[id]).sum::<u64>();
    // How many of `ids` it takes, in their order, to hold `needed`.
    let count_to = |ids: &[usize], needed: u64| {
        let running = ids.iter().scan(0, |sum, &id| {
            *sum += weights[id];
            Some(*sum)
        });
        running.take_while(|&sum| sum < needed).count() + 1
    };
    if params.top_k > 0 {
        kept.truncate(params.top_k as usize);
    }
    kept.truncate(count_to(&kept, share(mass(&kept), params.top_p)));
    kept.retain(|&id| weights[id] >= share(FULL_WEIGHT, params.min_p));
    kept.sort_unstable();
    kept[count_to(&kept, threshold(params, position, mass(&kept)) + 1) - 1] as TokenId
}

fn ranked(logits: &[f32]) -> Vec<usize> {
    let mut ids: Vec<usize> = (0..logits.len()).collect();
    ids.sort_unstable_by_key(|&id| Reverse(rank(logits[id], id as TokenId)));
    ids
}

/// A logit as the sampler sees it: NaN is a ban (negative infinity), infinity is the largest number, and zero has no
/// sign.
#[inline(always)]
pub fn clean(logit: f32) -> f32 {
    let logit = if logit > f32::NEG_INFINITY { logit } else { f32::NEG_INFINITY };
    (if logit < f32::MAX { logit } else { f32::MAX }) + 0.0
}

/// A clean logit after its adjustment.
pub fn adjust(logit: f32, adjustment: &LogitAdjustment) -> f32 {
    clean((if logit > 0.0 { logit / adjustment.penalty } else { logit * adjustment.penalty }) + adjustment.add)
}

/// Orders tokens: a higher clean logit ranks higher, and then a lower id.
#[inline(always)]
pub fn rank(logit: f32, id: TokenId) -> u64 {
    let bits = logit.to_bits();
    let ordered = if logit < 0.0 { !bits } else { bits | 1 << 31 };
    u64::from(ordered) << 32 | u64::from(!id)
}

/// Turns a difference of logits into a power of two. It is finite and above zero for any temperature.
pub fn sharpness(temperature: f32) -> f32 {
    let sharpness = LOG2_E / temperature;
    if sharpness > f32::MIN_POSITIVE { sharpness.min(f32::MAX) } else { f32::MIN_POSITIVE }
}

/// A token's probability relative to the likeliest, whose logit is `max`, in units of 2^-40, rounded to nearest even.
#[inline(always)]
pub fn weight(logit: f32, max: f32, sharpness: f32) -> u64 {
    // The last place of a double of this size is 2^-40. Unlike a cast, this vectorizes everywhere.
    const ROUNDER: f64 = 4096.0;
    (f64::from(exp2((logit - max) * sharpness)) + ROUNDER).to_bits() - ROUNDER.to_bits()
}

/// The least weight that is `fraction` of `whole`, from 1 to `whole`, which is not 0.
pub fn share(whole: u64, fraction: f32) -> u64 {
    if fraction >= 1.0 { whole } else { ((whole as f64 * f64::from(fraction)).ceil() as u64).clamp(1, whole) }
}

/// A uniform number below `total`. The sampled token is the first kept token at which the running sum of weights
/// exceeds it.
pub fn threshold(params: &SamplingParams, position: u32, total: u64) -> u64 {
    ((u128::from(random(params.seed, params.sample, position)) * u128::from(total)) >> 64) as u64
}

/// 64 random bits: SplitMix64's output number `sample << 32 | position`, started from its first output for `seed`.
pub fn random(seed: u64, sample: u32, position: u32) -> u64 {
    let output = |state: u64, index: u64| {
        let x = state.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    };
    output(output(seed, 0), u64::from(sample) << 32 | u64::from(position))
}

/// The natural logarithm of a row's `total` weight at temperature 1, relative to its likeliest token.
pub fn log_total(total: u64) -> f32 {
    libm::log(total as f64 / FULL_WEIGHT as f64) as f32
}

/// Log-softmax. A banned token, and any token of a row that has no other kind, gets the lowest finite number.
pub fn logprob(logit: f32, max: f32, log_total: f32) -> f32 {
    (logit - max - log_total).max(f32::MIN)
}
