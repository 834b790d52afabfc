//! Linear attention by the gated delta rule: Gated DeltaNet, and Kimi Delta Attention (KDA). Ranks share out its value heads.

use std::ops::Range;

use baton_checkpoint::{CheckpointError, Object};
use baton_hicache::Retention;
use baton_program::{
    Activation, BufferId, CONVOLUTION_TAPS, CacheGroup, CacheKind, Columns, ColumnsFrom, Decay, DeltaRule, KvType, Op,
    OutputGate, Precision, RecurrentState, Split, TensorRows, VectorSpec,
};

use super::linear::{Inner, Output, project_replicated};
use super::norm::RmsNorm;
use crate::Result;
use crate::builder::{Builder, Layer};
use crate::config::Config;

const MAX_HEADS: usize = 1 << 10;
/// A GPU needs rows of a multiple of this many values.
const ROW_MULTIPLE: usize = 8;

/// A family's recurrent layers.
#[derive(Clone, Copy)]
pub(crate) struct DeltaNet {
    key_heads: usize,
    /// A multiple of `key_heads`.
    value_heads: usize,
    state: RecurrentState,
    gate: OutputGate,
    form: DeltaForm,
}

/// The kind of layer, and how a checkpoint stores it.
#[derive(Clone, Copy)]
pub(crate) enum DeltaForm {
    /// Gated DeltaNet with `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`, as in Qwen3.5.
    Separate,
    /// Gated DeltaNet with `in_proj_qkvz` and `in_proj_ba`, whose rows go key head by key head, as in Qwen3-Next.
    Interleaved,
    /// KDA, whose decays and gates come from low-rank products.
    Kda {
        /// The least logarithm of a decay.
        lower_bound: Option<f32>,
        /// Whether `A_log` has the shape `[1, 1, heads, 1]`, and not `[heads]`.
        has_padded_rates: bool,
    },
}

impl DeltaNet {
    /// Reads Gated DeltaNet's keys.
    pub fn read(json: &Object, config: &Config, form: DeltaForm) -> Result<Self> {
        let size = |key, default| Ok::<usize, CheckpointError>(json.get(key)?.unwrap_or(default));
        let gate = match json.get::<String>("output_gate_type")?.as_deref() {
            None | Some("silu" | "swish") => OutputGate::Silu,
            Some("sigmoid") => OutputGate::Sigmoid,
            Some(other) => {
                return Err(CheckpointError::unsupported(format!("the output gate {other:?}"), "silu, sigmoid"));
            }
        };
        let (key_heads, value_heads) = (size("linear_num_key_heads", 16)?, size("linear_num_value_heads", 32)?);
        let state = RecurrentState {
            key_dim: size("linear_key_head_dim", 128)?,
            value_dim: size("linear_value_head_dim", 128)?,
        };
        Self { key_heads, value_heads, state, gate, form }.checked(json, config, size("linear_conv_kernel_dim", 4)?)
    }

    /// Reads KDA's keys. Those in `linear_attn_config` win.
    pub fn read_kda(json: &Object, config: &Config, default_heads: usize, form: DeltaForm) -> Result<Self> {
        let nested = json.object("linear_attn_config")?;
        let size = |nested_key, key, default| {
            let inner = nested.as_ref().map(|nested| nested.get(nested_key)).transpose()?.flatten();
            Ok::<usize, CheckpointError>(inner.or(json.get(key)?).unwrap_or(default))
        };
        let (heads, dim) =
            (size("num_heads", "linear_num_heads", default_heads)?, size("head_dim", "linear_head_dim", 128)?);
        let (state, gate) = (RecurrentState { key_dim: dim, value_dim: dim }, OutputGate::Sigmoid);
        let taps = size("short_conv_kernel_size", "linear_conv_kernel_dim", 4)?;
        Self { key_heads: heads, value_heads: heads, state, gate, form }.checked(json, config, taps)
    }

    fn checked(self, json: &Object, config: &Config, taps: usize) -> Result<Self> {
        let Self { key_heads, value_heads, state: RecurrentState { key_dim, value_dim }, .. } = self;
        if !(1..=MAX_HEADS).contains(&value_heads) || !value_heads.is_multiple_of(key_heads) {
            let heads = format!("linear attention has {value_heads} value heads");
            Err(json
                .invalid(format!("{heads}, but needs a multiple of its {key_heads} key heads, from 1 to {MAX_HEADS}")))
        } else if !self.state.is_supported() {
            let sizes = format!("multiples of {}, up to {}", RecurrentState::DIM_MULTIPLE, RecurrentState::MAX_DIM);
            Err(CheckpointError::unsupported(format!("linear attention with heads of {key_dim} by {value_dim}"), sizes))
        } else if taps != CONVOLUTION_TAPS {
            Err(CheckpointError::unsupported(format!("a convolution over {taps} tokens"), CONVOLUTION_TAPS.to_string()))
        } else if config.activation != Activation::Silu {
            Err(CheckpointError::unsupported("linear attention with another activation than SiLU", "silu"))
        } else {
            Ok(self)
        }
    }
}

/// Whether each layer is recurrent, if the config has `layer_types`. The other layers must have one of the types `others`.
pub(crate) fn recurrent_layers(json: &Object, config: &Config, others: &[&str]) -> Result<Option<Vec<bool>>> {
    let Some(types) = json.get::<Vec<String>>("layer_types")? else { return Ok(None) };
    if types.len() != config.layers {
        return Err(json.invalid(format!("layer_types has {} entries for {} layers", types.len(), config.layers)));
    }
    match types.iter().find(|&name| name != "linear_attention" && !others.contains(&name.as_str())) {
        Some(name) => Err(CheckpointError::unsupported(
            format!("the layer type {name:?}"),
            format!("linear_attention, {}", others.join(", ")),
        )),
        None => Ok(Some(types.iter().map(|name| name == "linear_attention").collect())),
    }
}

/// Adds the recurrent layer whose tensors are in `module`.
pub(crate) fn delta_net(model: &mut Builder, module: &Layer, input: BufferId, net: &DeltaNet) -> Output {
    let (&DeltaNet { key_heads, value_heads, state, gate, form }, split) = (net, model.split);
    let tensors = Tensors::new(module, net, split);
    let (qkv, starts) = project(model, input, "recurrent_inputs", tensors.projections());
    let from = |index: usize| ColumnsFrom { buffer: qkv, first: starts[index] };
    let (gates, inputs, lower_bound, [norm, out]) = match form {
        DeltaForm::Separate | DeltaForm::Interleaved => (from(3), from(5), None, ["norm", "out_proj"]),
        DeltaForm::Kda { lower_bound, .. } => {
            let [gates, decays] = tensors.low_rank(model, input);
            (gates, decays, lower_bound, ["o_norm", "o_proj"])
        }
    };
    let (is_per_channel, betas) = (matches!(form, DeltaForm::Kda { .. }), from(starts.len().min(5) - 1));
    let biases = tensors.of_heads("dt_bias", if is_per_channel { state.key_dim } else { 1 });
    let [convolution, biases, log_rates] = [tensors.convolution(), vec![biases], vec![tensors.log_rates()]]
        .map(|parts| model.vector(VectorSpec { parts, adds_one: false, scale: 1.0 }));
    let whole = CacheGroup {
        kind: CacheKind::Recurrent(state),
        kv_type: KvType::Bf16,
        layers: Vec::new(),
        kv_heads: 0..value_heads as u32,
        query_heads: value_heads,
        head_dim: state.value_dim,
        retention: Retention::Snapshot,
    };
    let columns = Columns::sharded(split, |rank| times(rank.kv_heads(value_heads), state.value_dim));
    let attended = Inner::new(model, "attended", columns);
    let (output, heads_per_key) = (attended.buffer, value_heads / key_heads);
    let op = DeltaRule {
        qkv,
        heads_per_key,
        skipped_heads: tensors.values.start % heads_per_key,
        convolution,
        betas,
        decay: Decay { is_per_channel, inputs, biases, log_rates, lower_bound },
        norm: RmsNorm::new(module.name(norm)).load(model, state.value_dim),
        gates,
        gate,
        group: model.cache(module, whole),
        layer: module.number as u32,
        output,
    };
    model.push_and_gather(Op::DeltaRule(op), output);
    let output = attended.project_out(model, &module.name(out));
    if module.number + 1 == model.config.layers {
        let residual = model.residual();
        model.push(Op::KeepLogitsRows(vec![residual, output.buffer]));
    }
    output
}

/// Multiplies `input` by all of `sections`, into the buffer `name`. Returns it, and the first column of each section.
fn project(
    model: &mut Builder,
    input: BufferId,
    name: &'static str,
    sections: Vec<Vec<TensorRows>>,
) -> (BufferId, Vec<usize>) {
    let (mut starts, mut width) = (Vec::new(), 0);
    for section in &sections {
        starts.push(width);
        width += section.iter().map(|part| part.own.len()).sum::<usize>();
    }
    // Copies of one row pad the output. Nothing reads them.
    let (mut parts, padded) = (sections.concat(), width.next_multiple_of(ROW_MULTIPLE));
    let row = parts[0].own.start;
    parts.extend(vec![TensorRows { own: row..row + 1, ..parts[0].clone() }; padded - width]);
    (project_replicated(model, input, parts, name), starts)
}

fn times(range: Range<usize>, factor: usize) -> Range<usize> {
    range.start * factor..range.end * factor
}

/// Finds one rank's rows in the checkpoint.
struct Tensors<'a> {
    module: &'a Layer,
    net: &'a DeltaNet,
    /// The rank's value heads, and the key heads that serve them.
    values: Range<usize>,
    keys: Range<usize>,
}

impl<'a> Tensors<'a> {
    fn new(module: &'a Layer, net: &'a DeltaNet, split: Split) -> Self {
        let (values, heads_per_key) = (split.kv_heads(net.value_heads), net.value_heads / net.key_heads);
        Self { module, net, keys: values.start / heads_per_key..values.end.div_ceil(heads_per_key), values }
    }

    /// The rank's part of a tensor that has `size` rows for each value head.
    fn of_heads(&self, name: &str, size: usize) -> TensorRows {
        TensorRows::new(self.module.name(name), self.net.value_heads * size, times(self.values.clone(), size))
    }

    /// The rank's Q, K and V in the tensor `name`, which has all of Q, then all of K, then all of V.
    fn joined_qkv(&self, name: &str) -> [TensorRows; 3] {
        let &DeltaNet { key_heads, value_heads, state: RecurrentState { key_dim, value_dim }, .. } = self.net;
        let (keys, own_keys) = (key_heads * key_dim, times(self.keys.clone(), key_dim));
        [(0, own_keys.clone()), (keys, own_keys), (2 * keys, times(self.values.clone(), value_dim))].map(|(at, own)| {
            TensorRows::new(self.module.name(name), 2 * keys + value_heads * value_dim, at + own.start..at + own.end)
        })
    }

    /// The rank's Q, K and V in KDA's tensors `q_KIND`, `k_KIND` and `v_KIND`.
    fn separate_qkv(&self, kind: &str) -> [TensorRows; 3] {
        ["q", "k", "v"].map(|letter| self.of_heads(&format!("{letter}_{kind}.weight"), self.net.state.key_dim))
    }

    /// The rows of Q, K, V, the gates, the betas and the decays. KDA has no gates or decays here.
    fn projections(&self) -> Vec<Vec<TensorRows>> {
        let (qkv, rest) = match self.net.form {
            DeltaForm::Separate => {
                let of_heads = |letter, size| self.of_heads(&format!("in_proj_{letter}.weight"), size);
                let [betas, decays] = ["b", "a"].map(|letter| of_heads(letter, 1).sensitive());
                (self.joined_qkv("in_proj_qkv.weight"), vec![of_heads("z", self.net.state.value_dim), betas, decays])
            }
            DeltaForm::Interleaved => return self.interleaved_projections(),
            DeltaForm::Kda { .. } => (self.separate_qkv("proj"), vec![self.of_heads("b_proj.weight", 1).sensitive()]),
        };
        qkv.into_iter().chain(rest).map(|part| vec![part]).collect()
    }

    /// For each key head, one tensor has its Q, its K, its value heads' V, and their gates. The other has their betas
    /// and then their decays.
    fn interleaved_projections(&self) -> Vec<Vec<TensorRows>> {
        let &DeltaNet { key_heads, value_heads, state: RecurrentState { key_dim, value_dim }, .. } = self.net;
        let run = value_heads / key_heads;
        let (qkvz, ba) = (("in_proj_qkvz.weight", 2 * (key_dim + run * value_dim)), ("in_proj_ba.weight", 2 * run));
        let rows = |(name, stride): (&str, usize), key_head: usize, at: usize, len: usize| {
            let start = key_head * stride + at;
            TensorRows::new(self.module.name(name), key_heads * stride, start..start + len)
        };
        let of_keys = |at| self.keys.clone().map(|head| rows(qkvz, head, at, key_dim)).collect();
        let of_values = |tensor, at: usize, size: usize| {
            self.values.clone().map(move |head| rows(tensor, head / run, at + head % run * size, size))
        };
        let [values, gates] = [0, run * value_dim].map(|at| of_values(qkvz, 2 * key_dim + at, value_dim).collect());
        let [betas, decays] = [0, run].map(|at| of_values(ba, at, 1).map(TensorRows::sensitive).collect());
        vec![of_keys(0), of_keys(key_dim), values, gates, betas, decays]
    }

    fn convolution(&self) -> Vec<TensorRows> {
        let is_kda = matches!(self.net.form, DeltaForm::Kda { .. });
        let channels = if is_kda { self.separate_qkv("conv1d") } else { self.joined_qkv("conv1d.weight") };
        let taps = |TensorRows { name, rows, own, .. }| {
            TensorRows::flattened(name, &[rows, 1, CONVOLUTION_TAPS], times(own, CONVOLUTION_TAPS))
        };
        channels.map(taps).into()
    }

    fn log_rates(&self) -> TensorRows {
        let plain = self.of_heads("A_log", 1);
        match self.net.form {
            DeltaForm::Kda { has_padded_rates: true, .. } => {
                TensorRows::flattened(plain.name, &[1, 1, plain.rows, 1], plain.own)
            }
            _ => plain,
        }
    }

    /// KDA's gates and decays: `g_b_proj(g_a_proj(input))`, and the same with `f`. Every rank computes all of the first products.
    fn low_rank(&self, model: &mut Builder, input: BufferId) -> [ColumnsFrom; 2] {
        let rank = self.net.state.key_dim;
        let first =
            |letter| TensorRows::new(self.module.name(&format!("{letter}_a_proj.weight")), rank, 0..rank).sensitive();
        let both = project_replicated(model, input, vec![first("g"), first("f")], "low_ranks");
        let output = model.buffer("low_rank", Precision::Operand, Columns::replicated(rank));
        [("g", 0..rank, "recurrent_gates"), ("f", rank..2 * rank, "recurrent_decays")].map(|(letter, columns, name)| {
            model.push(Op::NormColumns { input: both, kept: columns.clone(), columns, norm: None, output, at: 0 });
            let second = self.of_heads(&format!("{letter}_b_proj.weight"), rank).sensitive();
            ColumnsFrom { buffer: project_replicated(model, output, vec![second], name), first: 0 }
        })
    }
}
