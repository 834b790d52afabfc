//! The buffers between the operations of a pass. They never move, so graphs can hold their addresses.

use half::bf16;

use super::driver::{Address, Memory, Result, Stream};
use super::weights::{ROW_MULTIPLE, value_bytes, values};
use crate::{Dtype, Shape};

/// Logits are made for this many picks at a time, so that scoring a prompt needs no more memory than decoding does.
const SLAB_ROWS: usize = 256;

/// A buffer of [`Forward`](crate::Forward), or one that an operation uses inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// f32.
    Residual,
    /// bf16.
    Normed,
    /// bf16.
    Qkv,
    /// bf16.
    Attended,
    /// bf16: a row's gates, then its ups.
    GateUp,
    /// bf16.
    Activated,
    /// f32.
    Delta,
    /// bf16: the rows of `Normed` for one slab of picks.
    Picked,
    /// f32: one slab, with rows padded to a multiple of 8.
    Logits,
}

struct Rows {
    memory: Memory,
    width: usize,
    dtype: Dtype,
}

pub(super) struct Buffers {
    all: Vec<Rows>,
    pub slab_rows: usize,
}

impl Buffers {
    pub fn new(stream: &Stream, shape: &Shape) -> Result<Self> {
        let (rows, slab_rows) = (shape.max_rows, shape.max_rows.min(SLAB_ROWS));
        // In the order of `Buffer`.
        let sizes = [
            (rows, shape.hidden, Dtype::F32),
            (rows, shape.hidden, Dtype::Bf16),
            (rows, (shape.heads + 2 * shape.kv_heads) * shape.head_dim, Dtype::Bf16),
            (rows, shape.heads * shape.head_dim, Dtype::Bf16),
            (rows, 2 * shape.intermediate, Dtype::Bf16),
            (rows, shape.intermediate, Dtype::Bf16),
            (rows, shape.hidden, Dtype::F32),
            (slab_rows, shape.hidden, Dtype::Bf16),
            (slab_rows, shape.vocab.next_multiple_of(ROW_MULTIPLE), Dtype::F32),
        ];
        let allocate = |(rows, width, dtype): (usize, usize, Dtype)| {
            Ok(Rows {
                memory: stream.zeroed(rows * width * value_bytes(dtype), "a batch's activations")?,
                width,
                dtype,
            })
        };
        Ok(Self { all: sizes.into_iter().map(allocate).collect::<Result<_>>()?, slab_rows })
    }

    pub fn address(&self, buffer: Buffer) -> Address {
        self.all[buffer as usize].memory.address()
    }

    pub fn width(&self, buffer: Buffer) -> usize {
        self.all[buffer as usize].width
    }

    pub fn is_f32(&self, buffer: Buffer) -> bool {
        self.all[buffer as usize].dtype == Dtype::F32
    }

    pub fn read(&self, stream: &Stream, buffer: Buffer, rows: usize) -> Result<Vec<f32>> {
        let Rows { memory, width, dtype } = &self.all[buffer as usize];
        let mut bytes = vec![0; rows * width * value_bytes(*dtype)];
        assert!(bytes.len() <= memory.bytes, "{buffer:?} has fewer than {rows} rows");
        stream.download(&mut bytes, memory.address())?;
        Ok(values(*dtype, &bytes).collect())
    }

    pub fn write(&self, stream: &Stream, buffer: Buffer, values: &[f32]) -> Result<()> {
        let bytes: Vec<u8> = if self.is_f32(buffer) {
            values.iter().flat_map(|x| x.to_le_bytes()).collect()
        } else {
            values.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect()
        };
        let memory = &self.all[buffer as usize].memory;
        assert!(bytes.len() <= memory.bytes, "{buffer:?} has fewer than {} values", values.len());
        stream.upload(memory.address(), &bytes)
    }
}
