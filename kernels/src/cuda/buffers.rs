//! The memory of a program's buffers. It never moves, so CUDA graphs can hold its addresses.

use baton_program::{BufferId, Dtype, Op, Precision, Program};

use super::driver::{Address, DeviceMemory, Result, Stream};
use super::matmul::READ_ROWS_MULTIPLE;
use super::weights::ROW_MULTIPLE;

/// Logits are made for this many rows at a time, so that scoring a prompt needs no more memory than decoding does.
pub(super) const SLAB_ROWS: usize = 256;

struct Rows {
    memory: DeviceMemory,
    rows: usize,
    /// Where each rank's columns start, and where the last one's end. A buffer that is not sharded has one part.
    edges: Vec<usize>,
    dtype: Dtype,
}

/// The program's buffers, under its own ids, and then those that kernels use inside an operation.
pub(super) struct Buffers {
    all: Vec<Rows>,
    /// The rows whose logits are being made, and those logits, padded to a multiple of 8. Both hold one slab.
    pub head_input: BufferId,
    pub logits: BufferId,
}

impl Buffers {
    pub fn new(stream: &Stream, program: &Program, max_rows: usize) -> Result<Self> {
        let mut all = Vec::new();
        let mut add = |rows: usize, edges: Vec<usize>, dtype: Dtype| -> Result<BufferId> {
            let bytes = rows.next_multiple_of(READ_ROWS_MULTIPLE) * edges[edges.len() - 1] * dtype.bytes();
            all.push(Rows { memory: stream.zeroed(bytes, "a batch's activations")?, rows, edges, dtype });
            Ok(BufferId(all.len() - 1))
        };
        for buffer in &program.buffers {
            let dtype = if buffer.precision == Precision::Full { Dtype::F32 } else { Dtype::Bf16 };
            add(max_rows, buffer.columns.edges().to_vec(), dtype)?;
        }
        let head_width = |op: &Op| if let &Op::Sample { input, .. } = op { program.width(input) } else { ROW_MULTIPLE };
        let (slab_rows, head_width) = (max_rows.min(SLAB_ROWS), program.ops.iter().map(head_width).max());
        let head_input = add(slab_rows, vec![0, head_width.unwrap_or(ROW_MULTIPLE)], Dtype::Bf16)?;
        let vocab = program.vocab.edges().iter().map(|edge| edge.next_multiple_of(ROW_MULTIPLE));
        let logits = add(slab_rows, vocab.collect(), Dtype::F32)?;
        Ok(Self { all, head_input, logits })
    }

    pub fn address(&self, buffer: BufferId) -> Address {
        self.all[buffer.0].memory.address()
    }

    pub fn rows(&self, buffer: BufferId) -> usize {
        self.all[buffer.0].rows
    }

    pub fn width(&self, buffer: BufferId) -> usize {
        self.all[buffer.0].edges.last().copied().unwrap_or(0)
    }

    /// Whether each rank of the stage computes only some of its columns.
    pub fn is_sharded(&self, buffer: BufferId) -> bool {
        self.all[buffer.0].edges.len() > 2
    }

    pub fn sharded(&self) -> impl Iterator<Item = BufferId> {
        (0..self.all.len()).map(BufferId).filter(|&buffer| self.is_sharded(buffer))
    }

    pub fn edge_bytes(&self, buffer: BufferId) -> impl Iterator<Item = usize> {
        let Rows { edges, dtype, .. } = &self.all[buffer.0];
        edges.iter().map(|edge| edge * dtype.bytes())
    }

    pub fn dtype(&self, buffer: BufferId) -> Dtype {
        self.all[buffer.0].dtype
    }

    pub fn read(&self, stream: &Stream, buffer: BufferId, rows: usize) -> Result<Vec<f32>> {
        let Rows { memory, dtype, .. } = &self.all[buffer.0];
        let mut bytes = vec![0; rows * self.width(buffer) * dtype.bytes()];
        assert!(bytes.len() <= memory.bytes, "{buffer:?} has fewer than {rows} rows");
        stream.download(&mut bytes, memory.address())?;
        Ok(dtype.decode(&bytes).collect())
    }

    pub fn write(&self, stream: &Stream, buffer: BufferId, values: &[f32]) -> Result<()> {
        let Rows { memory, dtype, .. } = &self.all[buffer.0];
        let bytes = dtype.encode(values.iter().copied());
        assert!(bytes.len() <= memory.bytes, "{buffer:?} has fewer than {} values", values.len());
        stream.upload(memory.address(), &bytes)
    }
}
