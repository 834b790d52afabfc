//! The Responses and Messages APIs, which agents speak.

mod messages;
mod responses;
mod stored;

use std::time::Duration;

use baton_request::{Event, Failure, ModelCard};
use baton_server::{ClientLimits, Options};
use serde_json::{Value, json};

use crate::rig::*;

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
/// An answer with reasoning, and with text on both sides of a call.
const BUSY: &str =
    "<think>So é.</think>Wait.<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"x\\n\"}}</tool_call>Soon.";

fn tagged_card() -> ModelCard {
    let template = include_str!("../../../../fixtures/templates/tagged.jinja");
    ModelCard { chat_template: Some(template.into()), ..card() }
}

/// A model that reasons and calls tools, and always says `text`.
async fn saying_with(text: &str, options: Options) -> Rig {
    let script = [encode(text), vec![EOS]].concat();
    Rig::start(tagged_card(), Box::new(move |request| Ok(answer(request, &script))), options).await
}

async fn saying(text: &str) -> Rig {
    saying_with(text, Options::default()).await
}

fn schema() -> Value {
    json!({"type": "object", "properties": {"a": {"type": "string"}}})
}

/// A stream's events. Each must be named after its type.
async fn events(rig: &Rig, route: &str, body: &Value) -> Vec<Value> {
    let response = rig.send(route, with(body, "stream", true)).await;
    let (status, text) = (response.status(), response.text().await.unwrap());
    assert_eq!(status, 200, "{text}");
    let read = |event: &str| {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let data: Value = serde_json::from_str(data).unwrap();
        assert_eq!(data["type"], name);
        data
    };
    text.split_terminator("\n\n").map(read).collect()
}

/// The events' types, with each run of one type given once.
fn kinds(events: &[Value]) -> String {
    let mut kinds: Vec<_> =
        events.iter().map(|it| it["type"].as_str().unwrap().trim_start_matches("response.")).collect();
    kinds.dedup();
    kinds.join(" ")
}

async fn last_prompt(rig: &Rig) -> String {
    let body = json!({"tokens": rig.last_request().prompt, "skip_special_tokens": false});
    rig.whole("/detokenize", &body).await["text"].as_str().unwrap().to_owned()
}

/// Asserts that `body` with each of these fields is refused, with the text beside it in the message.
async fn assert_refused(rig: &Rig, route: &str, body: &Value, cases: Value) {
    for case in cases.as_array().unwrap() {
        let error = rig.refused(route, with(body, case[0].as_str().unwrap(), case[1].clone()), 400).await;
        assert!(error["message"].as_str().unwrap().contains(case[2].as_str().unwrap()), "{case}: {error}");
    }
    assert!(rig.seen().is_empty());
}

#[tokio::test]
async fn all_three_apis_make_the_same_request_of_one_conversation() {
    let rig = saying("").await;
    let chat = json!({
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Go."},
            {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": [
                {"id": "c1", "type": "function", "function": {"name": "f", "arguments": r#"{"a": "1"}"#}},
                {"id": "c2", "type": "function", "function": {"name": "f", "arguments": "{}"}},
            ]},
            {"role": "tool", "tool_call_id": "c1", "content": "one"},
            {"role": "tool", "tool_call_id": "c2", "content": "two"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "description": "F", "parameters": schema()}}],
        "max_tokens": 9,
    });
    let responses = json!({
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": "Go."},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "c1", "name": "f", "arguments": r#"{"a": "1"}"#},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "c2", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c1", "output": "one"},
            {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "two"}]},
        ],
        "tools": [{"type": "function", "strict": false, "parameters": schema(), "name": "f", "description": "F"}],
        "max_output_tokens": 9,
    });
    let messages = json!({
        "system": "Be brief.",
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Go."}]},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "another server's"},
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": "c1", "name": "f", "input": {"a": "1"}},
                {"type": "tool_use", "id": "c2", "name": "f", "input": {}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "c1", "content": "one"},
                {"type": "tool_result", "tool_use_id": "c2", "content": [{"type": "text", "text": "two"}]},
            ]},
        ],
        "tools": [{"name": "f", "description": "F", "input_schema": schema()}],
        "max_tokens": 9,
    });
    let format = json!({"type": "json_schema", "name": "n", "schema": schema()});
    let variants = json!([
        [{}, {}, {}],
        [{"tool_choice": "required"}, {"tool_choice": "required"}, {"tool_choice": {"type": "any"}}],
        [{"parallel_tool_calls": false}, {"parallel_tool_calls": false},
         {"tool_choice": {"type": "auto", "disable_parallel_tool_use": true}}],
        [{"tool_choice": {"type": "function", "function": {"name": "f"}}}, {"tool_choice": {"type": "function", "name": "f"}},
         {"tool_choice": {"type": "tool", "name": "f"}}],
        [{"tool_choice": "none"}, {"tool_choice": "none"}, {"tool_choice": {"type": "none"}}],
        [{"response_format": {"type": "json_schema", "json_schema": {"schema": schema()}}}, {"text": {"format": format}},
         {"output_config": {"format": format}}],
        [{"reasoning_effort": "none"}, {"reasoning": {"effort": "none"}}, {"thinking": {"type": "disabled"}}],
    ]);
    let shared = json!({"temperature": 0.5, "top_p": 0.9, "top_k": 4, "seed": 3, "cache_salt": "s"});
    let mut distinct = Vec::new();
    for variant in variants.as_array().unwrap() {
        let mut requests = Vec::new();
        for (index, (route, body)) in [(CHAT, &chat), (RESPONSES, &responses), (MESSAGES, &messages)].iter().enumerate()
        {
            let changes = [&shared, &variant[index]].into_iter().flat_map(|it| it.as_object().unwrap());
            let body = changes.fold((*body).clone(), |body, (name, value)| with(&body, name, value.clone()));
            rig.whole(route, &body).await;
            let request = rig.last_request();
            if let Some(count) = [None, Some("/input_tokens"), Some("/count_tokens")][index] {
                assert_eq!(rig.whole(&format!("{route}{count}"), &body).await["input_tokens"], request.prompt.len());
            }
            requests.push(json!([request.prompt, request.sampling, request.stop, request.grammar, request.namespace]));
        }
        assert_eq!([&requests[1], &requests[2]], [&requests[0]; 2], "{variant}");
        assert!(!distinct.contains(&requests[0]), "{variant} changes nothing");
        distinct.push(requests.remove(0));
    }
}

fn hello() -> Value {
    json!({"input": "hi", "messages": [{"role": "user", "content": "hi"}]})
}

#[tokio::test]
async fn a_stream_that_fails_ends_with_its_apis_own_event() {
    for tokens in [0, 2] {
        let lost = Event::Failed(Failure::Unavailable("lost".into()));
        let rig =
            Rig::new(card(), move |it| Ok([&answer(it, &[50; 2])[..=tokens], std::slice::from_ref(&lost)].concat()))
                .await;
        let events_of = async |route| events(&rig, route, &hello()).await;
        let (mut responses, messages) = (events_of(RESPONSES).await, events_of(MESSAGES).await);
        assert!(kinds(&responses).starts_with("created") && kinds(&responses).ends_with("failed"));
        let failed = responses.pop().unwrap()["response"].take();
        assert_eq!(
            json!([failed["status"], failed["error"]["code"], failed["error"]["message"]]),
            json!(["failed", "server_error", "lost"])
        );
        assert_eq!(rig.get(&format!("{RESPONSES}/{}", failed["id"].as_str().unwrap())).await.0, 404);
        assert_eq!(messages.last().unwrap()["error"]["type"], "api_error");
        assert!(!kinds(&messages).contains("stop"));
    }
}

#[tokio::test]
async fn a_silent_stream_is_kept_alive() {
    let limits = ClientLimits { client_timeout: Duration::from_secs(2), ..ClientLimits::default() };
    // It falls silent before its prompt is computed, or after.
    let script =
        Box::new(|request: &baton_request::Request| Ok(answer(request, &[])[..request.priority as usize].to_vec()));
    let rig = Rig::start(card(), script, Options { limits, ..Options::default() }).await;
    let first = async |route, events: i32| {
        let body = with(&with(&hello(), "stream", true), "priority", events);
        rig.send(route, body).await.chunk().await.unwrap().unwrap()
    };
    let (comment, ping, early_comment, early_ping) =
        tokio::join!(first(RESPONSES, 1), first(MESSAGES, 1), first(RESPONSES, 0), first(MESSAGES, 0));
    assert_eq!([&early_comment, &early_ping], [&comment, &ping]);
    assert!(comment.starts_with(b": keep-alive\n\n") && ping.starts_with(b"event: ping\n"));
}
