//! The same request gives the same tokens and logprobs on every path.

mod replay;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::{Api, Process, bits, eventually, prompt, sampled, with};
use crate::ranks_rig::Faults;

/// Lengths on both sides of page and chunk boundaries, shared prefixes, and every way to sample.
fn requests() -> Vec<Value> {
    let ways = [
        json!({}),
        json!({"sampling_params": {"temperature": 0}}),
        json!({"sampling_params": {"top_k": 20, "top_p": 0.9, "min_p": 0.02}}),
        json!({"sampling_params": {"frequency_penalty": 0.5, "presence_penalty": 0.3, "repetition_penalty": 1.2}}),
        json!({"sampling_params": {"logit_bias": {"2": 4.0}, "ignore_eos": false, "min_new_tokens": 9}}),
        json!({"logprob_start_len": 0}),
        json!({"logprob_start_len": 40}),
    ];
    let lengths = [1, 2, 15, 16, 17, 18, 33, 64, 65, 127, 200, 257, 300, 530];
    let request =
        |(at, len): (usize, usize)| with(sampled(&prompt(at as u32 % 3, len), 40), ways[at % ways.len()].clone());
    lengths.into_iter().enumerate().map(request).collect()
}

/// The reference answers: each request alone, on a cold unified server.
pub async fn references(server: &Api, requests: &[Value]) -> Vec<Value> {
    let mut references = Vec::new();
    for request in requests {
        server.flush().await;
        references.push(bits(&server.generate(request).await));
    }
    server.assert_clean().await;
    references
}

/// Has two samples of `tokens` each outgrow the pool of `small` together, and compares them with those of `unified`.
pub async fn assert_same_bits_after_preemption(small: &Api, faults: Faults, unified: &Api, tokens: usize) {
    let pair = with(sampled(&prompt(4, 2), tokens), json!({"sampling_params": {"n": 2}}));
    let sampled_tokens = async || small.metric("decode", "baton_sampled_tokens_total").await;
    let one_answer = sampled_tokens().await + tokens as u64;
    // Steps are slow at first, so that one sample does not end before the other arrives.
    faults.throttle();
    let release = async {
        let have_arrived = async || small.workers().await[0]["requests"] == 2 || sampled_tokens().await >= one_answer;
        eventually("both have arrived", have_arrived).await;
        drop(faults);
    };
    let (reply, reference, ()) = tokio::join!(small.generate(&pair), unified.generate(&pair), release);
    assert!((0..2).all(|sample| bits(&reply[sample]) == bits(&reference[sample])), "a preempted answer differs");
    assert!(small.metric("decode", "baton_preemptions_total").await > 0);
    small.assert_clean().await;
}

/// Sends all the requests at once, cold and then warm.
pub async fn assert_same_bits(cluster: &Api, requests: &[Value], references: &[Value], setup: &str) {
    for round in ["cold", "warm"] {
        let replies = join_all(requests.iter().map(|request| cluster.generate(request))).await;
        for (at, (reply, reference)) in replies.iter().zip(references).enumerate() {
            assert!(reply["meta_info"]["handoff_fallback"].is_null(), "{}", reply["meta_info"]["handoff_fallback"]);
            assert!(bits(reply) == *reference, "request {at} differs, {round}, with `{setup}`");
        }
    }
    cluster.assert_clean().await;
}

#[tokio::test]
async fn bits_do_not_depend_on_roles_batches_caches_chunks_pages_threads_or_kernels() {
    let requests = requests();
    let references = references(&*Process::worker("decode", "").await, &requests).await;
    for setup in [
        "",
        "--prefill 0",
        "--prefill 0 --chunked-prefill-size 7 --threads 3 --steps-in-flight 2",
        "--prefill 0 --page-size 1 --chunked-prefill-size -1 --cpu-kernels portable",
        "--page-size 5 --chunked-prefill-size 33 --disaggregation-min-tokens 1 --threads 2",
        "--page-size 64 --steps-in-flight 2 --max-running-requests 1",
        "--prefill 2 --decode 2 --prefill-args '--chunked-prefill-size 50 --threads 2' --decode-args '--steps-in-flight 2'",
    ] {
        let cluster = Process::up(setup).await;
        assert_same_bits(&cluster, &requests, &references, setup).await;
        let handoffs = cluster.metric("decode", "baton_handoffs_pulled_total").await;
        assert_eq!(handoffs == 0, setup.contains("--prefill 0"), "{handoffs} hand-offs with `{setup}`");
    }
}

#[tokio::test]
async fn preempted_requests_give_the_same_bits() {
    let penalties = |seed| json!({"sampling_params": {"frequency_penalty": if seed % 2 == 0 { 0.4 } else { 0.0 }}});
    let requests: Vec<Value> = (0..8).map(|seed| with(sampled(&prompt(seed, 40), 150), penalties(seed))).collect();
    let references = references(&*Process::worker("decode", "").await, &requests).await;
    // Room for two whole requests.
    for setup in ["--max-total-tokens 384", "--max-total-tokens 384 --prefill 0 --steps-in-flight 2"] {
        let cluster = Process::up(setup).await;
        assert_same_bits(&cluster, &requests, &references, setup).await;
        assert!(cluster.metric("decode", "baton_preemptions_total").await > 0);
        assert!(cluster.metric("decode", "baton_evicted_pages_total").await > 0);
    }
}

#[tokio::test]
async fn a_stream_keeps_its_bits_while_prompt_chunks_share_its_steps() {
    let server = Process::worker("decode", "--chunked-prefill-size 16").await;
    let request = sampled(&prompt(1, 20), 400);
    let reference = references(&server, std::slice::from_ref(&request)).await;
    server.flush().await;
    // One batch, so that the long prompt is certain to arrive while the short one is being answered.
    let mut both = with(request.clone(), json!({"input_ids": [prompt(1, 20), prompt(2, 1500)]}));
    both["sampling_params"] = json!([request["sampling_params"], {"max_new_tokens": 1}]);
    assert_eq!(bits(&server.generate(&both).await[0]), reference[0]);
    assert!(server.metric("decode", "baton_mixed_steps_total").await > 0);
    server.assert_clean().await;
}

#[tokio::test]
async fn logprobs_from_decoding_equal_those_from_prefilling_the_same_text() {
    let cluster = Process::up("").await;
    let mut tokens = prompt(4, 37);
    let decoded = cluster.generate(&sampled(&tokens, 300)).await;
    tokens.extend(decoded["output_ids"].as_array().unwrap().iter().map(|id| id.as_u64().unwrap() as u32));
    cluster.flush().await;
    let prefilled = cluster.generate(&with(sampled(&tokens, 0), json!({"logprob_start_len": 37}))).await;
    assert_eq!(prefilled["output_ids"], json!([]));
    assert_eq!(prefilled["meta_info"]["input_token_logprobs"], decoded["meta_info"]["output_token_logprobs"]);
    assert_eq!(prefilled["meta_info"]["input_top_logprobs"], decoded["meta_info"]["output_top_logprobs"]);
    cluster.assert_clean().await;
}
