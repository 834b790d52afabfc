//! The edges of the OpenAI API, through a router and a hand-off.

mod agents;

use serde_json::{Value, json};

use crate::harness::{Api, Process, bits, prompt, sampled, with};

/// A completion's text and finish reason, which must be the same streamed and whole.
pub async fn completion_text(server: &Api, body: &Value) -> (String, Value) {
    let whole = server.ask("/v1/completions", body).await["choices"][0].take();
    let events = server.stream("/v1/completions", body).await;
    let joined: String = events.iter().map(|event| event["choices"][0]["text"].as_str().unwrap()).collect();
    assert_eq!(whole["text"], joined);
    assert_eq!(whole["finish_reason"], events.last().unwrap()["choices"][0]["finish_reason"]);
    (joined, whole["finish_reason"].clone())
}

pub async fn check_context_limit(cluster: &Api, context_length: usize) {
    for (len, expected) in [(context_length - 1, 200), (context_length, 400), (context_length + 1, 400)] {
        for stream in [false, true] {
            let body = json!({"prompt": prompt(1, len), "max_tokens": 1, "stream": stream});
            let response = cluster.open("/v1/completions", &body).await;
            assert_eq!(response.status(), expected, "{len} tokens");
            let text = response.text().await.unwrap();
            assert_eq!(
                text.starts_with(r#"{"error""#) && text.contains(&context_length.to_string()),
                expected == 400,
                "{text}"
            );
        }
    }
    cluster.assert_clean().await;
}

#[tokio::test]
async fn the_context_limit_falls_at_the_same_place_streamed_or_not() {
    check_context_limit(&*Process::up("").await, 2048).await;
}

#[tokio::test]
async fn a_request_that_can_never_fit_the_pool_is_refused_up_front() {
    let cluster = Process::up("--max-total-tokens 128").await;
    let (status, refusal) = cluster.post("/generate", &sampled(&prompt(1, 100), 30)).await;
    assert_eq!(status, 400);
    assert!(refusal["error"]["message"].as_str().unwrap().contains("--max-total-tokens"), "{refusal}");
    assert_eq!(cluster.generate(&sampled(&prompt(1, 100), 29)).await["meta_info"]["completion_tokens"], 29);
    let unlimited = json!({"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": true});
    assert_eq!(cluster.ask("/v1/chat/completions", &unlimited).await["usage"]["total_tokens"], 129);
    cluster.assert_clean().await;
}

#[tokio::test]
async fn no_part_of_a_stop_string_is_sent_and_a_near_miss_is_flushed() {
    let cluster = Process::up("").await;
    let body = json!({"prompt": prompt(5, 40), "max_tokens": 60, "seed": 1, "ignore_eos": true});
    let (text, _) = completion_text(&cluster, &body).await;
    let characters: Vec<char> = text.chars().collect();
    for stop in characters.windows(4).step_by(5).map(String::from_iter) {
        let stopped = completion_text(&cluster, &with(body.clone(), json!({"stop": [stop]}))).await;
        assert_eq!(stopped, (text[..text.find(&stop).unwrap()].to_owned(), json!("stop")), "{stop:?}");
    }
    let near_miss = String::from_iter(&characters[characters.len() - 4..]) + "never";
    assert_eq!(completion_text(&cluster, &with(body, json!({"stop": near_miss}))).await, (text, json!("length")));
    cluster.assert_clean().await;
}

#[tokio::test]
async fn null_acts_as_if_the_field_were_omitted() {
    let cluster = Process::up("").await;
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "3"},
    ]);
    let body = json!({"messages": messages, "max_completion_tokens": 8, "seed": 5});
    let reference = cluster.ask("/v1/chat/completions", &body).await;
    let fields = "temperature top_p top_k min_p n stop stop_token_ids stream stream_options max_tokens min_tokens logprobs \
        top_logprobs logit_bias frequency_penalty presence_penalty repetition_penalty ignore_eos cache_salt extra_key \
        model tools tool_choice response_format user";
    for field in fields.split_whitespace() {
        let reply = cluster.ask("/v1/chat/completions", &with(body.clone(), json!({field: null}))).await;
        assert_eq!(reply["choices"], reference["choices"], "{field}");
    }
    cluster.assert_clean().await;
}

#[tokio::test]
async fn fields_out_of_range_are_refused_by_name_and_disturb_no_stream() {
    let cluster = Process::up("").await;
    let request = sampled(&prompt(1, 30), 600);
    let reference = bits(&cluster.generate(&request).await);
    let completion = json!({"prompt": prompt(1, 30), "max_tokens": 2});
    let bad = json!([
        {"logprobs": 1_000_000}, {"logprobs": -1}, {"temperature": -1}, {"temperature": 1e300}, {"top_p": 0}, {"top_p": 1.5},
        {"top_k": -2}, {"min_p": 2}, {"n": 0}, {"n": 100_000}, {"max_tokens": -1}, {"max_tokens": u64::MAX}, {"min_tokens": 3},
        {"frequency_penalty": 3}, {"presence_penalty": -3}, {"repetition_penalty": 0}, {"logit_bias": {"320": 1}},
        {"logit_bias": {"5": 101}}, {"stop_token_ids": [320]}, {"prompt": [320]}, {"prompt": [-1]}, {"prompt": []},
        {"prompt": ""}, {"seed": "x"}, {"stop": 3}, {"cache_salt": 3},
    ]);
    let extreme =
        json!([{"temperature": 1e30}, {"temperature": 1e-30}, {"top_p": 1e-30}, {"top_k": 1_000_000}, {"min_p": 1}]);
    let pester = async {
        for change in bad.as_array().unwrap() {
            let body = with(with(completion.clone(), json!({"stream": true})), change.clone());
            let (status, reply) = cluster.post("/v1/completions", &body).await;
            let field = change.as_object().unwrap().keys().next().unwrap();
            assert!(status == 400 && reply["error"]["param"] == **field, "{change} got {status} {reply}");
        }
        for change in extreme.as_array().unwrap() {
            cluster.ask("/v1/completions", &with(completion.clone(), change.clone())).await;
        }
    };
    let (reply, ()) = tokio::join!(cluster.generate(&request), pester);
    assert_eq!(bits(&reply), reference);
    cluster.assert_clean().await;
}

#[tokio::test]
async fn both_workers_answer_as_the_router_does() {
    let cluster = Process::up("").await;
    let request = sampled(&prompt(1, 50), 10);
    let reference = bits(&cluster.generate(&request).await);
    for role in ["prefill", "decode"] {
        let worker = cluster.worker_api(role).await;
        assert_eq!(bits(worker.stream("/generate", &request).await.last().unwrap()), reference);
        assert_eq!(worker.get("/v1/models").await, cluster.get("/v1/models").await);
    }
    cluster.assert_clean().await;
}
