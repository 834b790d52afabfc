//! How a checkpoint stores weights. Back ends read a [`Tensor`] only through its methods, and pack it as they like.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use half::{bf16, f16};

/// A type of float, stored little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

impl Dtype {
    /// Bytes in one value.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// The exact values that `bytes` hold.
    #[inline]
    pub fn decode(self, bytes: &[u8]) -> impl Iterator<Item = f32> {
        bytes.chunks_exact(self.bytes()).map(move |x| match self {
            Self::Bf16 => bf16::from_le_bytes([x[0], x[1]]).to_f32(),
            Self::F16 => f16::from_le_bytes([x[0], x[1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([x[0], x[1], x[2], x[3]]),
        })
    }

    /// The bytes of `values`, each rounded to the nearest value of this type, ties to even.
    #[inline]
    pub fn encode(self, values: impl Iterator<Item = f32>) -> Vec<u8> {
        match self {
            Self::Bf16 => values.flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
            Self::F16 => values.flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
            Self::F32 => values.flat_map(f32::to_le_bytes).collect(),
        }
    }
}

/// How the weights of a tensor are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    /// One float for each weight.
    Float(Dtype),
}

impl WeightFormat {
    /// Bytes in a row of `columns` weights.
    pub fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::Float(dtype) => columns * dtype.bytes(),
        }
    }

    /// The 16-bit type for a back end that can multiply by either. It holds the weights exactly, unless they are f32.
    pub fn half_type(self) -> Dtype {
        match self {
            Self::Float(Dtype::F16) => Dtype::F16,
            Self::Float(Dtype::Bf16 | Dtype::F32) => Dtype::Bf16,
        }
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(dtype) => write!(formatter, "{dtype:?}"),
        }
    }
}

/// A row-major matrix of weights, `[outputs, inputs]`. A vector is one column.
///
/// Clones and slices share its bytes. If those are a mapped file, dropping the last of them unmaps it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    format: WeightFormat,
    rows: usize,
    columns: usize,
    /// They may be unaligned.
    bytes: Bytes,
}

impl Tensor {
    /// The tensor of this shape that `bytes` hold. Dimensions after the first count as one. It panics if the sizes disagree.
    pub fn new(format: WeightFormat, shape: &[usize], bytes: Bytes) -> Self {
        let (rows, columns) = (shape.first().copied().unwrap_or(1), shape.iter().skip(1).product());
        assert_eq!(bytes.len(), rows * format.row_bytes(columns), "the bytes are not a {shape:?} tensor of {format:?}");
        Self { format, rows, columns, bytes }
    }

    /// The tensor of this shape that has `values`, rounded to `dtype`.
    pub fn from_values(dtype: Dtype, shape: &[usize], values: impl IntoIterator<Item = f32>) -> Self {
        Self::new(WeightFormat::Float(dtype), shape, dtype.encode(values.into_iter()).into())
    }

    /// How it is stored.
    pub fn format(&self) -> WeightFormat {
        self.format
    }

    /// A matrix's outputs, or a vector's length.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// A matrix's inputs.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Its values as one column. Nothing is copied.
    pub(crate) fn flattened(self) -> Self {
        Self { rows: self.rows * self.columns, columns: 1, ..self }
    }

    /// Some of its rows. Nothing is copied.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let row_bytes = self.format.row_bytes(self.columns);
        Self { rows: rows.len(), bytes: self.bytes.slice(rows.start * row_bytes..rows.end * row_bytes), ..*self }
    }

    /// Its row `index`, as a matrix of `rows` rows. Nothing is copied.
    pub(crate) fn entry(&self, index: usize, rows: usize) -> Self {
        Self::new(self.format, &[rows, self.columns / rows], self.slice(index..index + 1).bytes)
    }

    /// A copy of some of its `columns`, each as a row.
    pub(crate) fn columns_as_rows(&self, columns: impl ExactSizeIterator<Item = usize>) -> Self {
        let WeightFormat::Float(dtype) = self.format;
        let (shape, size) = ([columns.len(), self.rows], dtype.bytes());
        let mut bytes = Vec::with_capacity(shape[0] * shape[1] * size);
        for column in columns {
            self.bytes.chunks_exact(self.columns * size).for_each(|row| bytes.extend(&row[column * size..][..size]));
        }
        Self::new(self.format, &shape, bytes.into())
    }

    /// Its exact values, row by row.
    #[inline]
    pub fn values(&self) -> impl Iterator<Item = f32> {
        match self.format {
            WeightFormat::Float(dtype) => dtype.decode(&self.bytes),
        }
    }

    /// Its values rounded to `dtype`, as bytes. Nothing is copied if it is stored so.
    #[inline]
    pub fn bytes_as(&self, dtype: Dtype) -> Bytes {
        if self.format == WeightFormat::Float(dtype) { self.bytes.clone() } else { dtype.encode(self.values()).into() }
    }

    /// Fills `halves` with the weights of `row` from column `first` on, as the bits of its [`WeightFormat::half_type`].
    #[inline]
    pub fn read_halves(&self, row: usize, first: usize, halves: &mut [u16]) {
        let bytes = &self.bytes[row * self.format.row_bytes(self.columns) + self.format.row_bytes(first)..];
        match self.format {
            WeightFormat::Float(Dtype::F32) => {
                let round = |bytes| bf16::from_f32(f32::from_le_bytes(bytes)).to_bits();
                halves.iter_mut().zip(bytes.as_chunks().0).for_each(|(half, &bytes)| *half = round(bytes));
            }
            WeightFormat::Float(Dtype::Bf16 | Dtype::F16) => {
                halves.iter_mut().zip(bytes.as_chunks().0).for_each(|(half, &bytes)| *half = u16::from_le_bytes(bytes));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
