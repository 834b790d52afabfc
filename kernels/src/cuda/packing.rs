//! The one layout of quantized weights on the GPU, which packed.cuh reads.
//!
//! A matrix is *strips* of 16 rows. A strip is a header, and then a *record* for each *slab* of 128 inputs.
//!
//! - The header has the factors that hold for whole rows.
//! - A record has the codes of rows 0 to 7, those of rows 8 to 15, and then each other factor, row by row. A factor that
//!   holds for more than a slab is repeated in each.
//! - In eight rows, lane `4 * row + block` of a warp has the 32 codes of one block. So it needs one scale, and they are its
//!   part of eight of mma.sync's fragments.
//! - A code's bits are cut into *planes* of 8, 4, 2 and 1 bits, the lowest in the widest. In a plane, a word has the codes
//!   at the same place of its four bytes, so a shift and a mask give four of them. The lanes' words alternate in units of up
//!   to 16 bytes.

use baton_program::{Codes, Dtype, Factor, FactorType, QUANTIZED_BLOCK, Quantization, QuantizedRow, Tensor};

pub(super) const STRIP: usize = 16;
pub(super) const SLAB: usize = 128;
const LANES: usize = 32;

/// The layout for one format. `None` is bf16, for the floats of a matrix whose other parts are quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Packing(pub Option<Quantization>);

/// Where a factor is kept.
#[derive(Clone, Copy)]
struct Place {
    factor: Factor,
    /// The inputs that one stored value holds for, or [`Factor::ROW`] in the header.
    run: usize,
    /// In bytes from the start of the header or of a record.
    at: usize,
}

impl Packing {
    pub fn of(tensor: &Tensor) -> Self {
        Self(tensor.format().quantization())
    }

    fn bits(self) -> usize {
        self.0.map_or(16, |quantization| quantization.codes.bits())
    }

    /// The place of each factor, and the bytes of the header and of a record.
    fn places(self) -> ([Option<Place>; 4], usize, usize) {
        let (mut header, mut record) = (0, STRIP * SLAB * self.bits() / 8);
        let mut place = |factor: Factor| {
            let is_whole = factor.span == Factor::ROW;
            let run = if is_whole { Factor::ROW } else { SLAB.min(1 << factor.span.trailing_zeros()) };
            let end = if is_whole { &mut header } else { &mut record };
            let at = *end;
            *end += STRIP * SLAB.div_ceil(run) * factor.kind.bytes();
            Place { factor, run, at }
        };
        let places = self.0.map_or([None; 4], Quantization::factors).map(|factor| factor.map(&mut place));
        (places, header, record)
    }

    pub fn record_bytes(self) -> usize {
        self.places().2
    }

    pub fn strip_bytes(self, inputs: usize) -> usize {
        let (_, header, record) = self.places();
        header + inputs.div_ceil(SLAB) * record
    }

    /// What packed.cuh is compiled with.
    pub fn defines(self) -> Vec<(&'static str, usize)> {
        // The kernels' codes are never negative, so a table is moved up by its lowest entry.
        let (codes, zero, highest, table) = match self.0.map(|quantization| quantization.codes) {
            Some(Codes::Integer { bits, zero }) => (0, zero, u8::MAX >> (8 - bits), [0; 16]),
            Some(Codes::Table(values)) => {
                let zero = values.iter().fold(0, |lowest, &value| value.min(lowest)).unsigned_abs();
                let table = values.map(|value| (value as u8).wrapping_add(zero));
                (1, zero, table.into_iter().fold(0, u8::max), table)
            }
            Some(Codes::Fp8) => (2, 0, u8::MAX, [0; 16]),
            None => (3, 0, u8::MAX, [0; 16]),
        };
        let (places, header, record) = self.places();
        let mut defines = vec![
            ("CODES", codes),
            ("BITS", self.bits()),
            ("ZERO", zero.into()),
            ("CODES_BELOW_128", (highest < 128).into()),
            ("HEADER_BYTES", header),
            ("RECORD_BYTES", record),
        ];
        let words = table.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes) as usize);
        defines.extend(["TABLE_0", "TABLE_1", "TABLE_2", "TABLE_3"].into_iter().zip(words));
        let names = [
            ["TYPE_0", "RUN_0", "AT_0"],
            ["TYPE_1", "RUN_1", "AT_1"],
            ["TYPE_2", "RUN_2", "AT_2"],
            ["TYPE_3", "RUN_3", "AT_3"],
        ];
        for (names, place) in names.into_iter().zip(places) {
            let values = place.map_or([0; 3], |Place { factor, run, at }| [type_number(factor.kind), run, at]);
            defines.extend(names.into_iter().zip(values));
        }
        defines
    }

    /// Fills `strips`, which are full of zeros. `source` gives the tensor and the row in it for each of their rows that exists.
    pub fn pack<'a>(self, strips: &mut [u8], inputs: usize, source: impl Fn(usize) -> Option<(&'a Tensor, usize)>) {
        let (places, header_bytes, record_bytes) = self.places();
        let mut unpacked = self.0.map(|quantization| QuantizedRow::new(quantization, inputs));
        for (index, strip) in strips.chunks_mut(self.strip_bytes(inputs)).enumerate() {
            let (header, records) = strip.split_at_mut(header_bytes);
            for (row, (tensor, of_tensor)) in (0..STRIP).filter_map(|row| Some((row, source(STRIP * index + row)?))) {
                let Some(unpacked) = &mut unpacked else {
                    let floats = tensor.slice(of_tensor..of_tensor + 1).bytes_as(Dtype::Bf16);
                    self.put_codes(records, row, &floats);
                    continue;
                };
                tensor.read_quantized(of_tensor, unpacked);
                self.put_codes(records, row, &unpacked.codes);
                for (place, values) in places.iter().zip(&unpacked.factors) {
                    let Some(Place { factor: Factor { span, kind }, run, at }) = *place else { continue };
                    let (to, size) = (if run == Factor::ROW { &mut *header } else { &mut *records }, kind.bytes());
                    for input in (0..inputs).step_by(run) {
                        let index = row * SLAB.div_ceil(run) + input % SLAB / run;
                        let bytes = kind.encode(values[input / span]).to_le_bytes();
                        to[input / SLAB * record_bytes + at + index * size..][..size].copy_from_slice(&bytes[..size]);
                    }
                }
            }
        }
    }

    /// Puts one row's codes in its strip's records. Each is a byte, or two for floats.
    fn put_codes(self, records: &mut [u8], row: usize, codes: &[u8]) {
        let (bits, record_bytes) = (self.bits(), self.record_bytes());
        for (block, codes) in codes.chunks(QUANTIZED_BLOCK * bits.div_ceil(8)).enumerate() {
            let mut quads = [0; QUANTIZED_BLOCK / 2];
            quads.iter_mut().zip(codes.as_chunks().0).for_each(|(quad, &bytes)| *quad = u32::from_le_bytes(bytes));
            let planes = &mut records[block / 4 * record_bytes + row / 8 * 4 * LANES * bits..];
            let (lane, mut below) = (row % 8 * 4 + block % 4, 0);
            for width in [16, 8, 4, 2, 1].into_iter().filter(|width| bits & width != 0) {
                let (in_byte, at_once) = (width.min(8), width.min(4));
                let mask = u32::from_le_bytes([u8::MAX >> (8 - in_byte); 4]);
                for (index, quads) in quads.chunks(8 >> in_byte.ilog2()).take(width).enumerate() {
                    let word = quads.iter().rfold(0, |word, quad| word << in_byte | quad >> below & mask);
                    let in_unit = index & (at_once - 1);
                    let at = LANES * (below + index - in_unit) + lane * at_once + in_unit;
                    planes[4 * at..][..4].copy_from_slice(&word.to_le_bytes());
                }
                below += width;
            }
        }
    }
}

/// As in packed.cuh.
fn type_number(kind: FactorType) -> usize {
    match kind {
        FactorType::I8 => 0,
        FactorType::E8m0 => 1,
        FactorType::E4m3 => 2,
        FactorType::F16 => 3,
        FactorType::Bf16 => 4,
        FactorType::F32 => 5,
    }
}
