//! The tools of a chat, and the forms in which models call them.

mod plain;

use std::collections::HashSet;

use baton_request::Failure;
use serde_json::{Map, Value, json};

pub(crate) use self::plain::teach;
use crate::fields::{Fields, at_most, shorten};

const MAX_TOOLS: usize = 512;
pub(crate) const MAX_NAME_BYTES: usize = 256;

/// How a model writes a call. Each holds `{"name": ..., "arguments": {...}}`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// Qwen's: each between `<tool_call>` and `</tool_call>`.
    Tagged,
    /// Mistral's: a list after `[TOOL_CALLS]`.
    Listed,
    /// Llama 3's: one, as the whole answer, with `parameters` for `arguments`.
    Llama,
    /// One on each line, as the whole answer.
    Plain,
}

impl Form {
    /// The form that a chat template writes or asks for.
    pub fn of(template: &str) -> Self {
        let has_marker = |form: &Self| form.marker().is_some_and(|marker| template.contains(marker));
        let is_llama = template.contains("<|start_header_id|>") && template.contains("\"parameters\"");
        [Self::Listed, Self::Tagged].into_iter().find(has_marker).unwrap_or(if is_llama {
            Self::Llama
        } else {
            Self::Plain
        })
    }

    /// What comes before calls, anywhere in an answer.
    pub fn marker(self) -> Option<&'static str> {
        match self {
            Self::Tagged => Some("<tool_call>"),
            Self::Listed => Some("[TOOL_CALLS]"),
            Self::Llama | Self::Plain => None,
        }
    }

    pub fn arguments_key(self) -> &'static str {
        if self == Self::Llama { "parameters" } else { "arguments" }
    }
}

/// A request's `tool_choice`.
#[derive(PartialEq, Eq)]
pub(crate) enum Need {
    /// The tools are not offered.
    Barred,
    Optional,
    Any,
    Named(String),
}

pub(crate) struct Tool {
    pub name: String,
    /// The schema of an object.
    pub parameters: Map<String, Value>,
    pub is_strict: bool,
}

/// What a request lets its model call.
pub(crate) struct Toolbox {
    pub form: Form,
    pub need: Need,
    /// Whether an answer has at most one call.
    pub is_single: bool,
    /// Whether even a call that the model makes freely must be kept to the rules.
    pub is_strict: bool,
    tools: Vec<Tool>,
}

impl Toolbox {
    /// With the tools as they were written, for the template. None if there are none.
    pub fn read(fields: &mut Fields, form: Form) -> Result<Option<(Self, Vec<Value>)>, Failure> {
        let need = read_need(fields)?;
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
        let is_single = !is_parallel || form == Form::Llama || matches!(need, Need::Named(_));
        let is_strict = !is_parallel || tools.iter().any(|tool| tool.is_strict);
        let toolbox = Self { form, need, is_single, is_strict, tools };
        let has_any = toolbox.callable().next().is_some();
        match (&toolbox.need, has_any) {
            (Need::Named(name), false) => Err(Failure::invalid(
                "tool_choice",
                format!("tool_choice names {:?}, which tools lacks", shorten(name)),
            )),
            (Need::Any, false) => {
                Err(Failure::invalid("tool_choice", "tool_choice is required, but there are no tools"))
            }
            _ => Ok((!written.is_empty()).then_some((toolbox, written))),
        }
    }

    pub fn callable(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(|tool| !matches!(&self.need, Need::Named(name) if *name != tool.name))
    }
}

fn read_need(fields: &mut Fields) -> Result<Need, Failure> {
    let choice = fields.tree("tool_choice")?.unwrap_or(json!("auto"));
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("none"), _) => Ok(Need::Barred),
        (Some("auto"), _) => Ok(Need::Optional),
        (Some("required"), _) => Ok(Need::Any),
        (_, Some(name)) => Ok(Need::Named(name.to_owned())),
        _ => Err(Failure::invalid(
            "tool_choice",
            r#"tool_choice must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}"#,
        )),
    }
}

impl Tool {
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
        Ok(Self { name: name.to_owned(), parameters, is_strict: function["strict"] == true })
    }
}
