//! The inside of a KV tile on the CPU, one value at a time.
//!
//! A tile is K and then V, as bf16. In K, values `2i + 1` and `2i` of a key are neighbours, and such pairs go token by
//! token. In V, values `i` and `i + head_dim / 2` are neighbours, and a token's pairs are together.

use baton_batch::TrailerWrite;
use baton_hicache::trailer::{self, Label};
use baton_hicache::{HostArena, KvMemory, PageId};
use half::bf16;

use super::arithmetic::cached;

/// A key or a value.
#[derive(Clone, Copy)]
pub(super) enum Half {
    Key,
    Value,
}

/// The tiles of one layer and one KV head. Only one step may use them at a time.
pub(super) struct Head<'a> {
    pub arena: &'a HostArena,
    /// The layer's number in the model.
    pub layer: u32,
    /// The head's index among the arena's heads.
    pub index: usize,
}

impl Head<'_> {
    /// The key or the value at `position` of the sequence that has `pages`.
    pub fn read(&self, half: Half, pages: &[PageId], position: usize) -> Vec<f32> {
        let page_tokens = self.arena.layout().page_tokens;
        let places = self.places(half, pages[position / page_tokens], position % page_tokens);
        // SAFETY: a valid batch names only pages of the arena, and no step writes them meanwhile.
        places.map(|place| unsafe { place.read() }.to_f32()).collect()
    }

    /// Stores the key or the value at `position` of the sequence that has `pages`.
    pub fn write(&self, half: Half, pages: &[PageId], position: usize, values: &[f32]) {
        let page_tokens = self.arena.layout().page_tokens;
        self.write_row(half, pages[position / page_tokens], position % page_tokens, values);
    }

    /// Zeroes the unused rows of the tile in `page`, and writes its trailer.
    pub fn finish(&self, page: PageId, write: &TrailerWrite) {
        let layout = self.arena.layout();
        for token in write.rows as usize..layout.page_tokens {
            for half in [Half::Key, Half::Value] {
                self.write_row(half, page, token, &vec![0.0; layout.head_dim]);
            }
        }
        self.write_trailer(page, write);
    }

    /// Writes the trailer of the tile in `page`.
    fn write_trailer(&self, page: PageId, write: &TrailerWrite) {
        let layout = self.arena.layout();
        // SAFETY: a valid batch has the pages that it finishes to itself.
        let tile = unsafe { std::slice::from_raw_parts_mut(self.tile(page), layout.tile_bytes()) };
        let label = Label { tag: write.tag, layer: self.layer, head: layout.heads.start + self.index as u32 };
        trailer::write(tile, layout.body_bytes(), label);
    }

    /// All that a tile of latents, or of an indexer's keys, has for the token at `position`.
    pub fn read_token(&self, pages: &[PageId], position: usize) -> Vec<f32> {
        let page_tokens = self.arena.layout().page_tokens;
        let places = self.token_places(pages[position / page_tokens], position % page_tokens);
        // SAFETY: a valid batch names only pages of the arena, and no step writes them meanwhile.
        places.map(|place| unsafe { place.read() }.to_f32()).collect()
    }

    /// Sets the first of those values.
    pub fn write_token(&self, pages: &[PageId], position: usize, values: &[f32]) {
        let page_tokens = self.arena.layout().page_tokens;
        for (place, &value) in self.token_places(pages[position / page_tokens], position % page_tokens).zip(values) {
            // SAFETY: a valid batch has the pages that it writes to itself.
            unsafe { place.write(cached(value)) };
        }
    }

    /// As [`finish`](Self::finish), for such a tile.
    pub fn finish_tokens(&self, page: PageId, write: &TrailerWrite) {
        let layout = self.arena.layout();
        (write.rows as usize..layout.page_tokens)
            .for_each(|token| self.write_token(&[page], token, &vec![0.0; 2 * layout.head_dim]));
        self.write_trailer(page, write);
    }

    fn token_places(&self, page: PageId, token: usize) -> impl Iterator<Item = *mut bf16> {
        let (tile, width) = (self.tile(page).cast::<bf16>(), 2 * self.arena.layout().head_dim);
        (0..width).map(move |index| tile.wrapping_add(token * width + (index ^ 1)))
    }

    fn write_row(&self, half: Half, page: PageId, token: usize, values: &[f32]) {
        for (place, &value) in self.places(half, page, token).zip(values) {
            // SAFETY: a valid batch has the pages that it writes to itself.
            unsafe { place.write(cached(value)) };
        }
    }

    fn tile(&self, page: PageId) -> *mut u8 {
        let layout = self.arena.layout();
        let layer = layout.layer_offset(self.layer).expect("the program was checked");
        self.arena.base().wrapping_add(layout.page_offset(page) + layer + self.index * layout.tile_bytes())
    }

    /// Where each value of one token's key or value is.
    fn places(&self, half: Half, page: PageId, token: usize) -> impl Iterator<Item = *mut bf16> {
        let (tokens, head_dim) = (self.arena.layout().page_tokens, self.arena.layout().head_dim);
        let (tile, pairs) = (self.tile(page).cast::<bf16>(), head_dim / 2);
        (0..head_dim).map(move |index| match half {
            Half::Key => tile.wrapping_add(2 * (index / 2 * tokens + token) + 1 - index % 2),
            Half::Value => tile.wrapping_add((tokens + token) * head_dim + 2 * (index % pairs) + index / pairs),
        })
    }
}
