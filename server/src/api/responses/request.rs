//! A Responses request, as a chat.

use std::collections::{BTreeMap, HashMap};

use baton_request::Failure;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::tools::{self, Declared, Tools};
use crate::api::stored::{PREVIOUS, Record};
use crate::api::translation::{ChatBody, History, compact, for_each, joined, string, unknown_type};
use crate::api::unsupported::refuse_settings;
use crate::fields::{Fields, parse_tree, shorten, unsupported};

/// The fields that a response repeats, and the JSON that it has for one that the request lacks.
const ECHOED: [(&str, &str); 12] = [
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    (PREVIOUS, "null"),
    ("prompt_cache_key", "null"),
    ("reasoning", "null"),
    ("safety_identifier", "null"),
    ("text", r#"{"format": {"type": "text"}}"#),
    ("tool_choice", r#""auto""#),
    ("truncation", r#""disabled""#),
    ("user", "null"),
];

/// What the reply needs of its request.
pub(super) struct Asked {
    pub echo: BTreeMap<&'static str, Box<RawValue>>,
    pub tools: HashMap<String, Declared>,
    /// The messages to store with the response, unless `store` is false.
    pub messages: Option<Box<RawValue>>,
}

pub(super) fn translate(fields: &mut Fields, previous: Option<&[u8]>) -> Result<(Asked, ChatBody), Failure> {
    fields.refuse(&["background", "context_management", "conversation", "personality", "prompt"])?;
    if fields.list::<String>("include", 64)?.iter().any(|name| name == "message.output_text.logprobs") {
        return Err(unsupported("include", "message.output_text.logprobs in include"));
    }
    let mut echo = BTreeMap::new();
    for (name, default) in ECHOED {
        echo.insert(name, compact(&parse_tree(name, fields.peek(name).unwrap_or(default))?)?);
    }
    let mut chat = ChatBody::default();
    chat.max_tokens = fields.integer("max_output_tokens", 0..=u32::MAX)?;
    if fields.object("prompt_cache_options")?.flag("prewarm")? {
        chat.max_tokens = Some(0);
    }
    read_output_options(fields, &mut chat)?;

    let mut offered = fields.tree("tools")?.unwrap_or(json!([]));
    let Tools { functions, declared } = Tools::read(&mut offered)?;
    echo.insert("tools", compact(&offered)?);
    chat.set("tools", functions)?;
    chat.set("tool_choice", fields.tree("tool_choice")?.as_ref().map(tools::choice).transpose()?)?;

    let mut history = previous.map(recall).transpose()?.unwrap_or_default();
    match fields.tree("input")? {
        Some(Value::String(text)) => history.push("user", &text),
        Some(items) => read_items("input", &items, &mut history)?,
        None => {}
    }
    let messages = fields.get("store")?.unwrap_or(true).then(|| compact(&history.messages)).transpose()?;
    if let Some(instructions) = fields.get::<String>("instructions")?.filter(|text| !text.is_empty()) {
        history.messages.insert(0, json!({"role": "system", "content": instructions}));
    }
    if history.messages.is_empty() && fields.peek("input_ids").is_none() {
        return Err(Failure::invalid("input", "input must be a string, or a list of at least one item"));
    }
    chat.set("messages", history.messages)?;
    Ok((Asked { echo, tools: declared, messages }, chat))
}

/// Reads `text`, and checks `reasoning`, which has the same form in a chat.
fn read_output_options(fields: &mut Fields, chat: &mut ChatBody) -> Result<(), Failure> {
    let mut reasoning = fields.clone().object("reasoning")?;
    reasoning.refuse(&["experimental"])?;
    refuse_settings(&mut reasoning, &[("context", &[r#""auto""#]), ("mode", &[r#""standard""#])])?;
    let mut text = fields.object("text")?;
    chat.set("verbosity", text.tree("verbosity")?)?;
    // A chat takes a bare schema too.
    chat.set("response_format", text.tree("format")?)
}

/// The conversation up to the end of a stored response.
fn recall(record: &[u8]) -> Result<History, Failure> {
    let Record { messages, response } = Record::parse(record)?;
    let Value::Array(messages) = parse_tree(PREVIOUS, messages.get())? else { return Ok(History::default()) };
    let mut history = History { messages };
    read_items(PREVIOUS, &Fields::of_value(PREVIOUS, response)?.tree("output")?.unwrap_or_default(), &mut history)?;
    Ok(history)
}

/// The items of one answer become one message. Two of the assistant's messages in a row stay two.
fn read_items(name: &str, items: &Value, history: &mut History) -> Result<(), Failure> {
    let mut follows_message = true;
    for_each(name, items, |item| {
        let implied = if item["role"].is_null() && item["id"].is_string() { "item_reference" } else { "message" };
        let kind = item["type"].as_str().unwrap_or(implied);
        let is_new_message = std::mem::replace(&mut follows_message, kind == "message");
        match kind {
            "message" => match (string(item, "role")?, joined(&item["content"], part_text)?) {
                ("assistant", text) if !is_new_message => history.add_text(&text),
                (role @ ("assistant" | "user" | "system" | "developer"), text) => history.push(role, &text),
                (role, _) => {
                    return Err(format!("has the role {:?}; use user, assistant, system or developer", shorten(role)));
                }
            },
            "reasoning" => {
                let parts = if item["content"][0].is_object() { &item["content"] } else { &item["summary"] };
                history.add_reasoning(&joined(parts, part_text)?);
            }
            "function_call" => {
                history.add_call(string(item, "call_id")?, &tools::named_function(item)?, string(item, "arguments")?);
            }
            "custom_tool_call" => {
                let arguments = tools::wrap_input(string(item, "input")?);
                history.add_call(string(item, "call_id")?, &tools::named_function(item)?, &arguments);
            }
            "function_call_output" | "custom_tool_call_output" => {
                history.push_result(string(item, "call_id")?, &joined(&item["output"], part_text)?);
            }
            "item_reference" => return Err("is an item_reference, which is not supported; send the item itself".into()),
            _ => return Err(unknown_type(item)),
        }
        Ok(())
    })
}

fn part_text(part: &Value) -> Result<&str, String> {
    match part["type"].as_str() {
        Some("input_text" | "output_text" | "reasoning_text" | "summary_text" | "text") => string(part, "text"),
        Some("refusal") => string(part, "refusal"),
        _ => Err(unknown_type(part)),
    }
}
