//! Drafts change no bit of an answer, whatever makes them.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Api, Process, bits, copy_of, fixture, prompt, read_json, sampled, with};
use crate::same_bits::{assert_same_bits, references};

pub const NONE: &str = "--speculative-algorithm none";
/// Whether a draft pays depends on measured times, which tests must not.
pub const ALWAYS: &str = "--always-draft";

/// An answer of two tokens in random order, so that about half of the n-gram drafter's guesses are right.
pub fn coin_tosses(prompt: &[u32], new_tokens: usize) -> Value {
    let params = json!({"temperature": 4, "logit_bias": {"5": 100, "6": 100}, "frequency_penalty": 0.25});
    with(sampled(prompt, new_tokens), json!({"sampling_params": params}))
}

fn greedy(prompt: &[u32], new_tokens: usize) -> Value {
    with(sampled(prompt, new_tokens), json!({"sampling_params": {"temperature": 0}}))
}

pub async fn assert_some_drafts_were_right_and_some_wrong(cluster: &Api) {
    let drafted = cluster.metric("decode", "baton_draft_tokens_total").await;
    let accepted = cluster.metric("decode", "baton_accepted_draft_tokens_total").await;
    assert!(0 < accepted && accepted < drafted, "{accepted} of {drafted} draft tokens were accepted");
}

pub fn drafting_with(model: &Path) -> String {
    format!("{ALWAYS} --speculative-draft-model-path '{}'", model.display())
}

#[tokio::test]
async fn a_draft_model_changes_no_bit_and_a_perfect_one_saves_nearly_every_step() {
    for (name, setup) in
        [("tiny-llama3", "--tp-size 2"), ("tiny-qwen3_5", "--steps-in-flight 2"), ("tiny-gemma3", "--pp-size 2")]
    {
        let model = fixture(name);
        let requests = [greedy(&prompt(0, 40), 100), sampled(&prompt(1, 300), 20), coin_tosses(&prompt(2, 1), 20)];
        let references = references(&*Process::serving("decode", &model, NONE).await, &requests).await;
        let flags = format!("{} --disaggregation-min-tokens 1 --decode-args '{setup}'", drafting_with(&model));
        let cluster = Process::serving("up", &model, &flags).await;
        assert_same_bits(&cluster, &requests, &references, setup).await;
        assert_some_drafts_were_right_and_some_wrong(&cluster).await;
        let tokens_per_step = &cluster.generate(&requests[0]).await["meta_info"]["spec_accept_length"];
        assert!(tokens_per_step.as_f64().unwrap() > 3.0, "{name} gave {tokens_per_step} tokens a step");
    }
}

#[tokio::test]
async fn an_mtp_layer_changes_no_bit() {
    for (name, setup) in
        [("deepseek_v32", "--tp-size 2"), ("glm5_next", "--steps-in-flight 2"), ("qwen3_5", "--quantization int8")]
    {
        let model = fixture(&format!("mtp/{name}"));
        let requests = [greedy(&prompt(0, 100), 30), sampled(&prompt(1, 17), 30), coin_tosses(&prompt(2, 1), 30)];
        let references =
            references(&*Process::serving("decode", &model, &format!("{NONE} {setup}")).await, &requests).await;
        let flags = format!("{ALWAYS} --speculative-algorithm standalone --chunked-prefill-size 37 {setup}");
        let server = Process::serving("decode", &model, &flags).await;
        assert_same_bits(&server, &requests, &references, name).await;
        // The n-gram drafter has nothing to go by at a second token.
        let drafted = async || server.metric("decode", "baton_draft_tokens_total").await;
        let before = drafted().await;
        server.generate(&greedy(&[7], 8)).await;
        assert!(drafted().await > before + 8, "{name}");
    }
}

#[tokio::test]
async fn the_tokens_that_a_grammar_forces_are_drafts() {
    let (plain, drafting) = tokio::join!(Process::worker("decode", NONE), Process::up(ALWAYS));
    let names = ["the_first_long_name", "the_second_long_name"];
    let properties = Value::from_iter(names.map(|name| (name, json!({"enum": ["yes indeed", "not at all"]}))));
    let schema = json!({"type": "object", "properties": properties, "required": names, "additionalProperties": false});
    let ways = [
        json!({"json_schema": schema.to_string()}),
        json!({"regex": "([xy] is not the end; ){6}", "repetition_penalty": 1.3}),
    ];
    let requests = ways.map(|params| with(sampled(&prompt(0, 20), 120), json!({"sampling_params": params})));
    assert_same_bits(&drafting, &requests, &references(&plain, &requests).await, "grammars").await;
    assert!(drafting.metric("decode", "baton_accepted_draft_tokens_total").await > 0);
}

#[tokio::test]
async fn a_prediction_saves_steps_and_changes_nothing_whether_it_is_right_or_not() {
    let server = Process::worker("decode", ALWAYS).await;
    let letters = json!({"regex": "[0-9]{60}", "seed": 3, "max_tokens": 60, "logprobs": true});
    let body = with(json!({"messages": [{"role": "user", "content": "Hello"}]}), letters);
    let ask = async |content: Value| {
        let steps = async || server.metric("decode", "baton_steps_total").await;
        let before = steps().await;
        let body = with(body.clone(), json!({"prediction": {"type": "content", "content": content}}));
        (server.ask("/v1/chat/completions", &body).await["choices"][0].take(), steps().await - before)
    };
    let (plain, plain_steps) = ask(json!("")).await;
    let text = plain["message"]["content"].as_str().unwrap();
    let parts = [&text[..30], &text[30..]].map(|text| json!({"type": "text", "text": text}));
    let (predicted, steps) = ask(json!(parts)).await;
    assert!(predicted == plain && steps < plain_steps / 3, "{steps} steps, and {plain_steps} without");
    assert_eq!(ask(json!("12 é ".repeat(100_000))).await.0, plain);

    let (status, reply) = server.post("/v1/chat/completions", &with(body, json!({"prediction": {"content": 5}}))).await;
    assert!(status == 400 && reply["error"]["param"] == "prediction", "{reply}");
}

#[tokio::test]
async fn a_draft_model_that_cannot_serve_is_refused_and_other_drafters_of_sglang_become_ngram() {
    let (served, other) = (fixture("tiny-llama3"), copy_of("tiny-llama3"));
    let mut tokenizer = read_json(&other.path().join("tokenizer.json"));
    let ids = tokenizer["model"]["vocab"].as_object_mut().unwrap().values_mut();
    ids.filter(|id| (100..200).contains(&id.as_u64().unwrap())).for_each(|id| *id = json!(299 - id.as_u64().unwrap()));
    std::fs::write(other.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    for (model, flags, reason) in [
        (&served, drafting_with(other.path()), "another tokenizer"),
        (&served, drafting_with(&other.path().join("absent")), "cannot find the draft model"),
        (&served, "--speculative-algorithm STANDALONE".into(), "no layer for multi-token prediction"),
        (&fixture("mtp/qwen3_5"), "--speculative-algorithm STANDALONE --pp-size 2".into(), "needs --pp-size 1"),
    ] {
        let said = Process::refusal(&format!("decode --port 0 {flags}"), model);
        assert!(said.contains(reason) && !said.contains("panicked"), "{said}");
    }
    let server =
        Process::worker("decode", "--speculative-algorithm EAGLE3 --speculative-draft-model-path some/head").await;
    let request = coin_tosses(&[7], 8);
    assert_eq!(
        bits(&server.generate(&request).await),
        bits(&Process::worker("decode", NONE).await.generate(&request).await)
    );
}
