//! `--quantization`, and workers whose weights differ in format.

use serde_json::{Value, json};

use crate::families::paths;
use crate::harness::{Process, baton, bits, eventually, fixture, prompt, sampled, with};
use crate::hints_rig::{TestNamespace, control, held, hinted, served};

/// The mean difference between the logprobs that two replies give their prompt.
fn distance(replies: [&Value; 2]) -> f64 {
    let [first, second] = replies.map(|reply| &reply["meta_info"]["input_token_logprobs"].as_array().unwrap()[1..]);
    let difference = |(a, b): (&Value, &Value)| (a[0].as_f64().unwrap() - b[0].as_f64().unwrap()).abs();
    first.iter().zip(second).map(difference).sum::<f64>() / first.len() as f64
}

async fn scored(name: &str, flags: &str) -> Value {
    let request = with(sampled(&prompt(0, 100), 4), json!({"logprob_start_len": 0}));
    Process::serving("decode", &fixture(name), flags).await.generate(&request).await
}

#[tokio::test]
async fn answers_stray_from_those_of_16_bits_by_what_each_width_allows() {
    // One prompt is too few: a change in the last bits of attention moves its distance by several percent.
    let scored = async |flags: &str| {
        let server = Process::serving("decode", &fixture("tiny-llama3"), flags).await;
        let request = |seed| with(sampled(&prompt(seed, 100), 4), json!({"logprob_start_len": 0}));
        let mut replies = Vec::new();
        for seed in 0..20 {
            replies.push(server.generate(&request(seed)).await);
        }
        replies
    };
    let (exact, mut below) = (scored("").await, 0.0);
    for (name, bound) in [("int8", 0.05), ("fp8", 0.2), ("int4", 0.5)] {
        let quantized = scored(&format!("--quantization {name}")).await;
        let distance = exact.iter().zip(&quantized).map(|pair| distance(pair.into())).sum::<f64>() / exact.len() as f64;
        println!("{name} is off by {distance}");
        assert!(below < distance && distance < bound, "{name} is off by {distance}");
        below = distance;
    }
}

/// These have matrices of which some rows are quantized and some are not, stacked experts, or a second embedding.
#[tokio::test]
async fn every_kind_of_layer_is_quantized_alike_under_any_split() {
    for name in ["deepseek_v32", "gemma4", "glm5_next", "gpt_oss", "qwen3_5_moe", "qwen3_next"] {
        let name = &format!("tiny-{name}");
        let (exact, whole, split) = tokio::join!(
            scored(name, ""),
            scored(name, "--quantization int8"),
            scored(name, "--quantization int8 --tp-size 2 --pp-size 2")
        );
        assert!(bits(&whole) == bits(&split), "{name}");
        let distance = distance([&exact, &whole]);
        assert!(0.0 < distance && distance < 0.15, "{name} is off by {distance}");
    }
}

#[tokio::test]
async fn int4_has_the_same_bits_on_every_path() {
    paths::check(&fixture("tiny-qwen3_5_moe"), "--quantization int4").await;
}

#[tokio::test]
async fn workers_that_differ_in_format_share_no_page() {
    let store = tempfile::tempdir().unwrap();
    let l3 = format!("--hicache-storage '{}' --hicache-storage-prefetch-policy wait_complete", store.path().display());
    let start = async |role, flags| Process::worker(role, &format!("{l3} {flags}")).await;
    let (first, twin, prefill) = tokio::join!(
        start("decode", "--quantization int8"),
        start("decode", "--quantization int8"),
        start("prefill", "--quantization int8"),
    );
    let (space, document) = (TestNamespace("tenant-A", ""), prompt(5, 100));
    let body = space.body(&document);
    let mut fingerprints =
        vec![first.ask("/v1/completions", &json!({"prompt": "a"})).await["system_fingerprint"].take()];
    first.generate(&body).await;
    eventually("L3 has the prompt", async || held(&twin, &body).await[2] == 96).await;

    for flags in ["", "--quantization int4", "--quantization fp8"] {
        let other = start("decode", flags).await;
        let reply = other.generate(&hinted(&body, &control(&first).await, &space.default_ids(&document))).await;
        assert_eq!(served(&reply), [0; 4], "{flags}");
        let router = Process::router(&[&prefill], &[&other]).await;
        assert_eq!(router.generate(&sampled(&prompt(6, 100), 2)).await["meta_info"]["transferred_tokens"], 0);
        assert!(router.workers().await[0]["mismatch"].as_str().unwrap().contains("weights"));
        let fingerprint = other.ask("/v1/completions", &json!({"prompt": "a"})).await["system_fingerprint"].take();
        assert!(!fingerprints.contains(&fingerprint), "{flags}");
        fingerprints.push(fingerprint);
    }
}

#[test]
fn a_name_that_does_not_apply_is_refused() {
    let refusal = |flags| Process::refusal(&format!("up --port 0 --quantization {flags}"), &fixture("tiny-llama3"));
    assert!(refusal("awq").contains("the checkpoint is not quantized"));
    assert!(refusal("bitsandbytes").contains("bitsandbytes"));
}

#[test]
fn doctor_counts_the_bytes_of_quantized_weights() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), r#"{"model_type": "llama"}"#).unwrap();
    // Llama 7B has 6,476 million weights in its layers, and 262 million in its embedding and its head.
    for (name, size) in [("int8", "6.7 GiB"), ("fp8", "6.3 GiB"), ("int4", "3.6 GiB")] {
        let output = baton(&format!("doctor --quantization {name} --model-path")).arg(folder.path()).output().unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        assert!(report.contains(&format!("Weights        {size} in each worker")), "{report}");
    }
}
