//! Bad requests and failing services.

use baton_request::{Event, Failure, ModelCard};
use serde_json::{Value, json};

use crate::rig::*;

#[tokio::test]
async fn a_bad_field_is_named_and_nothing_is_submitted() {
    let rig = Rig::saying("1").await;
    let base = json!({"prompt": "x", "text": "x", "messages": [{"role": "user", "content": "x"}], "stream": true});
    let shared = json!({
        "temperature": [-1, 1e99, "hot"], "top_p": [0, 1.5], "top_k": [-2, 1.5], "min_p": [2], "n": [0, 129, 1e30],
        "frequency_penalty": [3], "presence_penalty": [-3], "repetition_penalty": [0], "seed": [1e30, "x".repeat(5000)],
        "logit_bias": [{"320": 1}, {"x": 1}, {"1": 101}, [1]], "stop_token_ids": [[320], [-1]], "regex": [5],
        "stop": [5, [["a"]], vec!["a"; 65], "a".repeat(1025)], "json_schema": [5, "{"], "ignore_eos": [2],
    });
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    let chat = json!({
        "messages": [null, [], "x", [5], [{"content": "x"}], [{"role": "user", "content": 5}], image],
        "top_logprobs": [1_000_000_000, -1], "max_completion_tokens": [-1], "max_tokens": [u32::MAX],
        "tool_choice": ["required", {"type": "function"}], "response_format": [{"type": "yaml"}, {"type": "json_schema"}, 5],
    });
    let completions = json!({
        "prompt": [null, "", [], [[]], [320], [-1], 5, ["a", 5], ["a", ""], [[5], [320]], vec!["a"; 257]],
        "logprobs": [129], "min_tokens": [1e9], "best_of": [2], "suffix": ["x"], "cache_salt": [5, "s".repeat(1025)],
    });
    let native = json!({
        "text": [null, ""], "top_logprobs_num": [129, -1], "logprob_start_len": [-2], "image_data": ["x"],
        "sampling_params": [5, [{}, {}], {"max_tokens": 1}], "rid": ["two words"], "extra_key": [["a", "b"]],
    });
    let cases = |table: &Value| -> Vec<(String, Value)> {
        let rows = table.as_object().unwrap().iter();
        rows.flat_map(|(field, bad)| bad.as_array().unwrap().iter().map(|bad| (field.clone(), bad.clone()))).collect()
    };
    for (route, table) in
        [(CHAT, &shared), (CHAT, &chat), (COMPLETIONS, &shared), (COMPLETIONS, &completions), (GENERATE, &native)]
    {
        for (field, bad) in cases(table) {
            assert_eq!(rig.refused(route, with(&base, &field, bad), 400).await["param"], field);
        }
    }
    for (field, bad) in cases(&shared).into_iter().chain(cases(&json!({"max_new_tokens": [9999]}))) {
        let body = with(&base, "sampling_params", json!({&field: bad}));
        assert_eq!(rig.refused(GENERATE, body, 400).await["param"], field);
    }
    assert_eq!(rig.refused(COMPLETIONS, json!({"prompt": ["a", "b", "c"], "n": 128}), 400).await["param"], "n");
    let vast = json!({"prompt": "a", "n": 128, "logprobs": 128, "max_tokens": 2000});
    assert_eq!(rig.refused(COMPLETIONS, vast, 400).await["param"], "logprobs");
    assert!(rig.seen().is_empty());
}

#[tokio::test]
async fn the_context_limit_falls_at_the_same_place_streamed_and_whole() {
    let rig = Rig::saying("1").await;
    for stream in [false, true] {
        let body = |length: usize| json!({"prompt": vec![5; length], "max_tokens": 1, "stream": stream});
        assert_eq!(rig.send(COMPLETIONS, body(CONTEXT - 1)).await.status(), 200);
        rig.refused(COMPLETIONS, body(CONTEXT), 400).await;
        rig.refused(COMPLETIONS, body(CONTEXT + 1), 400).await;
    }
}

#[tokio::test]
async fn hopeless_text_is_refused_by_its_bytes_but_long_text_that_fits_is_not() {
    let rig = Rig::saying("1").await;
    for bytes in [20_000, 4 << 20] {
        let error = rig.refused(COMPLETIONS, json!({"prompt": "7".repeat(bytes)}), 400).await;
        assert!(error["message"].as_str().unwrap().contains(&format!("{bytes} bytes")), "{error}");
    }
    rig.whole(COMPLETIONS, &json!({"prompt": "<|endoftext|>".repeat(CONTEXT - 1)})).await;
}

#[tokio::test]
async fn text_that_tokenizes_to_nothing_is_refused() {
    let mut tokenizer: Value = serde_json::from_str(&card().tokenizer).unwrap();
    tokenizer["normalizer"] = json!({"type": "Strip", "strip_left": true, "strip_right": true});
    let rig = Rig::new(ModelCard { tokenizer: tokenizer.to_string(), ..card() }, |_| unreachable!()).await;
    assert_eq!(rig.refused(COMPLETIONS, json!({"prompt": "  "}), 400).await["param"], "prompt");
}

#[tokio::test]
async fn bad_bodies_and_routes_get_the_error_shape() {
    let rig = Rig::saying("1").await;
    let nested = |depth| format!(r#"{{"prompt": "[\"[", "other": {}{}}}"#, "[".repeat(depth), "]".repeat(depth));
    let crowded = format!(r#"{{"prompt": "x", "other": [{}0]}}"#, "0,".repeat(1 << 20));
    for body in ["", "{", "[]", "null", r#"{"prompt": "\ud800"}"#, &nested(64), &crowded] {
        rig.refused(COMPLETIONS, body, 400).await;
    }
    rig.refused(COMPLETIONS, " ".repeat((8 << 20) + 1), 413).await;
    rig.refused("/v2/nothing", "{}", 404).await;
    rig.refused("/v1/models", "{}", 405).await;
    assert_eq!(rig.send(COMPLETIONS, format!("\u{feff}{}\r\n", nested(63))).await.status(), 200);
}

#[tokio::test]
async fn a_failure_before_any_event_is_an_http_status() {
    for (failure, status) in [
        (Failure::Overloaded("full".into()), 429),
        (Failure::Unavailable("gone".into()), 503),
        (Failure::invalid("prompt", "it can never fit"), 400),
    ] {
        for outcome in [Err(failure.clone()), Ok(vec![Event::Failed(failure)])] {
            let rig = Rig::new(card(), move |_| outcome.clone()).await;
            let response = rig.send(COMPLETIONS, json!({"prompt": "x", "stream": true})).await;
            assert_eq!(response.status(), status);
            assert_eq!(response.headers().contains_key("retry-after"), status == 429);
        }
    }
}

#[tokio::test]
async fn a_failure_in_mid_stream_is_an_error_event_after_the_text_so_far() {
    let script = encode("12");
    let rig = Rig::new(card(), move |request| {
        let mut events = answer(request, &script);
        *events.last_mut().unwrap() = Event::Failed(Failure::Unavailable("gone".into()));
        Ok(events)
    })
    .await;
    let body = json!({"prompt": "x", "text": "x"});
    for (route, pointer) in [(COMPLETIONS, "/choices/0/text"), (GENERATE, "/text")] {
        let events = rig.streamed(route, &body).await;
        assert!(joined(&events, pointer).ends_with("12"));
        assert_eq!(events.last().unwrap()["error"]["message"], "gone");
        rig.refused(route, &body, 503).await;
    }
}
