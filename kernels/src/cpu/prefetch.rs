//! Prefetches weights. A compute thread that waits at a barrier fetches the start of its share of the next matrix.
//!
//! Memory is the limit of a decode step, and would otherwise be idle at each barrier. All of this is only a hint.

use std::{hint, ptr};

use baton_program::{MatrixId, Op};

use super::read_order::ReadOrder;
use super::vector::{LINE, prefetch_far};

/// How far ahead a kernel prefetches weights that are one run.
pub const RUN_AHEAD_BYTES: usize = 128 * LINE;
/// The most that a thread prefetches. It fits in the L2 cache.
const MAX_PREFETCH_BYTES: usize = 256 << 10;

/// For each of `count` matrices, the one that `ops` multiply by after it. The last one's is the first of the next step.
pub fn successors(ops: &[Op], count: usize) -> Vec<MatrixId> {
    let mut successors: Vec<_> = (0..count).map(MatrixId).collect();
    let order = ops.iter().filter_map(Op::matrix);
    order.clone().zip(order.cycle().skip(1)).for_each(|(matrix, next)| successors[matrix.0] = next);
    successors
}

/// Weights that a later job will read: `items` items, each of which is `runs` runs. Strides are in bytes.
#[derive(Clone, Copy, Default)]
pub struct WeightStreams {
    pub start: usize,
    pub items: usize,
    pub item_stride: usize,
    pub runs: usize,
    pub run_stride: usize,
    pub run_bytes: usize,
    pub read_order: ReadOrder,
}

impl WeightStreams {
    /// The start of a run of an item.
    #[inline(always)]
    pub fn at(&self, item: usize, run: usize) -> *const u8 {
        ptr::without_provenance(self.start + item * self.item_stride + run * self.run_stride)
    }

    /// To read `runs` runs in rounds that take as many pieces of `piece_bytes`: the strides between the pieces of a round,
    /// and between rounds.
    #[inline(always)]
    pub fn strides(&self, runs: usize, piece_bytes: usize) -> (usize, usize) {
        match self.read_order {
            ReadOrder::Sequential => (piece_bytes, runs * piece_bytes),
            ReadOrder::Interleaved => (self.run_stride, piece_bytes),
        }
    }
}

/// One worker's progress through some [`WeightStreams`].
#[derive(Default)]
pub struct Prefetcher {
    streams: WeightStreams,
    item: usize,
    /// A round fetches as many lines of the item as it has runs.
    round: usize,
    fetched_bytes: usize,
}

impl Prefetcher {
    /// Starts on `streams` at `item`, unless it is already prefetching them.
    pub fn aim(&mut self, streams: WeightStreams, item: usize) {
        if streams.start != self.streams.start {
            *self = Self { streams, item, ..Self::default() };
        }
    }

    /// Prefetches one round, or spins once if nothing is left to prefetch.
    pub fn advance(&mut self) {
        if self.item >= self.streams.items || self.fetched_bytes >= MAX_PREFETCH_BYTES {
            return hint::spin_loop();
        }
        let (line_stride, round_stride) = self.streams.strides(self.streams.runs, LINE);
        let first = self.streams.at(self.item, 0).wrapping_add(self.round * round_stride);
        (0..self.streams.runs).for_each(|line| prefetch_far(first.wrapping_add(line * line_stride)));
        self.fetched_bytes += self.streams.runs * LINE;
        self.round += 1;
        if self.round * LINE >= self.streams.run_bytes {
            (self.item, self.round) = (self.item + 1, 0);
        }
    }
}
