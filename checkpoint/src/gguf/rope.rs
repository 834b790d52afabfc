//! A file's RoPE, as a config's `rope_scaling`.

use std::f64::consts::TAU;

use serde_json::{Value, json};

use super::settings::Settings;
use crate::error::{CheckpointError, Result};

pub(super) const DIVISORS: &str = "rope_freqs.weight";

/// The RoPE of all layers, or of those with full attention, for heads of `size` values.
pub(super) fn read(file: &Settings, size: usize) -> Result<Value> {
    let theta: f64 = file.get("rope.freq_base")?.unwrap_or(10_000.0);
    let factor = file.get::<f64>("rope.scaling.factor")?.filter(|&factor| factor != 0.0);
    let kind = file.get::<String>("rope.scaling.type")?.unwrap_or("linear".into());
    let mut rope = match (kind.as_str(), factor, file.rope_divisors) {
        ("none", _, None) | ("linear", None, None) => json!({"rope_type": "default"}),
        ("none", _, Some(divisors)) | ("linear", None, Some(divisors)) => from_divisors(divisors, theta, size)?,
        (_, _, Some(_)) => return Err(CheckpointError::unsupported(format!("{DIVISORS} and RoPE scaling"), "either")),
        ("yarn", ..) => yarn(file, factor)?,
        _ => json!({"rope_type": kind, "factor": factor}),
    };
    rope["rope_theta"] = theta.into();
    if let Some(rotated) = file.get::<usize>("rope.dimension_count")?.filter(|_| rope["rope_type"] != "proportional") {
        rope["partial_rotary_factor"] = share(rotated, size).into();
    }
    Ok(rope)
}

/// A share of `all` that gives `part` when the product is rounded down.
fn share(part: usize, all: usize) -> f64 {
    if part == all { 1.0 } else { (part as f64 + 0.25) / all as f64 }
}

fn yarn(file: &Settings, factor: Option<f64>) -> Result<Value> {
    let number = |key| file.get::<f64>(&format!("rope.scaling.{key}"));
    // The file has a tenth of `mscale_all_dim`. It lacks `mscale`, which is the same in every published config.
    let mscale = number("yarn_log_multiplier")?.map(|tenth| 10.0 * tenth);
    Ok(json!({
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": number("original_context_length")?,
        "beta_fast": number("yarn_beta_fast")?,
        "beta_slow": number("yarn_beta_slow")?,
        "attention_factor": number("yarn_attn_factor")?,
        "truncate": file.get::<bool>("rope.scaling.yarn_truncate")?,
        "mscale": mscale,
        "mscale_all_dim": mscale,
    }))
}

/// The converter turns Llama 3's scaling and Gemma 4's into a divisor for each frequency. This finds the settings again.
fn from_divisors(divisors: &[f32], theta: f64, size: usize) -> Result<Value> {
    let supported = "the scaling of Llama 3 or of Gemma 4";
    let unsupported = || CheckpointError::unsupported(format!("a RoPE with other {DIVISORS}"), supported);
    let factor = f64::from(*divisors.last().filter(|_| 2 * divisors.len() == size).ok_or_else(unsupported)?);
    let turning = divisors.iter().take_while(|&&divisor| divisor == 1.0).count();
    if turning == divisors.len() {
        return Ok(json!({"rope_type": "default"}));
    } else if divisors[turning..].iter().all(|&divisor| divisor >= 1e30) {
        return Ok(json!({"rope_type": "proportional", "partial_rotary_factor": share(2 * turning, size)}));
    }
    let fits = |&(context, high): &(f64, f64)| {
        divisors.iter().enumerate().all(|(pair, &divisor)| {
            let turns = context * libm::pow(theta, -2.0 * pair as f64 / size as f64) / TAU;
            let kept = if turns >= high { 1.0 } else { ((turns - 1.0) / (high - 1.0)).max(0.0) };
            (f64::from(divisor) * (kept + (1.0 - kept) / factor) - 1.0).abs() < 1e-4
        })
    };
    let contexts = |high: f64| (0..25).map(move |power| (f64::from(1 << power), high));
    let (context, high) =
        [4.0, 1.0, 2.0, 8.0, 16.0, 32.0].into_iter().flat_map(contexts).find(fits).ok_or_else(unsupported)?;
    Ok(json!({
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": high,
        "original_max_position_embeddings": context,
    }))
}
