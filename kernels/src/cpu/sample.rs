//! Picks, as [`crate::reference::sample`] defines them, without sorting the vocabulary.
//!
//! The loops over a whole row are plain, with integer reductions, so that the compiler vectorizes them.

use std::cmp::Reverse;
use std::f32::consts::LOG2_E;

use baton_batch::{Choice, Draw, Pick};
use baton_request::{Logprob, Scored, TokenId};

use super::vector::Vector;
use crate::reference::sample::{
    FULL_WEIGHT, clean, log_total, logprob, nudged, rank, share, sharpness, ticket, weight,
};

/// A row is summarised in stretches of this many tokens, and only stretches that matter are looked into.
const STRETCH: usize = 128;

/// Makes `pick` from the logits of the row at `position`, which it spoils.
pub fn pick<V: Vector>(logits: &mut [f32], pick: &Pick, position: u32) -> Scored {
    let mut row = Logits::new::<V>(logits);
    let (max, mut top) = (row.logits[row.best()], Vec::new());
    let log_total = pick.logprobs.map(|alternatives| {
        let log_total = log_total(row.masses::<V>(max, LOG2_E, 0).iter().sum());
        let mut ranks = row.highest(alternatives as usize);
        ranks.sort_unstable_by_key(|&rank| Reverse(rank));
        let score = |id| Logprob { id: id as TokenId, logprob: logprob(row.logits[id], max, log_total) };
        top.extend(ranks.into_iter().map(id_of).map(score));
        log_total
    });
    let (id, logit) = match &pick.choice {
        Choice::Given(id) => (*id as usize, row.logits[*id as usize]),
        Choice::Draw(draw) => {
            let before: Vec<f32> = draw.nudges.iter().map(|nudge| row.logits[nudge.token as usize]).collect();
            for nudge in &draw.nudges {
                row.logits[nudge.token as usize] = nudged(row.logits[nudge.token as usize], nudge);
            }
            if !draw.nudges.is_empty() {
                row = Logits::new::<V>(row.logits);
            }
            let id = row.draw::<V>(draw, position);
            (
                id,
                draw.nudges.iter().position(|nudge| nudge.token as usize == id).map_or(row.logits[id], |at| before[at]),
            )
        }
    };
    Scored { id: id as TokenId, logprob: log_total.map(|log_total| logprob(logit, max, log_total)), top }
}

fn id_of(rank: u64) -> usize {
    !(rank as u32) as usize
}

/// The part of a rank that comes from the logit.
#[inline(always)]
fn level(logit: f32) -> u32 {
    (rank(logit, 0) >> 32) as u32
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

    /// For each stretch, the sum of its weights that are at least `least`.
    fn masses<V: Vector>(&self, max: f32, sharpness: f32, least: u64) -> Vec<u64> {
        let mut masses = vec![0; self.peaks.len()];
        V::compiled(
            #[inline(always)]
            || {
                for (stretch, mass) in self.logits.chunks(STRETCH).zip(&mut masses) {
                    let mut sum = 0;
                    for &logit in stretch {
                        let weight = weight(logit, max, sharpness);
                        sum += if weight as i64 >= least as i64 { weight } else { 0 };
                    }
                    *mass = sum;
                }
            },
        );
        masses
    }

    /// The id and the weight of each of `ranks`, in the same order.
    fn weighed<V: Vector>(&self, ranks: Vec<u64>, max: f32, sharpness: f32) -> Vec<Candidate> {
        let mut candidates: Vec<_> = ranks.into_iter().map(|rank| Candidate { rank, weight: 0 }).collect();
        V::compiled(
            #[inline(always)]
            || {
                for candidate in &mut candidates {
                    candidate.weight = weight(self.logits[id_of(candidate.rank)], max, sharpness);
                }
            },
        );
        candidates
    }

    fn draw<V: Vector>(&self, draw: &Draw, position: u32) -> usize {
        let best = self.best();
        let (max, sharpness, least) = (self.logits[best], sharpness(draw.temperature), share(FULL_WEIGHT, draw.min_p));
        if draw.temperature == 0.0 || max == f32::NEG_INFINITY {
            return best;
        }
        let (mut kept, ticket) = if draw.top_k == 0 && draw.top_p >= 1.0 {
            let masses = self.masses::<V>(max, sharpness, least);
            let (stretch, ticket) = holder(masses.iter().copied(), ticket(draw, position, masses.iter().sum()));
            let ids = stretch * STRETCH..self.logits.len().min((stretch + 1) * STRETCH);
            let ranks = ids.map(|id| rank(self.logits[id], id as TokenId)).collect();
            (self.weighed::<V>(ranks, max, sharpness), Some(ticket))
        } else {
            (self.nucleus::<V>(draw, max, sharpness), None)
        };
        kept.retain(|candidate| candidate.weight >= least);
        kept.sort_unstable_by_key(|candidate| id_of(candidate.rank));
        let ticket = ticket.unwrap_or_else(|| crate::reference::sample::ticket(draw, position, mass(&kept)));
        id_of(kept[holder(kept.iter().map(|candidate| candidate.weight), ticket).0].rank)
    }

    /// The tokens that top-k and top-p keep.
    fn nucleus<V: Vector>(&self, draw: &Draw, max: f32, sharpness: f32) -> Vec<Candidate> {
        if draw.top_k > 0 {
            let kept = self.weighed::<V>(self.highest(draw.top_k as usize), max, sharpness);
            let needed = share(mass(&kept), draw.top_p);
            return likeliest_holding(kept, needed);
        }
        let needed = share(self.masses::<V>(max, sharpness, 0).iter().sum(), draw.top_p);
        // Most of the weight is usually within a few halvings of the likeliest token.
        let floors = [6.0, 12.0, 18.0].map(|halvings| level(clean(max - halvings / sharpness)));
        let mut tries = floors.into_iter().map(|floor| self.weighed::<V>(self.at_least(floor), max, sharpness));
        let enough = tries.find(|candidates| mass(candidates) >= needed);
        likeliest_holding(enough.unwrap_or_else(|| self.weighed::<V>(self.at_least(0), max, sharpness)), needed)
    }
}

struct Candidate {
    rank: u64,
    weight: u64,
}

fn mass(candidates: &[Candidate]) -> u64 {
    candidates.iter().map(|candidate| candidate.weight).sum()
}

/// The fewest of the likeliest `candidates` that weigh `needed`, which is from 1 to their whole mass.
fn likeliest_holding(mut candidates: Vec<Candidate>, mut needed: u64) -> Vec<Candidate> {
    // Those before `open` are kept, and the last one to keep is in it.
    let mut open = 0..candidates.len();
    while open.len() > 1 {
        let middle = open.len() / 2;
        let (upper, ..) =
            candidates[open.clone()].select_nth_unstable_by_key(middle, |candidate| Reverse(candidate.rank));
        match mass(upper) {
            mass if mass >= needed => open.end = open.start + middle,
            mass => (open.start, needed) = (open.start + middle, needed - mass),
        }
    }
    candidates.truncate(open.end);
    candidates
}

/// Which of `weights`, laid end to end, holds `ticket`, and how far into it that is.
fn holder(weights: impl Iterator<Item = u64>, mut ticket: u64) -> (usize, u64) {
    for (index, weight) in weights.enumerate() {
        if ticket < weight {
            return (index, ticket);
        }
        ticket -= weight;
    }
    unreachable!("a ticket is below the sum of the weights")
}
