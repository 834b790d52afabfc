//! Where a tile is: `[page][layer][kv_head][K | V | trailer]`, the same in every tier and on the wire.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::PageId;

/// Tiles start on a cache line, which also suits every vector and GPU load.
const TILE_ALIGNMENT: usize = 64;
/// The least that a tile's [`trailer`](crate::trailer) takes.
pub(crate) const TRAILER_BYTES: usize = 28;
/// K and V are bf16.
const ELEMENT_BYTES: usize = 2;

/// The part of one cache group that one rank holds. Only kernels know the order of the values inside K and V.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// Tokens in a page.
    pub page_tokens: usize,
    /// Values in one head's key, and in its value, if they are bf16. In general a token takes four times as many bytes.
    pub head_dim: usize,
    /// The model's numbers for the layers held, ascending.
    pub layers: Vec<u32>,
    /// The model's numbers for the KV heads held.
    pub heads: Range<u32>,
}

/// Bytes of an arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The offset from the arena's start.
    pub offset: usize,
    /// The length in bytes.
    pub len: usize,
}

/// Whole tiles that are contiguous in a page on both sides of a copy. Offsets are from the page's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// Where they are in the source's page.
    pub src: usize,
    /// Where they go in the destination's page.
    pub dst: usize,
    /// Their length in bytes.
    pub len: usize,
}

impl Layout {
    /// Bytes of K and V in a tile.
    pub fn body_bytes(&self) -> usize {
        2 * self.page_tokens * self.head_dim * ELEMENT_BYTES
    }

    /// Bytes of a tile with its trailer.
    pub fn tile_bytes(&self) -> usize {
        (self.body_bytes() + TRAILER_BYTES).next_multiple_of(TILE_ALIGNMENT)
    }

    /// Bytes of one layer of a page.
    pub fn layer_bytes(&self) -> usize {
        self.heads.len() * self.tile_bytes()
    }

    /// Bytes of a page.
    pub fn page_bytes(&self) -> usize {
        self.layers.len() * self.layer_bytes()
    }

    /// Where a page keeps the first tile of the model's layer `layer`, if this rank holds that layer.
    pub fn layer_offset(&self, layer: u32) -> Option<usize> {
        self.layers.binary_search(&layer).ok().map(|index| index * self.layer_bytes())
    }

    /// Where the arena keeps `page`.
    pub fn page_offset(&self, page: PageId) -> usize {
        page.index() * self.page_bytes()
    }

    /// All of `page` in the arena.
    pub fn page_span(&self, page: PageId) -> Span {
        Span { offset: self.page_offset(page), len: self.page_bytes() }
    }

    /// Which of its page's tiles `span` is. It panics unless that is whole tiles of one of the first `pages` pages.
    pub fn tiles_of(&self, span: Span, pages: usize) -> Range<usize> {
        if span.len == 0 {
            return 0..0;
        }
        let (page_bytes, tile_bytes) = (self.page_bytes(), self.tile_bytes());
        let start = span.offset % page_bytes;
        let is_inside = span.offset / page_bytes < pages && span.len <= page_bytes - start;
        let is_whole = start.is_multiple_of(tile_bytes) && span.len.is_multiple_of(tile_bytes);
        assert!(is_inside && is_whole, "{span:?} is not whole tiles of one page of the arena");
        start / tile_bytes..(start + span.len) / tile_bytes
    }

    /// The model's layer and head for the tile at `offset` in a page.
    pub fn tile_at(&self, offset: usize) -> (u32, u32) {
        let tile = offset / self.tile_bytes();
        (self.layers[tile / self.heads.len()], self.heads.start + (tile % self.heads.len()) as u32)
    }

    /// How to copy, from a page laid out as `source` to one laid out as `self`, the tiles of `layers` that both hold.
    /// This is all that differing TP or PP sizes need. Both must have the same tile size.
    pub fn runs_from(&self, source: &Self, layers: Range<u32>) -> Vec<Run> {
        let heads = self.heads.start.max(source.heads.start)..self.heads.end.min(source.heads.end);
        let len = heads.len() * self.tile_bytes();
        let offset = |side: &Self, layer| {
            Some(side.layer_offset(layer)? + (heads.start - side.heads.start) as usize * side.tile_bytes())
        };
        let mut runs: Vec<Run> = Vec::new();
        for &layer in self.layers.iter().filter(|layer| len > 0 && layers.contains(layer)) {
            let (Some(src), Some(dst)) = (offset(source, layer), offset(self, layer)) else { continue };
            match runs.last_mut() {
                Some(last) if last.src + last.len == src && last.dst + last.len == dst => last.len += len,
                _ => runs.push(Run { src, dst, len }),
            }
        }
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(layers: Range<u32>, heads: Range<u32>) -> Layout {
        Layout { page_tokens: 3, head_dim: 8, layers: layers.collect(), heads }
    }

    #[test]
    fn equal_layouts_copy_a_layer_block_as_one_run() {
        let whole = layout(0..6, 0..3);
        let (start, len) = (2 * whole.layer_bytes(), 3 * whole.layer_bytes());
        assert_eq!(whole.runs_from(&whole, 2..5), [Run { src: start, dst: start, len }]);
    }

    #[test]
    fn runs_between_any_two_splits_move_each_shared_tile_once_to_its_own_place() {
        let ranges = |end| (0..end).flat_map(move |from| (from + 1..=end).map(move |to| from..to));
        let shards: Vec<_> =
            ranges(4).flat_map(|layers| ranges(3).map(move |heads| layout(layers.clone(), heads))).collect();
        for (source, target) in shards.iter().flat_map(|source| shards.iter().map(move |target| (source, target))) {
            let mut moved = Vec::new();
            for run in target.runs_from(source, 1..4) {
                for at in (0..run.len).step_by(target.tile_bytes()) {
                    assert_eq!(source.tile_at(run.src + at), target.tile_at(run.dst + at));
                    moved.push(source.tile_at(run.src + at));
                }
            }
            let holds = |side: &Layout, layer, head| side.layers.contains(&layer) && side.heads.contains(&head);
            let shared: Vec<_> = (1..4)
                .flat_map(|layer| (0..3).map(move |head| (layer, head)))
                .filter(|&(layer, head)| holds(source, layer, head) && holds(target, layer, head))
                .collect();
            assert_eq!(moved, shared);
        }
    }
}
