//! Qwen3: a Qwen2 with norms on the heads of Q and K in place of biases.

use baton_checkpoint::Object;

use super::{Family, llama, qwen2};
use crate::Result;
use crate::builder::Builder;
use crate::config::{Defaults, refuse};
use crate::layers::{Gqa, QkNorm, RmsNorm};

pub(super) const FAMILY: Family = Family::new("Qwen3ForCausalLM", "qwen3", DEFAULTS, build);

const DEFAULTS: Defaults = Defaults { head_dim: Some(128), ..qwen2::DEFAULTS };

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    refuse(json, &["attention_bias"], "Qwen3 layers without biases")?;
    let attention = qwen2::attention(json, &model.config)?;
    llama::decoder(model, |layer| {
        let norms = ["self_attn.q_norm", "self_attn.k_norm"].map(|part| RmsNorm::new(layer.name(part)));
        Gqa { qk_norm: QkNorm::EachHead(norms), ..attention(layer) }
    });
    Ok(())
}
