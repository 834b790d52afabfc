//! Puts a program's matrices on the device, as bf16.

use baton_program::{Dtype, Tensor};

use super::driver::{DeviceMemory, Result, Stream};
use crate::reference::sample::random;

/// Rows of every buffer and matrix are a multiple of this many values, so that kernels move 16 bytes at a time.
pub(super) const ROW_MULTIPLE: usize = 8;
/// Bounds the host memory that converting a tensor takes.
const CONVERTED_BYTES: usize = 8 << 20;

/// `[outputs, inputs]`, with outputs of zeros added to reach a multiple of [`ROW_MULTIPLE`].
pub(super) struct Matrix {
    pub memory: DeviceMemory,
    pub outputs: usize,
    pub inputs: usize,
}

impl Matrix {
    /// The rows of each of `parts` come after those of the one before.
    pub fn load(stream: &Stream, parts: &[Tensor]) -> Result<Self> {
        let (inputs, outputs) = (parts[0].columns(), parts.iter().map(Tensor::rows).sum::<usize>());
        let (outputs, row_bytes) = (outputs.next_multiple_of(ROW_MULTIPLE), inputs * Dtype::Bf16.bytes());
        let memory = DeviceMemory::new(&stream.context, outputs * row_bytes, "the weights")?;
        let (piece_rows, mut filled) = (CONVERTED_BYTES.div_ceil(row_bytes), 0);
        for part in parts {
            for first in (0..part.rows()).step_by(piece_rows) {
                let bytes = part.slice(first..part.rows().min(first + piece_rows)).bytes_as(Dtype::Bf16);
                stream.upload(memory.address().plus(filled), &bytes)?;
                filled += bytes.len();
            }
        }
        stream.zero(memory.address().plus(filled), memory.bytes - filled)?;
        Ok(Self { memory, outputs, inputs })
    }

    /// A matrix of random values between -1 and 1.
    pub fn random(stream: &Stream, rows: usize, columns: usize, seed: u64) -> Result<Self> {
        let values = (0..rows * columns).map(|at| random(seed, 0, at as u32) as i16 as f32 / 32768.0);
        Self::load(stream, &[Tensor::from_values(Dtype::Bf16, &[rows, columns], values)])
    }
}
