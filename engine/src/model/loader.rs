//! Finds each tensor by its name in the checkpoint, and gives the back end one rank's rows of it.

use std::ops::Range;

use baton_checkpoint::{Checkpoint, ModelConfig};
use baton_kernels::{Backend, Dtype, MatrixId, Shard, Split, Tensor, VectorId};

use super::{Head, Layer};
use crate::EngineError;

pub(super) struct Loader<'a> {
    pub checkpoint: &'a Checkpoint,
    pub backend: &'a mut dyn Backend,
    pub shard: Shard,
    /// Of the matrices so far, at 16 bits a value.
    pub bytes: usize,
}

/// Some outputs of one linear layer.
struct Part {
    name: String,
    /// In the checkpoint.
    outputs: usize,
    own: Range<usize>,
}

/// Some rows of a matrix, for as long as it is mapped. The others are never touched.
struct Mapped {
    tensor: baton_checkpoint::Tensor,
    row_bytes: usize,
    rows: Range<usize>,
    columns: usize,
}

impl Mapped {
    fn view(&self) -> Tensor<'_> {
        let dtype = match self.tensor.dtype {
            baton_checkpoint::Dtype::Bf16 => Dtype::Bf16,
            baton_checkpoint::Dtype::F16 => Dtype::F16,
            baton_checkpoint::Dtype::F32 => Dtype::F32,
        };
        let bytes = &self.tensor.bytes()[self.rows.start * self.row_bytes..self.rows.end * self.row_bytes];
        Tensor { dtype, rows: self.rows.len(), columns: self.columns, bytes }
    }
}

/// Whether the stage of `split` must load the tensor `name`. One that has no place in the model falls to the last stage.
pub(super) fn is_in_stage(name: &str, config: &ModelConfig, split: Split) -> bool {
    let layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
    match layer.filter(|&layer| (layer as usize) < config.layers) {
        Some(layer) => split.layers(config.layers).contains(&layer),
        None if name == "model.embed_tokens.weight" => split.previous().is_none(),
        None => split.next().is_none(),
    }
}

impl Loader<'_> {
    pub fn embedding(&mut self) -> Result<MatrixId, EngineError> {
        self.vocabulary("model.embed_tokens")
    }

    /// `embedding` is this rank's, if it has one.
    pub fn head(&mut self, embedding: Option<MatrixId>) -> Result<Head, EngineError> {
        let &ModelConfig { hidden, tied_embeddings, .. } = self.checkpoint.config();
        let matrix = match embedding {
            _ if !tied_embeddings => self.vocabulary("lm_head")?,
            Some(embedding) => embedding,
            None => self.embedding()?,
        };
        Ok(Head { norm: self.norm("model.norm", hidden)?, matrix })
    }

    pub fn layer(&mut self, number: u32) -> Result<Layer, EngineError> {
        let (config, shard) = (self.checkpoint.config(), self.shard.clone());
        let &ModelConfig { hidden, intermediate, heads, kv_heads, head_dim, .. } = config;
        let name = |part: &str| format!("model.layers.{number}.{part}");
        let part = |part: &str, outputs, own: &Range<usize>| Part { name: name(part), outputs, own: own.clone() };
        let qkv = [("q", heads, &shard.heads), ("k", kv_heads, &shard.kv_heads), ("v", kv_heads, &shard.kv_heads)].map(
            |(letter, heads, own)| {
                part(&format!("self_attn.{letter}_proj"), heads * head_dim, &(own.start * head_dim..own.end * head_dim))
            },
        );
        let gate = self.map(&part("mlp.gate_proj", intermediate, &shard.intermediate), hidden)?;
        let up = self.map(&part("mlp.up_proj", intermediate, &shard.intermediate), hidden)?;
        let gate_and_up = self.backend.load_gated(gate.view(), up.view())?;
        drop((gate, up));
        let mut norms = |wanted: bool, parts: [&str; 2], width| {
            let load =
                || Ok::<_, EngineError>([self.norm(&name(parts[0]), width)?, self.norm(&name(parts[1]), width)?]);
            wanted.then(load).transpose()
        };
        let head_norms = norms(config.head_norms, ["self_attn.q_norm", "self_attn.k_norm"], head_dim)?;
        let output_norms =
            norms(config.output_norms, ["post_attention_layernorm", "post_feedforward_layernorm"], hidden)?;
        // A model with no norms on its outputs uses the first of those names for the norm before its MLP.
        let mlp_norm = if config.output_norms { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        Ok(Layer {
            number,
            attention_norm: self.norm(&name("input_layernorm"), hidden)?,
            qkv: self.matrix(&qkv, hidden)?,
            qkv_bias: config.qkv_bias.then(|| self.bias(&qkv)).transpose()?,
            head_norms,
            attention_output: self.matrix(&[part("self_attn.o_proj", hidden, &shard.hidden)], heads * head_dim)?,
            mlp_norm: self.norm(&name(mlp_norm), hidden)?,
            gate_and_up,
            down: self.matrix(&[part("mlp.down_proj", hidden, &shard.hidden)], intermediate)?,
            output_norms,
        })
    }

    fn vocabulary(&mut self, name: &str) -> Result<MatrixId, EngineError> {
        let &ModelConfig { hidden, vocab, .. } = self.checkpoint.config();
        self.matrix(&[Part { name: name.to_owned(), outputs: vocab, own: self.shard.vocab.clone() }], hidden)
    }

    fn map(&mut self, Part { name, outputs, own }: &Part, columns: usize) -> Result<Mapped, EngineError> {
        self.bytes += 2 * own.len() * columns;
        let tensor = self.checkpoint.tensor(&format!("{name}.weight"), &[*outputs, columns])?;
        Ok(Mapped { row_bytes: tensor.bytes().len() / outputs, tensor, rows: own.clone(), columns })
    }

    fn matrix(&mut self, parts: &[Part], columns: usize) -> Result<MatrixId, EngineError> {
        let mapped = parts.iter().map(|part| self.map(part, columns)).collect::<Result<Vec<_>, _>>()?;
        Ok(self.backend.load_matrix(&mapped.iter().map(Mapped::view).collect::<Vec<_>>())?)
    }

    fn bias(&mut self, parts: &[Part]) -> Result<VectorId, EngineError> {
        let mut values = Vec::new();
        for Part { name, outputs, own } in parts {
            values.extend(&self.checkpoint.tensor(&format!("{name}.bias"), &[*outputs])?.values()[own.clone()]);
        }
        self.vector(&values)
    }

    fn norm(&mut self, name: &str, width: usize) -> Result<VectorId, EngineError> {
        let mut values = self.checkpoint.tensor(&format!("{name}.weight"), &[width])?.values();
        if self.checkpoint.config().norms_add_one {
            values.iter_mut().for_each(|value| *value += 1.0);
        }
        self.vector(&values)
    }

    fn vector(&mut self, values: &[f32]) -> Result<VectorId, EngineError> {
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Ok(self.backend.load_vector(Tensor { dtype: Dtype::F32, rows: 1, columns: values.len(), bytes: &bytes })?)
    }
}
