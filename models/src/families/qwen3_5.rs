//! Qwen3.5's text model: Gated DeltaNet in most layers, and gated attention with partial RoPE in the others.

use std::num::NonZeroUsize;

use baton_checkpoint::Object;

use super::Family;
use crate::Result;
use crate::builder::{Builder, Layer};
use crate::config::{Defaults, refuse, refuse_false};
use crate::layers::{
    DeltaForm, DeltaNet, Gqa, Moe, QkNorm, Residual, RmsNorm, delta_net, gqa, mlp, moe, recurrent_layers,
};
use crate::mtp::MtpNames;
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("Qwen3_5ForCausalLM", "qwen3_5_text", DEFAULTS, build);
/// Its vision tower is left out.
pub(super) const WITH_VISION: Family = Family {
    text_config: Some("text_config"),
    ..Family::new("Qwen3_5ForConditionalGeneration", "qwen3_5", DEFAULTS, build)
};

pub(super) const DEFAULTS: Defaults = Defaults {
    hidden: 4096,
    intermediate: 12288,
    layers: 32,
    heads: 16,
    kv_heads: Some(4),
    head_dim: Some(256),
    vocab: 248_320,
    context_length: 32768,
    context_key: "max_position_embeddings",
    norm_epsilon: 1e-6,
    tied_embeddings: false,
    activation: ("hidden_act", "silu"),
};

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    decoder(json, model, DeltaForm::Separate, |_| None)
}

/// The decoder of Qwen3.5 and of Qwen3-Next. A layer for which `experts` gives nothing has a dense MLP.
pub(super) fn decoder(
    json: &Object,
    model: &mut Builder,
    form: DeltaForm,
    experts: impl Fn(&Layer) -> Option<Moe>,
) -> Result<()> {
    refuse(json, &["attention_bias"], "attention without biases")?;
    refuse_false(json, &["attn_output_gate"], "attention with an output gate")?;
    let config = model.config;
    let rope = Rope::read(json, 10_000.0, config.context_length)?.or_partial(0.25);
    let net = DeltaNet::read(json, &config, form)?;
    let period = json.get("full_attention_interval")?.map_or(4, NonZeroUsize::get);
    let is_recurrent = recurrent_layers(json, &config, &["full_attention"])?
        .unwrap_or_else(|| (1..=config.layers).map(|count| !count.is_multiple_of(period)).collect());

    model.mtp = Some(MtpNames::qwen());
    let named_norm = |name: String| RmsNorm { adds_one: true, ..RmsNorm::new(name) };
    let mut stream = Residual::embed(model, 1.0);
    for layer in model.layers() {
        let norm = |part| named_norm(layer.name(part));
        let input = stream.norm(model, norm("input_layernorm"));
        stream.add(if !model.builds_mtp && is_recurrent[layer.number] {
            delta_net(model, &layer.module("linear_attn"), input, &net)
        } else {
            let qk_norm = QkNorm::EachHead(["self_attn.q_norm", "self_attn.k_norm"].map(norm));
            gqa(model, &layer.module("self_attn"), input, Gqa { qk_norm, output_gate: true, ..Gqa::new(rope) })
        });
        let input = stream.norm(model, norm("post_attention_layernorm"));
        stream.add(match experts(&layer) {
            Some(experts) => moe(model, &layer.module("mlp"), input, &experts),
            None => mlp(model, &layer.module("mlp"), input),
        });
    }
    stream.sample(model, named_norm("model.norm".to_owned()));
    Ok(())
}
