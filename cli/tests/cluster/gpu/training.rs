//! What a trainer uses, on a GPU.

use super::gpu;

const CUDA: &str = "--device cuda --enable-deterministic-inference --max-total-tokens 1024";

#[tokio::test]
async fn an_update_and_a_release_give_the_bits_of_a_fresh_server() {
    let Some(_) = gpu("updates on CUDA") else { return };
    crate::updates::assert_updates("tiny-llama3", "", CUDA).await;
}

#[tokio::test]
async fn an_adapter_has_the_same_bits_alone_beside_others_and_across_a_handoff() {
    let Some(_) = gpu("LoRA on CUDA") else { return };
    crate::lora::assert_same_bits_everywhere(CUDA, "").await;
}

#[tokio::test]
async fn routed_experts_are_whole_across_a_handoff_and_after_a_cache_hit() {
    let Some(_) = gpu("routed experts on CUDA") else { return };
    crate::rollouts::assert_experts_are_whole("tiny-qwen3_moe", CUDA, "").await;
}
