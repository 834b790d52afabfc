//! The activations that pass between operations.

use std::ops::Range;

use crate::Split;

/// An index into [`Program::buffers`](crate::Program::buffers).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(pub usize);

/// A row of values for each token of a step. All layers use the same buffers in turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// For messages and tests.
    pub name: &'static str,
    /// How exactly it keeps its values.
    pub precision: Precision,
    /// Its width, and which rank computes which columns.
    pub columns: Columns,
}

/// How exactly a buffer keeps its values. This is part of a back end's numerics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// f32 on every back end: the residual stream, and what is added to it unless ranks all-reduce that.
    Full,
    /// The output of a matrix product that is transformed further, such as Q, K and V. It is f32 on a CPU and bf16 on a GPU.
    Intermediate,
    /// The input of a matrix product. Whatever writes it rounds it to bf16.
    Operand,
}

/// The columns of a row, and how the ranks of a pipeline stage share out the work of computing them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Columns {
    /// Where each rank's shard starts, and where the last one ends.
    edges: Vec<usize>,
}

impl Columns {
    /// Every rank computes all `width` columns.
    pub fn replicated(width: usize) -> Self {
        Self { edges: vec![0, width] }
    }

    /// Each rank in the stage of `split` computes the columns `shard(rank)`. The shards must follow each other from 0.
    pub fn sharded(split: Split, shard: impl Fn(Split) -> Range<usize>) -> Self {
        Self { edges: [0].into_iter().chain(split.peers().map(|peer| shard(peer).end)).collect() }
    }

    /// Values in a whole row.
    pub fn width(&self) -> usize {
        self.edges[self.edges.len() - 1]
    }

    /// Whether a rank computes only some of the columns, so that a row is whole only after a gather.
    pub fn is_sharded(&self) -> bool {
        self.edges.len() > 2
    }

    /// The columns that the rank at `position` in its stage computes.
    pub fn shard(&self, position: usize) -> Range<usize> {
        if self.is_sharded() { self.edges[position]..self.edges[position + 1] } else { 0..self.width() }
    }

    /// Where each shard starts, and where the last one ends.
    pub fn edges(&self) -> &[usize] {
        &self.edges
    }
}
