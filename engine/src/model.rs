//! The decoder, written once over [`Backend`]: which tensors it loads, and the operations of a forward pass.

use baton_checkpoint::{Checkpoint, ModelConfig};
use baton_hicache::Layout;
use baton_kernels::{Backend, Dtype, Forward, GatedId, Group, MatrixId, Projection, Tensor, VectorId};

use crate::EngineError;

struct Layer {
    attention_norm: VectorId,
    qkv: MatrixId,
    attention_output: MatrixId,
    mlp_norm: VectorId,
    gate_and_up: GatedId,
    down: MatrixId,
}

/// Weights that a back end has loaded.
pub(crate) struct Model {
    embedding: MatrixId,
    layers: Vec<Layer>,
    final_norm: VectorId,
    head: MatrixId,
    /// Of the matrices, at 16 bits a value.
    pub bytes: usize,
}

/// The layer groups of a model, as yet with no pages. Every layer of a Llama attends to the whole context.
pub(crate) fn groups(config: &ModelConfig, page_tokens: usize) -> Vec<Group> {
    let layout = Layout {
        page_tokens,
        head_dim: config.head_dim,
        layers: (0..config.layers as u32).collect(),
        heads: 0..config.kv_heads as u32,
    };
    vec![Group { layout, pages: 0, window: None, rope_frequencies: config.rope_frequencies() }]
}

impl Model {
    pub fn load(checkpoint: &Checkpoint, backend: &mut dyn Backend) -> Result<Self, EngineError> {
        let config = checkpoint.config();
        let mut loader = Loader { checkpoint, backend, bytes: 0 };
        // A tensor is in memory twice while it is packed, so the largest go first, when little else is there.
        let embedding = loader.matrix(&[("model.embed_tokens", config.vocab)], config.hidden)?;
        let head = if config.tied_embeddings {
            embedding
        } else {
            loader.matrix(&[("lm_head", config.vocab)], config.hidden)?
        };
        let layers = (0..config.layers).map(|layer| loader.layer(layer)).collect::<Result<_, _>>()?;
        Ok(Self { embedding, layers, final_norm: loader.vector("model.norm")?, head, bytes: loader.bytes })
    }

    pub fn layers(&self) -> u32 {
        self.layers.len() as u32
    }

    pub fn forward(&self, pass: &mut dyn Forward) {
        pass.embed(self.embedding);
        pass.norm(self.layers[0].attention_norm);
        for (number, layer) in (0..).zip(&self.layers) {
            let next = self.layers.get(number as usize + 1);
            pass.linear(Projection::Qkv, layer.qkv);
            pass.rope_and_store(number);
            if next.is_none() {
                pass.keep_picked_rows();
            }
            pass.attend(number);
            pass.linear(Projection::AttentionOutput, layer.attention_output);
            pass.add_and_norm(layer.mlp_norm);
            pass.gated_linear(layer.gate_and_up);
            pass.linear(Projection::Down, layer.down);
            pass.add_and_norm(next.map_or(self.final_norm, |next| next.attention_norm));
        }
        pass.pick(self.head);
    }
}

struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    backend: &'a mut dyn Backend,
    bytes: usize,
}

/// A tensor, for as long as it is mapped.
struct Mapped {
    tensor: baton_checkpoint::Tensor,
    rows: usize,
    columns: usize,
}

impl Mapped {
    fn view(&self) -> Tensor<'_> {
        let dtype = match self.tensor.dtype {
            baton_checkpoint::Dtype::Bf16 => Dtype::Bf16,
            baton_checkpoint::Dtype::F16 => Dtype::F16,
            baton_checkpoint::Dtype::F32 => Dtype::F32,
        };
        Tensor { dtype, rows: self.rows, columns: self.columns, bytes: self.tensor.bytes() }
    }
}

impl Loader<'_> {
    fn layer(&mut self, layer: usize) -> Result<Layer, EngineError> {
        let ModelConfig { hidden, intermediate, heads, kv_heads, head_dim, .. } = *self.checkpoint.config();
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let [q, k, v] = ["q", "k", "v"].map(|part| name(&format!("self_attn.{part}_proj")));
        let gate = self.map(&name("mlp.gate_proj"), intermediate, hidden)?;
        let up = self.map(&name("mlp.up_proj"), intermediate, hidden)?;
        let gate_and_up = self.backend.load_gated(gate.view(), up.view())?;
        drop((gate, up));
        Ok(Layer {
            attention_norm: self.vector(&name("input_layernorm"))?,
            qkv: self
                .matrix(&[(&q, heads * head_dim), (&k, kv_heads * head_dim), (&v, kv_heads * head_dim)], hidden)?,
            attention_output: self.matrix(&[(&name("self_attn.o_proj"), hidden)], heads * head_dim)?,
            mlp_norm: self.vector(&name("post_attention_layernorm"))?,
            gate_and_up,
            down: self.matrix(&[(&name("mlp.down_proj"), hidden)], intermediate)?,
        })
    }

    fn map(&mut self, name: &str, rows: usize, columns: usize) -> Result<Mapped, EngineError> {
        self.bytes += 2 * rows * columns;
        Ok(Mapped { tensor: self.checkpoint.tensor(&format!("{name}.weight"), &[rows, columns])?, rows, columns })
    }

    /// `parts` are names with their numbers of rows.
    fn matrix(&mut self, parts: &[(&str, usize)], columns: usize) -> Result<MatrixId, EngineError> {
        let mapped = parts.iter().map(|&(name, rows)| self.map(name, rows, columns)).collect::<Result<Vec<_>, _>>()?;
        Ok(self.backend.load_matrix(&mapped.iter().map(Mapped::view).collect::<Vec<_>>())?)
    }

    fn vector(&mut self, name: &str) -> Result<VectorId, EngineError> {
        let columns = self.checkpoint.config().hidden;
        let mapped =
            Mapped { tensor: self.checkpoint.tensor(&format!("{name}.weight"), &[columns])?, rows: 1, columns };
        Ok(self.backend.load_vector(mapped.view())?)
    }
}
