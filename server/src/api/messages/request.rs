//! A Messages request, as a chat.

use baton_request::Failure;
use serde_json::{Value, json};

use crate::api::translation::{ChatBody, History, for_each, function, joined, string, unknown_type};
use crate::api::unsupported::refuse_settings;
use crate::fields::{Fields, shorten, unsupported};

/// Every thinking block's signature begins so. Some clients do not send a block back if its signature is empty.
const SIGNATURE: &str = "baton.";
/// Claude Code's first system block begins so. It is meant for Anthropic's billing, and in some versions it changes
/// with every request, which would leave nothing to find in the cache.
const ATTRIBUTION: &str = "x-anthropic-billing-header:";

/// The signature of a thinking block. It carries the reasoning that the block itself leaves out.
pub(super) fn signature(omitted: &str) -> String {
    format!("{SIGNATURE}{omitted}")
}

/// The chat, and whether the reply's thinking blocks leave their text out.
pub(super) fn translate(fields: &mut Fields) -> Result<(ChatBody, bool), Failure> {
    fields.refuse(&["compaction", "container", "mcp_servers", "thread"])?;
    refuse_settings(fields, &[("resumption", &[r#"{"type": "disabled"}"#])])?;
    check_context_management(fields)?;
    let mut chat = ChatBody::default();
    chat.max_tokens = fields.integer("max_tokens", 0..=u32::MAX)?;
    chat.set("stop", fields.tree("stop_sequences")?)?;
    read_messages(fields, &mut chat)?;
    read_tools(fields, &mut chat)?;

    let mut output = fields.object("output_config")?;
    output.refuse(&["task_budget"])?;
    chat.set("reasoning_effort", output.get::<String>("effort")?)?;
    if let Some(format) = output.tree("format")?.or(fields.tree("output_format")?) {
        chat.set("response_format", json!({"type": format["type"], "json_schema": {"schema": format["schema"]}}))?;
    }
    // `budget_tokens` is required by this API, where it is a target and not a limit.
    let mut thinking = fields.object("thinking")?;
    chat.set("thinking", thinking.get::<String>("type")?.map(|kind| json!({"type": kind})))?;
    Ok((chat, thinking.get::<String>("display")?.is_some_and(|display| display == "omitted")))
}

/// Accepts only the edit that changes nothing, which Claude Code always sends.
fn check_context_management(fields: &mut Fields) -> Result<(), Failure> {
    const NAME: &str = "context_management";
    let keeps_all = |edit: &Value| {
        edit["type"].as_str().is_some_and(|kind| kind.starts_with("clear_thinking_"))
            && (edit["keep"] == "all" || edit["keep"]["type"] == "all")
    };
    match fields.object(NAME)?.tree("edits")? {
        Some(Value::Array(edits)) if edits.iter().all(keeps_all) => Ok(()),
        Some(_) => Err(unsupported(NAME, "context_management that clears or compacts")),
        None => Ok(()),
    }
}

fn read_messages(fields: &mut Fields, chat: &mut ChatBody) -> Result<(), Failure> {
    let mut history = History::default();
    let mut system = fields.tree("system")?.unwrap_or_default();
    if let Value::Array(blocks) = &mut system {
        blocks.retain(|block| {
            !block["text"].as_str().is_some_and(|it| it.starts_with(ATTRIBUTION) && it.lines().count() == 1)
        });
    }
    let system = joined(&system, block_text).map_err(|why| Failure::invalid("system", format!("system {why}")))?;
    if !system.is_empty() {
        history.push("system", &system);
    }
    match fields.tree("messages")?.filter(|list| list.as_array().is_none_or(|list| !list.is_empty())) {
        Some(messages) if messages[0].is_object() => {
            for_each("messages", &messages, |it| read_message(it, &mut history))?
        }
        None if fields.peek("input_ids").is_some() => {}
        _ => return Err(Failure::invalid("messages", "messages must be a list of at least one message")),
    }
    // A final message of the assistant's is the start of the answer.
    let is_prefill =
        history.ends_with_assistant() && history.messages.last().is_some_and(|it| it["tool_calls"].is_null());
    chat.set("continue_final_message", is_prefill.then_some(true))?;
    chat.set("messages", history.messages)
}

fn read_message(message: &Value, history: &mut History) -> Result<(), String> {
    if !message["output_config"].is_null() || message["clear_at"] == "next_user_message" {
        return Err("has output_config or clear_at, which are not supported in a message".into());
    }
    match (string(message, "role")?, &message["content"]) {
        ("assistant", Value::Array(blocks)) => blocks.iter().try_for_each(|block| read_answer_block(block, history))?,
        ("assistant", content) => history.add_text(&joined(content, block_text)?),
        ("user", Value::Array(blocks)) => {
            let (results, others): (Vec<_>, Vec<_>) = blocks.iter().partition(|block| block["type"] == "tool_result");
            for result in &results {
                let opening = if result["is_error"] == true { "Error: " } else { "" };
                let content = opening.to_owned() + &joined(&result["content"], block_text)?;
                history.push_result(string(result, "tool_use_id")?, &content);
            }
            if results.is_empty() || !others.is_empty() {
                history.push("user", &others.into_iter().map(block_text).collect::<Result<String, _>>()?);
            }
        }
        (role @ ("user" | "system"), content) => history.push(role, &joined(content, block_text)?),
        (role, _) => return Err(format!("has the role {:?}; use user, assistant or system", shorten(role))),
    }
    Ok(())
}

fn read_answer_block(block: &Value, history: &mut History) -> Result<(), String> {
    match block["type"].as_str() {
        Some("thinking") => {
            let carried = block["signature"].as_str().and_then(|signature| signature.strip_prefix(SIGNATURE));
            history.add_reasoning(block["thinking"].as_str().unwrap_or_default());
            history.add_reasoning(carried.unwrap_or_default());
        }
        // Only the server that made it can read it.
        Some("redacted_thinking") => {}
        Some("tool_use") => history.add_call(string(block, "id")?, string(block, "name")?, &block["input"].to_string()),
        _ => history.add_text(block_text(block)?),
    }
    Ok(())
}

fn block_text(block: &Value) -> Result<&str, String> {
    match block["type"].as_str() {
        Some("text") => string(block, "text"),
        // Every tool is offered from the start, so its name is enough.
        Some("tool_reference") => string(block, "tool_name"),
        Some("document") if block["citations"]["enabled"] == true => {
            Err("asks for citations, which are not supported".into())
        }
        Some("document") if block["source"]["type"] == "text" => string(&block["source"], "data"),
        _ => Err(unknown_type(block)),
    }
}

fn read_tools(fields: &mut Fields, chat: &mut ChatBody) -> Result<(), Failure> {
    let mut tools = Vec::new();
    for_each("tools", &fields.tree("tools")?.unwrap_or(json!([])), |tool| {
        if let Some(kind) = tool["type"].as_str().filter(|kind| *kind != "custom") {
            // Claude Code looks for the words before the type, and then tries again without its own such tool.
            return Err(format!("Input tag '{}' is not supported: a tool needs an input_schema", shorten(kind)));
        }
        let mut description = tool["description"].as_str().map(str::to_owned);
        if tool["input_examples"][0].is_object() {
            *description.get_or_insert_default() += &format!("\nExamples of input: {}", tool["input_examples"]);
        }
        tools.push(function(
            string(tool, "name")?,
            description.as_deref(),
            &tool["input_schema"],
            tool["strict"] == true,
        ));
        Ok(())
    })?;
    chat.set("tools", tools)?;
    let Some(choice) = fields.tree("tool_choice")? else { return Ok(()) };
    chat.set("parallel_tool_calls", choice["disable_parallel_tool_use"].as_bool().map(|is_single| !is_single))?;
    let choice = match (choice["type"].as_str(), choice["name"].as_str()) {
        (Some(mode @ ("auto" | "none")), _) => json!(mode),
        (Some("any"), _) => json!("required"),
        (Some("tool"), Some(name)) => json!({"type": "function", "function": {"name": name}}),
        _ => {
            let message = "tool_choice must have the type auto, any or none, or the type tool and a name";
            return Err(Failure::invalid("tool_choice", message));
        }
    };
    chat.set("tool_choice", choice)
}
