//! Turns a chat's messages into its prompt.

use baton_request::{Failure, TokenId};
use serde_json::{Map, Value};

use crate::fields::{Fields, shorten, unsupported};
use crate::model::Model;

pub(super) struct Conversation {
    pub tokens: Vec<TokenId>,
}

/// The prompt that the messages make.
pub(super) fn read(fields: &mut Fields, model: &Model) -> Result<Conversation, Failure> {
    let template = model.template.as_ref().map_err(invalid)?;
    let text = template
        .render(&read_variables(fields)?)
        .map_err(|error| invalid(format!("the chat template refused the messages: {error}")))?;
    // The template has written the special tokens already.
    Ok(Conversation { tokens: model.encode(&text, false)? })
}

fn invalid(message: impl Into<String>) -> Failure {
    Failure::invalid("messages", message)
}

/// What the template is given.
fn read_variables(fields: &mut Fields) -> Result<Map<String, Value>, Failure> {
    let mut variables = match fields.tree("chat_template_kwargs")? {
        None => Map::new(),
        Some(Value::Object(variables)) => variables,
        Some(_) => return Err(Failure::invalid("chat_template_kwargs", "chat_template_kwargs must be an object")),
    };
    let messages = match fields.tree("messages")? {
        Some(Value::Array(messages)) if !messages.is_empty() => messages,
        _ => return Err(invalid("messages must be a list of at least one message")),
    };
    let messages = messages
        .into_iter()
        .enumerate()
        .map(|(index, message)| plain_message(message).map_err(|why| invalid(format!("messages[{index}] {why}"))));
    variables.insert("messages".into(), messages.collect::<Result<_, _>>()?);
    variables.insert("tools".into(), read_tools(fields)?);
    variables.insert("add_generation_prompt".into(), fields.get("add_generation_prompt")?.unwrap_or(true).into());
    Ok(variables)
}

fn read_tools(fields: &mut Fields) -> Result<Value, Failure> {
    let offered = match fields.peek("tool_choice") {
        None | Some("\"auto\"") => true,
        Some("\"none\"") => false,
        Some(_) => return Err(unsupported("tool_choice", "a tool_choice other than auto or none")),
    };
    match fields.tree("tools")? {
        Some(Value::Array(tools)) if offered && !tools.is_empty() => Ok(tools.into()),
        Some(Value::Array(_)) | None => Ok(Value::Null),
        Some(_) => Err(Failure::invalid("tools", "tools must be a list")),
    }
}

/// A message as templates expect it: no nulls, and its content one string.
fn plain_message(message: Value) -> Result<Value, String> {
    let Value::Object(mut message) = message else { return Err("must be an object".into()) };
    message.retain(|_, value| !value.is_null());
    match message.get_mut("role") {
        Some(Value::String(role)) if role == "developer" => "system".clone_into(role),
        Some(Value::String(role)) if !role.is_empty() => {}
        _ => return Err("must have a role".into()),
    }
    let content = match message.get_mut("content").map(Value::take) {
        None => String::new(),
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => parts.iter().map(part_text).collect::<Result<_, _>>()?,
        Some(_) => return Err("must have a string or a list of text parts as its content".into()),
    };
    message.insert("content".into(), content.into());
    Ok(message.into())
}

fn part_text(part: &Value) -> Result<&str, String> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text),
        (Some("text") | None, _) => Err("has a content part without a type or without its text".into()),
        (Some(kind), _) => Err(format!("has a content part of type {:?}, but only text is supported", shorten(kind))),
    }
}
