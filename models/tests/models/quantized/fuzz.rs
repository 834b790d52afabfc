//! Seeded mutations of whole checkpoints. Each must load, or get an error of one short line.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::{Files, formats, load, open_files};

/// `BATON_FUZZ_ROUNDS` asks for more.
const ROUNDS: u64 = 20;
const DTYPES: [&str; 11] = ["U8", "I8", "F8_E4M3", "F8_E8M0", "F8_E5M2", "F16", "BF16", "I16", "F32", "I32", "I64"];

/// Replaces or removes one value somewhere inside `value`.
fn mutate(value: &mut Value, rng: &mut SmallRng) {
    let mut inner: Vec<_> = match value {
        Value::Object(fields) => fields.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    if !inner.is_empty() && rng.random_ratio(15, 16) {
        return mutate(inner.swap_remove(rng.random_range(0..inner.len())), rng);
    }
    let old = value.as_u64().unwrap_or(64);
    let numbers = [0, 1, 4, 8, 16, 48, old / 2, old.wrapping_add(1), old.wrapping_mul(2), 1 << 32, 1 << 63, u64::MAX];
    let words =
        ["fp8", "awq", "gptq", "gptq_v2", "mxfp4", "modelopt", "float", "tensor", "block", "re:(a*)*\\1b", "\n"];
    *value = match rng.random_range(0..8) {
        0 => Value::Null,
        1 => json!([old, -1]),
        2 => json!(value.as_bool() != Some(true)),
        _ if value.is_string() => json!(words.choose(rng)),
        _ => json!(numbers.choose(rng)),
    };
}

/// Changes a tensor in a way that leaves the file a valid safetensors file.
fn relabel(files: &mut Files, rng: &mut SmallRng) {
    let names = Vec::from_iter(files.header.as_object().unwrap().keys().cloned());
    let (name, other) = (names.choose(rng).unwrap(), names.choose(rng).unwrap());
    let entry = &mut files.header[name];
    let [start, end] = [0, 1].map(|at| entry["data_offsets"][at].as_u64().unwrap() as usize);
    match rng.random_range(0..5) {
        0 => entry["shape"].as_array_mut().unwrap().reverse(),
        1 => {
            let dtype: safetensors::Dtype = serde_json::from_value(json!(DTYPES.choose(rng))).unwrap();
            (entry["dtype"], entry["shape"]) = (json!(dtype), json!([(end - start) * 8 / dtype.bitsize()]));
        }
        2 => {
            let first = entry.clone();
            files.header[name] = std::mem::replace(&mut files.header[other], first);
        }
        3 => {
            let (module, part) = (name.rsplit_once('.').unwrap().0, other.rsplit_once('.').unwrap().1);
            let entry = files.header.as_object_mut().unwrap().remove(name).unwrap();
            files.header[format!("{module}.{part}")] = entry;
        }
        _ => files.data[start..end].iter_mut().take(8).for_each(|byte| *byte = rng.random()),
    }
}

#[test]
fn no_mutation_of_a_checkpoint_panics() {
    let rounds = std::env::var("BATON_FUZZ_ROUNDS").map_or(ROUNDS, |rounds| rounds.parse().unwrap());
    let (mut loaded, mut refused) = (11 * (512 + 128 / 16) * 2, 34 * 64 * 128 * 128 * 4);
    for (index, format) in formats().iter().enumerate() {
        let original = Files::of(format);
        for round in 0..rounds {
            // A failed test shows this.
            println!("{format}, round {round}");
            let (mut files, rng) = (original.clone(), &mut SmallRng::seed_from_u64(round << 8 | index as u64));
            let kind = rng.random_range(0..10);
            match kind {
                0..=2 => mutate(&mut files.config["quantization_config"], rng),
                3 => mutate(&mut files.header, rng),
                4..=7 => relabel(&mut files, rng),
                _ => {}
            }
            let mut weights = files.weights();
            let (len, header_len) = (weights.len(), weights.len() - files.data.len());
            let end = *[8, header_len, len + 64].choose(rng).unwrap();
            match kind {
                8 => weights.resize(rng.random_range(0..end), 0),
                9 => weights[rng.random_range(0..end.min(len))] ^= 1 << rng.random_range(0..8),
                _ => {}
            }
            let opened = open_files(&files.config, &weights).map_err(|error| error.to_string());
            match opened.and_then(|model| load(&model).map_err(|error| error.to_string())) {
                Ok(_) => {
                    assert_eq!(weights.len(), len, "a file of the wrong length was taken");
                    loaded += 1;
                }
                Err(said) => {
                    assert!(said.len() < 600 && !said.contains('\n'), "{said}");
                    refused += 1;
                }
            }
        }
    }
    assert!(loaded > rounds && refused > rounds, "{loaded} loaded and {refused} were refused");
}
