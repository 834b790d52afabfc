//! What a waiting worker does in place of nothing: it prefetches the start of its share of the next matrix.
//!
//! Memory is the limit of a decode step, and would otherwise be idle at each barrier. All of this is only a hint.

use std::{hint, mem, ptr};

use super::matrix::Matrix;
use super::vector::{LINE, prefetch_far};

/// The most that a worker prefetches. It fits in the second cache.
const HEAD_START_BYTES: usize = 256 << 10;
/// Lines of each stream between two looks for work.
const LINES_AT_A_TIME: usize = 4;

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

/// Memory that a coming job will read: `count` streams one after another, each of `items` items.
#[derive(Clone, Copy, Default)]
pub struct Streams {
    pub start: usize,
    pub count: usize,
    pub items: usize,
    pub item_bytes: usize,
}

/// One worker's progress through some [`Streams`].
#[derive(Default)]
pub struct HeadStart {
    streams: Streams,
    first_item: usize,
    /// Of each stream.
    fetched_bytes: usize,
}

impl HeadStart {
    /// Turns to `streams`, from `first_item` of each, unless it is already on them.
    pub fn aim(&mut self, streams: Streams, first_item: usize) {
        if streams.start != self.streams.start {
            *self = Self { streams, first_item, fetched_bytes: 0 };
        }
    }

    /// Passes a moment.
    pub fn advance(&mut self) {
        let Streams { start, count, items, item_bytes } = self.streams;
        if count == 0 || self.fetched_bytes * count >= HEAD_START_BYTES {
            return hint::spin_loop();
        }
        for stream in 0..count {
            let next = start + (stream * items + self.first_item) * item_bytes + self.fetched_bytes;
            (0..LINES_AT_A_TIME).for_each(|line| prefetch_far(ptr::without_provenance::<u8>(next + line * LINE)));
        }
        self.fetched_bytes += LINES_AT_A_TIME * LINE;
    }
}
