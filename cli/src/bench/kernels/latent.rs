//! Times latent attention, sparse attention and its indexer, on the heads of DeepSeek-V3 and V3.2.

use std::ops::Range;
use std::path::Path;

use baton_batch::{Batch, Chunk, Input};
use baton_checkpoint::Object;
use baton_hicache::PageId;
use baton_kernels::{Backend, BackendError, Capacity};
use baton_models::Architecture;
use baton_program::{Op, Program};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use serde_json::json;

use super::cases::{Cost, Workload};
use super::report::{Operands, Row};
use super::rig::{median_seconds, run_steps};

const VOCAB: usize = 8191;
/// A chunk is this many times shorter than the workload's, because a token takes so much more arithmetic.
const SHORTER: usize = 8;

#[derive(Clone, Copy)]
struct Shape {
    /// There are enough that a layer's matrices and pages have left the caches before its next turn.
    layers: usize,
    heads: usize,
    rank: usize,
    rope_dim: usize,
    /// Both `qk_nope_head_dim` and `v_head_dim`, and the indexer's head size.
    head_dim: usize,
    index_heads: usize,
    top_k: usize,
}

const DEEPSEEK: Shape =
    Shape { layers: 8, heads: 128, rank: 512, rope_dim: 64, head_dim: 128, index_heads: 64, top_k: 2048 };
const SMALL: Shape = Shape { layers: 1, heads: 2, rank: 32, rope_dim: 32, head_dim: 32, index_heads: 8, top_k: 16 };

#[derive(Clone, Copy)]
enum Kernel {
    /// The two products with each head's own matrix, before attention and after it.
    Absorb,
    Dense,
    Sparse,
    Indexer,
}

impl Kernel {
    fn name(self) -> &'static str {
        match self {
            Self::Absorb => "latent_matmuls",
            Self::Dense => "latent_attention",
            Self::Sparse => "sparse_attention",
            Self::Indexer => "sparse_indexer",
        }
    }

    fn has(self, op: &Op) -> bool {
        match self {
            Self::Absorb => matches!(op, Op::HeadLinear(_)),
            Self::Dense | Self::Sparse => matches!(op, Op::LatentAttend(_)),
            Self::Indexer => matches!(op, Op::IndexTopK(_)),
        }
    }
}

impl Shape {
    /// These heads in a model that is otherwise tiny.
    fn program(&self, is_sparse: bool) -> Program {
        let config = json!({
            "model_type": if is_sparse { "deepseek_v32" } else { "deepseek_v3" }, "hidden_size": 64,
            "intermediate_size": 64, "vocab_size": VOCAB, "q_lora_rank": 64, "num_hidden_layers": self.layers,
            "first_k_dense_replace": self.layers, "num_attention_heads": self.heads, "kv_lora_rank": self.rank,
            "qk_rope_head_dim": self.rope_dim, "qk_nope_head_dim": self.head_dim, "v_head_dim": self.head_dim,
            "index_n_heads": self.index_heads, "index_head_dim": self.head_dim, "index_topk": is_sparse.then_some(self.top_k),
        });
        let architecture = Object::parse(Path::new("DeepSeek"), &config.to_string()).and_then(Architecture::read);
        architecture.expect("the family takes these sizes").whole().clone()
    }

    /// A cached value takes 2 bytes, a weight `weight_bytes`, and an activation `value_bytes`.
    fn cost(
        &self,
        kernel: Kernel,
        [sequences, tokens, context]: [usize; 3],
        weight_bytes: f64,
        value_bytes: usize,
    ) -> Cost {
        let (&Self { heads, rank, rope_dim, head_dim, index_heads, top_k, .. }, rows) = (self, sequences * tokens);
        let seen = |most: usize| sequences * (context - tokens + 1..=context).map(|keys| keys.min(most)).sum::<usize>();
        let attention = |most: usize| Cost {
            flops: 2 * seen(most) * heads * (2 * rank + rope_dim),
            bytes: 2 * seen(most).min(sequences * context) * (rank + rope_dim)
                + rows * heads * (2 * rank + rope_dim) * value_bytes,
        };
        match kernel {
            Kernel::Absorb => Cost {
                flops: 4 * rows * heads * head_dim * rank,
                bytes: ((2 * heads * head_dim * rank) as f64 * weight_bytes) as usize
                    + 2 * rows * heads * (head_dim + rank) * value_bytes,
            },
            Kernel::Dense => attention(context),
            Kernel::Sparse => attention(top_k),
            Kernel::Indexer => Cost {
                flops: 2 * seen(context) * index_heads * head_dim,
                bytes: 2 * sequences * context * head_dim + rows * (index_heads * head_dim * value_bytes + 4 * top_k),
            },
        }
    }
}

/// Times each kernel on a back end that `open` makes, and which keeps an activation in `value_bytes`.
pub fn measure<B: Backend>(
    workload: Workload,
    value_bytes: usize,
    open: impl Fn(&Program, Capacity) -> Result<B, BackendError>,
) -> Result<Vec<Row>, BackendError> {
    let shape = if workload.name == Workload::SMALL.name { SMALL } else { DEEPSEEK };
    let (Workload { batch, context, .. }, chunk) = (workload, workload.chunk / SHORTER);
    // The pool holds a batch of sequences, or one sequence as long as all of those.
    let long = batch * context;
    let capacity = Capacity { max_rows: chunk.max(batch), max_chunks: batch, max_context: long, ..workload.capacity() };
    let mut pages: Vec<_> = (1..=(long / capacity.page_tokens) as u32).map(PageId).collect();
    pages.shuffle(&mut SmallRng::seed_from_u64(1));
    let usual = [[1, 1, context], [batch, 1, context], [1, chunk, context]];
    let by_length = [[1, 1, context], [1, 1, long], [1, chunk, context], [1, chunk, long]];

    let mut rows = Vec::new();
    for (is_sparse, kernels, cases) in [
        (false, [Kernel::Absorb, Kernel::Dense], &usual[..]),
        (true, [Kernel::Sparse, Kernel::Indexer], &by_length[..]),
    ] {
        let program = shape.program(is_sparse);
        let (mut backend, groups) = (open(&program, capacity)?, program.caches.len());
        backend.allocate_kv(&vec![pages.len() + 1; groups])?;
        let weights: usize = program.matrices.iter().map(|spec| spec.weights()).sum();
        let weight_bytes = backend.weight_bytes() as f64 / weights as f64;
        let indices = |is_wanted: &dyn Fn(&Op) -> bool| {
            Vec::from_iter((0..program.ops.len()).filter(|&at| is_wanted(&program.ops[at])))
        };
        let chunk_of = |first: usize, positions: Range<usize>| Chunk {
            start: positions.start as u32,
            input: Input::Known(positions.map(|at| ((first + at) * 7919 % VOCAB) as u32).collect()),
            pages: std::sync::Arc::new((0..groups).map(|_| pages[first / capacity.page_tokens..].to_vec()).collect()),
            logits_requests: Default::default(),
            adapter: None,
        };

        // Every layer stores the first layer's latents.
        let stores = indices(&|op| matches!(op, Op::LatentStore(_)));
        backend.select_ops(&Vec::from_iter((0..stores[0]).chain(stores)));
        for start in (0..long).step_by(chunk) {
            run_steps(
                &mut backend,
                &Batch {
                    chunks: vec![chunk_of(0, start..start + chunk)],
                    trailer_writes: Vec::new(),
                    weights: Default::default(),
                },
                1,
            )?;
        }
        let first_layer = (0..=indices(&|op| Kernel::Absorb.has(op))[1])
            .filter(|&at| !matches!(program.ops[at], Op::KeepLogitsRows(_)));
        for (kernel, &sizes) in kernels.into_iter().flat_map(|kernel| cases.iter().map(move |sizes| (kernel, sizes))) {
            let [sequences, tokens, context] = sizes;
            let chunks = (0..sequences).map(|at| chunk_of(at * context, context - tokens..context)).collect();
            let batch = Batch { chunks, trailer_writes: Vec::new(), weights: Default::default() };
            // The buffers get a real layer's queries and selection.
            backend.select_ops(&Vec::from_iter(first_layer.clone()));
            run_steps(&mut backend, &batch, 1)?;
            // A chunk's attention is bound by arithmetic and takes long, so one layer is enough.
            let layers = if tokens > 1 && !matches!(kernel, Kernel::Absorb) { 1 } else { shape.layers };
            let ops = indices(&|op| kernel.has(op));
            backend.select_ops(&ops[..ops.len() / shape.layers * layers]);
            let seconds = median_seconds(&mut backend, &batch, workload.round)? / layers as f64;
            let cost = shape.cost(kernel, sizes, weight_bytes, value_bytes);
            rows.push(Row { name: kernel.name(), sizes, cost, operands: Operands::Bf16, seconds });
        }
    }
    Ok(rows)
}
