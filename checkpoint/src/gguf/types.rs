//! GGML's tensor types, and how a row of each one's blocks unpacks to codes and factors.

use baton_program::FactorType::{E8m0, F16, I8};
use baton_program::{
    Codes, DOUBLED_FP4, Dtype, Factor, FactorType, NONLINEAR_VALUES, Quantization, QuantizedRow, WeightFormat,
};

use crate::error::{CheckpointError, Result};

/// Weights in a block of a K-quant.
const SUPER_BLOCK: usize = 256;
const FP4: Codes = Codes::Table(DOUBLED_FP4);
const NONLINEAR: Codes = Codes::Table(NONLINEAR_VALUES);

/// Unpacks the bytes of one row.
pub(super) type RowReader = fn(&[u8], &mut QuantizedRow);

#[derive(Clone, Copy, Debug)]
pub(super) enum TensorType {
    Floats(Dtype),
    Blocks(Quantization, Block),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    weights: usize,
    bytes: usize,
    pub read: RowReader,
}

type Product = (Factor, Option<Factor>);

/// One scale for 32 weights.
const fn plain(kind: FactorType) -> Product {
    (Factor { span: 32, kind }, None)
}

/// A small integer for `span` weights, times a scale for the super-block.
const fn nested(span: usize) -> Product {
    (Factor { span, kind: I8 }, Some(Factor { span: SUPER_BLOCK, kind: F16 }))
}

const fn integer(bits: u8, zero: u8) -> Codes {
    Codes::Integer { bits, zero }
}

const fn blocks(
    name: &'static str,
    codes: Codes,
    scale: Product,
    has_offset: bool,
    bytes: usize,
    read: RowReader,
) -> TensorType {
    let quantization = Quantization { name, codes, scale, offset: if has_offset { Some(scale) } else { None } };
    TensorType::Blocks(quantization, Block { weights: if scale.1.is_some() { SUPER_BLOCK } else { 32 }, bytes, read })
}

/// By their numbers in a file.
const SUPPORTED: [(u32, TensorType); 16] = [
    (0, TensorType::Floats(Dtype::F32)),
    (1, TensorType::Floats(Dtype::F16)),
    (30, TensorType::Floats(Dtype::Bf16)),
    (8, blocks("Q8_0", integer(8, 128), plain(F16), false, 34, q8_0)),
    (2, blocks("Q4_0", integer(4, 8), plain(F16), false, 18, four_bits::<18>)),
    (3, blocks("Q4_1", integer(4, 0), plain(F16), true, 20, four_bits::<20>)),
    (6, blocks("Q5_0", integer(5, 16), plain(F16), false, 22, five_bits::<22>)),
    (7, blocks("Q5_1", integer(5, 0), plain(F16), true, 24, five_bits::<24>)),
    (10, blocks("Q2_K", integer(2, 0), nested(16), true, 84, q2_k)),
    (11, blocks("Q3_K", integer(3, 4), nested(16), false, 110, q3_k)),
    (12, blocks("Q4_K", integer(4, 0), nested(32), true, 144, q4_k)),
    (13, blocks("Q5_K", integer(5, 0), nested(32), true, 176, q5_k)),
    (14, blocks("Q6_K", integer(6, 32), nested(16), false, 210, q6_k)),
    (20, blocks("IQ4_NL", NONLINEAR, plain(F16), false, 18, four_bits::<18>)),
    (23, blocks("IQ4_XS", NONLINEAR, nested(32), false, 136, iq4_xs)),
    (39, blocks("MXFP4", FP4, plain(E8m0), false, 17, mxfp4)),
];

#[rustfmt::skip]
const OTHERS: [(u32, &str); 23] = [
    (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (21, "IQ3_S"),
    (22, "IQ2_S"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"), (29, "IQ1_M"), (31, "Q4_0_4_4"),
    (32, "Q4_0_4_8"), (33, "Q4_0_8_8"), (34, "TQ1_0"), (35, "TQ2_0"), (40, "NVFP4"), (41, "Q1_0"), (42, "Q2_0"),
    (43, "F8_E4M3"),
];

impl TensorType {
    /// The type that has the number `id`. The error names `tensor`.
    pub fn of(id: u32, tensor: &str) -> Result<Self> {
        SUPPORTED.iter().find(|it| it.0 == id).map(|it| it.1).ok_or_else(|| {
            let name = OTHERS.iter().find(|it| it.0 == id).map_or(format!("number {id}"), |it| it.1.to_owned());
            let supported = SUPPORTED.map(|it| it.1.name()).join(", ");
            CheckpointError::unsupported(format!("the GGUF type {name} for the tensor {tensor:?}"), supported)
        })
    }

    pub fn name(self) -> String {
        self.format().to_string().to_uppercase()
    }

    pub fn format(self) -> WeightFormat {
        match self {
            Self::Floats(dtype) => WeightFormat::Float(dtype),
            Self::Blocks(quantization, _) => WeightFormat::Quantized(quantization),
        }
    }

    /// Bytes in a row, if `columns` weights are whole blocks.
    pub fn row_bytes(self, columns: usize) -> Option<usize> {
        match self {
            Self::Floats(dtype) => columns.checked_mul(dtype.bytes()),
            Self::Blocks(_, Block { weights, bytes, .. }) => {
                (columns / weights).checked_mul(bytes).filter(|_| columns.is_multiple_of(weights))
            }
        }
    }
}

/// Sixteen codes, one in each byte. Every type keeps its codes in such runs, so they are unpacked together.
type Run = u128;
const EACH_BYTE: Run = Run::MAX / 0xff;

/// `count` bits, from bit `shift` up, of each of the 16 bytes at `at`.
#[inline(always)]
fn bits(block: &[u8], at: usize, shift: usize, count: usize) -> Run {
    let bytes = block[at..].first_chunk().expect("the run is in the block");
    (Run::from_le_bytes(*bytes) >> shift) & (EACH_BYTE * ((1 << count) - 1))
}

/// Each bit of the two bytes at `at`, in a byte of its own.
#[inline(always)]
fn spread_bits(block: &[u8], at: usize) -> Run {
    let copies = |byte: u8| Run::from(u64::from(byte) * EACH_BYTE as u64);
    let own_bits = (copies(block[at]) | copies(block[at + 1]) << 64) & 0x8040_2010_0804_0201_8040_2010_0804_0201;
    ((own_bits + EACH_BYTE * 0x7f) >> 7) & EACH_BYTE
}

#[inline(always)]
fn half(block: &[u8], at: usize) -> f32 {
    F16.decode(u16::from_le_bytes([block[at], block[at + 1]]).into())
}

/// Sets the `N` items that each block has in `items`.
#[inline(always)]
fn fill<const N: usize, T, const B: usize>(blocks: &[[u8; B]], items: &mut [T], item: impl Fn(&[u8; B], usize) -> T) {
    for (block, items) in blocks.iter().zip(items.as_chunks_mut::<N>().0) {
        for (index, slot) in items.iter_mut().enumerate() {
            *slot = item(block, index);
        }
    }
}

/// Sets the `N` runs of each block.
#[inline(always)]
fn codes<const N: usize, const B: usize>(
    blocks: &[[u8; B]],
    row: &mut QuantizedRow,
    run: impl Fn(&[u8; B], usize) -> Run,
) {
    fill::<N, _, B>(blocks, row.codes.as_chunks_mut().0, |block, index| run(block, index).to_le_bytes());
}

/// Sets the `N` values that each block has of the row's factor `index`.
#[inline(always)]
fn factor<const N: usize, const B: usize>(
    blocks: &[[u8; B]],
    row: &mut QuantizedRow,
    index: usize,
    value: impl Fn(&[u8; B], usize) -> f32,
) {
    fill::<N, _, B>(blocks, &mut row.factors[index], value);
}

/// A block of 32 weights starts with its scale, and then its offset if it has one.
#[inline(always)]
fn plain_factors<const B: usize>(blocks: &[[u8; B]], row: &mut QuantizedRow) {
    factor::<1, _>(blocks, row, 0, |block, _| half(block, 0));
    factor::<1, _>(blocks, row, 2, |block, _| half(block, 2));
}

/// A super-block's scale is at `at`. Any scale for its offsets follows, and offsets are subtracted.
#[inline(always)]
fn coarse_factors<const B: usize>(blocks: &[[u8; B]], row: &mut QuantizedRow, at: usize) {
    factor::<1, _>(blocks, row, 1, |block, _| half(block, at));
    factor::<1, _>(blocks, row, 3, |block, _| -half(block, at + 2));
}

fn q8_0(bytes: &[u8], row: &mut QuantizedRow) {
    let blocks = bytes.as_chunks::<34>().0;
    codes::<2, _>(blocks, row, |block, run| bits(block, 2 + 16 * run, 0, 8) ^ (EACH_BYTE * 0x80));
    plain_factors(blocks, row);
}

/// The block ends with 16 bytes. Their low nibbles are its first codes, and their high nibbles its last.
fn four_bits<const B: usize>(bytes: &[u8], row: &mut QuantizedRow) {
    let blocks = bytes.as_chunks::<B>().0;
    codes::<2, _>(blocks, row, |block, run| bits(block, B - 16, 4 * run, 4));
    plain_factors(blocks, row);
}

/// The same, after four bytes that have each code's fifth bit.
fn five_bits<const B: usize>(bytes: &[u8], row: &mut QuantizedRow) {
    let blocks = bytes.as_chunks::<B>().0;
    codes::<2, _>(blocks, row, |block, run| {
        bits(block, B - 16, 4 * run, 4) | spread_bits(block, B - 20 + 2 * run) << 4
    });
    plain_factors(blocks, row);
}

/// The first byte is the scale's exponent, which is lowered for the doubled values. Scales below 2^-126 become 0.
fn mxfp4(bytes: &[u8], row: &mut QuantizedRow) {
    let blocks = bytes.as_chunks::<17>().0;
    codes::<2, _>(blocks, row, |block, run| bits(block, 1, 4 * run, 4));
    factor::<1, _>(blocks, row, 0, |block, _| E8m0.decode(block[0].saturating_sub(1).into()));
}

/// A run of a field of `count` bits that starts at `at`. Each 32 bytes of it hold 32 codes in their lowest bits, the next 32
/// in the bits above, and so on.
#[inline(always)]
fn layered(block: &[u8], at: usize, count: usize, run: usize) -> Run {
    let (bit, half) = (run / 2 * count, run % 2);
    bits(block, at + bit / 8 * 32 + 16 * half, bit % 8, count)
}

fn q2_k(bytes: &[u8], row: &mut QuantizedRow) {
    let blocks = bytes.as_chunks::<84>().0;
    codes::<16, _>(blocks, row, |block, run| layered(block, 16, 2, run));
    factor::<16, _>(blocks, row, 0, |block, run| (block[run] & 15).into());
    factor::<16, _>(blocks, row, 2, |block, run| (block[run] >> 4).into());
    coarse_factors(blocks, row, 80);
}

/// A scale of six bits, which are the low four of `low` and the low two of `high`, less 32.
#[inline(always)]
fn signed_scale(low: u8, high: u8) -> f32 {
    f32::from(low & 15 | (high & 3) << 4) - 32.0
}

fn q3_k(bytes: &[u8], row: &mut QuantizedRow) {
    let blocks = bytes.as_chunks::<110>().0;
    codes::<16, _>(blocks, row, |block, run| layered(block, 32, 2, run) | layered(block, 0, 1, run) << 2);
    factor::<16, _>(blocks, row, 0, |block, run| {
        signed_scale(block[96 + run % 8] >> (run / 8 * 4), block[104 + run % 4] >> (run / 4 * 2))
    });
    coarse_factors(blocks, row, 108);
}

/// Q4_K and Q5_K have eight scales and eight offsets of six bits. The first four of each have a byte each. The last four
/// have the top two bits of those bytes, and a nibble in four more.
#[inline(always)]
fn six_bit_factors<const B: usize>(blocks: &[[u8; B]], row: &mut QuantizedRow) {
    for (index, at, shift) in [(0, 4, 0), (2, 8, 4)] {
        factor::<8, _>(blocks, row, index, |block, group| {
            let own = block[at + group % 4];
            f32::from(if group < 4 { own & 63 } else { (block[8 + group] >> shift) & 15 | (own >> 6) << 4 })
        });
    }
    coarse_factors(blocks, row, 0);
}

fn q4_k(bytes: &[u8], row: &mut QuantizedRow) {
    let blocks = bytes.as_chunks::<144>().0;
    codes::<16, _>(blocks, row, |block, run| layered(block, 16, 4, run));
    six_bit_factors(blocks, row);
}

fn q5_k(bytes: &[u8], row: &mut QuantizedRow) {
    let blocks = bytes.as_chunks::<176>().0;
    codes::<16, _>(blocks, row, |block, run| layered(block, 48, 4, run) | layered(block, 16, 1, run) << 4);
    six_bit_factors(blocks, row);
}

fn q6_k(bytes: &[u8], row: &mut QuantizedRow) {
    let blocks = bytes.as_chunks::<210>().0;
    codes::<16, _>(blocks, row, |block, run| {
        bits(block, run / 8 * 64 + run % 4 * 16, run / 4 % 2 * 4, 4) | layered(block, 128, 2, run) << 4
    });
    factor::<16, _>(blocks, row, 0, |block, run| (block[192 + run] as i8).into());
    coarse_factors(blocks, row, 208);
}

fn iq4_xs(bytes: &[u8], row: &mut QuantizedRow) {
    let blocks = bytes.as_chunks::<136>().0;
    codes::<16, _>(blocks, row, |block, run| bits(block, 8 + run / 2 * 16, run % 2 * 4, 4));
    factor::<8, _>(blocks, row, 0, |block, group| {
        signed_scale(block[4 + group / 2] >> (group % 2 * 4), block[2 + group / 4] >> (group % 4 * 2))
    });
    coarse_factors(blocks, row, 0);
}
