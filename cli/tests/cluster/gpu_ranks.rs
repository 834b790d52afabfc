//! Families, ranks and the canary with `--device cuda`, on real processes.

use std::io::Write;

use serde_json::Value;

use crate::harness::{Process, eventually, fixture, prompt, sampled};
use crate::reference::check_fixture;
use crate::same_bits::{assert_same_bits, references};

const SMALL: &str = "--device cuda --max-total-tokens 2048 --chunked-prefill-size 256 --max-running-requests 4";

/// Whether there are so many GPUs. If not, the test has said that it is skipped.
fn has_gpus(count: usize, test: &str) -> bool {
    let has = std::env::var_os("BATON_TEST_GPU").is_some() && (count == 1 || baton_kernels::cuda::gpu_count() >= count);
    if !has {
        // Not `eprintln!`, which the test runner would swallow.
        writeln!(std::io::stderr(), "SKIPPED {test}: it needs {count} GPU(s), or ci/with-cuda-sim").unwrap();
    }
    has
}

#[tokio::test]
async fn the_other_families_agree_with_transformers_across_a_handoff() {
    if !has_gpus(1, "the families on CUDA") {
        return;
    }
    for model in ["tiny-qwen2", "tiny-qwen3", "tiny-mistral-swa", "tiny-gemma3"] {
        let cluster = Process::serving("up", &fixture(model), &format!("{SMALL} --disaggregation-min-tokens 1")).await;
        check_fixture(&cluster, model).await;
    }
}

/// Past Gemma's window of 40, with a shared prefix.
fn requests() -> Vec<Value> {
    [(0, 70), (0, 35), (1, 18)].map(|(seed, len)| sampled(&prompt(seed, len), 6)).to_vec()
}

#[tokio::test]
async fn the_canary_finds_nothing_on_a_sound_worker() {
    if !has_gpus(1, "the canary on CUDA") {
        return;
    }
    // Mistral's first layer group has no layers.
    for model in ["tiny-gemma3", "tiny-mistral-swa"] {
        let flags = format!("{SMALL} --prefill 0 --hicache-ratio 2 --kv-canary raise --kv-canary-sweep-interval 1");
        let cluster = Process::serving("up", &fixture(model), &flags).await;
        for request in requests() {
            cluster.generate(&request).await;
        }
        let metric = async |name| cluster.metric("decode", name).await;
        eventually("pages have been swept", async || metric("baton_swept_pages_total").await > 0).await;
        assert_eq!(metric("baton_damaged_pages_total").await, 0, "{model}");
        cluster.assert_clean().await;
    }
}

#[tokio::test]
async fn tp_2_and_pp_2_give_the_bits_of_a_lone_rank_on_either_side_of_a_handoff() {
    if !has_gpus(2, "ranks on CUDA") {
        return;
    }
    let (mode, requests) = (format!("{SMALL} --enable-deterministic-inference --kv-canary raise"), requests());
    // Llama's ranks share out four KV heads, and Gemma's both hold its one.
    for (model, [prefill, decode]) in [("tiny-llama3", ["pp", "tp"]), ("tiny-gemma3", ["tp", "pp"])] {
        let references = references(&*Process::serving("decode", &fixture(model), &mode).await, &requests).await;
        let setup = format!("--prefill-args '--{prefill}-size 2' --decode-args '--{decode}-size 2'");
        let cluster = Process::serving("up", &fixture(model), &format!("{mode} {setup}")).await;
        assert_same_bits(&cluster, &requests, &references, &setup).await;
        assert!(cluster.metric("decode", "baton_handoffs_pulled_total").await > 0, "{setup}");
    }
}
