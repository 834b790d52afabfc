//! `/v1/responses`.

use super::*;

fn asking() -> Value {
    json!({"input": "hi", "tools": [{"type": "function", "name": "f", "parameters": schema()}]})
}

/// The response of a stream, whose events must add up to its output.
async fn streamed(rig: &Rig, body: &Value) -> Value {
    let mut events = events(rig, RESPONSES, body).await;
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    let response = events.pop().unwrap()["response"].take();
    for (index, item) in response["output"].as_array().unwrap().iter().enumerate() {
        let own: Vec<_> = events.iter().filter(|event| event["output_index"] == index).cloned().collect();
        let texts = [&item["content"][0]["text"], &item["arguments"], &item["input"]];
        assert_eq!(joined(&own, "/delta"), texts.into_iter().find_map(Value::as_str).unwrap());
        assert_eq!((&own[0]["item"]["id"], &own.last().unwrap()["item"]), (&item["id"], item));
    }
    response
}

/// The output, without the ids that are new each time.
fn output(response: &Value) -> Value {
    let items = response["output"].as_array().unwrap().iter();
    items.map(|item| with(&with(item, "id", ""), "call_id", "")).collect()
}

#[tokio::test]
async fn items_come_in_the_order_of_the_answer_streamed_and_whole_wherever_it_is_cut() {
    let rig = saying(BUSY).await;
    let part = |kind| {
        format!("output_item.added content_part.added {kind}.delta {kind}.done content_part.done output_item.done")
    };
    let call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    let (reasoning, text) = (part("reasoning_text"), part("output_text"));
    let expected = format!("created in_progress {reasoning} {text} {call} {text} completed");
    assert_eq!(kinds(&events(&rig, RESPONSES, &asking()).await), expected);
    let tokens = encode(BUSY).len() + 1;
    for most in 0..=tokens {
        let body = with(&asking(), "max_output_tokens", most);
        let (whole, streamed) = (rig.whole(RESPONSES, &body).await, streamed(&rig, &body).await);
        assert_eq!((output(&whole), &whole["usage"]), (output(&streamed), &streamed["usage"]));
        assert_eq!(whole["status"], if most < tokens { "incomplete" } else { "completed" });
        assert_eq!(whole["incomplete_details"]["reason"] == "max_output_tokens", most < tokens);
    }
    let usage = rig.whole(RESPONSES, &asking()).await["usage"].take();
    assert_eq!(usage["output_tokens_details"]["reasoning_tokens"], encode("<think>So é.</think>").len());
    assert_eq!(usage["input_tokens_details"]["cached_tokens"], 3);
    assert_eq!(usage["total_tokens"], rig.last_request().prompt.len() + tokens);
}

#[tokio::test]
async fn large_fields_are_repeated_on_one_line() {
    let (rig, metadata) = (saying(BUSY).await, json!({"a": "b".repeat(200_000)}));
    let body = with(&asking(), "metadata", metadata.clone());
    assert!(streamed(&rig, &body).await["metadata"] == metadata);
    let text = rig.send(RESPONSES, format!("{:#}", with(&body, "stream", true))).await.text().await.unwrap();
    assert!(text.lines().all(|line| line.is_empty() || line.starts_with("event: ") || line.starts_with("data: {")));
}

/// The shape of Codex's requests, from its bug reports and from descriptions of its source.
fn codex() -> Value {
    let message = |role, text| json!({"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": text}]});
    let grammar = json!({"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"});
    json!({
        "model": "any",
        "instructions": "You code.",
        "input": [message("developer", "Ask first."), message("user", "<cwd>/</cwd>"), message("user", "Fix it.")],
        "tools": [
            {"type": "function", "name": "exec_command", "description": "Runs", "strict": false, "parameters": schema()},
            {"type": "custom", "name": "apply_patch", "description": "Edits", "format": grammar},
            {"type": "namespace", "name": "mcp__docs__", "description": "Docs", "tools": [
                {"type": "function", "name": "find", "strict": false, "defer_loading": true, "parameters": schema()},
            ]},
            {"type": "web_search", "external_web_access": false},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": false,
        "reasoning": {"summary": "auto"},
        "store": false,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "0199",
        "client_metadata": {"x-codex-installation-id": "1"},
    })
}

#[tokio::test]
async fn codex_gets_its_calls_as_it_declared_them_and_its_next_prompt_goes_on_from_the_answer() {
    for (name, arguments, expected) in [
        ("exec_command", r#"{"a": "ls"}"#, json!(["function_call", null, "exec_command", null])),
        ("apply_patch", r#"{"input": "*** \"é\"\n"}"#, json!(["custom_tool_call", null, "apply_patch", "*** \"é\"\n"])),
        ("mcp__docs__find", "{}", json!(["function_call", "mcp__docs__", "find", null])),
    ] {
        let said = format!(
            "<think>So.</think>\n<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>"
        );
        let (rig, mut body) = (saying(&said).await, codex());
        let response = streamed(&rig, &body).await;
        let (first, call) = (last_prompt(&rig).await, &response["output"][1]);
        assert_eq!(json!([call["type"], call["namespace"], call["name"], call["input"]]), expected);
        assert!(first.contains("start: /.+/s") && !first.contains("web_search"), "{first}");
        assert_eq!(response["tools"].as_array().unwrap().len(), 3);

        let kind = format!("{}_output", call["type"].as_str().unwrap());
        let result = json!({"type": kind, "call_id": call["call_id"], "output": "done"});
        let reasoning = with(&response["output"][0], "encrypted_content", Value::Null);
        body["input"].as_array_mut().unwrap().extend([reasoning, call.clone(), result]);
        streamed(&rig, &body).await;
        let second = last_prompt(&rig).await;
        assert!(second.starts_with(&(first + &said)) && second.contains("<result>done"), "{second}");
    }
}

#[tokio::test]
async fn what_cannot_be_done_is_refused_by_name() {
    let rig = saying("").await;
    let cases = json!([
        ["background", true, "background"],
        ["conversation", "conv_1", "conversation"],
        ["prompt", {"id": "p"}, "prompt"],
        ["include", ["message.output_text.logprobs"], "logprobs"],
        ["top_logprobs", 2, "top_logprobs"],
        ["n", 2, "n other than 1"],
        ["reasoning", {"mode": "pro"}, "mode"],
        ["text", {"verbosity": "low"}, "verbosity"],
        ["tools", [{"type": "web_search"}], "tools[0] has the type \"web_search\""],
        ["tools", [{"type": "namespace", "name": "n".repeat(999), "tools": [{"type": "custom", "name": "f"}]}], "too long"],
        ["tools", 3, "tools must be a list"],
        ["tool_choice", {"type": "file_search"}, "file_search"],
        ["input", [], "input must be"],
        ["input", [7], "input[0] must have a string as its role"],
        ["input", [{"id": "msg_1"}], "item_reference"],
        ["input", [{"type": "compaction"}], "compaction"],
        ["input", [{"type": "function_call", "name": "f"}], "call_id"],
        ["input", [{"role": "user", "content": [{"type": "input_image"}]}], "input_image"],
        ["input", [{"role": "user", "content": [{"type": "input_file"}]}], "input_file"],
    ]);
    assert_refused(&rig, RESPONSES, &asking(), cases).await;
    let error = rig.refused(RESPONSES, json!({"input": "é ".repeat(CONTEXT)}), 400).await;
    assert_eq!(json!([error["param"], error["code"]]), json!(["input", "context_length_exceeded"]));
}
