//! One rank's forward pass, with everything that its operations refer to.

use std::cmp::Reverse;
use std::ops::Range;

use baton_hicache::CacheSpec;

use crate::{
    Buffer, BufferId, CacheGroup, Columns, MatrixSpec, Op, Rope, Split, Tensor, VectorSpec, WeightError, WeightSource,
};

/// One rank's forward pass. It is built once, from a model's config alone.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// The rank that it is for.
    pub split: Split,
    /// The logits of a row, and each rank's shard of them and of the embedding.
    pub vocab: Columns,
    /// The activations.
    pub buffers: Vec<Buffer>,
    /// The matrices to load.
    pub matrices: Vec<MatrixSpec>,
    /// The norm weights and biases to load.
    pub vectors: Vec<VectorSpec>,
    /// The rotary position embeddings.
    pub ropes: Vec<Rope>,
    /// The cache groups. The first keeps the whole context.
    pub caches: Vec<CacheGroup>,
    /// What a step runs, in order.
    pub ops: Vec<Op>,
}

impl Program {
    /// Values in a whole row of `buffer`.
    pub fn width(&self, buffer: BufferId) -> usize {
        self.buffers[buffer.0].columns.width()
    }

    /// The columns of `buffer` that this rank computes.
    pub fn own_columns(&self, buffer: BufferId) -> Range<usize> {
        self.buffers[buffer.0].columns.shard(self.split.position())
    }

    /// The tokens whose embeddings and logits this rank has.
    pub fn own_vocab(&self) -> Range<usize> {
        self.vocab.shard(self.split.position())
    }

    /// This rank's cache groups, if a page holds `page_tokens` tokens.
    pub fn cache_specs(&self, page_tokens: usize) -> Vec<CacheSpec> {
        self.caches.iter().map(|group| group.spec(page_tokens)).collect()
    }

    /// Has `load` make each matrix from its parts, and returns them in the order of [`matrices`](Self::matrices).
    ///
    /// A tensor is in memory twice while it is loaded, so the largest go first, when little else is there.
    pub fn load_matrices<M, E: From<WeightError>>(
        &self,
        source: &dyn WeightSource,
        mut load: impl FnMut(&MatrixSpec, &[Tensor]) -> Result<M, E>,
    ) -> Result<Vec<M>, E> {
        let largest = self.matrices.iter().map(MatrixSpec::weights).max();
        let mut order: Vec<_> = self.matrices.iter().enumerate().collect();
        order.sort_by_key(|(_, spec)| Reverse(Some(spec.weights()) == largest));
        let mut loaded = Vec::new();
        for (index, spec) in order {
            loaded.push((index, load(spec, &spec.read(source)?)?));
        }
        loaded.sort_by_key(|&(index, _)| index);
        Ok(loaded.into_iter().map(|(_, matrix)| matrix).collect())
    }

    /// The values of each of [`vectors`](Self::vectors).
    pub fn load_vectors(&self, source: &dyn WeightSource) -> Result<Vec<Vec<f32>>, WeightError> {
        self.vectors.iter().map(|spec| spec.read(source)).collect()
    }

    /// The name and shape of each tensor that it reads.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, Vec<usize>)> {
        let matrices = self.matrices.iter().flat_map(|spec| spec.parts.iter().map(|part| (part, Some(spec.inputs))));
        let vectors = self.vectors.iter().flat_map(|spec| spec.parts.iter().map(|part| (part, None)));
        matrices.chain(vectors).map(|(part, inputs)| (&*part.name, part.shape(inputs)))
    }
}
