//! Each family against transformers in float32, through a hand-off between real processes, and split among ranks.
//! Each also keeps the bits and the fingerprint that are recorded for it.

mod checkpoints;

use serde_json::json;

use crate::harness::{Process, bits, fixture, prompt, read_json, sampled};
use crate::reference::check_fixture;

async fn check(model: &str) {
    let cluster = Process::serving("up", &fixture(model), "--disaggregation-min-tokens 1").await;
    check_fixture(&cluster, model).await;
    // Three ranks share four query heads unevenly, and at least two of them hold the same KV head.
    let split = Process::serving("decode", &fixture(model), "--tp-size 3 --pp-size 2").await;
    let request = sampled(&prompt(0, 100), 8);
    let reply = split.generate(&request).await;
    assert_eq!(bits(&reply), bits(&cluster.generate(&request).await));

    // Stored pages are found by the fingerprint and the numerics, so the bits may change only with the numerics' name.
    let format = &split.workers().await[0]["format"];
    let found = json!({"weights": format["weights"], "logprobs": reply["meta_info"]["output_token_logprobs"]});
    let recorded = read_json(&fixture(&format!("bits/{}.json", format["numerics"].as_str().unwrap())));
    assert!(found == recorded[model], "{model} gives {found}");
}

#[tokio::test]
async fn llama_agrees_with_transformers() {
    check("tiny-llama3").await;
}

#[tokio::test]
async fn qwen2_agrees_with_transformers() {
    check("tiny-qwen2").await;
}

#[tokio::test]
async fn qwen3_agrees_with_transformers() {
    check("tiny-qwen3").await;
}

#[tokio::test]
async fn mistral_agrees_with_transformers() {
    check("tiny-mistral-swa").await;
}

#[tokio::test]
async fn gemma3_agrees_with_transformers() {
    check("tiny-gemma3").await;
}

#[tokio::test]
async fn granite_agrees_with_transformers() {
    check("tiny-granite").await;
}

#[tokio::test]
async fn olmo2_agrees_with_transformers() {
    check("tiny-olmo2").await;
}

#[tokio::test]
async fn smollm3_agrees_with_transformers() {
    check("tiny-smollm3").await;
}
