//! What a waiting worker does in place of nothing: it prefetches the start of its share of the next matrix.
//!
//! Memory is the limit of a decode step, and would otherwise be idle at each barrier. All of this is only a hint.

use std::{hint, mem, ptr};

use super::matrix::Matrix;
use super::reading::Reading;
use super::vector::{LINE, prefetch_far};

/// The most that a worker prefetches. It fits in the second cache.
const HEAD_START_BYTES: usize = 256 << 10;

/// The matrices of the last pass, in order. The next pass will want the same.
#[derive(Default)]
pub struct Itinerary {
    last: Vec<Matrix>,
    current: Vec<Matrix>,
}

impl Itinerary {
    /// Notes that the pass has reached `matrix`, and guesses the one after it.
    pub fn visit(&mut self, matrix: Matrix) -> Matrix {
        self.current.push(matrix);
        self.last.get(self.current.len()).copied().unwrap_or(self.current[0])
    }

    pub fn end_pass(&mut self) {
        mem::swap(&mut self.last, &mut self.current);
        self.current.clear();
    }
}

/// Memory that a coming job will read: `items` items, each of which is `runs` runs. Strides are in bytes.
#[derive(Clone, Copy, Default)]
pub struct Streams {
    pub start: usize,
    pub items: usize,
    pub item_stride: usize,
    pub runs: usize,
    pub run_stride: usize,
    pub run_bytes: usize,
    pub reading: Reading,
}

impl Streams {
    /// The start of a run of an item.
    #[inline(always)]
    pub fn at(&self, item: usize, run: usize) -> *const u8 {
        ptr::without_provenance(self.start + item * self.item_stride + run * self.run_stride)
    }

    /// To read `runs` runs in rounds that take as many pieces of `piece_bytes`: the strides between the pieces of a round,
    /// and between rounds.
    #[inline(always)]
    pub fn strides(&self, runs: usize, piece_bytes: usize) -> (usize, usize) {
        match self.reading {
            Reading::InOrder => (piece_bytes, runs * piece_bytes),
            Reading::SideBySide => (self.run_stride, piece_bytes),
        }
    }
}

/// One worker's progress through some [`Streams`].
#[derive(Default)]
pub struct HeadStart {
    streams: Streams,
    item: usize,
    /// A round fetches as many lines of the item as it has runs.
    round: usize,
    fetched_bytes: usize,
}

impl HeadStart {
    /// Turns to `streams`, from `item` on, unless it is already on them.
    pub fn aim(&mut self, streams: Streams, item: usize) {
        if streams.start != self.streams.start {
            *self = Self { streams, item, ..Self::default() };
        }
    }

    /// Passes a moment.
    pub fn advance(&mut self) {
        if self.item >= self.streams.items || self.fetched_bytes >= HEAD_START_BYTES {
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
