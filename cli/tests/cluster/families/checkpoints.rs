//! Nothing in a checkpoint that changes the answer is dropped.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Process, bits, prompt, read_json, sampled, tiny_copy, with};

fn edit(folder: &Path, file: &str, changes: Value) {
    let path = folder.join(file);
    std::fs::write(&path, with(read_json(&path), changes).to_string()).unwrap();
}

/// Appends a tensor of 64 equal values to the weights.
fn add_tensor(folder: &Path, name: &str, value: f32) {
    let path = folder.join("model.safetensors");
    let file = std::fs::read(&path).unwrap();
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let entry = json!({name: {"dtype": "F32", "shape": [64], "data_offsets": [data.len(), data.len() + 256]}});
    let header = with(serde_json::from_slice(header).unwrap(), entry).to_string();
    let parts = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data, &value.to_le_bytes().repeat(64)];
    std::fs::write(path, parts.concat()).unwrap();
}

#[tokio::test]
async fn a_head_that_differs_from_the_embedding_is_used_though_the_config_ties_them() {
    let model = tiny_copy();
    edit(model.path(), "config.json", json!({"tie_word_embeddings": true}));
    // None of these changes the answer.
    add_tensor(model.path(), "model.layers.0.self_attn.rotary_emb.inv_freq", 1.0);
    add_tensor(model.path(), "model.layers.0.self_attn.o_proj.bias", 0.0);
    add_tensor(model.path(), "v_head.summary.weight", 1.0);
    let (tied, plain) = tokio::join!(Process::serving("decode", model.path(), ""), Process::worker("decode", ""));
    let request = sampled(&prompt(1, 20), 8);
    assert_eq!(bits(&tied.generate(&request).await), bits(&plain.generate(&request).await));
}

#[test]
fn a_tensor_that_would_be_left_out_is_refused_by_name_in_any_stage() {
    for (name, flags) in [
        ("model.layers.0.self_attn.q_proj.bias", ""),
        ("model.layers.3.self_attn.q_norm.weight", "--pp-size 2"),
        ("model.layers.99.input_layernorm.weight", ""),
        ("lm_head.bias", ""),
    ] {
        let model = tiny_copy();
        add_tensor(model.path(), name, 1.0);
        let said = Process::refusal(&format!("decode --port 0 --device cpu {flags}"), model.path());
        assert!(said.contains("no place for the tensor") && said.contains(name), "{said}");
    }
}

#[tokio::test]
async fn settings_that_only_the_tokenizer_config_has_reach_every_route_through_a_router() {
    let model = tiny_copy();
    let vocabulary = read_json(&model.path().join("tokenizer.json"))["model"]["vocab"].take();
    let (word, word_id) = vocabulary.as_object().unwrap().iter().find(|(word, _)| *word == "z").unwrap();
    let settings = json!({
        "add_bos_token": true,
        "tokenizer_class": "LlamaTokenizerFast",
        "added_tokens_decoder": {word_id.to_string(): {"content": word, "lstrip": true, "special": false}},
    });
    edit(model.path(), "tokenizer_config.json", settings);
    let (cluster, plain) = tokio::join!(Process::serving("up", model.path(), ""), Process::worker("decode", ""));
    let tokens = async |server: &Process, body: Value| server.ask("/tokenize", &body).await["tokens"].take();

    let bos = tokens(&plain, json!({"prompt": "<|im_start|>"})).await[0].take();
    assert_eq!(tokens(&cluster, json!({"prompt": "  z"})).await, json!([bos, word_id]));
    assert_eq!(cluster.generate(&json!({"text": "z"})).await["meta_info"]["prompt_tokens"], 2);
    assert_eq!(cluster.ask("/v1/completions", &json!({"prompt": "z"})).await["usage"]["prompt_tokens"], 2);
    // A template writes its own.
    let chat = json!({"messages": [{"role": "user", "content": "a"}]});
    assert_eq!(tokens(&cluster, chat.clone()).await, tokens(&plain, chat).await);
    assert_ne!(cluster.workers().await[0]["format"]["tokenizer"], plain.workers().await[0]["format"]["tokenizer"]);
}
