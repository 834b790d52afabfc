//! The constants with which a warp computes a tile's CRC32C. Polynomials have x^0 in the top bit, as the CRC does.

const POLYNOMIAL: u32 = 0x82f6_3b78;
const ONE: u32 = 1 << 31;
const LANES: u32 = 32;

/// `value` times x^`bits`: what it adds to the CRC when that many bits follow its start.
fn shifted(value: u32, bits: u32) -> u32 {
    (0..bits).fold(value, |value, _| value >> 1 ^ if value & 1 == 1 { POLYNOMIAL } else { 0 })
}

/// `CrcTables` of pages.cu.
pub(super) fn tables() -> impl Iterator<Item = u32> {
    let skip_warp = (0..4).flat_map(|place| (0..256).map(move |byte| shifted(byte << (8 * place), 32 * LANES)));
    skip_warp.chain((0..LANES).map(|lane| shifted(ONE, 32 * (LANES - lane))))
}
