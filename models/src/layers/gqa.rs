//! Grouped-query attention, with `q_proj`, `k_proj`, `v_proj` and `o_proj`. Ranks share out its heads.

use std::ops::Range;

use baton_hicache::Retention;
use baton_program::{
    BufferId, CacheGroup, CacheKind, Columns, KvType, MatrixSpec, Op, Precision, RopeId, Split, TensorRows, VectorSpec,
};

use super::linear::{Inner, Output};
use super::norm::RmsNorm;
use crate::builder::{Builder, Layer};
use crate::config::Config;
use crate::rope::Rope;

/// How one layer attends.
pub(crate) struct Gqa {
    /// `None` is the config's.
    pub heads: Option<Heads>,
    /// `None` leaves Q and K as they are (NoPE).
    pub rope: Option<Rope>,
    pub retention: Retention,
    /// Multiplies the scores. `None` is [`default_scale`].
    pub scale: Option<f32>,
    /// Whether Q, K and V have biases.
    pub qkv_bias: bool,
    pub qk_norm: QkNorm,
    /// Whether each head of Q is followed in `q_proj` by gates, whose sigmoids multiply that head's output.
    pub output_gate: bool,
    pub kv: KvSource,
    /// Whether each head of V has an RMS norm with no weights.
    pub value_norm: bool,
    /// Whether each head has an attention sink.
    pub sinks: bool,
    /// Whether `o_proj` has a bias.
    pub output_bias: bool,
}

/// Where a layer's K and V come from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum KvSource {
    Projections,
    /// There is no `v_proj`: V is `k_proj`'s product, before K's norm and RoPE.
    KeyProjection,
    /// The pages of this earlier layer, which has the same heads and retention.
    Layer(usize),
}

/// A layer's heads in the whole model.
#[derive(Clone, Copy)]
pub(crate) struct Heads {
    /// A multiple of `kv`.
    pub query: usize,
    pub kv: usize,
    /// Values in each.
    pub size: usize,
}

impl Heads {
    pub fn of(config: &Config) -> Self {
        Self { query: config.heads, kv: config.kv_heads, size: config.head_dim }
    }

    /// The cache group of layers that have these heads.
    pub fn cache(self, retention: Retention) -> CacheGroup {
        let (kind, kv_heads) = (CacheKind::KeysAndValues, 0..self.kv as u32);
        CacheGroup {
            kind,
            kv_type: KvType::Bf16,
            layers: Vec::new(),
            kv_heads,
            query_heads: self.query,
            head_dim: self.size,
            retention,
        }
    }

    fn values(self, heads: Range<usize>) -> Range<usize> {
        heads.start * self.size..heads.end * self.size
    }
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
        Self {
            heads: None,
            rope: Some(rope),
            retention: Retention::Full,
            scale: None,
            qkv_bias: false,
            qk_norm: QkNorm::None,
            output_gate: false,
            kv: KvSource::Projections,
            value_norm: false,
            sinks: false,
            output_bias: false,
        }
    }
}

/// The usual factor on the scores of heads of `size` values.
pub(crate) fn default_scale(size: f32) -> f32 {
    1.0 / size.sqrt()
}

/// Adds the attention whose tensors are in `module`.
pub(crate) fn gqa(model: &mut Builder, module: &Layer, input: BufferId, attention: Gqa) -> Output {
    let (heads, split) = (attention.heads.unwrap_or(Heads::of(&model.config)), model.split);
    let Gqa { retention, scale, kv, sinks, output_bias, .. } = attention;
    let (qkv, gates, layer) = match kv {
        KvSource::Layer(source) => (queries(model, module, input, heads, attention, source as u32), None, source),
        KvSource::Projections | KvSource::KeyProjection => {
            let (qkv, gates) = project_and_store(model, module, input, heads, attention);
            (qkv, gates, module.number)
        }
    };
    if module.number == model.last_storing_layer {
        let needed = [model.residual(), qkv].into_iter().chain(gates);
        model.push(Op::KeepLogitsRows(needed.collect()));
    }

    let columns = Columns::sharded(split, |rank| heads.values(rank.heads(heads.query, heads.kv)));
    let attended @ Inner { buffer: output, .. } = Inner::new(model, "attended", columns);
    let (group, scale) = (model.cache_group(heads.cache(retention)), scale.unwrap_or(default_scale(heads.size as f32)));
    let sinks =
        sinks.then(|| model.plain_vector(module.name("sinks"), heads.query, split.heads(heads.query, heads.kv)));
    let mut last = Op::Attend { qkv, group, layer: layer as u32, scale, sinks, output };
    if let Some(gates) = gates {
        model.push(std::mem::replace(&mut last, Op::SigmoidGate { gates, output }));
    }
    model.push_and_gather(last, output);
    let hidden = model.config.hidden;
    let bias = output_bias.then(|| model.plain_vector(module.name("o_proj.bias"), hidden, 0..hidden));
    Output { bias, ..attended.project_out(model, &module.name("o_proj")) }
}

/// Computes Q alone, for a layer that reads the K and V of the layer `source`.
fn queries(
    model: &mut Builder,
    module: &Layer,
    input: BufferId,
    heads: Heads,
    attention: Gqa,
    source: u32,
) -> BufferId {
    let Gqa { rope, retention, qkv_bias: false, output_gate: false, qk_norm: QkNorm::EachHead([norm, _]), .. } =
        attention
    else {
        unreachable!("a layer that shares K and V has a norm on each head, and no bias or gate")
    };
    let [weights, ..] = projections(heads, model.split, module, attention.kv, "weight");
    let queries = model.buffer("queries", Precision::Intermediate, Columns::replicated(weights.own.len()));
    project(model, input, vec![weights], queries);
    let (norm, rope) = (Some(norm.load(model, heads.size)), load_rope(model, rope, heads));
    let group = model.cache_group(heads.cache(retention));
    model.push(Op::RopeQueries { queries, norm, rope, group, layer: source });
    queries
}

/// Computes Q, K and V, and stores K and V. Returns the buffer that has Q, and the one that has its gates.
fn project_and_store(
    model: &mut Builder,
    module: &Layer,
    input: BufferId,
    heads: Heads,
    Gqa { rope, retention, qkv_bias, qk_norm, output_gate, kv, value_norm, .. }: Gqa,
) -> (BufferId, Option<BufferId>) {
    let [weights, biases] = ["weight", "bias"].map(|kind| projections(heads, model.split, module, kv, kind));
    let own_width = weights.iter().map(|part| part.own.len()).sum();
    let qkv = model.buffer("qkv", Precision::Intermediate, Columns::replicated(own_width));

    let mut gates = None;
    let head_norms = if let QkNorm::AllHeads(norms) = qk_norm {
        assert!(!qkv_bias && !output_gate, "the norm of all heads takes no bias and no gate");
        project_and_norm(model, input, weights, norms, qkv);
        None
    } else {
        let mut parts = Vec::from(weights);
        if output_gate {
            assert!(!qkv_bias, "the gates would have no bias");
            let width = parts[0].own.len();
            let [queries, gate_parts] = queries_and_gates(&parts[0], heads.size);
            parts.splice(..1, queries);
            let output = *gates.insert(model.buffer("gates", Precision::Intermediate, Columns::replicated(width)));
            project(model, input, gate_parts, output);
        }
        project(model, input, parts, qkv);
        if let QkNorm::EachHead(norms) = qk_norm { Some(norms.map(|norm| norm.load(model, heads.size))) } else { None }
    };
    let bias = qkv_bias.then(|| model.vector(VectorSpec { parts: biases.into(), adds_one: false, scale: 1.0 }));
    let (rope, value_norm) = (load_rope(model, rope, heads), value_norm.then_some(model.config.norm_epsilon));
    let (group, layer) = (model.cache(module, heads.cache(retention)), module.number as u32);
    model.push(Op::RopeStore { qkv, bias, head_norms, value_norm, rope, group, layer });
    (qkv, gates)
}

fn load_rope(model: &mut Builder, rope: Option<Rope>, heads: Heads) -> RopeId {
    model.rope(rope.map_or(baton_program::Rope::none(heads.size), |rope| rope.for_heads_of(heads.size)))
}

/// The rows of Q, K and V that belong to the heads of the rank `split`. `kind` is `weight` or `bias`.
fn projections(heads: Heads, split: Split, module: &Layer, kv: KvSource, kind: &str) -> [TensorRows; 3] {
    let (own, own_kv) = (split.heads(heads.query, heads.kv), split.kv_heads(heads.kv));
    let values = if kv == KvSource::KeyProjection { "k" } else { "v" };
    [("q", heads.query, own), ("k", heads.kv, own_kv.clone()), (values, heads.kv, own_kv)].map(
        |(letter, count, own)| {
            let name = module.name(&format!("{letter}_proj.{kind}"));
            TensorRows::new(name, count * heads.size, heads.values(own))
        },
    )
}

/// The rows of Q and of its gates in a `q_proj` that has both, head by head. `plain` are Q's rows if it had no gates.
fn queries_and_gates(plain: &TensorRows, size: usize) -> [Vec<TensorRows>; 2] {
    let head = |start: usize| TensorRows { rows: 2 * plain.rows, own: start..start + size, ..plain.clone() };
    [0, size].map(|offset| plain.own.clone().step_by(size).map(|start| head(2 * start + offset)).collect())
}

pub(super) fn project(model: &mut Builder, input: BufferId, parts: Vec<TensorRows>, output: BufferId) {
    let matrix = model.matrix(MatrixSpec { parts, inputs: model.width(input), is_gated: false });
    model.push(Op::Linear { input, matrix, output });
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
