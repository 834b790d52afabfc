//! A config beside its tensors: what is refused, and what the fingerprint covers.

use std::collections::HashMap;
use std::path::Path;

use baton_checkpoint::CheckpointError;
use baton_models::Model;
use baton_program::Program;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::{assert_refused, config_in, fixture, tiny_models, with};

/// Opens the weights in `folder` under another config.
fn open_with(folder: &Path, config: &Value) -> Result<Model, CheckpointError> {
    let copy = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(folder.join("model.safetensors"), copy.path().join("model.safetensors")).unwrap();
    std::fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
    Model::open(copy.path())
}

fn edited(name: &str, extra: Value) -> Result<Model, CheckpointError> {
    open_with(&fixture(name), &with(config_in(&fixture(name)), extra))
}

#[test]
fn a_checkpoint_saved_by_transformers_opens() {
    let model = Model::open(&fixture("tiny-llama3")).unwrap();
    let (config, card) = (model.config(), model.card("tiny").unwrap());
    assert_eq!((config.layers, config.heads, config.kv_heads, config.head_dim), (4, 8, 4, 32));
    assert_eq!((card.eos_ids, card.vocab_size, card.context_length), (vec![2], 320, 2048));
    assert!(card.chat_template.unwrap().contains("messages"));
}

#[test]
fn a_config_that_does_not_describe_the_tensors_is_refused_by_the_tensors_name() {
    let as_llama = json!({"architectures": null, "model_type": "llama"});
    for (name, extra, expected) in [
        ("tiny-llama3", json!({"num_hidden_layers": 5}), "no tensor model.layers.4."),
        ("tiny-llama3", json!({"num_hidden_layers": 3}), "no place for the tensor \"model.layers.3."),
        ("tiny-llama3", json!({"intermediate_size": 255}), "config.json implies [255, 256]"),
        ("tiny-qwen2", json!({"tie_word_embeddings": false}), "no tensor lm_head.weight"),
        ("tiny-qwen2", as_llama, "no place for the tensor \"model.layers.0.self_attn.k_proj.bias"),
    ] {
        assert_refused(edited(name, extra), expected);
    }
}

#[test]
fn a_tied_head_is_untied_only_if_it_differs_from_the_embedding() {
    assert!(!edited("tiny-llama3", json!({"tie_word_embeddings": true})).unwrap().config().tied_embeddings);
    let file = std::fs::read(fixture("tiny-qwen2").join("model.safetensors")).unwrap();
    let (tensors, folder) = (SafeTensors::deserialize(&file).unwrap(), tempfile::tempdir().unwrap());
    let copy = ("lm_head.weight".to_owned(), tensors.tensor("model.embed_tokens.weight").unwrap());
    let both = safetensors::serialize(tensors.tensors().into_iter().chain([copy]), None).unwrap();
    std::fs::write(folder.path().join("model.safetensors"), both).unwrap();
    assert!(open_with(folder.path(), &config_in(&fixture("tiny-qwen2"))).unwrap().config().tied_embeddings);
}

/// `value`, with any one number, truth value or layer type in it changed.
fn variations(value: &Value) -> Vec<Value> {
    let replacing = |key: &dyn Fn(&mut Value) -> &mut Value, inner: &Value| {
        let vary = |changed| {
            let mut whole = value.clone();
            *key(&mut whole) = changed;
            whole
        };
        Vec::from_iter(variations(inner).into_iter().map(vary))
    };
    match value {
        Value::Bool(is_set) => vec![json!(!is_set)],
        Value::Number(number) => match number.as_u64() {
            Some(count) => vec![json!(count + 1), json!(count / 2)],
            None => vec![json!(number.as_f64().unwrap() * 1.5)],
        },
        Value::String(_) => ["full_attention", "sliding_attention", "silu", "gelu_new"].map(Value::from).into(),
        Value::Array(items) => (0..items.len()).flat_map(|at| replacing(&|it| &mut it[at], &items[at])).collect(),
        Value::Object(fields) => fields.iter().flat_map(|(key, inner)| replacing(&|it| &mut it[key], inner)).collect(),
        Value::Null => Vec::new(),
    }
}

/// Pages are found by the fingerprint, so two programs under one fingerprint would serve each other's KV.
#[test]
fn two_configs_for_one_checkpoint_have_the_same_fingerprint_only_if_they_have_the_same_program() {
    let families = Vec::from_iter(tiny_models().iter().map(|folder| config_in(folder)["model_type"].take()));
    for folder in tiny_models() {
        let config = config_in(&folder);
        let as_family = |family| with(config.clone(), json!({"architectures": null, "model_type": family}));
        let mut programs = HashMap::<String, Program>::new();
        for config in families.iter().map(as_family).chain(variations(&config)) {
            let Ok(model) = open_with(&folder, &config) else { continue };
            let (fingerprint, program) = (model.fingerprint().unwrap(), model.architecture().whole());
            assert!(programs.entry(fingerprint).or_insert_with(|| program.clone()) == program, "{config}");
        }
        assert!(programs.len() >= 4, "{folder:?}");
    }
}

#[test]
fn the_fingerprint_ignores_what_does_not_affect_the_arithmetic() {
    let fingerprint = |extra| edited("tiny-qwen2", extra).unwrap().fingerprint().unwrap();
    let respelled =
        json!({"rope_parameters": null, "rope_theta": 1e4, "max_position_embeddings": 64, "pad_token_id": 5});
    assert_eq!(fingerprint(respelled), fingerprint(json!({})));
}

#[test]
fn tensors_that_published_checkpoints_have_and_nothing_reads_are_passed_over() {
    for (name, extra, is_passed_over) in [
        ("tiny-gemma4", "model.language_model.layers.4.self_attn.k_proj.weight", true),
        ("tiny-gemma4", "model.audio_tower.output_proj.weight", true),
        ("tiny-gemma4_moe", "model.language_model.layers.3.self_attn.v_proj.weight", false),
        ("tiny-glm5_next", "model.language_model.layers.4.eh_proj.weight", true),
        ("tiny-deepseek_v3", "model.layers.3.eh_proj.weight", true),
        ("tiny-glm4_moe", "model.layers.3.eh_proj.weight", true),
        ("tiny-glm4_moe", "model.layers.4.eh_proj.weight", false),
    ] {
        let file = std::fs::read(fixture(name).join("model.safetensors")).unwrap();
        let (mut tensors, folder) = (SafeTensors::deserialize(&file).unwrap().tensors(), tempfile::tempdir().unwrap());
        tensors.push((extra.to_owned(), tensors[0].1.clone()));
        std::fs::write(folder.path().join("model.safetensors"), safetensors::serialize(tensors, None).unwrap())
            .unwrap();
        assert_eq!(open_with(folder.path(), &config_in(&fixture(name))).is_ok(), is_passed_over, "{extra}");
    }
}
