//! Model families. Each is one file, which reads its own keys of `config.json` and composes its layers.

mod deepseek_v3;
mod deepseek_v32;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod glm5_next;
mod glm_moe_dsa;
mod gpt_oss;
mod granite;
mod granite_moe;
mod kimi_linear;
mod llama;
mod mistral;
mod mixtral;
mod olmo2;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod smollm3;

use baton_checkpoint::{CheckpointError, Object};

use crate::Result;
use crate::builder::Builder;
use crate::config::Defaults;

const FAMILIES: &[Family] = &[
    llama::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_next::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5::WITH_VISION,
    qwen3_5_moe::FAMILY,
    qwen3_5_moe::WITH_VISION,
    mistral::FAMILY,
    gemma3::FAMILY,
    gemma3::WITH_VISION,
    gemma4::FAMILY,
    gemma4::WITH_VISION,
    gpt_oss::FAMILY,
    glm4_moe::FAMILY,
    granite::FAMILY,
    olmo2::FAMILY,
    smollm3::FAMILY,
    kimi_linear::FAMILY,
    glm5_next::FAMILY,
    qwen3_moe::FAMILY,
    mixtral::FAMILY,
    granite_moe::FAMILY,
    deepseek_v3::FAMILY,
    deepseek_v3::KIMI_K2,
    deepseek_v32::FAMILY,
    glm_moe_dsa::FAMILY,
];

#[derive(Debug)]
pub(crate) struct Family {
    /// As in the config's `architectures`.
    architecture: &'static str,
    pub model_type: &'static str,
    /// The key under which a config that also has a vision tower keeps the text model's.
    text_config: Option<&'static str>,
    pub defaults: Defaults,
    /// Composes one rank's program. It refuses every variant that it would compute wrongly.
    pub build: fn(&Object, &mut Builder) -> Result<()>,
}

impl Family {
    const fn new(
        architecture: &'static str,
        model_type: &'static str,
        defaults: Defaults,
        build: fn(&Object, &mut Builder) -> Result<()>,
    ) -> Self {
        Self { architecture, model_type, text_config: None, defaults, build }
    }

    /// The text model's keys in `json`. Whether its embeddings are tied may be said only at the top.
    pub fn text_model(&self, json: Object) -> Result<Object> {
        const TIED: &str = "tie_word_embeddings";
        let Some(key) = self.text_config else { return Ok(json) };
        let text = json.object(key)?.ok_or_else(|| json.invalid(format!("{key} is missing")))?;
        Ok(match (text.get::<bool>(TIED)?, json.get::<bool>(TIED)?) {
            (None, Some(is_tied)) => text.with(TIED, is_tied.into()),
            _ => text,
        })
    }
}

/// The family that `config.json` names. If it gives both an architecture and a model type, both must fit.
pub(crate) fn of(json: &Object) -> Result<&'static Family> {
    let architecture = json.get::<Vec<String>>("architectures")?.and_then(|names| names.into_iter().next());
    let model_type = json.get::<String>("model_type")?;
    let what = match (&architecture, &model_type) {
        (Some(architecture), Some(kind)) => format!("the architecture {architecture:?} (model type {kind:?})"),
        (Some(name), None) | (None, Some(name)) => format!("the architecture {name:?}"),
        (None, None) => return Err(json.invalid("it has neither architectures nor model_type")),
    };
    let fits = |given: &Option<String>, ours| given.as_ref().is_none_or(|given| given.eq_ignore_ascii_case(ours));
    let named = || FAMILIES.iter().filter(|family| fits(&architecture, family.architecture));
    named().find(|family| fits(&model_type, family.model_type)).ok_or_else(|| {
        if let (Some(known), Some(_), Some(kind)) = (named().next(), &architecture, &model_type) {
            let types: Vec<_> = named().map(|family| family.model_type).collect();
            let what = format!("the model type {kind:?} for {}", known.architecture);
            return CheckpointError::unsupported(what, types.join(", "));
        }
        let mut supported: Vec<_> = FAMILIES.iter().map(|family| family.architecture).collect();
        supported.dedup();
        CheckpointError::unsupported(what, supported.join(", "))
    })
}
