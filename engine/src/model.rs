//! The decoder, written once over [`Backend`]: one rank's part of it, and the operations of a forward pass.

mod loader;

use baton_checkpoint::{Checkpoint, ModelConfig};
use baton_hicache::Layout;
use baton_kernels::{
    Activation, Backend, BackendError, Forward, GatedId, Group, MatrixId, Projection, Shape, Split, VectorId,
};

use self::loader::Loader;
use crate::EngineError;

struct Layer {
    /// In the whole model.
    number: u32,
    attention_norm: VectorId,
    qkv: MatrixId,
    qkv_bias: Option<VectorId>,
    /// For Q, and for K.
    head_norms: Option<[VectorId; 2]>,
    attention_output: MatrixId,
    mlp_norm: VectorId,
    gate_and_up: GatedId,
    down: MatrixId,
    /// For the output of attention, and for that of the MLP.
    output_norms: Option<[VectorId; 2]>,
}

/// What turns the last layer's output into logits.
struct Head {
    norm: VectorId,
    matrix: MatrixId,
}

/// One rank's weights, which a back end has loaded.
pub(crate) struct Model {
    /// Only in the first stage.
    embedding: Option<MatrixId>,
    /// This stage's.
    layers: Vec<Layer>,
    /// Only in the last stage.
    head: Option<Head>,
    all_layers: u32,
    /// Of this rank's matrices, at 16 bits a value.
    pub bytes: usize,
}

/// Checks that every rank gets a part of the model. The other functions here take that for granted.
pub(crate) fn check_split(config: &ModelConfig, split: Split) -> Result<(), BackendError> {
    split.check_stages(config.layers)?;
    Ok(split.check_shards(config.heads, config.hidden, config.intermediate, config.vocab)?)
}

/// The shape of a model, as yet with no room for a batch.
pub(crate) fn shape(config: &ModelConfig, split: Split) -> Shape {
    Shape {
        hidden: config.hidden,
        intermediate: config.intermediate,
        heads: config.heads,
        kv_heads: config.kv_heads,
        head_dim: config.head_dim,
        vocab: config.vocab,
        norm_epsilon: config.norm_epsilon,
        attention_scale: config.attention_scale,
        embedding_scale: config.embedding_scale,
        activation: match config.activation {
            baton_checkpoint::Activation::Silu => Activation::Silu,
            baton_checkpoint::Activation::GeluTanh => Activation::GeluTanh,
        },
        split,
        max_rows: 0,
        max_chunks: 0,
        max_context: 0,
    }
}

/// One rank's layer groups, as yet with no pages: the full-attention layers, and then the windowed ones if the model has
/// any. Every rank has the same groups, though it may have no layers in one.
pub(crate) fn groups(config: &ModelConfig, page_tokens: usize, split: Split) -> Vec<Group> {
    let heads = split.kv_heads(config.kv_heads);
    let is_windowed = |layer: &u32| config.window.as_ref().is_some_and(|window| window.layers.contains(layer));
    let group = |window: Option<usize>, rope_frequencies| {
        let layout = Layout {
            page_tokens,
            head_dim: config.head_dim,
            layers: split.layers(config.layers).filter(|layer| is_windowed(layer) == window.is_some()).collect(),
            heads: heads.start as u32..heads.end as u32,
        };
        Group { layout, pages: 0, window, rope_frequencies }
    };
    let windowed = config.window.iter().map(|it| group(Some(it.tokens), it.rope_frequencies(config.head_dim)));
    [group(None, config.rope_frequencies())].into_iter().chain(windowed).collect()
}

impl Model {
    /// Reads only the weights that the rank `split` needs.
    pub fn load(checkpoint: &Checkpoint, backend: &mut dyn Backend, split: Split) -> Result<Self, EngineError> {
        let config = checkpoint.config();
        check_split(config, split)?;
        let mut loader = Loader { checkpoint, backend, shard: shape(config, split).shard(), bytes: 0 };
        // A tensor is in memory twice while it is packed, so the largest go first, when little else is there.
        let embedding = split.previous().is_none().then(|| loader.embedding()).transpose()?;
        let head = split.next().is_none().then(|| loader.head(embedding)).transpose()?;
        let layers = split.layers(config.layers).map(|layer| loader.layer(layer)).collect::<Result<_, _>>()?;
        checkpoint.refuse_unused(|name| loader::is_in_stage(name, config, split))?;
        Ok(Self { embedding, layers, head, all_layers: config.layers as u32, bytes: loader.bytes })
    }

    /// In all stages.
    pub fn layers(&self) -> u32 {
        self.all_layers
    }

    pub fn forward(&self, pass: &mut dyn Forward) {
        match self.embedding {
            Some(table) => pass.embed(table),
            None => pass.receive(),
        }
        for (index, layer) in self.layers.iter().enumerate() {
            match index {
                0 => pass.norm(layer.attention_norm),
                _ => pass.add_and_norm(layer.attention_norm),
            }
            layer.attention(pass, layer.number + 1 == self.all_layers);
            pass.add_and_norm(layer.mlp_norm);
            layer.mlp(pass);
        }
        match &self.head {
            Some(head) => {
                pass.add_and_norm(head.norm);
                pass.pick(head.matrix);
            }
            None => pass.add_and_send(),
        }
    }
}

impl Layer {
    /// From `normed` to `delta`.
    fn attention(&self, pass: &mut dyn Forward, is_last: bool) {
        pass.linear(Projection::Qkv, self.qkv);
        if let Some(bias) = self.qkv_bias {
            pass.add_bias(bias);
        }
        if let Some([query, key]) = self.head_norms {
            pass.norm_heads(query, key);
        }
        pass.rope_and_store(self.number);
        if is_last {
            pass.keep_picked_rows();
        }
        pass.attend(self.number);
        pass.linear(Projection::AttentionOutput, self.attention_output);
        if let Some([weight, _]) = self.output_norms {
            pass.norm_delta(weight);
        }
    }

    /// From `normed` to `delta`.
    fn mlp(&self, pass: &mut dyn Forward) {
        pass.gated_linear(self.gate_and_up);
        pass.linear(Projection::Down, self.down);
        if let Some([_, weight]) = self.output_norms {
            pass.norm_delta(weight);
        }
    }
}
