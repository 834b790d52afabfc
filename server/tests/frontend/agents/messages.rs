//! `/v1/messages`.

use baton_server::{ApiKey, Keys};

use super::*;

fn asking() -> Value {
    let tools = [json!({"name": "f", "input_schema": schema()})];
    json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 999, "tools": tools})
}

/// The message that a client builds from a stream.
async fn streamed(rig: &Rig, route: &str, body: &Value) -> Value {
    let events = events(rig, route, body).await;
    let [start, blocks @ .., end, stop] = &events[..] else { panic!("{events:?}") };
    assert_eq!(stop["type"], "message_stop");
    let build = |own: &[Value]| {
        assert_eq!(own.last().unwrap()["type"], "content_block_stop");
        let mut block = own[0]["content_block"].clone();
        for (field, value) in block.as_object_mut().unwrap() {
            match field.as_str() {
                "text" | "thinking" | "signature" => *value = joined(own, &format!("/delta/{field}")).into(),
                "input" => *value = serde_json::from_str(&joined(own, "/delta/partial_json")).unwrap_or(json!({})),
                _ => {}
            }
        }
        block
    };
    let content: Value = blocks.chunk_by(|a, b| a["index"] == b["index"]).map(build).collect();
    let message = with(&with(&start["message"], "content", content), "usage", end["usage"].clone());
    end["delta"].as_object().unwrap().iter().fold(message, |message, (name, value)| with(&message, name, value.clone()))
}

/// A message without the ids that are new each time.
fn essence(message: &Value) -> Value {
    let content: Value = message["content"].as_array().unwrap().iter().map(|block| with(block, "id", "")).collect();
    json!([content, message["stop_reason"], message["stop_sequence"], message["usage"]])
}

#[tokio::test]
async fn blocks_come_in_the_order_of_the_answer_streamed_and_whole_wherever_it_is_cut() {
    let (rig, tokens) = (saying(BUSY).await, encode(BUSY).len() + 1);
    for most in 0..=tokens {
        let body = with(&asking(), "max_tokens", most);
        let whole = rig.whole(MESSAGES, &body).await;
        assert_eq!(essence(&whole), essence(&streamed(&rig, MESSAGES, &body).await));
        assert_eq!(whole["stop_reason"], if most < tokens { "max_tokens" } else { "tool_use" });
    }
    let whole = rig.whole(MESSAGES, &asking()).await;
    let (content, usage) = (&whole["content"], &whole["usage"]);
    let parts = json!([content[0]["thinking"], content[1]["text"], content[2]["input"], content[3]["text"]]);
    assert_eq!(parts, json!(["So é.", "Wait.", {"a": "x\n"}, "Soon."]));
    assert_eq!(
        json!([usage["input_tokens"], usage["cache_read_input_tokens"]]),
        json!([rig.last_request().prompt.len() - 3, 3])
    );
}

#[tokio::test]
async fn each_way_to_end_has_its_reason_and_a_final_assistant_message_is_continued() {
    let stop = async |text: &str, field, value: Value| {
        let message = saying(text).await.whole(MESSAGES, &with(&asking(), field, value)).await;
        json!([message["stop_reason"], message["stop_sequence"]])
    };
    assert_eq!(stop("One two", "stop_sequences", json!([])).await, json!(["end_turn", null]));
    assert_eq!(stop("One two", "stop_sequences", json!(["tw"])).await, json!(["stop_sequence", "tw"]));
    let endless = "é".repeat(CONTEXT);
    assert_eq!(stop(&endless, "max_tokens", json!(32_000)).await, json!(["model_context_window_exceeded", null]));

    let rig = saying("").await;
    let messages = json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "It is"}]);
    rig.whole(MESSAGES, &json!({"messages": messages})).await;
    assert!(last_prompt(&rig).await.ends_with("assistant\nIt is"));
}

/// The shape of Claude Code's requests, from its gateway protocol, its bug reports and published captures.
fn claude_code(turn: u32, messages: &[Value]) -> Value {
    let mut input_schema = schema();
    input_schema["$schema"] = json!("https://json-schema.org/draft/2020-12/schema");
    json!({
        "model": "any",
        "max_tokens": 32_000,
        "system": [
            {"type": "text", "text": format!("x-anthropic-billing-header: cc_version=2.1.37; cch={turn};")},
            {"type": "text", "text": "You code.", "cache_control": {"type": "ephemeral", "ttl": "1h"}},
        ],
        "messages": messages,
        "tools": [{"name": "Bash", "description": "Runs", "input_schema": input_schema, "eager_input_streaming": true}],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "{\"device_id\":\"1\"}"},
    })
}

#[tokio::test]
async fn claude_codes_next_prompt_goes_on_from_the_answer_with_the_reasoning_that_it_never_saw() {
    let said = "<think>So é.</think>\n<tool_call>\n{\"name\": \"Bash\", \"arguments\": {\"a\": \"ls\"}}\n</tool_call>";
    let (rig, route) = (saying(said).await, "/v1/messages?beta=true");
    let mut messages = vec![
        json!({"role": "user", "content": [{"type": "text", "text": "<system-reminder/>"}, {"type": "text", "text": "Go"}]}),
        json!({"role": "system", "content": [{"type": "text", "text": "A note.", "cache_control": {"type": "ephemeral"}}]}),
    ];
    let content = streamed(&rig, route, &claude_code(1, &messages)).await["content"].take();
    let first = last_prompt(&rig).await;
    assert!(content[0]["thinking"] == "" && first.contains("A note.") && !first.contains("billing"), "{first}");
    let result = json!({"type": "tool_result", "tool_use_id": content[1]["id"], "content": "no", "is_error": true});
    messages.extend([json!({"role": "assistant", "content": content}), json!({"role": "user", "content": [result]})]);
    let body = with(&claude_code(2, &messages), "thinking", json!({"type": "enabled", "budget_tokens": 31_999}));
    assert_eq!(streamed(&rig, route, &body).await["content"][0]["thinking"], "So é.");
    let second = last_prompt(&rig).await;
    assert!(second.starts_with(&(first + said)) && second.contains("<result>Error: no"), "{second}");
}

#[tokio::test]
async fn what_cannot_be_done_is_refused_by_name_in_the_words_that_claude_code_acts_on() {
    let user = |block: Value| json!([{"role": "user", "content": [block]}]);
    let image = json!({"type": "image", "source": {}});
    let cases = json!([
        ["messages", user(json!({"type": "text", "text": "é ".repeat(CONTEXT)})), "prompt is too long"],
        ["tools", [{"type": "advisor_20260301", "name": "advisor"}], "Input tag 'advisor_20260301'"],
        ["messages", user(json!({"type": "tool_result", "tool_use_id": "1", "content": [image]})), "\"image\""],
        ["messages", user(json!({"type": "document", "source": {"type": "base64"}})), "\"document\""],
        ["messages", [{"role": "tool", "content": "a"}], "role \"tool\""],
        ["messages", [], "at least one"],
        ["system", 3, "system must"],
        ["mcp_servers", [{"url": "x"}], "mcp_servers"],
        ["context_management", {"edits": [{"type": "clear_tool_uses_20250919"}]}, "context_management"],
        ["output_config", {"task_budget": {"total": 1}}, "task_budget"],
        ["thinking", {"type": "between_tools"}, "thinking"],
        ["tool_choice", "auto", "tool_choice"],
    ]);
    assert_refused(&saying("").await, MESSAGES, &asking(), cases).await;
}

#[tokio::test]
async fn x_api_key_is_a_key_and_every_refusal_has_anthropics_shape() {
    let keys = Keys { api: ApiKey::new("right"), ..Keys::default() };
    let rig = saying_with("", Options { keys, ..Options::default() }).await;
    let key = ("x-api-key", "right");
    for (route, headers, status, kind) in [
        (MESSAGES, &[key][..], 200, None),
        (MESSAGES, &[("x-api-key", "unused"), ("authorization", "Bearer right")], 200, None),
        (MESSAGES, &[key, ("authorization", "Bearer wrong")], 401, Some("authentication_error")),
        (MESSAGES, &[key, key], 401, Some("authentication_error")),
        ("/v1/messages/count_tokens", &[], 401, Some("authentication_error")),
        (MESSAGES, &[key, ("origin", "http://page.test")], 403, Some("permission_error")),
        ("/v1/messages/batches", &[key], 404, Some("not_found_error")),
        ("/v1/v1/messages", &[key, ("anthropic-version", "2023-06-01")], 404, Some("not_found_error")),
    ] {
        let call = rig.client.post(rig.url.clone() + route).json(&asking());
        let response =
            headers.iter().fold(call, |call, (name, value)| call.header(*name, *value)).send().await.unwrap();
        assert_eq!(response.status(), status, "{route} {headers:?}");
        let reply: Value = response.json().await.unwrap();
        assert_eq!((reply["type"] == "error", reply["error"]["type"].as_str()), (kind.is_some(), kind));
    }
}
