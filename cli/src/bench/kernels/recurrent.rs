//! Times the gated delta rule, with its convolution and its norms, on the heads of published models.

use std::path::Path;

use baton_batch::{Batch, Chunk, Input};
use baton_checkpoint::Object;
use baton_hicache::{PageId, PerGroup};
use baton_kernels::{Backend, BackendError, Capacity};
use baton_models::Architecture;
use baton_program::{DeltaRule, Op, Program};
use serde_json::json;

use super::cases::{Cost, Workload};
use super::report::{Operands, Row};
use super::rig::{median_seconds, run_steps};

/// The long context is this many times the workload's.
const LONGER: usize = 16;

/// A model's recurrent layers. There are enough that a state has left the caches before its next turn.
struct Shape {
    kernel: &'static str,
    model_type: &'static str,
    layers: usize,
    key_heads: usize,
    value_heads: usize,
    head_dim: usize,
}

/// Qwen3-Next-80B-A3B's, and Kimi-Linear-48B-A3B's.
const SHAPES: [Shape; 2] = [
    Shape {
        kernel: "gated_delta_net",
        model_type: "qwen3_5_text",
        layers: 36,
        key_heads: 16,
        value_heads: 32,
        head_dim: 128,
    },
    Shape { kernel: "kda", model_type: "kimi_linear", layers: 20, key_heads: 32, value_heads: 32, head_dim: 128 },
];

impl Shape {
    /// These layers in a model that is otherwise tiny.
    fn program(&self) -> Program {
        let config = json!({
            "model_type": self.model_type, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 1024,
            "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "first_k_dense_replace": self.layers,
            "num_hidden_layers": self.layers, "layer_types": vec!["linear_attention"; self.layers],
            "linear_num_key_heads": self.key_heads, "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": self.head_dim, "linear_value_head_dim": self.head_dim,
            "linear_num_heads": self.value_heads, "linear_head_dim": self.head_dim,
        });
        let architecture = Object::parse(Path::new(self.kernel), &config.to_string()).and_then(Architecture::read);
        architecture.expect("the family takes these sizes").whole().clone()
    }
}

/// Times each shape on a back end that `open` makes, and which keeps an activation in `value_bytes`.
pub fn measure<B: Backend>(
    workload: Workload,
    value_bytes: usize,
    open: impl Fn(&Program, Capacity) -> Result<B, BackendError>,
) -> Result<Vec<Row>, BackendError> {
    let (Workload { batch, chunk, context, .. }, mut rows) = (workload, Vec::new());
    let capacity =
        Capacity { max_rows: chunk, max_chunks: batch, max_context: LONGER * context, ..workload.capacity() };
    for shape in SHAPES {
        let is_small = workload.name == Workload::SMALL.name;
        let shape =
            if is_small { Shape { layers: 2, key_heads: 1, value_heads: 2, head_dim: 32, ..shape } } else { shape };
        let program = shape.program();
        let mut backend = open(&program, capacity)?;
        backend.allocate_kv(&[1 + batch + chunk.div_ceil(capacity.page_tokens), 1 + batch])?;
        let rules: Vec<_> =
            (0..program.ops.len()).filter(|&index| matches!(program.ops[index], Op::DeltaRule(_))).collect();
        let Op::DeltaRule(rule) = &program.ops[rules[0]] else { unreachable!() };

        // Every layer takes the first layer's inputs, and every state page gets real values.
        backend.select_ops(&Vec::from_iter((0..rules[0]).chain(rules.iter().copied())));
        run_steps(&mut backend, &batch_of(capacity, batch, 1, 1), 1)?;
        run_steps(&mut backend, &batch_of(capacity, 1, chunk, chunk), 1)?;
        backend.select_ops(&rules);
        for (sequences, tokens) in [(1, 1), (batch, 1), (1, chunk)] {
            for context in [context, LONGER * context] {
                let batch = batch_of(capacity, sequences, tokens, context);
                rows.push(Row {
                    name: shape.kernel,
                    sizes: [sequences, tokens, context],
                    cost: cost(rule, &program, sequences, tokens, value_bytes),
                    operands: Operands::F32,
                    seconds: median_seconds(&mut backend, &batch, workload.round)? / rules.len() as f64,
                });
            }
        }
    }
    Ok(rows)
}

/// The last `tokens` of each of some sequences. Each has one state page, and a chunk that starts a page reads the next one's.
fn batch_of(capacity: Capacity, sequences: usize, tokens: usize, context: usize) -> Batch {
    let (start, page_tokens) = (context - tokens, capacity.page_tokens);
    let chunk = |sequence: usize| {
        let [mut pages, mut states] = [(); 2].map(|()| vec![PageId::SCRATCH; context.div_ceil(page_tokens)]);
        (1 + sequence as u32..).zip(&mut pages[start / page_tokens..]).for_each(|(id, page)| *page = PageId(id));
        if start > 0 {
            states[(start - 1) / page_tokens] = PageId(2 + sequence as u32);
        }
        states[(context - 1) / page_tokens] = PageId(1 + sequence as u32);
        let input = Input::Known((0..tokens).map(|at| ((sequence + at) * 7919 % 1024) as u32).collect());
        Chunk {
            start: start as u32,
            input,
            pages: PerGroup::from_iter([pages, states]).into(),
            logits_requests: Default::default(),
            adapter: None,
        }
    };
    Batch { chunks: (0..sequences).map(chunk).collect(), trailer_writes: Vec::new(), weights: Default::default() }
}

/// A token takes three products with each state matrix. A chunk reads its state once, and writes it once.
fn cost(rule: &DeltaRule, program: &Program, sequences: usize, tokens: usize, value_bytes: usize) -> Cost {
    let (state, heads) = rule.heads(program);
    let values =
        2 * rule.key_heads(program) * state.key_dim + heads * (3 * state.value_dim + 1 + rule.decay.head_inputs(state));
    Cost {
        flops: sequences * tokens * heads * 6 * state.matrix_values(),
        bytes: sequences * (2 * heads * state.bytes() + tokens * values * value_bytes),
    }
}
