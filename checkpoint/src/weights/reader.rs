//! Reads the rows of a quantized matrix out of its tensors, whose types and shapes have been checked.

use baton_program::{Codes, Dtype, FactorType, QuantizedRow, QuantizedRows, Tensor};
use bytes::Bytes;

use super::parts::{Part, Parts, Shape};
use super::scheme::{Method, Scheme};
use crate::error::Result;

/// The nibble of a word in which AWQ keeps each of eight outputs.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// Every tensor here has the outputs first, and then the inputs or their groups.
pub(super) struct Reader {
    method: Method,
    scheme: Scheme,
    shape: Shape,
    codes: Bytes,
    /// What turns a signed byte into a code.
    sign_bit: u8,
    scales: Bytes,
    scale_type: FactorType,
    zeros: Zeros,
    /// For FP4, a further factor for each matrix of the stack.
    global_scales: Vec<f32>,
}

enum Zeros {
    None,
    /// Signed, and laid out as the scales are.
    Bytes(Bytes),
    /// Unsigned, with those of several outputs in a word.
    Words(Bytes),
}

impl Reader {
    /// It maps the tensors, or copies them if they have their inputs first.
    pub fn new(method: Method, scheme: Scheme, shape: Shape, parts: &Parts) -> Result<Self> {
        let bits = scheme.number.codes().bits();
        let groups = shape.inputs.div_ceil(scheme.block[1]);
        let load = |part: &Part, first_dimension: usize| {
            let bytes = part.entry.map()?;
            Result::Ok(match part.entry.dtype.bitsize() {
                _ if !method.has_inputs_first() => bytes,
                16 => transposed::<2>(&bytes, shape.count, first_dimension),
                _ => transposed::<4>(&bytes, shape.count, first_dimension),
            })
        };
        let zeros = match &parts.zeros {
            Some(part) if part.entry.dtype == safetensors::Dtype::I32 => Zeros::Words(load(part, groups)?),
            Some(part) => Zeros::Bytes(load(part, groups)?),
            None => Zeros::None,
        };
        // compressed-tensors divides by its global scale, and ModelOpt multiplies.
        let global = |scale: f32| 0.5 * if method == Method::CompressedTensors { 1.0 / scale } else { scale };
        let global_scales = match &parts.global_scale {
            Some(part) => Dtype::F32.decode(&part.entry.map()?).map(global).collect(),
            None => vec![global(1.0); shape.count],
        };
        let code_rows = if method == Method::Awq { shape.inputs } else { (shape.inputs * bits).div_ceil(32) };
        Ok(Self {
            method,
            scheme,
            shape,
            codes: load(&parts.codes, code_rows)?,
            sign_bit: if parts.codes.entry.dtype == safetensors::Dtype::I8 { 0x80 } else { 0 },
            scales: load(&parts.scales, groups)?,
            scale_type: parts.scales.factor_type(),
            zeros,
            global_scales,
        })
    }

    /// Refuses FP8 values that would be misread as numbers, and zero points that the config says are not there. Other
    /// scales that are not finite are refused as the matrix loads.
    pub fn check_values(&self, parts: &Parts) -> Result<()> {
        let any = |bytes: &[u8], is_bad: fn(u8) -> bool| bytes.iter().fold(false, |any, &byte| any | is_bad(byte));
        if self.scheme.number.codes() == Codes::Fp8 && any(&self.codes, |code| code & 0x7f == 0x7f) {
            return Err(parts.codes.invalid("has a NaN"));
        }
        if self.scale_type == FactorType::E4m3 && any(&self.scales, |bits| bits >= 0x7f) {
            return Err(parts.scales.invalid("has a NaN or a negative scale"));
        }
        let mut zeros = vec![0.0; self.groups()];
        let has_zero_points = |row| {
            self.read_zeros(row, &mut zeros);
            zeros.iter().any(|&zero| zero != 0.0)
        };
        match &parts.zeros {
            Some(part) if self.scheme.is_symmetric && (0..self.rows()).any(has_zero_points) => {
                Err(part.invalid("has zero points off the middle, though config.json says that it is symmetric"))
            }
            _ => Ok(()),
        }
    }

    /// Its weights as floats. `groups` has the group of each input.
    pub fn widened(&self, dtype: Dtype, shape: &[usize], groups: &[usize]) -> Tensor {
        let values: [f32; 256] = std::array::from_fn(|code| match self.scheme.number.codes() {
            Codes::Table(table) => table[code % 16].into(),
            codes => codes.value(code as u8),
        });
        let (mut codes, [mut scales, mut zeros]) = (vec![0; groups.len()], [0, 1].map(|_| vec![0.0; self.groups()]));
        let mut bytes = Vec::with_capacity(self.rows() * groups.len() * dtype.bytes());
        for row in 0..self.rows() {
            self.read_codes(row, &mut codes);
            self.read_scales(row, &mut scales);
            self.read_zeros(row, &mut zeros);
            let global = if self.scheme.number.is_fp4() { self.global_scales[row / self.shape.outputs] } else { 1.0 };
            let weight = |(&code, &group): (&u8, &usize)| (values[usize::from(code)] - zeros[group]) * scales[group];
            bytes.extend(dtype.encode(codes.iter().zip(groups).map(|input| weight(input) * global)));
        }
        Tensor::new(dtype, shape, bytes.into())
    }

    pub fn rows(&self) -> usize {
        self.shape.count * self.shape.outputs
    }

    fn groups(&self) -> usize {
        self.shape.inputs.div_ceil(self.scheme.block[1])
    }

    /// The part of a tensor that holds `row`, if each such part holds `outputs` of a matrix.
    fn part_of<'a>(&self, bytes: &'a [u8], row: usize, outputs: usize) -> &'a [u8] {
        let parts = self.shape.outputs.div_ceil(outputs);
        let len = bytes.len() / (self.shape.count * parts);
        &bytes[(row / self.shape.outputs * parts + row % self.shape.outputs / outputs) * len..][..len]
    }

    /// The field of `row` in each word of a tensor that packs several outputs into one. `added` is added to each word first.
    fn fields(&self, words: &[u8], row: usize, added: u32) -> impl Iterator<Item = u8> {
        let bits = self.scheme.number.codes().bits();
        let place = row % self.shape.outputs % (32 / bits);
        let shift = bits * if self.method == Method::Awq { AWQ_NIBBLES[place] } else { place };
        let field =
            move |word: &[u8; 4]| (u32::from_le_bytes(*word).wrapping_add(added) >> shift & ((1 << bits) - 1)) as u8;
        self.part_of(words, row, 32 / bits).as_chunks().0.iter().map(field)
    }

    fn read_codes(&self, row: usize, codes: &mut [u8]) {
        if self.method == Method::Awq {
            return codes.iter_mut().zip(self.fields(&self.codes, row, 0)).for_each(|(code, field)| *code = field);
        }
        let bytes = self.part_of(&self.codes, row, 1);
        if self.scheme.number.codes().bits() == 8 {
            return codes.iter_mut().zip(bytes).for_each(|(code, byte)| *code = byte ^ self.sign_bit);
        }
        let (pairs, last) = codes.as_chunks_mut();
        pairs.iter_mut().zip(bytes).for_each(|(pair, byte)| *pair = [byte & 15, byte >> 4]);
        last.iter_mut().for_each(|code| *code = bytes[pairs.len()] & 15);
    }

    fn read_scales(&self, row: usize, scales: &mut [f32]) {
        let stored = self.part_of(&self.scales, row, self.scheme.block[0]).chunks(self.scale_type.bytes());
        scales.iter_mut().zip(stored).for_each(|(scale, bytes)| *scale = decode(self.scale_type, bytes));
    }

    /// How far each zero point is above the middle code.
    fn read_zeros(&self, row: usize, zeros: &mut [f32]) {
        match &self.zeros {
            Zeros::None => zeros.fill(0.0),
            Zeros::Bytes(bytes) => {
                let stored = self.part_of(bytes, row, self.scheme.block[0]);
                zeros.iter_mut().zip(stored).for_each(|(zero, &byte)| *zero = f32::from(byte as i8));
            }
            Zeros::Words(words) => {
                // GPTQModel takes the ones from a whole word, so a zero point of 0 borrows from the next.
                let bits = self.scheme.number.codes().bits();
                let ones = if self.method == Method::GptqV1 { u32::MAX / ((1 << bits) - 1) } else { 0 };
                let middle = f32::from(1_u8 << (bits - 1));
                zeros
                    .iter_mut()
                    .zip(self.fields(words, row, ones))
                    .for_each(|(zero, it)| *zero = f32::from(it) - middle);
            }
        }
    }
}

impl QuantizedRows for Reader {
    fn read(&self, row: usize, into: &mut QuantizedRow) {
        let [scales, global_scale, zeros, negated_scales] = &mut into.factors;
        self.read_codes(row, &mut into.codes);
        self.read_scales(row, scales);
        self.read_zeros(row, zeros);
        global_scale.fill(self.global_scales[row / self.shape.outputs]);
        negated_scales.iter_mut().zip(scales).for_each(|(negated, scale)| *negated = -*scale);
    }
}

fn decode(kind: FactorType, bytes: &[u8]) -> f32 {
    kind.decode(bytes.iter().rfold(0, |bits, &byte| bits << 8 | u32::from(byte)))
}

/// Transposes each of `count` matrices that have `rows` rows, of values of `SIZE` bytes.
fn transposed<const SIZE: usize>(bytes: &[u8], count: usize, rows: usize) -> Bytes {
    /// Columns that are taken together, so that each cache line is fetched once.
    const STRIP: usize = 16;
    let values = bytes.as_chunks::<SIZE>().0;
    let (len, mut result) = (values.len() / count, vec![[0; SIZE]; values.len()]);
    for (from, to) in values.chunks(len).zip(result.chunks_mut(len)) {
        for (first, strip) in (0..).step_by(STRIP).zip(to.chunks_mut(STRIP * rows)) {
            for (row, values) in from.chunks(len / rows).enumerate() {
                strip[row..].iter_mut().step_by(rows).zip(&values[first..]).for_each(|(to, value)| *to = *value);
            }
        }
    }
    result.into_flattened().into()
}
