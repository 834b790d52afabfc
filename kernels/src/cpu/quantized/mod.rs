//! Quantized weights, repacked for the integer kernels.
//!
//! A panel is one run of memory. For each block of 32 inputs it has the factors that start there, and then the codes.
//! A factor has a value for each column of the panel, or two such rows if it holds for half a block. A lane of codes is four
//! inputs of one output, so a block unpacks to 16 registers: for each of its eight words, the low and the high columns.
//!
//! | Bits | Registers of a block |
//! |---|---|
//! | 8 | The 16, with the kernel's bias added |
//! | 4 | One for each word, with the low columns in the low nibbles |
//! | 5 or 6 | Those eight, and then 2 or 4 with the remaining bits. Each has those of the next 8 or 4 registers, lowest first |

mod unpack;

use baton_program::{Factor, QUANTIZED_BLOCK, Quantization, QuantizedRow};

pub use self::unpack::{Block, Unpacker};
use super::integer_kernel::IntegerKernel;

/// Lanes of codes that one output has in a block.
pub const WORDS: usize = QUANTIZED_BLOCK / 4;
/// 1 in each byte of a lane.
const EACH_BYTE: u32 = 0x0101_0101;

/// How the panels of a quantized matrix are laid out.
#[derive(Clone, Copy)]
pub struct Layout {
    pub quantization: Quantization,
    pub kernel: IntegerKernel,
    /// Bytes in a panel.
    pub panel_bytes: usize,
    /// Bits that a code is kept in.
    bits: usize,
    /// For codes of 4 bits, each one's value plus the kernel's bias. For wider ones, the first is what must be added.
    table: [u8; 16],
}

/// Where a block's parts lie in its panel.
struct Places {
    factors: [Option<usize>; 4],
    codes: usize,
    end: usize,
}

impl Layout {
    /// The codes must be integers.
    pub fn new(quantization: Quantization, inputs: usize, kernel: IntegerKernel) -> Self {
        let bits = match quantization.codes.bits() {
            ..=4 => 4,
            bits @ (5 | 6) => bits,
            _ => 8,
        };
        let value = |code: usize| quantization.codes.integer(code as u8).expect("the codes are integers") as u8;
        let table = std::array::from_fn(|code| value(code).wrapping_add(kernel.bias));
        let layout = Self { quantization, kernel, panel_bytes: 0, bits, table };
        let panel_bytes = layout.places().take(inputs.div_ceil(QUANTIZED_BLOCK)).last().map_or(0, |last| last.end);
        Self { panel_bytes, ..layout }
    }

    /// Columns in a panel.
    fn width(&self) -> usize {
        2 * self.kernel.lanes
    }

    /// The places of each block in turn.
    fn places(&self) -> impl Iterator<Item = Places> {
        // Counts the inputs until each factor's next run, to spare a division for each block.
        let (factors, mut left, mut end) = (self.quantization.factors(), [0; 4], 0);
        std::iter::repeat_with(move || {
            let factors = std::array::from_fn(|index| {
                let factor = factors[index]?;
                let starts_here = left[index] == 0;
                left[index] =
                    if starts_here { factor.span.max(QUANTIZED_BLOCK) } else { left[index] } - QUANTIZED_BLOCK;
                starts_here.then(|| {
                    let next = end + runs_in_block(factor) * self.width() * factor.kind.bytes();
                    std::mem::replace(&mut end, next)
                })
            });
            let codes = end;
            end += self.width() * QUANTIZED_BLOCK * self.bits / 8;
            Places { factors, codes, end }
        })
    }

    /// The bits of a word of `column`: for each part, its lane's byte offset, its shift in the lane and in the codes, and
    /// its mask.
    #[inline(always)]
    fn fields(&self, column: usize, word: usize) -> [(usize, usize, usize, u32); 2] {
        let lanes = self.kernel.lanes;
        let (half, lane) = if column < lanes { (0, column) } else { (1, column - lanes) };
        let at = |register: usize| (register * lanes + lane) * 4;
        if self.bits == 8 {
            return [(at(2 * word + half), 0, 0, u32::MAX), (0, 0, 0, 0)];
        }
        let (extra, first_bit) = (self.bits - 4, (2 * word + half) * (self.bits - 4));
        let high = if extra == 0 { 0 } else { at(WORDS + first_bit / 8) };
        [(at(word), 4 * half, 0, 15 * EACH_BYTE), (high, first_bit % 8, 4, ((1 << extra) - 1) * EACH_BYTE)]
    }

    /// What is added to each code that is kept.
    fn added(&self) -> u8 {
        if self.bits == 8 { self.table[0] } else { 0 }
    }

    /// Writes `row` as `column` of a `panel` that had zeros there.
    pub fn pack(&self, row: &QuantizedRow, column: usize, panel: &mut [u8]) {
        let fields: [_; WORDS] = std::array::from_fn(|word| self.fields(column, word));
        let (factors, mut taken) = (self.quantization.factors(), [0; 4]);
        for (block, places) in row.codes.chunks(QUANTIZED_BLOCK).zip(self.places()) {
            for index in 0..factors.len() {
                let (Some(factor), Some(place)) = (factors[index], places.factors[index]) else { continue };
                let size = factor.kind.bytes();
                for (run, &value) in row.factors[index][taken[index]..].iter().take(runs_in_block(factor)).enumerate() {
                    let bytes = factor.kind.encode(value).to_le_bytes();
                    panel[place + (run * self.width() + column) * size..]
                        .iter_mut()
                        .zip(&bytes[..size])
                        .for_each(|(to, &byte)| *to = byte);
                }
                taken[index] += runs_in_block(factor);
            }
            let mut codes = [0; QUANTIZED_BLOCK];
            codes[..block.len()].copy_from_slice(block);
            let codes = codes.map(|code| code.wrapping_add(self.added()));
            for (&word, fields) in codes.as_chunks().0.iter().zip(&fields) {
                for &(at, to_shift, from_shift, mask) in fields.iter().take_while(|field| field.3 != 0) {
                    let lane = panel[places.codes + at..].first_chunk_mut().expect("the lane is in the panel");
                    let field = (u32::from_le_bytes(word) >> from_shift & mask) << to_shift;
                    *lane = (u32::from_le_bytes(*lane) | field).to_le_bytes();
                }
            }
        }
    }

    /// The row of `inputs` weights that is `column` of `panel`.
    pub fn read(&self, panel: &[u8], column: usize, inputs: usize) -> QuantizedRow {
        let mut row = QuantizedRow::new(self.quantization, inputs);
        let (factors, mut filled) = (self.quantization.factors(), [0; 4]);
        for (block, places) in row.codes.chunks_mut(QUANTIZED_BLOCK).zip(self.places()) {
            for index in 0..factors.len() {
                let (Some(factor), Some(place)) = (factors[index], places.factors[index]) else { continue };
                let size = factor.kind.bytes();
                for (run, value) in
                    row.factors[index][filled[index]..].iter_mut().take(runs_in_block(factor)).enumerate()
                {
                    let bytes = panel[place + (run * self.width() + column) * size..][..size].iter();
                    *value = factor.kind.decode(bytes.rfold(0, |bits, &byte| bits << 8 | u32::from(byte)));
                }
                filled[index] += runs_in_block(factor);
            }
            for (word, codes) in block.chunks_mut(4).enumerate() {
                let field = |(at, to_shift, from_shift, mask): (usize, usize, usize, u32)| {
                    let lane = panel[places.codes + at..].first_chunk().expect("the lane is in the panel");
                    (u32::from_le_bytes(*lane) >> to_shift & mask) << from_shift
                };
                let kept = self.fields(column, word).into_iter().map(field).sum::<u32>().to_le_bytes();
                codes.iter_mut().zip(kept).for_each(|(code, kept)| *code = kept.wrapping_sub(self.added()));
            }
        }
        row
    }
}

/// How many runs of `factor` start in a block in which any does.
fn runs_in_block(factor: Factor) -> usize {
    if factor.span < QUANTIZED_BLOCK { 2 } else { 1 }
}
