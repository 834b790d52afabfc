//! One rank's forward pass, with everything that its operations refer to.

use std::cmp::Reverse;
use std::ops::Range;

use baton_hicache::CacheSpec;

use crate::{
    Buffer, BufferId, CacheGroup, CacheKind, Columns, Kept, KvType, MatrixSpec, Op, Quantization, Quantizer, Rope,
    Split, Tensor, VectorSpec, WeightError, WeightSource,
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

    /// The buffer of the final hidden states, from which logits are made. Only the last pipeline stage has one.
    pub fn hidden_states(&self) -> Option<BufferId> {
        if let Some(&Op::Sample { input, .. }) = self.ops.last() { Some(input) } else { None }
    }

    /// The same program, which makes the final hidden state of every row, even if nobody wants its logits.
    pub fn with_all_hidden_states(mut self) -> Self {
        self.ops.retain(|op| !matches!(op, Op::KeepLogitsRows(_)));
        self
    }

    /// The same program, with its keys, values and latents kept as `kv_type`.
    ///
    /// An indexer's keys stay bf16, because a small error in them changes which tokens are attended to at all. A
    /// recurrent state stays f32, because its errors would add up.
    pub fn with_kv_type(mut self, kv_type: KvType) -> Self {
        let takes_it =
            |group: &&mut CacheGroup| matches!(group.kind, CacheKind::KeysAndValues | CacheKind::Latent { .. });
        self.caches.iter_mut().filter(takes_it).for_each(|group| group.kv_type = kv_type);
        self
    }

    /// This rank's cache groups, if a page holds `page_tokens` tokens.
    pub fn cache_specs(&self, page_tokens: usize) -> Vec<CacheSpec> {
        self.caches.iter().map(|group| group.spec(page_tokens)).collect()
    }

    /// Has its matrices quantized as they are loaded, but for the sensitive ones. Embeddings and the head keep at
    /// least 6 bits.
    pub fn quantize(&mut self, quantizer: Quantizer) {
        let vocabulary = |op: &Op| match *op {
            Op::Embed { table: matrix, .. } | Op::Sample { head: matrix, .. } => Some(matrix.0),
            _ => None,
        };
        let vocabularies: Vec<_> = self.ops.iter().filter_map(vocabulary).collect();
        for (index, spec) in self.matrices.iter_mut().enumerate() {
            let kept =
                Kept::Quantized(if vocabularies.contains(&index) { quantizer.for_vocabulary() } else { quantizer });
            spec.parts.iter_mut().filter(|part| part.kept == Kept::Floats).for_each(|part| part.kept = kept);
        }
    }

    /// Notes which matrices the checkpoint has quantized, so that [`weight_bytes`](Self::weight_bytes) counts them so.
    /// `stored` gets a tensor's name and shape.
    pub fn note_stored(&mut self, stored: impl Fn(&str, &[usize]) -> Option<Quantization>) {
        for MatrixSpec { parts, inputs, .. } in &mut self.matrices {
            // A transposed matrix is widened.
            for part in parts.iter_mut().filter(|part| part.transposed.is_none()) {
                part.kept = stored(&part.name, &part.shape(Some(*inputs))).map_or(part.kept, Kept::Stored);
            }
        }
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
            loaded.push((index, spec.load(source, |parts| load(spec, parts))?));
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
