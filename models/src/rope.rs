//! Rotary position embeddings: their settings in both config layouts, and the frequencies that follow.

use std::f64::consts::TAU;

use baton_checkpoint::{CheckpointError, Object};

use crate::Result;

const LAYER_TYPES: [&str; 2] = ["full_attention", "sliding_attention"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rope {
    theta: f64,
    scaling: Scaling,
    /// `partial_rotary_factor`: the share of a head that is rotated, if the config gives one.
    share: Option<f64>,
    is_interleaved: bool,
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
    Yarn(Yarn),
    /// As `Linear`, but pairs span the whole head even if only a share of them turn.
    Proportional {
        factor: f64,
    },
}

/// As Llama 3's scaling, but the blend is linear in the pair's number, and the rotated values grow.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Yarn {
    factor: f64,
    /// Pairs that turn more than `beta_fast` times over the original context are kept, and those that turn fewer than
    /// `beta_slow` times slow down by `factor`.
    beta_fast: f64,
    beta_slow: f64,
    original_context: f64,
    /// Whether the blend starts and ends at whole pairs.
    truncate: bool,
    /// Multiplies the cosine and the sine.
    attention_factor: f64,
    mscale_all_dim: Option<f64>,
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
            Some(parameters) => {
                let rope = Rope::with(&parameters, Some(&parameters), theta, context_length)?;
                Ok(Rope { share: rope.share.or(share_in(config)?), ..rope })
            }
            None => Ok(Rope { theta, scaling: Scaling::None, share: share_in(config)?, is_interleaved: false }),
        }
    }

    /// `config`, with `defaults` as its `rope_parameters` if it has neither those nor `rope_scaling`.
    pub(crate) fn settings_or(config: &Object, defaults: &str) -> Object {
        let has = |key: &str| config.fields().get(key).is_some_and(|value| !value.is_null());
        if has("rope_parameters") || has("rope_scaling") {
            return config.clone();
        }
        config.with("rope_parameters", defaults.parse().expect("a family's defaults are JSON"))
    }

    fn with(config: &Object, parameters: Option<&Object>, default_theta: f64, context_length: usize) -> Result<Rope> {
        // As in transformers, `rope_scaling` wins: it is what people add by hand to extend a context.
        let scaling = config.object("rope_scaling")?;
        let (mut theta, mut share) = (None, None);
        for place in [scaling.as_ref(), parameters, Some(config)].into_iter().flatten() {
            refuse_other_rotations(place)?;
            theta = theta.or(place.positive("rope_theta")?);
            share = share.or(share_in(place)?);
        }
        let scaling = scaling.as_ref().or(parameters).map(|json| Scaling::read(config, json, context_length));
        let (theta, scaling) = (theta.unwrap_or(default_theta), scaling.transpose()?.unwrap_or(Scaling::None));
        if theta <= 1.0 && matches!(scaling, Scaling::Yarn(_)) {
            return Err(config.invalid(format!("rope_theta is {theta}, but YaRN needs one above 1")));
        }
        Ok(Rope { theta, scaling, share, is_interleaved: false })
    }

    /// Rotates `share` of each head, unless the config has a `partial_rotary_factor`.
    pub(crate) fn or_partial(self, share: f64) -> Rope {
        Rope { share: self.share.or(Some(share)), ..self }
    }

    /// Pairs neighbouring values if `is_interleaved`. Only latent attention takes such a RoPE.
    pub(crate) fn interleaved(self, is_interleaved: bool) -> Rope {
        Rope { is_interleaved, ..self }
    }

    /// What DeepSeek's attention multiplies its scores by, under YaRN with `mscale_all_dim`.
    pub(crate) fn score_factor(&self) -> f64 {
        let Scaling::Yarn(Yarn { factor, mscale_all_dim: Some(weight), .. }) = self.scaling else { return 1.0 };
        mscale(factor, weight) * mscale(factor, weight)
    }

    /// What kernels apply to heads of `size` values.
    ///
    /// `libm` is plain Rust, so unlike the system's `pow` it rounds the same way everywhere.
    pub(crate) fn for_heads_of(&self, size: usize) -> baton_program::Rope {
        let rotated = (size as f64 * self.share.unwrap_or(1.0)) as usize;
        let width = if matches!(self.scaling, Scaling::Proportional { .. }) { size } else { rotated };
        let frequency = |pair: usize| {
            let unscaled = libm::pow(self.theta, -2.0 * pair as f64 / width as f64);
            (match self.scaling {
                Scaling::None => unscaled,
                Scaling::Proportional { .. } if pair >= rotated / 2 => 0.0,
                Scaling::Linear { factor } | Scaling::Proportional { factor } => unscaled / factor,
                Scaling::Llama3 { factor, low, high, original_context } => {
                    let turns = original_context * unscaled / TAU;
                    let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
                    blend(unscaled, kept, factor)
                }
                Scaling::Yarn(yarn) => blend(unscaled, yarn.kept(pair, width, self.theta), yarn.factor),
            }) as f32
        };
        let scale = if let Scaling::Yarn(yarn) = self.scaling { yarn.attention_factor as f32 } else { 1.0 };
        let frequencies = (0..width.div_ceil(2)).map(frequency).collect();
        baton_program::Rope { frequencies, scale, is_interleaved: self.is_interleaved }
    }
}

/// `frequency`, of which the share `kept` stays as it is and the rest slows down by `factor`.
fn blend(frequency: f64, kept: f64, factor: f64) -> f64 {
    kept * frequency + (1.0 - kept) * frequency / factor
}

impl Scaling {
    /// `json` is the part of `config` that names the type.
    fn read(config: &Object, json: &Object, context_length: usize) -> Result<Scaling> {
        let required = |key| json.positive(key)?.ok_or_else(|| json.invalid(format!("RoPE scaling lacks {key}")));
        match json.get::<String>("rope_type")?.or(json.get("type")?).as_deref() {
            None if json.get::<f64>("factor")?.is_some() => Err(json.invalid("RoPE scaling lacks rope_type")),
            // Text has the same position in each of M-RoPE's sections, which makes it plain RoPE.
            None | Some("default" | "mrope") => Ok(Scaling::None),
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
            Some("proportional") => Ok(Scaling::Proportional { factor: json.positive("factor")?.unwrap_or(1.0) }),
            Some("yarn") => Yarn::read(config, json, context_length).map(Scaling::Yarn),
            Some(other) => Err(CheckpointError::unsupported(
                format!("the RoPE type {other:?}"),
                "default, linear, llama3, yarn, proportional",
            )),
        }
    }
}

impl Yarn {
    fn read(config: &Object, json: &Object, context_length: usize) -> Result<Yarn> {
        // As in transformers, a zero counts as absent.
        let optional = |key| if json.get(key)? == Some(0.0) { Ok(None) } else { json.positive(key) };
        let key = "original_max_position_embeddings";
        let original_context = config.positive(key)?.or(json.positive(key)?).unwrap_or(context_length as f64);
        let factor = json.positive("factor")?.unwrap_or(context_length as f64 / original_context);
        let mscale_all_dim = optional("mscale_all_dim")?;
        let implied_factor = match optional("mscale")?.zip(mscale_all_dim) {
            Some((rotated, all)) => mscale(factor, rotated) / mscale(factor, all),
            None => mscale(factor, 1.0),
        };
        Ok(Yarn {
            factor,
            beta_fast: optional("beta_fast")?.unwrap_or(32.0),
            beta_slow: optional("beta_slow")?.unwrap_or(1.0),
            original_context,
            truncate: json.get("truncate")?.unwrap_or(true),
            attention_factor: json.positive("attention_factor")?.unwrap_or(implied_factor),
            mscale_all_dim,
        })
    }

    /// The share of its frequency that `pair` keeps, where `width` values are rotated.
    fn kept(self, pair: usize, width: usize, theta: f64) -> f64 {
        let pair_that_turns =
            |turns: f64| width as f64 * libm::log(self.original_context / (turns * TAU)) / (2.0 * libm::log(theta));
        let (first, last) = (pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow));
        let (first, last) = if self.truncate { (first.floor(), last.ceil()) } else { (first, last) };
        let (first, last) = (first.max(0.0), last.min(width as f64 - 1.0));
        let length = if first == last { 0.001 } else { last - first };
        1.0 - ((pair as f64 - first) / length).clamp(0.0, 1.0)
    }
}

/// YaRN's growth of Q and of K in a context that is `factor` times as long.
fn mscale(factor: f64, weight: f64) -> f64 {
    0.1 * weight * libm::log(factor.max(1.0)) + 1.0
}

fn share_in(json: &Object) -> Result<Option<f64>> {
    match json.positive("partial_rotary_factor")? {
        Some(share) if share > 1.0 => {
            Err(json.invalid(format!("partial_rotary_factor is {share}, but must be at most 1")))
        }
        share => Ok(share),
    }
}

fn refuse_other_rotations(json: &Object) -> Result<()> {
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
