//! The constants with which a warp computes a tile's CRC32C. Polynomials have x^0 in the top bit, as the CRC does.

const POLYNOMIAL: u32 = 0x82f6_3b78;
const ONE: u32 = 1 << 31;
const LANES: usize = 32;
/// What a lane loads at a time.
const UNIT_BITS: usize = 128;

fn multiply(a: u32, mut b: u32) -> u32 {
    (0..32).rev().fold(0, |product, bit| {
        let product = if a >> bit & 1 == 1 { product ^ b } else { product };
        b = b >> 1 ^ if b & 1 == 1 { POLYNOMIAL } else { 0 };
        product
    })
}

/// x^`bits`. A word times this is what it adds to the CRC when that many bits follow its start.
fn power(bits: usize) -> u32 {
    (0..usize::BITS).rev().fold(ONE, |power, bit| multiply(multiply(power, power), ONE >> (bits >> bit & 1)))
}

/// `CrcTables` of tiles.cu.
pub(super) fn tables(tile_bytes: usize) -> impl Iterator<Item = u32> {
    let (round, word) = (power(LANES * UNIT_BITS), power(32));
    let skip_round = (0..256).flat_map(move |byte| (0..4).map(move |place| multiply(byte << (8 * place), round)));
    let skip_word = (0..8).flat_map(move |place| (0..16).map(move |nibble| multiply(nibble << (4 * place), word)));
    let ends: [u32; LANES] = std::array::from_fn(|lane| power((LANES - 1 - lane) * UNIT_BITS));
    let pairs = (0..16).flat_map(|place| (0..4).map(move |pair| pair << (2 * place)));
    let to_end = pairs.flat_map(move |pair| ends.map(|end| multiply(pair, end)));
    let of_zeros = !multiply(!0, power(8 * tile_bytes - 32));
    to_end.chain(skip_round).chain(skip_word).chain([of_zeros])
}
