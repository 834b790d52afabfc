//! SmolLM2-135M-Instruct from the hub, on one cluster, because loading and prompts take a while.

use std::path::Path;

use serde_json::{Value, json};

use crate::api_edges::{check_context_limit, completion_text};
use crate::harness::{Api, Process, bits, fixture, read_json, with};
use crate::reference::Errors;

pub const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[tokio::test]
async fn smollm2_agrees_with_transformers_and_with_a_unified_server() {
    let flags = "--threads 2 --disaggregation-min-tokens 1 --max-total-tokens 8192";
    let cluster = Process::serving("up", Path::new(MODEL), flags).await;
    let unified = Process::serving("decode", Path::new(MODEL), "--chunked-prefill-size 100 --page-size 24").await;
    let mut errors = Errors::default();
    for case in read_json(&fixture("smollm2-135m-instruct.json"))["cases"].as_array().unwrap() {
        let body = json!({
            "input_ids": case["input_ids"],
            "sampling_params": {"max_new_tokens": 48, "temperature": 0},
            "return_logprob": true,
            "logprob_start_len": 0,
            "top_logprobs_num": 20,
        });
        cluster.flush().await;
        let reply = cluster.generate(&body).await;
        let prompt_len = case["input_ids"].as_array().unwrap().len();
        assert_eq!(reply["meta_info"]["transferred_tokens"], prompt_len - 1);
        errors.add_prompt(&reply, &case["input_logprobs"]);
        check_continuation(&reply, case, &mut errors);
        check_tokenizing(&cluster, case, &reply).await;
        if prompt_len < 1000 {
            assert_eq!(bits(&unified.generate(&body).await), bits(&reply));
        }
    }
    errors.assert_within_tolerance();
    characters_that_span_tokens_stream_whole(&cluster).await;
    check_context_limit(&cluster, 8192).await;
    #[cfg(target_os = "linux")]
    check_memory(&cluster).await;
}

/// The longest prompt has filled both pools, so none of their allowance can hide anything else.
#[cfg(target_os = "linux")]
async fn check_memory(cluster: &Api) {
    const WEIGHT_BYTES: u64 = 269_030_016;
    const PAGE_BYTES: u64 = 30 * 3 * 4160;
    for worker in cluster.workers().await {
        let status = std::fs::read_to_string(format!("/proc/{}/status", worker["pid"])).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")).unwrap();
        let pool = worker["pages"]["total"].as_u64().unwrap() * PAGE_BYTES;
        let beyond = (peak.parse::<u64>().unwrap() << 10).saturating_sub(WEIGHT_BYTES + pool);
        println!("{}: {} MB beyond the weights and the pool, at its peak", worker["role"], beyond / 1_000_000);
        assert!(beyond <= 150_000_000, "{beyond} bytes");
    }
}

/// A greedy token may differ only where the reference's top two are within 0.1, and nothing is comparable after that.
fn check_continuation(reply: &Value, case: &Value, errors: &mut Errors) {
    for (at, theirs) in case["output_top5"].as_array().unwrap().iter().enumerate() {
        let ours = reply["meta_info"]["output_top_logprobs"][at].as_array().unwrap();
        for entry in theirs.as_array().unwrap() {
            errors.add(
                &ours.iter().find(|ours| ours[1] == entry[0]).expect("their top 5 is in our top 20")[0],
                &entry[1],
            );
        }
        if reply["output_ids"][at] != case["output_ids"][at] {
            assert!(theirs[0][1].as_f64().unwrap() - theirs[1][1].as_f64().unwrap() <= 0.1, "token {at} of {case}");
            return;
        }
    }
    assert_eq!(reply["output_ids"], case["output_ids"]);
    assert_eq!(reply["text"], case["output_text"]);
}

/// The text or the messages make the same tokens: any other would change the first logprob's bits.
async fn check_tokenizing(cluster: &Api, case: &Value, by_ids: &Value) {
    let first = json!({"max_tokens": 1, "temperature": 0});
    let (reply, logprob) = if case["messages"].is_array() {
        let body = with(first, json!({"messages": case["messages"], "logprobs": true}));
        (cluster.ask("/v1/chat/completions", &body).await, "/choices/0/logprobs/content/0/logprob")
    } else {
        let body = with(first, json!({"prompt": case["text"], "logprobs": 0}));
        (cluster.ask("/v1/completions", &body).await, "/choices/0/logprobs/token_logprobs/0")
    };
    assert_eq!(reply["usage"]["prompt_tokens"], by_ids["meta_info"]["prompt_tokens"]);
    assert_eq!(reply.pointer(logprob).unwrap(), &by_ids["meta_info"]["output_token_logprobs"][0][0]);
}

async fn characters_that_span_tokens_stream_whole(cluster: &Api) {
    let mut longest = String::new();
    for max_tokens in 1..=12 {
        let body = json!({"prompt": "🦀".repeat(12), "max_tokens": max_tokens, "temperature": 0});
        longest = completion_text(cluster, &body).await.0;
    }
    assert!(longest.starts_with("🦀🦀") && !longest.trim_end_matches('\u{fffd}').contains('\u{fffd}'), "{longest}");
}
