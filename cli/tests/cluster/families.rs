//! Each family against transformers in float32, through a hand-off between real processes, and split among ranks.

mod checkpoints;

use crate::harness::{Process, bits, fixture, prompt, sampled};
use crate::reference::check_fixture;

async fn check(model: &str) {
    let cluster = Process::serving("up", &fixture(model), "--disaggregation-min-tokens 1").await;
    check_fixture(&cluster, model).await;
    // Three ranks share four query heads unevenly, and at least two of them hold the same KV head.
    let split = Process::serving("decode", &fixture(model), "--tp-size 3 --pp-size 2").await;
    let request = sampled(&prompt(0, 100), 8);
    assert_eq!(bits(&split.generate(&request).await), bits(&cluster.generate(&request).await));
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
