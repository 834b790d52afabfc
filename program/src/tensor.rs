//! A tensor of weights. Back ends read it only through its methods, and pack it as they like.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use half::bf16;

use crate::{Dtype, Quantization, QuantizedRow, QuantizedRows, WeightFormat};

/// A matrix of weights, `[outputs, inputs]`. A vector is one column.
///
/// Clones and slices share its bytes. If those are a mapped file, dropping the last of them unmaps it.
#[derive(Clone)]
pub struct Tensor {
    rows: usize,
    columns: usize,
    storage: Storage,
}

#[derive(Clone)]
enum Storage {
    /// Row after row. They may be unaligned.
    Floats(Dtype, Bytes),
    Quantized(Quantization, Arc<dyn QuantizedRows>),
}

impl Tensor {
    /// The tensor of this shape that `bytes` hold. Dimensions after the first count as one. It panics if the sizes disagree.
    pub fn new(dtype: Dtype, shape: &[usize], bytes: Bytes) -> Self {
        let (rows, columns) = (shape.first().copied().unwrap_or(1), shape.iter().skip(1).product());
        assert_eq!(bytes.len(), rows * columns * dtype.bytes(), "the bytes are not a {shape:?} tensor of {dtype:?}");
        Self { rows, columns, storage: Storage::Floats(dtype, bytes) }
    }

    /// The tensor of this shape that has `values`, rounded to `dtype`.
    pub fn from_values(dtype: Dtype, shape: &[usize], values: impl IntoIterator<Item = f32>) -> Self {
        Self::new(dtype, shape, dtype.encode(values.into_iter()).into())
    }

    /// The matrix whose rows `source` reads when they are needed.
    ///
    /// Its rows are always outputs and its columns inputs, even if the checkpoint's floats would be transposed. The rows of
    /// stacked experts follow each other.
    pub fn quantized(
        quantization: Quantization,
        [rows, columns]: [usize; 2],
        source: impl QuantizedRows + 'static,
    ) -> Self {
        assert!(quantization.is_valid(), "no back end takes {quantization:?}");
        Self { rows, columns, storage: Storage::Quantized(quantization, Arc::new(source)) }
    }

    /// How it is stored.
    pub fn format(&self) -> WeightFormat {
        match self.storage {
            Storage::Floats(dtype, _) => WeightFormat::Float(dtype),
            Storage::Quantized(quantization, _) => WeightFormat::Quantized(quantization),
        }
    }

    /// A matrix's outputs, or a vector's length.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// A matrix's inputs.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Its values as one column. Floats are not copied.
    pub(crate) fn flattened(self) -> Self {
        Self { rows: self.rows * self.columns, columns: 1, ..self.dequantized(Dtype::F32) }
    }

    /// Some of its rows. Nothing is copied.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let Storage::Floats(dtype, ref bytes) = self.storage else {
            return self.select_rows(rows.len(), move |row| rows.start + row);
        };
        let row_bytes = self.columns * dtype.bytes();
        Self::new(dtype, &[rows.len(), self.columns], bytes.slice(rows.start * row_bytes..rows.end * row_bytes))
    }

    /// Some of its columns. Floats are copied. Of a quantized tensor, the first must start a block.
    pub fn slice_columns(&self, columns: Range<usize>) -> Self {
        let shape = [self.rows, columns.len()];
        match self.storage {
            Storage::Floats(dtype, ref bytes) => {
                let kept = columns.start * dtype.bytes()..columns.end * dtype.bytes();
                let rows = Vec::from_iter(bytes.chunks(self.columns * dtype.bytes()).map(|row| &row[kept.clone()]));
                Self::new(dtype, &shape, rows.concat().into())
            }
            Storage::Quantized(quantization, _) => {
                let whole = self.clone();
                let read = move |row: usize, into: &mut QuantizedRow| {
                    let mut all = QuantizedRow::new(quantization, whole.columns);
                    whole.read_quantized(row, &mut all);
                    into.copy_columns(&all, columns.start);
                };
                Self::quantized(quantization.starting_at(columns.start), shape, read)
            }
        }
    }

    /// The matrix of `count` rows whose row `r` is this one's row `source(r)`. Floats are copied.
    pub fn select_rows(&self, count: usize, source: impl Fn(usize) -> usize + Send + Sync + 'static) -> Self {
        match self.storage {
            Storage::Floats(dtype, ref bytes) => {
                let row_bytes = self.columns * dtype.bytes();
                let rows: Vec<_> = (0..count).map(|row| &bytes[source(row) * row_bytes..][..row_bytes]).collect();
                Self::new(dtype, &[count, self.columns], rows.concat().into())
            }
            Storage::Quantized(quantization, _) => {
                let whole = self.clone();
                let read = move |row: usize, into: &mut QuantizedRow| whole.read_quantized(source(row), into);
                Self::quantized(quantization, [count, self.columns], read)
            }
        }
    }

    /// The same tensor, which calls `spoil` for a weight or a scale that is not finite. Floats are checked at once, and
    /// quantized rows as they are read.
    pub(crate) fn checked(self, spoil: impl Fn() + Send + Sync + 'static) -> Self {
        match self.storage {
            Storage::Floats(dtype, ref bytes) => {
                if !dtype.are_finite(bytes) {
                    spoil();
                }
                self
            }
            Storage::Quantized(quantization, _) => {
                Self::quantized(quantization, [self.rows, self.columns], move |row: usize, into: &mut QuantizedRow| {
                    self.read_quantized(row, into);
                    if !into.factors.iter().flatten().fold(true, |all, factor| all & factor.is_finite()) {
                        spoil();
                    }
                })
            }
        }
    }

    /// Row `index` of a tensor of floats, as a matrix of `rows` rows. Nothing is copied.
    pub(crate) fn entry(&self, index: usize, rows: usize) -> Self {
        Self { rows, columns: self.columns / rows, ..self.slice(index..index + 1) }
    }

    /// A copy of some of its `columns`, each as a row. Scales run along rows, so quantized weights become bf16.
    pub fn columns_as_rows(&self, columns: impl ExactSizeIterator<Item = usize>) -> Self {
        let Storage::Floats(dtype, ref floats) = self.storage else {
            return self.dequantized(Dtype::Bf16).columns_as_rows(columns);
        };
        let (shape, size) = ([columns.len(), self.rows], dtype.bytes());
        let mut bytes = Vec::with_capacity(shape[0] * shape[1] * size);
        for column in columns {
            floats.chunks_exact(self.columns * size).for_each(|row| bytes.extend(&row[column * size..][..size]));
        }
        Self::new(dtype, &shape, bytes.into())
    }

    /// A copy in `dtype` if it is quantized, and otherwise itself.
    pub fn dequantized(&self, dtype: Dtype) -> Self {
        match self.storage {
            Storage::Floats(..) => self.clone(),
            Storage::Quantized(..) => Self::from_values(dtype, &[self.rows, self.columns], self.values()),
        }
    }

    /// Its values, row by row. Those of floats are exact.
    #[inline]
    pub fn values(&self) -> impl Iterator<Item = f32> {
        let (floats, quantized) = match self.storage {
            Storage::Floats(dtype, ref bytes) => (Some(dtype.decode(bytes)), None),
            Storage::Quantized(quantization, _) => {
                let mut row = QuantizedRow::new(quantization, self.columns);
                let values = (0..self.rows).flat_map(move |index| {
                    self.read_quantized(index, &mut row);
                    row.values().collect::<Vec<_>>()
                });
                (None, Some(values))
            }
        };
        floats.into_iter().flatten().chain(quantized.into_iter().flatten())
    }

    /// Its values rounded to `dtype`, as bytes. Nothing is copied if it is stored so.
    #[inline]
    pub fn bytes_as(&self, dtype: Dtype) -> Bytes {
        match self.storage {
            Storage::Floats(stored, ref bytes) if stored == dtype => bytes.clone(),
            Storage::Floats(stored, ref bytes) => dtype.encode(stored.decode(bytes)).into(),
            Storage::Quantized(..) => dtype.encode(self.values()).into(),
        }
    }

    /// Fills `halves` with the floats of `row` from column `first` on, as the bits of its [`WeightFormat::half_type`].
    #[inline]
    pub fn read_halves(&self, row: usize, first: usize, halves: &mut [u16]) {
        let Storage::Floats(dtype, ref bytes) = self.storage else { panic!("the tensor is quantized") };
        let bytes = &bytes[(row * self.columns + first) * dtype.bytes()..];
        match dtype {
            Dtype::F32 => {
                let round = |bytes| bf16::from_f32(f32::from_le_bytes(bytes)).to_bits();
                halves.iter_mut().zip(bytes.as_chunks().0).for_each(|(half, &bytes)| *half = round(bytes));
            }
            Dtype::Bf16 | Dtype::F16 => {
                halves.iter_mut().zip(bytes.as_chunks().0).for_each(|(half, &bytes)| *half = u16::from_le_bytes(bytes));
            }
        }
    }

    /// Reads a row of a quantized tensor. `into` must have been made for its quantization and its columns.
    pub fn read_quantized(&self, row: usize, into: &mut QuantizedRow) {
        let Storage::Quantized(_, ref source) = self.storage else { panic!("the tensor is not quantized") };
        assert!(row < self.rows && into.codes.len() == self.columns);
        source.read(row, into);
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.format(), self.rows, self.columns) == (other.format(), other.rows, other.columns)
            && match (&self.storage, &other.storage) {
                (Storage::Floats(_, own), Storage::Floats(_, others)) => own == others,
                _ => self.values().map(f32::to_bits).eq(other.values().map(f32::to_bits)),
            }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} [{}, {}]", self.format(), self.rows, self.columns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn some_columns_of_a_quantized_tensor_keep_their_weights_though_they_start_inside_a_run() {
        let values = (0..3 * 768).map(|at| (at * at % 97) as f32 * (1 + at / 32 % 5) as f32 - 40.0);
        let floats = Tensor::from_values(Dtype::F32, &[3, 768], values);
        for whole in
            crate::Quantizer::NAMED.map(|quantizer| quantizer.apply(floats.clone())).into_iter().chain([floats])
        {
            let weights: Vec<f32> = whole.values().collect();
            for columns in [0..40, 96..416, 384..768, 512..760] {
                let expected = weights.chunks(768).flat_map(|row| &row[columns.clone()]).copied();
                assert!(whole.slice_columns(columns.clone()).values().eq(expected), "{whole:?}, {columns:?}");
            }
        }
    }

    #[test]
    fn every_way_of_reading_some_rows_gives_the_same_weights() {
        let values = [1.0, -2.5, 0.375, 3.0, 1.001, -96.0];
        for dtype in [Dtype::Bf16, Dtype::F16, Dtype::F32] {
            let last_row = Tensor::from_values(dtype, &[2, 3], values).slice(1..2);
            let exact: Vec<f32> = last_row.values().collect();
            assert_eq!(exact, dtype.decode(&dtype.encode(values[3..].iter().copied())).collect::<Vec<_>>());
            assert_eq!(last_row.bytes_as(Dtype::Bf16), Dtype::Bf16.encode([3.0, 1.0, -96.0].into_iter()));
            let mut halves = [0; 2];
            last_row.read_halves(0, 1, &mut halves);
            let expected = last_row.format().half_type().encode(exact[1..].iter().copied());
            assert_eq!(halves.map(u16::to_le_bytes).as_flattened(), expected, "{dtype:?}");
        }
    }
}
