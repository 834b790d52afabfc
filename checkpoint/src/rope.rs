//! Rotary position embeddings: their settings in both config layouts, and the frequencies that follow.

use std::f64::consts::TAU;

use crate::error::{CheckpointError, Result};
use crate::json::Object;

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
    pub(crate) fn read(config: &Object, default_theta: f64, context_length: usize) -> Result<Rope> {
        // As in transformers, `rope_scaling` wins: it is what people add by hand to extend a context.
        let (scaling, parameters) = (config.object("rope_scaling")?, config.object("rope_parameters")?);
        let mut theta = None;
        for place in [scaling.as_ref(), parameters.as_ref(), Some(config)].into_iter().flatten() {
            refuse_other_rotations(place)?;
            theta = theta.or(positive(place, "rope_theta")?);
        }
        let scaling = scaling.or(parameters).map(|json| Scaling::read(&json, context_length)).transpose()?;
        Ok(Rope { theta: theta.unwrap_or(default_theta), scaling: scaling.unwrap_or(Scaling::None) })
    }

    /// `libm` is plain Rust, so unlike the system's `pow` it rounds the same way everywhere.
    pub(crate) fn frequencies(&self, head_dim: usize) -> Vec<f32> {
        let unscaled = (0..head_dim / 2).map(|pair| libm::pow(self.theta, -2.0 * pair as f64 / head_dim as f64));
        unscaled.map(|frequency| self.scaling.apply(frequency) as f32).collect()
    }
}

impl Scaling {
    fn read(json: &Object, context_length: usize) -> Result<Scaling> {
        let required = |key| positive(json, key)?.ok_or_else(|| json.invalid(format!("RoPE scaling lacks {key}")));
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
                    positive(json, "original_max_position_embeddings")?.unwrap_or(context_length as f64);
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
    if json.get("rope_interleaved")? == Some(true) {
        return Err(CheckpointError::unsupported("rope_interleaved", "rotating the two halves of a head"));
    }
    Ok(())
}

/// The bounds keep every frequency finite in f32.
fn positive(json: &Object, key: &str) -> Result<Option<f64>> {
    match json.get::<f64>(key)? {
        Some(value) if !(1e-6..=1e15).contains(&value) => {
            Err(json.invalid(format!("{key} is {value:?}, but must be from 1e-6 to 1e15")))
        }
        value => Ok(value),
    }
}
