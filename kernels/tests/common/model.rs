//! A family's program at any size, with random weights.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

use baton_checkpoint::Object;
use baton_kernels::Capacity;
use baton_models::{Architecture, Config};
use baton_program::{
    Buffer, BufferId, CacheGroup, Dtype, MatrixId, Op, Parallelism, Program, Quantization, RopeId, Split, Tensor,
    TensorRows, VectorId, WeightError, WeightSource,
};
use bytes::Bytes;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::quantized::random_quantized;

/// Families by model type. Between them they have every operation and every field of one.
pub const FAMILIES: [&str; 9] =
    ["gpt_oss", "mistral", "qwen2", "gemma3_text", "granite", "olmo2", "smollm3", "qwen3_moe", "granitemoe"];

/// Hidden, intermediate, heads, KV heads, head_dim and vocabulary.
pub type Sizes = [usize; 6];

#[derive(Clone)]
pub struct Model {
    architecture: Arc<Architecture>,
    /// A test may edit it, or the capacity, before it makes a rig.
    pub program: Program,
    pub capacity: Capacity,
    pub parallelism: Parallelism,
    dtype: Dtype,
    seed: u64,
    /// What a matrix may be stored as, where `None` is `dtype`. Its name chooses.
    formats: Vec<Option<Quantization>>,
    /// Tensors that are not random.
    given: HashMap<String, Vec<f32>>,
}

impl Model {
    /// Two plain layers, each in a cache group of its own. The second has the window, or one that hides nothing.
    pub fn new(sizes: Sizes, dtype: Dtype, window: Option<usize>) -> Self {
        Self::of("mistral", sizes, 2, dtype, window)
    }

    /// The same in bf16, with a window that hides nothing.
    pub fn plain(sizes: Sizes) -> Self {
        Self::new(sizes, Dtype::Bf16, None)
    }

    /// If the family has sliding windows, its odd layers are a L2 cache group. The embedding is tied.
    pub fn of(family: &str, sizes: Sizes, layers: usize, dtype: Dtype, window: Option<usize>) -> Self {
        Self::with(family, sizes, layers, dtype, json!({"sliding_window": window.unwrap_or(1 << 24)}))
    }

    /// The same, with the keys of `extra` added to its config.
    pub fn with(family: &str, sizes: Sizes, layers: usize, dtype: Dtype, extra: Value) -> Self {
        let [hidden, intermediate, heads, kv_heads, head_dim, vocab] = sizes;
        let slides = |layer| layer % 2 == 1 && !["llama", "granite", "granitemoe", "olmo2"].contains(&family);
        let types = (0..layers).map(|layer| if slides(layer) { "sliding_attention" } else { "full_attention" });
        let mut config = json!({
            "model_type": family, "hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers,
            "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim, "vocab_size": vocab,
            "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
            "layer_types": Vec::from_iter(types), "use_sliding_window": true, "sliding_window": 1 << 24,
            // Each of these means something to one family.
            "query_pre_attn_scalar": head_dim, "rope_local_base_freq": 500, "no_rope_layer_interval": 2,
            "embedding_multiplier": 3.5, "attention_multiplier": 0.1, "residual_multiplier": 0.3, "logits_scaling": 1.7,
            "num_local_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40,
        });
        config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        let architecture = Architecture::read(Object::parse(Path::new(family), &config.to_string()).unwrap()).unwrap();
        Self::of_architecture(architecture, dtype)
    }

    /// The model of a tiny checkpoint, with random weights. With `routes`, it must have experts.
    pub fn of_fixture(name: &str, routes: bool) -> Option<Self> {
        let config = baton_checkpoint::read_config(&baton_fixtures::committed(name)).unwrap();
        let architecture = Architecture::read(config).unwrap();
        let architecture = if routes { architecture.with_routes().ok()? } else { architecture };
        Some(Self::of_architecture(architecture, Dtype::Bf16).with_capacity(|capacity| capacity.max_context = 64))
    }

    fn of_architecture(architecture: Architecture, dtype: Dtype) -> Self {
        let capacity = Capacity { max_rows: 1024, max_chunks: 8, max_context: 1024, page_tokens: 16 };
        let program = architecture.whole().clone();
        Self {
            architecture: architecture.into(),
            program,
            capacity,
            parallelism: Parallelism::default(),
            dtype,
            seed: 0,
            formats: vec![None],
            given: HashMap::new(),
        }
    }

    /// What no one family has: four cache groups with three shapes of heads, partial RoPE under YaRN, and gates on
    /// attention's output. It is made of the layers of several models, so it cannot be split among ranks.
    pub fn of_mixed_layers() -> Self {
        let rope = json!({"rope_type": "yarn", "factor": 8, "partial_rotary_factor": 0.5});
        let of = |[heads, kv_heads, head_dim]: [usize; 3]| {
            let extra = json!({"rope_parameters": rope, "sliding_window": 21});
            Self::with("qwen3", [32, 40, heads, kv_heads, head_dim, 50], 4, Dtype::Bf16, extra)
        };
        let mut model = of([2, 1, 32]);
        let (program, donors) = (&mut model.program, [[2, 1, 32], [2, 1, 32], [3, 3, 64], [4, 1, 96]].map(of));
        program.caches.clear();
        for (layer, Self { program: donor, .. }) in donors.into_iter().enumerate() {
            // Every model has the same operations and ids, so the layer's own are swapped for the donor's.
            let is_store = |op: &Op| matches!(op, Op::RopeStore { layer: own, .. } if *own == layer as u32);
            let store = program.ops.iter().position(is_store).unwrap();
            let mut add_buffer = |like: &str, from: &str| {
                let named = |name| donor.buffers.iter().find(|buffer| buffer.name == name).unwrap();
                program.buffers.push(Buffer { columns: named(from).columns.clone(), ..named(like).clone() });
                BufferId(program.buffers.len() - 1)
            };
            let [own_qkv, attended, gates] =
                [("qkv", "qkv"), ("attended", "attended"), ("qkv", "attended")].map(|it| add_buffer(it.0, it.1));
            let end = store + program.ops[store..].iter().position(|op| op.matrix().is_some()).unwrap();
            program.caches.push(CacheGroup { layers: vec![layer as u32], ..donor.caches[layer % 2].clone() });
            program.ropes.push(donor.ropes[0].clone());
            for op in &mut program.ops[store - 1..=end] {
                if let Some(matrix) = op.matrix() {
                    program.matrices[matrix.0] = donor.matrices[matrix.0].clone();
                }
                match op {
                    Op::RopeStore { qkv, head_norms, rope, group, .. } => {
                        (*qkv, *head_norms, *rope, *group) = (own_qkv, None, RopeId(layer + 1), layer);
                    }
                    Op::KeepLogitsRows(buffers) => buffers.extend([own_qkv, gates]),
                    Op::Attend { qkv, group, scale, output, .. } => {
                        // The scale is that of the largest head. Sharper attention magnifies rounding from layer to layer.
                        (*qkv, *group, *scale, *output) = (own_qkv, layer, 0.1, attended);
                    }
                    Op::Linear { output, .. } if donor.buffers[output.0].name == "qkv" => *output = own_qkv,
                    Op::Linear { input, .. } => *input = attended,
                    _ => unreachable!(),
                }
            }
            // The gates are a copy of Q.
            let (columns, output) = (0..program.width(gates), attended);
            let copy =
                Op::NormColumns { input: own_qkv, kept: columns.clone(), columns, norm: None, output: gates, at: 0 };
            program.ops.insert(end, Op::SigmoidGate { gates, output });
            program.ops.insert(store, copy);
        }
        model
    }

    /// A Gemma 4 with all that any has. Its last two layers read the K and V of the two before.
    pub fn gemma4(sizes: Sizes, dtype: Dtype) -> Self {
        let [.., head_dim, vocab] = sizes;
        let (layer_types, global_head_dim) = (["sliding_attention", "full_attention"].repeat(4), 2 * head_dim);
        let extra = json!({
            "layer_types": layer_types, "sliding_window": 21, "global_head_dim": global_head_dim, "attention_k_eq_v": true,
            "num_global_key_value_heads": 1, "num_kv_shared_layers": 2, "use_double_wide_mlp": true,
            "hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": vocab, "final_logit_softcapping": 3.0,
            "enable_moe_block": true, "num_local_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 96,
        });
        (0..8).fold(Self::with("gemma4_text", sizes, 8, dtype, extra), |model, layer| {
            // Gemma 4 does not scale its scores, so a trained Q is small, and smaller in a larger head.
            let size = (64.0 / global_head_dim as f32).sqrt().min(1.0);
            let weights = (0..[head_dim, global_head_dim][layer % 2]).map(|at| size * (0.05 + (at % 7) as f32 / 50.0));
            let name = |part| format!("model.layers.{layer}.{part}");
            model
                .with_tensor(&name("self_attn.q_norm.weight"), weights.collect())
                .with_tensor(&name("layer_scalar"), vec![0.875])
        })
    }

    /// One rank's part of the model.
    pub fn of_rank(&self, split: Split) -> Self {
        Self { program: self.architecture.program_with(split, self.parallelism).unwrap(), ..self.clone() }
    }

    /// The same program with other weights.
    pub fn reseeded(&self, seed: u64, dtype: Dtype) -> Self {
        Self { seed, dtype, ..self.clone() }
    }

    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    pub fn with_capacity(mut self, edit: impl FnOnce(&mut Capacity)) -> Self {
        edit(&mut self.capacity);
        self
    }

    pub fn with_formats(self, formats: impl IntoIterator<Item = Option<Quantization>>) -> Self {
        Self { formats: formats.into_iter().collect(), ..self }
    }

    /// The outputs and inputs of the tensor `name`, if it is a matrix or a stack of them.
    fn matrix_shape(&self, name: &str, shape: &[usize]) -> Option<[usize; 2]> {
        let is_named = |part: &TensorRows| part.name == name;
        let spec = self.architecture.whole().matrices.iter().find(|spec| spec.parts.iter().any(is_named))?;
        let is_transposed = spec.parts.iter().any(|part| part.transposed.is_some());
        let inputs = if is_transposed { shape[1] } else { spec.inputs };
        Some([shape.iter().product::<usize>() / inputs, inputs])
    }

    pub fn with_tensor(mut self, name: &str, values: Vec<f32>) -> Self {
        self.given.insert(name.to_owned(), values);
        self
    }

    pub fn config(&self) -> &Config {
        self.architecture.config()
    }

    pub fn tokens(&self, len: usize, seed: u64) -> Vec<u32> {
        let mut rng = SmallRng::seed_from_u64(seed);
        (0..len).map(|_| rng.random_range(0..self.config().vocab as u32)).collect()
    }

    /// The exact weights of one of the program's matrices, row by row.
    pub fn matrix(&self, id: MatrixId) -> Vec<f32> {
        let values =
            |_: &_, parts: &[Tensor]| Ok::<Vec<_>, WeightError>(parts.iter().flat_map(Tensor::values).collect());
        self.program.load_matrices(self, values).unwrap().swap_remove(id.0)
    }

    pub fn vector(&self, id: VectorId) -> Vec<f32> {
        self.program.load_vectors(self).unwrap().swap_remove(id.0)
    }
}

impl WeightSource for Model {
    /// The values depend only on the seed, the name and the shape. They lie at an odd address, as a checkpoint's may.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, WeightError> {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let (mut rng, limit) = (
            SmallRng::seed_from_u64(hasher.finish() ^ self.seed),
            2.0 / (*shape[1..].last().unwrap_or(&1) as f32).sqrt(),
        );
        // Layers are alike, and experts are not.
        let (start, expert) = name.split_once(".experts.").unwrap_or((name, ""));
        let choice =
            start.bytes().filter(|byte| !byte.is_ascii_digit()).chain(expert.bytes()).map(usize::from).sum::<usize>();
        if let Some(quantization) = self.formats[choice % self.formats.len()].filter(|_| !self.given.contains_key(name))
            && let Some(shape) = self.matrix_shape(name, shape)
        {
            return Ok(random_quantized(
                quantization,
                shape,
                2.0 / (shape[1] as f32).sqrt(),
                hasher.finish() ^ self.seed,
            ));
        }
        let random = || (0..shape.iter().product()).map(|_: usize| rng.random_range(-limit..limit)).collect();
        let values = self.given.get(name).cloned().unwrap_or_else(random);
        let bytes = Bytes::from([vec![0], self.dtype.encode(values.into_iter())].concat());
        Ok(Tensor::new(self.dtype, shape, bytes.slice(1..)))
    }
}
