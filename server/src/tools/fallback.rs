//! Tool calling for a model whose template has none: the tools, calls and results are written into ordinary messages.

use serde_json::{Value, json};

use super::{JSON_LINES, ToolFormat};
use crate::python::spaced_json;

const OPENING: &str = "You can call these functions:";
const RULE: &str = "To call a function, answer with nothing but one line of JSON for each call: \
    {\"name\": the function's name, \"arguments\": an object}. Its result comes in the next message. \
    If no function helps, answer as usual.";

/// Describes what is `offered` in the system message, for a template that writes calls and results but not tools.
pub(crate) fn describe_tools(messages: &mut Vec<Value>, offered: &[Value], format: &ToolFormat) -> Result<(), String> {
    let description = description(offered, format)?;
    match messages.first_mut().filter(|first| first["role"] == "system").map(|first| &mut first["content"]) {
        Some(Value::String(system)) => system.extend(["\n\n", &description]),
        _ => messages.insert(0, json!({"role": "system", "content": description})),
    }
    Ok(())
}

fn description(offered: &[Value], format: &ToolFormat) -> Result<String, String> {
    let functions: Vec<String> = offered.iter().map(|tool| spaced_json(&tool["function"])).collect();
    let example = format.example().ok_or_else(|| unteachable(format))?;
    let rule = match format.name == JSON_LINES.name {
        true => RULE.to_owned(),
        false => format!("To call one or more, write the calls in exactly this form:\n{example}"),
    };
    Ok(format!("{OPENING}\n{}\n{rule}", functions.join("\n")))
}

fn unteachable(format: &ToolFormat) -> String {
    format!("the {} format of --tool-call-parser needs a chat template that has tools", format.name)
}

/// A tool's result, as a user would tell it.
pub(crate) fn result_as_text(message: &Value) -> String {
    format!("The function returned: {}", message["content"].as_str().unwrap_or_default())
}

/// Rewrites `messages` to have only the roles that every template knows, and to begin with what is `offered`.
pub(crate) fn inline_tools(messages: Vec<Value>, offered: &[Value], format: &ToolFormat) -> Result<Vec<Value>, String> {
    let mut plain: Vec<(Value, String)> = Vec::new();
    let mut follows_result = false;
    for mut message in messages {
        let (role, content) = (message["role"].take(), message["content"].as_str().unwrap_or_default());
        let is_result = role == "tool";
        let own = if is_result { result_as_text(&message) } else { content.to_owned() };
        let functions = message["tool_calls"].as_array().into_iter().flatten().map(|call| &call["function"]);
        let calls: Vec<_> =
            functions.map(|it| (it["name"].as_str().unwrap_or_default(), spaced_json(&it["arguments"]))).collect();
        let calls = (!calls.is_empty()).then(|| format.write(&calls).ok_or_else(|| unteachable(format))).transpose()?;
        let text = Some(own).filter(|own| !own.is_empty()).into_iter().chain(calls).collect::<Vec<_>>().join("\n");
        match plain.last_mut() {
            // Some templates insist that roles alternate.
            Some((_, last)) if follows_result && (is_result || role == "user") => last.extend(["\n", &text]),
            _ => plain.push((if is_result { json!("user") } else { role }, text)),
        }
        follows_result = is_result;
    }
    // The tools go in the first message, because some templates have no system role.
    if let Some((_, first)) = plain.first_mut().filter(|_| !offered.is_empty()) {
        *first = format!("{}\n\n{first}", description(offered, format)?);
    }
    Ok(plain.into_iter().map(|(role, content)| json!({"role": role, "content": content})).collect())
}
