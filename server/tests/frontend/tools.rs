//! Reasoning and tool calls in answers.

use baton_request::ModelCard;
use serde_json::{Value, json};

use crate::rig::*;

const HERMES: &str = include_str!("../../../fixtures/templates/tagged.jinja");
const LLAMA: &str = include_str!("../../../fixtures/templates/llama.jinja");
const MISTRAL: &str = include_str!("../../../fixtures/templates/listed.jinja");
const PLAIN: &str = include_str!("../../../fixtures/common/chat_template.jinja");
const ARGUMENTS: &str = r#"{"a": "}\"{é</tool_call>", "b": [{}]}"#;

fn asking() -> Value {
    let tools = ["f", "g"].map(|name| json!({"type": "function", "function": {"name": name}}));
    json!({"messages": [{"role": "user", "content": "hi"}], "tools": tools})
}

async fn saying(template: &str, text: &str) -> Rig {
    let (card, script) =
        (ModelCard { chat_template: Some(template.into()), ..card() }, [encode(text), vec![EOS]].concat());
    Rig::new(card, move |request| Ok(answer(request, &script))).await
}

/// Reasoning, content, calls and the finish reason, which must be the same streamed and whole.
async fn read(rig: &Rig, body: &Value) -> Value {
    let whole = rig.whole(CHAT, body).await["choices"][0].take();
    let text = |field: &str| whole["message"][field].as_str().unwrap_or_default();
    let calls = whole["message"]["tool_calls"].as_array().cloned().unwrap_or_default();
    assert!(calls.iter().all(|call| call["type"] == "function" && call["id"].as_str().unwrap().len() >= 9));
    let calls: Vec<Value> =
        calls.iter().map(|it| json!([it["function"]["name"], it["function"]["arguments"]])).collect();

    let events = rig.streamed(CHAT, body).await;
    let mut streamed: Vec<(String, String)> = Vec::new();
    for delta in gathered(&events, "/choices/0/delta/tool_calls").as_array().unwrap() {
        assert_eq!(delta["id"].is_string(), delta["index"] == streamed.len(), "only a call's first delta has its id");
        streamed.extend(delta["function"]["name"].as_str().map(|name| (name.to_owned(), String::new())));
        streamed[delta["index"].as_u64().unwrap() as usize].1 += delta["function"]["arguments"].as_str().unwrap();
    }
    let [reasoning, content, finish] = ["delta/reasoning_content", "delta/content", "finish_reason"]
        .map(|field| joined(&events, &format!("/choices/0/{field}")));
    let read = json!([text("reasoning_content"), text("content"), calls, whole["finish_reason"]]);
    assert_eq!(json!([reasoning, content, streamed, finish]), read);
    read
}

#[tokio::test]
async fn each_familys_calls_are_found_streamed_and_whole() {
    let (f, g) = (format!(r#"{{"name": "f", "arguments": {ARGUMENTS}}}"#), r#"{"arguments":{"x":1},"name":"g"}"#);
    let both = json!([["f", ARGUMENTS], ["g", r#"{"x": 1}"#]]);
    for (template, text, content) in [
        (
            HERMES,
            format!("Let me see.\n\n<tool_call>\n{f}\n</tool_call>\n<tool_call>\n{g}\n</tool_call>"),
            "Let me see.",
        ),
        (MISTRAL, format!("[TOOL_CALLS] [{}, \"id\": \"123456789\"}}, {g}]", &f[..f.len() - 1]), ""),
        (LLAMA, format!("{}; {g}", f.replace("arguments", "parameters")), ""),
        (PLAIN, format!("{f}\n{g}\nDone."), "Done."),
        (PLAIN, format!("\n```json\n{f}\n{g}\n```"), ""),
    ] {
        assert_eq!(
            read(&saying(template, &text).await, &asking()).await,
            json!(["", content, both, "tool_calls"]),
            "{text}"
        );
    }
}

#[tokio::test]
async fn what_only_resembles_a_call_stays_content() {
    for (template, text) in [
        (HERMES, "a < b, and <tool_call> is a tag \n"),
        (HERMES, r#"<tool_call>{"name": "unknown", "arguments": {}}</tool_call>"#),
        (HERMES, r#"<tool_call>{"name": "f", "argu"#),
        (HERMES, r#"{"name": "f", "arguments": {}} <tool_"#),
        (PLAIN, r#" {"name": "f", "age": 3} is a person"#),
        (PLAIN, r#"Try {"name": "f", "arguments": {}}"#),
        (PLAIN, r#"{"name": "h"}"#),
        (PLAIN, "```json\n[1]\n```"),
        (LLAMA, "{ never closed"),
    ] {
        assert_eq!(read(&saying(template, text).await, &asking()).await, json!(["", text, [], "stop"]));
    }
    let call = r#"{"name": "f", "arguments": {}}"#;
    let no_tools = with(&asking(), "tool_choice", "none");
    assert_eq!(read(&saying(PLAIN, call).await, &no_tools).await, json!(["", call, [], "stop"]));
}

#[tokio::test]
async fn a_call_that_is_cut_off_is_reported_as_length_until_it_is_whole() {
    let text = format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {ARGUMENTS}}}\n</tool_call>");
    let (rig, named) =
        (saying(HERMES, &text).await, with(&asking(), "tool_choice", json!({"function": {"name": "f"}})));
    for most in 1..=encode(&text).len() + 1 {
        let read = read(&rig, &with(&named, "max_tokens", most)).await;
        assert_eq!(read[3], if read[2] == json!([["f", ARGUMENTS]]) { "tool_calls" } else { "length" }, "{read}");
    }
    // Another call could have followed.
    assert_eq!(read(&rig, &with(&asking(), "max_tokens", encode(&text).len())).await[3], "length");
}

#[tokio::test]
async fn reasoning_is_kept_apart_wherever_it_begins() {
    let options = |options: Value| with(&asking(), "chat_template_kwargs", options);
    let call = "<tool_call>{\"name\": \"f\", \"arguments\": {}}</tool_call>";
    let thought = "<think>\nA < b.\n\nSo.\n</think>\n\nYes. </think>";
    for (body, text, expected) in [
        (asking(), thought, json!(["A < b.\n\nSo.", "Yes. </think>", [], "stop"])),
        (asking(), &format!("<think>{call}</think>{call}"), json!([call, "", [["f", "{}"]], "tool_calls"])),
        (asking(), "<think>\nNever ends </thi", json!(["Never ends </thi", "", [], "stop"])),
        (asking(), " No <think>", json!(["", " No <think>", [], "stop"])),
        (options(json!({"open_thought": true})), "Hm.</think>Yes", json!(["Hm.", "Yes", [], "stop"])),
        (options(json!({"enable_thinking": false})), thought, json!(["", thought, [], "stop"])),
        (with(&asking(), "separate_reasoning", false), thought, json!(["", thought, [], "stop"])),
    ] {
        assert_eq!(read(&saying(HERMES, text).await, &body).await, expected);
    }
    assert_eq!(read(&saying(PLAIN, thought).await, &asking()).await[1], thought);
}

#[tokio::test]
async fn markers_that_are_special_tokens_are_read_too() {
    let mut tokenizer: Value = serde_json::from_str(&card().tokenizer).unwrap();
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    added.push(with(&with(&added[0], "id", 320), "content", "[TOOL_CALLS]"));
    let card =
        ModelCard { tokenizer: tokenizer.to_string(), chat_template: Some(MISTRAL.into()), vocab_size: 321, ..card() };
    let card = ModelCard { special_tokens: [("eos_token".into(), "<|im_end|>".into())].into(), ..card };
    let script = [vec![320], encode(r#"[{"name": "g", "arguments": {}}]"#), vec![EOS]].concat();
    let rig = Rig::new(card, move |request| Ok(answer(request, &script))).await;
    assert_eq!(read(&rig, &asking()).await, json!(["", "", [["g", "{}"]], "tool_calls"]));
}

#[tokio::test]
async fn a_template_without_tools_is_given_them_and_their_history_in_plain_messages() {
    let rig = saying(PLAIN, "").await;
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{\"x\":1}"}});
    let messages = json!([
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": null, "tool_calls": [call, call]},
        {"role": "tool", "content": "A"},
        {"role": "tool", "content": "B"},
    ]);
    let body = with(&asking(), "messages", messages);
    let tokens = rig.whole("/tokenize", &body).await["tokens"].take();
    let text = rig.whole("/detokenize", &json!({"tokens": tokens, "skip_special_tokens": false})).await["text"].take();
    let (opening, history) = text.as_str().unwrap().split_once("\n\nhi<|im_end|>\n").unwrap();
    assert!(
        opening.starts_with("<|im_start|>user\nYou can call these functions:\n{\"name\": \"f\"}\n{\"name\": \"g\"}\n")
    );
    // A later round may leave the tools out.
    rig.whole(CHAT, &with(&body, "tools", Value::Null)).await;
    assert_eq!(rig.last_request().prompt, encode(&format!("<|im_start|>user\nhi<|im_end|>\n{history}")));
    let call = r#"{"name": "f", "arguments": {"x": 1}}"#;
    let results = "The function returned: A\nThe function returned: B";
    assert_eq!(
        history,
        format!(
            "<|im_start|>assistant\n{call}\n{call}<|im_end|>\n<|im_start|>user\n{results}<|im_end|>\n<|im_start|>assistant\n"
        )
    );
}
