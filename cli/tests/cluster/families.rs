//! Each family against transformers in float32, through a hand-off between real processes.

use crate::harness::{Process, fixture};
use crate::reference::check_fixture;

async fn check(model: &str) {
    let cluster = Process::serving("up", &fixture(model), "--disaggregation-min-tokens 1").await;
    check_fixture(&cluster, model).await;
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
