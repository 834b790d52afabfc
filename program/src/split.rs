//! How a model is divided among ranks. Every rank works out every other's part from these functions alone.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Shards of a matrix start at multiples of this many outputs, which suits the widest tile of every back end.
pub const SHARD_MULTIPLE: usize = 32;

/// One rank's place among `pp` pipeline stages of `tp` ranks each.
///
/// Parts are contiguous, ascend with the stage or the position, and may differ in size. Once
/// [`check_stages`](Self::check_stages) and [`check_shards`](Self::check_shards) have passed, none is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Split {
    /// Ranks in a stage, which share out each matrix.
    pub tp: usize,
    /// Stages, which share out the layers.
    pub pp: usize,
    /// `stage * tp + position`.
    pub rank: usize,
}

/// How the ranks of a stage divide their work. Every rank must be given the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parallelism {
    /// The least expert-parallel size.
    pub ep: usize,
    /// Whether they share out the inputs of the matrix that ends attention or an MLP, and all-reduce its partial sums.
    /// That takes one collective where gathers take two, but the bits then depend on the split.
    pub all_reduces: bool,
}

impl Default for Parallelism {
    fn default() -> Self {
        Self { ep: 1, all_reduces: false }
    }
}

/// Why a model cannot be divided as asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SplitError {
    #[error("there is no rank {} with a TP size of {} and a PP size of {}", .0.rank, .0.tp, .0.pp)]
    NoSuchRank(Split),
    #[error("a PP size of {pp} is more than this model's {layers} layers")]
    TooManyStages { pp: usize, layers: usize },
    #[error(
        "a PP size of {pp} is too large for this model, which allows at most {most}: later layers read the K and V of \
         layer {layer}, so all layers from that one on must be in the last stage. TP has no such limit"
    )]
    SharedKv { pp: usize, layer: u32, most: usize },
    #[error("a TP size of {tp} is too large for this model: its {what} ({size}) allows at most {most}")]
    TooManyShards { tp: usize, what: &'static str, size: usize, most: usize },
}

impl Split {
    /// A lone rank, which has the whole model.
    pub const WHOLE: Self = Self { tp: 1, pp: 1, rank: 0 };

    /// Ranks in all stages.
    pub fn ranks(self) -> usize {
        self.tp * self.pp
    }

    /// Its stage, from 0.
    pub fn stage(self) -> usize {
        self.rank / self.tp
    }

    /// Its place in its stage, from 0.
    pub fn position(self) -> usize {
        self.rank % self.tp
    }

    /// The ranks of its stage by position, itself included.
    pub fn peers(self) -> impl Iterator<Item = Self> {
        (0..self.tp).map(move |position| Self { rank: self.stage() * self.tp + position, ..self })
    }

    /// The rank that hands it the residual: the one at its position in the stage before, unless it is in the first.
    pub fn previous(self) -> Option<usize> {
        self.rank.checked_sub(self.tp)
    }

    /// The rank that it hands the residual to, unless it is in the last stage.
    pub fn next(self) -> Option<usize> {
        Some(self.rank + self.tp).filter(|&rank| rank < self.ranks())
    }

    /// Its stage's part of a model's `layers`. Earlier stages get the spare ones, because the last has the head.
    pub fn layers(self, layers: usize) -> Range<u32> {
        let Range { start, end } = part(layers, self.pp, self.stage());
        start as u32..end as u32
    }

    /// The same, if the last stage must start no later than layer `latest`, which is at least `pp - 1`.
    pub fn layers_with_last_stage_by(self, layers: usize, latest: usize) -> Range<u32> {
        if part(layers, self.pp, self.pp - 1).start <= latest {
            self.layers(layers)
        } else if self.next().is_none() {
            latest as u32..layers as u32
        } else {
            Self { pp: self.pp - 1, ..self }.layers(latest)
        }
    }

    /// Its part of a model's `kv_heads`. If there are fewer than ranks, it is one head, which neighbours hold too.
    pub fn kv_heads(self, kv_heads: usize) -> Range<usize> {
        if kv_heads >= self.tp {
            return part(kv_heads, self.tp, self.position());
        }
        let head = (0..kv_heads).take_while(|&head| part(self.tp, kv_heads, head).end <= self.position()).count();
        head..head + 1
    }

    /// Its part of a model's query `heads`: those of its KV heads, shared out among the ranks that hold the same one.
    /// So a rank's KV heads divide its query heads, though the quotient may differ from rank to rank.
    pub fn heads(self, heads: usize, kv_heads: usize) -> Range<usize> {
        let (own, group) = (self.kv_heads(kv_heads), heads / kv_heads);
        if kv_heads >= self.tp {
            return own.start * group..own.end * group;
        }
        let holders = part(self.tp, kv_heads, own.start);
        let share = part(group, holders.len(), self.position() - holders.start);
        own.start * group + share.start..own.start * group + share.end
    }

    /// Its part of a matrix's `outputs`. It starts at a multiple of [`SHARD_MULTIPLE`], and so does the next.
    pub fn outputs(self, outputs: usize) -> Range<usize> {
        let units = part(outputs.div_ceil(SHARD_MULTIPLE), self.tp, self.position());
        outputs.min(units.start * SHARD_MULTIPLE)..outputs.min(units.end * SHARD_MULTIPLE)
    }

    /// Checks that the rank exists, and that every stage gets some of `layers`.
    pub fn check_stages(self, layers: usize) -> Result<(), SplitError> {
        self.check_rank()?;
        if self.pp > layers { Err(SplitError::TooManyStages { pp: self.pp, layers }) } else { Ok(()) }
    }

    /// Checks that the rank exists, and that every rank gets some of the query `heads`, the hidden size and the vocabulary.
    pub fn check_shards(self, heads: usize, hidden: usize, vocab: usize) -> Result<(), SplitError> {
        self.check_rank()?;
        let widths = [("hidden size", hidden), ("vocabulary", vocab)];
        let limits = widths.map(|(what, size)| (what, size, size.div_ceil(SHARD_MULTIPLE)));
        match limits.into_iter().chain([("number of attention heads", heads, heads)]).min_by_key(|limit| limit.2) {
            Some((what, size, most)) if self.tp > most => {
                Err(SplitError::TooManyShards { tp: self.tp, what, size, most })
            }
            _ => Ok(()),
        }
    }

    fn check_rank(self) -> Result<(), SplitError> {
        if self.rank < self.tp.saturating_mul(self.pp) { Ok(()) } else { Err(SplitError::NoSuchRank(self)) }
    }
}

/// How the ranks of a stage share out a layer's experts: each of `ep` teams of neighbouring ranks has a run of the experts,
/// and the ranks of a team share out the outputs of their matrices. With more teams than experts, the last have none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertSplit {
    ep: usize,
    ranks_per_expert: usize,
    experts: usize,
}

impl ExpertSplit {
    /// Makes at least `ep` teams of `tp` ranks. It makes more if `intermediate` is too narrow to share out in so large a team.
    pub fn new(tp: usize, ep: usize, experts: usize, intermediate: usize) -> Self {
        let fits = |teams: &usize| tp.is_multiple_of(*teams) && tp / teams <= intermediate.div_ceil(SHARD_MULTIPLE);
        let ep = (ep..tp).find(fits).unwrap_or(tp);
        Self { ep, ranks_per_expert: tp / ep, experts }
    }

    /// The number of teams.
    pub fn ep(self) -> usize {
        self.ep
    }

    /// Whether some rank lacks some expert.
    pub fn is_expert_parallel(self) -> bool {
        self.ep > 1
    }

    /// Ranks in a team.
    pub fn ranks_per_expert(self) -> usize {
        self.ranks_per_expert
    }

    /// Experts in the layer.
    pub fn all_experts(self) -> usize {
        self.experts
    }

    /// The experts of the rank at `position` in its stage.
    pub fn experts(self, position: usize) -> Range<usize> {
        part(self.experts, self.ep, position / self.ranks_per_expert)
    }

    /// That rank's part of the `outputs` of a matrix of its experts.
    pub fn outputs(self, position: usize, outputs: usize) -> Range<usize> {
        Split { tp: self.ranks_per_expert, pp: 1, rank: position % self.ranks_per_expert }.outputs(outputs)
    }
}

/// Part `index` of `total` things in `parts` parts, of which the first are larger by one.
fn part(total: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (total / parts) + index.min(total % parts);
    start(index)..start(index + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_tiles(parts: impl Iterator<Item = Range<usize>>, total: usize) {
        let end = parts.fold(0, |end, part| {
            assert!(part.start == end && !part.is_empty(), "{part:?} after {end} of {total}");
            part.end
        });
        assert_eq!(end, total);
    }

    #[test]
    fn every_query_head_has_one_rank_which_holds_its_kv_head() {
        for (kv_heads, group) in (1..=8).flat_map(|kv_heads| (1..=7).map(move |group| (kv_heads, group))) {
            let heads = kv_heads * group;
            for split in (1..=heads).map(|tp| Split { tp, pp: 2, rank: tp }) {
                assert_tiles(split.peers().map(|peer| peer.heads(heads, kv_heads)), heads);
                for peer in split.peers() {
                    let (own, own_kv) = (peer.heads(heads, kv_heads), peer.kv_heads(kv_heads));
                    for (index, head) in own.clone().enumerate() {
                        assert_eq!(own_kv.start + index / (own.len() / own_kv.len()), head / group);
                    }
                }
            }
        }
    }

    #[test]
    fn outputs_and_layers_are_covered_once() {
        for (total, parts) in [(97, 4), (128, 4), (576, 5), (49152, 7)] {
            let split = Split { tp: parts, pp: 1, rank: 0 };
            assert_tiles(split.peers().map(|peer| peer.outputs(total)), total);
            assert!(split.peers().all(|peer| peer.outputs(total).start % SHARD_MULTIPLE == 0));
            let stages = (0..parts).map(|rank| Split { tp: 1, pp: parts, rank }.layers(total));
            assert_tiles(stages.map(|layers| layers.start as usize..layers.end as usize), total);
        }
    }

    #[test]
    fn every_output_of_every_expert_has_one_rank() {
        for (tp, ep, experts, intermediate) in
            [(4, 1, 8, 128), (4, 2, 7, 97), (6, 1, 4, 64), (6, 6, 4, 512), (3, 1, 5, 32)]
        {
            let split = ExpertSplit::new(tp, ep, experts, intermediate);
            assert!(split.ep() >= ep);
            for expert in 0..experts {
                let owners = (0..tp).filter(|&position| split.experts(position).contains(&expert));
                assert_tiles(owners.map(|position| split.outputs(position, intermediate)), intermediate);
            }
        }
    }

    #[test]
    fn an_impossible_split_says_what_limits_it() {
        let message = |result: Result<(), SplitError>| result.unwrap_err().to_string();
        let split = Split { tp: 5, pp: 3, rank: 14 };
        assert_eq!((split.check_stages(3), split.check_shards(5, 129, 129)), (Ok(()), Ok(())));
        assert!(message(split.check_stages(2)).contains("2 layers"));
        assert!(message(split.check_shards(4, 256, 256)).contains("attention heads (4) allows at most 4"));
        assert!(message(split.check_shards(8, 96, 256)).contains("hidden size (96) allows at most 3"));
        assert!(message(Split { rank: 15, ..split }.check_stages(3)).contains("no rank 15"));
        assert!(message(Split { tp: 0, ..split }.check_shards(8, 256, 256)).contains("TP size of 0"));
    }
}
