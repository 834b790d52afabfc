//! A tensor as a family reads it: one of the file's, with what the converter did to it undone.

use std::ops::Range;

use baton_program::{Dtype, Factor, QUANTIZED_BLOCK, Quantization, QuantizedRow, Tensor, WeightFormat};
use bytes::Bytes;

use super::header::Stored;
use super::types::TensorType;

#[derive(Debug)]
pub(super) struct View {
    pub stored: Stored,
    steps: Vec<Step>,
    /// It has no dimensions of 1, which the converter and the quantizer add and drop.
    pub shape: Vec<usize>,
}

#[derive(Clone, Debug)]
pub(super) enum Step {
    /// Cuts the rows into this many equal shares, and keeps some.
    Shares(Range<usize>, usize),
    SwapRows(Swap),
    SwapColumns(Swap),
    /// Makes each value f32, and applies a function to it.
    Map(fn(f32) -> f32),
}

/// After `skip` items, each group is stored as `[b, a, run]`, and is wanted as `[a, b, run]`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Swap {
    pub skip: usize,
    pub a: usize,
    pub b: usize,
    pub run: usize,
}

impl Swap {
    fn fits(self, count: usize) -> bool {
        count.checked_sub(self.skip).is_some_and(|rest| rest.is_multiple_of(self.a * self.b * self.run))
    }

    fn is_identity(self) -> bool {
        self.a == 1 || self.b == 1
    }

    /// Where the item `index` is stored.
    fn source(self, index: usize) -> usize {
        let Self { skip, a, b, run } = self;
        let Some(index) = index.checked_sub(skip) else { return index };
        let (group, cell) = (index / run / (a * b), index / run % (a * b));
        skip + (group * a * b + cell % b * a + cell / b) * run + index % run
    }

    /// The quantization of swapped columns, if they move in whole blocks. A factor then holds within one run.
    fn of_columns(self, quantization: Quantization) -> Option<Quantization> {
        let longest = 1 << (self.run | self.skip).trailing_zeros();
        let narrow = |(fine, coarse): (Factor, Option<Factor>)| {
            (fine, coarse.map(|coarse| Factor { span: coarse.span.min(longest), ..coarse }))
        };
        let (scale, offset) = (narrow(quantization.scale), quantization.offset.map(narrow));
        (longest >= QUANTIZED_BLOCK).then_some(Quantization { scale, offset, ..quantization })
    }
}

impl View {
    /// `None` if the steps do not fit the tensor's shape.
    pub fn new(stored: Stored, steps: &[Step]) -> Option<Self> {
        let [mut rows, columns] = grid(&stored);
        let mut steps = steps.to_vec();
        steps.retain(|step| !matches!(step, Step::SwapRows(swap) | Step::SwapColumns(swap) if swap.is_identity()));
        for step in &steps {
            match step {
                Step::Shares(kept, all) if rows.is_multiple_of(*all) => rows = rows / all * kept.len(),
                Step::SwapRows(swap) if swap.fits(rows) => {}
                Step::SwapColumns(swap) if swap.fits(columns) => {}
                Step::Map(_) => {}
                _ => return None,
            }
        }
        Some(Self { stored, steps, shape: squeezed(&[rows, columns]) })
    }

    /// How it is stored, if it has this shape. Only a matrix stays quantized.
    pub fn format(&self, shape: &[usize]) -> Option<WeightFormat> {
        let floats = WeightFormat::Float(Dtype::F32);
        let format = self.steps.iter().fold(self.stored.kind.format(), |format, step| match (step, format) {
            (Step::Map(_), _) => floats,
            (Step::SwapColumns(swap), WeightFormat::Quantized(quantization)) => {
                swap.of_columns(quantization).map_or(floats, WeightFormat::Quantized)
            }
            _ => format,
        });
        let is_matrix = shape.len() == 2 && shape[1] == grid(&self.stored)[1];
        (squeezed(shape) == self.shape).then_some(if is_matrix || format.quantization().is_none() {
            format
        } else {
            floats
        })
    }

    /// The tensor, for a `shape` that has `format`. `bytes` are those of the stored tensor.
    pub fn read(&self, bytes: Bytes, shape: &[usize], format: WeightFormat) -> Tensor {
        let [rows, columns] = grid(&self.stored);
        let stored = match self.stored.kind {
            TensorType::Floats(dtype) => Tensor::new(dtype, &[rows, columns], bytes),
            TensorType::Blocks(quantization, block) => {
                let len = bytes.len() / rows;
                let read = move |row: usize, into: &mut QuantizedRow| (block.read)(&bytes[row * len..][..len], into);
                Tensor::quantized(quantization, [rows, columns], read)
            }
        };
        let tensor = self.steps.iter().fold(stored, |tensor, step| match *step {
            Step::Shares(ref kept, all) => {
                tensor.slice(tensor.rows() / all * kept.start..tensor.rows() / all * kept.end)
            }
            Step::SwapRows(swap) => tensor.select_rows(tensor.rows(), move |row| swap.source(row)),
            Step::SwapColumns(swap) => swap_columns(tensor, swap),
            Step::Map(map) => Tensor::from_values(Dtype::F32, &[tensor.rows(), columns], tensor.values().map(map)),
        });
        match format {
            WeightFormat::Float(dtype) => Tensor::new(dtype, shape, tensor.bytes_as(dtype)),
            WeightFormat::Quantized(_) => tensor,
        }
    }
}

fn squeezed(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}

/// Its rows and columns. A vector of floats is one column.
fn grid(stored: &Stored) -> [usize; 2] {
    let columns = match (&squeezed(&stored.shape)[..], stored.kind) {
        ([] | [_], TensorType::Floats(_)) => 1,
        (shape, _) => shape[shape.len() - 1],
    };
    [stored.shape.iter().product::<usize>() / columns, columns]
}

fn swap_columns(tensor: Tensor, swap: Swap) -> Tensor {
    let shape @ [_, columns] = [tensor.rows(), tensor.columns()];
    let Some((stored, swapped)) = tensor.format().quantization().and_then(|it| Some((it, swap.of_columns(it)?))) else {
        let dtype = if let WeightFormat::Float(dtype) = tensor.format() { dtype } else { Dtype::F32 };
        let (bytes, size) = (tensor.bytes_as(dtype), dtype.bytes());
        let sources: Vec<_> = (0..columns).step_by(swap.run).map(|column| swap.source(column) * size).collect();
        let rows = bytes.chunks_exact(columns * size);
        let runs: Vec<_> = rows.flat_map(|row| sources.iter().map(move |&at| &row[at..][..swap.run * size])).collect();
        return Tensor::new(dtype, &shape, runs.concat().into());
    };
    Tensor::quantized(swapped, shape, move |index: usize, into: &mut QuantizedRow| {
        let mut row = QuantizedRow::new(stored, columns);
        tensor.read_quantized(index, &mut row);
        for (run, codes) in into.codes.chunks_exact_mut(swap.run).enumerate() {
            codes.copy_from_slice(&row.codes[swap.source(run * swap.run)..][..swap.run]);
        }
        for (factor, spans) in stored.factors().into_iter().zip(swapped.factors()).enumerate() {
            let (Some(from), Some(to)) = spans else { continue };
            for (run, value) in into.factors[factor].iter_mut().enumerate() {
                *value = row.factors[factor][swap.source(run * to.span) / from.span];
            }
        }
    })
}
