//! OLMo 2: norms on the outputs of attention and of the MLP in place of their inputs, and on all of Q and all of K.

use baton_checkpoint::Object;

use super::{Family, llama};
use crate::Result;
use crate::builder::Builder;
use crate::config::{Defaults, refuse};
use crate::layers::{Gqa, QkNorm, Residual, RmsNorm, gqa, mlp};
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("Olmo2ForCausalLM", "olmo2", DEFAULTS, build);

const DEFAULTS: Defaults = Defaults { vocab: 50304, norm_epsilon: 1e-5, ..llama::DEFAULTS };

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    refuse(json, &["attention_bias"], "OLMo 2 layers without biases")?;
    let rope = Rope::read(json, llama::ROPE_THETA, model.config.context_length)?;
    model.config.refuse_windows(json)?;

    let mut stream = Residual::embed(model, 1.0);
    for layer in model.layers() {
        let norm = |part| RmsNorm::new(layer.name(part));
        let qk_norm = QkNorm::AllHeads(["self_attn.q_norm", "self_attn.k_norm"].map(norm));
        let attention = Gqa { qk_norm, ..Gqa::new(rope) };

        let input = stream.read(model);
        stream.add(gqa(model, &layer.module("self_attn"), input, attention).normed(norm("post_attention_layernorm")));
        let input = stream.read(model);
        stream.add(mlp(model, &layer.module("mlp"), input).normed(norm("post_feedforward_layernorm")));
    }
    stream.sample(model, RmsNorm::new("model.norm"));
    Ok(())
}
