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
pub(crate) use self::fallback::{describe_tools, inline_tools};
pub(crate) use self::format::{Arguments, Call, GEMMA_QUOTE, ParameterTags, Piece, ToolFormat};
pub(crate) use self::formats::{HARMONY, JSON_LINES};
pub(crate) use self::parser::{CallHead, ToolCall};
pub(crate) use self::types::{Types, referenced};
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
    Named(String),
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
    tools: Vec<Tool>,
}

impl ToolSet {
    /// Reads `tools` and `tool_choice`, and returns the tools' JSON too, for the template. Returns `None` if there are
    /// no tools.
    pub fn read(fields: &mut Fields, format: &'static ToolFormat) -> Result<Option<(Self, Vec<Value>)>, Failure> {
        let choice = read_tool_choice(fields)?;
        let is_parallel = fields.get("parallel_tool_calls")?.unwrap_or(true);
        let written = match fields.tree("tools")? {
            Some(Value::Array(tools)) => tools,
            Some(_) => return Err(Failure::invalid("tools", "tools must be a list")),
            None => Vec::new(),
        };
        at_most("tools", written.len(), MAX_TOOLS, "items")?;
        let read =
            |(index, tool)| Tool::read(tool).map_err(|why| Failure::invalid("tools", format!("tools[{index}] {why}")));
        let tools: Vec<Tool> = written.iter().enumerate().map(read).collect::<Result<_, _>>()?;
        let mut names = HashSet::new();
        if let Some(Tool { name, .. }) = tools.iter().find(|tool| !names.insert(&tool.name)) {
            return Err(Failure::invalid("tools", format!("tools has two functions named {:?}", shorten(name))));
        }
        let is_single = !is_parallel || format.separator.is_none() || matches!(choice, ToolChoice::Named(_));
        let is_strict = !is_parallel || tools.iter().any(|tool| tool.is_strict);
        let tool_set = Self { format, choice, is_single, is_strict, earlier_calls: 0, tools };
        let has_any = tool_set.callable().next().is_some();
        match (&tool_set.choice, has_any) {
            (ToolChoice::Named(name), false) => Err(Failure::invalid(
                "tool_choice",
                format!("tool_choice names {:?}, which tools lacks", shorten(name)),
            )),
            (ToolChoice::Required, false) => {
                Err(Failure::invalid("tool_choice", "tool_choice is required, but there are no tools"))
            }
            _ => Ok((!written.is_empty()).then_some((tool_set, written))),
        }
    }

    /// The callable tool of this name.
    pub fn find(&self, name: &str) -> Option<&Tool> {
        self.callable().find(|tool| tool.name == name)
    }

    pub fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(|tool| !matches!(&self.choice, ToolChoice::Named(name) if *name != tool.name))
    }
}

fn read_tool_choice(fields: &mut Fields) -> Result<ToolChoice, Failure> {
    let choice = fields.tree("tool_choice")?.unwrap_or(json!("auto"));
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) => Ok(ToolChoice::Named(name.to_owned())),
        _ => Err(Failure::invalid(
            "tool_choice",
            r#"tool_choice must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}"#,
        )),
    }
}

impl Tool {
    pub fn schema(&self) -> &Map<String, Value> {
        self.parameters.as_object().expect("it was read as an object")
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
        if !["$ref", "allOf", "anyOf", "oneOf"].into_iter().any(has) && (has("properties") || !has("required")) {
            parameters.entry("additionalProperties").or_insert(json!(false));
        }
        Ok(Self {
            name: name.to_owned(),
            parameters: Arc::new(parameters.into()),
            is_strict: function["strict"] == true,
        })
    }
}
