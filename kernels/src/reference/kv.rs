//! The inside of a KV tile on the CPU, one value at a time.
//!
//! | Tile | In bf16 | In 8 bits |
//! |---|---|---|
//! | K and V | K and then V. In K, values `2i + 1` and `2i` of a key are neighbours, and such pairs go token by token. In V, values `i` and `i + head_dim / 2` are neighbours, and a token's pairs are together | Runs of 16 tokens. A run is K's scales and V's, each `[block][token]`, and then words of four codes: K's as `[value / 4][token]` and V's as `[block][token / 4][value]`. An int8 code is kept plus 128 |
//! | Latents, or an indexer's keys | One token after another. Value `2i + 1` comes before value `2i` | The same, with a token's scales after its codes |
//! | Routes | As [`CacheKind::Routes`] says | |

use baton_batch::TrailerWrite;
use baton_hicache::trailer::{self, Label};
use baton_hicache::{HostArena, KvMemory, PageId};
use baton_program::{CacheGroup, CacheKind, KvType, SCALE_BLOCK};
use half::bf16;

use super::arithmetic::cached;
use super::kv_codes::{dequantize, quantize_block};
use super::moe::store_routes;

/// Tokens in a run of an 8-bit tile.
pub const RUN_TOKENS: usize = 16;
/// The byte of a word that has each of its four codes. The first two, and the last two, are then 16 bits apart.
pub const CODE_BYTES: [usize; 4] = [3, 1, 2, 0];

/// What a tile of K and V flips in each code.
#[inline(always)]
pub fn code_flip(kv_type: KvType) -> u8 {
    if kv_type == KvType::Int8 { 0x80 } else { 0 }
}

/// Which row of a token.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    Key,
    Value,
    /// All that a tile of latents, of an indexer's keys or of routes has for it.
    Whole,
}

/// The tiles of one layer and one KV head. Only one step may use them at a time.
pub(super) struct Head<'a> {
    pub arena: &'a HostArena,
    pub group: &'a CacheGroup,
    /// The layer's number in the model.
    pub layer: u32,
    /// The head's index among the arena's heads.
    pub index: usize,
}

impl Head<'_> {
    /// A row of the token at `position` of the sequence that has `pages`.
    pub fn read(&self, part: Part, pages: &[PageId], position: usize) -> Vec<f32> {
        let (page_tokens, kv_type) = (self.arena.layout().page_tokens, self.group.kv_type);
        let (tile, token) = (self.tile(pages[position / page_tokens]), position % page_tokens);
        // SAFETY: a valid batch names only pages of the arena, and no step writes them meanwhile.
        let byte = |offset: usize| unsafe { tile.add(offset).read() };
        let value = |index: usize| {
            let at = self.value_offset(part, token, index);
            if kv_type == KvType::Bf16 {
                return bf16::from_ne_bytes([byte(at), byte(at + 1)]).to_f32();
            }
            dequantize(kv_type, byte(self.scale_offset(part, token, index / SCALE_BLOCK)), byte(at) ^ self.flip(part))
        };
        (0..self.width(part)).map(value).collect()
    }

    /// Sets the first values of that row. In 8 bits it sets whole blocks.
    pub fn write(&self, part: Part, pages: &[PageId], position: usize, values: &[f32]) {
        let (page_tokens, kv_type) = (self.arena.layout().page_tokens, self.group.kv_type);
        let (tile, token) = (self.tile(pages[position / page_tokens]), position % page_tokens);
        // SAFETY: a valid batch has the pages that it writes to itself.
        let set = |offset: usize, bytes: &[u8]| unsafe { tile.add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
        if kv_type == KvType::Bf16 {
            for (index, &value) in values.iter().enumerate() {
                set(self.value_offset(part, token, index), &cached(value).to_ne_bytes());
            }
            return;
        }
        for (block, values) in values.chunks(SCALE_BLOCK).enumerate() {
            let (scale, codes) = quantize_block(kv_type, values);
            set(self.scale_offset(part, token, block), &[scale]);
            for (index, code) in (block * SCALE_BLOCK..).zip(codes) {
                set(self.value_offset(part, token, index), &[code ^ self.flip(part)]);
            }
        }
    }

    /// Sets the whole row of that token in a tile of routes.
    pub fn write_routes(&self, pages: &[PageId], position: usize, experts: &[f32]) {
        let (page_tokens, bytes) = (self.arena.layout().page_tokens, self.group.token_bytes());
        let start = self.tile(pages[position / page_tokens]).wrapping_add(position % page_tokens * bytes);
        // SAFETY: a valid batch has the pages that it writes to itself.
        store_routes(experts, unsafe { std::slice::from_raw_parts_mut(start, bytes) });
    }

    /// Zeroes every byte of the tile in `page` that the rows of `write` do not use, and writes its trailer.
    pub fn finish(&self, page: PageId, write: &TrailerWrite) {
        let layout = self.arena.layout();
        // SAFETY: a valid batch has the pages that it finishes to itself.
        let tile = unsafe { std::slice::from_raw_parts_mut(self.tile(page), layout.tile_bytes()) };
        let parts: &[_] =
            if self.group.kind == CacheKind::KeysAndValues { &[Part::Key, Part::Value] } else { &[Part::Whole] };
        for token in write.rows as usize..layout.page_tokens {
            for &part in parts {
                if self.group.kv_type == KvType::Bf16 {
                    (0..self.width(part)).for_each(|index| tile[self.value_offset(part, token, index)..][..2].fill(0));
                    continue;
                }
                for index in 0..self.blocks(part) * SCALE_BLOCK {
                    tile[self.value_offset(part, token, index)] = 0;
                    tile[self.scale_offset(part, token, index / SCALE_BLOCK)] = 0;
                }
            }
        }
        tile[layout.page_tokens * self.group.token_bytes()..layout.body_bytes()].fill(0);
        let label = Label { tag: write.tag, layer: self.layer, head: layout.heads.start + self.index as u32 };
        trailer::write(tile, layout.body_bytes(), label);
    }

    fn tile(&self, page: PageId) -> *mut u8 {
        let layout = self.arena.layout();
        let layer = layout.layer_offset(self.layer).expect("the program was checked");
        self.arena.base().wrapping_add(layout.page_offset(page) + layer + self.index * layout.tile_bytes())
    }

    fn width(&self, part: Part) -> usize {
        if part == Part::Whole { 2 * self.group.head_dim } else { self.group.head_dim }
    }

    fn blocks(&self, part: Part) -> usize {
        self.width(part).div_ceil(SCALE_BLOCK)
    }

    fn flip(&self, part: Part) -> u8 {
        if part == Part::Whole { 0 } else { code_flip(self.group.kv_type) }
    }

    /// Where in its tile value `index` of a row is.
    fn value_offset(&self, part: Part, token: usize, index: usize) -> usize {
        let (tokens, head_dim) = (self.arena.layout().page_tokens, self.group.head_dim);
        let (pairs, blocks, in_run) = (head_dim / 2, self.blocks(part), token % RUN_TOKENS);
        let codes = (token - in_run) * self.group.token_bytes() + 2 * blocks * RUN_TOKENS;
        match (self.group.kv_type, part) {
            (KvType::Bf16, Part::Key) => 4 * (index / 2 * tokens + token) + 2 * (1 - index % 2),
            (KvType::Bf16, Part::Value) => 2 * ((tokens + token) * head_dim + 2 * (index % pairs) + index / pairs),
            (KvType::Bf16, Part::Whole) => token * self.group.token_bytes() + 2 * (index ^ 1),
            (_, Part::Key) => codes + 4 * (index / 4 * RUN_TOKENS + in_run) + CODE_BYTES[index % 4],
            (_, Part::Value) => {
                let block = codes + (blocks + index / SCALE_BLOCK) * SCALE_BLOCK * RUN_TOKENS;
                block + 4 * (in_run / 4 * SCALE_BLOCK + index % SCALE_BLOCK) + CODE_BYTES[token % 4]
            }
            (_, Part::Whole) => token * self.group.token_bytes() + (index ^ 1),
        }
    }

    /// Where in its tile the scale of a row's `block` is.
    fn scale_offset(&self, part: Part, token: usize, block: usize) -> usize {
        let (token_bytes, blocks, in_run) = (self.group.token_bytes(), self.blocks(part), token % RUN_TOKENS);
        match part {
            Part::Key => (token - in_run) * token_bytes + block * RUN_TOKENS + in_run,
            Part::Value => (token - in_run) * token_bytes + (blocks + block) * RUN_TOKENS + in_run,
            Part::Whole => token * token_bytes + blocks * SCALE_BLOCK + block,
        }
    }
}
