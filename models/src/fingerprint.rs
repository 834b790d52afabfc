//! The part of a model's fingerprint that its tensors do not give: its sizes, and the settings in its program.
//!
//! Page keys are rooted in the fingerprint, so a change to these bytes empties every cache. Only departures from a Llama
//! are named. A new setting then leaves the fingerprints of other models as they are.

use std::collections::HashMap;

use baton_checkpoint::Fingerprint;
use baton_program::{
    Activation, CacheKind, CachedKey, Combine, Decay, Delta, DeltaRule, Experts, HeadLinear, IndexTopK, LatentAttend,
    LatentStore, Norm, Op, OutputGate, Program, ReadStreams, Rope, RotateHeads, Rotation, Route, Scoring, StreamMixing,
    WriteStreams,
};

use crate::config::Config;
use crate::layers::default_scale;

/// Settings that are on or off for a whole model, in the order in which they are hashed.
const FLAGS: [&str; 5] = ["gelu_tanh", "qkv_bias", "head_norms", "output_norms", "norms_add_one"];

/// `program` is the whole model's.
pub(crate) fn of_settings(config: &Config, program: &Program) -> Fingerprint {
    let &Config { hidden, intermediate, layers, heads, kv_heads, head_dim, vocab, norm_epsilon, .. } = config;
    let mut settings = Settings { program, config, seen: HashMap::new(), exceptions: Vec::new() };
    program.ops.iter().for_each(|op| settings.note_op(op));
    let usual = |name: &str| settings.seen.get(name).map(|(first, _)| &first[..]);
    // Where no layer keeps the whole context, the next group's RoPE stands for the first's.
    let rope = |group: usize| (group..program.caches.len()).find_map(|group| usual(&format!("rope {group}")));

    let mut fingerprint = Fingerprint::default();
    fingerprint.sizes(&[hidden, intermediate, layers, heads, kv_heads, head_dim, vocab, config.tied_embeddings.into()]);
    fingerprint.values(rope(0).unwrap_or_default());
    fingerprint.values(&[norm_epsilon]);
    FLAGS.into_iter().filter(|flag| usual(flag) == Some(&[1.0])).for_each(|flag| fingerprint.text(flag));
    let scales = ["attention_scale", "embedding_scale"].map(|name| usual(name).unwrap_or_default()).concat();
    if scales != [default_scale(head_dim as f32), 1.0] {
        fingerprint.text("scales");
        fingerprint.values(&scales);
    }
    for (index, group) in program.caches.iter().enumerate().skip(1) {
        fingerprint.text("window");
        fingerprint.sizes(&[group.retention.visible_tokens()]);
        fingerprint.sizes(&group.layers.iter().map(|&layer| layer as usize).collect::<Vec<_>>());
        fingerprint.values(rope(index).unwrap_or_default());
    }
    for (index, group) in program.caches.iter().enumerate() {
        let shape = [group.query_heads, group.kv_heads.len(), group.head_dim];
        if (group.kind, shape) != (CacheKind::KeysAndValues, [heads, kv_heads, head_dim]) {
            fingerprint.text(&format!("cache {index} holds {:?}", group.kind));
            fingerprint.sizes(&shape);
        }
    }
    for (name, occurrence, values) in &settings.exceptions {
        fingerprint.text(name);
        fingerprint.sizes(&[*occurrence, values.len()]);
        fingerprint.values(values);
    }
    fingerprint
}

struct Settings<'a> {
    program: &'a Program,
    config: &'a Config,
    /// Each setting's usual values, and how many operations have had it so far.
    seen: HashMap<String, (Vec<f32>, usize)>,
    /// Each occurrence of a setting that has other values than its usual ones.
    exceptions: Vec<(String, usize, Vec<f32>)>,
}

impl Settings<'_> {
    /// Every field is spelled out, so that a new one does not compile until someone decides whether it belongs here.
    /// Buffers and matrices follow from the sizes and the tensors.
    fn note_op(&mut self, op: &Op) {
        match *op {
            Op::Embed { scale, table: _, output: _ } => self.note("embedding_scale", &[scale]),
            Op::AddNorm { delta, norm, residual: _, output: _ } => {
                if let Some(Delta { bias, norm, scale, combine, buffer: _ }) = delta {
                    let combine = match combine {
                        Combine::Add => 0.0,
                        Combine::AddThenScale(_) => 1.0,
                        Combine::Replace => 2.0,
                    };
                    self.note_departure("addition", &[bias.is_some().into(), combine], &[0.0, 0.0]);
                    self.note("output_norms", &[norm.is_some().into()]);
                    self.note_departure("residual_scale", &[scale], &[1.0]);
                    self.note_norms(norm);
                }
                self.note_departure("input_norm", &[norm.is_some().into()], &[1.0]);
                self.note_norms(norm);
            }
            Op::NormColumns { ref columns, norm, input: _, kept: _, output: _, at: _ } => {
                self.note_departure("norm_columns", &[columns.len() as f32, norm.is_some().into()], &[]);
                self.note_norms(norm);
            }
            Op::GatedLinear { activation, input: _, matrix: _, output: _ } => self.note_activation(activation),
            Op::Route(Route {
                scoring,
                groups,
                kept_groups,
                top_k,
                renormalize,
                scale,
                input: _,
                router: _,
                experts: _,
                has_shared_gate: _,
                logit_bias: _,
                choice_bias: _,
                expert_scales: _,
                store: _,
                output: _,
            }) => {
                let choice = [groups, kept_groups, top_k, renormalize.into(), (scoring == Scoring::Sigmoid).into()];
                self.note_departure("route", &choice.map(|size| size as f32), &[]);
                self.note_departure("route_scale", &[scale], &[1.0]);
            }
            Op::Experts(Experts {
                activation,
                input: _,
                is_partial: _,
                routes: _,
                top_k: _,
                split: _,
                intermediate: _,
                matrices: _,
                biases: _,
                shared: _,
                output: _,
            }) => self.note_activation(activation),
            Op::RopeStore { bias, head_norms, value_norm, rope, group, qkv: _, layer: _ } => {
                self.note_departure("value_norm", value_norm.as_slice(), &[]);
                self.note("qkv_bias", &[bias.is_some().into()]);
                self.note("head_norms", &[head_norms.is_some().into()]);
                self.note_norms(head_norms.into_iter().flatten());
                self.note_rope(group, &self.program.ropes[rope.0]);
            }
            Op::RopeQueries { norm, rope, group, layer, queries: _ } => {
                self.note_departure("shared_kv", &[layer as f32, norm.is_some().into()], &[]);
                self.note_norms(norm);
                self.note_rope(group, &self.program.ropes[rope.0]);
            }
            Op::Attend { scale, sinks, qkv: _, group: _, layer: _, output: _ } => {
                self.note("attention_scale", &[scale]);
                self.note_departure("sinks", &[sinks.is_some().into()], &[0.0]);
            }
            Op::PerLayerInput { norm, at, gates: _, projected: _, embedded: _, output: _ } => {
                self.note_departure("per_layer_input", &[at as f32], &[]);
                self.note_norms([norm]);
            }
            Op::Sample { soft_cap, input: _, head: _ } => self.note_departure("soft_cap", soft_cap.as_slice(), &[]),
            Op::SigmoidGate { gates: _, output: _ } => self.note_departure("sigmoid_gate", &[1.0], &[]),
            Op::LatentStore(LatentStore { latent, index, input: _, layer: _ }) => {
                self.note_departure("indexer", &[index.is_some().into()], &[]);
                for CachedKey { norm, bias, rotation, group: _, first: _, pool_bias: _ } in
                    [latent].into_iter().chain(index)
                {
                    self.note_departure("cached_key", &[bias.is_some().into(), rotation.is_some().into()], &[]);
                    self.note_norms([norm]);
                    rotation.into_iter().for_each(|rotation| self.note_rotation(rotation));
                }
            }
            Op::RotateHeads(RotateHeads { rotation, buffer: _, heads: _ }) => self.note_rotation(rotation),
            Op::HeadLinear(HeadLinear { first, input: _, heads: _, output: _ }) => {
                let matrix = &self.program.matrices[first.0];
                self.note_departure("head_linear", &[matrix.inputs as f32, matrix.outputs() as f32], &[]);
            }
            Op::IndexTopK(IndexTopK {
                top_k,
                queries: _,
                weights: _,
                first_weight: _,
                group: _,
                layer: _,
                output: _,
            }) => {
                self.note_departure("index_top_k", &[top_k as f32], &[]);
            }
            Op::LatentAttend(LatentAttend {
                scale,
                selection,
                absorbed: _,
                queries: _,
                group: _,
                layer: _,
                output: _,
            }) => {
                self.note_departure("latent_attention", &[scale, selection.is_some().into()], &[]);
            }
            Op::ReadStreams(ReadStreams { mixing, streams: _, output: _ }) => {
                if let Some(StreamMixing { norm_epsilon, epsilon, iterations, weights: _, biases: _, scales: _ }) =
                    mixing
                {
                    self.note_departure("stream_mixing", &[norm_epsilon, epsilon, iterations as f32], &[]);
                }
            }
            Op::WriteStreams(WriteStreams { input: _, weights: _, streams: _ }) => {}
            Op::DeltaRule(rule) => self.note_delta_rule(rule),
            Op::Linear { input: _, matrix: _, output: _ } => {}
            Op::Receive { output: _ }
            | Op::Send { input: _ }
            | Op::Gather(_)
            | Op::AllReduce(_)
            | Op::KeepLogitsRows(_) => {}
        }
    }

    fn note_activation(&mut self, activation: Activation) {
        self.note("gelu_tanh", &[(activation == Activation::GeluTanh).into()]);
        match activation {
            Activation::Silu | Activation::GeluTanh => {}
            Activation::Clamped { limit, alpha, up_offset } => {
                self.note_departure("clamped", &[limit, alpha, up_offset], &[]);
            }
        }
    }

    /// For the RoPE of a layer in cache group `group`.
    fn note_rope(&mut self, group: usize, Rope { frequencies, scale, is_interleaved }: &Rope) {
        self.note(&format!("rope {group}"), frequencies);
        let form = [frequencies.len() as f32, *scale, (*is_interleaved).into()];
        self.note_departure("rope_form", &form, &[(self.config.head_dim / 2) as f32, 1.0, 0.0]);
    }

    fn note_rotation(&mut self, Rotation { rope, first }: Rotation) {
        let Rope { frequencies, scale, is_interleaved } = &self.program.ropes[rope.0];
        self.note_departure(
            "rotation",
            &[frequencies, &[*scale, (*is_interleaved).into(), first as f32][..]].concat(),
            &[],
        );
    }

    fn note_delta_rule(&mut self, rule: DeltaRule) {
        let DeltaRule {
            heads_per_key,
            decay: Decay { is_per_channel, lower_bound, inputs: _, biases: _, log_rates: _ },
            norm,
            gate,
            qkv: _,
            skipped_heads: _,
            convolution: _,
            betas: _,
            gates: _,
            group: _,
            layer: _,
            output: _,
        } = rule;
        let form = [
            heads_per_key as f32,
            is_per_channel.into(),
            lower_bound.unwrap_or(0.0),
            (gate == OutputGate::Silu).into(),
        ];
        self.note_departure("delta_rule", &form, &[]);
        self.note_norms([norm]);
    }

    fn note_norms(&mut self, norms: impl IntoIterator<Item = Norm>) {
        for Norm { weight, epsilon } in norms {
            let weight = &self.program.vectors[weight.0];
            self.note("norms_add_one", &[weight.adds_one.into()]);
            self.note_departure("norm", &[weight.scale, epsilon], &[1.0, self.config.norm_epsilon]);
        }
    }

    /// For a setting whose usual values are those of its first occurrence. [`of_settings`] must hash those.
    fn note(&mut self, name: &str, values: &[f32]) {
        self.note_departure(name, values, values);
    }

    /// For a setting whose usual values are a Llama's.
    fn note_departure(&mut self, name: &str, values: &[f32], llama: &[f32]) {
        let (usual, count) = self.seen.entry(name.to_owned()).or_insert_with(|| (llama.to_vec(), 0));
        if usual != values {
            self.exceptions.push((name.to_owned(), *count, values.to_vec()));
        }
        *count += 1;
    }
}
