//! `--kv-cache-dtype`, and workers that differ in it.

use serde_json::json;

use crate::families::paths;
use crate::harness::{Process, baton, eventually, fixture, prompt, sampled, with};
use crate::hints_rig::{TestNamespace, control, held, hinted, served};

#[tokio::test]
async fn answers_stray_a_little_from_those_of_bf16_and_less_with_int8() {
    for name in ["tiny-llama3", "tiny-deepseek_v3"] {
        let logprobs = async |kv_type| {
            let worker = Process::serving("decode", &fixture(name), &format!("--kv-cache-dtype {kv_type}")).await;
            let reply = worker.generate(&with(sampled(&prompt(0, 100), 1), json!({"logprob_start_len": 0}))).await;
            let scored = &reply["meta_info"]["input_token_logprobs"].as_array().unwrap()[1..];
            Vec::from_iter(scored.iter().map(|token| token[0].as_f64().unwrap()))
        };
        let (exact, int8, fp8) = tokio::join!(logprobs("auto"), logprobs("int8"), logprobs("fp8_e4m3"));
        let [int8, fp8] =
            [int8, fp8].map(|found| found.iter().zip(&exact).map(|(a, b)| (a - b).abs() / 99.0).sum::<f64>());
        assert!(0.0 < int8 && int8 < 0.05 && int8 < fp8 && fp8 < 0.2, "{name} is off by {int8} and {fp8}");
    }
}

#[tokio::test]
async fn int8_has_the_same_bits_on_every_path() {
    paths::check(&fixture("tiny-gemma3"), "--kv-cache-dtype int8").await;
}

#[tokio::test]
async fn fp8_has_the_same_bits_on_every_path() {
    paths::check(&fixture("tiny-qwen3_5"), "--kv-cache-dtype fp8_e4m3").await;
}

#[tokio::test]
async fn latents_in_8_bits_have_the_same_bits_on_every_path() {
    paths::check(&fixture("tiny-deepseek_v32"), "--kv-cache-dtype int8").await;
}

#[tokio::test]
async fn a_handoff_moves_about_half_the_bytes() {
    let moved = async |flags| {
        let cluster = Process::serving("up", &fixture("tiny-llama3"), flags).await;
        cluster.generate(&sampled(&prompt(1, 161), 1)).await;
        cluster.metric("decode", "baton_handoff_bytes_total").await as f64
    };
    let (whole, half) = tokio::join!(moved(""), moved("--kv-cache-dtype fp8"));
    assert!((0.5..0.55).contains(&(half / whole)), "{half} bytes against {whole}");
}

/// Pages of the two 8-bit types have the same size, so only their keys and the hand-off's format tell them apart.
#[tokio::test]
async fn workers_that_differ_in_type_share_no_page() {
    let store = tempfile::tempdir().unwrap();
    let l3 = format!("--hicache-storage '{}' --hicache-storage-prefetch-policy wait_complete", store.path().display());
    let start = async |role, kv_type| Process::worker(role, &format!("{l3} --kv-cache-dtype {kv_type}")).await;
    let (first, twin, prefill) =
        tokio::join!(start("decode", "int8"), start("decode", "int8"), start("prefill", "int8"));
    let (space, document) = (TestNamespace("tenant-A", ""), prompt(5, 100));
    let (body, probe) = (space.body(&document), json!({"prompt": "a"}));
    let fingerprint = first.ask("/v1/completions", &probe).await["system_fingerprint"].take();
    first.generate(&body).await;
    eventually("L3 has the prompt", async || held(&twin, &body).await[2] == 96).await;

    for kv_type in ["auto", "fp8_e4m3"] {
        let other = start("decode", kv_type).await;
        let reply = other.generate(&hinted(&body, &control(&first).await, &space.default_ids(&document))).await;
        assert_eq!(served(&reply), [0; 4], "{kv_type}");
        let router = Process::router(&[&prefill], &[&other]).await;
        assert_eq!(router.generate(&sampled(&prompt(6, 100), 2)).await["meta_info"]["transferred_tokens"], 0);
        assert!(router.workers().await[0]["mismatch"].as_str().unwrap().contains("kv_type"));
        assert_ne!(other.ask("/v1/completions", &probe).await["system_fingerprint"], fingerprint);
    }
}

#[test]
fn another_type_and_a_page_that_does_not_suit_are_refused() {
    let refusal = |flags| Process::refusal(&format!("up --port 0 --kv-cache-dtype {flags}"), &fixture("tiny-llama3"));
    assert!(refusal("fp8_e5m2").contains("it must be auto, int8 or fp8_e4m3"));
    assert!(refusal("int8 --page-size 8").contains("a multiple of 16 for KV in int8"));
}

#[test]
fn doctor_counts_the_bytes_of_each_type() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), r#"{"model_type": "llama"}"#).unwrap();
    // Llama 7B has 1,024 tiles in a page. With heads of 128 values, one takes 8,256 bytes or 4,288.
    for (kv_type, size) in [("auto", "516.0 KiB"), ("int8", "268.0 KiB")] {
        let output = baton(&format!("doctor --kv-cache-dtype {kv_type} --model-path")).arg(folder.path()).output();
        let report = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(report.contains(&format!("{size} for each token")), "{report}");
    }
}
