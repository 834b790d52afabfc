//! Model families. Each is one file that turns its own keys and defaults into a [`ModelConfig`].

pub(crate) mod dense;
mod gemma3;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;

use crate::ModelConfig;
use crate::error::{CheckpointError, Result};
use crate::json::Object;

const FAMILIES: &[Family] =
    &[llama::FAMILY, qwen2::FAMILY, qwen3::FAMILY, mistral::FAMILY, gemma3::FAMILY, gemma3::WITH_VISION];

pub(crate) struct Family {
    architecture: &'static str,
    model_type: &'static str,
    /// Refuses every variant that the engine would compute wrongly.
    pub(crate) read: fn(&Object) -> Result<ModelConfig>,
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
    let found = FAMILIES.iter().find(|it| fits(&architecture, it.architecture) && fits(&model_type, it.model_type));
    found.ok_or_else(|| {
        let supported: Vec<_> = FAMILIES.iter().map(|family| family.architecture).collect();
        CheckpointError::unsupported(what, supported.join(", "))
    })
}
