//! The bytes of a stored object: a header, the tiles, and the BLAKE3 digest of both.
//!
//! Every later release must read these. `docs/storage.md` lays them out, and `fixtures/l3-v1` pins them.

use baton_hicache::trailer::{self, Damage};
use baton_hicache::{Layout, PageKey};
use bytes::Bytes;

use crate::part::Part;

const MAGIC: &[u8; 8] = b"BATONKV\0";
const VERSION: u32 = 1;
const HEADER_BYTES_AT: usize = 12;
/// The offset of the header's words that describe the tiles.
const SHAPE_AT: usize = 48;
/// Headers are padded to this, so that tiles are as well aligned in an object as in an arena.
const HEADER_ALIGNMENT: usize = 64;
pub(crate) const DIGEST_BYTES: usize = blake3::OUT_LEN;

/// Why an object cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum ObjectError {
    /// The object is intact but from a later release, so it must not be removed.
    #[error("it is in format version {0}, which this release does not know")]
    Newer(u32),
    #[error("it fails its checksum")]
    Digest,
    #[error("it is not the page that its name says")]
    Misplaced,
    #[error(transparent)]
    Tile(#[from] Damage),
}

/// The header of the object that holds the part of page `key` that is laid out as `part`.
pub(crate) fn header(key: &PageKey, part: &Layout, model: &Layout) -> Vec<u8> {
    header_in(key, part, [model.layers.len(), model.heads.len()])
}

/// Like [`header`], from the number of layers and of heads in the whole page.
fn header_in(key: &PageKey, part: &Layout, [all_layers, all_heads]: [usize; 2]) -> Vec<u8> {
    let sizes = [part.page_tokens, part.head_dim, part.tile_bytes(), all_layers, all_heads].map(|size| size as u32);
    let words = [&sizes[..], &[part.heads.start, part.heads.end, part.layers.len() as u32], &part.layers].concat();
    let mut header = [MAGIC.as_slice(), &VERSION.to_le_bytes(), &[0; 4], key.as_bytes()].concat();
    header.extend(words.into_iter().flat_map(u32::to_le_bytes));
    let len = header.len().next_multiple_of(HEADER_ALIGNMENT);
    header.resize(len, 0);
    header[HEADER_BYTES_AT..][..4].copy_from_slice(&(len as u32).to_le_bytes());
    header
}

/// Appends the digest to an object that has its header and its tiles.
pub(crate) fn seal(mut object: Vec<u8>) -> Bytes {
    let digest = blake3::hash(&object);
    object.extend(digest.as_bytes());
    object.into()
}

/// The tiles of `object`, if it is the part of page `key` that is laid out as `part`, and passes every check.
pub(crate) fn open<'a>(
    object: &'a [u8],
    key: &PageKey,
    part: &Layout,
    model: &Layout,
) -> Result<&'a [u8], ObjectError> {
    tiles(unseal(object)?, &header(key, part, model), key, part)
}

/// Makes the checks of [`open`] without a model, from the layout in the object's own header.
pub(crate) fn verify(object: &[u8], key: &PageKey, part: &Part) -> Result<(), ObjectError> {
    let content = unseal(object)?;
    let (layout, whole) = shape(content).ok_or(ObjectError::Misplaced)?;
    let is_whole = whole == [layout.layers.len(), layout.heads.len()];
    if *part != if is_whole { Part::Whole } else { Part::around(&layout) } {
        return Err(ObjectError::Misplaced);
    }
    tiles(content, &header_in(key, &layout, whole), key, &layout).map(drop)
}

/// Checks the digest and the version, and returns the object without its digest.
fn unseal(object: &[u8]) -> Result<&[u8], ObjectError> {
    // The digest is checked first, so that a flipped bit cannot pass for a newer version and stay for ever.
    let (content, digest) = object.split_last_chunk::<DIGEST_BYTES>().ok_or(ObjectError::Digest)?;
    if blake3::hash(content) != *digest {
        return Err(ObjectError::Digest);
    }
    let version = content.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk).map(|word| u32::from_le_bytes(*word));
    version.filter(|&version| version > VERSION).map_or(Ok(content), |newer| Err(ObjectError::Newer(newer)))
}

fn tiles<'a>(content: &'a [u8], header: &[u8], key: &PageKey, part: &Layout) -> Result<&'a [u8], ObjectError> {
    let tiles =
        content.strip_prefix(header).filter(|tiles| tiles.len() == part.page_bytes()).ok_or(ObjectError::Misplaced)?;
    trailer::check(part, key.tag(), 0, tiles)?;
    Ok(tiles)
}

/// The layout that a header gives, and the whole page's layers and heads. `None` if its sizes could overflow.
fn shape(content: &[u8]) -> Option<(Layout, [usize; 2])> {
    let mut words = content.get(SHAPE_AT..)?.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
    let fixed: [u32; 8] = words.by_ref().take(8).collect::<Vec<_>>().try_into().ok()?;
    let [page_tokens, head_dim, tile_bytes, all_layers, all_heads, _, _, layers] = fixed.map(|word| word as usize);
    let layout = Layout { page_tokens, head_dim, layers: words.take(layers).collect(), heads: fixed[5]..fixed[6] };
    let fits = page_tokens * head_dim <= tile_bytes
        && layout.tile_bytes() == tile_bytes
        && layout.layer_bytes().checked_mul(layers).is_some();
    fits.then_some((layout, [all_layers, all_heads]))
}
