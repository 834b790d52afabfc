//! Puts a checkpoint's tensors on the device: matrices as bf16, vectors as f32.

use half::{bf16, f16};

use super::driver::{Memory, Result, Stream};
use crate::reference::sample::random;
use crate::{BackendError, Dtype, Tensor};

/// Rows of every buffer and matrix are a multiple of this many values, so that kernels move 16 bytes at a time.
pub(super) const ROW_MULTIPLE: usize = 8;
/// Bounds the host memory that converting a tensor takes.
const CONVERTED_BYTES: usize = 8 << 20;

/// `[outputs, inputs]`, with outputs of zeros added to reach a multiple of [`ROW_MULTIPLE`].
pub(super) struct Matrix {
    pub memory: Memory,
    pub outputs: usize,
    pub inputs: usize,
}

impl Matrix {
    /// With values between -1 and 1.
    pub fn random(stream: &Stream, rows: usize, columns: usize, seed: u64) -> Result<Self> {
        let value = |at: usize| bf16::from_f32(random(seed, 0, at as u32) as i16 as f32 / 32768.0).to_le_bytes();
        let values: Vec<_> = (0..rows * columns).map(value).collect();
        load_matrix(stream, &[Tensor { dtype: Dtype::Bf16, rows, columns, bytes: values.as_flattened() }])
    }
}

pub(super) fn load_matrix(stream: &Stream, parts: &[Tensor<'_>]) -> Result<Matrix> {
    let inputs = parts.first().map_or(0, |part| part.columns);
    if inputs == 0 || parts.iter().any(|part| part.columns != inputs) {
        return Err(BackendError::Unsupported("the parts of a matrix must have one width, above zero".to_owned()));
    }
    let outputs = parts.iter().map(|part| part.rows).sum::<usize>().next_multiple_of(ROW_MULTIPLE);
    let memory = Memory::new(&stream.context, 2 * outputs * inputs, "the weights")?;
    let mut filled = 0;
    let mut append = |bytes: &[u8]| {
        filled += bytes.len();
        stream.upload(memory.address().plus(filled - bytes.len()), bytes)
    };
    for part in parts {
        check_size(part)?;
        if part.dtype == Dtype::Bf16 {
            append(part.bytes)?;
            continue;
        }
        for piece in part.bytes.chunks(CONVERTED_BYTES) {
            let rounded: Vec<_> = values(part.dtype, piece).map(|x| bf16::from_f32(x).to_le_bytes()).collect();
            append(rounded.as_flattened())?;
        }
    }
    stream.zero(memory.address().plus(filled), memory.bytes - filled)?;
    Ok(Matrix { memory, outputs, inputs })
}

pub(super) fn load_vector(stream: &Stream, vector: Tensor<'_>) -> Result<Memory> {
    check_size(&vector)?;
    stream.constant(values(vector.dtype, vector.bytes).map(f32::to_bits), "the weights")
}

fn check_size(Tensor { dtype, rows, columns, bytes }: &Tensor<'_>) -> Result<()> {
    if bytes.len() == rows * columns * value_bytes(*dtype) {
        return Ok(());
    }
    Err(BackendError::Unsupported(format!(
        "a {rows} by {columns} tensor of {dtype:?} cannot have {} bytes",
        bytes.len()
    )))
}

pub(super) fn value_bytes(dtype: Dtype) -> usize {
    if dtype == Dtype::F32 { 4 } else { 2 }
}

pub(super) fn values(dtype: Dtype, bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.chunks_exact(value_bytes(dtype)).map(move |x| match dtype {
        Dtype::Bf16 => bf16::from_le_bytes([x[0], x[1]]).to_f32(),
        Dtype::F16 => f16::from_le_bytes([x[0], x[1]]).to_f32(),
        Dtype::F32 => f32::from_le_bytes([x[0], x[1], x[2], x[3]]),
    })
}
