//! Turns a chat's messages into its prompt, unless `input_ids` gives that.

use baton_request::{Failure, TokenId};
use serde_json::{Map, Value};

use super::chat_messages::{self, invalid};
use super::template_variables::TemplateVariables;
use crate::fields::Fields;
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
    let (tool_set, written) = ToolSet::read(fields, template.for_tools().tool_format)?.unzip();
    let mut tools = tool_set.filter(|tool_set| tool_set.choice != ToolChoice::None);
    if let Some(tokens) = fields.get::<Vec<TokenId>>("input_ids")? {
        let known = tokens.iter().copied().filter(|&id| id < model.card.vocab_size);
        let bytes = Vec::from_iter(known.flat_map(|id| model.vocabulary.bytes(id)).copied());
        let thinking = template.reasoning.after(&String::from_utf8_lossy(&bytes));
        return Ok(Conversation { tokens, thinking, tools, continues: false });
    }
    let (mut messages, mut offered) = (chat_messages::read(fields)?, written.filter(|_| tools.is_some()));
    let template = if tools.is_some() { template.for_tools() } else { template };
    let is_about_tools = |message: &Value| message["role"] == "tool" || message["tool_calls"][0].is_object();
    if let Some(tools) = &mut tools {
        tools.earlier_calls = messages.iter().filter_map(|it| it["tool_calls"].as_array()).map(Vec::len).sum();
    }
    if !template.supports_tools {
        let (format, refusal) = (template.tool_format, |why| Failure::invalid("tools", why));
        match (template.writes_only_calls, offered.take()) {
            (true, Some(offered)) => tools::describe_tools(&mut messages, &offered, format).map_err(refusal)?,
            (false, offered) if offered.is_some() || messages.iter().any(is_about_tools) => {
                messages = tools::inline_tools(messages, &offered.unwrap_or_default(), format).map_err(refusal)?;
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
