//! Reads a chat's messages, in each shape that clients send them.

use baton_request::Failure;
use serde_json::{Map, Value, json};

use super::media::{self, TEXT_ONLY};
use crate::fields::{Fields, parse_tree, shorten};

pub(super) fn invalid(message: impl Into<String>) -> Failure {
    Failure::invalid("messages", message)
}

pub(super) fn read(fields: &mut Fields) -> Result<Vec<Value>, Failure> {
    let messages = match fields.tree("messages")? {
        Some(Value::Array(messages)) if !messages.is_empty() => messages,
        _ => return Err(invalid("messages must be a list of at least one message")),
    };
    let read = |(index, message)| plain_message(message).map_err(|why| invalid(format!("messages[{index}] {why}")));
    messages.into_iter().enumerate().map(read).collect()
}

/// A message as templates expect it: it has no nulls and no empty list of calls, its content is one string, its reasoning
/// is `reasoning_content`, and its calls' arguments are objects.
fn plain_message(message: Value) -> Result<Value, String> {
    if let Some(medium) = media::find(&message) {
        return Err(format!("has {medium:?}, but {TEXT_ONLY}"));
    }
    let Value::Object(mut message) = message else { return Err("must be an object".into()) };
    message.retain(|name, value| {
        !value.is_null() && (name != "tool_calls" || value.as_array().is_none_or(|it| !it.is_empty()))
    });
    match message.get_mut("role") {
        Some(Value::String(role)) if role == "developer" => "system".clone_into(role),
        Some(Value::String(role)) if role == "function" => "tool".clone_into(role),
        Some(Value::String(role)) if !role.is_empty() => {}
        _ => return Err("must have a role".into()),
    }
    let text_of = |name| message.get(name).and_then(Value::as_str).unwrap_or_default().to_owned();
    let (refusal, mut reasoning) = (text_of("refusal"), text_of("reasoning"));
    let content = match message.get_mut("content").map(Value::take) {
        None => refusal,
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => read_parts(&parts, &mut reasoning)?,
        Some(_) => return Err("must have a string or a list of text parts as its content".into()),
    };
    message.insert("content".into(), content.into());
    if !reasoning.is_empty() {
        message.entry("reasoning_content").or_insert(reasoning.into());
    }
    if let Some(function) = message.shift_remove("function_call") {
        message.entry("tool_calls").or_insert(json!([{"function": function}]));
    }
    if let Some(calls) = message.get_mut("tool_calls") {
        let calls = calls.as_array_mut().ok_or("must have a list as its tool_calls")?;
        calls
            .iter_mut()
            .try_for_each(|call| plain_call(call.as_object_mut().ok_or("has a call that is no object")?))?;
    }
    Ok(message.into())
}

/// The text of `parts`. Those that are reasoning are added to `reasoning`.
fn read_parts(parts: &[Value], reasoning: &mut String) -> Result<String, String> {
    let mut content = String::new();
    for part in parts {
        let (whole, text) = match part["type"].as_str() {
            None => (&mut content, part.as_str()),
            Some("text" | "input_text" | "output_text") => (&mut content, part["text"].as_str()),
            Some("refusal") => (&mut content, part["refusal"].as_str()),
            // Mistral's client puts parts within this one.
            Some("thinking") if part["thinking"].is_array() => {
                reasoning
                    .extend(part["thinking"].as_array().into_iter().flatten().filter_map(|it| it["text"].as_str()));
                continue;
            }
            Some(kind @ ("thinking" | "reasoning")) => (&mut *reasoning, part[kind].as_str().or(part["text"].as_str())),
            // Only the provider that wrote it can read it.
            Some("redacted_thinking") => continue,
            Some(kind) => {
                return Err(format!("has a content part of type {:?}, but only text is supported", shorten(kind)));
            }
        };
        *whole += text.ok_or("has a content part without a type or without its text")?;
    }
    Ok(content)
}

fn plain_call(call: &mut Map<String, Value>) -> Result<(), String> {
    if let Some(kind) = call.get("type").and_then(Value::as_str).filter(|_| call.contains_key("custom")) {
        return Err(format!("has a call of type {:?}, but only functions are supported", shorten(kind)));
    }
    call.retain(|_, value| !value.is_null());
    let Some(Value::Object(function)) = call.get_mut("function") else { return Ok(()) };
    let arguments = function.entry("arguments").or_insert(Value::Null);
    // Arguments that a model got wrong stay the text that it wrote.
    if let Some(Ok(parsed)) = arguments.as_str().map(|json| parse_tree("arguments", json)) {
        *arguments = parsed;
    }
    if arguments.is_null() || arguments.as_str().is_some_and(|json| json.trim().is_empty()) {
        *arguments = json!({});
    }
    call.entry("type").or_insert(json!("function"));
    Ok(())
}
