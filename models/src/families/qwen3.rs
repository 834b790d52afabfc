//! Qwen3: a Qwen2 with norms on the heads of Q and K in place of biases.

use baton_checkpoint::Object;

use super::{Family, llama, qwen2};
use crate::Result;
use crate::builder::{Builder, Layer};
use crate::config::{Defaults, refuse};
use crate::layers::{Gqa, QkNorm, RmsNorm};

pub(super) const FAMILY: Family = Family::new("Qwen3ForCausalLM", "qwen3", DEFAULTS, build);

const DEFAULTS: Defaults = Defaults { head_dim: Some(128), ..qwen2::DEFAULTS };

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    refuse(json, &["attention_bias"], "Qwen3 layers without biases")?;
    let attention = qwen2::attention(json, &model.config)?;
    llama::decoder(model, |layer| Gqa { qk_norm: head_norms(layer), ..attention(layer) });
    Ok(())
}

/// A layer's norms on each head of Q and of K.
pub(super) fn head_norms(layer: &Layer) -> QkNorm {
    QkNorm::EachHead(["self_attn.q_norm", "self_attn.k_norm"].map(|part| RmsNorm::new(layer.name(part))))
}
