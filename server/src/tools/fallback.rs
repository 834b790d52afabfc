//! Tool calling for a model whose template has none: the tools, calls and results are written into ordinary messages.

use serde_json::{Value, json};

use crate::python::spaced_json;

const OPENING: &str = "You can call these functions:";
const RULE: &str = "To call a function, answer with nothing but one line of JSON for each call: \
    {\"name\": the function's name, \"arguments\": an object}. Its result comes in the next message. \
    If no function helps, answer as usual.";

/// Describes what is `offered` in the system message, for a template that writes calls and results but not tools.
/// `example` has calls in the template's format.
pub(crate) fn describe_tools(messages: &mut Vec<Value>, offered: &[Value], example: &str) {
    let description =
        format!("{}\nTo call one or more, write the calls in exactly this form:\n{example}", listing(offered));
    match messages.first_mut().filter(|first| first["role"] == "system").map(|first| &mut first["content"]) {
        Some(Value::String(system)) => system.extend(["\n\n", &description]),
        _ => messages.insert(0, json!({"role": "system", "content": description})),
    }
}

fn listing(offered: &[Value]) -> String {
    let functions: Vec<String> = offered.iter().map(|tool| spaced_json(&tool["function"])).collect();
    format!("{OPENING}\n{}", functions.join("\n"))
}

/// Rewrites `messages` to have only the roles that every template knows, and to begin with what is `offered`.
pub(crate) fn inline_tools(messages: Vec<Value>, offered: &[Value]) -> Vec<Value> {
    let mut plain: Vec<(Value, String)> = Vec::new();
    let mut follows_result = false;
    for mut message in messages {
        let (role, content) = (message["role"].take(), message["content"].as_str().unwrap_or_default());
        let is_result = role == "tool";
        let call = |call: &Value| {
            spaced_json(&json!({"name": call["function"]["name"], "arguments": call["function"]["arguments"]}))
        };
        let own = if is_result { format!("The function returned: {content}") } else { content.to_owned() };
        let calls = message["tool_calls"].as_array().into_iter().flatten().map(call);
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
        *first = format!("{}\n{RULE}\n\n{first}", listing(offered));
    }
    plain.into_iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
}
