//! The CPU's sampler. It gives the tokens and logprobs that [`crate::reference::sample`] defines, without sorting the
//! vocabulary.
//!
//! The loops over a whole row are plain, with integer reductions, so that the compiler vectorizes them.

use std::cmp::Reverse;
use std::f32::consts::LOG2_E;

use baton_batch::{LogitAdjustment, LogitsRequest, NextToken, SamplingParams};
use baton_request::{Logprob, Scored, TokenId};

use super::vector::Vector;
use crate::reference::sample::{
    FULL_WEIGHT, adjust, clean, log_total, logprob, rank, share, sharpness, threshold, weight,
};

/// A row is summarised in stretches of this many tokens, and only stretches that matter are looked into.
const STRETCH: usize = 128;
/// Top-p usually keeps no more tokens than this. If it keeps more, a histogram finds where it stops.
const USUAL_NUCLEUS: usize = 64;
/// The histogram reaches past the last weight that is not zero.
const BANDS: usize = 2048;
const BANDS_PER_HALVING: f32 = 48.0;

/// Serves `request` from the logits of the row at `position`. It overwrites the logits.
pub fn sample_and_score<V: Vector>(logits: &mut [f32], request: &LogitsRequest, position: u32) -> Scored {
    let row = Logits::new::<V>(logits);
    let (max, mut top, mut asked) = (row.logits[row.best()], Vec::new(), Vec::new());
    let log_total = request.logprobs.map(|alternatives| {
        let log_total = log_total(row.masses::<V>(TokenFilter::all(max, LOG2_E)).iter().sum());
        let mut ranks = row.highest(alternatives as usize);
        ranks.sort_unstable_by_key(|&rank| Reverse(rank));
        let score = |id| Logprob { id: id as TokenId, logprob: logprob(row.logits[id], max, log_total) };
        top.extend(ranks.into_iter().map(id_of).map(score));
        asked.extend(request.token_ids.iter().flat_map(|ids| &**ids).map(|&id| score(id as usize).logprob));
        log_total
    });
    let (id, logit) = match &request.next_token {
        NextToken::Given(id) => (*id as usize, row.logits[*id as usize]),
        NextToken::Sampled(params) => row.adjust_and_sample::<V>(params, position),
        NextToken::Deferred(deferred) => row.adjust_and_sample::<V>(deferred.wait(), position),
    };
    Scored { id: id as TokenId, logprob: log_total.map(|log_total| logprob(logit, max, log_total)), top, asked }
}

fn id_of(rank: u64) -> usize {
    !(rank as u32) as usize
}

/// The part of a rank that comes from the logit.
#[inline(always)]
fn level_of(rank: u64) -> u32 {
    (rank >> 32) as u32
}

#[inline(always)]
fn level(logit: f32) -> u32 {
    level_of(rank(logit, 0))
}

/// The highest [`level`] among clean `logits`.
#[inline(always)]
fn peak_of(logits: &[f32]) -> u32 {
    let mut highest = 0;
    for &logit in logits {
        highest = highest.max(level(logit));
    }
    highest
}

/// A row of clean logits.
struct Logits<'a> {
    logits: &'a mut [f32],
    /// The highest [`level`] of each stretch.
    peaks: Vec<u32>,
}

impl<'a> Logits<'a> {
    fn new<V: Vector>(logits: &'a mut [f32]) -> Self {
        let mut peaks = vec![0; logits.len().div_ceil(STRETCH)];
        V::compiled(
            #[inline(always)]
            || {
                for (stretch, peak) in logits.chunks_mut(STRETCH).zip(&mut peaks) {
                    let mut highest = 0;
                    for logit in stretch {
                        *logit = clean(*logit);
                        highest = highest.max(level(*logit));
                    }
                    *peak = highest;
                }
            },
        );
        Self { logits, peaks }
    }

    /// The sampled token, and the logit that it had before the adjustments and the mask of `params`.
    fn adjust_and_sample<V: Vector>(mut self, params: &SamplingParams, position: u32) -> (usize, f32) {
        // The mask changes only tokens that cannot be sampled, but a row with every token banned gives the first.
        let changed = [0].into_iter().chain(params.adjustments.iter().map(|adjustment| adjustment.token as usize));
        let originals: Vec<(usize, f32)> = changed.map(|id| (id, self.logits[id])).collect();
        self.adjust::<V>(&params.adjustments);
        if let Some(allowed) = &params.allowed {
            self.mask::<V>(allowed);
        }
        let id = self.sample_token::<V>(params, position);
        originals.into_iter().find(|&(other, _)| other == id).unwrap_or((id, self.logits[id]))
    }

    fn adjust<V: Vector>(&mut self, adjustments: &[LogitAdjustment]) {
        let stretch_of = |adjustment: &LogitAdjustment| adjustment.token as usize / STRETCH;
        V::compiled(
            #[inline(always)]
            || {
                for group in adjustments.chunk_by(|a, b| stretch_of(a) == stretch_of(b)) {
                    for adjustment in group {
                        let logit = &mut self.logits[adjustment.token as usize];
                        *logit = adjust(*logit, adjustment);
                    }
                    let index = stretch_of(&group[0]);
                    let end = self.logits.len().min((index + 1) * STRETCH);
                    self.peaks[index] = peak_of(&self.logits[index * STRETCH..end]);
                }
            },
        );
    }

    fn mask<V: Vector>(&mut self, allowed: &[u32]) {
        V::compiled(
            #[inline(always)]
            || {
                let stretches = self.logits.chunks_mut(STRETCH).zip(allowed.chunks(STRETCH / 32));
                for ((stretch, words), peak) in stretches.zip(&mut self.peaks) {
                    for (logits, &word) in stretch.chunks_mut(32).zip(words) {
                        match word {
                            u32::MAX => {}
                            0 => logits.fill(f32::NEG_INFINITY),
                            _ => {
                                for (bit, logit) in logits.iter_mut().enumerate() {
                                    *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
                                }
                            }
                        }
                    }
                    *peak = peak_of(stretch);
                }
            },
        );
    }

    fn best(&self) -> usize {
        let peak = self.peaks.iter().copied().max().unwrap_or(0);
        let start = self.peaks.iter().position(|&other| other == peak).unwrap_or(0) * STRETCH;
        start + self.logits[start..].iter().position(|&logit| level(logit) == peak).unwrap_or(0)
    }

    /// The ranks of the tokens whose level is at least `floor`.
    fn at_least(&self, floor: u32) -> Vec<u64> {
        let mut ranks = Vec::new();
        for (index, stretch) in self.logits.chunks(STRETCH).enumerate().filter(|(index, _)| self.peaks[*index] >= floor)
        {
            let tokens = stretch.iter().zip((index * STRETCH) as TokenId..);
            ranks.extend(tokens.filter(|&(&logit, _)| level(logit) >= floor).map(|(&logit, id)| rank(logit, id)));
        }
        ranks
    }

    /// The `count` highest ranks, in no order.
    fn highest(&self, count: usize) -> Vec<u64> {
        let Some(last) = count.min(self.logits.len()).checked_sub(1) else { return Vec::new() };
        // At least `count` tokens reach the lowest of the `count` highest peaks.
        let mut peaks = self.peaks.clone();
        let floor =
            if last < peaks.len() { *peaks.select_nth_unstable_by_key(last, |&peak| Reverse(peak)).1 } else { 0 };
        let mut ranks = self.at_least(floor);
        ranks.select_nth_unstable_by_key(last, |&rank| Reverse(rank));
        ranks.truncate(last + 1);
        ranks
    }

    /// For each stretch, the sum of the weights that `kept` has.
    fn masses<V: Vector>(&self, kept: TokenFilter) -> Vec<u64> {
        let mut masses = vec![0; self.peaks.len()];
        V::compiled(
            #[inline(always)]
            || {
                for (index, stretch) in self.logits.chunks(STRETCH).enumerate() {
                    let mut sum = 0;
                    if kept.lowest_rank == 0 && kept.least_weight <= 1 {
                        // Every token that has a weight is kept, and the loop is much shorter without ranks.
                        for &logit in stretch {
                            sum += weight(logit, kept.max, kept.sharpness);
                        }
                    } else if self.peaks[index] >= level_of(kept.lowest_rank) {
                        for (offset, &logit) in stretch.iter().enumerate() {
                            sum += kept.weight(logit, index * STRETCH + offset);
                        }
                    }
                    masses[index] = sum;
                }
            },
        );
        masses
    }

    fn sample_token<V: Vector>(&self, params: &SamplingParams, position: u32) -> usize {
        let best = self.best();
        if params.temperature == 0.0 || self.logits[best] == f32::NEG_INFINITY {
            return best;
        }
        let all = TokenFilter::all(self.logits[best], sharpness(params.temperature));
        let lowest_rank = self.lowest_rank::<V>(params, all);
        let kept = TokenFilter { lowest_rank, least_weight: share(FULL_WEIGHT, params.min_p), ..all };
        let masses = self.masses::<V>(kept);
        let (stretch, threshold) =
            find_threshold(masses.iter().copied(), threshold(params, position, masses.iter().sum()));
        let first = stretch * STRETCH;
        first
            + find_threshold(
                self.logits[first..].iter().zip(first..).map(|(&logit, id)| kept.weight(logit, id)),
                threshold,
            )
            .0
    }

    /// The rank of the last token that top-k and top-p keep.
    fn lowest_rank<V: Vector>(&self, params: &SamplingParams, all: TokenFilter) -> u64 {
        if params.top_k > 0 {
            let mut candidates = self.weighed::<V>(self.highest(params.top_k as usize), all);
            let needed = share(mass(&candidates), params.top_p);
            return last_needed(&mut candidates, needed);
        }
        if params.top_p >= 1.0 {
            return 0;
        }
        let needed = share(self.masses::<V>(all).iter().sum(), params.top_p);
        let mut likeliest = self.weighed::<V>(self.highest(USUAL_NUCLEUS), all);
        if mass(&likeliest) >= needed {
            return last_needed(&mut likeliest, needed);
        }
        let (band, before) = find_threshold(self.band_masses::<V>(all).into_iter(), needed - 1);
        let tokens = self.logits.iter().zip(0..).filter(|&(&logit, _)| all.band(logit) == band);
        last_needed(&mut self.weighed::<V>(tokens.map(|(&logit, id)| rank(logit, id)).collect(), all), before + 1)
    }

    /// The sum of the weights in each [`TokenFilter::band`].
    fn band_masses<V: Vector>(&self, all: TokenFilter) -> Vec<u64> {
        let (mut masses, mut weights) = (vec![0; BANDS], [0; STRETCH]);
        V::compiled(
            #[inline(always)]
            || {
                for stretch in self.logits.chunks(STRETCH) {
                    for (slot, &logit) in weights.iter_mut().zip(stretch) {
                        *slot = weight(logit, all.max, all.sharpness);
                    }
                    for (weight, &logit) in weights.iter().zip(stretch) {
                        masses[all.band(logit)] += weight;
                    }
                }
            },
        );
        masses
    }

    fn weighed<V: Vector>(&self, ranks: Vec<u64>, all: TokenFilter) -> Vec<Candidate> {
        let mut candidates: Vec<_> = ranks.into_iter().map(|rank| Candidate { rank, weight: 0 }).collect();
        V::compiled(
            #[inline(always)]
            || {
                for candidate in &mut candidates {
                    candidate.weight = weight(self.logits[id_of(candidate.rank)], all.max, all.sharpness);
                }
            },
        );
        candidates
    }
}

/// How tokens are weighed, and which of them count.
#[derive(Clone, Copy)]
struct TokenFilter {
    max: f32,
    sharpness: f32,
    lowest_rank: u64,
    least_weight: u64,
}

impl TokenFilter {
    fn all(max: f32, sharpness: f32) -> Self {
        Self { max, sharpness, lowest_rank: 0, least_weight: 0 }
    }

    /// Zero if the token is not kept.
    #[inline(always)]
    fn weight(&self, logit: f32, id: usize) -> u64 {
        let weight = weight(logit, self.max, self.sharpness);
        if (rank(logit, id as TokenId) >= self.lowest_rank) & (weight >= self.least_weight) { weight } else { 0 }
    }

    /// A coarse order: every token of a band ranks above those of the next.
    #[inline(always)]
    fn band(&self, logit: f32) -> usize {
        let band = ((self.max - logit) * self.sharpness * BANDS_PER_HALVING).min((BANDS - 1) as f32);
        // Adding 2^23 rounds it into the low bits, which is quicker than a cast.
        (band + 8_388_608.0).to_bits() as usize % BANDS
    }
}

struct Candidate {
    rank: u64,
    weight: u64,
}

fn mass(candidates: &[Candidate]) -> u64 {
    candidates.iter().map(|candidate| candidate.weight).sum()
}

/// The lowest rank among the fewest likeliest `candidates` that weigh `needed`, which is from 1 to their whole mass.
fn last_needed(mut candidates: &mut [Candidate], mut needed: u64) -> u64 {
    while candidates.len() > 1 {
        let middle = candidates.len() / 2;
        candidates.select_nth_unstable_by_key(middle, |candidate| Reverse(candidate.rank));
        let (upper, lower) = candidates.split_at_mut(middle);
        (candidates, needed) = match mass(upper) {
            mass if mass >= needed => (upper, needed),
            mass => (lower, needed - mass),
        };
    }
    candidates[0].rank
}

/// Which of `weights`, laid end to end, holds `threshold`, and how far into it that is.
fn find_threshold(weights: impl Iterator<Item = u64>, mut threshold: u64) -> (usize, u64) {
    for (index, weight) in weights.enumerate() {
        if threshold < weight {
            return (index, threshold);
        }
        threshold -= weight;
    }
    unreachable!("a threshold is below the sum of the weights")
}
