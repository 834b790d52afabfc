//! Grouped-query attention, with `q_proj`, `k_proj`, `v_proj` and `o_proj`. Ranks share out its heads.

use std::ops::Range;

use baton_hicache::Retention;
use baton_program::{BufferId, Columns, MatrixSpec, Op, Precision, Split, TensorRows, VectorSpec};

use super::linear::{Output, project_out};
use super::norm::RmsNorm;
use crate::builder::{Builder, Layer};
use crate::config::Config;
use crate::rope::Rope;

/// How one layer attends.
pub(crate) struct Gqa {
    /// `None` leaves Q and K as they are (NoPE).
    pub rope: Option<Rope>,
    pub retention: Retention,
    /// Multiplies the scores. `None` is [`default_scale`].
    pub scale: Option<f32>,
    /// Whether Q, K and V have biases.
    pub qkv_bias: bool,
    pub qk_norm: QkNorm,
}

/// The norms of Q and of K, which come before RoPE.
pub(crate) enum QkNorm {
    None,
    /// Each head is normed by itself, and all have the same weights.
    EachHead([RmsNorm; 2]),
    /// All of a token's heads are normed as one vector.
    AllHeads([RmsNorm; 2]),
}

impl Gqa {
    /// Attention as Llama has it.
    pub fn new(rope: Rope) -> Self {
        Self { rope: Some(rope), retention: Retention::Full, scale: None, qkv_bias: false, qk_norm: QkNorm::None }
    }
}

/// The usual factor on the scores of heads of `size` values.
pub(crate) fn default_scale(size: f32) -> f32 {
    1.0 / size.sqrt()
}

/// Adds the attention whose tensors are in `module`.
pub(crate) fn gqa(model: &mut Builder, module: &Layer, input: BufferId, attention: Gqa) -> Output {
    let (Config { heads, kv_heads, head_dim, layers, .. }, split) = (model.config, model.split);
    let Gqa { rope, retention, scale, qkv_bias, qk_norm } = attention;
    let own = |kind| projections(&model.config, split, module, kind);
    let (weights, biases) = (own("weight"), own("bias"));
    let own_width = weights.iter().map(|part| part.own.len()).sum();
    let qkv = model.buffer("qkv", Precision::Intermediate, Columns::replicated(own_width));

    let head_norms = if let QkNorm::AllHeads(norms) = qk_norm {
        assert!(!qkv_bias, "a bias would be added after the norm of all heads");
        project_and_norm(model, input, weights, norms, qkv);
        None
    } else {
        let matrix = model.matrix(MatrixSpec { parts: weights.into(), inputs: model.width(input), is_gated: false });
        model.push(Op::Linear { input, matrix, output: qkv });
        if let QkNorm::EachHead(norms) = qk_norm { Some(norms.map(|norm| norm.load(model, head_dim))) } else { None }
    };
    let bias = qkv_bias.then(|| model.vector(VectorSpec { parts: biases.into(), adds_one: false, scale: 1.0 }));
    let rope = model.rope(rope.map_or(vec![0.0; head_dim / 2], |rope| rope.frequencies(head_dim)));
    let (group, layer) = (model.cache(module, retention), module.number as u32);
    model.push(Op::RopeStore { qkv, bias, head_norms, rope, group, layer });
    if module.number + 1 == layers {
        let residual = model.residual();
        model.push(Op::KeepLogitsRows(vec![residual, qkv]));
    }

    let columns = Columns::sharded(split, |rank| values(rank.heads(heads, kv_heads), head_dim));
    let output = model.buffer("attended", Precision::Operand, columns);
    let scale = scale.unwrap_or(default_scale(head_dim as f32));
    model.push_and_gather(Op::Attend { qkv, group, layer, scale, output }, output);
    project_out(model, &module.name("o_proj"), output)
}

/// The rows of Q, K and V that belong to the heads of the rank `split`. `kind` is `weight` or `bias`.
fn projections(config: &Config, split: Split, module: &Layer, kind: &str) -> [TensorRows; 3] {
    let &Config { heads, kv_heads, head_dim, .. } = config;
    let (own, own_kv) = (split.heads(heads, kv_heads), split.kv_heads(kv_heads));
    [("q", heads, own), ("k", kv_heads, own_kv.clone()), ("v", kv_heads, own_kv)].map(|(letter, heads, own)| {
        let name = module.name(&format!("{letter}_proj.{kind}"));
        TensorRows::new(name, heads * head_dim, values(own, head_dim))
    })
}

fn values(heads: Range<usize>, head_dim: usize) -> Range<usize> {
    heads.start * head_dim..heads.end * head_dim
}

/// Fills `qkv` with this rank's `parts` of Q, K and V, after norms over all heads of Q and over all heads of K.
///
/// Those norms need every rank's heads. So the ranks compute and gather the whole of Q, K and V, and each keeps its own.
fn project_and_norm(model: &mut Builder, input: BufferId, parts: [TensorRows; 3], norms: [RmsNorm; 2], qkv: BufferId) {
    let starts = [0, parts[0].rows, parts[0].rows + parts[1].rows];
    let (width, split) = (starts[2] + parts[2].rows, model.split);
    let shard = split.outputs(width);
    let in_shard = |(part, start): (&TensorRows, usize)| {
        let row = |column: usize| column.saturating_sub(start).min(part.rows);
        Some(TensorRows { own: row(shard.start)..row(shard.end), ..part.clone() }).filter(|part| !part.own.is_empty())
    };
    let computed = parts.iter().zip(starts).filter_map(in_shard).collect();
    let matrix = model.matrix(MatrixSpec { parts: computed, inputs: model.width(input), is_gated: false });
    let whole = model.buffer("whole_qkv", Precision::Intermediate, Columns::sharded(split, |rank| rank.outputs(width)));
    model.push_and_gather(Op::Linear { input, matrix, output: whole }, whole);

    let (mut norms, mut at) = (norms.into_iter(), 0);
    for (TensorRows { rows, own, .. }, start) in parts.into_iter().zip(starts) {
        let norm = norms.next().map(|norm| norm.load(model, rows));
        let (columns, kept) = (start..start + rows, start + own.start..start + own.end);
        model.push(Op::NormColumns { input: whole, columns, norm, kept, output: qkv, at });
        at += own.len();
    }
}
