//! Rotary position embeddings: their settings in both config layouts, and the frequencies that follow.

use std::f64::consts::TAU;

use baton_checkpoint::{CheckpointError, Object};

use crate::Result;

const LAYER_TYPES: [&str; 2] = ["full_attention", "sliding_attention"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rope {
    theta: f64,
    scaling: Scaling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    /// Pairs that turn fewer than `low` times over the original context slow down by `factor`, those that turn more
    /// than `high` times are kept, and those between are blended.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original_context: f64,
    },
}

impl Rope {
    /// The RoPE of a model that has one for all layers.
    pub(crate) fn read(config: &Object, default_theta: f64, context_length: usize) -> Result<Rope> {
        Rope::with(config, config.object("rope_parameters")?.as_ref(), default_theta, context_length)
    }

    /// The RoPE of the full-attention layers, in a model whose sliding layers have their own.
    pub(crate) fn read_full(config: &Object, default_theta: f64, context_length: usize) -> Result<Rope> {
        Rope::with(config, parameters_of(config, LAYER_TYPES[0])?.as_ref(), default_theta, context_length)
    }

    /// The RoPE of such a model's sliding layers, to which `rope_theta` and `rope_scaling` do not apply.
    pub(crate) fn read_sliding(config: &Object, default_theta: f64, context_length: usize) -> Result<Rope> {
        let theta = config.positive("rope_local_base_freq")?.unwrap_or(default_theta);
        match parameters_of(config, LAYER_TYPES[1])? {
            Some(parameters) => Rope::with(&parameters, Some(&parameters), theta, context_length),
            None => Ok(Rope { theta, scaling: Scaling::None }),
        }
    }

    fn with(config: &Object, parameters: Option<&Object>, default_theta: f64, context_length: usize) -> Result<Rope> {
        // As in transformers, `rope_scaling` wins: it is what people add by hand to extend a context.
        let scaling = config.object("rope_scaling")?;
        let mut theta = None;
        for place in [scaling.as_ref(), parameters, Some(config)].into_iter().flatten() {
            refuse_other_rotations(place)?;
            theta = theta.or(place.positive("rope_theta")?);
        }
        let scaling = scaling.as_ref().or(parameters).map(|json| Scaling::read(json, context_length)).transpose()?;
        Ok(Rope { theta: theta.unwrap_or(default_theta), scaling: scaling.unwrap_or(Scaling::None) })
    }

    /// Radians per position for each of a head's pairs.
    ///
    /// `libm` is plain Rust, so unlike the system's `pow` it rounds the same way everywhere.
    pub(crate) fn frequencies(&self, head_dim: usize) -> Vec<f32> {
        let unscaled = (0..head_dim / 2).map(|pair| libm::pow(self.theta, -2.0 * pair as f64 / head_dim as f64));
        unscaled.map(|frequency| self.scaling.apply(frequency) as f32).collect()
    }
}

impl Scaling {
    fn read(json: &Object, context_length: usize) -> Result<Scaling> {
        let required = |key| json.positive(key)?.ok_or_else(|| json.invalid(format!("RoPE scaling lacks {key}")));
        match json.get::<String>("rope_type")?.or(json.get("type")?).as_deref() {
            None if json.get::<f64>("factor")?.is_some() => Err(json.invalid("RoPE scaling lacks rope_type")),
            None | Some("default") => Ok(Scaling::None),
            Some("linear") => Ok(Scaling::Linear { factor: required("factor")? }),
            Some("llama3") => {
                let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
                if high < low {
                    return Err(json.invalid(format!("high_freq_factor ({high}) is below low_freq_factor ({low})")));
                }
                let original_context =
                    json.positive("original_max_position_embeddings")?.unwrap_or(context_length as f64);
                Ok(Scaling::Llama3 { factor: required("factor")?, low, high, original_context })
            }
            Some(other) => {
                Err(CheckpointError::unsupported(format!("the RoPE type {other:?}"), "default, linear, llama3"))
            }
        }
    }

    fn apply(self, frequency: f64) -> f64 {
        match self {
            Scaling::None => frequency,
            Scaling::Linear { factor } => frequency / factor,
            Scaling::Llama3 { factor, low, high, original_context } => {
                let turns = original_context * frequency / TAU;
                let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
                kept * frequency + (1.0 - kept) * frequency / factor
            }
        }
    }
}

fn refuse_other_rotations(json: &Object) -> Result<()> {
    if let Some(share) = json.get::<f64>("partial_rotary_factor")?.filter(|&share| share != 1.0) {
        return Err(CheckpointError::unsupported(format!("partial_rotary_factor {share}"), "rotating whole heads"));
    }
    if let Some(key) = LAYER_TYPES.iter().find(|&&key| json.fields().contains_key(key)) {
        return Err(CheckpointError::unsupported(format!("RoPE settings under {key}"), "the same in every layer"));
    }
    if json.get("rope_interleaved")? == Some(true) {
        return Err(CheckpointError::unsupported("rope_interleaved", "rotating the two halves of a head"));
    }
    Ok(())
}

/// The part of `rope_parameters` for one type of layer, in a model that has a part for each.
fn parameters_of(config: &Object, layer_type: &str) -> Result<Option<Object>> {
    let Some(parameters) = config.object("rope_parameters")? else { return Ok(None) };
    match parameters.fields().keys().find(|key| !LAYER_TYPES.contains(&key.as_str())) {
        Some(key) => Err(config.invalid(format!("rope_parameters has {key:?}, but this model's are by layer type"))),
        None => parameters.object(layer_type),
    }
}
