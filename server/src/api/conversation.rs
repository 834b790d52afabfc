//! Turns a chat's messages into its prompt.

use baton_request::{Failure, TokenId};
use serde_json::{Map, Value};

use super::media::{self, TEXT_ONLY};
use super::template_variables::TemplateVariables;
use crate::fields::{Fields, parse_tree, shorten};
use crate::model::Model;
use crate::text::{ChatTemplate, ReasoningMode};
use crate::tools::{self, ToolChoice, ToolSet};

/// Put after a message that is to be continued, to find its end in the prompt. The space shows whether the template trims.
const CONTINUE_HERE: &str = "BATON_CONTINUES_HERE ";

/// A prompt, and what its answer may hold beside content.
pub(super) struct Conversation {
    pub tokens: Vec<TokenId>,
    pub thinking: ReasoningMode,
    pub tools: Option<ToolSet>,
    /// Whether the answer goes on from the last message.
    pub continues: bool,
}

pub(super) fn read(fields: &mut Fields, model: &Model) -> Result<Conversation, Failure> {
    let template = model.template.as_ref().map_err(invalid)?;
    let (tool_set, written) = ToolSet::read(fields, template.tool_format)?.unzip();
    let mut tools = tool_set.filter(|tool_set| tool_set.choice != ToolChoice::None);
    let (mut messages, mut offered) = (read_messages(fields)?, written.filter(|_| tools.is_some()));
    let is_about_tools = |message: &Value| message["role"] == "tool" || message["tool_calls"][0].is_object();
    if let Some(tools) = &mut tools {
        tools.earlier_calls = messages.iter().filter_map(|it| it["tool_calls"].as_array()).map(Vec::len).sum();
    }
    if !template.supports_tools {
        match (template.tool_format.example(), offered.take()) {
            (Some(example), Some(offered)) => tools::describe_tools(&mut messages, &offered, &example),
            (None, offered) if offered.is_some() || messages.iter().any(is_about_tools) => {
                messages = tools::inline_tools(messages, &offered.unwrap_or_default());
            }
            _ => {}
        }
    }
    template.adapt(&mut messages, offered.as_deref_mut().unwrap_or_default());
    let TemplateVariables { values: mut variables, stops_thinking } = TemplateVariables::read(fields)?;
    variables.insert("tools".into(), offered.into());
    let continues = fields.flag("continue_final_message")? || messages.last().is_some_and(|it| it["prefix"] == true);
    let opens_answer = fields.get("add_generation_prompt")?.unwrap_or(true) && !continues;
    variables.insert("add_generation_prompt".into(), opens_answer.into());
    let text = render(template, variables, messages, continues)?;
    let thinking = template.reasoning.after(&text);
    if let Some(name) = stops_thinking.filter(|_| thinking.is_certain() && !continues) {
        return Err(Failure::invalid(
            name,
            format!("{name} cannot turn reasoning off: the chat template always begins it"),
        ));
    }
    // Off by default, because the template has written the special tokens already.
    let tokens = model.encode(&text, fields.flag("add_special_tokens")?)?;
    Ok(Conversation { tokens, thinking, tools, continues })
}

fn invalid(message: impl Into<String>) -> Failure {
    Failure::invalid("messages", message)
}

fn render(
    template: &ChatTemplate,
    mut variables: Map<String, Value>,
    mut messages: Vec<Value>,
    continues: bool,
) -> Result<String, Failure> {
    if let Some(Value::String(content)) = messages.last_mut().filter(|_| continues).map(|last| &mut last["content"]) {
        *content += CONTINUE_HERE;
    }
    variables.insert("messages".into(), messages.into());
    let text = template
        .render(&variables)
        .map_err(|error| invalid(format!("the chat template refused the messages: {error}")))?;
    if !continues {
        return Ok(text);
    }
    let end = text.rfind(CONTINUE_HERE.trim_end());
    let (kept, rest) = text.split_at(end.ok_or_else(|| invalid("the chat template leaves the final message out"))?);
    Ok(if rest.starts_with(CONTINUE_HERE) { kept } else { kept.trim_end() }.to_owned())
}

fn read_messages(fields: &mut Fields) -> Result<Vec<Value>, Failure> {
    let messages = match fields.tree("messages")? {
        Some(Value::Array(messages)) if !messages.is_empty() => messages,
        _ => return Err(invalid("messages must be a list of at least one message")),
    };
    let read = |(index, message)| plain_message(message).map_err(|why| invalid(format!("messages[{index}] {why}")));
    messages.into_iter().enumerate().map(read).collect()
}

/// A message as templates expect it: it has no nulls and no empty list of calls, its content is one string, and its
/// calls' arguments are objects.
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
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        // Arguments that a model got wrong stay the text that it wrote.
        if let Some(Ok(parsed)) = arguments.as_str().map(|json| parse_tree("arguments", json)) {
            *arguments = parsed;
        }
    }
    Ok(message.into())
}

fn part_text(part: &Value) -> Result<&str, String> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text),
        (Some("text") | None, _) => Err("has a content part without a type or without its text".into()),
        (Some(kind), _) => Err(format!("has a content part of type {:?}, but only text is supported", shorten(kind))),
    }
}
