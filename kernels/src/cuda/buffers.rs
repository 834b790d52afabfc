//! The buffers between the operations of a pass. They never move, so graphs can hold their addresses.

use half::bf16;

use super::driver::{Address, Memory, Result, Stream};
use super::matmul::READ_ROWS_MULTIPLE;
use super::weights::{ROW_MULTIPLE, value_bytes, values};
use crate::{Dtype, Shape, Shard};

/// Logits are made for this many picks at a time, so that scoring a prompt needs no more memory than decoding does.
const SLAB_ROWS: usize = 256;

/// A buffer of [`Forward`](crate::Forward), or one that an operation uses inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// f32.
    Residual,
    /// bf16.
    Normed,
    /// bf16: this rank's heads.
    Qkv,
    /// bf16.
    Attended,
    /// bf16: this rank's gates of a row, then its ups.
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
    rows: usize,
    /// Where each rank's columns start, and where the last one's end. A buffer that is not gathered has one part.
    edges: Vec<usize>,
    dtype: Dtype,
}

pub(super) struct Buffers {
    all: Vec<Rows>,
    position: usize,
}

impl Buffers {
    pub fn new(stream: &Stream, shape: &Shape) -> Result<Self> {
        let (rows, slab_rows, own) = (shape.max_rows, shape.max_rows.min(SLAB_ROWS), shape.shard());
        let whole = |width| vec![0, width];
        let divided = |end: &dyn Fn(&Shard) -> usize| [0].into_iter().chain(shape.shards().iter().map(end)).collect();
        // In the order of `Buffer`.
        let sizes = [
            (rows, whole(shape.hidden), Dtype::F32),
            (rows, whole(shape.hidden), Dtype::Bf16),
            (rows, whole((own.heads.len() + 2 * own.kv_heads.len()) * shape.head_dim), Dtype::Bf16),
            (rows, divided(&|shard| shard.heads.end * shape.head_dim), Dtype::Bf16),
            (rows, whole(2 * own.intermediate.len()), Dtype::Bf16),
            (rows, divided(&|shard| shard.intermediate.end), Dtype::Bf16),
            (rows, divided(&|shard| shard.hidden.end), Dtype::F32),
            (slab_rows, whole(shape.hidden), Dtype::Bf16),
            (slab_rows, divided(&|shard| shard.vocab.end.next_multiple_of(ROW_MULTIPLE)), Dtype::F32),
        ];
        let allocate = |(rows, edges, dtype): (usize, Vec<usize>, Dtype)| {
            let bytes = rows.next_multiple_of(READ_ROWS_MULTIPLE) * edges[edges.len() - 1] * value_bytes(dtype);
            let memory = stream.zeroed(bytes, "a batch's activations")?;
            Ok(Rows { memory, rows, edges, dtype })
        };
        Ok(Self { all: sizes.into_iter().map(allocate).collect::<Result<_>>()?, position: shape.split.position() })
    }

    pub fn address(&self, buffer: Buffer) -> Address {
        self.all[buffer as usize].memory.address()
    }

    pub fn rows(&self, buffer: Buffer) -> usize {
        self.all[buffer as usize].rows
    }

    pub fn width(&self, buffer: Buffer) -> usize {
        self.all[buffer as usize].edges.last().copied().unwrap_or(0)
    }

    /// Whether each rank of the stage computes only some of its columns.
    pub fn is_divided(&self, buffer: Buffer) -> bool {
        self.all[buffer as usize].edges.len() > 2
    }

    /// Of the columns that this rank computes.
    pub fn own_width(&self, buffer: Buffer) -> usize {
        let edges = &self.all[buffer as usize].edges;
        if self.is_divided(buffer) { edges[self.position + 1] - edges[self.position] } else { self.width(buffer) }
    }

    pub fn edge_bytes(&self, buffer: Buffer) -> impl Iterator<Item = usize> {
        let Rows { edges, dtype, .. } = &self.all[buffer as usize];
        edges.iter().map(|edge| edge * value_bytes(*dtype))
    }

    pub fn is_f32(&self, buffer: Buffer) -> bool {
        self.all[buffer as usize].dtype == Dtype::F32
    }

    pub fn read(&self, stream: &Stream, buffer: Buffer, rows: usize) -> Result<Vec<f32>> {
        let Rows { memory, dtype, .. } = &self.all[buffer as usize];
        let mut bytes = vec![0; rows * self.width(buffer) * value_bytes(*dtype)];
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
