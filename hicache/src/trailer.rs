//! The trailer that ends every tile, and the check that it allows.
//!
//! ```text
//! K | V | zeros | tag (16) | layer (u32 LE) | head (u32 LE) | CRC32C of all before it (u32 LE)
//! ```
//!
//! The layer and head are the model's numbers, so a trailer stays true through every tier and under any split.

use crate::{Layout, Tag};

/// Bytes of the tag, the layer and the head.
pub const LABEL_BYTES: usize = 24;
/// Bytes of the checksum, which ends the tile.
pub const CHECKSUM_BYTES: usize = 4;
const _: () = assert!(LABEL_BYTES + CHECKSUM_BYTES == crate::layout::TRAILER_BYTES);
/// How far ahead a check prefetches. The checksum reads a tile as several short runs, which the processor does not foresee.
const AHEAD_BYTES: usize = 8 << 10;

/// A tile's identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// The tag of the tile's page.
    pub tag: Tag,
    /// The model's number for the layer.
    pub layer: u32,
    /// The model's number for the KV head.
    pub head: u32,
}

impl Label {
    /// The bytes that the trailer holds.
    pub fn to_bytes(self) -> [u8; LABEL_BYTES] {
        let mut bytes = [0; LABEL_BYTES];
        bytes[..16].copy_from_slice(&self.tag.0);
        bytes[16..20].copy_from_slice(&self.layer.to_le_bytes());
        bytes[20..].copy_from_slice(&self.head.to_le_bytes());
        bytes
    }
}

/// Why a tile cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the fields say where the tile belongs")]
pub enum Damage {
    /// Its bytes changed after its trailer was written, or it has no trailer.
    #[error("the tile of layer {layer}, head {head} fails its checksum")]
    Checksum { layer: u32, head: u32 },
    /// It is whole, but it is some other tile.
    #[error("the tile of layer {layer}, head {head} belongs to another page or place")]
    Identity { layer: u32, head: u32 },
}

/// Whether some tiles can be used, or what is wrong with the first that cannot.
pub type Verdict = Result<(), Damage>;

/// Writes the trailer of `tile`, whose first `body_bytes` are final.
pub fn write(tile: &mut [u8], body_bytes: usize, label: Label) {
    let (covered, checksum) = tile.split_at_mut(tile.len() - CHECKSUM_BYTES);
    let label_at = covered.len() - LABEL_BYTES;
    covered[body_bytes..label_at].fill(0);
    covered[label_at..].copy_from_slice(&label.to_bytes());
    checksum.copy_from_slice(&crc_fast::crc32_iscsi(covered).to_le_bytes());
}

/// Checks `tiles`, which claim to be the bytes from `offset` on of the page tagged `tag`.
pub fn check(layout: &Layout, tag: Tag, offset: usize, tiles: &[u8]) -> Verdict {
    let tile_bytes = layout.tile_bytes();
    assert!(offset.is_multiple_of(tile_bytes) && tiles.len().is_multiple_of(tile_bytes), "not whole tiles");
    tiles.chunks_exact(tile_bytes).enumerate().try_for_each(|(index, tile)| {
        let ahead = tiles.get(index * tile_bytes + tile_bytes.max(AHEAD_BYTES)..).unwrap_or_default();
        prefetch(&ahead[..ahead.len().min(tile_bytes).min(AHEAD_BYTES)]);
        let (layer, head) = layout.tile_at(offset + index * tile_bytes);
        let (covered, checksum) = tile.split_at(tile_bytes - CHECKSUM_BYTES);
        if checksum != crc_fast::crc32_iscsi(covered).to_le_bytes() {
            Err(Damage::Checksum { layer, head })
        } else if !covered.ends_with(&Label { tag, layer, head }.to_bytes()) {
            Err(Damage::Identity { layer, head })
        } else {
            Ok(())
        }
    })
}

#[cfg(target_arch = "x86_64")]
fn prefetch(bytes: &[u8]) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    const LINE: usize = 64;
    // An iterator would cost a development build more than the prefetch saves.
    let (start, mut at) = (bytes.as_ptr(), 0);
    while at < bytes.len() {
        // SAFETY: every x86-64 processor has the instruction.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(at).cast()) };
        at += LINE;
    }
}

/// Other architectures have not been measured.
#[cfg(not(target_arch = "x86_64"))]
fn prefetch(_: &[u8]) {}

#[cfg(test)]
mod tests {
    use super::*;

    const TAG: Tag = Tag([7; 16]);

    fn page_with_trailers() -> (Layout, Vec<u8>) {
        let layout = Layout { page_tokens: 2, head_dim: 8, layers: vec![3, 5], heads: 1..3 };
        let mut page: Vec<u8> = (0..layout.page_bytes()).map(|at| (at * 31) as u8).collect();
        for (index, tile) in page.chunks_mut(layout.tile_bytes()).enumerate() {
            let (layer, head) = layout.tile_at(index * layout.tile_bytes());
            write(tile, layout.body_bytes(), Label { tag: TAG, layer, head });
        }
        (layout, page)
    }

    #[test]
    fn every_flipped_bit_is_found() {
        let (layout, mut page) = page_with_trailers();
        assert_eq!(check(&layout, TAG, 0, &page), Ok(()));
        for bit in 0..page.len() * 8 {
            page[bit / 8] ^= 1 << (bit % 8);
            assert!(matches!(check(&layout, TAG, 0, &page), Err(Damage::Checksum { .. })), "bit {bit}");
            page[bit / 8] ^= 1 << (bit % 8);
        }
    }

    #[test]
    fn a_whole_tile_of_another_page_head_or_layer_is_found() {
        let (layout, page) = page_with_trailers();
        let first = &page[..layout.tile_bytes()];
        assert_eq!(check(&layout, Tag([8; 16]), 0, first), Err(Damage::Identity { layer: 3, head: 1 }));
        assert_eq!(check(&layout, TAG, layout.tile_bytes(), first), Err(Damage::Identity { layer: 3, head: 2 }));
        assert_eq!(check(&layout, TAG, layout.layer_bytes(), first), Err(Damage::Identity { layer: 5, head: 1 }));
    }

    #[test]
    fn memory_without_trailers_fails() {
        let (layout, page) = page_with_trailers();
        assert!(check(&layout, Tag([0; 16]), 0, &vec![0; page.len()]).is_err());
    }
}
