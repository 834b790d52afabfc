//! The bytes of a stored object: a header, the tiles of each group, and the BLAKE3 digest of both.
//!
//! Every later release must read these. `docs/storage.md` lays them out, and `ci/fixtures/l3-v1` pins them.

use baton_hicache::trailer::{self, Damage};
use baton_hicache::{Layout, PageKey};
use bytes::Bytes;

const MAGIC: &[u8; 8] = b"BATONKV\0";
const VERSION: u32 = 1;
const HEADER_BYTES_AT: usize = 12;
/// So that tiles are as well aligned in an object as in an arena.
const HEADER_ALIGNMENT: usize = 64;
pub(crate) const DIGEST_BYTES: usize = blake3::OUT_LEN;

/// Why an object cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Flaw {
    /// It is sound, and not ours to remove.
    #[error("it is in format version {0}, which this release does not know")]
    Newer(u32),
    #[error("it fails its checksum")]
    Digest,
    #[error("it is not the page that its name says")]
    Misplaced,
    #[error(transparent)]
    Tile(#[from] Damage),
}

/// The start of the object that holds the part `part` of page `key`.
pub(crate) fn header(key: &PageKey, part: &[Layout], model: &[Layout]) -> Vec<u8> {
    let mut words = vec![part.len() as u32];
    for (layout, whole) in part.iter().zip(model) {
        let sizes = [layout.page_tokens, layout.head_dim, layout.tile_bytes(), whole.layers.len(), whole.heads.len()];
        words.extend(sizes.map(|size| size as u32));
        words.extend([layout.heads.start, layout.heads.end, layout.layers.len() as u32]);
        words.extend(&layout.layers);
    }
    let mut header = [MAGIC.as_slice(), &VERSION.to_le_bytes(), &[0; 4], key.as_bytes()].concat();
    header.extend(words.into_iter().flat_map(u32::to_le_bytes));
    let len = header.len().next_multiple_of(HEADER_ALIGNMENT);
    header.resize(len, 0);
    header[HEADER_BYTES_AT..][..4].copy_from_slice(&(len as u32).to_le_bytes());
    header
}

/// Finishes an object that has its header and its tiles.
pub(crate) fn seal(mut object: Vec<u8>) -> Bytes {
    let digest = blake3::hash(&object);
    object.extend(digest.as_bytes());
    object.into()
}

/// The tiles of `object`, if it is the part `part` of page `key` and passes every check.
pub(crate) fn open<'a>(object: &'a [u8], key: &PageKey, part: &[Layout], model: &[Layout]) -> Result<&'a [u8], Flaw> {
    // The digest goes first, so that a flipped bit cannot pass for a newer version and stay for ever.
    let (content, digest) = object.split_last_chunk::<DIGEST_BYTES>().ok_or(Flaw::Digest)?;
    if blake3::hash(content) != *digest {
        return Err(Flaw::Digest);
    }
    let version = content.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk).map(|word| u32::from_le_bytes(*word));
    if let Some(newer) = version.filter(|&version| version > VERSION) {
        return Err(Flaw::Newer(newer));
    }
    let tiles = (content.strip_prefix(header(key, part, model).as_slice()))
        .filter(|tiles| tiles.len() == crate::part::tiles_bytes(part))
        .ok_or(Flaw::Misplaced)?;
    check_tiles(tiles, key, part)?;
    Ok(tiles)
}

/// Checks the trailers of `tiles`, which are those of each group in turn.
pub(crate) fn check_tiles(mut tiles: &[u8], key: &PageKey, part: &[Layout]) -> Result<(), Damage> {
    part.iter().try_for_each(|layout| {
        let group = tiles.split_off(..layout.page_bytes()).expect("the caller checked the length");
        trailer::check(layout, key.tag(), 0, group)
    })
}
