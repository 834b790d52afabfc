//! The buffers of a forward pass.

use super::memory::{Address, Grid, Memory};
use super::pairs::SPARE_ROWS;
use crate::{BackendError, Shape};

/// Logits are made for as many picks at a time as fit in this.
const LOGITS_BYTES: usize = 12 << 20;

/// A buffer for the most rows. A step's rows are packed at its start, so the rest is never touched.
#[derive(Clone, Copy)]
pub struct Buffer {
    base: Address<f32>,
    pub width: usize,
}

impl Buffer {
    pub fn by_row(self) -> Grid {
        Grid::by_row(self.base, self.width)
    }

    pub fn by_block(self, rows: usize) -> Grid {
        Grid::by_block(self.base, rows)
    }
}

/// The buffers that [`Forward`] names, and those of a slab of picks. Whatever fills one that is the input of a product
/// rounds its values to [operands](crate::reference::operand).
#[derive(Clone, Copy)]
pub struct Buffers {
    pub residual: Buffer,
    pub normed: Buffer,
    pub qkv: Buffer,
    pub attended: Buffer,
    pub activated: Buffer,
    pub delta: Buffer,
    /// The inputs of the product in progress, if its matrix is paired.
    pub pairs: Buffer,
    pub picked: Buffer,
    pub logits: Buffer,
    pub slab_rows: usize,
}

impl Buffers {
    pub fn new(shape: &Shape, memory: &mut Memory) -> Result<Self, BackendError> {
        let &Shape { hidden, intermediate, heads, head_dim, vocab, max_rows, .. } = shape;
        let own = shape.shard();
        let slab_rows = (LOGITS_BYTES / (size_of::<f32>() * vocab.max(hidden))).clamp(1, max_rows);
        let mut buffer = |rows, width| memory.take(Grid::capacity(rows, width)).map(|base| Buffer { base, width });
        Ok(Self {
            residual: buffer(max_rows, hidden)?,
            normed: buffer(max_rows, hidden)?,
            qkv: buffer(max_rows, (own.heads.len() + 2 * own.kv_heads.len()) * head_dim)?,
            attended: buffer(max_rows, heads * head_dim)?,
            activated: buffer(max_rows, intermediate)?,
            delta: buffer(max_rows, hidden)?,
            pairs: buffer(max_rows.saturating_add(SPARE_ROWS), hidden.max(intermediate).max(heads * head_dim))?,
            picked: buffer(slab_rows, hidden)?,
            logits: buffer(slab_rows, vocab)?,
            slab_rows,
        })
    }
}
