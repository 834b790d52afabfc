//! The Responses API's tools, as a chat's functions.
//!
//! A chat has only functions, with plain names. A tool in a namespace gets both names as one. A custom tool, which
//! takes free text, becomes a function of one string.

use std::collections::HashMap;

use baton_request::Failure;
use serde_json::{Value, json};

use crate::api::translation::{for_each, function, string};
use crate::fields::shorten;

/// The one parameter of a custom tool's function.
const INPUT: &str = "input";

/// How the client knows a function.
pub(super) struct Declared {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

#[derive(Default)]
pub(super) struct Tools {
    pub functions: Vec<Value>,
    /// By the function's name.
    pub declared: HashMap<String, Declared>,
}

impl Tools {
    /// Reads `tools`, and removes from it those that the model is not offered.
    pub fn read(tools: &mut Value) -> Result<Self, Failure> {
        let mut read = Self::default();
        for_each("tools", tools, |tool| match (tool["type"].as_str(), tool["tools"].as_array()) {
            _ if is_offline_search(tool) => Ok(()),
            (Some("namespace"), Some(members)) => {
                let namespace = string(tool, "name")?;
                members.iter().try_for_each(|member| read.add(Some(namespace), member))
            }
            _ => read.add(None, tool),
        })?;
        tools.as_array_mut().expect("it was read as a list").retain(|tool| !is_offline_search(tool));
        Ok(read)
    }

    fn add(&mut self, namespace: Option<&str>, tool: &Value) -> Result<(), String> {
        let is_custom = match string(tool, "type")? {
            "function" => false,
            "custom" => true,
            kind => {
                return Err(format!(
                    "has the type {:?}; only function, custom and namespace are supported",
                    shorten(kind)
                ));
            }
        };
        let (name, description) = (string(tool, "name")?, tool["description"].as_str());
        let full_name = function_name(namespace, name)?;
        self.functions.push(if is_custom {
            function(&full_name, description, &custom_parameters(&tool["format"]), false)
        } else {
            function(&full_name, description, &tool["parameters"], tool["strict"] == true)
        });
        let declared = Declared { namespace: namespace.map(str::to_owned), name: name.to_owned(), is_custom };
        self.declared.insert(full_name, declared);
        Ok(())
    }
}

/// Codex offers a search of the provider's own copy of the web unless it is told not to. There is nothing here for it
/// to find.
fn is_offline_search(tool: &Value) -> bool {
    tool["type"] == "web_search" && tool["external_web_access"] == false
}

fn custom_parameters(format: &Value) -> Value {
    let description = match (format["syntax"].as_str(), format["definition"].as_str()) {
        (Some(syntax), Some(grammar)) => {
            format!("The tool's raw input. It must match this {syntax} grammar:\n{grammar}")
        }
        _ => "The tool's raw input.".to_owned(),
    };
    let input = json!({"type": "string", "description": description});
    json!({"type": "object", "properties": {INPUT: input}, "required": [INPUT]})
}

/// The arguments of a custom tool's function.
pub(super) fn wrap_input(input: &str) -> String {
    json!({INPUT: input}).to_string()
}

/// A custom tool's input. Arguments of another shape are passed on as the model wrote them.
pub(super) fn unwrap_input(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed[INPUT].as_str().unwrap_or(arguments).to_owned()
}

fn function_name(namespace: Option<&str>, name: &str) -> Result<String, String> {
    match namespace {
        // Each member repeats it, so its length is checked before it is copied.
        Some(namespace) if shorten(namespace) != namespace => Err("has a namespace whose name is too long".into()),
        Some(namespace) => Ok(format!("{}__{name}", namespace.trim_end_matches("__"))),
        None => Ok(name.to_owned()),
    }
}

/// The function that a call or a `tool_choice` names.
pub(super) fn named_function(naming: &Value) -> Result<String, String> {
    function_name(naming["namespace"].as_str(), string(naming, "name")?)
}

/// A chat's `tool_choice`.
pub(super) fn choice(choice: &Value) -> Result<Value, Failure> {
    let named = |naming: &Value| match string(naming, "type")? {
        "function" | "custom" => Ok(json!({"type": "function", "function": {"name": named_function(naming)?}})),
        kind => Err(format!("has the type {:?}, which is not supported", shorten(kind))),
    };
    let read = match choice["tools"].as_array() {
        _ if choice.is_string() => Ok(choice.clone()),
        Some(tools) if choice["type"] == "allowed_tools" => {
            tools.iter().map(named).collect::<Result<Value, String>>().map(
                |tools| json!({"type": "allowed_tools", "allowed_tools": {"mode": choice["mode"], "tools": tools}}),
            )
        }
        _ => named(choice),
    };
    read.map_err(|why| Failure::invalid("tool_choice", format!("tool_choice {why}")))
}
