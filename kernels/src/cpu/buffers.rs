//! The memory of a program's buffers.

use std::ops::Index;

use baton_program::{BufferId, Precision, Program};

use super::memory::{BumpAllocator, Grid, SendPtr};
use super::operands::SPARE_ROWS;
use crate::BackendError;

/// Logits are made for as many rows at a time as fit in this.
const LOGITS_BYTES: usize = 12 << 20;

/// A buffer with room for the largest batch. A step's rows are packed at its start, so the rest is never touched.
#[derive(Clone, Copy)]
pub struct Buffer {
    base: SendPtr<f32>,
    pub width: usize,
    /// Whatever fills an operand rounds its values as [`operand`](crate::reference::operand) does.
    precision: Precision,
}

impl Buffer {
    /// Its layout in a step of `rows` rows: by block if it is the input of a product, and otherwise by row.
    pub fn grid(self, rows: usize) -> Grid {
        match self.precision {
            Precision::Operand => Grid::by_block(self.base, rows),
            Precision::Full | Precision::Intermediate => Grid::by_row(self.base, self.width),
        }
    }
}

/// The program's buffers, and those that kernels use inside an operation.
pub struct Buffers {
    named: Vec<Buffer>,
    max_rows: usize,
    /// The inputs of the product in progress, unless its matrix takes them plain.
    pub laid_out: Buffer,
    /// The rows whose logits are being made, and those logits. They hold a slab of `slab_rows` rows.
    pub head_input: Buffer,
    pub logits: Buffer,
    pub slab_rows: usize,
}

impl Buffers {
    pub fn new(program: &Program, max_rows: usize, memory: &mut BumpAllocator) -> Result<Self, BackendError> {
        let (vocab, widest_input) = (program.vocab.width(), program.matrices.iter().map(|spec| spec.inputs).max());
        let widest_input = widest_input.unwrap_or(0);
        let slab_rows = (LOGITS_BYTES / (size_of::<f32>() * vocab.max(widest_input))).clamp(1, max_rows);
        let mut buffer = |rows, width, precision| {
            memory.take(Grid::capacity(rows, width)).map(|base| Buffer { base, width, precision })
        };
        let named = program.buffers.iter().map(|named| buffer(max_rows, named.columns.width(), named.precision));
        Ok(Self {
            named: named.collect::<Result<_, _>>()?,
            laid_out: buffer(max_rows.saturating_add(SPARE_ROWS), widest_input, Precision::Operand)?,
            head_input: buffer(slab_rows, widest_input, Precision::Operand)?,
            logits: buffer(slab_rows, vocab, Precision::Full)?,
            slab_rows,
            max_rows,
        })
    }

    /// The values of a buffer in a step of `rows` rows.
    pub fn read(&self, id: BufferId, rows: usize) -> Vec<f32> {
        assert!(rows <= self.max_rows, "no step has {rows} rows");
        let (grid, mut values) = (self[id].grid(rows), vec![0.0; rows * self[id].width]);
        for (row, values) in values.chunks_exact_mut(self[id].width).enumerate() {
            // SAFETY: the buffer has the row, and a step runs only while its back end is borrowed mutably.
            unsafe { grid.read(row, 0, values) };
        }
        values
    }

    /// Fills a buffer for a step that has as many rows as `values`.
    pub fn write(&mut self, id: BufferId, values: &[f32]) {
        let (width, rows) = (self[id].width, values.len() / self[id].width);
        assert!(rows <= self.max_rows, "no step has {rows} rows");
        for (row, values) in values.chunks_exact(width).enumerate() {
            // SAFETY: as in `read`.
            unsafe {
                self[id].grid(rows).write(row, 0, values);
                self[id].grid(rows).pad(row, width);
            }
        }
    }
}

impl Index<BufferId> for Buffers {
    type Output = Buffer;

    fn index(&self, id: BufferId) -> &Buffer {
        &self.named[id.0]
    }
}
