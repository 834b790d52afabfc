//! Divides one chunk's attention into tiles.

use std::ops::Range;

use baton_batch::Chunk;

use crate::cuda::plan::NONE;

/// Keys are split at multiples of this position. It is part of the numerics.
pub(super) const SPLIT_KEYS: usize = 512;

/// `Tile` and `SplitToken` in softmax.cuh.
pub(super) type Tile = [u32; 8];
pub(super) type SplitToken = [u32; 4];

/// Works out the keys that one chunk's tokens attend to, and lists their tiles.
pub(super) struct ChunkTiler<'a> {
    pub chunk: &'a Chunk,
    pub window: usize,
    pub first_row: u32,
    pub group_size: usize,
    /// Set if the chunk's splits run in parallel. Each token in turn has a slot for every split of the chunk.
    pub first_slot: Option<usize>,
}

impl ChunkTiler<'_> {
    pub fn keys(&self, tokens: Range<usize>) -> Range<usize> {
        let start = self.chunk.start as usize;
        (start + tokens.start + 1).saturating_sub(self.window)..start + tokens.end
    }

    pub fn splits(&self, tokens: Range<usize>) -> Range<usize> {
        let keys = self.keys(tokens);
        keys.start / SPLIT_KEYS..keys.end.div_ceil(SPLIT_KEYS)
    }

    fn slot(&self, token: usize, split: usize) -> u32 {
        let all = self.splits(0..self.chunk.rows());
        self.first_slot.map_or(NONE, |first| (first + token * all.len() + split - all.start) as u32)
    }

    pub fn add_split_tokens(&self, records: &mut Vec<SplitToken>) {
        records.extend((0..self.chunk.rows()).map(|token| {
            let splits = self.splits(token..token + 1);
            [self.first_row + token as u32, self.slot(token, splits.start), splits.len() as u32, 0]
        }));
    }

    pub fn add_tiles(&self, records: &mut Vec<Tile>, tile_queries: usize, pages: u32) {
        let queries = self.chunk.rows() * self.group_size;
        for first in (0..queries).step_by(tile_queries) {
            let end = queries.min(first + tile_queries);
            let tokens = first / self.group_size..end.div_ceil(self.group_size);
            let tile = |keys: Range<usize>, slot| {
                let [first, end, first_key, end_key] = [first, end, keys.start, keys.end].map(|x| x as u32);
                [self.first_row, self.chunk.start, first, end, first_key, end_key, pages, slot]
            };
            let keys = self.keys(tokens.clone());
            if self.first_slot.is_none() {
                records.push(tile(keys, NONE));
                continue;
            }
            records.extend(self.splits(tokens).map(|split| {
                tile(keys.start.max(split * SPLIT_KEYS)..keys.end.min((split + 1) * SPLIT_KEYS), self.slot(0, split))
            }));
        }
    }
}
