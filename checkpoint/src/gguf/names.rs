//! Gives each of a file's tensors the name that its family reads.

use std::collections::BTreeMap;

use super::header::Header;
use super::rope::DIVISORS;
use super::settings::EMBEDDING;
use super::view::{Step, Swap, View};
use crate::error::Result;

/// Several times the experts' matrices in the largest published model.
const MAX_VIEWS: usize = 1 << 19;

/// A name in the file, and the family's. If they end in a dot, they go on with `weight` or `bias`.
pub(super) type Rename = (&'static str, &'static str);

const OUTSIDE_LAYERS: &[Rename] = &[
    (EMBEDDING, "model.embed_tokens.weight"),
    ("output.", "lm_head."),
    ("output_norm.", "model.norm."),
    ("per_layer_token_embd.", "model.embed_tokens_per_layer."),
    ("per_layer_model_proj.", "model.per_layer_model_projection."),
    ("per_layer_proj_norm.", "model.per_layer_projection_norm."),
];

const IN_LAYERS: &[Rename] = &[
    ("attn_norm.", "input_layernorm."),
    ("attn_q_norm.", "self_attn.q_norm."),
    ("attn_k_norm.", "self_attn.k_norm."),
    ("attn_output.", "self_attn.o_proj."),
    ("attn_sinks.weight", "self_attn.sinks"),
    ("post_attention_norm.", "post_attention_layernorm."),
    ("ffn_norm.", "post_attention_layernorm."),
    ("post_ffw_norm.", "post_feedforward_layernorm."),
    ("ffn_gate.", "mlp.gate_proj."),
    ("ffn_up.", "mlp.up_proj."),
    ("ffn_down.", "mlp.down_proj."),
];

/// How the tensors in a model's layers are read. A later rule for a tensor replaces an earlier one.
///
/// A rule for `recurrent NAME` holds only in recurrent layers, where `attn_qkv` is another tensor than in the others.
pub(super) struct Names {
    rules: BTreeMap<String, Vec<Target>>,
    /// Whether the converter added 1 to the weights of norms.
    pub norms_have_one_added: bool,
}

/// A tensor that a family reads. With `{}` in its name, there is one for each entry of a stack.
type Target = (String, Vec<Step>);

impl Names {
    pub fn new() -> Self {
        let mut names = Self { rules: BTreeMap::new(), norms_have_one_added: false };
        names.rename(IN_LAYERS);
        names
    }

    pub fn rename(&mut self, renames: &[Rename]) {
        renames.iter().for_each(|(from, to)| self.undo(from, to, []));
    }

    pub fn undo(&mut self, from: &str, to: &str, steps: impl Into<Vec<Step>>) {
        self.rules.insert(from.to_owned(), vec![(to.to_owned(), steps.into())]);
    }

    /// Lets a file have the tensor `from`, which is a copy of another.
    pub fn pass_over(&mut self, from: &str) {
        self.rules.insert(from.to_owned(), Vec::new());
    }

    /// The tensor `from` is the rows of other tensors, whose rules then apply. Each has so many equal shares of it.
    pub fn split(&mut self, from: &str, parts: &[(&str, usize)]) {
        let (all, mut start) = (parts.iter().map(|part| part.1).sum(), 0);
        let targets = parts.iter().map(|&(part, shares)| {
            let (to, steps) = &self.rules[part][0];
            start += shares;
            (to.clone(), [&[Step::Shares(start - shares..start, all)], &steps[..]].concat())
        });
        let targets = targets.collect();
        self.rules.insert(from.to_owned(), targets);
    }

    /// Has `step` come first in the rule for `from`.
    pub fn first(&mut self, from: &str, step: Step) {
        self.rules.get_mut(from).into_iter().flatten().for_each(|(_, steps)| steps.insert(0, step.clone()));
    }

    /// Q, K and V, apart or in one tensor. With `paired`, the converter put the two halves of each head of Q and of K in turn.
    pub fn attention(&mut self, [heads, kv_heads]: [usize; 2], paired: Option<usize>) {
        let steps = Vec::from_iter(paired.map(|pairs| Step::SwapRows(Swap { skip: 0, a: 2, b: pairs, run: 1 })));
        self.undo("attn_q.", "self_attn.q_proj.", steps.clone());
        self.undo("attn_k.", "self_attn.k_proj.", steps);
        self.undo("attn_v.", "self_attn.v_proj.", []);
        self.split("attn_qkv.", &[("attn_q.", heads), ("attn_k.", kv_heads), ("attn_v.", kv_heads)]);
    }

    /// Stacked experts, with their `router` and their `shared` expert, all of whose names start with `module`.
    pub fn experts(&mut self, module: &str, router: &str, shared: &str) {
        for matrix in ["gate", "up", "down"] {
            self.undo(&format!("ffn_{matrix}_exps."), &format!("{module}experts.{{}}.{matrix}_proj."), []);
            self.undo(&format!("ffn_{matrix}_shexp."), &format!("{module}{shared}.{matrix}_proj."), []);
        }
        self.split("ffn_gate_up_exps.", &[("ffn_gate_exps.", 1), ("ffn_up_exps.", 1)]);
        self.undo("ffn_gate_inp.", &format!("{module}{router}."), []);
        self.undo("ffn_gate_inp_shexp.", &format!("{module}shared_expert_gate."), []);
        self.undo("exp_probs_b.bias", &format!("{module}gate.e_score_correction_bias"), []);
    }

    /// Every tensor of a model that has `layers`, and then more up to `blocks` for multi-token prediction.
    pub fn views(&self, header: &Header, layers: usize, blocks: usize) -> Result<BTreeMap<String, View>> {
        let outside = OUTSIDE_LAYERS.iter().map(|&(from, to)| (from.to_owned(), vec![(to.to_owned(), Vec::new())]));
        let (outside, mut views) = (BTreeMap::from_iter(outside), BTreeMap::new());
        let invalid = |name: &str, problem: &str| header.metadata.invalid(format!("the tensor {name:?} {problem}"));
        for (name, stored) in header.tensors.iter().filter(|(name, _)| *name != DIVISORS) {
            let (prefix, found) = match in_layer(name) {
                Some((layer, _)) if (layers..blocks).contains(&layer) => continue,
                Some((layer, rest)) => {
                    let is_recurrent = header.tensors.contains_key(&format!("blk.{layer}.ssm_a"));
                    let own = rule(&self.rules, &format!("recurrent {rest}")).filter(|_| is_recurrent);
                    (format!("model.layers.{layer}."), own.or(rule(&self.rules, rest)))
                }
                None => (String::new(), rule(&outside, name)),
            };
            let (targets, suffix) = found.ok_or_else(|| invalid(name, "has no place in the model"))?;
            let has_one = self.norms_have_one_added && name.ends_with("norm.weight") && !name.contains("ssm_norm");
            for (to, steps) in targets {
                let steps = [&steps[..], if has_one { &[Step::Map(|weight| weight - 1.0)] } else { &[] }].concat();
                let mut add = |to: &str, stored| {
                    let view =
                        View::new(stored, &steps).ok_or_else(|| invalid(name, "does not fit the model's sizes"))?;
                    match views.insert(format!("{prefix}{to}{suffix}"), view) {
                        Some(_) => Err(invalid(name, "repeats another")),
                        None if views.len() > MAX_VIEWS => Err(invalid(name, "stacks too many matrices")),
                        None => Ok(()),
                    }
                };
                if to.contains("{}") {
                    (0..)
                        .zip(stored.entries())
                        .try_for_each(|(at, it): (usize, _)| add(&to.replace("{}", &at.to_string()), it))?;
                } else {
                    add(to, stored.clone())?;
                }
            }
        }
        Ok(views)
    }
}

/// The layer, and the rest of the name.
fn in_layer(name: &str) -> Option<(usize, &str)> {
    let (layer, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

/// The rule for `name`, and what its targets' names go on with.
fn rule<'a>(rules: &'a BTreeMap<String, Vec<Target>>, name: &str) -> Option<(&'a [Target], &'static str)> {
    ["", "weight", "bias"].into_iter().find_map(|suffix| Some((&rules.get(name.strip_suffix(suffix)?)?[..], suffix)))
}
