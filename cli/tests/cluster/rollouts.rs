//! What a trainer reads from a rollout: token ids, the logprobs of chosen tokens, and routed experts.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::{Process, bits, fixture, prompt, read_json, sampled, with};
use crate::updates_rig::{Switches, begin, call};

const ROUTES: &str = "--enable-return-routed-experts";

#[tokio::test]
async fn every_api_takes_tokens_and_gives_the_same_ones_back() {
    let (cluster, input) = (Process::up("").await, prompt(1, 30));
    let common = json!({"input_ids": input, "return_token_ids": true, "seed": 3, "temperature": 1, "ignore_eos": true});
    let native = json!({"input_ids": input, "return_token_ids": true,
                        "sampling_params": {"sampling_seed": 3, "temperature": 1, "max_new_tokens": 6, "ignore_eos": true}});
    let native = cluster.generate(&native).await;
    assert_eq!(native["prompt_token_ids"], json!(input));
    let messages = json!([{"role": "user", "content": "unused"}]);
    for (route, body, output) in [
        ("/v1/chat/completions", json!({"max_tokens": 6}), "/choices/0/token_ids"),
        ("/v1/responses", json!({"input": "unused", "max_output_tokens": 6}), "/token_ids"),
        ("/v1/messages", json!({"messages": messages, "max_tokens": 6}), "/token_ids"),
    ] {
        let reply = cluster.ask(route, &with(common.clone(), body)).await;
        assert_eq!(
            (&reply["prompt_token_ids"], reply.pointer(output)),
            (&json!(input), Some(&native["output_ids"])),
            "{route}"
        );
    }
}

#[tokio::test]
async fn chosen_tokens_have_the_logprobs_that_the_top_ones_have_across_a_handoff() {
    let cluster = Process::up("--tp-size 2").await;
    let asked = Vec::from_iter((0..320).rev());
    let body = with(sampled(&prompt(1, 40), 5), json!({"token_ids_logprob": asked, "logprob_start_len": 0}));
    let meta = cluster.generate(&body).await["meta_info"].take();
    assert_eq!((&meta["transferred_tokens"], &meta["input_token_ids_logprobs"][0]), (&json!(39), &Value::Null));
    for (side, positions) in [("input", 1..40), ("output", 0..5)] {
        for at in positions {
            let chosen = meta[format!("{side}_token_ids_logprobs")][at].as_array().unwrap();
            let (own, top) = (&meta[format!("{side}_token_logprobs")][at], &meta[format!("{side}_top_logprobs")][at]);
            for triple in [own, &top[0], &top[1]] {
                assert_eq!(chosen[319 - triple[1].as_u64().unwrap() as usize], *triple);
            }
        }
    }
    for refused in [json!({"token_ids_logprob": [320]}), json!({"return_logprob": false})] {
        let (status, reply) = cluster.post("/generate", &with(body.clone(), refused)).await;
        assert_eq!((status, &reply["error"]["param"]), (400, &json!("token_ids_logprob")));
    }
}

fn experts(text: &Value) -> Vec<i32> {
    let bytes = BASE64_STANDARD.decode(text.as_str().expect("the reply has its routed experts")).unwrap();
    bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word)).collect()
}

fn routed(reply: &Value) -> Vec<i32> {
    experts(&reply["meta_info"]["routed_experts"])
}

pub async fn assert_experts_are_whole(name: &str, device: &str, split: &str) {
    let (model, body) = (fixture(name), with(sampled(&prompt(1, 50), 20), json!({"return_routed_experts": true})));
    let config = read_json(&model.join("config.json"));
    let [layers, top_k] =
        ["num_hidden_layers", "num_experts_per_tok"].map(|key| config[key].as_u64().unwrap() as usize);
    let unified = Process::serving("decode", &model, &format!("{ROUTES} {device}")).await;
    let reference = unified.generate(&body).await;
    let (expected, width) = (routed(&reference), layers * top_k);
    assert_eq!(expected.len(), 69 * width);
    assert!(expected.chunks(top_k).skip(layers - 1).step_by(layers).all(|ids| ids.is_sorted_by(|a, b| a < b)));
    assert!(expected.chunks(width).any(|token| token != &expected[..width]));

    let cluster = Process::serving("up", &model, &format!("{ROUTES} {device} {split}")).await;
    let handed_off = cluster.generate(&body).await;
    cluster.assert_clean().await;
    let hit = cluster.generate(&body).await;
    assert_eq!(
        (&handed_off["meta_info"]["transferred_tokens"], &hit["meta_info"]["cached_tokens"]),
        (&json!(49), &json!(48))
    );
    for reply in [handed_off, hit] {
        assert_eq!((routed(&reply), bits(&reply)), (expected.clone(), bits(&reference)));
    }
    let later = cluster.stream("/generate", &with(body.clone(), json!({"routed_experts_start_len": 60}))).await;
    assert_eq!(routed(later.last().unwrap()), expected[60 * width..]);

    // The frontend ends an answer at a stop string, so its worker never says what the experts were.
    let text = reference["text"].as_str().unwrap();
    let stop = text.chars().skip(text.chars().count() / 2).find(char::is_ascii).unwrap();
    let stopped = with(body, json!({"sampling_params": {"stop": [stop]}}));
    for reply in [cluster.generate(&stopped).await, cluster.stream("/generate", &stopped).await.pop().unwrap()] {
        let tokens = reply["output_ids"].as_array().unwrap().len();
        assert_eq!(reply["meta_info"]["finish_reason"]["type"], "stop");
        assert_eq!(routed(&reply), expected[..(49 + tokens) * width]);
    }
    cluster.assert_clean().await;
}

#[tokio::test]
async fn routed_experts_are_whole_across_a_handoff_after_a_cache_hit_and_under_ranks() {
    assert_experts_are_whole("tiny-qwen3_moe", "", "--tp-size 2 --pp-size 2 --ep-size 2").await;
    assert_experts_are_whole("tiny-deepseek_v32", "", "--chunked-prefill-size 20").await;
    assert_experts_are_whole("tiny-qwen3_next", "", "").await;
}

#[tokio::test]
async fn a_partial_rollout_and_each_sample_have_their_experts_and_a_server_without_them_says_so() {
    let (switches, model) = (Switches::new(), fixture("tiny-qwen3_moe"));
    let cluster = switches.serving("up", &model, ROUTES).await;
    let body = with(sampled(&prompt(1, 50), 150), json!({"return_routed_experts": true}));
    let whole = routed(&cluster.generate(&body).await);
    let completion = json!({"prompt": prompt(1, 50), "max_tokens": 150, "seed": 7, "temperature": 0.8, "ignore_eos": true,
                            "return_routed_experts": true});
    assert_eq!(experts(&cluster.ask("/v1/completions", &completion).await["sglext"]["routed_experts"]), whole);
    let samples = cluster.ask("/v1/completions", &with(completion, json!({"n": 2}))).await;
    let [first, second] = [0, 1].map(|at| experts(&samples["choices"][at]["sglext"]["routed_experts"]));
    assert!(first == whole && second != whole && second.len() == whole.len());

    switches.set("slow", true);
    for (route, stop) in [("/abort_request", json!({"abort_all": true})), ("/pause_generation", json!({}))] {
        let answer = begin(&cluster, body.clone()).await;
        assert_eq!(cluster.open(route, &stop).await.status(), 200);
        let partial = answer.await.unwrap();
        let tokens = 49 + partial["output_ids"].as_array().unwrap().len();
        assert_eq!(routed(&partial), whole[..whole.len() / 199 * tokens], "{route}");
        call(&cluster, "/continue_generation", json!({})).await;
    }

    let (status, reply) = Process::serving("decode", &model, "").await.post("/generate", &body).await;
    assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains(ROUTES), "{reply}");
    assert!(Process::refusal(&format!("decode {ROUTES}"), &fixture("tiny-llama3")).contains("experts"));
}
