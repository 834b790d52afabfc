//! `--device cuda` on real processes. `BATON_TEST_GPU` names the GPU that must be there; `ci/with-cuda-sim` sets it.

use std::io::Write;

use serde_json::{Value, json};

use crate::harness::{Process, fixture, prompt, sampled, with};
use crate::reference::check_tiny_model;
use crate::same_bits::{assert_same_bits, references};

/// The GPU's name, or `None` once the test has said that it is skipped.
fn gpu(test: &str) -> Option<String> {
    let name = std::env::var("BATON_TEST_GPU").ok();
    if name.is_none() {
        // Not `eprintln!`, which the test runner would swallow.
        writeln!(std::io::stderr(), "SKIPPED {test}: it needs a GPU, or ci/with-cuda-sim").unwrap();
    }
    name
}

#[tokio::test]
async fn the_tiny_llama_agrees_with_transformers_across_a_handoff() {
    let Some(name) = gpu("the tiny Llama on CUDA") else { return };
    let cluster = Process::up("--device auto --disaggregation-min-tokens 1").await;
    for worker in cluster.workers().await {
        assert!(worker["device"].as_str().unwrap().contains(&name), "{worker}");
    }
    check_tiny_model(&cluster).await;
}

#[tokio::test]
async fn deterministic_mode_gives_the_same_bits_across_roles_batches_graphs_and_preemption() {
    let Some(_) = gpu("deterministic mode on CUDA") else { return };
    let ways =
        [json!({}), json!({"logprob_start_len": 3}), json!({"sampling_params": {"top_p": 0.9, "presence_penalty": 1}})];
    let request = |(at, len): (usize, usize)| with(sampled(&prompt(at as u32 % 2, len), 14), ways[at % 3].clone());
    let requests: Vec<Value> = [17, 34, 31, 2].into_iter().enumerate().map(request).collect();
    let mode = "--device cuda --enable-deterministic-inference --mem-fraction-static 0.1";
    let eager = Process::worker("decode", &format!("{mode} --disable-cuda-graph --steps-in-flight 1")).await;
    let references = references(&eager, &requests).await;
    for (setup, path) in [
        ("--chunked-prefill-size 20", "baton_handoffs_pulled_total"),
        ("--max-running-requests 1", "baton_handoffs_pulled_total"),
        ("--prefill 0 --page-size 4 --max-total-tokens 64", "baton_preemptions_total"),
    ] {
        let cluster = Process::up(&format!("{mode} {setup}")).await;
        assert_same_bits(&cluster, &requests, &references, setup).await;
        assert!(cluster.metric("decode", path).await > 0, "{setup}");
    }
}

#[tokio::test]
async fn without_a_usable_gpu_auto_says_why_and_cuda_says_what_to_do() {
    // No machine has this GPU, and most have no driver either.
    let missing = "--base-gpu-id 999";
    let worker = Process::worker("decode", &format!("--device auto {missing}")).await;
    worker.wait_for_log("using the CPU, because ").await;
    let said = Process::refusal(&format!("up --port 0 --device cuda {missing}"), &fixture("tiny-llama3"));
    assert!(["install NVIDIA's driver", "CUDA_VISIBLE_DEVICES"].iter().any(|advice| said.contains(advice)), "{said}");
    assert!(!said.contains("panicked"), "{said}");
}
