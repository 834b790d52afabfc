//! Which checkpoints can take the place of a model's weights, and what caching its routes changes.

use std::fs;
use std::path::Path;

use baton_fixtures::{fixture, reseeded};
use baton_hicache::Retention;
use baton_models::Model;
use baton_program::{KvType, Op, Split};
use serde_json::{Value, json};

use crate::{assert_refused, config_in, tiny_models, with};

fn open(name: &str) -> Model {
    Model::open(&fixture(name)).unwrap()
}

/// The fixture `name` with other weights, and with the keys of `extra` in its config.
fn retrained(name: &str, extra: Value, folder: &Path) -> Model {
    reseeded(name, 1, folder);
    fs::write(folder.join("config.json"), with(config_in(folder), extra).to_string()).unwrap();
    Model::open(folder).unwrap()
}

#[test]
fn other_weights_of_the_same_model_are_accepted_and_have_another_fingerprint() {
    let quantized = ["quantized/awq", "quantized/gptq-act-order", "quantized/fp8-block"].map(String::from);
    for name in baton_fixtures::checkpoints().into_iter().chain(quantized) {
        let (folder, own) = (tempfile::tempdir().unwrap(), open(&name));
        let other = retrained(&name, json!({"transformers_version": "9", "use_cache": false}), folder.path());
        own.check_same_architecture(&other).unwrap();
        assert_ne!(own.fingerprint().unwrap(), other.fingerprint().unwrap(), "{name}");
    }
}

#[test]
fn a_key_of_the_config_that_matters_is_named() {
    let (folder, own) = (tempfile::tempdir().unwrap(), open("tiny-qwen3_moe"));
    let changes = json!({"rms_norm_eps": 0.5, "num_experts_per_tok": 1, "max_position_embeddings": 77});
    for (key, value) in changes.as_object().unwrap() {
        let other = retrained("tiny-qwen3_moe", json!({"attention_dropout": 0.5, key: value}), folder.path());
        assert_refused(own.check_same_architecture(&other), &format!("its config has {key} = {value}, and not "));
    }
}

#[test]
fn another_family_quantization_or_cache_is_named() {
    let flagged = || open("tiny-mixtral").quantized(Some("int8")).unwrap();
    flagged().check_same_architecture(&flagged()).unwrap();
    for (other, expected) in [
        (open("tiny-qwen3"), "its model type is qwen3, and not mixtral"),
        (flagged(), "its quantization is int8, and not none"),
        (open("tiny-mixtral").with_kv_type(KvType::Int8), "its KV type is int8"),
        (open("tiny-mixtral").with_routes().unwrap(), "its cache of routes is on, and not off"),
    ] {
        assert_refused(open("tiny-mixtral").check_same_architecture(&other), expected);
    }
    let [own, other] = ["quantized/ct-w4a16-zeros", "quantized/ct-w8a16"].map(open);
    assert_refused(own.check_same_architecture(&other), "the quantization of its tensor model.layers.0.");
}

#[test]
fn a_head_that_is_no_longer_tied_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let untied = retrained("tiny-qwen3", json!({"tie_word_embeddings": true}), folder.path());
    let (weights, tied) = (folder.path().join("model.safetensors"), tempfile::tempdir().unwrap());
    retrained("tiny-qwen3", json!({"tie_word_embeddings": true}), tied.path());
    let bytes = fs::read(weights).unwrap();
    let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.retain(|(name, _)| name != "lm_head.weight");
    fs::write(tied.path().join("model.safetensors"), safetensors::serialize(tensors, None).unwrap()).unwrap();
    let tied = Model::open(tied.path()).unwrap();
    assert_refused(tied.check_same_architecture(&untied), "it has a further tensor lm_head.weight of shape [320, 128]");
    assert_refused(untied.check_same_architecture(&tied), "it has no tensor lm_head.weight of shape [320, 128]");
}

#[test]
fn another_tokenizer_is_refused_and_a_checkpoint_that_has_none_is_accepted() {
    let (folder, own) = (tempfile::tempdir().unwrap(), open("tiny-llama3"));
    let (other, path) = (retrained("tiny-llama3", json!({}), folder.path()), folder.path().join("tokenizer.json"));
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    // transformers writes the rules in its own form when it saves a tokenizer.
    tokenizer["post_processor"] = json!({"type": "Sequence", "processors": []});
    fs::write(&path, tokenizer.to_string()).unwrap();
    own.check_same_architecture(&other).unwrap();
    tokenizer["added_tokens"][0]["content"] = "<other>".into();
    fs::write(&path, tokenizer.to_string()).unwrap();
    assert_refused(own.check_same_architecture(&other), "its tokenizer has other tokens");
    fs::remove_file(path).unwrap();
    own.check_same_architecture(&other).unwrap();
}

#[test]
fn routes_are_a_last_full_group_of_the_layers_with_experts_and_change_the_fingerprint() {
    for folder in tiny_models() {
        let plain = Model::open(&folder).unwrap().with_kv_type(KvType::Int8);
        let routed = Model::open(&folder).unwrap().with_kv_type(KvType::Int8).with_routes();
        let (before, is_route) = (plain.architecture().whole(), |op: &&Op| matches!(op, Op::Route(_)));
        let layers = before.ops.iter().filter(is_route).count();
        if layers == 0 {
            assert_refused(routed, "has no routed experts");
            continue;
        }
        let routed = routed.unwrap().with_routes().unwrap();
        let (routes, whole) = (routed.architecture().routes().unwrap(), routed.architecture().whole());
        let (group, others) = whole.caches.split_last().unwrap();
        assert!(plain.architecture().routes().is_none() && others == before.caches && routes.group == others.len());
        assert_eq!((group.layers.len(), group.retention, group.kv_type), (layers, Retention::Full, KvType::Bf16));
        assert!(others.iter().all(|other| other.kv_heads.end <= group.kv_heads.start));
        assert_ne!(plain.fingerprint().unwrap(), routed.fingerprint().unwrap());
        for rank in 0..4 {
            let program = routed.architecture().program(Split { tp: 2, pp: 2, rank }).unwrap();
            program.check().unwrap();
            assert_eq!((program.routes(), &program.caches[routes.group].kv_heads), (Some(routes), &group.kv_heads));
        }
    }
}
