//! Fields of other servers are honoured or refused by name, and replies say what made them.

use baton_request::{Event, Lineage, ModelCard};
use serde_json::{Value, json};

use crate::rig::*;

const REASONER: &str = "{{ messages[0].content }}{{ reasoning_effort }}{{ documents[0].text if documents }}\
                        {{ '</think>' if enable_thinking is false else '<think>' }}";

fn body() -> Value {
    json!({"prompt": "x", "text": "x", "messages": [{"role": "user", "content": "x"}]})
}

fn merged(changes: &Value) -> Value {
    changes.as_object().unwrap().iter().fold(body(), |body, (name, value)| with(&body, name, value.clone()))
}

async fn templated(template: &str, text: &str) -> Rig {
    let script = encode(text);
    Rig::new(ModelCard { chat_template: Some(template.into()), ..card() }, move |request| Ok(answer(request, &script)))
        .await
}

#[tokio::test]
async fn a_field_that_is_not_honoured_is_refused_by_name_unless_it_asks_for_nothing() {
    let rig = Rig::saying("1").await;
    let cases = json!({
        "web_search_options": [{}, null], "modalities": [["text", "audio"], ["text"]],
        "verbosity": ["low", "medium"], "return_hidden_states": [true, false], "max_thinking_tokens": [0, null],
        "guided_json": [{}, null], "prompt_logprobs": [0, null], "include_reasoning": [false, true],
        "return_tokens_as_token_ids": [true, false], "typical_p": [0.9, 1.0], "repeat_penalty": [1.1, 1],
        "mirostat": [2, 0], "dry_multiplier": [0.8, 0.0], "n_probs": [3, 0], "samplers": [[], null],
        "lora": [[{"id": 0}], []], "reasoning_format": ["none", "auto"], "regex": ["", null], "json_schema": ["", null],
    });
    for (field, values) in cases.as_object().unwrap() {
        for route in [CHAT, COMPLETIONS, GENERATE] {
            assert_eq!(rig.refused(route, with(&body(), field, values[0].clone()), 400).await["param"], **field);
            rig.whole(route, &with(&body(), field, values[1].clone())).await;
        }
    }
    assert_eq!(rig.refused(COMPLETIONS, with(&body(), "input_ids", [5]), 400).await["param"], "input_ids");
    // A worker of an older release does not know the field, and sends no experts.
    rig.refused(GENERATE, with(&body(), "return_routed_experts", true), 503).await;
    for route in [CHAT, COMPLETIONS] {
        rig.whole(route, &merged(&json!({"user": "u", "store": true, "cache_prompt": true, "mirostat_tau": 5}))).await;
        rig.whole(route, &merged(&json!({"repeat_penalty": 1.0, "repeat_last_n": 64}))).await;
    }
    let embeddings = rig.refused(GENERATE, with(&body(), "input_embeds", vec![0; 100_000]), 400).await;
    assert_eq!(embeddings["message"], "input_embeds is not supported");
}

#[tokio::test]
async fn an_empty_guided_json_is_refused_in_plain_words() {
    let error = Rig::saying("1").await.refused(CHAT, with(&body(), "guided_json", json!({})), 400).await;
    assert_eq!(error["message"], "guided_json is not supported");
}

#[tokio::test]
async fn images_audio_and_video_are_refused_by_name_on_every_route() {
    let rig = Rig::saying("1").await;
    let text = json!({"type": "text", "text": "What is this?"});
    let mut cases = Vec::new();
    for (medium, part) in [
        ("image_url", json!({"type": "image_url", "image_url": {"url": "data:,"}})),
        ("input_audio", json!({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}})),
        ("video", json!({"type": "video", "url": "data:,"})),
        ("image", json!({"image": "data:,"})),
        ("video_url", json!({"type": "text", "text": "", "video_url": "data:,"})),
    ] {
        let chat = json!({"messages": [{"role": "user", "content": [text, part]}]});
        cases.extend([CHAT, "/tokenize", PROBE].map(|route| (route, chat.clone(), medium)));
        cases.extend([COMPLETIONS, "/tokenize"].map(|route| (route, json!({"prompt": [text, part]}), medium)));
        cases.extend([GENERATE, PROBE].map(|route| (route, json!({"text": [text, part]}), medium)));
    }
    cases.push((CHAT, json!({"messages": [{"role": "user", "content": "a", "images": ["data:,"]}]}), "images"));
    cases.push((COMPLETIONS, json!({"prompt": {"prompt_string": "a", "multimodal_data": [""]}}), "multimodal_data"));
    for field in ["image_data", "audio_data", "video_data", "multi_modal_data"] {
        let routes = [CHAT, COMPLETIONS, GENERATE, "/tokenize", PROBE];
        cases.extend(routes.map(|route| (route, with(&body(), field, "data:,"), field)));
    }
    for (route, body, medium) in cases {
        let error = rig.refused(route, &body, 400).await;
        let message = error["message"].as_str().unwrap();
        assert!(message.contains(medium) && message.contains("only text is supported"), "{route} {body}: {message}");
    }
    assert!(rig.seen().is_empty());
}

#[tokio::test]
async fn a_sampling_field_beside_sampling_params_is_refused_and_not_dropped() {
    let rig = Rig::saying("1").await;
    for field in ["seed", "temperature", "n", "max_new_tokens", "max_tokens", "stop_token_ids"] {
        let error = rig.refused(GENERATE, with(&body(), field, 2), 400).await;
        let message = error["message"].as_str().unwrap();
        assert!(message.starts_with(&format!("{field} ")) && message.ends_with("in sampling_params"), "{message}");
    }
}

#[tokio::test]
async fn a_schema_binds_the_answer_wherever_response_format_has_it() {
    let (rig, schema) = (Rig::saying("1").await, json!({"type": "integer"}));
    let grammar = async |format: Value| {
        rig.whole(CHAT, &with(&body(), "response_format", format)).await;
        rig.last_request().grammar.unwrap()
    };
    let expected = grammar(json!({"type": "json_schema", "json_schema": {"schema": schema}})).await;
    for kind in [json!("json_object"), json!("json_schema"), json!(null)] {
        assert_eq!(grammar(json!({"type": kind, "schema": schema})).await, expected);
    }
    rig.refused(CHAT, with(&body(), "response_format", json!({"type": "text", "schema": schema})), 400).await;
}

#[tokio::test]
async fn each_way_to_steer_a_template_reaches_it() {
    let rig = templated(REASONER, "1").await;
    for (fields, prompt) in [
        (json!({}), "x<think>"),
        (json!({"enable_thinking": false}), "x</think>"),
        (json!({"thinking": {"type": "disabled"}}), "x</think>"),
        (json!({"reasoning": {"enabled": false}}), "x</think>"),
        (json!({"thinking": false}), "x</think>"),
        (json!({"reasoning": true}), "x<think>"),
        (json!({"enable_thinking": false, "chat_template_kwargs": {"thinking": false}}), "x</think>"),
        (json!({"reasoning_effort": "none"}), "xnone</think>"),
        (json!({"reasoning": {"effort": "low"}}), "xlow<think>"),
        (json!({"enable_thinking": false, "chat_template_kwargs": {"enable_thinking": true}}), "x<think>"),
        (json!({"documents": [{"text": "d"}]}), "xd<think>"),
        (json!({"messages": [{"role": "assistant", "content": "y", "prefix": true}]}), "y"),
    ] {
        rig.whole(CHAT, &merged(&fields)).await;
        assert_eq!(rig.last_request().prompt, encode(prompt), "{fields}");
    }
    assert_eq!(rig.refused(CHAT, merged(&json!({"thinking": {"type": "off"}})), 400).await["param"], "thinking");
    let always = templated("<think>", "1").await;
    assert_eq!(always.refused(CHAT, with(&body(), "enable_thinking", false), 400).await["param"], "enable_thinking");
}

#[tokio::test]
async fn other_names_for_ids_limits_and_stops_are_honoured() {
    let rig = Rig::saying("1234").await;
    let text = async |fields: Value| rig.whole(COMPLETIONS, &merged(&fields)).await["choices"][0]["text"].take();
    assert_eq!([text(json!({"n_predict": 2})).await, text(json!({"n_predict": -1})).await], ["12", "1234"]);
    assert_eq!(rig.last_request().stop.max_tokens, None);
    assert_eq!(text(json!({"max_new_tokens": 3})).await, "123");
    assert_eq!(rig.whole(CHAT, &with(&body(), "max_new_tokens", 3)).await["choices"][0]["message"]["content"], "123");
    assert_eq!(text(json!({"stop": "3", "include_stop_str_in_output": true})).await, "123");
    for name in ["rid", "request_id"] {
        assert_eq!(rig.whole(CHAT, &with(&body(), name, name)).await["id"], format!("chatcmpl-{name}"));
        assert_eq!(rig.get(&format!("/explain?id={name}")).await.0, 200);
    }
    let reply = rig.whole(CHAT, &with(&body(), "top_logprobs", 2)).await;
    assert_eq!(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"].as_array().unwrap().len(), 2);
}

#[tokio::test]
async fn token_ids_and_running_usage_come_when_asked_for() {
    let (rig, ids) = (Rig::saying("1é2").await, json!(encode("1é2")));
    let body = merged(&json!({"return_token_ids": true, "stream_options": {"continuous_usage_stats": true}}));
    for (route, pointer) in [(CHAT, "/prompt_token_ids"), (COMPLETIONS, "/choices/0/prompt_token_ids")] {
        let events = rig.streamed(route, &body).await;
        for parts in [&[rig.whole(route, &body).await][..], &events] {
            assert_eq!(gathered(parts, "/choices/0/token_ids"), ids);
            assert_eq!(gathered(parts, pointer), json!(rig.last_request().prompt));
        }
        for (index, event) in events.iter().enumerate() {
            let so_far = gathered(&events[..=index], "/choices/0/token_ids");
            assert_eq!(event["usage"]["completion_tokens"], so_far.as_array().unwrap().len());
        }
    }
}

#[tokio::test]
async fn stop_strings_end_the_answer_and_not_reasoning_that_is_kept_apart() {
    let stops = with(&body(), "stop", ["e", "\n", "<"]);
    for (template, text, reasoning, content) in [
        ("<think>", "let me\nsee</think>\n\nfour eggs", "let me\nsee", "four "),
        ("{# <think> #}x", "<think>see</think>five", "see", "fiv"),
        ("{# <think> #}x", "<b>five", "", ""),
        ("{# <think> #}x", "five", "", "fiv"),
    ] {
        let rig = templated(template, text).await;
        let events = rig.streamed(CHAT, &stops).await;
        let said = ["reasoning_content", "content"].map(|part| joined(&events, &format!("/choices/0/delta/{part}")));
        assert_eq!(said, [reasoning, content]);
        assert_eq!(events.last().unwrap()["choices"][0]["finish_reason"], "stop");
    }
    let reply =
        templated("<think>", "let</think>1").await.whole(CHAT, &with(&stops, "separate_reasoning", false)).await;
    assert_eq!(reply["choices"][0]["message"]["content"], "l");
}

#[tokio::test]
async fn a_completions_alternatives_always_have_the_token_itself() {
    let rig = Rig::saying("12").await;
    for top in [0, 2] {
        let reply = rig.whole(COMPLETIONS, &json!({"prompt": "34", "echo": true, "logprobs": top})).await;
        let logprobs = &reply["choices"][0]["logprobs"];
        for (position, token) in [(1, "4"), (2, "1"), (3, "2")] {
            let alternatives = logprobs["top_logprobs"][position].as_object().unwrap();
            assert_eq!((alternatives.len(), &alternatives[token]), (top + 1, &logprobs["token_logprobs"][position]));
        }
    }
}

#[tokio::test]
async fn a_prompt_that_does_not_fit_is_refused_in_openais_words() {
    let rig = Rig::saying("1").await;
    let chat = |text: String| json!({"messages": [{"role": "user", "content": text}], "stream": true});
    for (route, body) in [
        (CHAT, chat("7".repeat(CONTEXT))),
        (CHAT, chat("7".repeat(1 << 20))),
        (COMPLETIONS, json!({"prompt": "x", "max_tokens": CONTEXT})),
        (GENERATE, json!({"input_ids": vec![5; CONTEXT]})),
    ] {
        let error = rig.refused(route, body, 400).await;
        assert_eq!(error["code"], "context_length_exceeded");
        assert!(error["message"].as_str().unwrap().starts_with("This model's maximum context length is 2048 tokens"));
    }
    assert_eq!(rig.refused(COMPLETIONS, json!({"prompt": ""}), 400).await["code"], "bad_request");
}

/// A server whose workers have the lineage that a prompt's first token names.
async fn by_lineage(card: ModelCard) -> Rig {
    Rig::new(card, |request| {
        let mut events = answer(request, &[40, 41]);
        let Event::Started(started) = &mut events[0] else { unreachable!() };
        started.lineage = Lineage(request.prompt[0].into());
        Ok(events)
    })
    .await
}

#[tokio::test]
async fn a_fingerprint_follows_the_worker_and_all_of_the_card_that_changes_answers() {
    let of = async |card: ModelCard, lineage: u32| {
        by_lineage(card).await.whole(COMPLETIONS, &json!({"prompt": [lineage]})).await["system_fingerprint"].take()
    };
    let usual = of(card(), 5).await;
    assert_eq!(of(ModelCard { name: "other".into(), ..card() }, 5).await, usual);
    assert_ne!(of(card(), 6).await, usual);
    let sampling = baton_request::SamplingDefaults { top_k: Some(1), ..Default::default() };
    for other in [
        ModelCard { chat_template: None, ..card() },
        ModelCard { eos_ids: vec![], ..card() },
        ModelCard { sampling, ..card() },
    ] {
        assert_ne!(of(other, 5).await, usual);
    }
    by_lineage(card()).await.refused(COMPLETIONS, json!({"prompt": [[5], [6]]}), 503).await;
}
