//! Tool calling (function calling): a chat's tools, and the formats in which models call them.

mod arguments;
mod fallback;
mod format;
mod formats;
mod gemma;
mod parser;
pub(crate) mod pattern;
mod tags;
#[cfg(test)]
mod tests;
mod types;

use std::collections::HashSet;
use std::sync::Arc;

use baton_request::Failure;
use serde_json::{Map, Value, json};

pub(crate) use self::arguments::{ArgumentReader, JsonScanner};
pub(crate) use self::fallback::{describe_tools, inline_tools, result_as_text};
pub(crate) use self::format::{Arguments, Call, GEMMA_QUOTE, ParameterTags, Piece, ToolFormat};
pub(crate) use self::formats::{FORMAT_NAMES, HARMONY, JSON_LINES};
pub(crate) use self::parser::{CallHead, ToolCall};
pub(crate) use self::types::{Types, list_required, referenced};
use crate::fields::{Fields, at_most, shorten};

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 256;

/// A request's `tool_choice`.
#[derive(PartialEq, Eq)]
pub(crate) enum ToolChoice {
    /// The tools are not offered.
    None,
    Auto,
    Required,
    /// One call, of the only tool that is callable.
    Named,
}

pub(crate) struct Tool {
    pub name: String,
    /// The schema of an object.
    parameters: Arc<Value>,
    pub is_strict: bool,
}

/// What a request lets its model call.
pub(crate) struct ToolSet {
    pub format: &'static ToolFormat,
    pub choice: ToolChoice,
    /// Whether an answer has at most one call.
    pub is_single: bool,
    /// Whether a grammar constrains calls even under `tool_choice: "auto"`.
    pub is_strict: bool,
    /// How many calls the conversation has already.
    pub earlier_calls: usize,
    /// The callable ones.
    tools: Vec<Tool>,
}

impl ToolSet {
    /// Reads `tools` and `tool_choice`, and returns the tools' JSON too, for the template. Returns `None` if there are
    /// no tools.
    pub fn read(fields: &mut Fields, format: &'static ToolFormat) -> Result<Option<(Self, Vec<Value>)>, Failure> {
        let (choice, allowed) = read_tool_choice(fields)?;
        let is_parallel = fields.get("parallel_tool_calls")?.unwrap_or(true);
        let written = match fields.tree("tools")? {
            Some(Value::Array(tools)) => tools,
            Some(_) => return Err(Failure::invalid("tools", "tools must be a list")),
            None => Vec::new(),
        };
        at_most("tools", written.len(), MAX_TOOLS, "items")?;
        let read =
            |(index, tool)| Tool::read(tool).map_err(|why| Failure::invalid("tools", format!("tools[{index}] {why}")));
        let mut tools: Vec<Tool> = written.iter().enumerate().map(read).collect::<Result<_, _>>()?;
        let mut names = HashSet::new();
        if let Some(Tool { name, .. }) = tools.iter().find(|tool| !names.insert(&tool.name)) {
            return Err(Failure::invalid("tools", format!("tools has two functions named {:?}", shorten(name))));
        }
        if let Some(name) = allowed.iter().flatten().find(|name| !names.contains(name)) {
            let message = format!("tool_choice names {:?}, which tools lacks", shorten(name));
            return Err(Failure::invalid("tool_choice", message));
        }
        // The model is told of all the tools, so that the prompt stays cached. Only a grammar keeps it from the others.
        tools.retain(|tool| allowed.as_ref().is_none_or(|allowed| allowed.contains(&tool.name)));
        let is_strict = !is_parallel || tools.len() < written.len() || tools.iter().any(|tool| tool.is_strict);
        let is_single = !is_parallel || format.separator.is_none() || choice == ToolChoice::Named;
        let choice = match choice {
            ToolChoice::Required if tools.is_empty() => {
                return Err(Failure::invalid("tool_choice", "tool_choice is required, but there are no tools"));
            }
            _ if tools.is_empty() => ToolChoice::None,
            choice => choice,
        };
        let tool_set = Self { format, choice, is_single, is_strict, earlier_calls: 0, tools };
        Ok((!written.is_empty()).then_some((tool_set, written)))
    }

    /// The callable tool of this name.
    pub fn find(&self, name: &str) -> Option<&Tool> {
        self.callable().find(|tool| tool.name == name)
    }

    pub fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter()
    }
}

/// The choice, and the names of the tools that it is limited to.
fn read_tool_choice(fields: &mut Fields) -> Result<(ToolChoice, Option<Vec<String>>), Failure> {
    let choice = fields.tree("tool_choice")?.unwrap_or(json!("auto"));
    let name = |tool: &Value| tool["function"]["name"].as_str().map(str::to_owned);
    let listed = choice["allowed_tools"]["tools"].as_array().map(Vec::as_slice);
    at_most("tool_choice", listed.map_or(0, <[_]>::len), MAX_TOOLS, "tools")?;
    let allowed = listed.and_then(|tools| tools.iter().map(name).collect::<Option<Vec<_>>>());
    let mode = if allowed.is_some() { &choice["allowed_tools"]["mode"] } else { &choice };
    match (mode.as_str(), name(&choice)) {
        (Some("none"), _) => Ok((ToolChoice::None, None)),
        (Some("auto"), _) => Ok((ToolChoice::Auto, allowed)),
        (Some("required"), _) => Ok((ToolChoice::Required, allowed)),
        (_, Some(name)) => Ok((ToolChoice::Named, Some(vec![name]))),
        _ => Err(Failure::invalid(
            "tool_choice",
            r#"tool_choice must be "none", "auto", "required", {"type": "function", "function": {"name": ...}}, or of type allowed_tools with a mode and a list of functions"#,
        )),
    }
}

impl Tool {
    pub fn schema(&self) -> &Map<String, Value> {
        self.parameters.as_object().expect("it was read as an object")
    }

    pub fn requires_arguments(&self) -> bool {
        self.parameters["required"][0].is_string()
    }

    fn read(tool: &Value) -> Result<Self, String> {
        let function = &tool["function"];
        let name = function["name"].as_str().filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()));
        let name = name.ok_or(format!("must have a function with a name of 1 to {MAX_NAME_BYTES} bytes"))?;
        let mut parameters = match &function["parameters"] {
            Value::Object(schema) => schema.clone(),
            Value::Null => Map::new(),
            _ => return Err("must have a JSON schema as its parameters".into()),
        };
        if *parameters.entry("type").or_insert(json!("object")) != "object" {
            return Err("must have the schema of an object as its parameters".into());
        }
        // A function takes only the parameters that it lists, unless its schema is built from others.
        let has = |keyword| parameters.contains_key(keyword);
        let says_so = ["$ref", "allOf", "anyOf", "oneOf", "additionalProperties"].into_iter().any(has);
        if !says_so && (has("properties") || !has("required")) {
            list_required(&mut parameters);
            parameters.insert("additionalProperties".into(), json!(false));
        }
        Ok(Self {
            name: name.to_owned(),
            parameters: Arc::new(parameters.into()),
            is_strict: function["strict"] == true,
        })
    }
}
